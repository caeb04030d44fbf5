"""The trials of one experiment. Every change to one goes through here, and to the journal first."""

from __future__ import annotations

import logging
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import islice
from typing import Any

from dask_gang._channel import payload
from dask_gang._text import printable
from dask_gang.trials import _states
from dask_gang.trials._states import ERROR, FINAL, PAUSED, PENDING, RUNNING, SCHEDULED, TrialStatus
from dask_gang.trials._storage import errors
from dask_gang.trials._storage.checkpoints import Checkpoint, CheckpointFiles, Checkpoints
from dask_gang.trials._storage.journal import Journal
from dask_gang.trials._trial import Settings, Shape, Trial

logger = logging.getLogger("dask_gang")

#: An ordered set. A plain dict gets slow when it is emptied from the front.
Queue = OrderedDict[Trial, None]


class Ledger:
    """`add` may be called from any thread, and the rest on the client's loop."""

    def __init__(self, settings: Settings, journal: Journal | None, id: str | None = None) -> None:
        self.id = id or uuid.uuid4().hex
        self.settings = settings
        self.journal = journal
        self.checkpoints = Checkpoints() if journal is None else CheckpointFiles(journal.path)
        self.trials: list[Trial] = []
        self.queues: dict[TrialStatus, Queue] = {status: Queue() for status in TrialStatus}
        #: The PAUSED trials that are the policy's to resume.
        self.parked = Queue()
        #: How many trials of each shape will need workers without the user's doing.
        self.waiting: Counter[Shape] = Counter()
        #: Gets each trial that has just ended.
        self.on_end: Callable[[Trial], None] = lambda trial: None
        self._admitted = 0
        self._swept = False
        self._adding = threading.RLock()
        self._noticed: set[str] = set()

    def create_journal(self) -> None:
        if self.journal is not None:
            self.journal.create(
                {"type": "experiment", "id": self.id, "settings": asdict(self.settings)}
            )

    def take_files(self) -> None:
        """Lock the journal, and delete the checkpoints that an earlier runner left behind."""
        if self.journal is not None:
            self.journal.hold()
            if not self._swept:
                self._swept = True
                self.checkpoints.keep_only(
                    {trial._checkpoint.file for trial in self.trials if trial._checkpoint}
                )

    def release_files(self) -> None:
        if self.journal is not None:
            self.journal.release()

    @property
    def has_work(self) -> bool:
        return bool(self._admitted < len(self.trials) or self.queues[RUNNING] or self._any_waiting)

    @property
    def _any_waiting(self) -> bool:
        return bool(self.queues[PENDING] or self.queues[SCHEDULED] or self.parked)

    def next_up(self, most: int) -> list[Trial]:
        """The trials that may start now, in order."""
        return list(islice(self.queues[SCHEDULED] or self.queues[PENDING], most))

    def add(self, config: Any, shape: Shape, origin: dict[str, Any] | None = None) -> Trial:
        if not isinstance(config, Mapping):
            raise TypeError(f"a configuration must be a dict, not {config!r}")
        config = _snapshot(dict(config))
        payload.dump(config, "the configuration", {})
        with self._adding:
            trial = Trial(len(self.trials), config, shape, self.settings)
            trial._origin = origin
            needs = {"workers": shape.workers, "resources": dict(shape.resources)}
            self._write("trial", trial, config=config, origin=origin, **needs)
            self.trials.append(trial)  # The only change, so that Ctrl-C cannot leave half of one.
        return trial

    def admit(self) -> None:
        """Queue the trials that were added since the last call."""
        while self._admitted < len(self.trials):
            self._index(self.trials[self._admitted])
            self._admitted += 1

    def move(self, trial: Trial, event: str, *, held: bool = False) -> None:
        status = _states.after(event, trial.status, trial._name)
        if status is not trial.status:
            self._write("status", trial, status=status.value, held=held)
            self._set(trial, status, held)

    def record(
        self, trial: Trial, step: int, result: dict[str, Any], judge: Callable[[], str]
    ) -> None:
        """Keep the result of a step, with the verdict of ``judge``, which can see it."""
        replaced = trial.results[step - 1 :]
        trial.results[step - 1 :] = [result]
        try:
            verdict = judge()
            self._write("result", trial, step=step, result=result, verdict=verdict)
        except BaseException:
            trial.results[step - 1 :] = replaced
            raise
        trial._verdict = verdict

    def keep(self, trial: Trial, checkpoint: Checkpoint) -> None:
        step, file, checksum = checkpoint.step, checkpoint.file, checkpoint.checksum
        self._write("checkpoint", trial, step=step, file=file, checksum=checksum)
        self._replace_checkpoint(trial, checkpoint)

    def fail(self, trial: Trial, error: BaseException) -> None:
        """Count a failure, which ends the trial or sends it back to its checkpoint."""
        if trial.failures >= self.settings.max_failures:
            status, outcome = _states.after("fail", trial.status, trial._name), "failed"
        else:
            status = PAUSED if trial._held else _states.after("restart", trial.status, trial._name)
            outcome = f"failed, and restarts at step {trial._saved_steps + 1}"
        if self.journal is not None:
            self._write("failure", trial, status=status.value, error=errors.describe(error))
        trial.failures += 1
        if status is ERROR:
            trial.error = error
        self._set(trial, status, trial._held and status is PAUSED)
        text = payload.describe_error(error)
        self.notice(f"{status} {text}", f"Trial {trial.id} {outcome}: {text}")

    def interrupt(self) -> None:
        """Send the trials that were on workers back to their checkpoints.

        It writes nothing, because restoring a journal ends with the same step.
        """
        self.admit()
        for trial in [*self.queues[RUNNING], *self.parked]:
            if trial._over:
                self._set(trial, _states.after("stop", trial.status, trial._name), False)
            elif trial.status is RUNNING or trial._saved_steps < len(trial.results):
                self._set(trial, _states.after("restart", trial.status, trial._name), False)

    def notice(self, topic: str, text: str) -> None:
        """Tell the user, unless they have heard about ``topic`` already."""
        if topic not in self._noticed:
            self._noticed.add(topic)
            logger.warning("%s", printable(text))

    def _write(self, type: str, trial: Trial, **fields: Any) -> None:
        if self.journal is not None:
            self.journal.append({"type": type, "trial": trial.id, **fields})

    def _set(self, trial: Trial, status: TrialStatus, held: bool) -> None:
        self.admit()
        self.waiting[trial._shape] -= self._waits(trial)
        del self.queues[trial.status][trial]
        self.parked.pop(trial, None)
        trial._status, trial._held = status, held
        self._index(trial)
        if status in FINAL:
            self._replace_checkpoint(trial, None)
            self.on_end(trial)

    def _index(self, trial: Trial) -> None:
        self.queues[trial.status][trial] = None
        if trial.status is PAUSED and not trial._held:
            self.parked[trial] = None
        self.waiting[trial._shape] += self._waits(trial)

    def _waits(self, trial: Trial) -> bool:
        return trial.status in (PENDING, SCHEDULED) or trial in self.parked

    def _replace_checkpoint(self, trial: Trial, checkpoint: Checkpoint | None) -> None:
        old, trial._checkpoint = trial._checkpoint, checkpoint
        if old is not None:
            self.checkpoints.discard(old)


def _snapshot(value: Any) -> Any:
    """Copy the dicts and lists, which a caller may well change for its next trial."""
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return [_snapshot(item) for item in value] if type(value) is list else value
