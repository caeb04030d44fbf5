"""Turns users' metrics into what messages can carry, and finds numbers in them."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from dask_gang._reports.messages import Summary
from dask_gang._text import clip
from dask_gang._values import payload

_SCALARS = frozenset({bool, int, float, str, type(None)})
_SUMMARY_KEYS = 20
MISSING = object()
#: Dicts that are nested deeper than this stay whole in their column, which also ends cycles.
_MOST_LEVELS = 8


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which the scalars of NumPy, PyTorch and their like are Python's own."""
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics must be a dict such as {{'loss': 0.5}}, not {type(metrics).__name__}"
        )
    return {
        key: value
        if type(value) in _SCALARS or getattr(value, "shape", None) != ()
        else plain(value)
        for key, value in metrics.items()
    }


def plain(value: Any) -> Any:
    """The Python scalar in a one-element tensor, array or NumPy scalar, or else ``value``."""
    shape = getattr(value, "shape", None)
    # The item() of a date or a duration can be a bare number of nanoseconds.
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
    try:
        return (
            value.item()
            if isinstance(shape, tuple) and math.prod(shape) == 1 and not is_time
            else value
        )
    except Exception:  # Such as a lazy array, a table, or a tensor on no device.
        return value


def dump_metrics(metrics: dict[str, Any], what: str) -> bytes:
    if _SCALARS.issuperset(map(type, [*metrics, *metrics.values()])):
        return pickle.dumps(metrics)  # It takes a fifth of the time of cloudpickle.
    return payload.dump(metrics, what)


def summarize(metrics: dict[str, Any]) -> Summary:
    """Few and short values, which the scheduler can show without unpickling anything."""
    return {clip(key, 40): _shown(value) for key, value in islice(metrics.items(), _SUMMARY_KEYS)}


def numbers(metrics: dict[str, Any]) -> dict[str, float]:
    """The first few metrics that are finite numbers, for the curves."""
    first = islice(_leaves(metrics, None, 2), _SUMMARY_KEYS)
    return {
        clip(key, 40): float(value)
        for key, value in first
        if type(value) is not bool and isinstance(value, int | float) and abs(value) < 1e308
    }


def _shown(value: Any) -> bool | int | float | str | None:
    if type(value) not in _SCALARS or (type(value) is int and value.bit_length() > 63):
        return f"<{type(value).__name__}>"
    return clip(value, 40) if type(value) is str else value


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


def score(result: Mapping[Any, Any], metric: str) -> float:
    """The number in the column ``metric``, or NaN if it is missing or not a number."""
    value = plain(find(result, metric))
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except Exception:
        return math.nan
