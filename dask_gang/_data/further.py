"""Runs the *further* steps of arrays: those that follow their conversion from a dataframe.

The dataframe is computed once for all the arrays. But a further step, such as a slice or a mask,
may count on the lengths of the blocks that Dask planned for each array by itself. So these blocks
are counted, and the shared rows are cut to their lengths.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client, Future

from dask_gang._data import rows
from dask_gang._data._dask import graphs
from dask_gang._data.pairing import SELECT_TOGETHER
from dask_gang._data.parts import fetch
from dask_gang._data.sources import Further, Source
from dask_gang._errors import RowsError


async def complete(client: Client, loaded: Sequence[Source]) -> list[Source]:
    """Return the sources, with futures also for those arrays that have further steps."""
    arrays = {index: source.further for index, source in enumerate(loaded) if source.further}
    made = await _submit(client, arrays) if arrays else {}
    return [replace(each, futures=made.get(i, each.futures)) for i, each in enumerate(loaded)]


async def _submit(client: Client, arrays: Mapping[int, Further]) -> dict[int, list[Future[Any]]]:
    """The partitions of each of the arrays."""
    bases = {base.name: (base, new) for each in arrays.values() for base, new in each.bases}
    blocks: dict[Any, Any] = {}
    for base, partitions in bases.values():
        keys, name = base.blocks(), f"distribute_count-{uuid.uuid4().hex}"
        counts = {(name, index): (rows.count, key) for index, key in enumerate(keys)}
        planned = client.get({**base.tasks, **counts}, list(counts), sync=False)
        lengths = await fetch(client, [planned, client.map(rows.count, partitions)])
        bounds, starts = ([0, *itertools.accumulate(each)] for each in lengths)
        if bounds[-1] != starts[-1]:
            raise RowsError(
                "the dataframe of these arrays has another number of rows whenever it is computed. "
                + SELECT_TOGETHER
            )
        for key, (low, high) in zip(keys, itertools.pairwise(bounds), strict=True):
            pieces = list(rows.overlaps(starts, low, high)) or [(0, 0, 0)]
            blocks[key] = (rows.join, *((rows.cut, partitions[i], *span) for i, *span in pieces))
    graph, wanted = graphs.rebase([each.array for each in arrays.values()], blocks)
    return dict(zip(arrays, client.get(graph, wanted, sync=False), strict=True))
