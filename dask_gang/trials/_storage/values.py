"""Users' values as msgpack. Common types have a form that no library's version affects."""

from __future__ import annotations

import pickle
import sys
from typing import Any

import msgpack

from dask_gang._hosting import call
from dask_gang._runtime import payload

TUPLE, SET, FROZENSET, INTEGER, COMPLEX, ARRAY, SCALAR = range(1, 8)
PICKLE = 127

_COLLECTIONS: dict[type, int] = {tuple: TUPLE, set: SET, frozenset: FROZENSET}
_PLAIN_DTYPES = "biufcmMSU"


class UnloadableValue(Exception):
    """A value is whole, but its module is missing or has changed."""


class UnstorableValue(TypeError):
    """A value has no form that a journal can keep."""


def pack(value: Any) -> bytes:
    try:
        data: bytes = msgpack.packb(
            value, default=_extend, strict_types=True, unicode_errors="surrogatepass"
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise UnstorableValue(f"the journal cannot keep this: {error}") from error
    return data


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(
        data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _extend(value: Any) -> msgpack.ExtType:
    code, content = _describe(value)
    return msgpack.ExtType(code, pack(content))


def _describe(value: Any) -> tuple[int, object]:
    kind = type(value)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind], list(value)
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
    pickled, futures = call.dump(value, f"a value of type {name}")
    if futures:
        raise TypeError(
            "Dask futures and persisted collections end with their cluster. "
            "Publish the data with client.publish_dataset, and pass its name."
        )
    return PICKLE, [name, pickled]


def _restore(code: int, data: bytes) -> object:
    content = unpack(data)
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
        except ImportError as error:
            raise UnloadableValue("a NumPy value, and NumPy is not installed") from error
        dtype, shape, raw = content
        array = numpy.frombuffer(raw, dtype).reshape(shape).copy()
        return array if code == ARRAY else array[()]
    if code == PICKLE:
        name, pickled = content
        try:
            return pickle.loads(pickled)
        except Exception as error:
            why = payload.describe_error(error)
            raise UnloadableValue(f"a {name} that cannot be unpickled here ({why})") from error
    raise ValueError(f"unknown extension type {code}")
