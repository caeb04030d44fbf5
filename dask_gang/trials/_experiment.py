"""The trials of one runner. Every change to a trial is made here, and is journalled first."""

from __future__ import annotations

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from dask_gang._errors import GangError
from dask_gang._hosting import call
from dask_gang._runtime import payload
from dask_gang._storage.checkpoints import Checkpoint, Checkpoints
from dask_gang._text import listing, printable
from dask_gang.trials import _metrics
from dask_gang.trials._policies import CheckedPolicy
from dask_gang.trials._records import Added, Failed, Moved, Record, Saved, Stepped, store_error
from dask_gang.trials._states import (
    ERROR,
    FINAL,
    PAUSED,
    PENDING,
    RUNNING,
    SCHEDULED,
    Event,
    TrialStatus,
    after,
)
from dask_gang.trials._storage.journal import Journal, JournalError
from dask_gang.trials._trial import CONFIGURATION, Origin, Settings, Shape, Trial

logger = logging.getLogger("dask_gang")


class Experiment:
    """Any thread may call `add` and read `has_work`. The rest is for the client's loop."""

    def __init__(
        self, id: str, settings: Settings, trials: list[Trial], journal: Journal | None
    ) -> None:
        self.id = id
        self.settings = settings
        self.trials = trials
        self.journal = journal
        self.checkpoints = Checkpoints(None if journal is None else journal.path)
        #: This is called with each trial that has just ended.
        self.on_end: Callable[[Trial], None] = lambda trial: None
        # The queues are OrderedDicts, because a plain dict gets slow when emptied from the front.
        self._queues: dict[TrialStatus, OrderedDict[Trial, None]] = {
            status: OrderedDict() for status in (PENDING, SCHEDULED, PAUSED)
        }
        self._queued_shapes: Counter[Shape] = Counter()
        #: The trials from this index on were added so lately that no queue has them yet.
        self._first_new = 0
        self._adding = threading.RLock()
        self._has_tidied = False
        self._noticed: set[str] = set()
        for trial in trials:
            self._verify_checkpoint(trial)
            self._set_aside_if_unloadable(trial)
        self.interrupt()

    def take_files(self) -> None:
        """Lock the journal, and delete the checkpoints that an earlier runner left behind."""
        if self.journal is not None:
            self.journal.hold()
            if not self._has_tidied:
                self._has_tidied = True
                self.checkpoints.keep_only(t._checkpoint for t in self.trials if t._checkpoint)

    def check_files(self) -> None:
        """Raise if the journal has been replaced or deleted since the last record."""
        if self.journal is not None:
            self.journal.check()

    def release_files(self) -> None:
        if self.journal is not None:
            self.journal.release()

    @property
    def has_work(self) -> bool:
        """Whether any trial is waiting to start or to resume."""
        return self._first_new < len(self.trials) or any(self._queues.values())

    def queue(self, status: TrialStatus) -> Mapping[Trial, None]:
        """The trials that wait in a status, oldest first, but none that the user has paused."""
        self._enqueue_new()
        return self._queues[status]

    def next_up(self, most: int) -> list[Trial]:
        """The trials that may start now, in order."""
        return list(islice(self.queue(SCHEDULED) or self.queue(PENDING), most))

    def waits_for(self, shape: Shape) -> bool:
        self._enqueue_new()
        return self._queued_shapes[shape] > 0

    def add(self, config: object, shape: Shape, origin: Origin | None = None) -> Trial:
        if not isinstance(config, Mapping):
            raise TypeError(f"a configuration must be a dict, not {config!r}")
        try:
            copy = _snapshot(dict(config))
        except RecursionError:
            raise ValueError("the configuration is nested too deeply, or contains itself") from None
        call.dump(copy, "the configuration")
        with self._adding:
            trial = Trial(len(self.trials), copy, shape, self.settings, origin)
            self._write(Added(trial.id, copy, origin, shape.workers, dict(shape.resources)))
            self.trials.append(trial)  # This is the only change, so Ctrl-C cannot leave half of it.
        return trial

    def move(self, trial: Trial, event: Event, *, held: bool = False) -> None:
        status = after(event, trial.status, trial.id)
        if status is not trial.status:
            self._write(Moved(trial.id, status.value, held))
            self._set(trial, status, held)

    def add_result(
        self, trial: Trial, step: int, result: dict[str, Any], policy: CheckedPolicy
    ) -> None:
        """Keep the result of a step, and then pause or end the trial if that is called for."""
        if flaw := self.settings.flaw(result):
            names = listing(_metrics.columns(result), 10) or "no keys"
            keys = f" (it has {names})" if flaw == "missing" else ""
            self.notice(
                f"metric {flaw}",
                f"The metric {self.settings.metric!r} is {flaw} in the result of trial {trial.id}, "
                f"step {step}{keys}. A trial that ends on such a result is never the best.",
            )
        # The policy must find the result in the trial before the record can be written.
        replaced, trial.results[step - 1 :] = trial.results[step - 1 :], [result]
        try:
            verdict = policy.verdict(trial, result)
            self._write(Stepped(trial.id, step, result, verdict))
        except BaseException:
            trial.results[step - 1 :] = replaced
            raise
        trial._verdict = verdict
        # A trial that the user has paused meanwhile stays paused, whatever the verdict.
        if trial.status is RUNNING and verdict != "continue":
            self.move(trial, "stop" if trial._over else "pause")

    def add_checkpoint(self, trial: Trial, checkpoint: Checkpoint) -> None:
        self._write(Saved(trial.id, checkpoint.step, checkpoint.file, checkpoint.checksum))
        self._replace_checkpoint(trial, checkpoint)

    def add_failure(self, trial: Trial, error: BaseException) -> None:
        """Count a failure, which ends the trial or sends it back to its checkpoint."""
        if trial.failures >= self.settings.max_failures:
            status, outcome = after("fail", trial.status, trial.id), "failed"
        else:
            status = PAUSED if trial._held else after("restart", trial.status, trial.id)
            outcome = f"failed, and restarts at step {trial._saved_steps + 1}"
        if self.journal is not None:
            self._write(Failed(trial.id, status.value, store_error(error)))
        trial.failures += 1
        if status is ERROR:
            trial.error = error
        self._set(trial, status, held=status is PAUSED)
        text = payload.describe_error(error)
        self.notice(f"{status} {text}", f"Trial {trial.id} {outcome}: {text}")

    def interrupt(self) -> None:
        """Send the trials that were on workers back to their checkpoints.

        It writes nothing, because restoring a journal ends with the same step.
        """
        for trial in [*(t for t in self.trials if t.status is RUNNING), *self.queue(PAUSED)]:
            if trial._over:
                self._set(trial, after("stop", trial.status, trial.id))
            elif trial.status is RUNNING or trial._saved_steps < len(trial.results):
                self._set(trial, after("restart", trial.status, trial.id))

    def notice(self, topic: str, text: str) -> None:
        """Tell the user, unless they have heard about ``topic`` already."""
        if topic not in self._noticed:
            self._noticed.add(topic)
            logger.warning("%s", printable(text))

    def _write(self, record: Record) -> None:
        if self.journal is not None:
            self.journal.append(record.as_dict())

    def _set(self, trial: Trial, status: TrialStatus, held: bool = False) -> None:
        self._enqueue_new()
        if trial in self._queues.get(trial.status, ()):
            del self._queues[trial.status][trial]
            self._queued_shapes[trial._shape] -= 1
        trial._status, trial._held = status, held
        self._enqueue(trial)
        if status in FINAL:
            self._replace_checkpoint(trial, None)
            self.on_end(trial)

    def _enqueue_new(self) -> None:
        while self._first_new < len(self.trials):
            self._enqueue(self.trials[self._first_new])
            self._first_new += 1

    def _enqueue(self, trial: Trial) -> None:
        if trial.status in self._queues and not trial._held:
            self._queues[trial.status][trial] = None
            self._queued_shapes[trial._shape] += 1

    def _replace_checkpoint(self, trial: Trial, checkpoint: Checkpoint | None) -> None:
        old, trial._checkpoint = trial._checkpoint, checkpoint
        if old is not None:
            self.checkpoints.discard(old)

    def _verify_checkpoint(self, trial: Trial) -> None:
        """Forget the checkpoint of a restored trial if it is of no more use, or is damaged."""
        if trial.status in FINAL or trial._over:
            trial._checkpoint = None
        elif trial._checkpoint is not None:
            try:
                self.checkpoints.read_file(trial._checkpoint)
            except GangError as error:
                self.notice(str(error), f"Trial {trial.id} restarts at step 1: {error}")
                trial._checkpoint = None

    def _set_aside_if_unloadable(self, trial: Trial) -> None:
        """Nothing is written, so the trial goes on wherever its configuration can be loaded."""
        for part, lack in trial._lacks.items():
            text = f"In the journal, {part} of trial {trial.id} holds {lack}."
            if part == CONFIGURATION and trial.status not in FINAL:
                trial._status, trial.error = ERROR, JournalError(text)
                text += " The trial cannot run here, and the journal keeps it as it was."
            self.notice(f"{part} {lack}", text)


def _snapshot(value: Any) -> Any:
    """Copy the dicts and lists, which a caller may well change for its next trial."""
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return [_snapshot(item) for item in value] if type(value) is list else value
