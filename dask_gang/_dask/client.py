"""Private names of ``distributed.Client``."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from weakref import WeakSet

from distributed import Client, Future
from distributed.client import FutureState

from dask_gang._dask.patches import Feature, Name, patched

T = TypeVar("T")

_FAILED = ("error", "cancelled")


def loop_of(server: Any) -> asyncio.AbstractEventLoop:
    """The asyncio loop of a client, worker or scheduler."""
    loop: asyncio.AbstractEventLoop = server.loop.asyncio_loop
    return loop


def runs_on(client: Client, loop: asyncio.AbstractEventLoop | None) -> bool:
    try:
        return loop_of(client) is loop
    except (AttributeError, RuntimeError):
        return False  # The client has not started, or has closed.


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
    """Whether the client has lost its scheduler. It closes unless it can soon reconnect."""
    start = getattr(client, "_started", None)  # A synchronous client starts in its constructor.
    return client.status == "connecting" and (start is None or start.done())


#: The clients that were made before a fork, of which this process is the child.
_inherited: WeakSet[Client] = WeakSet()
if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=lambda: _inherited.update(Client._instances))


def is_inherited(client: Client) -> bool:
    """Whether a fork has copied the client, without the thread that runs its loop."""
    return client in _inherited


def deserializers_of(client: Client) -> Sequence[str] | None:
    """The formats that the client takes from the cluster. None stands for all."""
    formats: Sequence[str] | None = client._deserializers
    return formats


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
        if future.status in _FAILED:
            await future.result()
        await future._state.wait()  # type: ignore[union-attr]


async def fetch_when_done(
    futures: Iterable[Future[Any]], fetch: Callable[[], Awaitable[T]], fails_fast: bool = True
) -> T:
    """Await ``fetch()``, a gather of these futures, in a way that may be cancelled.

    Dask's gather must not be cancelled: it merges the fetches of all its callers, so they would all
    be cancelled. So the long wait for the futures is done here, and the fetch is shielded.
    """
    states = {future._state for future in futures if future._state is not None}
    if not (fails_fast and any(state.status in _FAILED for state in states)):
        await _until_done([state for state in states if not state.done()], fails_fast)
    task = asyncio.ensure_future(fetch())
    # Retrieve the exception, or asyncio logs it if the caller was cancelled.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return await asyncio.shield(task)


async def _until_done(states: Sequence[FutureState], fails_fast: bool) -> None:
    if len(states) <= 1 or not fails_fast:
        for state in states:
            await state.wait()
        return
    over, left = asyncio.Event(), set(states)

    async def watch(state: FutureState) -> None:
        await state.wait()
        left.remove(state)
        if not left or state.status in _FAILED:
            over.set()

    watches = [asyncio.create_task(watch(state)) for state in states]
    try:
        await over.wait()
    finally:
        for task in watches:
            task.cancel()
