"""The one walker of nests: it finds and replaces futures in containers, nested in any way."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

_PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
_CONTAINERS = (list, tuple, dict)


def _contents(value: object) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


def find(
    values: Collection[Any],
    kinds: tuple[type, ...],
    inside: Callable[[Any], Collection[Any]] = _contents,
    skip: Collection[int] = (),
) -> list[Any]:
    """The instances of ``kinds`` among ``values`` and inside them.

    ``inside(value)`` says what a value contains. By default only lists, tuples and the values of
    dicts are looked into, because those are what `replace` can rebuild. The containers whose ids
    are in ``skip`` are passed over.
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
    """``nest`` with ``substitute(x)`` for each x of ``kinds``. What has none is not copied."""
    if isinstance(nest, kinds):
        return substitute(nest)
    if not isinstance(nest, _CONTAINERS) or not find((nest,), kinds, skip=skip):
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
