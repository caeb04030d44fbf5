"""Copies of configurations, so that a change to one never shows in another."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
from dask.base import is_dask_collection
from dask.sizeof import sizeof
from distributed import Actor, Client, Future

T = TypeVar("T")

#: An array or dataframe of more bytes than this is shared between trials, and is not copied.
_LARGE = 2**20
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
#: Code, and handles of what lives on the cluster.
_NEVER_COPIED = (type, FunctionType, BuiltinFunctionType, ModuleType, Actor, Client, Future)


def snapshot(
    value: T, *, objects: bool = False, large: bool = False, keep: Iterable[object] = ()
) -> T:
    """A deep copy, which still shares code, futures, collections and whatever is in ``keep``.

    ``objects`` also copies what equals only itself, such as an estimator, after which the copy is
    unequal to ``value``. ``large`` also copies large arrays.
    """
    shared = {id(one): one for one in keep}

    def copy(one: Any) -> Any:
        if type(one) in _ATOMS or id(one) in shared:
            return one
        if type(one) is dict:
            return {key: copy(item) for key, item in one.items()}
        if type(one) in (list, tuple):
            return type(one)(map(copy, one))
        try:
            _Pickler(file := io.BytesIO(), shared, objects, large).dump(one)
            return _Unpickler(io.BytesIO(file.getvalue()), shared).load()
        except Exception:
            return one  # The value does not pickle. Checking or sending it later gives the error.

    try:
        copied: T = copy(value)
    except RecursionError:
        raise ValueError("the configuration is nested too deeply, or contains itself") from None
    return copied


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Puts references in place of shared values, at any depth, which ``copy.deepcopy`` cannot."""

    def __init__(self, file: io.BytesIO, shared: dict[int, object], objects: bool, large: bool):
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._shared = shared
        self._copies_objects = objects
        self._copies_large = large

    def persistent_id(self, value: object) -> int | None:
        # An array's data comes as a PickleBuffer, which is copied though it equals only itself.
        if (
            type(value) in _ATOMS
            or type(value) is pickle.PickleBuffer
            or not self._is_shared(value)
        ):
            return None
        self._shared[id(value)] = value
        return id(value)

    def _is_shared(self, value: object) -> bool:
        if id(value) in self._shared or isinstance(value, _NEVER_COPIED):
            return True
        if not self._copies_objects and type(value).__eq__ is object.__eq__:
            return True
        if is_dask_collection(value):
            return True
        is_array = hasattr(type(value), "__array__") or hasattr(type(value), "tocsr")
        return is_array and not self._copies_large and sizeof(value) > _LARGE


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: dict[int, object]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, key: int) -> object:
        return self._shared[key]
