"""What can be told of a value from its type, without pickling it."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import io
import logging
import sys
from collections.abc import Collection
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from dask_gang._runtime import nests
from dask_gang._tasks.arguments import SCALARS
from dask_gang._tasks.handle import Handle

#: Values that hold nothing that could change.
ATOMS = SCALARS | {str, bytes, complex}
#: A container of only these is copied by its own ``copy``.
LEAVES = ATOMS | {Handle}

_KNOWN_BY_IDENTITY = (type, ModuleType, CodeType, enum.Enum, logging.Logger, io.IOBase)
_IN_MEMORY = (io.BytesIO, io.StringIO)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")


def is_fixed(fn: object) -> bool:
    """Whether ``fn`` is a function that carries no values of its own which could change."""
    if type(fn) is not FunctionType:
        is_builtin = type(fn) is BuiltinFunctionType
        return is_builtin and isinstance(getattr(fn, "__self__", None), ModuleType | None)
    if fn.__closure__ is None and not (fn.__defaults__ or fn.__kwdefaults__):
        return True
    # An importable function is not copied, just as pickle would store only its name.
    module = None if fn.__module__ == "__main__" else sys.modules.get(fn.__module__)
    if getattr(module, fn.__qualname__, None) is fn:
        return True
    if fn.__closure__ is None:
        return all(type(x) in ATOMS or isinstance(x, type) for x in parts_of(fn))
    is_task = fn.__globals__.get("__name__") == "dask_gang._tasks.api"  # The wrapper of `task`.
    return is_task and is_fixed(fn.__dict__.get("__wrapped__"))


@functools.lru_cache(maxsize=1024)
def is_never_copied(kind: type) -> bool:
    """Whether instances are code, constants, open files, or stand for something in the cluster."""
    if is_plain(kind) and hasattr(kind, "__del__"):
        return True  # The copy's finalizer would close or delete what the original still uses.
    if kind is object or (issubclass(kind, _KNOWN_BY_IDENTITY) and kind not in _IN_MEMORY):
        return True
    package, _, module = str(kind.__module__).partition(".")
    # Our public modules hold values that users change, such as a search's estimator or a policy.
    return package == "distributed" or (package == "dask_gang" and module.startswith("_"))


@functools.lru_cache(maxsize=1024)
def is_plain(kind: type) -> bool:
    """Whether instances are pickled as their attributes, and not by hooks that build new state."""
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        return True
    return kind.__module__ != "builtins" and all(
        getattr(kind, hook, None) is getattr(object, hook, None) for hook in _PICKLING_HOOKS
    )


def is_record(value: object) -> bool:
    """Whether ``value`` is only a container with names for its items: a namespace or dataclass."""
    return isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(type(value))


def is_callable_with_values(value: object) -> bool:
    return isinstance(value, FunctionType | MethodType | functools.partial)


def parts_of(value: Any) -> Collection[Any]:
    """The values that a function, a container or a plain object holds."""
    if type(value) is CellType:
        try:
            return [value.cell_contents]
        except ValueError:  # The variable has no value yet.
            return ()
    if isinstance(value, FunctionType):
        variables = [part for cell in value.__closure__ or () for part in parts_of(cell)]
        return [*variables, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, nests.COLLECTIONS):
        return list(nests.members(value))
    kind: type = type(value)
    return attributes_of(value) if is_plain(kind) and not is_never_copied(kind) else ()


def attributes_of(value: object) -> list[Any]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    in_slots = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return [*(vars(value).values() if type(value).__dictoffset__ else ()), *in_slots]
