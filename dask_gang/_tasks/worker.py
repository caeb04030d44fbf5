"""A worker's runtime for waiting tasks: ties an engine to Dask's tasks, slots and scheduler."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import logging
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import dask.config
from dask.typing import Key
from distributed import Reschedule
from distributed.core import Status
from distributed.worker_state_machine import TaskState

from dask_gang import _arguments
from dask_gang._channel.scope import Scope, TaskScope, current_block
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import parking, parking_waits
from dask_gang._dask.worker import around_execute
from dask_gang._dask.wrapping import ProcessWrappers
from dask_gang._errors import GangError
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.failures import is_too_deep
from dask_gang._tasks.handle import block_until, future_event
from dask_gang._tasks.job import Inherited, Job, current_job
from dask_gang._tasks.loans import Loan, Loans, call_soon
from dask_gang._tasks.loop import can_await
from dask_gang._tasks.marks import Mark, mark_of
from dask_gang._tasks.mover import Mover
from dask_gang._tasks.trees import WorkerTree, task_thread
from dask_gang._tasks.waiters import waiters_on
from dask_gang._text import age, printable

logger = logging.getLogger("dask_gang")

#: While the engine has jobs, it is reviewed at intervals of this many seconds.
_TICK = 0.025
#: A change is reviewed after this many seconds, since a slot that is refilled at once is no news.
_SETTLE = 0.002
#: Reports to the scheduler in which only counts have changed are this many seconds apart.
_COUNTS = 0.2


class _Parking:
    can_await = staticmethod(can_await)

    def can_park(self) -> bool:
        # A direct call's children block on locks, so one must not park while it holds a lock.
        job = current_job()
        return job is not None and isinstance(job.tree, WorkerTree)

    def wait(self, future: concurrent.futures.Future[Any]) -> None:
        block_until(future_event(future))


PARKING = ProcessWrappers(functools.partial(parking_waits.install, _Parking()))


def _seconds(name: str) -> float:
    seconds = _arguments.duration(dask.config.get(name), name)
    return float("inf") if seconds is None else seconds


class TaskRuntime(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        slots = parking.slots_of(self.worker)
        self._patience = _seconds("gang.tasks.patience")
        self._blocked_warning = _seconds("gang.tasks.blocked-warning")
        # The spare carrier lets parked jobs resume while a driver blocks one of the others.
        self.engine = Engine(
            slots, carriers=slots + 1, patience=self._patience, changed=self._review_soon
        )
        self.mover = Mover(agent, self.engine)
        self.loans = Loans(self.worker)
        self._new_tree = functools.partial(WorkerTree, self.engine, self.loans, self.mover.send)
        self._roots: dict[Key, Job] = {}
        #: The parents of what other code has spawned, by the key of its task or else its scope.
        self._parents: dict[Key | Scope, Job] = {}
        #: The ordinary tasks whose children were cancelled with them.
        self._abandoned: weakref.WeakSet[TaskState] = weakref.WeakSet()
        self._timer: asyncio.TimerHandle | None = None
        self._review_due = False
        self._reported: object = None
        self._counts: dict[str, int] = {}
        self._counts_due = 0.0
        self._warned_of: set[str] = set()
        for task in parking.tasks_with_slots(self.worker):
            self.engine.enter(task, force=True)
        waiters_on(self.worker).on_secede = lambda: call_soon(agent.loop, self._review_in, 0)
        agent.teardown.enter_context(PARKING)
        agent.teardown.enter_context(around_execute(self.worker, self._execute))
        agent.teardown.enter_context(parking.after_free_keys(self.worker, self._cancel_roots))
        agent.teardown.callback(self._close)

    def parent_for(self, scope: Scope) -> Job:
        """The parent of children spawned by an ordinary task, a rank or an actor."""
        key = scope.key if isinstance(scope, TaskScope) else None
        owner = scope if key is None else key
        with self.engine.lock:
            if (parent := self._parents.get(owner)) is not None:
                return parent
            parent = self._parents[owner] = Job(self._new_tree(scope.label, key))
        parent.when_done(lambda: self._parents.pop(owner, None))
        scope.on_end(parent.finish)
        if self.engine.closed:
            parent.cancel()
        elif key is not None:
            # It may have been cancelled while it had no children.
            call_soon(self.agent.loop, self._cancel_roots, [key])
        return parent

    # Dask's tasks

    async def _execute(self, original: Callable[..., Any], key: Key, **kwargs: Any) -> Any:
        task = parking.task_of(self.worker, key)
        if task is None:
            return await original(key, **kwargs)
        try:
            if (mark := mark_of(task)) is None:
                if not self.engine.enter(task):
                    await self._wait_for_slot(task)
                event = await original(key, **kwargs)
                # Its children were cancelled with it, so it is no use if it was asked for again.
                return parking.rescheduling(key) if task in self._abandoned else event
            self.engine.leave(task)
            run = functools.partial(self._run_root, task, mark)
            return await parking.execute_through(task, run, lambda: original(key, **kwargs))
        finally:
            self._abandoned.discard(task)
            self.loans.task_ends(task)
            self.engine.leave(task)

    async def _wait_for_slot(self, task: TaskState) -> None:
        admitted = self.agent.loop.create_future()
        self.engine.enter_later(task, lambda: call_soon(self.agent.loop, admitted.set_result, 0))
        await asyncio.wait([admitted], timeout=min(self._patience, 1e6))
        self.engine.enter(task, force=True)

    async def _run_root(self, task: TaskState, mark: Mark, spec: Any, data: Any) -> Any:
        key, loop = task.key, self.agent.loop
        job = Job(self._new_tree(f"task {key!r}", key), None, spec, ((data,), {}))
        job.thread_state = functools.partial(task_thread, self.worker, key, key, time.time())
        job.inherited, job.context = Inherited(current_block.get()), contextvars.copy_context()
        job.loan = Loan(self.loans, task)
        # Even a cancelled body keeps its task running until it has stopped.
        stopped = loop.create_future()
        job.on_stop = lambda: call_soon(loop, stopped.set_result, None)
        job.when_done(job.loan.end)
        self._roots[key] = job
        try:
            if parking.is_cancelled(task) or self.engine.closed:
                raise Reschedule
            self.engine.add_root(job, urgent=mark is Mark.MOVED)
            self._review_in(_TICK)
            await asyncio.wait([stopped])
        finally:
            del self._roots[key]
            job.cancel()
        if job.cancelled and self.engine.problem is None:
            # Dask drops a cancelled task, and runs one that has been asked for again.
            raise Reschedule
        if isinstance(job.error, SystemExit | KeyboardInterrupt):
            # These would stop the worker's loop.
            raise GangError(f"the task raised {job.error!r}") from job.error
        if job.error is not None and is_too_deep(job.error):
            name = type(job.error).__name__
            raise GangError(f"the task raised a {name} that nests too many others to be sent")
        return job.outcome()

    def _cancel_roots(self, keys: Iterable[Key]) -> None:
        if not self._roots and not self._parents:
            return
        for key in keys:
            task = parking.task_of(self.worker, key)
            if task is not None and parking.is_cancelled(task):
                if job := self._roots.get(key):
                    job.cancel()
                elif job := self._parents.get(key):
                    self._abandoned.add(task)
                    job.cancel()

    def _close(self) -> None:
        stays = self.worker.status in (Status.running, Status.paused)
        self.engine.close("the dask-gang plugin was unregistered" if stays else None)
        for job in [*self._roots.values(), *self._parents.copy().values()]:
            job.cancel()
        self.mover.close()
        waiters_on(self.worker).on_secede = None
        if self._timer is not None:
            self._timer.cancel()

    # Reviews

    def _review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            call_soon(self.agent.loop, self._review_in, _SETTLE)

    def _review_in(self, seconds: float) -> None:
        when = self.agent.loop.time() + seconds
        if self._timer is None or when < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.agent.loop.call_at(when, self._review)

    def _review(self) -> None:
        self._review_due = False
        self._timer = None
        if self.engine.closed:
            return
        self.engine.review(parking.tasks_with_slots(self.worker))
        self.loans.repay()
        self._log_blocked_carriers()
        self._report()
        if self.engine.is_active():
            self._review_in(_TICK)

    def _report(self) -> None:
        engine = self.engine
        with engine.lock:
            state = {
                "load": engine.load(),
                "gangs": self.mover.offer(),
                "active": engine.is_active(),
            }
            on_carriers = sum(carrier.fiber is not None for carrier in engine.carriers)
            counts = {"parked": engine.started - on_carriers, "spare": engine.backlog.size}
        stream, now = self.agent.stream, time.monotonic()
        if self._reported != (stream, state) or (counts != self._counts and now > self._counts_due):
            self._reported, self._counts, self._counts_due = (stream, state), counts, now + _COUNTS
            stream.send("tasks_state", **state, **counts)

    def _log_blocked_carriers(self) -> None:
        carriers = self.engine.carriers
        for carrier in carriers:
            job, seconds = carrier.fiber, time.monotonic() - carrier.since
            if not isinstance(job, Job) or seconds < self._blocked_warning:
                continue
            # The jobs on an idle carrier are held up too if this one has the slot that they need.
            held_up = (c for c in carriers if c is carrier or (carrier.has_slot and not c.fiber))
            if job.name in self._warned_of or not any(c.keeps_waiting() for c in held_up):
                continue
            frame = sys._current_frames().get(carrier.thread.ident or 0)
            self._warned_of.add(job.name)
            logger.warning(
                "On worker %s, %s has blocked its carrier thread for %s, while parked tasks that "
                "need that thread or its slot are ready to resume. It is at:\n%s",
                self.worker.address,
                printable(job.name),
                age(seconds),
                "".join(traceback.format_stack(frame)) if frame else "",
            )
