"""What a job's body sees around it: its scope, blocks and annotations, and Dask's thread state."""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import dask
from dask.typing import Key
from distributed import Worker

from dask_gang._channel.scope import Scope, block_on, current_block
from dask_gang._dask import parking
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.handle import block_until, future_event
from dask_gang._tasks.job import Arguments, Job, Tree, current_job
from dask_gang._tasks.loans import Loans
from dask_gang._tasks.loop import can_await, run_coroutine
from dask_gang._tasks.waiting import resolved

_NO_ANNOTATIONS = nullcontext()


class DirectTree(Tree):
    """The jobs under a `task` that was called outside any worker."""

    def run(self, job: Job) -> Any:
        return call(job, job.arguments)


class WorkerTree(Tree):
    """The jobs under one Dask task, rank or actor. ``send`` makes a Dask task of a child."""

    def __init__(
        self, engine: Engine, loans: Loans, send: Callable[[Job], None], label: str, key: Key | None
    ) -> None:
        # Children get a key that the worker does not know, because a `secede` in one of them
        # must not reach a task that has ended.
        state = partial(task_thread, loans.worker, f"child-of-{key or label}", key, time.time())
        super().__init__(engine, state)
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
        placed = "workers" in job.options or "resources" in job.options
        return not placed and job.inherited.block.gang == self.gang

    def start(self, job: Job) -> None:
        if job.pinned or self.can_run(job):
            self.engine.add_child(job, self.backwards)
        else:
            self._send(job)

    def run(self, job: Job) -> Any:
        scope = JobScope(self, job)
        scope.enter(job.inherited.block)
        try:
            return call(job, job.arguments)
        finally:
            scope.end()


@contextmanager
def task_thread(worker: Worker, key: Key, shown_as: Key | None, start: float) -> Iterator[None]:
    parking.allow_seceding()
    parking.enter_task_thread(worker, key, shown_as, start)
    yield
    parking.leave_task_thread(worker)


def call(job: Job, arguments: Arguments | None) -> Any:
    """Call the function of the running ``job``, in the blocks and annotations that it inherits."""
    if arguments is None:
        raise asyncio.CancelledError  # It was cancelled after the engine had started it.
    block, annotations = job.inherited
    current_block.set(block)
    with dask.annotate(**annotations) if annotations else _NO_ANNOTATIONS:
        args, kwargs = resolved(arguments) if job.has_futures else arguments
        return run_coroutine(job, job.fn(*args, **kwargs))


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
        return current_job() is self.job and can_await()

    def step_aside(self) -> None:
        self.job.engine.make_driver(self.job, lambda: bool(self._callbacks))

    def wait(self, future: concurrent.futures.Future[Any], timeout: float | None) -> None:
        job = current_job()
        if job is None:
            block_on(future, timeout)  # The caller is a thread that the body started.
            return
        block_until(future_event(future), timeout)
        if job.is_driver is not None and job.carrier and job.is_driver() == job.carrier.has_slot:
            job.park(0)  # The lease came or went so fast that the slot has not changed hands.

    def before_await(self, future: concurrent.futures.Future[Any]) -> None:
        """Park now if the body runs a loop of its own making, which would block the carrier."""
        if current_job() is not None and not can_await():
            try:
                self.wait(future, None)
            except BaseException:
                future.cancel()  # Cancelling the await would do the same.
                raise
