"""What both drawings of a timeline share: rows, ticks and words."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from dask_gang._text import age, plural
from dask_gang._views.render.tables import clip

if TYPE_CHECKING:
    from dask_gang._views.model import Span, Timeline

EMPTY = "No gang or lock has held a worker in this time."

_DAY = 86400
_STEPS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30)
_STEPS_IN_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)


def rows(timeline: Timeline) -> tuple[list[str], dict[str, int]]:
    """The rows' labels, and each address's row. A restarted worker keeps its name and its row."""
    names = sorted(set(timeline.workers.values()), key=_natural)
    index = {name: row for row, name in enumerate(names)}
    labels = [clip(f"worker {n}" if n.isdigit() else n.rpartition("://")[2], 24) for n in names]
    return labels, {address: index[name] for address, name in timeline.workers.items()}


def extent(timeline: Timeline, span: Span) -> tuple[float, float]:
    """Where a span starts and ends on the axis, from 0 to 1."""
    length = timeline.end - timeline.start
    end = timeline.end if span.end is None else span.end
    return max(span.start - timeline.start, 0) / length, min((end - timeline.start) / length, 1)


def ticks(timeline: Timeline, most: int) -> list[tuple[float, str]]:
    """Round times since the start, each with its place on the axis."""
    length = timeline.end - timeline.start
    days = math.ceil(length / most / _DAY) * _DAY
    steps = (*_STEPS, *(60 * minutes for minutes in _STEPS_IN_MINUTES))
    step = next((step for step in steps if length / step <= most), days)
    unit, size = ("s", 1) if step < 60 else ("min", 60) if step < 3600 else ("h", 3600)
    times = [step * n for n in range(int(length / step + 1e-6) + 1)]
    return [(time / length, f"{time / size:g} {unit}") for time in times]


def label(span: Span) -> str:
    return clip(span.name or span.id, 60)


def shorten(label: str, room: int, mark: str) -> str:
    """Cut out the middle: names such as "search-12" differ at their ends."""
    if len(label) <= room:
        return label
    tail = min(room // 2, 4)
    return label[: room - tail - 1] + mark + label[len(label) - tail :]


def story(timeline: Timeline, span: Span) -> str:
    seconds = (timeline.end if span.end is None else span.end) - span.start
    text = label(span) + (f" ({clip(span.id, 60)})" if span.name else "")
    text += f": {span.state} {plural(len(span.workers), 'worker')} for {age(seconds)}"
    if span.end is None:
        text += " so far"
    if span.waited >= 0.05:
        text += f", after a wait of {age(span.waited)}"
    return text + (f". Lost: {clip(span.error, 200)}" if span.error else "")


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name) + " " + name
