"""Packs values and exceptions as bytes that a message can carry."""

from __future__ import annotations

import pickle
from concurrent.futures import CancelledError
from types import TracebackType
from typing import Any

from tblib import Traceback

from dask_gang._errors import GangError, add_note
from dask_gang._values.pickling import Hook, dumps

#: Dask's comms carry at most 2 GiB of msgpack at a time.
MAX_BYTES = 2**30

#: The file, function and line of each frame of a traceback.
_Frames = list[tuple[str, str, int]]


def dump(value: Any, what: str, hook: Hook | None = None) -> bytes:
    """Pickle ``value`` for a message. ``what`` is its name in errors."""
    if len(data := dumps(value, what, hook)) > MAX_BYTES:
        raise ValueError(
            f"{what} takes {len(data):,} bytes, and the limit is {MAX_BYTES:,}. "
            "Pass large data as Dask futures or collections."
        )
    return data


def dump_error(error: BaseException) -> bytes:
    """Pickle an exception with its causes and their tracebacks. It never fails."""
    chain: list[tuple[bytes | None, str, _Frames, bool]] = []
    link: BaseException | None = error
    while link is not None and len(chain) < 10:
        try:
            pickled = dump(link, "the exception")
        except (TypeError, ValueError):
            pickled = None
        chain.append((pickled, describe_error(link), _frames(link), link.__cause__ is not None))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return pickle.dumps(chain)


def load_error(data: bytes) -> BaseException:
    """Undo `dump_error`. An exception that cannot be loaded becomes a GangError with its text."""
    cause = None
    for pickled, text, frames, explicit in reversed(pickle.loads(data)):
        try:
            error: BaseException = pickle.loads(pickled)
        except Exception:
            error = GangError(text)
            add_note(error, "The original exception could not be pickled.")
        if explicit:
            error.__cause__ = cause
        else:
            error.__context__ = cause
        cause = error.with_traceback(_traceback(frames))
    assert cause is not None
    return cause


def raisable(error: BaseException, who: str) -> Exception:
    """``error``, or a GangError caused by it if it cannot safely be raised in the caller.

    SystemExit and the like would end the caller's event loop or program. Coroutines and iterators
    on the way would take StopIteration or CancelledError for their own end.
    """
    mistaken = StopIteration | StopAsyncIteration | CancelledError
    if isinstance(error, Exception) and not isinstance(error, mistaken):
        return error
    return caused_by(error, f"{who} raised")


def caused_by(cause: BaseException, text: str) -> GangError:
    error = GangError(f"{text} {describe_error(cause)}")
    error.__cause__ = cause
    return error


def describe_error(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def _frames(error: BaseException) -> _Frames:
    """The innermost frames, as a flat list, because a long traceback overflows the pickler."""
    frames = []
    traceback = error.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        frames.append((code.co_filename, code.co_name, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return frames[-100:]


def _traceback(frames: _Frames) -> TracebackType | None:
    entry = None
    for file, function, line in reversed(frames):
        code = {"co_filename": file, "co_name": function}
        frame = {"f_globals": {}, "f_code": code, "f_lineno": line}
        entry = {"tb_frame": frame, "tb_lineno": line, "tb_next": entry}
    return None if entry is None else Traceback.from_dict(entry).as_traceback()
