"""Private names of ``distributed.Client``."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from weakref import WeakSet

from distributed import Client, Future

from dask_gang._dask.patches import Feature, Name, patched

T = TypeVar("T")


def loop_of(server: Any) -> asyncio.AbstractEventLoop:
    """The asyncio loop of a client, worker or scheduler."""
    loop: asyncio.AbstractEventLoop = server.loop.asyncio_loop
    return loop


def runs_on(client: Client, loop: asyncio.AbstractEventLoop | None) -> bool:
    try:
        return loop_of(client) is loop
    except (AttributeError, RuntimeError):
        return False  # It has not started, or it has closed.


def scheduler_of(client: Client) -> Any:
    """The client's RPC proxy of the scheduler. None once the client has closed."""
    return client.scheduler


def cluster_of(client: Client) -> str | None:
    """The id of the client's scheduler, however its address is spelled. None if not connected."""
    id: str | None = client._scheduler_identity.get("id")
    return id


def address_of(client: Client) -> str:
    """Where the client's scheduler is."""
    return str(getattr(client.scheduler, "address", "its address"))


def stream_of(client: Client) -> Any:
    """The comm of Dask's own stream to the scheduler. None while the client reconnects."""
    return getattr(client.scheduler_comm, "comm", None)


def is_reconnecting(client: Client) -> bool:
    """Whether the client has lost its scheduler. It closes unless that is soon back."""
    start = getattr(client, "_started", None)  # A synchronous client starts in its constructor.
    return client.status == "connecting" and (start is None or start.done())


#: The clients that were made before a fork, of which this process is the child.
_inherited: WeakSet[Client] = WeakSet()
if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=lambda: _inherited.update(Client._instances))


def is_inherited(client: Client) -> bool:
    """Whether a fork has copied the client, without the thread that runs its loop."""
    return client in _inherited


def timeout_of(client: Client) -> float:
    """For how many seconds the client tries to connect."""
    return float(client._timeout)


def before_close(
    client: Client, hook: Callable[[], Awaitable[None]]
) -> AbstractContextManager[None]:
    """Await ``hook`` when the client starts to close, while its loop still runs."""

    async def close(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            await hook()
        finally:
            await original(*args, **kwargs)

    return patched(Feature.CLIENT, {Name.CLIENT_CLOSE: close}, on=client)


async def settled(future: Future[Any]) -> None:
    """Wait, on its client's loop, until a future is done. Raise its error, but fetch no result."""
    while future.status != "finished":
        if future.status in ("error", "cancelled"):
            await future.result()
        await future._state.wait()  # type: ignore[union-attr]


def locals_of(task: Any, function: str) -> Iterator[dict[str, Any]]:
    """The local variables of each call of ``function`` that an asyncio task is suspended in.

    This is the only code that looks into frames. Dask keeps two things that we have to clean up
    nowhere else: the waiters of a gather, and the futures of calls to its actors.
    """
    coroutine = task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if frame.f_code.co_name == function:
            yield frame.f_locals
        coroutine = coroutine.cr_await


async def cancel_safely(call: Awaitable[T]) -> T:
    """Await a call of a client, on its loop, so that being cancelled harms no other caller."""
    task = asyncio.ensure_future(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        _cancel(task)
        raise


def _cancel(task: Any) -> None:
    inner = task
    while isinstance(inner._fut_waiter, asyncio.Task):
        inner = inner._fut_waiter
        if getattr(inner.get_coro(), "__name__", None) == "_gather_remote":
            # The client merges its callers' fetches, so cancelling this one would reach them all.
            inner.add_done_callback(lambda _: _cancel(task))
            return
    # Dask's `All` leaves its waiters running when it is cancelled, and logs their failures.
    waiters = [w for v in locals_of(inner, "All") if "tasks" in v for w in v["tasks"]._unfinished]
    for cancelled in (*waiters, task):
        cancelled.cancel()
        cancelled.add_done_callback(lambda done: done.cancelled() or done.exception())
