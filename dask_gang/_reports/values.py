"""Turns users' metrics into what messages can carry."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from itertools import islice
from typing import Any

from dask_gang._reports.messages import Summary
from dask_gang._runtime import payload
from dask_gang._text import clip

_SCALARS = frozenset({bool, int, float, str, type(None)})
_REPORT_BYTES = 2**24
_SUMMARY_KEYS = 20


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which the scalars of NumPy, PyTorch and their like are Python's own."""
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics must be a dict such as {{'loss': 0.5}}, not {type(metrics).__name__}"
        )
    return {
        key: value if type(value) in _SCALARS else _unwrapped(value)
        for key, value in metrics.items()
    }


def _unwrapped(value: Any) -> Any:
    # The item() of a date or a duration can be a bare number of nanoseconds.
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_scalar and not is_time else value


def dump_metrics(metrics: dict[str, Any]) -> bytes:
    if _SCALARS.issuperset(map(type, [*metrics, *metrics.values()])):
        row = pickle.dumps(metrics)  # It takes a fifth of the time of cloudpickle.
    else:
        row = payload.dump(metrics, "the metrics")
    if len(row) > _REPORT_BYTES:
        raise ValueError(
            f"the metrics take {len(row):,} bytes, and the limit is {_REPORT_BYTES:,}. "
            "Pass large values as the checkpoint."
        )
    return row


def summarize(metrics: dict[str, Any]) -> Summary:
    """Few and short values, which the scheduler can show without unpickling anything."""
    return {clip(key, 40): _shown(value) for key, value in islice(metrics.items(), _SUMMARY_KEYS)}


def _shown(value: Any) -> bool | int | float | str | None:
    if type(value) not in _SCALARS or (type(value) is int and value.bit_length() > 63):
        return f"<{type(value).__name__}>"
    return clip(value, 40) if type(value) is str else value
