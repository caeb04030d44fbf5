"""What workers measure of a partition. A `Measure` is small, and consists of plain values."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask_gang._data import categories, rows
from dask_gang._data.fingerprints import fingerprint

GIVE_A_SEED = (
    "Give the random steps of its source a seed, as in part.sample(frac=1, random_state=0), or "
    "write the data to files and read it from there."
)


class Labels(NamedTuple):
    """The summary of an index."""

    #: Two sums of the labels' hashes. Only the second depends on their order.
    members: int
    order: int
    #: The first label, if the labels merely count the rows.
    counts_from: int | None
    named: bool
    #: Whether the index is sorted and has a label twice, so that ties may be in any order.
    tied: bool


class Measure(NamedTuple):
    length: int
    #: A hash of the categories of the partition's categorical columns, if it has any.
    categories: int | None = None
    #: ``labels`` and ``fingerprint`` are measured only on request.
    labels: Labels | None = None
    fingerprint: int | None = None


def measure(partition: Any, with_index: bool = False, with_rows: bool = False) -> Measure:
    dtypes = categories.of(partition).values()
    return Measure(
        rows.count(partition),
        fingerprint([dtype.categories.to_numpy() for dtype in dtypes]) if dtypes else None,
        _labels(partition.index) if with_index and rows.is_pandas(partition) else None,
        fingerprint([partition]) if with_rows else None,
    )


def _labels(index: Any) -> Labels:
    import numpy as np
    import pandas as pd

    hashes = pd.util.hash_pandas_object(index, index=False).to_numpy()
    order = hashes * np.arange(len(index), dtype="uint64")
    in_order = index.is_monotonic_increasing or index.is_monotonic_decreasing
    tied = in_order and not index.is_unique
    named = index.name is not None
    return Labels(int(hashes.sum()), int(order.sum()), rows.counts_from(index), named, tied)


def index_of(measures: Sequence[Measure]) -> Labels | None:
    """The summary of a whole index. Its sums are the same wherever the partitions are cut."""
    members = order = offset = 0
    counts, named, tied = True, False, False
    for length, _, labels, _ in measures:
        if labels is None:
            return None
        members += labels.members
        order += labels.order + offset * labels.members
        counts &= labels.counts_from is not None
        named |= labels.named
        tied |= labels.tied
        offset += length
    return Labels(members % 2**64, order % 2**64, 0 if counts else None, named, tied)


def common_length(collections: Sequence[Sequence[Measure]]) -> int:
    totals = [sum(each.length for each in measures) for measures in collections]
    if len(set(totals)) > 1:
        raise ValueError(f"the collections must have the same number of rows, but have {totals}")
    return totals[0]


def index_donors(collections: Sequence[Sequence[Measure]]) -> dict[int, int]:
    """Map the position of each frame that is to take another's index to that other's position.

    pandas pairs rows by index, and we pair them by position. So that the two agree, a frame whose
    index merely counts its rows gets the index of another frame, its *donor*.
    """
    frames = {i: index for i, each in enumerate(collections) if (index := index_of(each))}
    counting = [i for i in frames if _has_default_index(collections[i])]
    first = min(frames, key=counting.__contains__, default=0)
    return {i: first for i in counting if frames[i][:2] != frames[first][:2]}


def _has_default_index(measures: Sequence[Measure]) -> bool:
    """Whether the index has no name, and counts from zero in each partition or through all."""
    offsets = itertools.accumulate((each.length for each in measures), initial=0)
    return all(
        each.labels and not each.labels.named and each.labels.counts_from in (0, offset)
        for each, offset in zip(measures, offsets, strict=False)
    )
