"""Helpers for the text of messages and tables."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Mapping
from itertools import islice


def printable(text: object) -> str:
    """Make users' text safe for one line of a log or terminal, by escaping control characters."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def clip(text: object, most: int) -> str:
    """Like `printable`, but text of more than ``most`` characters is cut short with dots."""
    shown = printable(str(text)[: most + 1])
    return shown if len(shown) <= most else shown[: most - 3] + "..."


def display_width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def pad(text: str, width: int, *, right: bool = False) -> str:
    """Align text to the left, or the right, of ``width`` columns of a terminal."""
    space = " " * (width - display_width(text))
    return space + text if right else text + space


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


def amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{name}={amount:g}" for name, amount in sorted(resources.items()))
