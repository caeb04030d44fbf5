"""The records of the journal, and how they are read back.

Each record has a ``type``, and the first is of type ``experiment``. All types but ``experiment``,
``time`` and ``extension`` name a ``trial`` by its id. Readers ignore fields that they do not know.

- ``experiment``, with ``id``, ``settings``, ``checkpoint_path``. ``checkpoint_path`` is absent, or
  the URL without its user, password and query. ``settings`` has the runner's ``metric``, ``mode``,
  ``max_steps``, ``num_trials``, ``workers_per_trial``, ``resources``, ``reuse_actors``,
  ``max_resource_requests``, ``checkpoint_every``, ``max_failures``, ``time_budget``, ``keep_best``,
  ``best_of`` and ``max_concurrent``, and in ``reserve`` the further arguments for its gangs, such
  as ``priority`` and ``env``.
- ``time``, with ``seconds``. How much of the time budget is used up. It is written every hundredth
  of the budget (0.1 s to 60 s), and when the runner releases the journal.
- ``extension``, with ``max_steps``, ``num_trials``, ``time_budget``, ``reopened``. The limits after
  a ``restore``. ``reopened`` maps each ended trial that runs again to whether it still has its
  checkpoint.
- ``trial``, with ``config``, ``workers``, ``resources``, ``origin``. A new ``PENDING`` trial. Ids
  count from 0. If the last id comes again, the later record counts.
- ``status``, with ``status``, ``held``, ``cut``. A new status. ``held`` is true if the user paused
  the trial, and ``cut`` if the time budget stopped it.
- ``result``, with ``step``, ``result``, ``verdict``, ``checkpoint``. The result of a step, counted
  from 1. It replaces the trial's results from that step on, voids a checkpoint of that step or a
  later one, and at step 1 empties its lineage. ``verdict`` is the policy's ``continue``, ``pause``
  or ``stop``, or ``done`` after a last step. ``checkpoint`` is nil, or a map of the next record's
  fields.
- ``checkpoint``, with ``step``, ``file``, ``checksum``. The state after that step, in
  ``checkpoints/``, with its CRC-32. It replaces the trial's last one.
- ``failure``, with ``status``, ``error``. A failure and the status that it led to. ``error`` has a
  ``text``, a ``traceback``, and a ``pickle`` or nil.
- ``return``, with ``step``. The trial's function returned after that step, whose verdict is now
  ``done``.
- ``constraints``, with ``feasible``. What Optuna said of the trial's constraints when it ended.
- ``inheritance``, with ``parent``, ``config``, ``checkpoint``. The trial goes on with this
  configuration and its parent's checkpoint, whose file they share.

``origin`` is nil for a trial from ``add_trial``, and an empty map for one from an iterable. For one
from Optuna it has ``params``, ``distributions`` in Optuna's JSON, ``user_attrs`` and
``system_attrs`` as far as they can be kept, ``feasible``, and ``key``, which is also the user
attribute ``dask_gang`` of the study's trial. Where a parameter's choices are not all None, bools,
numbers and strings, its distribution is nil and its value is the index of the choice.

The verdict ``pause`` makes a RUNNING trial PAUSED, whether or not a ``status`` follows. After the
last record, a reader settles the trials that were on workers. One that is RUNNING or paused by the
policy becomes TERMINATED if its last verdict was ``stop`` or ``done``. Otherwise a RUNNING trial
becomes SCHEDULED, and so does one that the policy paused, if its last result has no checkpoint.

Version 2 has no ``checkpoint_path``. Version 1 has only the records ``experiment``, ``trial``,
``status``, ``result``, ``checkpoint`` and ``failure``, and no checkpoints of ended trials. It lacks
the settings from ``time_budget`` on, which take their defaults, the fields ``cut`` and
``checkpoint``, and the attributes and ``feasible`` in ``origin``.
"""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

import msgspec

from dask_gang._errors import GangError, add_note
from dask_gang._storage.checkpoints import Checkpoint
from dask_gang._values import payload
from dask_gang.trials._policies import Policy
from dask_gang.trials._states import ERROR, PAUSED, PENDING, RUNNING, TrialStatus
from dask_gang.trials._storage.checkpoints import NAME
from dask_gang.trials._storage.journal import Journal
from dask_gang.trials._trial import (
    CONFIGURATION,
    Origin,
    Settings,
    Shape,
    TrialState,
    Verdict,
)


class StoredError(TypedDict):
    """An exception as text, which can always be read, and as a pickle, which may fail to load."""

    text: str
    traceback: str
    pickle: bytes | None


class StoredCheckpoint(TypedDict):
    step: int
    file: str
    checksum: int


class Record(msgspec.Struct, tag_field="type"):
    """The base of all records but the first. Fields with defaults are absent in version 1."""

    def as_dict(self) -> dict[str, object]:
        return {"type": self.__struct_config__.tag, **msgspec.structs.asdict(self)}


class Spent(Record, tag="time"):
    seconds: float


class Extended(Record, tag="extension"):
    max_steps: int | None
    num_trials: int | None
    time_budget: float | None
    #: The ended trials that run again, each with whether it still has its checkpoint.
    reopened: dict[int, bool]


class Change(Record):
    """A change to one trial."""

    trial: int


class Added(Change, tag="trial"):
    config: dict[Any, Any]
    origin: Origin | None
    workers: int
    resources: dict[str, float]


class Moved(Change, tag="status"):
    status: str
    held: bool
    cut: bool = False


class Stepped(Change, tag="result"):
    step: int
    result: dict[Any, Any]
    verdict: Verdict
    checkpoint: StoredCheckpoint | None = None


class Saved(Change, tag="checkpoint"):
    step: int
    file: str
    checksum: int


class Failed(Change, tag="failure"):
    status: str
    error: StoredError


class Returned(Change, tag="return"):
    step: int


class Judged(Change, tag="constraints"):
    feasible: bool


class Inherited(Change, tag="inheritance"):
    parent: int
    config: dict[Any, Any]
    checkpoint: StoredCheckpoint


_RECORDS = (
    Spent | Extended | Added | Moved | Stepped | Saved | Failed | Returned | Judged | Inherited
)


@dataclass
class Replayed:
    """The state of an experiment, as read from its journal."""

    id: str
    settings: Settings
    trials: list[TrialState] = field(default_factory=list)
    #: The seconds of the time budget that are used up.
    spent: float = 0
    #: Where the checkpoints are, unless they lie beside the journal.
    checkpoint_path: str | None = None


def store_checkpoint(checkpoint: Checkpoint) -> StoredCheckpoint:
    return {"step": checkpoint.step, "file": checkpoint.file, "checksum": checkpoint.checksum}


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


def replay(journal: Journal, policy: Policy | None) -> Replayed:
    """Rebuild an experiment from its journal, and show ``policy`` each result on the way."""
    records = list(journal.read())
    if not records:
        raise journal.damaged(0, "its first record is incomplete")
    offset, first, _ = records[0]
    with _refusing_nonsense(journal, offset):
        if first["type"] != "experiment":
            raise ValueError("the first record must describe the experiment")
        known = {f.name for f in fields(Settings)}
        settings = Settings(
            **{name: first["settings"][name] for name in known & {*first["settings"]}}
        )
        history = Replayed(first["id"], settings, checkpoint_path=first.get("checkpoint_path"))
    for offset, stored, unloadable in records[1:]:
        with _refusing_nonsense(journal, offset):
            record = msgspec.convert(stored, _RECORDS)
            _apply(record, history)
        if not isinstance(record, Change):
            continue
        trial = history.trials[record.trial]
        if unloadable:
            part = "a result" if isinstance(record, Stepped) else CONFIGURATION
            trial.lacks[part] = unloadable[0].description
        if policy is not None and isinstance(record, Stepped):
            # If the policy raises on an `Unloadable` value, the other trials must still open.
            with suppress(Exception) if trial.lacks else nullcontext():
                policy.on_result(trial.view, record.result)
    return history


@contextmanager
def _refusing_nonsense(journal: Journal, offset: int) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise journal.damaged(offset, f"the record makes no sense ({error!r})") from error


def _add(record: Added, trials: list[TrialState], settings: Settings) -> None:
    # An id comes twice in a row if Ctrl-C came between writing the record and adding the trial.
    id = record.trial
    again = 0 <= id == len(trials) - 1 and trials[id].status is PENDING
    if id != len(trials) and not again:
        raise ValueError(f"trial {id} is out of order")
    shape = Shape.of(record.workers, record.resources)
    trials[id:] = [TrialState(id, record.config, shape, settings, record.origin)]


def _apply(record: Record, history: Replayed) -> None:
    match record:
        case Spent(seconds=seconds):
            history.spent = seconds
        case Extended(reopened=reopened):
            settings = history.settings
            settings.max_steps, settings.num_trials = record.max_steps, record.num_trials
            settings.time_budget = record.time_budget
            for id, has_checkpoint in reopened.items():
                trial = history.trials[id]
                trial.reopen()
                trial.checkpoint = trial.checkpoint if has_checkpoint else None
        case Added():
            _add(record, history.trials, history.settings)
        case Change():
            _change(record, history.trials[record.trial])


def _load_checkpoint(stored: StoredCheckpoint, trial: TrialState) -> Checkpoint:
    if not NAME.fullmatch(stored["file"]) or not 0 < stored["step"] <= len(trial.results):
        raise ValueError(f"{stored['file']!r} is no checkpoint of a recorded step")
    return Checkpoint(stored["step"], file=stored["file"], checksum=stored["checksum"])


def _change(record: Change, trial: TrialState) -> None:
    match record:
        case Moved(status=status, held=held, cut=cut):
            trial.move(TrialStatus(status), held, cut)
        case Stepped(step=step, result=result, verdict=verdict, checkpoint=checkpoint):
            if not 1 <= step <= len(trial.results) + 1:
                raise ValueError(f"step {step} is out of order")
            if step <= trial.saved_steps:
                trial.checkpoint = None  # The file was lost, and the trial started afresh.
            trial.add_result(step, result, verdict)
            if verdict == "pause" and trial.status is RUNNING:
                trial.move(PAUSED)  # A crash may have prevented the status record.
            if checkpoint is not None:
                trial.checkpoint = _load_checkpoint(checkpoint, trial)
        case Saved(step=step, file=file, checksum=checksum):
            stored = StoredCheckpoint(step=step, file=file, checksum=checksum)
            trial.checkpoint = _load_checkpoint(stored, trial)
        case Returned(step=step):
            if not 1 <= step <= len(trial.results):
                raise ValueError(f"step {step} is out of order")
            trial.add_return(step)
        case Judged(feasible=feasible):
            trial.judge(feasible)
        case Inherited(parent=parent, config=config, checkpoint=inherited):
            trial.checkpoint = _load_checkpoint(inherited, trial)
            trial.inherit(parent, config)
        case Failed(status=status, error=error):
            trial.add_failure(TrialStatus(status), _load_error(error) if status == ERROR else None)
