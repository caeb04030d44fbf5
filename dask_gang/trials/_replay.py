"""Rebuilds a ledger from its journal, without changing any file."""

from __future__ import annotations

from dataclasses import fields

from dask_gang._errors import GangError
from dask_gang.trials._ledger import Ledger
from dask_gang.trials._policies import Policy
from dask_gang.trials._states import ERROR, FINAL, PAUSED, PENDING, RUNNING, TERMINATED, TrialStatus
from dask_gang.trials._storage import errors
from dask_gang.trials._storage.checkpoints import NAME, Checkpoint, CheckpointFiles
from dask_gang.trials._storage.journal import Journal, Record
from dask_gang.trials._trial import Settings, Shape, Trial

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def replay(journal: Journal, policy: Policy | None) -> Ledger:
    """The ledger as the journal left it. ``policy`` is shown every result on the way."""
    ledger = None
    for offset, record in list(journal.read()):
        try:
            if ledger is None:
                ledger = _begin(journal, record)
                continue
            trial = _apply(ledger, record)
        except _MALFORMED as error:
            raise journal.damaged(offset, f"the record makes no sense ({error!r})") from error
        if policy is not None and record["type"] == "result":
            policy.on_result(trial, trial.results[-1])
    if ledger is None:
        raise journal.damaged(0, "its first record is incomplete")
    for trial in ledger.trials:
        if trial.status is RUNNING and trial._over:
            trial._status = TERMINATED
        _check_checkpoint(ledger, trial)
    ledger.interrupt()
    return ledger


def _begin(journal: Journal, record: Record) -> Ledger:
    if record["type"] != "experiment":
        raise ValueError("the first record must describe the experiment")
    settings = Settings(
        **{field.name: record["settings"][field.name] for field in fields(Settings)}
    )
    return Ledger(settings, journal, record["id"])


def _apply(ledger: Ledger, record: Record) -> Trial:
    kind, id, trials = record["type"], record["trial"], ledger.trials
    if kind == "trial":
        # The same id twice in a row: Ctrl-C came between the first record and its effect.
        again = 0 <= id == len(trials) - 1 and trials[id].status is PENDING
        if id != len(trials) and not again:
            raise ValueError(f"trial {id} is out of order")
        shape = Shape.of(record["workers"], record["resources"])
        trials[id:] = [Trial(id, dict(record["config"]), shape, ledger.settings)]
        trials[id]._origin = record["origin"]
        return trials[id]
    trial: Trial = trials[id]
    if kind == "status":
        trial._status, trial._held = TrialStatus(record["status"]), record["held"]
    elif kind == "result":
        if not 1 <= record["step"] <= len(trial.results) + 1:
            raise ValueError(f"step {record['step']} is out of order")
        trial.results[record["step"] - 1 :] = [dict(record["result"])]
        trial._verdict = record["verdict"]
    elif kind == "checkpoint":
        if not NAME.fullmatch(record["file"]) or not 0 < record["step"] <= len(trial.results):
            raise ValueError(f"{record['file']!r} is no checkpoint of a recorded step")
        trial._checkpoint = Checkpoint(record["step"], b"", record["file"], record["checksum"])
    elif kind == "failure":
        trial.failures += 1
        trial._status = TrialStatus(record["status"])
        trial._held = trial.status is PAUSED
        if trial.status is ERROR:
            trial.error = errors.revive(record["error"])
    else:
        raise ValueError(f"unknown type {kind!r}")
    return trial


def _check_checkpoint(ledger: Ledger, trial: Trial) -> None:
    assert isinstance(ledger.checkpoints, CheckpointFiles)
    if trial.status in FINAL or trial._over:
        trial._checkpoint = None
    elif trial._checkpoint is not None:
        try:
            ledger.checkpoints.read_now(trial._checkpoint)
        except GangError as error:
            ledger.notice(str(error), f"Trial {trial.id} restarts at step 1: {error}")
            trial._checkpoint = None
