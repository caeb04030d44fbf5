"""The runner's main loop: which trials start, how many gangs to hold, and when all is done.

Everything here runs on the client's event loop, where Ctrl-C cannot interrupt a change halfway.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed import Client

from dask_gang._dask.client import loop_of
from dask_gang._errors import GangError
from dask_gang._runtime import settings
from dask_gang._runtime.loops import Callback, post
from dask_gang.trials._budget import Budget
from dask_gang.trials._executor import Executor
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._optuna import OptunaSearch
from dask_gang.trials._policies import CheckedPolicy, Decision, Inherit
from dask_gang.trials._search import Search, SearchReader
from dask_gang.trials._states import PAUSED, PENDING, SCHEDULED
from dask_gang.trials._trainable import Objective
from dask_gang.trials._trial import Shape, TrialState

#: The seconds that a running step gets to end when the runner is interrupted, closed or out of
#: time. `Engine.start` waits as long for the workers of trials that were just paused or stopped.
_SHORT_WAIT = 1.0


class Engine:
    """Does the work of `TrialRunner`'s methods, by joining the search, policy and `Executor`."""

    def __init__(
        self,
        trainable: Objective,
        experiment: Experiment,
        policy: CheckedPolicy,
        search: Search | None,
    ) -> None:
        settings.check()
        self._most_requests = experiment.settings.max_resource_requests or (
            1 if isinstance(search, OptunaSearch) else settings.TRIALS_MAX_RESOURCE_REQUESTS.get()
        )
        #: None until the runner first needs the cluster, since reading results needs no client.
        self.client: Client | None = None
        self.trainable = trainable
        self.experiment = experiment
        self.policy = policy
        self.search = SearchReader(search, experiment, lambda: self.soon(self.changed))
        self._executor = Executor(trainable, experiment, policy, self.changed, self._crash)
        self._placement = self._executor.placement
        self._budget = Budget(experiment, self.changed, self._crash)
        self._wake = asyncio.Event()
        #: The number of calls of `start`, `step` and `run` that are under way.
        self._callers = 0
        #: A suspended engine holds no workers, and gives up the journal's lock.
        self._suspended = True
        #: Each call notes this count as ``since``. If the count changes during the call, something
        #: else has suspended the engine.
        self._suspensions = 0
        #: An error that came up outside a call waits here for the next call to raise it.
        self._error: BaseException | None = None

    @property
    def finished(self) -> bool:
        return not (self.experiment.has_work or self._executor.runs) and self.search.exhausted

    async def step(self) -> None:
        with self._active() as since:
            await self._step(since)

    async def run(self) -> None:
        self._executor.free_runs += 1
        try:
            with self._active() as since:
                while not await self._step(since):
                    pass
        except asyncio.CancelledError:
            self.suspend()
            raise
        finally:
            self._executor.free_runs -= 1

    async def start(self, trial: TrialState) -> None:
        if trial.status is PAUSED and trial.is_over:
            await self.stop(trial)
        elif trial.status is PAUSED and trial in self._executor.runs:
            self.experiment.move(trial, "place")
        else:
            self.experiment.move(trial, "start")
            with self._active() as since:
                await self._start_now(trial, since)
        self.changed()

    async def pause(self, trial: TrialState) -> None:
        self._executor.pause(trial)

    async def stop(self, trial: TrialState) -> None:
        self._executor.stop(trial, settings.DRAIN_GRACE.get())

    async def close(self) -> None:
        try:
            while self._executor.pausing:
                await self._next_change()
            self.experiment.check_files()
        finally:
            self.suspend()
        while self._placement.returning or self.search.telling:
            await self._next_change()
        await self.experiment.checkpoints.settle()
        self._check(self._suspensions)

    def suspend(self) -> None:
        """Give back the workers and the journal. Trials will go on from their checkpoints."""
        self._suspensions += 1
        for trial in list(self._executor.runs):
            self._executor.leave(trial, _SHORT_WAIT)
        self._limit_cleanups()
        self.experiment.interrupt()
        self._let_go()

    def soon(self, callback: Callback) -> None:
        """Call ``callback`` in a later turn of the loop. Any thread may call this.

        Calling it at once would put it in the middle of a step, which could then miss the change.
        """
        with suppress(AttributeError):  # There is no client yet, or it has closed.
            post(loop_of(self.client), callback)

    def changed(self) -> None:
        """Wake any waiting step. Between calls, release the gangs that are not needed."""
        self._wake.set()
        if not self._callers:
            self._release_surplus()

    @contextmanager
    def _active(self) -> Iterator[int]:
        """Hold the journal and workers for a call, and give them back if the call fails."""
        since = self._suspensions
        self._check(since)
        if self._suspended:
            self.experiment.take_files()
            self._suspended = False
            self._budget.start()
        self._callers += 1
        try:
            yield since
        except asyncio.CancelledError:
            raise
        except BaseException:
            if since == self._suspensions:
                self.suspend()
            raise
        finally:
            self._callers -= 1
            self._release_surplus()

    def _let_go(self) -> None:
        self._suspended = True
        self._budget.stop()
        self._release_surplus()
        self.experiment.release_files()
        self._wake.set()

    def _crash(self, error: BaseException) -> None:
        self._error = self._error or error
        self.suspend()

    def _check(self, since: int) -> None:
        """Raise a pending error, or else raise if the engine was suspended during this call."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if since != self._suspensions:
            raise GangError("the runner was closed or interrupted during this call")

    async def _next_change(self) -> None:
        self._wake.clear()
        await self._wake.wait()

    async def _step(self, since: int) -> bool:
        """Take one step, and return whether nothing is left to do."""
        executor, handled = self._executor, self._executor.handled
        while True:
            self._check(since)
            progressed = self._advance() or executor.handled != handled
            if not progressed and executor.inbox:
                executor.handle(next(iter(executor.inbox)))
                progressed = True
            if self.finished:
                self._release_surplus()
                if not (self._placement.returning or self.search.owes_study):
                    break
            elif progressed:
                return False
            await self._next_change()
        if self.experiment.checkpoints.store.is_shared:
            self.experiment.tidy()  # A trial that was stopped in a step may have written a file.
        await self.experiment.checkpoints.settle()
        self._check(since)
        self.search.collect()  # Telling the search about the last trial may have failed.
        self.experiment.check_files()
        if finished := self.finished:
            self._let_go()
        return finished

    def _advance(self) -> bool:
        """Find the next trials and start those that can start. Return whether any moved."""
        self.search.collect()
        if self.experiment.is_out_of_time:
            return self._cut()
        self._draw()
        moved = self._resume_paused()
        while self._start_next():
            moved = True
            self._draw()
        self._request_gangs()
        return moved

    def _cut(self) -> bool:
        """Stop all trials that the user has not paused, and return whether there were any."""
        waiting = (t for s in (PENDING, SCHEDULED, PAUSED) for t in self.experiment.queue(s))
        trials = {t: None for t in (*self._executor.runs, *waiting) if not t.held}
        for trial in trials:
            self._executor.stop(trial, _SHORT_WAIT, cut=True)
        if trials:
            self._limit_cleanups()
        return bool(trials)

    def _limit_cleanups(self) -> None:
        """Give up on trainables that are still cleaning up after ``gang.drain.grace``."""
        if (grace := settings.DRAIN_GRACE.get()) is not None:
            self._placement.limit_cleanups(_SHORT_WAIT + grace)

    def _room(self) -> int:
        """How many trials may ask for workers now."""
        if self.experiment.is_out_of_time:
            return 0
        if (most := self.experiment.settings.max_concurrent) is None:
            return self._most_requests
        return min(self._most_requests, most - len(self._executor.runs))

    def _draw(self) -> None:
        """Ask the search for enough PENDING trials to fill `_room`."""
        if not self.experiment.queue(SCHEDULED):
            self.search.ask(self._room() - len(self.experiment.queue(PENDING)))

    def _resume_paused(self) -> bool:
        """Resume or stop the trials that the policy paused, once no other trial is waiting."""
        experiment, runs = self.experiment, self._executor.runs
        paused = experiment.queue(PAUSED)
        if not paused or not self.search.exhausted or experiment.next_up(1):
            return False
        decisions: dict[TrialState, Decision | Inherit]
        if not self.policy.chooses:
            decisions = {trial: Decision.CONTINUE for trial in paused if trial not in runs}
        else:
            decisions = {} if runs else self.policy.choose(list(paused), experiment.trials)
        # Record every inheritance before any trial resumes and replaces its checkpoint, so that a
        # crash here does not change the outcome.
        for trial, decision in decisions.items():
            if isinstance(decision, Inherit):
                experiment.inherit(trial, TrialState.of(decision.parent), decision.config)
        for trial, decision in decisions.items():
            experiment.move(trial, "stop" if decision is Decision.STOP else "start")
        return bool(decisions)

    def _start_next(self) -> bool:
        """Start the first waiting trial that an idle gang fits. Return whether there was one."""
        if shapes := {gang.shape for gang in self._placement.idle}:
            for trial in self.experiment.next_up(self._room()):
                if trial.shape in shapes:
                    self._executor.start(trial)
                    return True
        return False

    async def _start_now(self, trial: TrialState, since: int) -> None:
        """Start a SCHEDULED trial if workers are free, or if this runner is just freeing some."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + _SHORT_WAIT
        while True:
            self._start_scheduled()
            if trial.status is SCHEDULED:
                await self._placement.answered()
                self._check(since)
                self._start_scheduled()
            coming_free = self._placement.returning or self._executor.pausing
            if not (self.experiment.next_up(1) == [trial] and coming_free and clock() < deadline):
                return
            self._wake.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), deadline - clock())
            self._check(since)

    def _start_scheduled(self) -> None:
        while self.experiment.queue(SCHEDULED):
            if not self._start_next():
                return self._request_gangs()

    def _request_gangs(self) -> None:
        self._placement.request(self._release_surplus(), self.client)

    def _release_surplus(self) -> Counter[Shape]:
        """Withdraw needless requests, and release idle gangs that are needless or must go.

        Return how many gangs of each shape the waiting trials need.
        """
        waiting = [] if self._suspended else self.experiment.next_up(self._room())
        wanted = Counter(trial.shape for trial in waiting)
        # While the search is drawing a configuration, spare requests keep their places in the
        # scheduler's queue for that trial.
        if self._suspended or not (self._callers and self.search.asking):
            self._placement.withdraw(keep=wanted)
        for gang in list(self._placement.idle):
            needed = self.experiment.waits_for(gang.shape) or self.search.may_give(gang.shape)
            if self._suspended or gang.must_go or not needed:
                self._placement.release(gang, aborted=False)
        if self._suspended:
            self.search.end_thread()
        return wanted
