"""The trials of one runner. Every change to a trial is made here, and is journalled first.

Under `PBT`, an *heir* is a trial that has taken over the checkpoint of another, its *parent*.
"""

from __future__ import annotations

import logging
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from dask_gang._errors import CheckpointError
from dask_gang._hosting import call
from dask_gang._reports import values
from dask_gang._storage.checkpoints import FOLDER, Checkpoint
from dask_gang._storage.store import CheckpointStore
from dask_gang._text import listing, printable
from dask_gang._values import payload, pickling
from dask_gang.trials._best import Podium, ranked
from dask_gang.trials._policies import CheckedPolicy
from dask_gang.trials._records import (
    Added,
    Extended,
    Failed,
    Inherited,
    Judged,
    Moved,
    Record,
    Replayed,
    Returned,
    Saved,
    Spent,
    Stepped,
    store_checkpoint,
    store_error,
)
from dask_gang.trials._snapshots import snapshot
from dask_gang.trials._states import (
    FINAL,
    PAUSED,
    PENDING,
    RUNNING,
    SCHEDULED,
    TERMINATED,
    Event,
    TrialStatus,
    after,
)
from dask_gang.trials._storage.checkpoints import TrialFiles
from dask_gang.trials._storage.journal import Journal, JournalError
from dask_gang.trials._trial import CONFIGURATION, Origin, Shape, TrialState, Verdict

logger = logging.getLogger("dask_gang")


class Experiment:
    """The trials, their queues and their checkpoints.

    Any thread may call `add` and read `has_work`. All else must run on the client's event loop.
    """

    def __init__(
        self,
        history: Replayed,
        journal: Journal | None,
        store: CheckpointStore,
        of_function: bool,
        forgets_lost: bool = False,
    ) -> None:
        """With ``forgets_lost``, a trial whose checkpoint is missing or damaged starts afresh."""
        self.id = history.id
        self.settings = history.settings
        self.trials = history.trials
        self.spent = history.spent
        #: When the time budget ends if the runner keeps running, by ``time.monotonic``.
        self.deadline = math.inf
        self.podium = Podium(self.settings)
        self.journal = journal
        self.checkpoints = TrialFiles(store, journal)
        #: A callback that gets each trial as it ends.
        self.on_end: Callable[[TrialState], None] = lambda trial: None
        # The queues are OrderedDicts, because a plain dict gets slow when emptied from the front.
        self._queues: dict[TrialStatus, OrderedDict[TrialState, None]] = {
            status: OrderedDict() for status in (PENDING, SCHEDULED, PAUSED)
        }
        self._queued_shapes: Counter[Shape] = Counter()
        #: The trials from this index on are in no queue yet, since `add` only appends to `trials`.
        self._first_new = 0
        self._adding = threading.RLock()
        self._has_tidied = False
        self._noticed: set[str] = set()
        self._of_function = of_function
        #: How many trials use each checkpoint file. An heir shares its parent's.
        self._users: Counter[str] = Counter()
        #: Opening must change no file, so `take_files` deletes the checkpoints dropped meanwhile.
        self._is_opening = True
        self._open(forgets_lost)
        self._is_opening = False

    def take_files(self) -> None:
        """Lock the journal, and delete the checkpoints that an earlier runner left behind."""
        if self.journal is not None:
            self.journal.hold()
            if not self._has_tidied:
                self._has_tidied = True
                self.tidy()

    def tidy(self) -> None:
        """Delete the checkpoint files that no trial uses. Call it only while no trial runs."""
        self.checkpoints.keep_only(t.checkpoint for t in self.trials if t.checkpoint)

    def check_files(self) -> None:
        """Raise if the journal has been replaced or deleted since the last record."""
        if self.journal is not None:
            self.journal.check()

    def trouble_with_files(self) -> JournalError | None:
        """The error that `check_files` would raise, or None."""
        try:
            self.check_files()
        except JournalError as error:
            return error
        return None

    def release_files(self) -> None:
        if self.journal is not None:
            self.journal.release()

    @property
    def has_work(self) -> bool:
        """Whether any trial is waiting to start or to resume."""
        return self._first_new < len(self.trials) or any(self._queues.values())

    @property
    def is_out_of_time(self) -> bool:
        return self.settings.time_budget is not None and self.spent >= self.settings.time_budget

    def spend(self, seconds: float) -> None:
        self.spent += seconds
        self._write(Spent(self.spent))

    def queue(self, status: TrialStatus) -> Mapping[TrialState, None]:
        """The trials that wait in a status, oldest first, but none that the user has paused."""
        self._enqueue_new()
        return self._queues[status]

    def next_up(self, most: int) -> list[TrialState]:
        """The trials that may start now, in order."""
        return list(islice(self.queue(SCHEDULED) or self.queue(PENDING), most))

    def waits_for(self, shape: Shape) -> bool:
        self._enqueue_new()
        return self._queued_shapes[shape] > 0

    def add(self, config: object, shape: Shape, origin: Origin | None = None) -> TrialState:
        copy = _checked_copy(config)
        with self._adding:
            trial = TrialState(len(self.trials), copy, shape, self.settings, origin)
            trial.store = self.checkpoints.store
            self._write(Added(trial.id, copy, origin, shape.workers, dict(shape.resources)))
            self.trials.append(trial)  # This is the only change, so Ctrl-C cannot leave half of it.
        return trial

    def extend(self, retry_errors: bool, **limits: Any) -> None:
        """Change limits of a restored experiment, and run again what the old ones have ended."""
        old, new = self.settings, replace(self.settings, **limits)
        has_time = new.time_budget is None or self.spent < new.time_budget
        if not has_time:
            self.notice(
                "time", "The time budget is used up, so no trial runs without a larger one."
            )
        reopened = [t for t in self.trials if has_time and t.goes_on(new.max_steps, retry_errors)]
        if not reopened and all(getattr(old, name) == getattr(new, name) for name in limits):
            return
        has_checkpoint = {trial.id: trial.checkpoint is not None for trial in reopened}
        self._write(Extended(new.max_steps, new.num_trials, new.time_budget, has_checkpoint))
        # Update in place: trials and policies identify their experiment by this `Settings` object.
        vars(old).update(vars(new))
        if afresh := [
            t.id for t in reopened if t.status is TERMINATED and t.results and not t.checkpoint
        ]:
            self.notice(
                "afresh",
                f"These trials kept no checkpoint, and go again from step 1: {listing(afresh)}",
            )
        for trial in reopened:
            self.podium.withdraw(trial)
            trial.reopen()
            self._moved(trial)
        self.interrupt()

    def move(
        self, trial: TrialState, event: Event, *, held: bool = False, cut: bool = False
    ) -> None:
        status = after(event, trial.status, trial.id)
        if status is not trial.status:
            self._write(Moved(trial.id, status.value, held, cut))
            trial.move(status, held, cut)
            self._moved(trial)

    def decide(
        self, trial: TrialState, step: int, result: dict[str, Any], policy: CheckedPolicy
    ) -> Verdict:
        """Ask the policy for its verdict on a result. The trial is unchanged until `add_result`."""
        if flaw := self.settings.flaw(result):
            names = listing(values.columns(result), 10) or "no keys"
            keys = f" (it has {names})" if flaw == "missing" else ""
            self.notice(
                f"metric {flaw}",
                f"The metric {self.settings.metric!r} is {flaw} in the result of trial {trial.id}, "
                f"step {step}{keys}. A trial that ends on such a result is never the best.",
            )
        # The policy expects the result in `trial.results`, so put it there during the call.
        replaced, trial.results[step - 1 :] = trial.results[step - 1 :], [result]
        try:
            return policy.verdict(trial, result)
        finally:
            trial.results[step - 1 :] = replaced

    def add_result(
        self,
        trial: TrialState,
        step: int,
        result: dict[str, Any],
        verdict: Verdict,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Record a step's result and checkpoint, and pause or end the trial by the verdict."""
        stored = None if checkpoint is None else store_checkpoint(checkpoint)
        self._write(Stepped(trial.id, step, result, verdict, stored))
        trial.add_result(step, result, verdict)
        if checkpoint is not None:
            self._replace_checkpoint(trial, checkpoint)
        # A trial that the user has paused meanwhile stays paused, whatever the verdict.
        if trial.status is RUNNING and verdict != "continue":
            self.move(trial, "stop" if trial.is_over else "pause")

    def add_return(self, trial: TrialState, step: int) -> None:
        """Record that the trial's function has returned after ``step`` steps."""
        self._write(Returned(trial.id, step))
        trial.add_return(step)
        if trial.status is RUNNING:
            self.move(trial, "stop")

    def add_judgement(self, trial: TrialState, is_feasible: bool) -> None:
        """Record whether an ended trial meets its constraints, as Optuna's study has found."""
        if not trial.is_judged:
            self._write(Judged(trial.id, is_feasible))
            trial.judge(is_feasible)
            self._keep_if_best(trial)

    def inherit(self, trial: TrialState, parent: TrialState, config: object) -> None:
        """Give a paused trial the checkpoint of another, and a new configuration."""
        copy, checkpoint = _checked_copy(config), parent.checkpoint
        assert checkpoint is not None
        self._write(Inherited(trial.id, parent.id, copy, store_checkpoint(checkpoint)))
        trial.inherit(parent.id, copy)
        self._replace_checkpoint(trial, checkpoint)

    def add_checkpoint(self, trial: TrialState, checkpoint: Checkpoint) -> None:
        self._write(Saved(trial.id, checkpoint.step, checkpoint.file, checkpoint.checksum))
        self._replace_checkpoint(trial, checkpoint)

    def add_failure(self, trial: TrialState, error: BaseException, *, is_last: bool) -> None:
        """Count a failure, which ends the trial or sends it back to its checkpoint."""
        if is_last:
            status, outcome = after("fail", trial.status, trial.id), "failed"
        else:
            status = PAUSED if trial.held else after("restart", trial.status, trial.id)
            outcome = f"failed, and restarts at step {trial.saved_steps + 1}"
        if self.journal is not None:
            self._write(Failed(trial.id, status.value, store_error(error)))
        trial.add_failure(status, error if is_last else None)
        self._moved(trial)
        text = payload.describe_error(error)
        self.notice(f"{status} {text}", f"Trial {trial.id} {outcome}: {text}")

    def interrupt(self) -> None:
        """Send all the trials that were on workers back to their checkpoints."""
        for trial in [*(t for t in self.trials if t.status is RUNNING), *self.queue(PAUSED)]:
            self.send_back(trial)

    def send_back(self, trial: TrialState) -> None:
        """Have a trial that has lost its workers go on from its checkpoint, without a failure.

        No record is written, because opening a journal does the same to every such trial. Besides,
        a record from PAUSED to SCHEDULED would mean that the policy has resumed the trial, and a
        trial that is sent back from an unsaved pause has yet to get that decision.
        """
        if trial.send_back():
            self._moved(trial)

    def notice(self, topic: str, text: str) -> None:
        """Log a warning, once for each ``topic``."""
        if topic not in self._noticed:
            self._noticed.add(topic)
            logger.warning("%s", printable(text))

    def _write(self, record: Record) -> None:
        if self.journal is not None:
            self.journal.append(record.as_dict())

    def _moved(self, trial: TrialState) -> None:
        """Requeue a trial whose status has changed. If it has ended, rank it and call `on_end`."""
        self._enqueue_new()
        for queue in self._queues.values():
            if trial in queue:
                del queue[trial]
                self._queued_shapes[trial.shape] -= 1
        self._enqueue(trial)
        if trial.status in FINAL:
            self._keep_if_best(trial)
            self.on_end(trial)

    def _enqueue_new(self) -> None:
        while self._first_new < len(self.trials):
            self._enqueue(self.trials[self._first_new])
            self._first_new += 1

    def _enqueue(self, trial: TrialState) -> None:
        if trial.status in self._queues and not trial.held:
            self._queues[trial.status][trial] = None
            self._queued_shapes[trial.shape] += 1

    def _replace_checkpoint(self, trial: TrialState, checkpoint: Checkpoint | None) -> None:
        old, trial.checkpoint = trial.checkpoint, checkpoint
        if checkpoint is not None and checkpoint.file:
            self._users[checkpoint.file] += 1
        if old is not None and old.file:
            self._users[old.file] -= 1
            if not self._users[old.file]:
                del self._users[old.file]
                if not self._is_opening:
                    self.checkpoints.discard(old)

    def _keep_if_best(self, trial: TrialState) -> None:
        """Drop the checkpoint of an ended trial, or of the trial that it pushes off the podium."""
        if trial.checkpoint is None:
            return
        if not self._is_last_state(trial):
            losers = [trial]
        else:
            # Wait for Optuna's judgement, or an infeasible trial could displace the best one.
            losers = self.podium.enter(trial) if trial.is_judged else []
        for loser in losers:
            # A restore with more time, or with retry_errors, goes on from the checkpoint.
            if not (loser.was_cut_short or (loser.was_lost and self.journal is not None)):
                self._replace_checkpoint(loser, None)

    def _is_last_state(self, trial: TrialState) -> bool:
        """Whether the trial's checkpoint may stand for its last result.

        A function chooses when to give a checkpoint, so its latest counts. That of a class must be
        from the last step.
        """
        if trial.has_just_inherited:
            return False
        return self._of_function or trial.saved_steps == len(trial.results)

    def _open(self, forgets_lost: bool) -> None:
        """Check the checkpoints of a journal's trials, and requeue those that were running."""
        best = ranked(self.trials, self.settings.keep_best)
        files = set(self.checkpoints.store.names(FOLDER) if self.trials else ())
        for trial in self.trials:
            trial.store = self.checkpoints.store
            self._forget_if_dropped(trial, trial in best, files)
            if forgets_lost and not trial.is_over:
                self._forget_if_lost(trial, files)
            if trial.checkpoint is not None:
                self._users[trial.checkpoint.file] += 1
            if trial.status in FINAL:
                self._keep_if_best(trial)
            self._set_aside_if_unloadable(trial)
        self.interrupt()

    def _forget_if_dropped(self, trial: TrialState, is_best: bool, files: set[str]) -> None:
        """Forget an ended trial's checkpoint if its file is gone, since no record says so."""
        checkpoint = trial.checkpoint
        has_ended = trial.is_over or (trial.status in FINAL and not trial.is_cut)
        if checkpoint is not None and has_ended and checkpoint.blob.file not in files:
            if is_best and trial.is_over and self._is_last_state(trial):
                text = f"The checkpoint {checkpoint.file} of trial {trial.id} is missing."
                self.notice(text, text)
            trial.checkpoint = None

    def _forget_if_lost(self, trial: TrialState, files: set[str]) -> None:
        """Forget a checkpoint that is missing or damaged, so that its trial restarts at step 1."""
        checkpoint, store = trial.checkpoint, self.checkpoints.store
        if checkpoint is None or (store.is_shared and checkpoint.blob.file in files):
            return  # In a shared store, only the trial's worker reads the file.
        try:
            store.read(checkpoint.blob)
        except CheckpointError as error:
            if error.errno is not None:  # The file may be sound, and only out of reach.
                raise
            self.notice(str(error), f"Trial {trial.id} restarts at step 1: {error}")
            trial.checkpoint = None

    def _set_aside_if_unloadable(self, trial: TrialState) -> None:
        """Report what could not be unpickled, and set the trial aside if that is its configuration.

        No record is written, so the trial goes on when it is restored where the configuration
        loads.
        """
        for part, lack in trial.lacks.items():
            text = f"In the journal, {part} of trial {trial.id} holds {lack}."
            if part == CONFIGURATION and trial.status not in FINAL:
                trial.set_aside(JournalError(text))
                text += " The trial cannot run here, and the journal keeps it as it was."
            self.notice(f"{part} {lack}", text)


def _checked_copy(config: object) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(f"a configuration must be a dict, not {config!r}")
    copy = snapshot(dict(config))
    pickling.check(copy, "the configuration", call.leaving_gaps({}))
    return copy
