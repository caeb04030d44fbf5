"""Fingerprints: hashes of the values in a piece of data, which are the same in every process.

Dask's ``tokenize`` will not do: it gives no hash for each row, and it depends on how a frame's
columns lie in memory. A fingerprint leaves out the names of columns, and an array's dtype.
"""

from __future__ import annotations

import hashlib
import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

from dask_gang._data.rows import counts_from, is_a, is_numbers, is_pandas, is_sparse, is_tensor

#: So many bytes are hashed at a time, so that they stay in the processor's cache.
_BLOCK = 2**18


def is_table(value: Any) -> bool:
    """Whether ``value`` has rows that can be hashed one by one."""
    if is_a(value, "numpy", "ndarray") or is_tensor(value):
        return bool(value.ndim)
    return is_pandas(value) or is_sparse(value)


def fingerprint(pieces: Sequence[Any], any_order: bool = False) -> int | None:
    """One hash of the pieces of a partition, or None if they cannot be pickled.

    With ``any_order``, the hash stays the same if all tables of one length are reordered alike.
    """
    try:
        if not any_order or not all(map(is_table, pieces)):
            return _hash_object(list(pieces))
        joined: dict[int, Any] = defaultdict(int)
        for hashes in map(_hash_rows, pieces):
            joined[len(hashes)] = _mix(joined[len(hashes)] + hashes)
        return _hash_object([(length, int(rows.sum())) for length, rows in joined.items()])
    except Exception:  # Pickling runs the code of the user's classes.
        return None


def _hash_bytes(data: Any) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _hash_object(value: Any) -> int:
    if type(value) is str:
        return _hash_bytes(value.encode(errors="surrogatepass"))
    digest = hashlib.blake2b(digest_size=8)
    _StablePickler(SimpleNamespace(write=digest.update), protocol=4).dump(value)
    return int.from_bytes(digest.digest(), "little")


class _StablePickler(pickle.Pickler):
    """Puts a hash in the place of each value whose pickle depends on its process or its history."""

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind in (int, float, list, tuple, dict):
            return None
        if kind is str:  # A plain pickle depends on which equal strings are the same object.
            return _hash_object(value)
        if kind in (set, frozenset):
            return _hash_object(sorted(map(_hash_object, value)))
        if isinstance(value, type | FunctionType):
            return _hash_object(value.__qualname__)
        if is_numbers(value):  # One array costs half as much as its columns one by one.
            return _hash_object([value.to_numpy().T, *map(_array_of, _telling_index(value))])
        if is_pandas(value):
            return _hash_object([len(value), *map(_array_of, _columns(value))])
        if not is_table(value):
            return None
        import numpy as np

        # Where the order counts, plain numbers need no hash for each row, which is far slower.
        is_plain = kind is np.ndarray and not value.dtype.hasobject
        array = np.ascontiguousarray(value if is_plain else _hash_rows(value))
        return len(array) << 32 | zlib.crc32(array.reshape(-1).view("uint8").data)


def _mix(words: Any) -> Any:
    """Scramble unsigned 64-bit integers in place, so that sums of different ones differ."""
    words ^= words >> 31
    words *= 0x9E3779B97F4A7C15
    words ^= words >> 29
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 32
    return words


def _hash_rows(table: Any) -> Any:
    import numpy as np

    if is_pandas(table):
        hashes = np.zeros(len(table), "uint64")
        for column in _columns(table):
            hashes *= 0x9E3779B97F4A7C15
            hashes += _hash_array(_array_of(column))
        return hashes
    if is_sparse(table):
        table = table.tocsr()
        cells = _mix(_hash_array(table.data) + table.indices.astype("uint64"))
        return np.diff(np.concatenate([np.zeros(1, "uint64"), cells.cumsum()])[table.indptr])
    if is_tensor(table):
        table = table.detach().cpu().to_dense()
        table = (table.float() if "bfloat" in str(table.dtype) else table).numpy()
    return _hash_array(np.asarray(np.ma.filled(table)))


def _columns(frame: Any) -> list[Any]:
    columns = [frame] if frame.ndim == 1 else [column for _, column in frame.items()]
    return [*columns, *_telling_index(frame)]


def _telling_index(frame: Any) -> list[Any]:
    """The frame's index in a list, or an empty list if that index only numbers the rows."""
    counts = frame.index.name is None and counts_from(frame.index) is not None
    return [] if counts else [frame.index]


def _array_of(column: Any) -> Any:
    """A NumPy array that stands for a column or an index."""
    import numpy as np
    import pandas as pd

    # pandas hashes its extension types quickly. It is not used for other objects, which it would
    # hash by their text or address.
    dtype = column.dtype
    is_plain = dtype.kind not in "OV" or dtype.type is str or dtype.name == "category"
    if is_plain and not isinstance(dtype, np.dtype):
        return pd.util.hash_pandas_object(column, index=False).to_numpy()
    return column.to_numpy()


def _hash_array(array: Any) -> Any:
    import numpy as np

    if array.dtype.hasobject:
        return np.fromiter(map(_hash_object, array.tolist()), "uint64", len(array))
    hashes = np.zeros(len(array), "uint64")
    if not array.nbytes:
        return hashes
    row = array.nbytes // len(array)
    word, step = math.gcd(row, 8), _BLOCK // row + 1
    salts = _mix(np.arange(1, row // word + 1, dtype="uint64"))
    for start in range(0, len(array), step):
        block = np.ascontiguousarray(array[start : start + step])
        words = block.reshape(len(block), -1).view(f"u{word}")
        _mix(words + salts).sum(axis=1, out=hashes[start : start + step])
    return hashes
