"""The records of the journal, which docs/journal.md describes, and how they are read back."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from typing import Any, TypedDict

import msgspec

from dask_gang._errors import GangError, add_note
from dask_gang._runtime import payload
from dask_gang._storage.checkpoints import NAME, Checkpoint
from dask_gang.trials._policies import Policy
from dask_gang.trials._states import ERROR, PAUSED, PENDING, TrialStatus
from dask_gang.trials._storage.journal import Journal
from dask_gang.trials._trial import CONFIGURATION, Origin, Settings, Shape, Trial, Verdict


class StoredError(TypedDict):
    """An exception as text, which always opens, and as a pickle, which may not."""

    text: str
    traceback: str
    pickle: bytes | None


class Record(msgspec.Struct, tag_field="type"):
    """A change to one trial."""

    trial: int

    def as_dict(self) -> dict[str, object]:
        return {"type": self.__struct_config__.tag, **msgspec.structs.asdict(self)}


class Added(Record, tag="trial"):
    config: dict[Any, Any]
    origin: Origin | None
    workers: int
    resources: dict[str, float]


class Moved(Record, tag="status"):
    status: str
    held: bool


class Stepped(Record, tag="result"):
    step: int
    result: dict[Any, Any]
    verdict: Verdict


class Saved(Record, tag="checkpoint"):
    step: int
    file: str
    checksum: int


class Failed(Record, tag="failure"):
    status: str
    error: StoredError


def store_error(error: BaseException) -> StoredError:
    try:
        pickled = payload.dump(error, "the exception")
    except (TypeError, ValueError):
        pickled = None
    lines = "".join(traceback.format_exception(error))
    return {"text": payload.describe_error(error), "traceback": lines, "pickle": pickled}


def _load_error(stored: StoredError) -> BaseException:
    try:
        error: BaseException = pickle.loads(stored["pickle"] or b"")
    except Exception:
        error = GangError(stored["text"])
    add_note(error, f"As the journal has it:\n{stored['traceback']}")
    return error


def replay(journal: Journal, policy: Policy | None) -> tuple[str, Settings, list[Trial]]:
    """Return the experiment's id, settings and trials. ``policy`` sees each result on the way."""
    records = list(journal.read())
    if not records:
        raise journal.damaged(0, "its first record is incomplete")
    offset, first, _ = records[0]
    with _refusing_nonsense(journal, offset):
        if first["type"] != "experiment":
            raise ValueError("the first record must describe the experiment")
        id, settings = first["id"], Settings(*(first["settings"][f.name] for f in fields(Settings)))
    trials: list[Trial] = []
    for offset, stored, unloadable in records[1:]:
        with _refusing_nonsense(journal, offset):
            record = msgspec.convert(stored, Added | Moved | Stepped | Saved | Failed)
            if isinstance(record, Added):
                _add(record, trials, settings)
            else:
                _apply(record, trials[record.trial])
        trial = trials[record.trial]
        if unloadable and isinstance(record, Stepped):
            trial._lacks["a result"] = unloadable[0].description
        elif unloadable:
            trial._lacks[CONFIGURATION] = unloadable[0].description
        if policy is not None and isinstance(record, Stepped):
            # A policy that trips over a stand-in must not keep the other trials from opening.
            with suppress(Exception) if trial._lacks else nullcontext():
                policy.on_result(trial, record.result)
    return id, settings, trials


@contextmanager
def _refusing_nonsense(journal: Journal, offset: int) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise journal.damaged(offset, f"the record makes no sense ({error!r})") from error


def _add(record: Added, trials: list[Trial], settings: Settings) -> None:
    # An id comes twice in a row if Ctrl-C fell between the first record and its effect.
    id = record.trial
    again = 0 <= id == len(trials) - 1 and trials[id].status is PENDING
    if id != len(trials) and not again:
        raise ValueError(f"trial {id} is out of order")
    shape = Shape.of(record.workers, record.resources)
    trials[id:] = [Trial(id, record.config, shape, settings, record.origin)]


def _apply(record: Record, trial: Trial) -> None:
    match record:
        case Moved(status=status, held=held):
            trial._status, trial._held = TrialStatus(status), held
        case Stepped(step=step, result=result, verdict=verdict):
            if not 1 <= step <= len(trial.results) + 1:
                raise ValueError(f"step {step} is out of order")
            trial.results[step - 1 :], trial._verdict = [result], verdict
        case Saved(step=step, file=file, checksum=checksum):
            if not NAME.fullmatch(file) or not 0 < step <= len(trial.results):
                raise ValueError(f"{file!r} is no checkpoint of a recorded step")
            trial._checkpoint = Checkpoint(step, file=file, checksum=checksum)
        case Failed(status=status, error=error):
            trial.failures += 1
            trial._status, trial._held = TrialStatus(status), status == PAUSED
            if status == ERROR:
                trial.error = _load_error(error)
