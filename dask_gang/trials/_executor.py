"""Runs each trial on its gang, one actor call at a time, from the client's event loop.

When a call of a RUNNING trial ends, its outcome waits in `Executor.inbox` until the runner takes a
step. The outcome for a paused trial is handled at once, so that its workers are freed even if the
user takes no further step. `JobLife`, the state machine of jobs, decides whether a trial restarts,
fails or gives way.
"""

from __future__ import annotations

import asyncio
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from distributed.core import Status

from dask_gang._errors import (
    CheckpointError,
    GangError,
    LeaseLostError,
    StalledError,
    TimeLimitError,
)
from dask_gang._gangs.client.gang import copy_for
from dask_gang._gangs.messages import GetStacks, QuietFor
from dask_gang._hosting.actor import Actor
from dask_gang._jobs.life import (
    Headway,
    JobEffect,
    JobEvent,
    JobLife,
    JobState,
    at_checkpoint,
    event_for,
)
from dask_gang._runtime.loops import Callback
from dask_gang._spec import seconds
from dask_gang._storage.checkpoints import Checkpoint
from dask_gang._values import payload
from dask_gang.trials._actors import ClassActor, FunctionActor
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._function import Offered
from dask_gang.trials._inbox import StepInbox
from dask_gang.trials._placement import Placement, TrialGang
from dask_gang.trials._policies import CheckedPolicy
from dask_gang.trials._sending import Start, StorageTrouble
from dask_gang.trials._states import PAUSED, RUNNING
from dask_gang.trials._storage.values import UnstorableValue
from dask_gang.trials._trainable import Objective, defines, lacks_checkpoints, name_of
from dask_gang.trials._trial import TrialState, Verdict

T = TypeVar("T")


class Steps(NamedTuple):
    """What one call of the actor produced. ``checkpoint`` is the state after the latest step."""

    results: list[dict[str, Any]]
    checkpoint: Checkpoint | None = None
    #: Whether the trial's function has returned.
    returned: bool = False
    #: What the step after those in ``results`` has raised.
    error: Exception | None = None


Outcome = Steps | BaseException

#: The most steps that one call takes, if they are very quick.
_LONGEST_BURST = 100


@dataclass(eq=False)
class Stint:
    """A trial's time on one gang. A stint always has a running call or an outcome in the inbox."""

    trial: TrialState
    gang: TrialGang
    #: How many steps the trainable's state on the worker has taken, counted from the trial's start.
    steps: int
    life: JobLife
    reports: StepInbox
    #: The last result and its verdict, while a save is running. The result and the checkpoint are
    #: then recorded together.
    unsaved: tuple[dict[str, Any], Verdict] | None = None
    #: The seconds that the longest call of this stint has taken.
    longest_call: float = 0
    offered: Offered = None

    @property
    def may_miss_notice(self) -> bool:
        """Whether a worker's lifetime may end before another step and its save are done."""
        return self.gang.lease.workers_end - time.monotonic() < 3 * self.longest_call


class Executor:
    """Makes the calls of the trials' actors, and records their outcomes in the experiment.

    ``changed`` is called after each outcome, and ``crashed`` with an error that is no trial's
    fault.
    """

    def __init__(
        self,
        trainable: Objective,
        experiment: Experiment,
        policy: CheckedPolicy,
        changed: Callback,
        crashed: Callable[[BaseException], None],
    ) -> None:
        self.placement = Placement(name_of(trainable), experiment, changed, crashed)
        self.runs: dict[TrialState, Stint] = {}
        self.inbox: dict[TrialState, Outcome] = {}
        #: How many pauses, stops and outcomes were handled outside a step of the runner.
        self.handled = 0
        #: How many calls of `TrialRunner.run` are under way. Without one, the user is steering, and
        #: each call of an actor takes only one step.
        self.free_runs = 0
        self._trainable = trainable
        self._can_save = defines(trainable, "save")
        self._can_resume = lacks_checkpoints(trainable) is None
        self._experiment = experiment
        self._policy = policy
        self._changed = changed
        self._crashed = crashed
        self._false_starts = 0
        self._headway = defaultdict[TrialState, Headway](Headway)
        store = experiment.checkpoints.store
        self._store = pickle.dumps(store) if store.is_shared else None

    @property
    def pausing(self) -> bool:
        return any(trial.status is PAUSED for trial in self.runs)

    def start(self, trial: TrialState) -> None:
        """Set a trial up on an idle gang, from its checkpoint if it has one."""
        self._experiment.move(trial, "place")
        gang = self.placement.take(trial.shape)
        life = JobLife(trial.retries_left, self._false_starts)
        # `Placement` has got the gang already, so skip the states before the grant.
        for event in (JobEvent.SUBMIT, JobEvent.READY, JobEvent.GRANT):
            life.handle(event)
        reports = StepInbox(gang.lease.channel, trial, self._experiment.checkpoints)
        run = self.runs[trial] = Stint(trial, gang, trial.saved_steps, life, reports)
        self._call(run, partial(self._begin, run))

    def pause(self, trial: TrialState) -> None:
        self._experiment.move(trial, "pause", held=True)
        self._handle_outside_step(trial)

    def stop(self, trial: TrialState, timeout: float | None, *, cut: bool = False) -> None:
        self._experiment.move(trial, "stop", cut=cut)
        if trial in self.runs:
            self.leave(trial, timeout)
        self._handle_outside_step(trial)

    def leave(self, trial: TrialState, timeout: float | None = None) -> None:
        """Take a trial off its gang, and drop whatever it has yet to report."""
        run, outcome = self.runs.pop(trial), self.inbox.pop(trial, None)
        gang = run.gang
        run.reports.close()
        self._discard(outcome)
        if isinstance(outcome, BaseException):
            self.placement.release(gang, aborted=True, cause=outcome)
        else:
            self.placement.put_back(gang, timeout)

    def handle(self, trial: TrialState) -> None:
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
        is_preempted = run.gang.lease.preempted
        is_leaving = trial.status is PAUSED or (is_preempted and self._can_resume)
        is_due = is_leaving or (every is not None and run.steps % every == 0)
        is_due = is_due or (run.may_miss_notice and self._can_resume)
        can_save = self._can_save or run.offered == "resuming"
        is_due = is_due and can_save and run.steps > trial.saved_steps and not trial.is_over
        stops = at_checkpoint(preempted=is_preempted) if run.steps == trial.saved_steps else None
        if run.unsaved is not None or is_due:
            self._call(run, partial(self._ask, run, "save"))
        elif trial.status is not RUNNING:
            self.leave(trial)
        elif stops is not None and run.gang.lease.out_of_time:
            text = f"trial {trial.id} reached its time limit of {run.gang.lease.time_limit:g} s"
            self.leave(trial)
            self._follow_life(run, JobEvent.REFUSE, TimeLimitError(text))
        elif stops is not None:
            self.leave(trial)
            self._follow_life(run, stops)
        else:
            self._call(run, partial(self._ask, run, "step", self._burst(run) or 1, is_preempted))

    def _record(self, run: Stint, outcome: Outcome) -> BaseException | None:
        """Put an outcome into the experiment, and return the error in it."""
        experiment, trial = self._experiment, run.trial
        if not isinstance(outcome, Steps):
            return outcome
        if outcome.checkpoint is not None and not outcome.results:
            experiment.add_checkpoint(trial, outcome.checkpoint)
        for number, result in enumerate(outcome.results, 1):
            run.steps += 1
            verdict = experiment.decide(trial, run.steps, result, self._policy)
            if number < len(outcome.results) or outcome.error is not None:
                experiment.add_result(trial, run.steps, result, verdict)
            elif self._needs_state(run, result, verdict):
                run.unsaved = result, verdict
            else:
                verdict = "done" if outcome.returned else verdict
                experiment.add_result(trial, run.steps, result, verdict, outcome.checkpoint)
        if outcome.returned:
            experiment.add_return(trial, run.steps)
        return outcome.error

    def _needs_state(self, run: Stint, result: dict[str, Any], verdict: Verdict) -> bool:
        """Whether to save the trainable before this result is recorded.

        That is so if the trial may be preempted after the result, or may end with it as one of the
        best. Preemption and the time budget strike in the middle of a step, when it is too late to
        save.
        """
        settings, is_last = self._experiment.settings, verdict in ("stop", "done")
        if run.offered is not None:
            # A booster's rounds are many and alike, so only those just before the budget's end are
            # saved.
            is_late = self._experiment.deadline - time.monotonic() < 3 * run.longest_call
            may_end = is_last or (is_late and run.offered == "resuming")
        elif settings.is_preemptible and not settings.checkpoint_every and not is_last:
            return self._can_save and self._can_resume
        else:
            may_end = self._can_save and (is_last or settings.time_budget is not None)
        return may_end and self._experiment.podium.has_room_for(run.trial, result, verdict)

    def _record_unsaved(self, run: Stint, outcome: Outcome) -> BaseException | None:
        """Record ``run.unsaved`` now that its save has ended, or return the error to restart on."""
        assert run.unsaved is not None
        (result, verdict), run.unsaved = run.unsaved, None
        if isinstance(outcome, BaseException):
            can_retry = run.gang.is_broken and run.life.retries > 0
            if can_retry or self._event_for(run, outcome) is JobEvent.PREEMPT:
                return outcome
            # The user did not ask for this save, so its failure does not fail the trial.
            text = payload.describe_error(outcome)
            self._experiment.notice(
                f"save {text}", f"The state of trial {run.trial.id} could not be kept: {text}"
            )
        checkpoint = outcome.checkpoint if isinstance(outcome, Steps) else None
        self._experiment.add_result(run.trial, run.steps, result, verdict, checkpoint)
        return None

    def _discard(self, outcome: Outcome | None) -> None:
        if isinstance(outcome, Steps) and outcome.checkpoint is not None:
            self._experiment.checkpoints.discard(outcome.checkpoint)

    def _handle_outside_step(self, trial: TrialState) -> None:
        try:
            if trial in self.inbox:
                self.handle(trial)
        except BaseException as error:
            self._crashed(error)
        self.handled += 1
        self._changed()

    def _event_for(self, run: Stint, error: BaseException) -> JobEvent:
        """Translate an error into an event of `JobLife`.

        An error that would end a job at once counts as an ordinary failure here, since it may come
        from the trial's own code. So does a preemption of a trial that need not give way.
        """
        event, lease = event_for(error), run.gang.lease
        had_to_move = error is lease.error and lease.block.gang is None
        may_give_way = had_to_move or self._experiment.settings.is_preemptible
        is_error = event is JobEvent.REFUSE or (event is JobEvent.PREEMPT and not may_give_way)
        return JobEvent.ERROR if is_error else event

    def _fail(self, run: Stint, error: BaseException) -> None:
        self.runs.pop(run.trial).reports.close()
        self.placement.release(run.gang, aborted=True, cause=error)
        is_over = run.gang.lease.out_of_time and isinstance(error, TimeLimitError)
        if (headway := self._headway[run.trial]).is_hopeless(error, run.trial.saved_steps):
            error = headway.explain(error)
        self._follow_life(run, JobEvent.REFUSE if is_over else self._event_for(run, error), error)

    def _follow_life(self, run: Stint, event: JobEvent, error: BaseException | None = None) -> None:
        """Give ``event`` to the trial's `JobLife`, and record a failure or requeue it for free."""
        effects = run.life.handle(event)
        self._false_starts = run.life.false_starts
        is_last = run.life.state is JobState.FAILED
        if (is_last or JobEffect.CHARGE in effects) and error is not None:
            self._experiment.add_failure(run.trial, error, is_last=is_last)
        else:
            self._experiment.send_back(run.trial)

    def _call(self, run: Stint, call: Callable[[], Coroutine[None, None, Steps]]) -> None:
        run.gang.call = task = asyncio.create_task(_with_news_of_gang(run, call))
        task.add_done_callback(partial(self._called, run, time.monotonic()))

    def _called(self, run: Stint, began: float, call: asyncio.Task[Steps]) -> None:
        run.longest_call = max(run.longest_call, time.monotonic() - began)
        run.gang.call, trial, lease = None, run.trial, run.gang.lease
        error = GangError("the call was cancelled") if call.cancelled() else call.exception()
        outcome = call.result() if error is None else lease.error or error
        if self.runs.get(trial) is not run:
            self._discard(outcome)
        elif (trouble := self._trouble_of_runner(run, outcome)) is not None:
            self._discard(outcome)
            self._crashed(trouble)
        else:
            self.inbox[trial] = outcome
            if trial.status is RUNNING:
                self._changed()
            else:
                self._handle_outside_step(trial)

    def _trouble_of_runner(self, run: Stint, outcome: Outcome) -> BaseException | None:
        """The error, if the storage or the cluster is at fault and would fail every trial."""
        trouble = outcome.args[0] if isinstance(outcome, StorageTrouble) else run.reports.trouble
        if trouble is not None:
            return self._experiment.trouble_with_files() or trouble
        if not isinstance(outcome, BaseException):
            return None
        lease = run.gang.lease
        # A closing cluster stops its workers first, and its scheduler reports each as lost.
        if getattr(lease.client.cluster, "status", None) is Status.closing:
            return LeaseLostError("the cluster was closed")
        # As for a job, it is no failure of the trial if the cluster or an enclosing gang ends.
        is_refused = lease.error is not None and event_for(lease.error) is JobEvent.REFUSE
        is_refused = is_refused and not lease.out_of_time  # A time limit ends one trial.
        return outcome if is_refused or lease.channel.problem is not None else None

    def _burst(self, run: Stint) -> int:
        """How many steps one call may take. Zero if the runner must see each result first."""
        settings = self._experiment.settings
        may_be_cut = settings.time_budget is not None or settings.is_preemptible
        if not self.free_runs or self._policy.exists or may_be_cut:
            return 0
        every = settings.checkpoint_every or _LONGEST_BURST
        left = (settings.max_steps or run.steps + _LONGEST_BURST) - run.steps
        return max(1, min(left, every - run.steps % every, _LONGEST_BURST))

    async def _begin(self, run: Stint) -> Steps:
        gang, trial, lease = run.gang, run.trial, run.gang.lease
        await lease.restart_limit()
        if gang.actor is None:
            is_class, arguments = (
                isinstance(self._trainable, type),
                (self._trainable, copy_for(lease)),
            )
            gang.actor = await Actor.create(
                lease.client,
                str(lease.names[0]),
                ClassActor if is_class else FunctionActor,
                arguments if is_class else (*arguments, self._experiment.settings.metric),
                label=name_of(self._trainable),
                gang=lease.id,
            )
        if gang.actor.error is None:
            run.life.handle(JobEvent.BEGIN)
            self._false_starts = 0
        await self._experiment.checkpoints.wait_until_writable()
        start = Start(trial.id, trial.config, run.steps, run.reports.id, lease.id, self._store)
        return await self._ask(run, "begin", self._burst(run), *start)

    async def _ask(self, run: Stint, method: str, *args: object) -> Steps:
        """Call the actor, and gather what the trial reports meanwhile."""
        actor, limit = run.gang.actor, seconds(run.gang.lease.spec["stall_timeout"])
        assert actor is not None
        run.offered = None
        try:
            call = actor.call(method, *args)
            answer = await (call if limit is None else _unless_stalled(run, call, limit))
        except StorageTrouble:
            raise
        except Exception as error:
            # If the call took several steps, those before the one that raised still count.
            if actor.error is None and (results := await run.reports.take_results(actor.transfers)):
                return Steps(results, error=error)
            raise
        returned, run.offered, notices, enclosed = answer
        run.reports.add(enclosed)
        for topic, text in notices.items():
            self._experiment.notice(topic, text)
        results = await run.reports.take_results(actor.transfers)
        try:
            saved = await run.reports.take_checkpoint(actor.transfers, run.steps + len(results))
        except CheckpointError as error:
            raise StorageTrouble(error) from None
        return Steps(results, saved, returned)


async def _with_news_of_gang(run: Stint, call: Callable[[], Coroutine[None, None, Steps]]) -> Steps:
    """Await ``call``. If it fails, learn whether the gang has ended before raising.

    The gang's end may be the real cause. The scheduler announces an end before it answers any later
    question, so after one round trip ``lease.error`` is up to date.
    """
    lease = run.gang.lease
    try:
        return await call()
    except Exception:
        with suppress(GangError):
            await lease.channel.ask(QuietFor(lease.id))
        raise


async def _unless_stalled(run: Stint, call: Coroutine[Any, Any, T], limit: float) -> T:
    """Await ``call``, but raise `StalledError` after ``limit`` seconds without a sign of life.

    Runs, fits and tasks in the trial's gang count as signs of life, as a rank's collectives do.
    """
    lease, calling, quiet = run.gang.lease, asyncio.ensure_future(call), 0.0
    try:
        while not (await asyncio.wait([calling], timeout=limit - quiet))[0]:
            if (quiet := await lease.channel.ask(QuietFor(lease.id))) >= limit:
                stacks = await lease.channel.ask(GetStacks(lease.id))
                text = f"trial {run.trial.id} made no report for {limit:g} s (stall_timeout)"
                if not calling.done():
                    run.gang.abandon_actor()  # A stalled actor cannot be asked to clean up.
                    raise StalledError(f"{text}\n{stacks[0].rstrip()}", [0], stacks)
        return calling.result()
    finally:
        calling.cancel()
