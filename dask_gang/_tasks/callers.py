"""Lets code that is not a job call a `task` or `spawn`.

Such code is an ordinary task, a rank or an actor on a worker, or a direct call outside any worker.
Its children get a stand-in job as their parent. On a worker, the first use registers the plugin.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, Reschedule, Worker

from dask_gang._channel.client import channel_of
from dask_gang._channel.worker import agent_of
from dask_gang._dask import parking
from dask_gang._dask.children import StandIn
from dask_gang._dask.patches import Feature, require
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._runtime import clients, shield
from dask_gang._runtime.scope import Scope, TaskScope, current_block, current_scope
from dask_gang._tasks.dask_wait import WAITING_FOR_HANDLES
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.inherited import Inherited
from dask_gang._tasks.job import Arguments, Job
from dask_gang._tasks.loans import Loan
from dask_gang._tasks.marks import mark_of
from dask_gang._tasks.trees import DirectTree, JobScope, WorkerTree
from dask_gang._tasks.waiters import on_worker_loop, waits_outside_jobs
from dask_gang._tasks.waiting import direct_call
from dask_gang._tasks.worker import TaskRuntime

#: How many seconds a worker may take to get the plugin.
_ROLLOUT = 30


@contextmanager
def outside_worker(*, awaits: bool) -> Iterator[None]:
    """Give a `task` that is called outside any worker a parent for its children.

    The children run on one thread, which ends with the outermost such call.
    """
    outer = direct_call.get()
    nested = outer is not None and not outer[0].done
    parent = Job(outer[0].tree if outer and nested else DirectTree(Engine(1, carriers=1)))
    token = direct_call.set((parent, awaits))
    try:
        with WAITING_FOR_HANDLES:
            yield
    finally:
        direct_call.reset(token)
        parent.finish()
        if not nested:
            parent.engine.close()


def continue_in_job(scope: Scope, fn: Any, arguments: Arguments, keep: bool) -> Handle[Any]:
    """Start a job for a `task` that an ordinary task, a rank or an actor has called.

    The job continues the caller's work, so it stays on this worker, has the caller's context
    variables, and lends out the resources of the caller's Dask task.
    """
    parent = _parent_in(scope)
    assert parent is not None and isinstance(parent.tree, WorkerTree)
    job = Job(parent.tree, parent, fn, arguments)
    job.pinned, job.keeping = True, keep
    job.context = contextvars.copy_context()
    job.inherited = Inherited(current_block.get())
    if isinstance(scope, TaskScope) and (dask_task := parking.task_of(scope.worker, scope.key)):
        job.loan = Loan(parent.tree.loans, dask_task)
        job.when_done(job.loan.end)
    parent.adopt(job)
    job.tree.start(job)
    return Handle(job)


def _runtime_of(worker: Worker) -> TaskRuntime | None:
    if (agent := agent_of(worker)) is None:
        return None
    runtime = agent.service(TaskRuntime)
    if not runtime.available:
        require(Feature.TASKS, worker)
    return runtime


def worker_scope() -> Scope | None:
    """The caller's scope, unless it is in a worker's child process, where no engine runs."""
    scope = current_scope()
    return None if scope is None or isinstance(scope.worker, StandIn) else scope


def scope_with_runtime() -> Scope | None:
    """Return the scope of a caller that is not a job, or None outside a worker.

    This registers the plugin if the worker lacks it, unless the caller is on the worker's event
    loop and so cannot block.
    """
    scope = worker_scope()
    if scope is None or on_worker_loop(scope):
        return scope
    worker = scope.worker
    if _runtime_of(worker) is None:
        # The task keeps its slot while it waits, so that Dask starts no more tasks that would wait
        # here too.
        client = client_of(worker)
        clients.call_sync(client, functools.partial(_register, client, worker))
    if isinstance(scope, TaskScope):
        dask_task = parking.task_of(worker, scope.key)
        if dask_task is not None and mark_of(dask_task):
            # This `task` started on one of Dask's threads, before the plugin came. When Dask runs
            # it again, it starts on a carrier.
            raise Reschedule
    return scope


async def await_runtime(worker: Worker) -> None:
    """Register the plugin if ``worker`` lacks it, without blocking the caller's event loop."""
    if _runtime_of(worker) is None:
        client = client_of(worker)
        await clients.call_async(client, functools.partial(_register, client, worker))


async def _register(client: Client, worker: Worker) -> None:
    await channel_of(client)
    deadline = time.monotonic() + _ROLLOUT
    while _runtime_of(worker) is None:
        if problem := worker.extensions.get(shield.UNFIT):
            raise GangError(problem)
        if time.monotonic() > deadline:
            raise GangError(f"worker {worker.address} did not get the dask-gang plugin")
        await asyncio.sleep(0.01)


def _parent_in(scope: Scope) -> Job | None:
    if isinstance(scope, JobScope):
        return scope.job  # The caller is a thread that the body of this job started.
    runtime = _runtime_of(scope.worker)
    return None if runtime is None else runtime.parent_for(scope)


def find_parent() -> Job | None:
    """The parent for a `spawn` whose caller is not a job, or None if that is a client's code."""
    if (scope := scope_with_runtime()) is not None:
        parent = _parent_in(scope)
    else:
        parent = None if (call := direct_call.get()) is None else call[0]
    if parent is not None and parent.waits_seen != (waits := waits_outside_jobs()):
        parent.waits_seen = waits
        parent.forget_sharing()
    return parent
