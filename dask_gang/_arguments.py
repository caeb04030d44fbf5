"""Checks of users' arguments. Each raises in the caller, before anything is sent."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import timedelta
from numbers import Integral, Real

from dask.utils import parse_timedelta

Duration = float | str | timedelta


def duration(value: object, argument: str) -> float | None:
    """Return seconds, or None for "no limit"."""
    if value is None:
        return None
    expected = f"{argument} must be seconds, a timedelta or a string such as '200ms', not {value!r}"
    if isinstance(value, str):
        try:
            seconds = float(parse_timedelta(value))
        except (KeyError, IndexError, OverflowError, ValueError):
            raise ValueError(expected) from None
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        raise TypeError(expected)
    if not seconds >= 0:
        raise ValueError(f"{argument} must be zero or more, not {value!r}")
    return None if math.isinf(seconds) else seconds


def whole_number(value: object, argument: str, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{argument} must be at least {minimum}, not {value!r}")
    if int(value) >= 2**63:
        raise ValueError(f"{argument} is too large: {value!r}")
    return int(value)


def finite_number(value: object, argument: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, not {value!r}")
    if not math.isfinite(float(value)):
        raise ValueError(f"{argument} must be finite, not {value!r}")
    return float(value)


def resource_amounts(value: object) -> dict[str, float]:
    """Check a ``resources=`` argument. None gives an empty dict."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"resources must map names to amounts, such as {{'GPU': 1}}, not {value!r}")
    amounts = {name: finite_number(value[name], f"resources[{name!r}]") for name in value}
    for name, amount in amounts.items():
        if amount <= 0:
            raise ValueError(f"resources[{name!r}] must be above zero, not {value[name]!r}")
    return amounts


def function(value: object, argument: str) -> None:
    if not callable(value):
        raise TypeError(f"{argument} must be callable, not {value!r}")
