"""Lets a clerk read reports without importing the modules of their values.

The clerk's worker may lack those modules, or have other versions. It needs only the numbers, to
rank checkpoints, and must write each report back unchanged.
"""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

#: The packages whose values can be a metric, or hold one.
_READ = ("builtins", "collections", "numpy")


class _Sealed(dict[str, Any]):
    """A report's plain values. Pickling it gives back the whole original report, ``row``."""

    row = b""

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self.row,)


class _Unread:
    """Stands in for any class or function that is not imported, and for the objects they make."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _ignore(self, *args: object, **kwargs: object) -> _Unread:
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = _ignore


class _RowUnpickler(pickle.Unpickler):
    is_plain = True

    def find_class(self, module: str, name: str) -> Any:
        self.is_plain = False
        is_read = (package := module.partition(".")[0]) in _READ and package in sys.modules
        return super().find_class(module, name) if is_read else _Unread


class _FileUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return load_row if found is pickle.loads else found


def load_row(row: bytes) -> Any:
    unpickler, sealed = _RowUnpickler(io.BytesIO(row)), _Sealed()
    try:
        report = unpickler.load()
        if unpickler.is_plain:
            return report
        sealed.update(report)
    except Exception:
        pass  # The report is kept, but has no metric to rank by.
    sealed.row = row
    return sealed


def load_file(data: bytes | memoryview) -> Any:
    """The reports in a file of a run folder."""
    return _FileUnpickler(io.BytesIO(data)).load()
