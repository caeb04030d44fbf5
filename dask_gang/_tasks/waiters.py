"""Waits for children. A job parks, and an ordinary task secedes and keeps its thread."""

from __future__ import annotations

import asyncio
import logging
import pickle
import threading
from collections.abc import Awaitable, Collection
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from distributed import Worker

from dask_gang._dask.client import loop_of
from dask_gang._runtime.loops import Callback
from dask_gang._runtime.scope import Scope, TaskScope, current_scope
from dask_gang._runtime.waiting import Subscribe, block, until
from dask_gang._tasks.cycles import begin_wait
from dask_gang._tasks.job import Job, current_job

logger = logging.getLogger("dask_gang")

#: This many ordinary tasks that wait on one worker are worth a warning.
_MANY = 10


@dataclass
class Waiters:
    """The ordinary tasks that wait on one worker, which `gather` allows even without the plugin."""

    threads: set[int] = field(default_factory=set)
    #: The first thread to take this lock gives the warning. It is never released.
    warning: threading.Lock = field(default_factory=threading.Lock)
    #: Called after a waiting task has asked the worker to free its slot.
    on_secede: Callback | None = None


waiters: WeakKeyDictionary[Worker, Waiters] = WeakKeyDictionary()


#: ``_waits.count`` is how often code that is not a job has waited for children on this thread.
#: `spawn` compares it to learn that its caller has waited (see `Sharing`).
_waits = threading.local()


def waits_outside_jobs() -> int:
    return getattr(_waits, "count", 0)


def on_worker_loop(scope: Scope) -> bool:
    return asyncio._get_running_loop() is loop_of(scope.worker)


def wait_for_all(jobs: Collection[Job], subscribe: Subscribe) -> None:
    """Wait for an event that needs all of these jobs, unless one of them fails."""
    if (caller := current_job()) is None:
        return wait_for_children(subscribe)
    begin_wait(caller, jobs)
    try:
        caller.park_until(subscribe, None, True)
    finally:
        caller.awaits = ()


async def await_all(jobs: Collection[Job], subscribe: Subscribe) -> None:
    # Only a wait in a job's main coroutine is sure to keep that job from ending.
    if (caller := current_job()) is None or caller.main is not asyncio.current_task():
        return await await_children(subscribe)
    begin_wait(caller, jobs)
    try:
        await until(subscribe, for_children=True)
    finally:
        caller.awaits = ()


def wait_for_children(subscribe: Subscribe, timeout: float | None = None) -> None:
    _waits.count = waits_outside_jobs() + 1
    scope = None if current_job() else current_scope()
    if scope is not None and on_worker_loop(scope):
        raise TypeError("this would block the worker's event loop: use 'await'")
    if not isinstance(scope, TaskScope):
        return block(subscribe, timeout, for_children=True)
    here = _secede(scope)
    here.threads.add(threading.get_ident())
    try:
        if len(here.threads) >= _MANY and here.warning.acquire(blocking=False):
            _warn(scope)
        block(subscribe, timeout)
    finally:
        here.threads.remove(threading.get_ident())


def await_children(subscribe: Subscribe, timeout: float | None = None) -> Awaitable[None]:
    _waits.count = waits_outside_jobs() + 1
    if current_job() is None and isinstance(scope := current_scope(), TaskScope):
        _secede(scope)
    return until(subscribe, timeout, for_children=True)


def _secede(scope: TaskScope) -> Waiters:
    scope.step_aside()
    here = waiters.setdefault(scope.worker, Waiters())
    if callback := here.on_secede:
        callback()
    return here


def _warn(scope: Scope) -> None:
    text = (
        f"{_MANY} tasks on worker {scope.worker.address} each hold a thread while they wait for "
        f"others, among them {scope.label}. Decorate the function that you submit with "
        "@dask_gang.task, and it waits without one."
    )
    logger.warning("%s", text)
    # Clients raise this event as a Python warning.
    scope.worker.log_event(
        "warn", {"message": pickle.dumps(text), "category": pickle.dumps(UserWarning)}
    )
