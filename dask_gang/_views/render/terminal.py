"""Tables and timelines in plain characters."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dask_gang._views.render import layout, tables

if TYPE_CHECKING:
    from dask_gang._views.model import Status, Timeline

_WORKERS = 40


def status_text(status: Status, most: int | None, columns: int) -> str:
    lines = [tables.summary(status)]
    for table in tables.of(status, most):
        lines += ["", table.title, *_table(table, columns)]
        if table.left_out:
            lines.append(f"  ({table.left_out})")
    return "\n".join(lines)


def _table(table: tables.Table, columns: int) -> Iterator[str]:
    """The sentences make the last column if they all fit, and else go under their rows."""
    rows = [tuple(column.upper() for column in table.columns), *table.rows]
    used = [i for i in range(len(table.columns) - 1) if any(row[i] for row in table.rows)]
    widths = {i: max(_width(row[i]) for row in rows) for i in used}
    heads = ["  " + "  ".join(_pad(row[i], widths[i]) for i in used) for row in rows]
    longest = max((_width(row[-1]) for row in table.rows), default=0)
    beside = 0 < longest <= columns - _width(heads[0]) - 2
    for head, row in zip(heads, rows, strict=True):
        if beside:
            yield f"{head}  {row[-1]}".rstrip()
        elif table.rows:
            yield head.rstrip()
            if row is not rows[0]:
                wrapped = textwrap.wrap(row[-1], max(columns - 7, 40), break_on_hyphens=False)
                yield from (" " * 7 + line for line in wrapped)


def timeline_text(timeline: Timeline, columns: int) -> str:
    if not timeline.spans and not any(timeline.queue):
        return layout.EMPTY
    labels, row_of = layout.rows(timeline)
    margin = max(_width(label) for label in ["waiting", *labels[:_WORKERS]])
    cells = max(min(columns, 120) - margin - 3, 20)
    canvas = [[" "] * cells for _ in labels[:_WORKERS]]
    draining = False
    for span in timeline.spans:
        left, right = (round(place * cells) for place in layout.extent(timeline, span))
        left = min(left, cells - 1)
        if span.state == "draining":
            bar = "x" * (right - left)
            draining = draining or bool(bar)
        elif span.gang is None:
            bar = _bar(layout.label(span), right - left)
        else:
            continue
        for row in (row_of[address] for address in span.workers):
            if row < _WORKERS:
                canvas[row][left : left + len(bar)] = bar
    rows = list(zip(labels, canvas, strict=False))
    if any(timeline.queue):
        rows.append(("waiting", _queue(timeline.queue, cells)))
    lines = [f"{_pad(label, margin)} |{''.join(row)}|" for label, row in rows]
    axis = ""
    for place, text in layout.ticks(timeline, cells // 10):
        if (column := round(place * cells)) + len(text) <= cells + 1:
            axis = axis.ljust(column) + text
    lines.append(" " * (margin + 2) + axis)
    if draining:
        lines.append("x: draining")
    if len(labels) > _WORKERS:
        lines.append(f"({len(labels) - _WORKERS:,} workers not shown)")
    return "\n".join(lines)


def _bar(label: str, cells: int) -> str:
    if cells < 3:
        return "#" * max(cells, 1)
    narrow = "".join(c if _width(c) == 1 else "?" for c in label)
    return "[" + layout.shorten(narrow, cells - 2, "~").ljust(cells - 2, "=") + "]"


def _queue(queue: tuple[int, ...], cells: int) -> list[str]:
    counts = (queue[(2 * cell + 1) * len(queue) // (2 * cells)] for cell in range(cells))
    return [" " if not count else str(count) if count < 10 else "+" for count in counts]


def _width(text: str) -> int:
    """How many cells of a terminal it takes."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _width(text))
