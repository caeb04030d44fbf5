"""Checks of users' arguments. Each raises in the caller, before anything is sent."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Real

from dask.utils import parse_timedelta

Duration = float | str | timedelta

#: A duration of this many seconds, about 30 years, is no limit. Timers overflow not far above it.
_FOREVER = 1e9
#: The most characters in the name of a lock or gang. Every status report carries the name.
MAX_NAME_SIZE = 2**20


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an integer of some thousand digits.
        return repr(x) if x.bit_length() <= 128 else f"an integer of {x.bit_length()} bits"


_brief = _Brief()
_brief.maxstring = _brief.maxother = 200
_brief.maxlevel = 3


def shown(value: object) -> str:
    """A bad value for an error's message: its ``repr``, shortened however large or deep it is."""
    return _brief.repr(value)


def duration(value: object, argument: str) -> float | None:
    """Return seconds, or None for "no limit"."""
    if value is None:
        return None
    expected = f"{argument} must be seconds, a timedelta or a string such as '200ms'"
    if isinstance(value, str):
        try:
            # Dask puts a 1 before text that starts with no digit, and would read ".5s" as 1.5 s.
            seconds = float(parse_timedelta(re.sub(r"^\s*\.(?=\d)", "0.", value)))
        except (KeyError, IndexError, OverflowError, ValueError):
            raise ValueError(f"{expected}, not {shown(value)}") from None
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = _as_float(value, argument)
    else:
        raise TypeError(f"{expected}, not {shown(value)}")
    if not seconds >= 0:
        raise ValueError(f"{argument} must be zero or more, not {shown(value)}")
    return None if seconds >= _FOREVER else seconds


def _as_float(value: Real, argument: str) -> float:
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{argument} is too large: {shown(value)}") from None


def flag(value: object, argument: str) -> bool:
    if value not in (True, False):
        raise TypeError(f"{argument} must be True or False, not {shown(value)}")
    return bool(value)


def whole_number(value: object, argument: str, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be an integer, not {shown(value)}")
    if int(value) < minimum:
        raise ValueError(f"{argument} must be at least {minimum}, not {shown(value)}")
    if int(value) >= 2**63:
        raise ValueError(f"{argument} is too large: {shown(value)}")
    return int(value)


def finite_number(value: object, argument: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, not {shown(value)}")
    if not math.isfinite(_as_float(value, argument)):
        raise ValueError(f"{argument} must be finite, not {shown(value)}")
    return float(value)


def resource_amounts(value: object) -> dict[str, float]:
    """Check a ``resources=`` argument. None gives an empty dict."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(
            f"resources must map names to amounts, such as {{'GPU': 1}}, not {shown(value)}"
        )
    amounts = {name: finite_number(value[name], f"resources[{name!r}]") for name in value}
    for name, amount in amounts.items():
        if amount <= 0:
            raise ValueError(f"resources[{name!r}] must be above zero, not {shown(value[name])}")
    return amounts


def workers(value: object, for_a_number: str) -> tuple[str | int, ...]:
    """Check a ``workers=`` argument. ``for_a_number`` is what to use for a number of workers."""
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, Iterable):
        raise TypeError(
            f"workers must be a list of addresses or names, not {shown(value)}. "
            f"For a number of workers, use {for_a_number}."
        )
    workers = list(value)
    for worker in workers:
        if not isinstance(worker, str | Integral) or isinstance(worker, bool):
            raise TypeError(f"a worker must be an address or a name, not {shown(worker)}")
        if not isinstance(worker, str):
            whole_number(worker, "a name in workers", minimum=-(2**63))
    if not workers:
        raise ValueError("workers is empty")
    return tuple(dict.fromkeys(w if isinstance(w, str) else int(w) for w in workers))


def function(value: object, argument: str) -> None:
    if not callable(value):
        raise TypeError(f"{argument} must be callable, not {shown(value)}")
