"""The ``data`` of a gang: its partitions as futures, and waiting for futures."""

from __future__ import annotations

import asyncio
import logging
from asyncio import FIRST_COMPLETED
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask
from dask.typing import Key
from distributed import Client, Future

from dask_gang._dask.futures import persisted_futures
from dask_gang._errors import WaitTimeoutError
from dask_gang._gangs.client.rows import is_a
from dask_gang._gangs.messages import Dataset, Prepare
from dask_gang._hosting.call import wait_for_inputs
from dask_gang._leases.client import ClientLease
from dask_gang._runtime import settings
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")

_KEYS_SHOWN = 1000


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
    #: The positions of the collections whose partitions are stretches of rows.
    tables: tuple[int, ...] = ()

    def __reduce__(self) -> tuple[object, ...]:
        return Parts, (self.keys, self.zipped, self.homes)


def as_datasets(data: Mapping[str | None, Parts]) -> list[Dataset]:
    return [
        (name, list(zip(parts.homes, parts.keys, strict=True)), parts.zipped)
        for name, parts in data.items()
    ]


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
    futures = tuple(future for column in columns for future in column)
    tables = tuple(i for i, item in enumerate(data if several else ()) if _is_table(item))
    return Parts(keys, several, (), futures, tables)


def _is_table(data: Any) -> bool:
    if is_a(data, "dask.array", "Array"):
        return data.ndim > 0 and all(count == 1 for count in data.numblocks[1:])
    return is_a(data, "dask.dataframe", "DataFrame", "Series")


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


async def fetch(client: Client, futures: Any) -> Any:
    # Cancelling a gather can cancel a fetch that the client shares with its other callers.
    fetching = asyncio.ensure_future(client.gather(futures))
    fetching.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.shield(fetching)


async def wait_at_most(
    lease: ClientLease, futures: Sequence[Future[Any]], shown_as: Prepare, timeout: float | None
) -> float | None:
    """`wait_for_inputs`, before a lease is requested. Return what is left of the timeout."""
    if all(future.status == "finished" for future in futures):
        return timeout
    loop = asyncio.get_running_loop()
    start = loop.time()

    def left() -> list[Key]:
        return [future.key for future in futures if future.status != "finished"]

    def reason() -> str:
        return f"the gang's data is still being computed ({listing(left(), 3)})"

    slow = settings.LOG_AFTER.get()
    log = loop.call_later(slow or 0, lambda: logger.warning("%s waits: %s", lease.id, reason()))
    if slow is None:
        log.cancel()
    stand_in = ClientLease(lease.client, shown_as.kind)
    stand_in.block, stand_in.scope, stand_in.logs_wait = lease.block, lease.scope, False
    shown_as.keys = left()[:_KEYS_SHOWN]
    # It ends by itself only with an error, as when it is forced out or the scheduler is lost.
    shown = asyncio.ensure_future(stand_in.acquire(shown_as))
    waiting = asyncio.ensure_future(wait_for_inputs(lease.client, futures, lease.block.gang))
    try:
        done, _ = await asyncio.wait([waiting, shown], timeout=timeout, return_when=FIRST_COMPLETED)
        if not done:
            raise WaitTimeoutError(f"timed out after {timeout:g} s: {reason()}")
    finally:
        log.cancel()
        waiting.cancel()
        shown.cancel()
        await asyncio.gather(shown, return_exceptions=True)
    (waiting if waiting in done else shown).result()
    return None if timeout is None else max(timeout - (loop.time() - start), 0)
