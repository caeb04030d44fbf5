"""Finds metrics in results, which may be nested."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

MISSING = object()
#: Dicts that lie deeper than this stay whole in their column. This also ends a circle.
_MOST_LEVELS = 8


def columns(result: Mapping[Any, Any]) -> dict[Any, Any]:
    """``{"val": {"loss": 1}}`` as ``{"val/loss": 1}``. A key that has the slash itself wins."""
    return {name: result.get(name, value) for name, value in _leaves(result, None, _MOST_LEVELS)}


def find(result: Mapping[Any, Any], metric: str) -> Any:
    """The value in the column ``metric``, or `MISSING`."""
    if metric in result or "/" not in metric:
        return result.get(metric, MISSING)
    return columns(result).get(metric, MISSING)


def _leaves(nest: Mapping[Any, Any], prefix: str | None, levels: int) -> Iterator[tuple[Any, Any]]:
    for key, value in nest.items():
        name = key if prefix is None else f"{prefix}/{key}"
        if levels and isinstance(value, Mapping) and value and value is not nest:
            yield from _leaves(value, str(name), levels - 1)
        else:
            yield name, value
