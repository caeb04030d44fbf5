"""Users' values as msgpack. Common types have a form that no library's version affects.

None, ``bool``, ``int``, ``float``, ``str``, ``bytes``, ``list`` and ``dict`` are plain msgpack.
Other values are extension types whose data is msgpack again. Their codes are:

- 1, 2 and 3 for ``tuple``, ``set`` and ``frozenset``, as an array of the items.
- 4 for an ``int`` beyond 64 bits, as its hexadecimal string, such as ``"-0x1f"``.
- 5 for ``complex``, as ``[real, imaginary]``.
- 6 and 7 for a NumPy array and scalar, as ``[dtype.str, shape, bytes in C order]``.
- 127 for anything else, arrays of objects or records included, as ``[name of the type, pickle]``.

A configuration or result may be nested 100 levels deep and take 1 GiB, and each pickle in it must
load again. Dask futures cannot be kept, because they end with their cluster. ``add_trial`` refuses
such a configuration with a ``TypeError``, and such a result fails its trial.

A value of type 127 opens only where its module can be imported. Elsewhere ``restore`` logs its type
and puts a stand-in in its place. An unfinished trial whose configuration has one is in ERROR for
that runner alone, and goes on when it is restored where the module is.
"""

from __future__ import annotations

import pickle
import sys
from dataclasses import dataclass
from typing import Any

import msgpack

from dask_gang._hosting import call
from dask_gang._values import payload

TUPLE, SET, FROZENSET, INTEGER, COMPLEX, ARRAY, SCALAR = range(1, 8)
PICKLE = 127

_COLLECTIONS: dict[type, int] = {tuple: TUPLE, set: SET, frozenset: FROZENSET}
_CONTAINERS = {dict, list, *_COLLECTIONS}
_PLAIN_TYPES = {type(None), bool, float, str, bytes}
_PLAIN_DTYPES = "biufcmMSU"
#: How many containers may lie within each other, the configuration or result itself included.
MAX_DEPTH = 100


@dataclass(frozen=True, eq=False, repr=False)
class Unloadable:
    """Stands for a value that is whole in the journal, but whose module is missing or changed."""

    description: str

    def __repr__(self) -> str:
        return f"<{self.description}>"


class UnstorableValue(TypeError):
    """A value has no form that a journal can keep."""


def pack(record: object) -> bytes:
    """Encode a record. Raise `UnstorableValue` for anything that `unpack` could not read."""
    try:
        data = _pack(_encode(record, MAX_DEPTH + 1))
    except (TypeError, ValueError, RecursionError) as error:
        raise UnstorableValue(f"the journal cannot keep this: {error}") from error
    if len(data) > payload.MAX_BYTES:
        raise UnstorableValue(
            f"the journal cannot keep this: it takes {len(data):,} bytes, "
            f"and the limit is {payload.MAX_BYTES:,}"
        )
    return data


def unpack(data: bytes, unloadable: list[Unloadable]) -> Any:
    """Decode a record. A value that fails to load becomes an `Unloadable`, also put in the list."""
    # Unlike Unpacker, msgpack.unpackb takes 40 kB of the C stack for each tuple within a tuple.
    unpacker = msgpack.Unpacker(
        ext_hook=lambda code, content: _restore(code, unpack(content, unloadable), unloadable),
        strict_map_key=False,
        unicode_errors="surrogatepass",
        max_buffer_size=len(data),
    )
    unpacker.feed(data)
    return unpacker.unpack()


def _pack(encoded: object) -> bytes:
    data: bytes = msgpack.packb(encoded, unicode_errors="surrogatepass")
    return data


def _encode(value: Any, levels: int) -> object:
    kind = type(value)
    if kind in _PLAIN_TYPES or (kind is int and -(2**63) <= value < 2**64):
        return value
    if kind not in _CONTAINERS:
        code, content = _describe(value)
        return msgpack.ExtType(code, _pack(content))
    if not levels:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")
    if kind is dict:
        return {_encode(k, levels - 1): _encode(v, levels - 1) for k, v in value.items()}
    items = [_encode(item, levels - 1) for item in value]
    return items if kind is list else msgpack.ExtType(_COLLECTIONS[kind], _pack(items))


def _describe(value: Any) -> tuple[int, object]:
    kind = type(value)
    if kind is int:
        return INTEGER, hex(value)
    if kind is complex:
        return COMPLEX, [value.real, value.imag]
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
        array = numpy.asarray(value)
        if array.dtype.kind in _PLAIN_DTYPES:
            code = ARRAY if kind is numpy.ndarray else SCALAR
            return code, [array.dtype.str, list(array.shape), array.tobytes()]
    name = f"{kind.__module__}.{kind.__qualname__}"
    futures: call.Futures = {}
    pickled = payload.dump(value, f"a value of type {name}", call.leaving_gaps(futures))
    if futures:
        raise TypeError(
            "Dask futures and persisted collections end with their cluster. "
            "Publish the data with client.publish_dataset, and pass its name."
        )
    try:
        pickle.loads(pickled)
    except Exception as error:
        why = payload.describe_error(error)
        raise TypeError(f"a value of type {name} cannot be unpickled again ({why})") from error
    return PICKLE, [name, pickled]


def _restore(code: int, content: Any, unloadable: list[Unloadable]) -> object:
    for kind, its_code in _COLLECTIONS.items():
        if code == its_code:
            return kind(content)
    if code == INTEGER:
        return int(content, 16)
    if code == COMPLEX:
        return complex(*content)
    if code in (ARRAY, SCALAR):
        try:
            import numpy
        except ImportError:
            unloadable.append(Unloadable("a NumPy value, and NumPy is not installed"))
            return unloadable[-1]
        dtype, shape, raw = content
        array = numpy.frombuffer(raw, dtype).reshape(shape).copy()
        return array if code == ARRAY else array[()]
    if code == PICKLE:
        name, pickled = content
        try:
            return pickle.loads(pickled)
        except Exception as error:
            why = payload.describe_error(error)
            unloadable.append(Unloadable(f"a {name} that cannot be unpickled here ({why})"))
            return unloadable[-1]
    raise ValueError(f"unknown extension type {code}")
