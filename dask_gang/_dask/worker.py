"""Private names of ``distributed.Worker`` and of the threads that run its tasks."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import distributed.client
import distributed.worker
import psutil
from dask.typing import Key
from distributed import Client, Worker, get_client, threadpoolexecutor, worker_state_machine
from distributed.core import send_recv
from distributed.utils import in_async_call, thread_state

from dask_gang._dask.patches import Feature, Name, patched
from dask_gang._errors import GangError

#: The key in ``Worker.extensions`` that holds the id of the worker's scheduler.
CLUSTER = "dask-gang cluster"

_RUNNING = ("executing", "cancelled", "resumed")
_seceded = threading.local()


def current_worker() -> Worker | None:
    """``get_worker()``, without the cost of an exception outside workers."""
    return distributed.worker._worker_cvar.get(None)


def set_current_worker(worker: Worker) -> None:
    """Make ``get_worker()`` and ``get_client()`` work in the current context."""
    distributed.worker._worker_cvar.set(worker)


def forget_current_client() -> None:
    """Leave the ``with`` block of a `Client` that the current context has inherited."""
    distributed.client._current_client.set(None)


def client_of(worker: Worker) -> Client:
    """The worker's own client."""
    # `Worker.client` takes a lock, without which racing threads would each make a client. The event
    # loop must not take that lock, because the thread that holds it waits for the loop.
    if not in_async_call(worker.loop) and (client := worker.client).status != "closed":
        return client
    return get_client()


def lifetime_of(worker: Worker) -> tuple[float, float] | None:
    """The worker's ``--lifetime`` with the stagger, and the seconds left. Call it on its loop.

    Only the loop's timer knows when the lifetime began. Where a loop hides its timers, as uvloop
    does, it is counted from the start of the process, which errs on the safe side.
    """
    if not worker.lifetime:
        return None
    loop = asyncio.get_running_loop()
    for timer in getattr(loop, "_scheduled", ()):
        if any(getattr(arg, "func", None) == worker.close_gracefully for arg in timer._args or ()):
            return worker.lifetime, timer.when() - loop.time()
    return worker.lifetime, worker.lifetime - (time.time() - psutil.Process().create_time())


def current_key(worker: Worker) -> Key | None:
    """The key of the task whose thread, or whose coroutine, is calling."""
    key: Key | None = getattr(thread_state, "key", None)
    if key is not None or asyncio._get_running_loop() is None:
        return key
    name = getattr(asyncio.current_task(), "get_name", str)()
    running = worker.state.all_running_tasks if name.startswith("execute(") else ()
    return next((task.key for task in running if name == f"execute({task.key!r})"), None)


def in_dask_actor() -> bool:
    return bool(getattr(thread_state, "actor", False))


def execution(worker: Worker, key: Key) -> asyncio.Task[Any] | None:
    """The asyncio task that ends when the code of ``key`` stops. Call it on the worker's loop."""
    name = f"execute({key!r})"
    return next((task for task in worker._async_instructions if task.get_name() == name), None)


def annotations_of(worker: Worker, key: Key) -> Mapping[str, Any]:
    task = worker.state.tasks.get(key)
    return (task and task.annotations) or {}


def cancelled_tasks(worker: Worker) -> list[Key]:
    """The keys of the tasks that have been cancelled, and whose code still runs."""
    return [task.key for task in worker.state.all_running_tasks if task.state == "cancelled"]


def free_slot(worker: Worker, key: Key) -> None:
    """Let the worker start another task in place of ``key``. Call it on the worker's loop."""
    task = worker.state.tasks.get(key)
    if task is not None and task in worker.state.executing and task.state in _RUNNING:
        now = time.time()
        elapsed = now - (task.start_time or now)
        event = worker_state_machine.SecedeEvent(
            key=key, compute_duration=elapsed, stimulus_id=f"gang-secede-{now}"
        )
        worker.handle_stimulus(event)


def leave_thread_pool(key: Key) -> None:
    """If this is the thread of task ``key``, take it out of the worker's pool for good.

    There is no rejoining: a worker cannot take a slot back, and waiting for a thread of the
    pool could wait for a task that waits for this one.
    """
    if getattr(thread_state, "key", None) == key:
        _seceded.key = key
        # KeyError: the thread has left already. AttributeError: the pool is not Dask's.
        with suppress(KeyError, AttributeError):
            threadpoolexecutor.secede()


def stay_seceded() -> AbstractContextManager[None]:
    """After `leave_thread_pool`, make Dask's own ``secede`` and ``rejoin`` do nothing."""

    def unless_seceded(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if getattr(_seceded, "key", None) != getattr(thread_state, "key", _seceded):
            original(*args, **kwargs)

    secede = Name.WORKER_SECEDE, Name.WORKER_CLIENT_SECEDE
    rejoin = Name.WORKER_CLIENT_REJOIN, Name.CLIENT_REJOIN
    return patched(Feature.SECEDING, dict.fromkeys(secede + rejoin, unless_seceded))


async def fetch(worker: Worker, who_has: Mapping[Key, Collection[str]]) -> dict[Key, Any]:
    """Get from other workers those of the values that they still have, without storing them.

    Raise if a value cannot be sent or loaded, since asking again would not help.
    """
    keys_at: dict[str, list[Key]] = {}
    for key, holders in who_has.items():
        if holders:
            keys_at.setdefault(random.choice(list(holders)), []).append(key)
    found = await asyncio.gather(*(_fetch_from(worker, *item) for item in keys_at.items()))
    return {key: value for values in found for key, value in values.items()}


async def _fetch_from(worker: Worker, holder: str, keys: list[Key]) -> dict[Key, Any]:
    try:
        while (reply := await _get_data(worker, holder, keys))["status"] == "busy":
            await asyncio.sleep(0.15)
    except OSError:
        return {}
    except Exception as error:
        if len(keys) == 1:
            raise GangError(
                f"worker {worker.address} cannot read {keys[0]!r} from worker {holder}: "
                f"{type(error).__name__}: {error}"
            ) from error
        # One at a time, so that the error names the value that is at fault.
        found = [await _fetch_from(worker, holder, [key]) for key in keys]
        return {key: value for values in found for key, value in values.items()}
    return dict(reply["data"])


async def _get_data(worker: Worker, holder: str, keys: list[Key]) -> Any:
    """Like Dask's ``get_data_from_worker``, but never reuse a comm that has failed halfway."""
    pool = worker.rpc
    comm = await pool.connect(holder)
    try:
        formats: Any = {"serializers": pool.serializers, "deserializers": pool.deserializers}
        reply = await send_recv(comm, op="get_data", keys=keys, who=worker.address, **formats)
        if reply["status"] == "OK":
            await comm.write("OK")
        return reply
    except BaseException:
        comm.abort()
        raise
    finally:
        pool.reuse(holder, comm)
