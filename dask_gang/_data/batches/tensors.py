"""Turns rows into torch's tensors."""

from __future__ import annotations

from typing import Any

from dask_gang._data import categories, rows


def as_tensor(table: Any, floats: Any) -> Any:
    """The rows as a tensor whose floats have the dtype ``floats``. Sparse rows stay as they are."""
    import numpy as np
    import torch

    if rows.is_sparse(table):
        return table
    if not rows.is_tensor(table):
        array = _numbers(table) if rows.is_pandas(table) else np.asarray(table)
        if array.dtype.hasobject:  # Each row may be a list, as Parquet keeps embeddings.
            array = _stacked(array)
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"a tensor cannot hold values of the type {array.dtype}. Convert them to numbers "
                'or to "category" before you make the Batches.'
            )
        table = torch.from_numpy(np.require(array, requirements="W"))
    dtype = floats if table.is_floating_point() else table.dtype
    return table.to(dtype, memory_format=torch.contiguous_format).contiguous()


def dense(batch: Any, floats: Any) -> Any:
    """Make a tensor of a sparse batch. A whole block of such rows might not fit once dense."""
    return as_tensor(batch.toarray(), floats) if rows.is_sparse(batch) else batch


def _stacked(array: Any) -> Any:
    import numpy as np

    try:
        return np.array(array.tolist())
    except ValueError:
        raise TypeError("a tensor needs rows of one length, and these differ") from None


def _numbers(table: Any) -> Any:
    import numpy as np

    if table.ndim == 2:
        if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in table.dtypes):
            return table.to_numpy()
        return np.column_stack([_numbers(column) for _, column in table.items()])
    if categories.of(table):
        return table.cat.codes.to_numpy("int64")
    if table.dtype.kind in "biuf" and not isinstance(table.dtype, np.dtype):
        # Whether a block has a missing value must not decide the type of its tensor.
        return table.to_numpy("float64", na_value=np.nan)
    array = table.to_numpy()
    array = _stacked(array) if array.dtype.hasobject else array
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"a tensor cannot hold the column {table.name!r}, whose type is {table.dtype}. "
            'Convert it to numbers or to "category" before you make the Batches.'
        )
    return array
