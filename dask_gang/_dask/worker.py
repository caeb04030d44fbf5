"""Private names of ``distributed.Worker`` and of the threads that run its tasks."""

from __future__ import annotations

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from typing import Any

import distributed.worker
from dask.typing import Key
from distributed import Client, Worker, get_client, threadpoolexecutor
from distributed.utils import in_async_call, thread_state
from distributed.utils_comm import gather_from_workers
from distributed.worker_state_machine import SecedeEvent

from dask_gang._dask.client import loop_of
from dask_gang._dask.wrapping import wrapped

_EXECUTE = inspect.unwrap(Worker.execute).__code__
_RUNNING = ("executing", "cancelled", "resumed")
_seceded = threading.local()


def current_worker() -> Worker | None:
    """``get_worker()``, without the cost of an exception outside workers."""
    return distributed.worker._worker_cvar.get(None)


def set_current_worker(worker: Worker) -> None:
    """Make ``get_worker()`` and ``get_client()`` work in the current context."""
    distributed.worker._worker_cvar.set(worker)


def client_of(worker: Worker) -> Client:
    """The worker's own client."""
    # Worker.client takes a lock, without which racing threads would each make a client.
    # The loop must not take it, because its holder waits for the loop.
    if not in_async_call(worker.loop) and (client := worker.client).status != "closed":
        return client
    return get_client()


def around_execute(worker: Worker, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the coroutine that lasts exactly as long as a task's code runs."""
    return wrapped(worker, "execute", wrapper)


def current_key() -> Key | None:
    """The key of the task whose thread, or whose coroutine, is calling."""
    key: Key | None = getattr(thread_state, "key", None)
    frame = inspect.currentframe()
    while key is None and frame is not None:
        if frame.f_code is _EXECUTE:
            key = frame.f_locals["key"]
        frame = frame.f_back
    return key


def in_dask_actor() -> bool:
    return bool(getattr(thread_state, "actor", False))


def execution(worker: Worker, key: Key) -> asyncio.Task[Any] | None:
    """The asyncio task that ends when the code of ``key`` stops. Call it on the worker's loop."""
    name = f"execute({key!r})"
    return next((task for task in worker._async_instructions if task.get_name() == name), None)


def annotations_of(worker: Worker, key: Key) -> Mapping[str, Any]:
    task = worker.state.tasks.get(key)
    return (task and task.annotations) or {}


def running_tasks(worker: Worker) -> Iterator[tuple[Key, bool]]:
    """The key of each task whose code runs, and whether the task has been cancelled."""
    for task in worker.state.all_running_tasks:
        yield task.key, task.state == "cancelled"


def free_slot(worker: Worker, key: Key) -> None:
    """Let the worker start another task in place of ``key``. Call it on the worker's loop."""
    task = worker.state.tasks.get(key)
    if task is not None and task in worker.state.executing and task.state in _RUNNING:
        now = time.time()
        elapsed = now - (task.start_time or now)
        worker.handle_stimulus(
            SecedeEvent(key=key, compute_duration=elapsed, stimulus_id=f"gang-secede-{now}")
        )


def secede_for_good(worker: Worker, key: Key) -> None:
    """Give up the slot of task ``key`` and, if this is its thread, the pool's thread too.

    There is no rejoining: a worker cannot take a slot back, and waiting for a thread of the
    pool could wait for a task that waits for this one.
    """
    if getattr(thread_state, "key", None) == key:
        _seceded.key = key
        # KeyError: seceded already. AttributeError: not one of Dask's own pools.
        with suppress(KeyError, AttributeError):
            threadpoolexecutor.secede()
    loop_of(worker).call_soon_threadsafe(free_slot, worker, key)


def stay_seceded(stack: ExitStack) -> None:
    """After `secede_for_good`, make Dask's own ``secede`` and ``rejoin`` do nothing."""

    def unless_seceded(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if getattr(_seceded, "key", None) != getattr(thread_state, "key", _seceded):
            original(*args, **kwargs)

    for module, name in (
        ("distributed.worker", "tpe_secede"),
        ("distributed.worker_client", "secede"),
        ("distributed.worker_client", "rejoin"),
        ("distributed.client", "rejoin"),
    ):
        stack.enter_context(wrapped(import_module(module), name, unless_seceded))


async def fetch(worker: Worker, who_has: Mapping[Key, Collection[str]]) -> dict[Key, Any]:
    """Read from peers, without storing, those of the values that they still have."""
    found = await gather_from_workers(who_has, rpc=worker.rpc, who=worker.address)
    return found[0]
