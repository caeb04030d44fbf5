"""Counts, cuts and joins the rows of a partition, whichever library it is from.

These functions run in tasks. None of the libraries is imported unless a value of it is at hand.
"""

from __future__ import annotations

import bisect
import numbers
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

#: How many rows a fingerprint looks at, and how many values of each.
_SAMPLED = 32
CHANGED = (
    "Dask has computed a lost partition again, and got other rows than the first time. Give the "
    "random steps of its source a seed, as in part.sample(frac=1, random_state=0), or write the "
    "data to files and read it from there."
)


class RowsError(ValueError):
    """Rows may have lost their labels, or be there twice."""


class Labels(NamedTuple):
    """The summary of an index, small enough for the client."""

    #: Two sums of the labels' hashes. Only the second depends on their order.
    members: int
    order: int
    #: The first label, if the index has no name and merely counts the rows.
    counts_from: int | None
    #: Whether it is sorted and has a label twice, so that ties may be in any order.
    tied: bool


class Measure(NamedTuple):
    """The summary of a partition."""

    length: int
    #: Only if it was asked for.
    labels: Labels | None
    fingerprint: int


def is_a(value: Any, module: str, *classes: str) -> bool:
    """``isinstance`` for the classes of an optional package, without importing it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def count(partition: Any) -> int:
    return int(partition.shape[0])


def measure(partition: Any, with_index: bool) -> Measure:
    if not with_index or not is_a(partition, "pandas", "DataFrame", "Series"):
        return Measure(count(partition), None, fingerprint(partition))
    import numpy as np
    import pandas as pd

    index = partition.index
    hashes = pd.util.hash_pandas_object(index, index=False).to_numpy()
    order = hashes * np.arange(len(index), dtype="uint64")
    first = None
    if len(index) and index.name is None and index.dtype.kind == "i" and not index.hasnans:
        first = int(index[0]) if (np.diff(index) == 1).all() else None
    in_order = index.is_monotonic_increasing or index.is_monotonic_decreasing
    tied = in_order and not index.is_unique
    labels = Labels(int(hashes.sum()), int(order.sum()), first, tied)
    return Measure(len(index), labels, fingerprint(partition))


def fingerprint(partition: Any) -> int:
    """A hash of the length, and of the text and the leading digits in some of the rows."""
    import numpy as np

    length = count(partition)
    known = is_a(partition, "pandas", "DataFrame", "Series") or isinstance(partition, np.ndarray)
    if not length or not (known or is_sparse(partition)):
        return length
    some = view(partition, slice(None, None, -(-length // _SAMPLED)))
    table = np.asarray(some.sum(axis=1) if is_sparse(some) else some)
    values = table.ravel()[:: table[:1].size // _SAMPLED + 1].tolist()
    # The text of any other object may have its address in it.
    kept = [
        f"{value:.4g}" if isinstance(value, float) else value
        for value in values
        if isinstance(value, str | bytes | float | numbers.Integral)
    ]
    return zlib.crc32(ascii((length, kept)).encode())


def unchanged(partition: Any, expected: int) -> Any:
    if fingerprint(partition) != expected:
        raise RowsError(CHANGED)
    return partition


def overlaps(starts: Sequence[int], low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """Each source partition that has some of the rows ``low:high``, and which of its own."""
    for source in range(bisect.bisect_right(starts, low) - 1, bisect.bisect_left(starts, high)):
        start, stop = max(low, starts[source]), min(high, starts[source + 1])
        if start < stop:
            yield source, start - starts[source], stop - starts[source]


def view(partition: Any, rows: Any) -> Any:
    """The rows of a slice, or of an array of positions."""
    if is_sparse(partition):
        return partition.tocsr()[rows]
    return getattr(partition, "iloc", partition)[rows]


def cut(partition: Any, start: int, stop: int) -> Any:
    """A view would keep all the other rows alive, and a tensor's would take them along."""
    rows = view(partition, slice(start, stop))
    return rows.clone() if is_tensor(rows) else rows.copy()


def with_index_of(partition: Any, other: Any) -> Any:
    return partition.set_axis(other.index, axis=0)


def join(*pieces: Any) -> Any:
    # An empty piece can have other types of columns, which would spread to the rest.
    pieces = tuple(filter(count, pieces)) or pieces[:1]
    first = pieces[0]
    if len(pieces) == 1:
        return first.tocsr() if is_sparse(first) else first
    if is_sparse(first):
        return sys.modules["scipy.sparse"].vstack(pieces, format="csr")
    if is_tensor(first):
        return sys.modules["torch"].cat(list(pieces))
    if hasattr(first, "iloc"):
        from dask.dataframe.dispatch import concat

        return concat(list(pieces))
    from dask.array.dispatch import concatenate_lookup

    return concatenate_lookup.dispatch(type(first))(list(pieces), axis=0)


def for_dask(partition: Any) -> Any:
    """The same rows, in a type that Dask's arrays and the trainers can work with."""
    if is_tensor(partition):
        return partition.numpy()
    return sys.modules["scipy.sparse"].csr_matrix(partition) if is_sparse(partition) else partition
