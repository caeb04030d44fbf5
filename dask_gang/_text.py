"""Wording that messages share."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice


def printable(text: object) -> str:
    """Make users' text safe for one line of a log or terminal, by escaping control characters."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listing(items: Collection[object], most: int = 5) -> str:
    """``a, b, c and 4 more``"""
    shown = ", ".join(printable(item) for item in islice(items, most))
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
