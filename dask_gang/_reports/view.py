"""Builds the live table and curves of a training, at a cost that does not grow with reports."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from sys import float_info
from typing import Any

from dask_gang._display.curves import Curve
from dask_gang._display.report import Column, Report, Table
from dask_gang._reports.progress import Progress
from dask_gang._text import clip, clip_name, plural

_ROWS, _COLUMNS, _CURVES = 5, 8, 4
#: The most reports that are looked at for the curves.
_SAMPLES = 500


def build(title: str, progress: Progress, height: int, page: str | None = None) -> Report:
    """``title`` says which training it is and what it is doing, and ``page`` links to its view."""
    count = len(progress.reports)
    heading = f"{title}, {plural(count, 'report')}"
    if (latest := progress.latest) is not None:
        heading += f", checkpoint at report {latest.covered}"
    curves = _curves(progress)
    first = max(count - max(1, min(_ROWS, height - len(curves) - 2)), 0)
    rows = progress.reports[first:count]
    columns = [Column("report", [str(first + n + 1) for n in range(len(rows))], "number")]
    for key in _keys(rows)[:_COLUMNS]:
        cells = [cell(row[key]) if key in row else "" for row in rows]
        columns.append(Column(clip(key, 24), cells, "number"))
    return Report(heading, [Table(columns)] if rows else [], curves=curves, page=page)


def thinned_curves(
    series: Mapping[str, Sequence[tuple[int, float]]],
    resumptions: Sequence[int],
    latest: Mapping[str, object],
) -> list[Curve]:
    """The curves of a job's stored points, without counters such as the epoch.

    The points are all floats, so only the ``latest`` report tells which metrics were integers.
    """

    def is_counter(key: str, ys: list[float]) -> bool:
        is_whole = type(latest.get(key)) is not float and all(y % 1 == 0 for y in ys)
        return is_whole and _never_falls(ys)

    return [
        Curve(clip_name(key, 24), points, resumptions)
        for key, points in series.items()
        if not is_counter(key, [y for _, y in points])
    ]


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return clip(value if isinstance(value, str) else reprlib.repr(value), 40)


def _keys(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in islice(row, 50)))


def _curves(progress: Progress) -> list[Curve]:
    count = len(progress.reports)
    # An odd step samples both kinds of report where two alternate, such as train and validation.
    step = (count // _SAMPLES) | 1
    rows = progress.reports[(count - 1) % step : count : step]
    numbers = range((count - 1) % step + 1, count + 1, step)
    curves = []
    for key in _keys(rows):
        points = [(n, row.get(key)) for n, row in zip(numbers, rows, strict=False)]
        finite = [
            (n, y) for n, y in points if isinstance(y, int | float) and abs(y) <= float_info.max
        ]
        ys = [y for _, y in finite]
        is_counter = all(type(y) is int for y in ys) and _never_falls(ys)
        if not is_counter:  # A metric without any number also counts as a counter.
            curves.append(Curve(clip_name(key, 24), finite, progress.resumptions[-20:]))
    return curves[:_CURVES]


def _never_falls(values: Sequence[float]) -> bool:
    return all(a <= b for a, b in pairwise(values))
