"""What a job's body sees around it: its scope, blocks and annotations, and Dask's thread state."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
from dask.typing import Key

from dask_gang._channel.scope import Block, Scope, block_on, current_block
from dask_gang._dask import parking
from dask_gang._tasks.engine.carrier import current_job
from dask_gang._tasks.engine.job import Home, Job
from dask_gang._tasks.engine.loop import can_await, finished
from dask_gang._tasks.handle import block_until, future_event
from dask_gang._tasks.waiting import resolved

if TYPE_CHECKING:
    from dask_gang._tasks.worker import TaskRuntime


class Setting(NamedTuple):
    """What a child takes over from the place of its ``spawn``, wherever it runs."""

    block: Block
    annotations: Mapping[str, Any]
    #: For a job that continues its caller's work, and so never moves.
    context: contextvars.Context | None = None

    def annotated(self) -> AbstractContextManager[None]:
        return dask.annotate(**self.annotations) if self.annotations else nullcontext()


class JobScope(Scope):
    def __init__(self, home: WorkerHome, job: Job) -> None:
        super().__init__(home.runtime.worker, "")
        self.job = job
        self._home = home

    @property
    def label(self) -> str:
        home = self._home
        return home.label if home.is_root else f"{self.job.name} under {home.label}"

    @property
    def asynchronous(self) -> bool:  # type: ignore[override]
        return current_job() is self.job and can_await()

    def step_aside(self) -> None:
        self.job.engine.make_driver(self.job, self._has_lease)

    def wait(self, future: concurrent.futures.Future[Any], timeout: float | None) -> None:
        job = current_job()
        if job is None:
            block_on(future, timeout)  # A thread that the body started.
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
                future.cancel()  # As cancelling the await would.
                raise

    def _has_lease(self) -> bool:
        return bool(self._callbacks)


class DirectHome(Home):
    """Of a `task` that was called outside any worker."""

    def run(self, job: Job) -> Any:
        current_block.set(job.setting.block)
        with job.setting.annotated():
            return _call(job)


class WorkerHome(Home):
    """Of one Dask task, rank or actor."""

    def __init__(self, runtime: TaskRuntime, label: str, key: Key | None, gang: str | None) -> None:
        self.runtime = runtime
        self.label = label
        self.key = key
        #: The gang that the code belongs to. Children for another gang cannot run in place.
        self.gang = gang
        #: Functions whose calls have come back from another worker undone.
        self.unmovable: set[str] = set()
        #: How long the latest moved call of each function took.
        self.seconds: dict[str, float] = {}
        self.is_root = False
        self._start = time.time()
        # Children get a key that the worker does not know: a `secede` in one of them must not
        # reach a task that has ended.
        self._thread_key: Key = f"child-of-{key or label}"

    def for_root(self) -> WorkerHome:
        """The home of the Dask task's own body."""
        assert self.key is not None
        home = WorkerHome(self.runtime, self.label, self.key, self.gang)
        home.is_root, home.below, home._thread_key = True, self, self.key
        return home

    def run(self, job: Job) -> Any:
        context = job.setting.context
        return self._run(job) if context is None else context.run(self._run, job)

    def _run(self, job: Job) -> Any:
        scope = JobScope(self, job)
        scope.enter(job.setting.block)
        try:
            if not job.setting.annotations:
                return _call(job)
            with job.setting.annotated():
                return _call(job)
        finally:
            scope.end()

    def take_thread(self) -> None:
        parking.enter_task_thread(self.runtime.worker, self._thread_key, self.key, self._start)

    def leave_thread(self) -> None:
        parking.leave_task_thread(self.runtime.worker)


def _call(job: Job) -> Any:
    if not job.has_futures:
        return finished(job, job.call())
    arguments = job.arguments
    if arguments is None:
        raise asyncio.CancelledError
    args, kwargs = resolved(arguments)
    return finished(job, job.fn(*args, **kwargs))
