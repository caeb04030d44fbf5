"""Finds and replaces futures in *nests*: containers within containers, to any depth."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, ItemsView, KeysView, ValuesView
from types import MappingProxyType
from typing import Any

_PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
CONTAINERS = (list, tuple, dict)
_MAPPINGS = (dict, MappingProxyType)
COLLECTIONS = (*_MAPPINGS, list, tuple, set, frozenset, deque, KeysView, ValuesView, ItemsView)


def contents(value: object) -> Collection[Any]:
    """What is in one of the `CONTAINERS`, which are what `replace` can rebuild."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


def members(value: object) -> Collection[Any]:
    """What is in one of the `COLLECTIONS`, with the keys of a dict."""
    if isinstance(value, _MAPPINGS):
        return [*value, *value.values()]
    return value if isinstance(value, COLLECTIONS) else ()


def find(
    values: Collection[Any],
    kinds: tuple[type, ...],
    inside: Callable[[Any], Collection[Any]] = contents,
    skip: Collection[int] = (),
) -> list[Any]:
    """The instances of ``kinds`` among ``values`` and inside them.

    ``inside(value)`` says what a value contains. The containers whose ids are in ``skip`` are
    passed over.
    """
    found = []
    seen = set(skip)
    groups = [values]
    for group in groups:
        if _PLAIN.issuperset(map(type, group)):
            continue
        for value in group:
            if isinstance(value, kinds):
                found.append(value)
            elif type(value) not in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                groups.append(inside(value))
    return found


def replace(
    nest: Any, kinds: tuple[type, ...], substitute: Callable[[Any], Any], skip: Collection[int] = ()
) -> Any:
    """``nest`` with ``substitute(x)`` for each x of ``kinds``. Parts with none are not copied."""
    if isinstance(nest, kinds):
        return substitute(nest)
    if not isinstance(nest, CONTAINERS) or not find((nest,), kinds, skip=skip):
        return nest
    if isinstance(nest, dict):
        copy = nest.copy()
        for key, value in nest.items():
            copy[key] = replace(value, kinds, substitute, skip)
        return copy
    items = [replace(value, kinds, substitute, skip) for value in nest]
    if isinstance(nest, list):
        return items
    return nest._make(items) if hasattr(nest, "_make") else tuple(items)
