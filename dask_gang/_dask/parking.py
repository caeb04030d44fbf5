"""Private names of ``distributed.Worker`` that are needed to run a ``@task`` on a carrier.

A *carrier* is a thread of ours, on which a task can *park*: wait without holding the thread.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from dask.typing import Key
from dask.utils import apply
from distributed import Client, Future, Scheduler, Worker, threadpoolexecutor, worker_state_machine
from distributed.utils import thread_state
from distributed.worker_state_machine import TaskState

from dask_gang._dask import resources
from dask_gang._dask.patches import handling


def task_of(worker: Worker, key: Key | None) -> TaskState | None:
    return None if key is None else worker.state.tasks.get(key)


def tasks_with_slots(worker: Worker) -> Collection[TaskState]:
    return worker.state.executing


def slots_of(worker: Worker) -> int:
    return worker.state.nthreads


def is_cancelled(task: TaskState) -> bool:
    return task.state == "cancelled"


def function_of(task: TaskState) -> FunctionType | None:
    """The Python function that the task consists of, if it runs on the default executor."""
    spec: Any = task.run_spec
    function = getattr(spec, "func", None)
    if function is apply and spec.args:
        function = spec.args[0]
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, MethodType):
        function = function.__func__
    if not isinstance(function, FunctionType):
        return None
    return function if (task.annotations or {}).get("executor", "default") == "default" else None


class Diversion:
    """Within its block, `Worker.execute` awaits ``run(spec, data)`` in place of ``spec(data)``."""

    #: This object poses as the spec of an ``async def`` task, for which Dask uses no thread.
    is_coro = True

    def __init__(self, task: TaskState, run: Callable[[Any, Any], Awaitable[Any]]) -> None:
        self.task, self.run = task, run
        self.spec = task.run_spec

    def __enter__(self) -> None:
        self.task.run_spec = self  # type: ignore[assignment]

    def __call__(self, data: Any) -> Awaitable[Any]:
        self.__exit__()
        return self.run(self.spec, data)

    def __repr__(self) -> str:
        return repr(self.spec)

    def __exit__(self, *exc_info: object) -> None:
        current: object = self.task.run_spec
        if current is self:
            self.task.run_spec = self.spec


def rescheduling(key: Key) -> object:
    """What `Worker.execute` returns for a task that raises `Reschedule`."""
    return worker_state_machine.RescheduleEvent(
        key=key, stimulus_id=f"gang-reschedule-{time.time()}"
    )


def after_free_keys(
    worker: Worker, hook: Callable[[Iterable[Key]], None]
) -> AbstractContextManager[None]:
    """Call ``hook`` with the keys that the scheduler no longer wants, running or not."""
    original = worker.stream_handlers["free-keys"]

    def free_keys(**message: Any) -> None:
        original(**message)
        hook(message["keys"])

    return handling(worker.stream_handlers, "free-keys", free_keys)


def has_resources(task: TaskState) -> bool:
    return bool(task.resource_restrictions)


def release_resources(worker: Worker, task: TaskState) -> dict[str, float]:
    """Take its resources from a running task, so that Dask does not release them again."""
    amounts, task.resource_restrictions = task.resource_restrictions or {}, {}
    for name, amount in amounts.items():
        worker.state.available_resources[name] += amount
    if amounts:
        resources.LENT[task] = amounts
    return amounts


def acquire_resources(worker: Worker, task: TaskState, amounts: dict[str, float]) -> bool:
    """Undo `release_resources`, if the resources are free."""
    available = worker.state.available_resources
    if any(available[name] < amount - 1e-9 for name, amount in amounts.items()):
        return False
    if not resources.may_take(worker, task, amounts):
        return False
    resources.LENT.pop(task, None)
    for name, amount in amounts.items():
        available[name] -= amount
    task.resource_restrictions = amounts
    return True


def start_tasks(worker: Worker) -> None:
    """Make the worker look again for tasks that it can start."""
    if worker.state.running:
        stimulus = f"gang-lend-{time.time()}"
        worker.handle_stimulus(worker_state_machine.UnpauseEvent(stimulus_id=stimulus))


def _ignore(*args: object) -> None:
    pass


def _stand_in_pool(seceding: Callable[[bool], None]) -> object:
    """Stands in for the pool that ``secede`` leaves and ``rejoin`` returns to."""

    def rejoin(thread_and_event: tuple[object, threading.Event]) -> None:
        seceding(False)
        thread_and_event[1].set()

    return SimpleNamespace(
        _threads=SimpleNamespace(remove=lambda thread: seceding(True)),
        _adjust_thread_count=_ignore,
        _rejoin_lock=contextlib.nullcontext(),
        _rejoin_list=SimpleNamespace(append=rejoin),
        submit=_ignore,
    )


@contextlib.contextmanager
def task_thread(
    worker: Worker, key: Key, shown_as: Key | None, start: float, seceding: Callable[[bool], None]
) -> Iterator[None]:
    """Set up the calling thread as Dask does for a task. Profiles count it for ``shown_as``.

    ``secede`` calls ``seceding(True)``, and ``rejoin`` calls ``seceding(False)``.
    """
    threadpoolexecutor.thread_state.executor = _stand_in_pool(seceding)
    vars(thread_state).update(key=key, start_time=start, execution_state=worker.execution_state)
    if shown_as is not None:
        with worker.active_threads_lock:
            worker.active_threads[threading.get_ident()] = shown_as
    yield
    vars(thread_state).clear()
    with worker.active_threads_lock:
        worker.active_threads.pop(threading.get_ident(), None)


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""


def future_for(client: Client, key: Key) -> Future[Any]:
    """A future of ``client`` for a key that another client holds."""
    future: Future[Any] = Future(key, client)
    client._send_to_scheduler({"op": "client-desires-keys", "keys": [key], "client": client.id})
    return future


def unseceded_tasks(worker: Any) -> int:
    """On the scheduler: how many tasks run on, or are assigned to, the slots of ``worker``."""
    return len(worker.processing) - len(worker.long_running)


def is_unfinished(scheduler: Scheduler, key: Key | None) -> bool:
    task = None if key is None else scheduler.tasks.get(key)
    return task is not None and task.state in ("waiting", "queued", "no-worker", "processing")


def before_retiring(
    scheduler: Scheduler, hook: Callable[[list[str]], Awaitable[None]]
) -> AbstractContextManager[None]:
    """Await ``hook`` with the workers that a client, a cluster or the worker itself retires."""
    if (original := scheduler.handlers.get("retire_workers")) is None:
        return contextlib.nullcontext()

    async def retire_workers(**message: Any) -> Any:
        addresses = set(message.get("workers") or ())
        names = set(map(str, message.get("names") or ()))
        workers = scheduler.workers.values()
        await hook([w.address for w in workers if w.address in addresses or str(w.name) in names])
        return await original(**message)

    return handling(scheduler.handlers, "retire_workers", retire_workers)
