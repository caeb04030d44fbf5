"""How ``allreduce`` combines the ranks' values. Sending them is left to `collectives`.

The result is what NumPy's ``sum``, ``mean``, ``prod``, ``min`` or ``max`` gives along an axis of
ranks. Combining slices of arrays gives the slices of the whole result, so a transport may cut them.
"""

from __future__ import annotations

import copy
import functools
import operator
import sys
from array import ArrayType
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from dask_gang._text import listing

#: The keys and indexes that lead to one element of a nest.
_Path = tuple[object, ...]


def combine(values: Sequence[Any], op: str) -> Any:
    """Combine one value of each rank, in rank order. Nests are combined element by element."""
    return _combine(values, op, ())


def combine_into(target: Any, arrays: Sequence[Any], op: str) -> None:
    """`combine` for NumPy arrays of one shape and type, without a new array for each rank."""
    function = getattr(sys.modules["numpy"], _UFUNCS[op])
    if len(arrays) < 2 or target.dtype != arrays[0].dtype:
        target[:] = combine(arrays, op)
        return
    function(arrays[0], arrays[1], out=target)
    for array in arrays[2:]:
        function(target, array, out=target)
    if op == "mean":
        target /= len(arrays)


def _combine(values: Sequence[Any], op: str, path: _Path) -> Any:
    # Adding two deques or arrays would concatenate them, so they are treated as lists.
    values = [list(value) if isinstance(value, deque | ArrayType) else value for value in values]
    if any(isinstance(value, dict) for value in values):
        return _combine_dicts(values, op, path)
    if any(isinstance(value, list | tuple) for value in values):
        if not any(_is_numpy(value) and _shape(value) for value in values):
            return _combine_sequences(values, op, path)
        values = [sys.modules["numpy"].asanyarray(value) for value in values]
    _check_shapes(values, path)
    total = functools.reduce(OPS[op], (_widen(value, op) for value in values))
    return total / len(values) if op == "mean" else total


def _combine_dicts(values: Sequence[Any], op: str, path: _Path) -> Any:
    first = values[0]
    # A counter has a count of zero for every key that it lacks.
    counters = all(isinstance(value, Counter) for value in values)
    for index, value in enumerate(values):
        if not isinstance(value, dict) or not isinstance(first, dict):
            if isinstance(value, dict) is not isinstance(first, dict):
                raise _mismatch(values, path, 0, index)
        elif not counters and value.keys() != first.keys():
            odd = listing(sorted(map(repr, value.keys() ^ first.keys())))
            raise ValueError(
                f"allreduce needs the same keys from every rank{_at(path)}, "
                f"but only one of rank 0 and rank {index} has {odd}"
            )
    result = copy.copy(first)
    for key in dict.fromkeys(key for value in values for key in value):
        result[key] = _combine([value[key] for value in values], op, (*path, key))
    return result


def _combine_sequences(values: Sequence[Any], op: str, path: _Path) -> Any:
    lengths = [len(value) if isinstance(value, list | tuple) else None for value in values]
    for index, length in enumerate(lengths):
        if length != lengths[0]:
            raise _mismatch(values, path, 0, index)
    columns = enumerate(zip(*values, strict=True))
    items = [_combine(column, op, (*path, index)) for index, column in columns]
    if isinstance(values[0], list):
        return items
    return values[0]._make(items) if hasattr(values[0], "_make") else tuple(items)


def _check_shapes(values: Sequence[Any], path: _Path) -> None:
    """Raise if shapes differ. A scalar fits any shape, as ``sum([])`` is 0 on an empty rank."""
    shaped = [index for index, value in enumerate(values) if _shape(value)]
    for index in shaped[1:]:
        first, value = values[shaped[0]], values[index]
        if _shape(value) != _shape(first):
            raise _mismatch(values, path, shaped[0], index)
        # pandas would fill in NaN for each label that one side lacks.
        labelled = hasattr(first, "iloc") and hasattr(value, "iloc")
        if labelled and list(map(set, first.axes)) != list(map(set, value.axes)):
            raise ValueError(
                f"allreduce needs the same labels from every rank{_at(path)}, "
                f"but those of rank {shaped[0]} and rank {index} differ"
            )


def _mismatch(values: Sequence[Any], path: _Path, one: int, other: int) -> ValueError:
    return ValueError(
        f"allreduce needs the same shape from every rank{_at(path)}, but rank {one} has "
        f"{_describe(values[one])} and rank {other} has {_describe(values[other])}"
    )


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"the shape {_shape(value)}" if _shape(value) else f"one {type(value).__name__}"


def _at(path: _Path) -> str:
    return " at " + "".join(f"[{step!r}]" for step in path) if path else ""


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _is_numpy(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _widen(value: Any, op: str) -> Any:
    """Widen the value's type, so that booleans are counted and small integers do not overflow."""
    if op in ("min", "max"):
        return value
    if isinstance(value, bool):
        return int(value)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        if value.is_floating_point() or value.is_complex():
            return value.float() if op == "mean" and value.element_size() == 2 else value
        return value.long()
    if hasattr(value, "iloc") and value.ndim == 2:
        return value.apply(_widen, op=op)
    dtype: Any = getattr(value, "dtype", None)
    kind = getattr(dtype, "kind", None)
    if kind in ("b", "i", "u"):
        wide = "float64" if op == "mean" else "uint64" if kind == "u" else "int64"
        if hasattr(dtype, "numpy_dtype"):  # NumPy's own types have no room for pandas.NA.
            wide = {"float64": "Float64", "uint64": "UInt64", "int64": "Int64"}[wide]
        return value if dtype.itemsize == 8 and op != "mean" else value.astype(wide)
    if kind == "f" and op == "mean" and dtype.itemsize == 2:
        return value.astype("float32")
    return value


def _multiply(left: Any, right: Any) -> Any:
    # Between SciPy's sparse matrices, the operator is the product of matrices.
    return left.multiply(right) if hasattr(left, "tocsr") else left * right


def _extreme(name: str, builtin: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def pick(left: Any, right: Any) -> Any:
        for own, other in ((left, right), (right, left)):
            if hasattr(own, "new_tensor"):
                return getattr(own, name)(sys.modules["torch"].as_tensor(other, device=own.device))
            if hasattr(own, name) and not hasattr(own, "iloc"):
                return getattr(own, name)(other)
        if hasattr(left, "__array_priority__") or hasattr(right, "__array_priority__"):
            return getattr(sys.modules["numpy"], name)(left, right)
        # Python's own functions keep a NaN only if it comes first.
        return right if right != right else builtin(left, right)

    return pick


#: How each operation combines two values. `combine` does the rest.
OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": _multiply,
    "min": _extreme("minimum", min),
    "max": _extreme("maximum", max),
}
_UFUNCS = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
