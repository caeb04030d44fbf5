"""Cuts collections into aligned partitions of equal length, and spreads them over workers."""

from __future__ import annotations

import asyncio
import bisect
import itertools
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
from dask.typing import Key
from distributed import Client, Future

from dask_gang._gangs.annotations import HOME
from dask_gang._gangs.client.data import parts_of
from dask_gang._hosting.call import wait_for_inputs
from dask_gang._runtime.scope import current_block

_config_lock = threading.Lock()


def as_collection(data: Any) -> Any:
    """A Dask array that is partitioned by rows alone, or a Dask dataframe or series."""
    if _is(data, "numpy", "ndarray") and data.ndim:
        import dask.array

        return dask.array.from_array(data, chunks=("auto", *data.shape[1:]), name=False)
    if _is(data, "pandas", "DataFrame", "Series"):
        import dask.dataframe

        with _objects_stay():
            return dask.dataframe.from_pandas(data, npartitions=1, sort=False)
    if _is(data, "dask.array", "Array") and data.ndim:
        split = {axis: -1 for axis in range(1, data.ndim) if data.numblocks[axis] > 1}
        return data.rechunk(split) if split else data
    if _is(data, "dask.dataframe", "DataFrame", "Series") and not _is(
        data, "dask.dataframe", "Index"
    ):
        return data
    raise TypeError(
        f"distribute takes arrays, dataframes and series that have rows, not {type(data).__name__}"
    )


def persist_together(client: Client, collections: list[Any]) -> list[Any]:
    """Apart, each would compute a shared source anew, and a random one differently."""
    persisted = list(collections)
    for arrays in (True, False):
        same = [i for i, c in enumerate(collections) if _is(c, "dask.array", "Array") is arrays]
        if same:
            for i, result in zip(same, client.persist([collections[i] for i in same]), strict=True):
                persisted[i] = result
    return persisted


def homes(members: Sequence[str], count: int) -> tuple[str, ...]:
    """The member of each of ``count`` partitions."""
    return tuple(member for member in members for _ in range(count // len(members)))


async def distribute(client: Client, members: Sequence[str], sources: list[Any]) -> list[Any]:
    """Call it in the gang's block, with persisted collections."""
    gang = current_block.get().gang
    pieces = [parts_of(source).futures for source in sources]
    lengths = [await _lengths(client, *pair) for pair in zip(sources, pieces, strict=True)]
    rows = _common_length(lengths, len(members))

    # As many partitions as before, rounded up to the same number for each member.
    each = min(-(-max(map(len, pieces)) // len(members)), rows // len(members))
    count = each * len(members)
    bounds = [rows * index // count for index in range(count + 1)]
    places = homes(members, count)
    results = [
        _assemble(client, source, _repartition(client, futures, sizes, bounds, places), bounds)
        for source, futures, sizes in zip(sources, pieces, lengths, strict=True)
    ]
    await wait_for_inputs(client, parts_of(results).futures, gang)
    return results


async def _lengths(client: Client, source: Any, futures: Sequence[Future[Any]]) -> list[int]:
    known: Any = source.chunks[0] if _is(source, "dask.array", "Array") else [None]
    if all(isinstance(length, int) for length in known):
        return list(known)
    # Cancelling a gather can cancel a fetch that the client shares with its other callers.
    return list(await asyncio.shield(client.gather(client.map(_length, futures))))


def _common_length(lengths: list[list[int]], members: int) -> int:
    totals = [sum(sizes) for sizes in lengths]
    if len(set(totals)) > 1:
        raise ValueError(f"the collections must have the same number of rows, but have {totals}")
    if totals[0] < members:
        raise ValueError(f"{totals[0]} rows cannot be spread over {members} workers")
    return totals[0]


def _repartition(
    client: Client,
    futures: Sequence[Future[Any]],
    sizes: list[int],
    bounds: list[int],
    places: Sequence[str],
) -> list[Future[Any]]:
    """Slices are cut where their source lies, so that only they travel."""
    token = uuid.uuid4().hex
    starts = [0, *itertools.accumulate(sizes)]
    graph: dict[Key, Any] = {}
    placed: dict[Key, str] = {}
    for index, (low, high) in enumerate(itertools.pairwise(bounds)):
        inputs: list[Any] = []
        for source, start, stop in _overlaps(starts, low, high):
            if stop - start == sizes[source]:
                inputs.append(futures[source])
            else:
                inputs.append((f"distribute_slice-{token}", index, source))
                graph[inputs[-1]] = (_slice, futures[source], start, stop)
        key = (f"distribute-{token}", index)
        graph[key], placed[key] = (_join, *inputs), places[index]
    with dask.annotate(**{HOME: placed.get}):
        return list(client.get(graph, list(placed), sync=False))


def _overlaps(starts: list[int], low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """Each source partition that has some of the rows ``low:high``, and which of its own."""
    for source in range(bisect.bisect_right(starts, low) - 1, bisect.bisect_left(starts, high)):
        start, stop = max(low, starts[source]), min(high, starts[source + 1])
        if start < stop:
            yield source, start - starts[source], stop - starts[source]


def _assemble(client: Client, like: Any, futures: list[Future[Any]], bounds: list[int]) -> Any:
    if _is(like, "dask.array", "Array"):
        import dask.array
        from dask.array.utils import meta_from_array

        name = f"distributed-{uuid.uuid4().hex}"
        graph = {(name, i, *[0] * (like.ndim - 1)): future for i, future in enumerate(futures)}
        rows = tuple(high - low for low, high in itertools.pairwise(bounds))
        result = dask.array.Array(graph, name, (rows, *like.chunks[1:]), meta=meta_from_array(like))
    else:
        import dask.dataframe
        from dask.dataframe.utils import make_meta

        with _objects_stay():
            result = dask.dataframe.from_delayed(futures, meta=make_meta(like), verify_meta=False)
    return client.persist(result)


@contextmanager
def _objects_stay() -> Iterator[None]:
    """By default, Dask turns each column of Python objects into strings."""
    with _config_lock, dask.config.set({"dataframe.convert-string": False}):
        yield


def _is(value: Any, module: str, *classes: str) -> bool:
    """``isinstance`` for the classes of an optional package, without importing it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def _length(partition: Any) -> int:
    return int(partition.shape[0])


def _slice(partition: Any, start: int, stop: int) -> Any:
    # A view would keep the whole source alive.
    return getattr(partition, "iloc", partition)[start:stop].copy()


def _join(*pieces: Any) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if hasattr(pieces[0], "iloc"):
        from dask.dataframe.dispatch import concat

        return concat(list(pieces))
    from dask.array.dispatch import concatenate_lookup

    return concatenate_lookup.dispatch(type(pieces[0]))(list(pieces), axis=0)
