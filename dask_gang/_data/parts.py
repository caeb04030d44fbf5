"""The ``data`` of a gang: its partitions as futures."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask
from dask.typing import Key
from distributed import Client, Future

from dask_gang._dask.futures import persisted_futures
from dask_gang._data.categories import Categories
from dask_gang._data.rows import is_a

#: A set of partitions for ranks, as three fields: the set's name, which is None for ``rank.parts``;
#: the member and the keys of each partition; and whether a rank gets each partition as a tuple.
Dataset = tuple[str | None, Sequence[tuple[str, Sequence[Key]]], bool]


@dataclass(frozen=True)
class Parts:
    #: For each partition, the key of each collection's piece.
    keys: tuple[tuple[Key, ...], ...] = ()
    #: Whether a rank gets each partition as a tuple.
    zipped: bool = False
    #: The member that gets each partition. Copies that Dask makes later do not change this.
    homes: tuple[str, ...] = ()
    #: Keeps the data alive.
    futures: tuple[Future[Any], ...] = ()
    #: The positions of the collections whose partitions are stretches of rows.
    tables: tuple[int, ...] = ()
    #: The categories that ``distribute`` gave the columns.
    categories: Categories = field(default_factory=dict, compare=False)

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
    items = data if several else [data]
    columns = [_futures(item) for item in items]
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
    tables = tuple(i for i, item in enumerate(items) if _is_table(item))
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
