"""Finds and replaces futures in lists, tuples and dicts, nested in any way."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

_PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
_CONTAINERS = (list, tuple, dict)


def find(values: Iterable[Any], kinds: tuple[type, ...]) -> list[Any]:
    """The instances of ``kinds`` among ``values`` and in the containers there."""
    found = []
    seen = set()
    groups = [values]
    for group in groups:
        if _PLAIN.issuperset(map(type, group)):
            continue
        for value in group:
            if isinstance(value, kinds):
                found.append(value)
            elif isinstance(value, _CONTAINERS) and id(value) not in seen:
                seen.add(id(value))
                groups.append(value.values() if isinstance(value, dict) else value)
    return found


def replace(nest: Any, kinds: tuple[type, ...], substitute: Callable[[Any], Any]) -> Any:
    """``nest`` with ``substitute(x)`` for each x of ``kinds``. What has none is not copied."""
    if isinstance(nest, kinds):
        return substitute(nest)
    if not isinstance(nest, _CONTAINERS) or not find((nest,), kinds):
        return nest
    if isinstance(nest, dict):
        copy = nest.copy()
        for key, value in nest.items():
            copy[key] = replace(value, kinds, substitute)
        return copy
    items = [replace(value, kinds, substitute) for value in nest]
    if isinstance(nest, list):
        return items
    return nest._make(items) if hasattr(nest, "_make") else tuple(items)
