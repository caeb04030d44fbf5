"""A hash of a search's values and of the code behind them, which tells one search from another.

A pickle has only the name of a class or function that can be imported. So the hash also covers the
file of its module and, unless that is an installed library's, the files of all that it imports.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
from dask.base import is_dask_collection, tokenize

from dask_gang._data.fingerprints import fingerprint, is_table
from dask_gang._jobs import sources

#: What Python adds to a class by itself, at times of its own.
_INCIDENTAL = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}


def digest(value: object, of_collection: Callable[[Any], object] = tokenize) -> str:
    """A hash that is the same in every process for equal values and unchanged code.

    ``of_collection`` returns what is hashed in place of a Dask collection.
    """
    hasher = _Hasher(of_collection)
    hasher.dump(value)
    hasher.dump(sorted(_sources(hasher.modules, hasher.imported).items()))
    return hasher.hash.hexdigest()


def token_of_data(value: object) -> str:
    """A hash of data in memory.

    ``tokenize`` alone confuses a square array with its transpose, since it hashes the bytes as they
    lie in memory. `fingerprint` follows the rows, but is short and leaves out names and dtypes.
    """
    return tokenize(value, fingerprint([value]) if is_table(value) else None)


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes a pickle, without what differs between processes, and notes the modules it needs."""

    def __init__(self, of_collection: Callable[[Any], object]) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        super().__init__(SimpleNamespace(write=self.hash.update), protocol=4)
        self.modules: set[str] = set()
        #: The names that the pickled code imports as it runs.
        self.imported: set[str] = set()
        self._of_collection = of_collection
        self._classes: set[type] = set()

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        # Otherwise the pickle would depend on which equal strings are the same object.
        if kind is str:
            return value.encode(errors="surrogatepass").hex()
        if kind in (set, frozenset):
            return sorted(value, key=tokenize)
        if kind is CodeType:  # Leave out the file name and line numbers.
            self.imported.update(sources.imports_of_code(value))
            return [value.co_code.hex(), list(value.co_consts), list(value.co_names)]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, type | FunctionType):
            return self._code(value)
        if is_table(value):
            return [token_of_data(value)]
        if value is np.random.mtrand._rand:  # Each of SciPy's distributions refers to it.
            return ["NumPy's global random state"]
        return [self._of_collection(value)] if is_dask_collection(value) else None

    def _code(self, thing: Any) -> object:
        if _is_importable(thing):
            self.modules.update(one.__module__ for one in getattr(thing, "__mro__", [thing]))
            return [thing.__module__, thing.__qualname__]
        if not isinstance(thing, type):
            return None  # cloudpickle writes its code, and the values that it refers to.
        if thing in self._classes:
            return [thing.__qualname__]
        # cloudpickle would give a class a random id.
        self._classes.add(thing)
        members = {name: one for name, one in vars(thing).items() if name not in _INCIDENTAL}
        return [thing.__qualname__, list(thing.__bases__), members]


def _is_importable(thing: Any) -> bool:
    """Whether a class or function can be imported by its name, or is a built-in type."""
    if thing.__module__ in ("__main__", "builtins"):
        return bool(thing.__module__ == "builtins" and isinstance(thing, type))
    with suppress(AttributeError, KeyError):
        return (
            reduce(getattr, thing.__qualname__.split("."), sys.modules[thing.__module__]) is thing
        )
    return False


def _sources(modules: set[str], imported: set[str]) -> dict[str, str]:
    """Hash each of ``modules``, and the user's own that they or ``imported`` lead to."""
    found = sources.own_modules(modules | imported)
    for name in modules:
        package = name.partition(".")[0]
        if package not in ("dask_gang", "__main__") and name not in found:  # It is a library's.
            version = inspect.getattr_static(sys.modules.get(package), "__version__", "")
            file = sources.file_of(name)
            found[name] = tokenize(str(version), file and file.read_bytes())
    return found
