"""What a job's body sees around it: its scope, blocks and annotations, and Dask's thread state."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gang._dask import parking
from dask_gang._runtime.scope import Scope, current_block
from dask_gang._tasks import thread_locals
from dask_gang._tasks.carrier import ThreadState
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.job import Arguments, Job, Tree, current_job
from dask_gang._tasks.loans import Loans
from dask_gang._tasks.loop import run_coroutine
from dask_gang._tasks.waiting import RESOLVED, Gathering


def thread_state_for(worker: Worker, key: Key, shown_as: Key | None) -> ThreadState:
    return partial(parking.task_thread, worker, key, shown_as, time.time(), _seceding)


def _seceding(seceded: bool) -> None:
    if (job := current_job()) is not None:
        job.seceded = seceded
        if not seceded and job.carrier and not job.carrier.has_slot:
            job.park(0)  # It resumes when there is a slot for it.


class DirectTree(Tree):
    """The jobs under a `task` that was called outside any worker."""

    # They block on locks, so one must not park in other waits while it holds a lock.
    always_parks = False

    def run(self, job: Job) -> Any:
        return run_body(job, job.arguments)


class WorkerTree(Tree):
    """The jobs under one Dask task, rank or actor. ``send`` makes a Dask task of a child."""

    def __init__(
        self, engine: Engine, loans: Loans, send: Callable[[Job], None], label: str, key: Key | None
    ) -> None:
        # Children get a key that the worker does not know, because a `secede` in one of them
        # must not reach a task that has ended.
        super().__init__(engine, thread_state_for(loans.worker, f"child-of-{key or label}", key))
        self.loans = loans
        self.label = label
        #: The gang that the code was started in, which is that of the outermost block.
        self.gang = current_block.get().gangs()[-1]
        #: The functions whose calls have come back from another worker undone.
        self.unmovable: set[str] = set()
        #: How long the latest moved call of each function took.
        self.seconds: dict[str, float] = {}
        self._send = send

    def can_run(self, job: Job) -> bool:
        """Whether the child may run in place."""
        placed = job.options and ("workers" in job.options or "resources" in job.options)
        return not placed and job.inherited.block.gang == self.gang

    def start(self, job: Job) -> None:
        if job.pinned or self.can_run(job):
            self.engine.add_child(job)
        else:
            self._send(job)

    def enter_scope(self, job: Job) -> Scope:
        scope = JobScope(self, job)
        scope.enter(job.inherited.block)
        return scope

    def run(self, job: Job) -> Any:
        scope = self.enter_scope(job)
        try:
            return run_body(job, job.arguments)
        finally:
            scope.end()


def run_body(job: Job, arguments: Arguments | None) -> Any:
    """Call the function of the running ``job``."""
    if arguments is None:
        raise asyncio.CancelledError  # It was cancelled after the engine had started it.
    if job.has_futures or (job.shared and finds_futures(job)):
        arguments = Gathering(arguments, RESOLVED, shared=job.shared).wait()
    args, kwargs = arguments
    while job.retries:
        try:
            return contextvars.copy_context().run(_attempt, job, args, kwargs)
        except Exception:
            if job.done:
                raise
        job.retries -= 1
    value = job.fn(*args, **kwargs)
    return run_coroutine(job, value) if type(value) is CoroutineType else value


def finds_futures(job: Job) -> bool:
    """Search the long containers among its arguments, which `spawn` has left for later."""
    job.has_futures = job.has_futures or any(x.has_futures(RESOLVED) for x in job.shared)
    return job.has_futures


def _attempt(job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call that leaves no children, leases or settings behind for the next attempt."""
    scope = job.tree.enter_scope(job)
    try:
        return run_coroutine(job, job.fn(*args, **kwargs))
    finally:
        job.cancel_children()
        thread_locals.set_aside()
        if scope is not None:
            scope.end()


class JobScope(Scope):
    def __init__(self, tree: WorkerTree, job: Job) -> None:
        super().__init__(tree.loans.worker, tree.label)
        self.job = job

    @property
    def label(self) -> str:
        is_root = self.job.on_stop is not None
        return self._label if is_root else f"{self.job.name} under {self._label}"

    @property
    def asynchronous(self) -> bool:  # type: ignore[override]
        return current_job() is self.job and self.job.can_await()

    def step_aside(self) -> None:
        self.job.engine.make_driver(self.job, lambda: bool(self._callbacks))
