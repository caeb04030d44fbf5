"""Tells when a module that we never import ourselves has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def after_import(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Within the block, call ``callback`` when the module has run and before its importer goes on.

    Unlike the import hooks of ``wrapt``, this hook is removed completely when the block ends.
    """
    finder = _Finder(name, callback)
    # Another thread may be going through the list, so it is replaced and not changed.
    sys.meta_path = [finder, *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]


class _Finder(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if name != self._name:
            return None
        finders = sys.meta_path
        later = finders[finders.index(self) + 1 :] if self in finders else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, spec.loader, self._callback)
        return spec


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, callback: Callable[[], None]) -> None:
        self._spec = spec
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback()
