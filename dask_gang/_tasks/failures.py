"""Keeps an exception small as it climbs a deep tree, since a huge one brings a worker down."""

from __future__ import annotations

from tblib import pickling_support

#: This many of the innermost frames and of the latest causes are kept.
_FRAMES = 60
_CAUSES = 8


def shortened(error: BaseException) -> BaseException:
    """Drop the outer frames, and the causes between the latest ones and the very first."""
    latest = [error]
    for _ in range(_CAUSES - 1):
        earlier = (x for link in latest for x in (link.__cause__, link.__context__))
        latest = list({id(x): x for x in earlier if x is not None}.values())
    for link in latest:
        if link.__context__ is not None:
            link.__context__ = _first_cause(link.__context__)
        if link.__cause__ is not None:
            link.__cause__ = _first_cause(link.__cause__)
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return error if len(entries) <= _FRAMES else error.with_traceback(entries[-_FRAMES])


def _first_cause(error: BaseException) -> BaseException:
    seen = set()
    while id(error) not in seen:
        seen.add(id(error))
        earlier = error.__context__ if error.__cause__ is None else error.__cause__
        if earlier is not None:
            error = earlier
    return error


def is_too_deep(error: BaseException) -> bool:
    """Whether Dask would overflow the stack on the exceptions nested in ``error.args``."""
    try:
        repr(error)
        pickling_support.install(error)
    except Exception as problem:
        return isinstance(problem, RecursionError)
    return False
