"""Runs each trial on its gang, one call at a time. Everything here runs on the client's loop.

When a call of a RUNNING trial ends, its outcome waits in the inbox until the runner takes a step.
The outcome for a trial that was paused is handled at once, so that it frees its workers unaided.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dask_gang._errors import GangError, PreemptedError, WorkerLostError
from dask_gang._hosting.actor import Actor
from dask_gang._hosting.call import read_reply
from dask_gang._runtime import payload
from dask_gang._runtime.loops import Callback
from dask_gang._storage.checkpoints import Checkpoint
from dask_gang.trials._actors import ClassActor, FunctionActor, Progress
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._placement import Placement, TrialGang
from dask_gang.trials._policies import CheckedPolicy
from dask_gang.trials._states import PAUSED, RUNNING
from dask_gang.trials._storage.values import UnstorableValue
from dask_gang.trials._trainable import Objective, defines, lacks_checkpoints, name_of
from dask_gang.trials._trial import Trial, Verdict


class Steps(NamedTuple):
    """What a set-up or a call for steps gave, and the checkpoint that came with its last result."""

    progress: Progress
    checkpoint: Checkpoint | None


#: A save gives a checkpoint, or None if that could not be written. Any call can fail.
Outcome = Steps | Checkpoint | BaseException | None

#: The most steps that one call takes, if they are very quick.
_LONGEST_BURST = 100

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
    #: The last result and its verdict, while they wait to be recorded together with the state.
    unsaved: tuple[dict[str, Any], Verdict] | None = None


class Executor:
    """It calls ``changed`` after each outcome, and ``crashed`` if an error is no trial's fault."""

    def __init__(
        self,
        trainable: Objective,
        experiment: Experiment,
        policy: CheckedPolicy,
        changed: Callback,
        crashed: Callable[[BaseException], None],
    ) -> None:
        self.placement = Placement(name_of(trainable), experiment, changed, crashed)
        self.runs: dict[Trial, Run] = {}
        self.inbox: dict[Trial, Outcome] = {}
        #: This counts the pauses, stops and outcomes that were handled outside a step.
        self.handled = 0
        #: The number of calls of the runner's `run` that are under way.
        self.free_runs = 0
        self._trainable = trainable
        self._can_save = defines(trainable, "save")
        self._can_resume = lacks_checkpoints(trainable) is None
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

    def stop(self, trial: Trial, timeout: float | None, *, cut: bool = False) -> None:
        self._experiment.move(trial, "stop", cut=cut)
        if trial in self.runs:
            self.leave(trial, timeout)
        self._handle_outside_step(trial)

    def leave(self, trial: Trial, timeout: float | None = None) -> None:
        """Take a trial off its gang, and drop whatever it has yet to report."""
        gang, outcome = self.runs.pop(trial).gang, self.inbox.pop(trial, None)
        self._discard(outcome)
        if isinstance(outcome, BaseException):
            self.placement.release(gang, aborted=True)
        else:
            self.placement.put_back(gang, timeout)

    def handle(self, trial: Trial) -> None:
        """Act on a trial's outcome in the inbox, and make its next call."""
        run, outcome = self.runs[trial], self.inbox.pop(trial)
        try:
            if run.unsaved is not None:
                error = self._record_unsaved(run, outcome)
            else:
                error = self._record(run, outcome)
        except UnstorableValue as refusal:
            self._discard(outcome)
            error = refusal
        if error is not None:
            return self._fail(run, error)
        every = self._experiment.settings.checkpoint_every
        is_preempted = run.gang.gang.preempted
        is_leaving = trial.status is PAUSED or (is_preempted and self._can_resume)
        is_due = is_leaving or (every is not None and run.steps % every == 0)
        is_due = is_due and self._can_save and run.steps > trial._saved_steps and not trial._over
        assert run.gang.actor is not None
        if run.unsaved is not None or is_due:
            self._call(run, self._save(run, run.gang.actor))
        elif trial.status is RUNNING and is_preempted and run.steps == trial._saved_steps:
            self._experiment.move(trial, "restart")  # It gives way now, which costs it no step.
            self.leave(trial)
        elif trial.status is RUNNING:
            self._call(run, self._step(run, run.gang.actor))
        else:
            self.leave(trial)

    def _record(self, run: Run, outcome: Outcome) -> BaseException | None:
        """Put an outcome into the experiment, and return the error in it."""
        experiment, trial = self._experiment, run.trial
        if not isinstance(outcome, Steps):
            if isinstance(outcome, Checkpoint):
                experiment.add_checkpoint(trial, outcome)
            return outcome if isinstance(outcome, BaseException) else None
        progress = outcome.progress
        for topic, text in progress.notices.items():
            experiment.notice(topic, text)
        for number, reply in enumerate(progress.replies, 1):
            result, error = read_reply(reply)
            if error is not None:
                self._discard(outcome)
                return error
            run.steps += 1
            verdict = experiment.decide(trial, run.steps, result, self._policy)
            if number < len(progress.replies):
                experiment.add_result(trial, run.steps, result, verdict)
            elif self._needs_state(trial, result, verdict):
                run.unsaved = result, verdict
            else:
                verdict = "done" if progress.returned else verdict
                experiment.add_result(trial, run.steps, result, verdict, outcome.checkpoint)
        if progress.returned:
            experiment.add_return(trial, run.steps)
        return None

    def _needs_state(self, trial: Trial, result: dict[str, Any], verdict: Verdict) -> bool:
        """Whether the trial may be preempted after this result, or end with it as one of the best.

        Preemption and the time budget come in the middle of a step, when it is too late to save.
        """
        settings, is_last = self._experiment.settings, verdict in ("stop", "done")
        if settings.is_preemptible and not settings.checkpoint_every and not is_last:
            return self._can_save and self._can_resume
        may_end = is_last or settings.time_budget is not None
        podium = self._experiment.podium
        return self._can_save and may_end and podium.has_room_for(trial, result, verdict)

    def _record_unsaved(self, run: Run, outcome: Outcome) -> BaseException | None:
        assert run.unsaved is not None
        (result, verdict), run.unsaved = run.unsaved, None
        if isinstance(outcome, BaseException):
            can_retry = run.gang.is_broken and self._experiment.can_retry(run.trial)
            if can_retry or self._is_preemption(outcome):
                return outcome
            # Nobody asked for this save, so it is no reason to fail a trial that has its result.
            text = payload.describe_error(outcome)
            self._experiment.notice(
                f"save {text}", f"The state of trial {run.trial.id} could not be kept: {text}"
            )
        checkpoint = outcome if isinstance(outcome, Checkpoint) else None
        self._experiment.add_result(run.trial, run.steps, result, verdict, checkpoint)
        return None

    def _discard(self, outcome: Outcome) -> None:
        checkpoint = outcome.checkpoint if isinstance(outcome, Steps) else outcome
        if isinstance(checkpoint, Checkpoint):
            self._experiment.checkpoints.discard(checkpoint)

    def _handle_outside_step(self, trial: Trial) -> None:
        try:
            if trial in self.inbox:
                self.handle(trial)
        except BaseException as error:
            self._crashed(error)
        self.handled += 1
        self._changed()

    def _is_preemption(self, error: BaseException) -> bool:
        """The trial's own code may hear of it before the lease does."""
        return isinstance(error, PreemptedError) and self._experiment.settings.is_preemptible

    def _fail(self, run: Run, error: BaseException) -> None:
        self.placement.release(self.runs.pop(run.trial).gang, aborted=True)
        is_false_start = isinstance(error, WorkerLostError) and not run.begun
        if self._is_preemption(error):
            if not run.trial._held:
                self._experiment.move(run.trial, "restart")
        elif is_false_start and self._false_starts < _MOST_FALSE_STARTS:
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
            self._discard(outcome)
        elif isinstance(outcome, BaseException) and lease.channel.problem is not None:
            self._crashed(outcome)  # Without the scheduler, every trial would fail in turn.
        else:
            self.inbox[trial] = outcome
            if trial.status is RUNNING:
                self._changed()
            else:
                self._handle_outside_step(trial)

    def _burst(self, run: Run) -> int:
        """How many steps the trial can take before anybody may have something to say."""
        settings = self._experiment.settings
        may_be_cut = settings.time_budget is not None or settings.is_preemptible
        if not self.free_runs or self._policy.exists or may_be_cut:
            return 0
        every = settings.checkpoint_every or _LONGEST_BURST
        left = (settings.max_steps or run.steps + _LONGEST_BURST) - run.steps
        return max(1, min(left, every - run.steps % every, _LONGEST_BURST))

    async def _begin(self, run: Run) -> Steps:
        gang, trial, checkpoint = run.gang, run.trial, run.trial._checkpoint
        state = None if checkpoint is None else await self._experiment.checkpoints.read(checkpoint)
        if gang.actor is None:
            settings, is_class = self._experiment.settings, isinstance(self._trainable, type)
            gang.actor = await Actor.create(
                gang.lease.client,
                gang.gang.workers[0],
                ClassActor if is_class else FunctionActor,
                (
                    self._trainable,
                    gang.gang,
                    settings.reuse_actors if is_class else settings.metric,
                ),
                label=name_of(self._trainable),
                gang=gang.lease.id,
            )
        if gang.actor.error is None:
            run.begun, self._false_starts = True, 0
        progress = await gang.actor.call("begin", trial.id, trial.config, state, self._burst(run))
        return await self._stored(run, progress)

    async def _step(self, run: Run, actor: Actor) -> Steps:
        progress = await actor.call("step", self._burst(run) or 1, run.gang.gang.preempted)
        return await self._stored(run, progress)

    async def _save(self, run: Run, actor: Actor) -> Checkpoint | None:
        return await self._write(run, run.steps, await actor.call("save"))

    async def _stored(self, run: Run, progress: Progress) -> Steps:
        if progress.state is None:
            return Steps(progress, None)
        step = run.steps + len(progress.replies)
        return Steps(progress._replace(state=None), await self._write(run, step, progress.state))

    async def _write(self, run: Run, step: int, state: bytes) -> Checkpoint | None:
        try:
            return await self._experiment.checkpoints.write(run.trial.id, step, state)
        except OSError as error:
            if self.runs.get(run.trial) is run:
                # A full disk ends the run, and is not the trial's failure.
                self._crashed(self._experiment.trouble_with_files() or error)
            return None
