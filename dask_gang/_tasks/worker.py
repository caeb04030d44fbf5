"""A worker's runtime for waiting tasks: ties an engine to Dask's tasks, slots and scheduler."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Reschedule
from distributed.core import Status
from distributed.worker_state_machine import TaskState

from dask_gang._channel.messages import handles
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import parking, parking_waits
from dask_gang._dask.patches import Feature, Name, SharedPatches, is_available, patched
from dask_gang._errors import GangError
from dask_gang._runtime import settings
from dask_gang._runtime.clients import CLOSED, wait_on
from dask_gang._runtime.future import Background, Work
from dask_gang._runtime.loops import post
from dask_gang._runtime.scope import Scope, TaskScope, current_block
from dask_gang._tasks.dask_wait import WAITING_FOR_HANDLES
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.failures import is_too_deep
from dask_gang._tasks.inherited import Inherited
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.loans import Loan, Loans
from dask_gang._tasks.marks import Mark, mark_of
from dask_gang._tasks.messages import (
    GiverOrTakerLost,
    Origin,
    StopTaking,
    TakeFrom,
    TreeOver,
)
from dask_gang._tasks.moving.exchange import Exchange
from dask_gang._tasks.reporting import COUNTS, Reporter
from dask_gang._tasks.trees import WorkerTree, thread_state_for, tree_of
from dask_gang._tasks.waiters import Waiters, waiters
from dask_gang._text import age, printable

logger = logging.getLogger("dask_gang")

#: While the engine has jobs, `_review` runs at intervals of this many seconds.
_TICK = 0.025
#: `_review` runs this many seconds after a change, so a slot that is refilled at once is not
#: reported.
_SETTLE = 0.002


def _can_park() -> bool:
    return (job := current_job()) is not None and job.tree.always_parks


async def _await_on(loop: asyncio.AbstractEventLoop, work: Work[Any]) -> Any:
    return await Background(loop, CLOSED).submit(work)._outcome()


PARKING = SharedPatches(partial(parking_waits.install, _can_park, wait_on, _await_on))


class TaskRuntime(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        slots = parking.slots_of(self.worker)
        patience = settings.TASKS_PATIENCE.get()
        self._patience = math.inf if patience is None else patience
        self._blocked_warning = settings.TASKS_BLOCKED_WARNING.get()
        # The spare carrier lets parked jobs resume while a job that holds a lease, and so has no
        # slot, blocks one of the others.
        self.engine = Engine(
            slots, carriers=slots + 1, patience=self._patience, changed=self._review_soon
        )
        self.loans = Loans(self.worker)
        self._reporter = Reporter(agent, self.engine)
        self._exchange = Exchange(agent, self.engine, self._tree_for, self._reporter.announce)
        self._roots: dict[Key, Job] = {}
        #: The stand-in parent of each ordinary task, rank or actor that has spawned children, by
        #: the task's key or else by the scope.
        self._parents: dict[Key | Scope, Job] = {}
        #: The ordinary tasks whose children were cancelled with them.
        self._abandoned: weakref.WeakSet[TaskState] = weakref.WeakSet()
        self._timer: asyncio.TimerHandle | None = None
        self._review_due = False
        #: How many children had been added to the backlog at the latest review, and how many were
        #: still in it.
        self._backlog_seen = 0, 0
        self._warned_of: set[str] = set()
        for task in parking.tasks_with_slots(self.worker):
            self.engine.enter(task, force=True)
        self._waiters = waiters.setdefault(self.worker, Waiters())
        self._waiters.on_secede = partial(post, agent.loop, partial(self._review_in, 0))
        self.available = is_available(Feature.TASKS, self.worker)
        if self.available:
            agent.teardown.enter_context(PARKING)
            agent.teardown.enter_context(WAITING_FOR_HANDLES)
            agent.teardown.enter_context(patched(None, {Name.EXECUTE: self._execute}, self.worker))
            agent.teardown.enter_context(parking.after_free_keys(self.worker, self._cancel_roots))
        agent.teardown.callback(self._close)

    @handles(TakeFrom)
    def _take_from(self, order: TakeFrom) -> Awaitable[None]:
        # The engine learns that an ordinary task has seceded only when it is reviewed.
        self.engine.review(parking.tasks_with_slots(self.worker))
        return self._exchange.take_from(order)

    @handles(StopTaking)
    def _stop_taking(self, order: StopTaking) -> None:
        self._exchange.stop_taking()

    @handles(GiverOrTakerLost)
    def _worker_lost(self, message: GiverOrTakerLost) -> None:
        self._exchange.worker_lost(message.address)

    @handles(TreeOver)
    def _tree_over(self, message: TreeOver) -> None:
        self._exchange.tree_over(message.tree)

    def _tree_for(self, origin: Origin) -> WorkerTree:
        return WorkerTree(self.engine, self.loans, self._exchange.place, origin)

    def _new_tree(self, label: str, key: Key | None) -> WorkerTree:
        # The tree's gang is the one that the code was started in, which is that of the outermost
        # block.
        gang = current_block.get().gangs()[-1]
        tree = self._tree_for(Origin(uuid.uuid4().hex, label, self._exchange.address, key, gang))
        tree.started = time.monotonic()
        return tree

    def parent_for(self, scope: Scope) -> Job:
        """The parent of children spawned by an ordinary task, a rank or an actor."""
        key = scope.key if isinstance(scope, TaskScope) else None
        owner = scope if key is None else key
        with self.engine.lock:
            if (parent := self._parents.get(owner)) is not None:
                return parent
            parent = self._parents[owner] = Job(tree := self._new_tree(scope.label, key))
        parent.when_done(partial(self._reporter.tree_over, tree))
        parent.when_done(lambda: self._parents.pop(owner, None))
        scope.on_end(parent.finish)
        if self.engine.closed:
            parent.cancel()
        elif key is not None:
            # The Dask task may have been cancelled while it had no children.
            post(self.agent.loop, partial(self._cancel_roots, [key]))
        return parent

    # Dask's tasks

    async def _execute(
        self, original: Callable[..., Awaitable[Any]], key: Key, **kwargs: str
    ) -> Any:
        task = parking.task_of(self.worker, key)
        if task is None:
            return await original(key, **kwargs)
        try:
            if (mark := mark_of(task)) is None:
                if not self.engine.enter(task):
                    await self._wait_for_slot(task)
                event = await original(key, **kwargs)
                # The task was cancelled, and its children with it. If it has been asked for again
                # since, this run's result is of no use.
                return parking.rescheduling(key) if task in self._abandoned else event
            self.engine.leave(task)
            with parking.Diversion(task, partial(self._run_root, task, mark)):
                return await original(key, **kwargs)
        finally:
            self._abandoned.discard(task)
            self.loans.task_ends(task)
            self.engine.leave(task)

    async def _wait_for_slot(self, task: TaskState) -> None:
        admitted = self.agent.loop.create_future()
        self.engine.enter_later(
            task, partial(post, self.agent.loop, partial(admitted.set_result, 0))
        )
        await asyncio.wait([admitted], timeout=min(self._patience, 1e6))
        self.engine.enter(task, force=True)

    async def _run_root(self, task: TaskState, mark: Mark, spec: Any, data: Any) -> Any:
        key, loop = task.key, self.agent.loop
        tree = self._new_tree(f"task {key!r}", key)
        job = Job(tree, None, spec, ((data,), {}))
        job.thread_state = thread_state_for(self.worker, key, key)
        job.inherited, job.context = Inherited(current_block.get()), contextvars.copy_context()
        job.loan = Loan(self.loans, task)
        # Even a cancelled body keeps its task running until it has stopped.
        stopped = loop.create_future()
        job.on_stop = partial(post, loop, partial(stopped.set_result, None))
        job.when_done(job.loan.end)
        self._roots[key] = job
        try:
            if job.done or parking.is_cancelled(task) or self.engine.closed:
                raise Reschedule
            self.engine.add_root(job, urgent=mark is Mark.MOVED)
            self._review_in(_TICK)
            await asyncio.wait([stopped])
        finally:
            del self._roots[key]
            job.cancel()
            self._reporter.tree_over(tree)
        if job.cancelled and self.engine.problem is None:
            # Dask drops a cancelled task, and runs one that has been asked for again.
            raise Reschedule
        if isinstance(job.error, SystemExit | KeyboardInterrupt):
            # Raised as they are, these exceptions would stop the worker's loop.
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
        self._exchange.close()
        for job in self._tops():
            job.cancel()
        self._waiters.on_secede = None
        if self._timer is not None:
            self._timer.cancel()

    def _tops(self) -> list[Job]:
        return [*self._roots.values(), *self._parents.copy().values()]

    # Reviews

    def _review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            post(self.agent.loop, partial(self._review_in, _SETTLE))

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
        if not hasattr(self.agent, "stream"):
            # A task has started while the agent is still connecting.
            return self._review_in(_TICK)
        self.engine.review(parking.tasks_with_slots(self.worker))
        self.loans.repay()
        if self._blocked_warning is not None:
            self._log_blocked_carriers(self._blocked_warning)
        engine, exchange = self.engine, self._exchange
        was_active = exchange.review()
        with engine.lock:
            active = exchange.is_active()
            load = engine.slots if exchange.is_receiving() else engine.load()
            self._reporter.report_engine(active, load, exchange.offer())
        if active or was_active:
            self._review_in(_SETTLE if exchange.is_awaited() else self._tick())
        if not self._reporter.report_trees(self._trees()):
            self._review_in(COUNTS)

    def _tick(self) -> float:
        """Return the seconds until the next review.

        Reviews are rarer while the backlog only drains, as they would have nothing to report.
        """
        backlog = self.engine.backlog
        (added, size), self._backlog_seen = self._backlog_seen, (backlog.added, backlog.size)
        is_draining = backlog.added == added and 4 * self.engine.slots < backlog.size < size - 1
        return 4 * _TICK if is_draining else _TICK

    def _trees(self) -> Iterator[WorkerTree]:
        yield from map(tree_of, self._tops())
        yield from self._exchange.branches.values()

    def _log_blocked_carriers(self, limit: float) -> None:
        carriers = self.engine.carriers
        for carrier in carriers:
            job, seconds = carrier.fiber, time.monotonic() - carrier.since
            if not isinstance(job, Job) or seconds < limit:
                continue
            # The jobs on an idle carrier are held up too if this job has the slot that they need.
            held_up = (c for c in carriers if c is carrier or (carrier.has_slot and not c.fiber))
            if job.name in self._warned_of or not any(c.keeps_waiting() for c in held_up):
                continue
            self._warned_of.add(job.name)
            logger.warning(
                "On worker %s, %s has blocked its carrier thread for %s, while parked tasks that "
                "need that thread or its slot are ready to resume. It is at:\n%s",
                self.worker.address,
                printable(job.name),
                age(seconds),
                parking.stack_of(carrier.thread),
            )
