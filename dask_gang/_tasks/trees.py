"""The two kinds of tree, and how they start a job and run its body.

A tree gives the body its scope, its lock and gang blocks, and Dask's thread state.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import CoroutineType
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gang._dask import parking
from dask_gang._readiness.watch import FuturesWatch
from dask_gang._runtime import nests
from dask_gang._runtime.scope import Scope
from dask_gang._tasks.attempts import attempt
from dask_gang._tasks.carrier import ThreadState
from dask_gang._tasks.chains import Chain, note_follower
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Arguments, Job, Tree, current_job
from dask_gang._tasks.loans import Loans
from dask_gang._tasks.loop import run_coroutine
from dask_gang._tasks.messages import Counts, Origin
from dask_gang._tasks.waiting import RESOLVED, Gathering


def thread_state_for(worker: Worker, key: Key, shown_as: Key | None) -> ThreadState:
    return partial(parking.task_thread, worker, key, shown_as, time.time(), _seceding)


def _seceding(seceded: bool) -> None:
    if (job := current_job()) is not None:
        job.seceded = seceded
        if not seceded and job.carrier and not job.carrier.has_slot:
            job.park(0)  # The job resumes when there is a slot for it.


class DirectTree(Tree):
    """The jobs under a `task` that was called outside any worker."""

    # Outside a worker, a wait for a lock blocks the tree's only thread. So a job must not park in
    # Dask's waits: it may hold a lock that the next job would block on.
    always_parks = False

    def run(self, job: Job) -> Any:
        job.share_memos()
        return run_body(job, job.arguments)


class WorkerTree(Tree):
    """One worker's jobs under one Dask task, rank or actor. ``place`` makes a child a Dask task."""

    #: When the root started, or None if that is on another worker.
    started: float | None = None
    is_over = False
    #: The counts that were last sent to the scheduler.
    reported: Counts | None = None

    def __init__(
        self, engine: Engine, loans: Loans, place: Callable[[Job], None], origin: Origin
    ) -> None:
        # Children get a key that the worker does not know, because a `secede` in one of them
        # must not reach a task that has ended.
        key = f"child-of-{origin.key or origin.label}"
        super().__init__(engine, thread_state_for(loans.worker, key, origin.key))
        self.loans = loans
        self.origin = origin
        self._place = place

    def can_run(self, job: Job) -> bool:
        """Whether the child may run in place."""
        placed = job.options and ("workers" in job.options or "resources" in job.options)
        return not placed and job.inherited.block.gang == self.origin.gang

    def start(self, job: Job) -> None:
        if not (job.pinned or self.can_run(job)):
            self._place(job)
        else:
            self.engine.add_child(job)

    def take_back(self, job: Job, error: BaseException) -> None:
        """Run a child in place after moving it has failed, or fail it if it cannot run here."""
        if self.can_run(job):
            job.pinned = True
            if isinstance(job.fn, Chain):
                job.pace.takes_followers = False
            self.start(job)
        else:
            job.finish(error=error)

    def enter_scope(self, job: Job) -> Scope:
        scope = JobScope(self, job)
        scope.enter(job.inherited.block)
        return scope

    def run(self, job: Job) -> Any:
        scope = self.enter_scope(job)
        try:
            job.share_memos()
            return run_body(job, job.arguments)
        finally:
            scope.end()


def tree_of(job: Job) -> WorkerTree:
    assert isinstance(job.tree, WorkerTree)
    return job.tree


def waits_for_inputs(job: Job, futures: Sequence[Any]) -> bool:
    """Make ``job`` wait for ``futures``, the handles and Dask futures among its arguments.

    Return True if the job will be started after them, and False if the caller has to start it. A
    job that started at once and parked on its inputs could no longer move.
    """
    job.has_futures = True
    inputs, others = set(), []
    for future in futures:
        if isinstance(future, Handle):
            inputs.add(future._job)
        else:
            others.append(future)
    if others and (sharing := job.noted_in) is not None:
        job.shared = [*job.shared, *map(sharing.share, others)]
    pending = [future for future in others if future.client is not None and not future.done()]
    if inputs or pending:
        events = [lambda callback: FuturesWatch(pending, callback).cancel] if pending else []
        job.tree.start_after(job, inputs, events)
        if inputs and len(futures) == 1:
            note_follower(job, futures[0])
    return bool(inputs or pending)


def waits_for_hidden_inputs(job: Job) -> bool:
    """`waits_for_inputs` for a child that is about to move, and has futures in long containers."""
    if job.has_futures or not finds_futures(job):
        return False
    return waits_for_inputs(job, nests.find((job.arguments,), RESOLVED))


def run_body(job: Job, arguments: Arguments | None) -> Any:
    """Call the function of the running ``job``."""
    if arguments is None:
        raise asyncio.CancelledError  # The job was cancelled after the engine had started it.
    if job.has_futures or (job.shared and finds_futures(job)):
        arguments = Gathering(arguments, RESOLVED, shared=job.shared).wait()
    args, kwargs = arguments
    while job.retries:
        try:
            return attempt(job, job.fn, (args, kwargs))
        except Exception:
            if job.done:
                raise
        job.retries -= 1
    value = job.fn(*args, **kwargs)
    return run_coroutine(job, value) if type(value) is CoroutineType else value


def finds_futures(job: Job) -> bool:
    """Whether ``job`` has futures in its arguments, also in containers that `spawn` skipped."""
    job.has_futures = job.has_futures or any(x.has_futures(RESOLVED) for x in job.shared)
    return job.has_futures


class JobScope(Scope):
    def __init__(self, tree: WorkerTree, job: Job) -> None:
        super().__init__(tree.loans.worker, tree.origin.label)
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
