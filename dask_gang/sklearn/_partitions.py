"""Computes the collections of a search once, and sees to it that their rows stay paired."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import is_dask_collection, tokenize
from dask.delayed import delayed
from distributed import Client
from sklearn.utils import _safe_indexing

from dask_gang._data import rows, sources
from dask_gang._data.tables import Table, measure_paired
from dask_gang._runtime import clients


class Partitions:
    """A collection whose partitions are computed and held on the cluster.

    Dask computes a lost partition again, and after a shuffle its rows may then come in another
    order than the labels that were fetched before. So each use checks the partition's fingerprint.
    """

    def __init__(self, table: Table) -> None:
        self.lengths = table.lengths
        self._pieces = [delayed(future, traverse=False) for future in table.source.futures]
        self._readers = [table.reader(n) for n in range(len(self._pieces))]
        self._meta, self._shape = table.meta, table.source.shape
        self._measures = table.measures

    @property
    def token(self) -> object:
        """A hash of all rows as they were loaded, or a random value if they cannot be hashed."""
        if any(each.fingerprint is None for each in self._measures):
            return os.urandom(16).hex()
        measures = [(each.length, each.categories, each.fingerprint) for each in self._measures]
        return tokenize(self._meta, self._shape, measures)

    def release(self) -> None:
        """Drop the partitions, or Dask would reuse them for a later collection of the same name."""
        self._pieces.clear()

    def gather(self, client: Client | None = None) -> Any:
        pieces = compute(*self._pieces, client=client)
        return rows.join(*(read(each) for read, each in zip(self._readers, pieces, strict=True)))

    def take(self, shares: Sequence[Any]) -> tuple[Any, tuple[int, ...]]:
        """A collection of the rows of each share in turn, and the lengths of its partitions.

        Each of ``shares`` is an array of row numbers, in rising order.
        """
        pieces, counts = [], []
        offsets = np.cumsum([0, *self.lengths])
        for share in shares:
            for n, (start, stop) in enumerate(pairwise(np.searchsorted(share, offsets))):
                if start < stop:
                    chosen = share[start:stop] - offsets[n]
                    pieces.append(delayed(_select)(self._pieces[n], self._readers[n], chosen))
                    counts.append(len(chosen))
        if self._shape is None:
            import dask.dataframe as dd

            return dd.from_delayed(pieces, meta=self._meta, verify_meta=False), tuple(counts)
        meta = rows.for_dask(self._meta)
        arrays = [
            da.from_delayed(piece, (count, *self._shape), meta=meta)
            for piece, count in zip(pieces, counts, strict=True)
        ]
        return da.concatenate(arrays), tuple(counts)


def load(
    X: Any, y: Any, params: Mapping[str, Any], client: Client, *, is_own: bool = False
) -> tuple[Any, Any, dict[str, Any]]:
    """Make `Partitions` of a lazy ``X``, and fetch whatever else is lazy.

    All are computed together and checked as by ``distribute``, since a shuffle or a sort that runs
    twice may give two orders. ``is_own`` says that we have made ``X`` from data in memory.
    """
    names, values = ["X", "y", *params], [X, y, *params.values()]
    lazy = {n: sources.check(v, names[n]) for n, v in enumerate(values) if is_dask_collection(v)}
    if not lazy:
        return X, y, dict(params)
    loaded = sources.load(client, [], list(lazy.values()))
    loaded[0] = replace(loaded[0], local=is_own)
    measure = partial(measure_paired, client, loaded, [names[n] for n in lazy], {})
    measured = map(Partitions, clients.call_sync(client, measure))
    for n, partitions in zip(lazy, measured, strict=True):
        values[n] = partitions.gather(client) if n else partitions
    return values[0], values[1], dict(zip(params, values[2:], strict=True))


def compute(*values: Any, client: Client | None = None) -> tuple[Any, ...]:
    if not any(map(is_dask_collection, values)):
        return values
    client = clients.find_client(client)
    computed: tuple[Any, ...] = dask.compute(*values, traverse=False, scheduler=client)
    return computed


def _select(partition: Any, read: Callable[[Any], Any], chosen: Any) -> Any:
    return _safe_indexing(rows.for_dask(read(partition)), chosen)
