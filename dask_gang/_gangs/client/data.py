"""The ``data`` of a gang: its partitions as futures, and waiting for futures."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
from dask.typing import Key
from distributed import Client, Future

from dask_gang import _arguments
from dask_gang._channel import bridge
from dask_gang._dask.client import settled
from dask_gang._dask.futures import persisted_futures
from dask_gang._errors import WaitTimeoutError
from dask_gang._locks.lease import Lease
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")


@dataclass(frozen=True)
class Parts:
    #: For each partition, the key of each collection's piece.
    keys: tuple[tuple[Key, ...], ...] = ()
    #: Whether a rank gets each partition as a tuple.
    zipped: bool = False
    #: The member that gets each partition. It is fixed, whatever copies Dask makes later.
    homes: tuple[str, ...] = ()
    #: Keeps the data alive.
    futures: tuple[Future[Any], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.keys, self.zipped, self.homes)


def parts_of(data: Any) -> Parts:
    """Read a collection, futures, or a tuple or list of collections with the same partitions."""
    several = isinstance(data, list | tuple) and not any(isinstance(x, Future) for x in data)
    columns = [_futures(item) for item in (data if several else [data])]
    lengths = [len(column) for column in columns]
    if not lengths or not all(lengths):
        raise ValueError("data is empty")
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the collections in data have {lengths} partitions. "
            "Align them, for example with gang.distribute(X, y)."
        )
    keys = tuple(tuple(future.key for future in part) for part in zip(*columns, strict=True))
    return Parts(keys, several, (), tuple(future for column in columns for future in column))


def _futures(data: Any) -> list[Future[Any]]:
    if isinstance(data, Future):
        return [data]
    if dask.is_dask_collection(data):
        futures = persisted_futures(data)
        if futures is None:
            raise ValueError(
                "no worker holds this collection yet: pass data=collection.persist(), "
                "or reserve by size and call gang.distribute(collection)"
            )
        return futures
    if isinstance(data, list | tuple | set) and all(isinstance(item, Future) for item in data):
        return list(data)
    raise TypeError(
        "data must be a persisted collection, futures, or a tuple of these, "
        f"not {type(data).__name__}"
    )


async def wait_for(client: Client, futures: Iterable[Future[Any]], gang: str | None) -> None:
    """Wait until the futures have finished, or raise the error of one.

    A future that came in a pickle has no client to watch it, and is taken to have finished.
    """
    pending = [f for f in futures if f.client is not None and f.status != "finished"]
    if pending and gang is not None:
        channel = await bridge.channel_of(client)
        channel.send("admit", gang=gang, keys=[future.key for future in pending])
    for future in pending:
        await bridge.call_async(future.client, functools.partial(settled, future))


async def wait_at_most(
    lease: Lease, futures: Sequence[Future[Any]], timeout: float | None
) -> float | None:
    """`wait_for`, before a lease is requested. Return what is left of the timeout."""
    if all(future.status == "finished" for future in futures):
        return timeout
    loop = asyncio.get_running_loop()
    start = loop.time()

    def reason() -> str:
        left = [future.key for future in futures if future.status != "finished"]
        return f"the gang's data is still being computed ({listing(left, 3)})"

    # The scheduler, which tells of other long waits, knows nothing of this request yet.
    slow = _arguments.duration(dask.config.get("gang.log-after"), "gang.log-after")
    log = loop.call_later(slow or 0, lambda: logger.warning("%s waits: %s", lease.id, reason()))
    if slow is None:
        log.cancel()
    waiting = asyncio.ensure_future(wait_for(lease.client, futures, lease.block.gang))
    try:
        if not (await asyncio.wait([waiting], timeout=timeout))[0]:
            raise WaitTimeoutError(f"timed out after {timeout:g} s: {reason()}")
    finally:
        log.cancel()
        waiting.cancel()
    waiting.result()
    return None if timeout is None else max(timeout - (loop.time() - start), 0)
