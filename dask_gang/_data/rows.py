"""Counts, cuts and joins the rows of a partition, whichever library it is from.

These functions run in tasks. None of the libraries is imported unless a value of it is at hand.
"""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def is_a(value: Any, module: str, *classes: str) -> bool:
    """``isinstance`` for the classes of an optional package, without importing it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def is_pandas(value: Any) -> bool:
    return is_a(value, "pandas", "DataFrame", "Series")


def is_numbers(value: Any) -> bool:
    """Whether ``value`` is a frame or series whose columns all have one NumPy number type."""
    if not is_pandas(value):
        return False
    dtypes = {value.dtype} if value.ndim == 1 else set(value.dtypes)
    return len(dtypes) == 1 and all(is_a(d, "numpy", "dtype") and d.kind in "biuf" for d in dtypes)


def is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def count(partition: Any) -> int:
    return int(partition.shape[0])


def counts_from(index: Any) -> int | None:
    """The first label of an index that merely counts rows, perhaps from zero again and again."""
    import numpy as np

    if not len(index):
        return 0
    if is_a(index, "pandas", "RangeIndex") and index.step > 0:
        return int(index.start)
    if index.dtype.kind not in "iu" or index.hasnans:
        return None
    labels = index.to_numpy("int64")
    steps = np.diff(labels)[labels[1:] != 0]
    return int(labels[0]) if not len(steps) or steps.min() == steps.max() > 0 else None


def overlaps(starts: Sequence[int], low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """For each partition with some of the rows ``low:high``: its index, and their range in it.

    ``starts`` has the first row of each partition, and then the number of all rows.
    """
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
    """Copy some rows. A view would keep the others alive, and torch would pickle them too."""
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


def types_of(partition: Any) -> tuple[Any, ...]:
    """The dtype of each column of a frame, or the one of anything else. None for categories."""
    types = partition.dtypes if is_pandas(partition) and partition.ndim == 2 else [partition.dtype]
    return tuple(None if getattr(each, "name", "") == "category" else each for each in types)


def common_type(types: Sequence[Any], of_pandas: bool) -> Any:
    """The type that `join` gives to pieces of these types."""
    if of_pandas:
        pandas = sys.modules["pandas"]
        return pandas.concat([pandas.Series(dtype=each) for each in types]).dtype
    return sys.modules["numpy"].result_type(*types)


def with_types(partition: Any, types: Mapping[int, Any]) -> Any:
    """Cast columns to ``types``, whose keys are positions in the result of `types_of`."""
    if not types:
        return partition
    if not is_pandas(partition) or partition.ndim == 1:
        return partition.astype(types[0])
    partition = partition.copy(deep=False)
    for position, dtype in types.items():
        partition.isetitem(position, partition.iloc[:, position].astype(dtype))
    return partition


def for_dask(partition: Any) -> Any:
    """The same rows, in a type that Dask's arrays and the trainers can work with."""
    if is_tensor(partition):
        return partition.numpy()
    return sys.modules["scipy.sparse"].csr_matrix(partition) if is_sparse(partition) else partition
