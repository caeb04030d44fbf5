"""Helpers for the text of messages and tables."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Mapping
from datetime import datetime, tzinfo
from itertools import islice

#: Control characters, what else can end a line, what overrides the direction of text, and halves of
#: a surrogate pair. Joiners and unusual spaces are parts of ordinary writing.
_MISLEADING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
#: A name as messages quote it. An apostrophe within a word neither begins nor ends one.
_QUOTED = re.compile(r"(?<!\w)'([^']*(?:(?<=\w)'(?=\w)[^']*)*)'(?!\w)")


def printable(text: object) -> str:
    """Make users' text safe for one line of a log or terminal, by escaping what can mislead."""
    return _MISLEADING.sub(lambda found: repr(found[0])[1:-1], str(text))


def quoted(name: object) -> str:
    """Like `repr`, but without escaping the joiners and unusual spaces of ordinary writing."""
    if isinstance(name, str) and not name.isprintable():
        return f"'{printable(name)}'"
    return repr(name)


def clip(text: object, most: int) -> str:
    """Like `printable`, but text of more than ``most`` characters is cut short with dots."""
    shown = printable(str(text)[: most + 1])
    return shown if len(shown) <= most else shown[: most - 3] + "..."


def clip_name(name: object, most: int) -> str:
    """Like `clip`, but cut out the middle, since the names of a series differ at their ends."""
    shown, tail = printable(name), most // 3
    return shown if len(shown) <= most else f"{shown[: most - tail - 3]}...{shown[-tail:]}"


def clip_quoted(sentence: str, most: int) -> tuple[str, list[str]]:
    """Apply `clip_name` to all that is in single quotes. Also return the names that it has cut."""
    cut: dict[str, None] = {}

    def shorten(found: re.Match[str]) -> str:
        if len(found[1]) <= most:
            return found[0]
        cut[found[1]] = None
        return f"'{clip_name(found[1], most)}'"

    return _QUOTED.sub(shorten, sentence), list(cut)


def display_width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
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


def clock(moment: float, zone: tzinfo | None = None) -> str:
    """Format a Unix time as the time of day, with its date unless that is today."""
    then = datetime.fromtimestamp(moment, zone)
    return f"{then:%H:%M:%S}" if then.date() == datetime.now(zone).date() else f"{then:%F %H:%M:%S}"
