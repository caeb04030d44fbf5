"""Runs each trial on its gang, one call at a time. Everything here runs on the client's loop.

When a call of a RUNNING trial ends, its outcome waits in the inbox until the runner takes a step.
The outcome for a trial that was paused is handled at once, so that it frees its workers unaided.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask_gang._errors import GangError, WorkerLostError
from dask_gang._hosting.actor import Actor
from dask_gang._runtime.loops import Callback
from dask_gang._storage.checkpoints import Checkpoint
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._placement import Placement, TrialGang
from dask_gang.trials._policies import CheckedPolicy
from dask_gang.trials._states import PAUSED, RUNNING
from dask_gang.trials._storage.values import UnstorableValue
from dask_gang.trials._trainable import Trainable, TrainableActor
from dask_gang.trials._trial import Trial

#: A set-up gives None, a step its result and a save its checkpoint, unless the call fails.
Outcome = dict[str, Any] | Checkpoint | BaseException | None

#: A worker that is lost before a trial has begun on it does not count against the trial. After this
#: many such losses in a row it does, since importing the trainable may be what kills the workers.
_MOST_FALSE_STARTS = 5


@dataclass(eq=False)
class Run:
    """A trial's time on one gang. It has a call under way, or else an outcome in the inbox."""

    trial: Trial
    gang: TrialGang
    #: The number of steps that the trainable has behind it.
    steps: int
    #: Whether the configuration has been sent to the actor.
    begun: bool = False


class Executor:
    """It calls ``changed`` after each outcome, and ``crashed`` if an error is no trial's fault."""

    def __init__(
        self,
        trainable: type[Trainable],
        experiment: Experiment,
        policy: CheckedPolicy,
        changed: Callback,
        crashed: Callable[[BaseException], None],
    ) -> None:
        self.placement = Placement(trainable.__name__, experiment, changed, crashed)
        self.runs: dict[Trial, Run] = {}
        self.inbox: dict[Trial, Outcome] = {}
        #: This counts the pauses, stops and outcomes that were handled outside a step.
        self.handled = 0
        self._trainable = trainable
        self._experiment = experiment
        self._policy = policy
        self._changed = changed
        self._crashed = crashed
        self._false_starts = 0

    @property
    def pausing(self) -> bool:
        return any(trial.status is PAUSED for trial in self.runs)

    def start(self, trial: Trial) -> None:
        """Set a trial up on an idle gang, from its checkpoint if it has one."""
        self._experiment.move(trial, "place")
        run = self.runs[trial] = Run(trial, self.placement.take(trial._shape), trial._saved_steps)
        self._call(run, self._begin(run))

    def pause(self, trial: Trial) -> None:
        self._experiment.move(trial, "pause", held=True)
        self._handle_outside_step(trial)

    def stop(self, trial: Trial, timeout: float | None) -> None:
        self._experiment.move(trial, "stop")
        if trial in self.runs:
            self.leave(trial, timeout)
        self._handle_outside_step(trial)

    def leave(self, trial: Trial, timeout: float | None = None) -> None:
        """Take a trial off its gang, and drop whatever it has yet to report."""
        gang, outcome = self.runs.pop(trial).gang, self.inbox.pop(trial, None)
        if isinstance(outcome, Checkpoint):
            self._experiment.checkpoints.discard(outcome)
        if isinstance(outcome, BaseException):
            self.placement.release(gang, aborted=True)
        else:
            self.placement.put_back(gang, timeout)

    def handle(self, trial: Trial) -> None:
        """Act on a trial's outcome in the inbox, and make its next call."""
        run, outcome = self.runs[trial], self.inbox.pop(trial)
        if isinstance(outcome, BaseException):
            return self._fail(run, outcome)
        if isinstance(outcome, Checkpoint):
            self._experiment.add_checkpoint(trial, outcome)
        elif outcome is not None:
            run.steps += 1
            try:
                self._experiment.add_result(trial, run.steps, outcome, self._policy)
            except UnstorableValue as error:
                return self._fail(run, error)
        every = self._experiment.settings.checkpoint_every
        save_is_due = trial.status is PAUSED or (every is not None and run.steps % every == 0)
        assert run.gang.actor is not None
        if save_is_due and run.steps > trial._saved_steps and not trial._over:
            self._call(run, self._save(run, run.gang.actor))
        elif trial.status is RUNNING:
            self._call(run, run.gang.actor.call("step"))
        else:
            self.leave(trial)

    def _handle_outside_step(self, trial: Trial) -> None:
        try:
            if trial in self.inbox:
                self.handle(trial)
        except BaseException as error:
            self._crashed(error)
        self.handled += 1
        self._changed()

    def _fail(self, run: Run, error: BaseException) -> None:
        self.placement.release(self.runs.pop(run.trial).gang, aborted=True)
        is_false_start = isinstance(error, WorkerLostError) and not run.begun
        if is_false_start and self._false_starts < _MOST_FALSE_STARTS:
            self._false_starts += 1
            if run.trial.status is RUNNING:
                self._experiment.move(run.trial, "restart")
        else:
            self._experiment.add_failure(run.trial, error)

    def _call(self, run: Run, call: Coroutine[None, None, Outcome]) -> None:
        run.gang.call = task = asyncio.create_task(call)
        task.add_done_callback(partial(self._called, run))

    def _called(self, run: Run, call: asyncio.Task[Outcome]) -> None:
        run.gang.call, trial, lease = None, run.trial, run.gang.lease
        error = GangError("the call was cancelled") if call.cancelled() else call.exception()
        outcome = call.result() if error is None else lease.error or error
        if self.runs.get(trial) is not run:
            if isinstance(outcome, Checkpoint):
                self._experiment.checkpoints.discard(outcome)
        elif isinstance(outcome, BaseException) and lease.channel.problem is not None:
            self._crashed(outcome)  # Without the scheduler, every trial would fail in turn.
        else:
            self.inbox[trial] = outcome
            if trial.status is RUNNING:
                self._changed()
            else:
                self._handle_outside_step(trial)

    async def _begin(self, run: Run) -> None:
        gang, checkpoint = run.gang, run.trial._checkpoint
        state = None if checkpoint is None else await self._experiment.checkpoints.read(checkpoint)
        if gang.actor is None:
            gang.actor = await Actor.create(
                gang.lease.client,
                gang.gang.workers[0],
                TrainableActor,
                (self._trainable, gang.gang, self._experiment.settings.reuse_actors),
                label=self._trainable.__name__,
                gang=gang.lease.id,
            )
        if gang.actor.error is None:
            run.begun, self._false_starts = True, 0
        for topic, text in (await gang.actor.call("begin", run.trial.config, state)).items():
            self._experiment.notice(topic, text)

    async def _save(self, run: Run, actor: Actor) -> Checkpoint | None:
        state = await actor.call("save")
        try:
            return await self._experiment.checkpoints.write(run.trial.id, run.steps, state)
        except OSError as error:
            if self.runs.get(run.trial) is run:
                self._crashed(error)  # A full disk ends the run, and is not the trial's failure.
            return None
