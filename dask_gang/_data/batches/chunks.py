"""Cuts partitions into *chunks*, and joins chunks into *blocks* of a rank's steps.

A block is a few consecutive steps that are made at once. A partition has a chunk for each block
that it has rows for. Chunks are copies, so the partition's memory is freed block by block, which
makes room for the next partitions.
"""

from __future__ import annotations

import bisect
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask_gang._data import rows
from dask_gang._data.batches.plan import Passage, Read


class Chunk(NamedTuple):
    passage: Passage
    #: The number in the passage of the chunk's first row, and the place of each row in the block.
    first: int
    places: Any
    #: The chunk's rows of each collection, as a table or as `_Plain`.
    tables: list[Any]


class _Plain(NamedTuple):
    """A table as NumPy arrays, which are moved several times faster than pandas moves rows."""

    #: The values, and perhaps the labels of the index.
    arrays: list[Any]
    #: For pandas, the table without rows.
    empty: Any
    #: The arrays of two tables can be joined as they are if the tables have equal layouts.
    layout: list[Any]


def _plain(arrays: list[Any], empty: Any = None) -> _Plain:
    columns = empty.columns.tolist() if empty is not None and empty.ndim == 2 else None
    return _Plain(arrays, empty, [columns, *((each.dtype, each.shape[1:]) for each in arrays)])


def _as_plain(table: Any) -> Any:
    import numpy as np

    if type(table) is np.ndarray:
        return _plain([table])
    # Any other index, such as a MultiIndex, could not be rebuilt from an array of its labels.
    if (
        rows.is_numbers(table)
        and isinstance(kind := table.index.dtype, np.dtype)
        and kind.kind != "O"
    ):
        return _plain([table.to_numpy(), table.index.to_numpy()], rows.cut(table, 0, 0))
    return table


def _as_table(plain: Any) -> Any:
    if not isinstance(plain, _Plain):
        return plain
    if (empty := plain.empty) is None:
        return plain.arrays[0]
    index = sys.modules["pandas"].Index(plain.arrays[1], name=empty.index.name, copy=False)
    names = {"columns": empty.columns} if empty.ndim == 2 else {"name": empty.name}
    return type(empty)(plain.arrays[0], index=index, copy=False, **names)


def _copy(table: Any, chosen: Any) -> Any:
    """A copy of the ``chosen`` rows, which is a slice or an array of positions."""
    is_slice = isinstance(chosen, slice)
    if not isinstance(table, _Plain):
        return rows.cut(table, chosen.start, chosen.stop) if is_slice else rows.view(table, chosen)

    def copy(array: Any) -> Any:
        if is_slice:
            return array[chosen].copy(order="K")
        return array.T.take(chosen, axis=-1).T if array.flags.f_contiguous else array[chosen]

    return table._replace(arrays=[*map(copy, table.arrays)])


def cut(
    tables: Sequence[Any], order: Any, read: Read, edges: Sequence[int]
) -> dict[int, list[Chunk]]:
    """The chunks of a partition by their blocks. ``edges`` has the first place of each block."""
    import numpy as np

    tables = [_as_plain(table) for table in tables]
    chunks: dict[int, list[Chunk]] = {}
    for passage in read.passages:
        places, chosen, own = passage.places(), passage.rows(), tables
        if order is not None or not isinstance(chosen, slice):
            # Gather the passage's rows once. Gathering for each chunk would pull the whole
            # partition through the processor's cache each time.
            own = [_copy(table, chosen if order is None else order[chosen]) for table in tables]
            chosen = slice(0, None)
        first = bisect.bisect_right(edges, places[0]) - 1
        inner = edges[first + 1 : bisect.bisect_right(edges, places[-1])]
        cuts = [0, *np.searchsorted(places, inner).tolist(), len(places)]
        for number, (low, high) in enumerate(itertools.pairwise(cuts), first):
            copies = [_copy(table, slice(chosen.start + low, chosen.start + high)) for table in own]
            chunk = Chunk(passage, passage.low + low, places[low:high] - edges[number], copies)
            chunks.setdefault(number, []).append(chunk)
    return chunks


def join(chunks: Sequence[Chunk]) -> list[Any]:
    """The rows of a block, for each collection."""
    columns = zip(*(chunk.tables for chunk in chunks), strict=True)
    return [_join(chunks, pieces) for pieces in columns]


def _join(chunks: Sequence[Chunk], pieces: Sequence[Any]) -> Any:
    import numpy as np

    first, length = pieces[0], sum(len(chunk.places) for chunk in chunks)
    if all(isinstance(piece, _Plain) and piece.layout == first.layout for piece in pieces):
        arrays = [np.empty_like(each, shape=(length, *each.shape[1:])) for each in first.arrays]
        for chunk, piece in zip(chunks, pieces, strict=True):
            for whole, values in zip(arrays, piece.arrays, strict=True):
                _put(whole, chunk, values)
        return _as_table(first._replace(arrays=arrays))
    order = np.empty(length, "int64")
    order[np.concatenate([chunk.places for chunk in chunks])] = np.arange(length)
    return rows.view(rows.join(*map(_as_table, pieces)), order)


def _put(whole: Any, chunk: Chunk, values: Any) -> None:
    """``whole[chunk.places] = values``, but with a slice for the steps that the chunk fills."""
    width, part, places = chunk.passage.width, chunk.passage.part, chunk.places
    head = -chunk.first % width
    if (steps := (len(values) - head) // width) < 2:
        whole[places] = values
        return
    tail, shape = head + steps * width, values.shape[1:]
    step, slot = divmod(int(places[head]), part)
    grid = whole[step * part : (step + steps) * part].reshape(steps, part, *shape)
    grid[:, slot : slot + width] = values[head:tail].reshape(steps, width, *shape)
    whole[places[:head]], whole[places[tail:]] = values[:head], values[tail:]
