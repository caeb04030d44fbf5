"""What a runner does. It runs on the client's loop, where Ctrl-C cannot split a change in two.

Running trials move on only within `step`. A trial that was paused or stopped leaves its workers
without that: its events are handled as they come.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import dask.config
from distributed import Client

from dask_gang._arguments import duration
from dask_gang._dask.client import loop_of
from dask_gang._errors import GangError
from dask_gang.trials._executor import Event, Executor, Run
from dask_gang.trials._judge import Judge
from dask_gang.trials._ledger import Ledger
from dask_gang.trials._policies import Decision
from dask_gang.trials._search import Feed
from dask_gang.trials._states import PAUSED, PENDING, RUNNING, SCHEDULED
from dask_gang.trials._storage.values import UnstorableValue
from dask_gang.trials._trainable import Trainable
from dask_gang.trials._trial import Shape, Trial

#: Seconds that a step under way gets to end by itself when the runner is interrupted or closed,
#: and that `start` waits for the workers of trials that were paused or stopped.
_PATIENCE = 1.0


def _grace() -> float | None:
    return duration(dask.config.get("gang.drain.grace"), "gang.drain.grace")


class Engine:
    def __init__(
        self,
        client: Client,
        trainable: type[Trainable],
        ledger: Ledger,
        judge: Judge,
        feed: Feed,
        window: int,
    ) -> None:
        self.client = client
        self._ledger = ledger
        self._judge = judge
        self._feed = feed
        self._window = window
        self._executor = Executor(
            client, trainable, ledger, post=self._post, changed=self.changed, crashed=self._crash
        )
        self._inbox: dict[Run, Event] = {}
        self._wake = asyncio.Event()
        #: How many calls of `step` or `run` are under way.
        self._steppers = 0
        #: Grows with each event that was handled outside `step`.
        self._handled = 0
        #: Grows each time that everything is given back.
        self._suspensions = 0
        self._suspended = True
        #: What went wrong while nobody was there to be told.
        self._error: BaseException | None = None
        feed.on_change = self.changed
        ledger.on_end = feed.tell

    @property
    def finished(self) -> bool:
        return not (self._ledger.has_work or self._executor.runs) and self._feed.exhausted

    @property
    def _pausing(self) -> bool:
        return any(trial.status is PAUSED for trial in self._executor.runs)

    # The runner's methods

    async def step(self) -> None:
        with self._stepping() as since:
            await self._step(since)

    async def run(self) -> None:
        try:
            with self._stepping() as since:
                while not await self._step(since):
                    pass
        except asyncio.CancelledError:
            self.suspend()
            raise

    async def start(self, trial: Trial) -> None:
        if trial.status is PAUSED and trial._over:
            self._end(trial)
        elif trial.status is PAUSED and trial in self._executor.runs:
            self._ledger.move(trial, "place")
        else:
            self._ledger.move(trial, "start")
            with self._stepping() as since:
                await self._start_now(trial, since)
        self.changed()

    async def pause(self, trial: Trial) -> None:
        self._ledger.move(trial, "pause", held=True)
        run = self._executor.runs.get(trial)
        if run is not None and run in self._inbox:
            self._post(self._inbox.pop(run))
        self._handled += 1
        self.changed()

    async def stop(self, trial: Trial) -> None:
        self._end(trial)
        self._handled += 1
        self.changed()

    async def close(self) -> None:
        try:
            while self._pausing:
                await self._next_change()
        finally:
            self.suspend()
        while self._executor.busy or self._feed.telling:
            await self._next_change()
        await self._ledger.checkpoints.settle()
        self._raise_error()

    def suspend(self) -> None:
        """Give back the workers and the journal. Trials will go on from their checkpoints."""
        self._suspensions += 1
        for run in list(self._executor.runs.values()):
            self._leave(run, _PATIENCE)
        if (grace := _grace()) is not None:
            self._executor.limit_cleanups(_PATIENCE + grace)
        self._ledger.interrupt()
        self._rest()

    def suspend_soon(self) -> None:
        """`suspend`, from any thread, and never in the middle of something else."""
        with suppress(AttributeError, RuntimeError):
            loop_of(self.client).call_soon_threadsafe(self.suspend)

    def wake(self) -> None:
        self._wake.set()

    def changed(self) -> None:
        """Something happened that `step` may be waiting for."""
        self._wake.set()
        if not self._steppers:
            self._give_back_surplus()

    # Stepping

    @contextmanager
    def _stepping(self) -> Iterator[int]:
        self._raise_error()
        if self._suspended:
            self._ledger.take_files()
            self._suspended = False
        since = self._suspensions
        self._steppers += 1
        try:
            yield since
        except asyncio.CancelledError:
            raise
        except BaseException:
            if since == self._suspensions:
                self.suspend()
            raise
        finally:
            self._steppers -= 1
            self._give_back_surplus()

    def _rest(self) -> None:
        self._suspended = True
        self._give_back_surplus()
        self._feed.rest()
        self._ledger.release_files()
        self._wake.set()

    async def _step(self, since: int) -> bool:
        """Take one step, and return whether nothing is left to do."""
        handled = self._handled
        while True:
            self._check(since)
            progressed = self._advance() or self._handled != handled
            if not progressed and self._inbox:
                self._handle(self._inbox.pop(next(iter(self._inbox))))
                progressed = True
            if not self.finished:
                if progressed:
                    return False
            else:
                self._give_back_surplus()
                if not (self._executor.busy or self._feed.busy):
                    await self._ledger.checkpoints.settle()
                    self._check(since)
                    self._feed.collect()
                    if not self.finished:
                        return False
                    self._rest()
                    return True
            await self._next_change()

    async def _next_change(self) -> None:
        self._wake.clear()
        await self._wake.wait()

    def _check(self, since: int) -> None:
        self._raise_error()
        if since != self._suspensions:
            raise GangError("the runner was closed or interrupted during this call")

    def _raise_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def _advance(self) -> bool:
        """Find the next trials and start those that can start. Return whether any moved."""
        ledger, queues = self._ledger, self._ledger.queues
        self._feed.collect()
        self._draw()
        moved = False
        if ledger.parked and self._feed.exhausted and not (queues[PENDING] or queues[SCHEDULED]):
            moved = self._unpark()
            ledger.admit()
        moved |= self._start_next()
        self._reconcile()
        return moved

    def _draw(self) -> None:
        """Have the search top up the PENDING trials."""
        self._ledger.admit()
        if not self._ledger.queues[SCHEDULED]:
            self._feed.ask(self._window - len(self._ledger.queues[PENDING]))
            self._ledger.admit()

    def _unpark(self) -> bool:
        runs = self._executor.runs
        decisions: Mapping[Trial, Decision]
        if not self._judge.chooses:
            decisions = {t: Decision.CONTINUE for t in self._ledger.parked if t not in runs}
        else:
            decisions = {} if runs else self._judge.choose(list(self._ledger.parked))
        for trial, decision in decisions.items():
            self._ledger.move(trial, "stop" if decision is Decision.STOP else "start")
        return bool(decisions)

    async def _start_now(self, trial: Trial, since: int) -> None:
        """Start a SCHEDULED trial if workers are free, or if ours are just coming free."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + _PATIENCE
        while True:
            self._place()
            if trial.status is SCHEDULED:
                await self._executor.placement.answered()
                self._check(since)
                self._place()
            is_next = trial.status is SCHEDULED and self._ledger.next_up(1) == [trial]
            if not (is_next and (self._executor.busy or self._pausing) and clock() < deadline):
                return
            with suppress(asyncio.TimeoutError):
                self._wake.clear()
                await asyncio.wait_for(self._wake.wait(), deadline - clock())
            self._check(since)

    def _place(self) -> None:
        """Start and ask for the SCHEDULED trials alone."""
        self._start_next(only_scheduled=True)
        if self._ledger.queues[SCHEDULED]:
            self._reconcile()

    def _start_next(self, only_scheduled: bool = False) -> bool:
        started = False
        while self._executor.has_idle and (self._ledger.queues[SCHEDULED] or not only_scheduled):
            waiting = self._ledger.next_up(self._window)
            trial = next((t for t in waiting if self._executor.has_slot(t._shape)), None)
            if trial is None:
                break
            self._ledger.move(trial, "place")
            self._executor.start(trial)
            started = True
            if not only_scheduled:
                self._draw()
        return started

    def _wanted(self) -> Counter[Shape]:
        waiting = [] if self._suspended else self._ledger.next_up(self._window)
        return Counter(trial._shape for trial in waiting)

    def _reconcile(self) -> None:
        wanted = self._wanted()
        self._give_back_surplus(wanted)
        self._executor.placement.request_missing(wanted)

    def _give_back_surplus(self, wanted: Counter[Shape] | None = None) -> None:
        self._ledger.admit()
        # A request whose trial has just started keeps its place in line for the search's next.
        if self._suspended or not (self._steppers and self._feed.asking):
            self._executor.placement.withdraw_surplus(self._wanted() if wanted is None else wanted)
        self._executor.trim(self._needs)

    def _needs(self, shape: Shape) -> bool:
        return not self._suspended and (
            self._ledger.waiting[shape] > 0
            or (not self._feed.exhausted and shape == self._ledger.settings.shape)
        )

    # Events

    def _post(self, event: Event) -> None:
        if event.run.trial.status is RUNNING and event.kind != "crashed":
            self._inbox[event.run] = event
            self._wake.set()
            return
        try:
            self._handle(event)
        except BaseException as error:
            self._crash(error)
        self._handled += 1
        self.changed()

    def _crash(self, error: BaseException) -> None:
        self._error = self._error or error
        self.suspend()

    def _handle(self, event: Event) -> None:
        run, trial = event.run, event.run.trial
        if event.kind == "crashed":
            raise event.value
        if event.kind in ("failed", "missed"):
            self._executor.finish(run, healthy=False)
            if event.kind == "failed":
                self._ledger.fail(trial, event.value)
            elif trial.status is RUNNING:
                self._ledger.move(trial, "restart")
            return
        if event.kind == "saved":
            self._ledger.keep(trial, event.value)
        elif event.kind == "result":
            try:
                self._record(run, event.value)
            except UnstorableValue as error:
                self._handle(Event(run, "failed", error))
        if trial in self._executor.runs:
            self._proceed(run)

    def _record(self, run: Run, result: dict[str, Any]) -> None:
        trial = run.trial
        run.steps += 1
        self._ledger.record(trial, run.steps, result, lambda: self._judge.verdict(trial, result))
        # A trial that the user has paused meanwhile stays paused, whatever the verdict.
        if trial.status is RUNNING and trial._over:
            self._end(trial)
        elif trial.status is RUNNING and trial._verdict == "pause":
            self._ledger.move(trial, "pause")

    def _proceed(self, run: Run) -> None:
        trial, every = run.trial, self._ledger.settings.checkpoint_every
        due = trial.status is PAUSED or (every is not None and run.steps % every == 0)
        if due and run.steps > trial._saved_steps and not trial._over:
            self._executor.save(run)
        elif trial.status is RUNNING:
            self._executor.step(run)
        else:
            self._executor.finish(run)

    def _end(self, trial: Trial) -> None:
        self._ledger.move(trial, "stop")
        if (run := self._executor.runs.get(trial)) is not None:
            self._leave(run, None if run.slot.call is None else _grace())

    def _leave(self, run: Run, patience: float | None) -> None:
        """Take a trial off its workers, and drop whatever it has yet to report."""
        event = self._inbox.pop(run, None)
        if event is not None and event.kind == "saved":
            self._ledger.checkpoints.discard(event.value)
        healthy = event is None or event.kind not in ("failed", "missed")
        self._executor.finish(run, healthy=healthy, patience=patience)
