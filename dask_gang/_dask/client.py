"""Private names of ``distributed.Client``."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from distributed import Client, Future

from dask_gang._dask.wrapping import wrapped


def loop_of(server: Any) -> asyncio.AbstractEventLoop:
    """The asyncio loop of a client, worker or scheduler."""
    loop: asyncio.AbstractEventLoop = server.loop.asyncio_loop
    return loop


def scheduler_of(client: Client) -> Any:
    """The client's RPC proxy of the scheduler. None once the client has closed."""
    return client.scheduler


def before_close(
    client: Client, hook: Callable[[], Awaitable[None]]
) -> AbstractContextManager[None]:
    """Await ``hook`` when the client starts to close, while its loop still runs."""

    async def close(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            await hook()
        finally:
            await original(*args, **kwargs)

    return wrapped(client, "_close", close)


def around_submission(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the method through which every client sends every graph."""
    return wrapped(Client, "_graph_to_futures", wrapper)


async def settled(future: Future[Any]) -> None:
    """Wait, on its client's loop, until a future is done. Raise its error, but fetch no result."""
    while future.status != "finished":
        if future.status in ("error", "cancelled"):
            await future.result()
        await future._state.wait()  # type: ignore[union-attr]
