"""Draws workers against time, in characters or as SVG."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from dask_gang._display.markup import render
from dask_gang._text import clip_name, display_width, pad

#: The bars' colours. White text has a contrast of at least 4.5 on each. Red, amber and grey are
#: kept for trouble.
_COLOURS = (
    "#2f6fd0",
    "#0e8074",
    "#8455c9",
    "#b85c1e",
    "#bd3f86",
    "#4a7f24",
    "#177ba0",
    "#86673f",
    "#5a5fcf",
)
DRAINING, LOST, DRIVER = "#e9a23b", "#e5484d", "#15aabf"
#: For each way in which a job's attempt can end badly: its bar's colour, and its legend.
TROUBLES = {
    "failed": ("#a51d24", "failed or stalled"),
    "stalled": ("#a51d24", "failed or stalled"),
    "cancelled": ("#666a70", "cancelled"),
}
_EMPTY = "No gang or lock has held a worker in this time."
#: The round numbers of seconds that may lie between two ticks of the axis.
_TICK_STEPS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
_TICK_STEPS += [60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)]
#: The drawing in characters shows at most this many workers.
_TEXT_ROWS = 40
#: A label is not shortened to fewer characters than this.
_READABLE = 8
#: Sizes in pixels: the margin above the rows, the height of the queue, and a wide character.
_TOP, _QUEUE_HEIGHT, _LETTER = 12, 30, 7
#: Each of these is a colour and its opacity.
_LANE, _GRID, _QUEUE, _INNER = ("#888", 0.1), ("#888", 0.27), ("#888", 0.45), ("#000", 0.4)
_GONE = (LOST, 0.25)

Paint = tuple[str, float]
#: The left edge, the top, the width and the height of a rectangle.
Box = tuple[float, float, float, float]


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


class Bar(NamedTuple):
    #: "held", "inner" (a lease inside a gang), "driver" or "draining".
    kind: str
    workers: Sequence[str]
    #: Places on the axis, from 0 to 1.
    left: float
    right: float
    label: str
    tooltip: str
    colour: str
    #: The workers on which its end is marked as lost.
    lost: Sequence[str]
    #: An id by which the page's script recognises this bar after a refresh.
    key: str
    #: For a gang with only a share of its workers: a number that its bar has in common with the
    #: bars of the leases inside it. Otherwise None.
    sharer: int | None
    #: A key of `TROUBLES`, or "".
    trouble: str = ""


class Gap(NamedTuple):
    """A time in which the worker with this name was gone."""

    name: str
    left: float
    right: float


class Chart:
    def __init__(
        self,
        bars: list[Bar],
        workers: Mapping[str, str],
        seconds: float,
        queue: Sequence[int],
        gaps: Sequence[Gap] = (),
        origin: tuple[float, tzinfo] | None = None,
    ) -> None:
        """``origin`` is the chart's start as a Unix time, and a zone. It makes the axis a clock."""
        self.bars, self.seconds, self.queue, self.origin = bars, seconds, queue, origin
        self.longest_queue = max(queue, default=0)
        # Rows go by name, not by address, so that a restarted worker keeps its row.
        names = sorted(set(workers.values()), key=_natural_order)
        rows = {name: row for row, name in enumerate(names)}
        self.row_of = {address: rows[name] for address, name in workers.items()}
        self.gaps = [
            (rows[gap.name], gap) for gap in gaps if gap.name in rows and gap.left < gap.right
        ]
        self.labels = [
            clip_name(f"worker {name}" if name.isdigit() else name.rpartition("://")[2], 24)
            for name in names
        ]

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Round times, each with its place on the axis."""
        days = math.ceil(self.seconds / most / 86400) * 86400
        step = next((step for step in _TICK_STEPS if self.seconds / step <= most), days)
        if self.origin is not None:
            return self._clock_ticks(max(step, 1), *self.origin)
        unit, size = ("s", 1) if step < 60 else ("min", 60) if step < 3600 else ("h", 3600)
        times = [step * n for n in range(int(self.seconds / step + 1e-6) + 1)]
        return [(time / self.seconds, f"{time / size:g} {unit}") for time in times]

    def _clock_ticks(self, step: float, start: float, zone: tzinfo) -> list[tuple[float, str]]:
        form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 6 * 3600 else "%d %b %H:%M"
        offset = zone.utcoffset(None)
        first = -(start + (offset.total_seconds() if offset else 0)) % step
        times = [first + step * n for n in range(math.floor((self.seconds - first) / step) + 1)]
        # A window may be so long that it starts before any calendar.
        times = [time for time in times or [0] if start + time > 0]
        return [
            (t / self.seconds, f"{datetime.fromtimestamp(round(start + t), zone):{form}}")
            for t in times
        ]

    def svg(self, *, standalone: bool, width: int = 880) -> str:
        """Draw as SVG: on white if ``standalone``, or else in the colour of the text around it."""
        picture = _Picture(self, width)
        return render("_views/templates/timeline.svg", picture=picture, standalone=standalone)

    def text(self, width: int) -> str:
        if not self.bars and not self.longest_queue:
            return _EMPTY
        labels = self.labels[:_TEXT_ROWS]
        margin = max(map(display_width, ["waiting", *labels]))
        cells = max(min(width, 120) - margin - 3, 20)
        canvas = [[" "] * cells for _ in labels]
        has_draining, letters = False, dict[str, str]()
        for row, gap in self.gaps:
            left, right = round(gap.left * cells), round(gap.right * cells)
            if row < _TEXT_ROWS:
                canvas[row][left:right] = "." * (right - left)
        for bar in (bar for bar in self.bars if bar.kind in ("held", "draining")):
            left = min(round(bar.left * cells), cells - 1)
            length = round(bar.right * cells) - left
            drawn = _text_bar(bar.label, length, letters) if bar.kind == "held" else "x" * length
            has_draining |= bar.kind == "draining" and length > 0
            for row in (self.row_of[address] for address in bar.workers):
                if row < _TEXT_ROWS:
                    canvas[row][left : left + len(drawn)] = drawn
        if self.longest_queue:
            counts = [self.queue[int((n + 0.5) * len(self.queue) / cells)] for n in range(cells)]
            labels.append("waiting")
            canvas.append(["+" if count > 9 else str(count or " ") for count in counts])
        lines = [f"{pad(a, margin)} |{''.join(b)}|" for a, b in zip(labels, canvas, strict=True)]
        axis = ""
        for place, text in self.ticks(cells // 10):
            if (column := round(place * cells)) + len(text) <= cells + 1:
                axis = axis.ljust(column) + text
        lines.append(" " * (margin + 2) + axis)
        if has_draining:
            lines.append("x: draining")
        if self.gaps:
            lines.append(".: the worker was gone")
        lines += [f"{letter}: {label}" for label, letter in letters.items()]
        if len(self.labels) > _TEXT_ROWS:
            lines.append(f"({len(self.labels) - _TEXT_ROWS:,} workers not shown)")
        return "\n".join(lines)


class _Picture:
    """Lays out a chart as the shapes and texts that timeline.svg draws, from back to front."""

    def __init__(self, chart: Chart, width: int) -> None:
        self.width, self.height = width, 40
        self.shapes: list[tuple[str, Paint, str, str]] = []
        self.labels: list[tuple[float, float, str, str]] = []
        self.captions: list[tuple[float, float, str]] = []
        if not chart.bars and not chart.longest_queue:
            self.labels.append((12, 24, _EMPTY, "start"))
            return
        self._chart = chart
        self._row = min(30, 500 / max(len(chart.labels), 1))
        self._gap = 2 if self._row >= 12 else 0.5 if self._row >= 4 else 0
        self._labels = [clip_name(label, max(width // 4 // _LETTER, 9)) for label in chart.labels]
        self._left = 14 + _LETTER * max(map(len, ["waiting", *self._labels]))
        self._length = width - self._left - 28
        self._bottom = round(_TOP + self._row * len(chart.labels))
        self._legend: dict[str, list[Paint]] = {}
        self._tracks, self._depths = _tracks(chart)
        if chart.longest_queue:
            self._bottom += _QUEUE_HEIGHT + 10
            self._draw_queue()
        self._draw_axes()
        for row, gap in chart.gaps:
            gone = f"{chart.labels[row]} was gone"
            self._fill(self._boxes([row], gap.left, gap.right), _GONE, gone, gone)
            self._legend["the worker was gone"] = [_GONE]
        for bar in sorted(chart.bars, key=lambda bar: bar.kind != "held"):
            self._draw_bar(bar)
        self._draw_legend()

    def _fill(self, boxes: list[Box], paint: Paint, tooltip: str = "", key: str = "") -> None:
        outline = "".join([f"M{x:.1f} {y:.1f}h{w:.1f}v{h:.2f}H{x:.1f}z" for x, y, w, h in boxes])
        self.shapes.append((outline, paint, tooltip, key))

    def _boxes(self, rows: Iterable[int], left: float, right: float) -> list[Box]:
        """One box for each row, or for each run of adjacent rows if they are thin."""
        x, width = self._left + left * self._length, max((right - left) * self._length - 1, 1)
        runs: list[list[int]] = []
        for row in rows:
            if self._row < 12 and runs and sum(runs[-1]) == row:
                runs[-1][1] += 1
            else:
                runs.append([row, 1])
        height, gap = self._row, self._gap
        return [(x, _TOP + row * height + gap, width, n * height - 2 * gap) for row, n in runs]

    def _boxes_of(self, bar: Bar, workers: Sequence[str]) -> list[Box]:
        rows = sorted({self._chart.row_of[address] for address in workers})
        if bar.sharer is None:
            return self._boxes(rows, bar.left, bar.right)
        boxes = []
        for row in rows:
            ((x, y, width, height),) = self._boxes([row], bar.left, bar.right)
            height /= self._depths.get(row, 1)
            boxes.append((x, y + height * self._tracks.get((bar.sharer, row), 0), width, height))
        return boxes

    def _draw_axes(self) -> None:
        rows = range(len(self._chart.labels))
        self._fill(self._boxes(rows, 0, 1), _LANE)
        for row in rows[:: math.ceil(15 / self._row)]:
            y = _TOP + (row + 0.5) * self._row + 4
            self.labels.append((self._left - 10, y, self._labels[row], "end"))
        for place, text in self._chart.ticks(min(max(int(self._length // 85), 2), 10)):
            x = self._left + place * self._length
            self._fill([(x - 0.5, _TOP, 1, self._bottom + 4 - _TOP)], _GRID)
            self.labels.append((x, self._bottom + 18, text, "middle"))

    def _draw_bar(self, bar: Bar) -> None:
        boxes = self._boxes_of(bar, bar.workers)
        if bar.kind == "inner":
            thick = min(4, self._row / 4)
            self._fill(
                [(x, y + h - thick, w, thick) for x, y, w, h in boxes], _INNER, bar.tooltip, bar.key
            )
            self._legend["a training or run in the gang"] = [(colour(0), 1), _INNER]
            return
        if bar.kind == "draining":
            self._fill(boxes, (DRAINING, 1), bar.tooltip, f"{bar.key} drains")
            self._legend["draining"] = [(DRAINING, 1)]
            return
        if bar.trouble:
            self._legend[TROUBLES[bar.trouble][1]] = [(bar.colour, 1)]
        if bar.kind == "driver":
            # A driver is only a line along the top of the row, because its worker stays free for
            # gangs.
            lines = [(x, y, w, min(3, h / 4)) for x, y, w, h in boxes]
            self._fill(lines, (bar.colour, 1), bar.tooltip, bar.key)
            self._legend["a driver, which holds nothing"] = [_LANE, (DRIVER, 1)]
            return
        self._fill(boxes, (bar.colour, 1), bar.tooltip, bar.key)
        if lost := self._boxes_of(bar, bar.lost):
            ends = [(x + max(w - 4, 0), y, 4.0, h) for x, y, w, h in lost]
            self._fill(ends, (LOST, 1), bar.tooltip, f"{bar.key} lost")
            self._legend["lost"] = [(LOST, 1)]
        for x, y, width, height in (box for box in boxes if box[3] >= 12):
            # Characters beyond ASCII may be twice as wide.
            room = int((width - 8) / _LETTER) // (1 if bar.label.isascii() else 2)
            if room >= min(len(bar.label), _READABLE):
                self.captions.append((x + 5, y + height / 2 + 3.5, _shorten(bar.label, room, "…")))

    def _draw_queue(self) -> None:
        queue, longest, done = self._chart.queue, self._chart.longest_queue, 0
        outline = f"M{self._left} {self._bottom}"
        for count, steps in itertools.groupby(queue):
            done += len(list(steps))
            y = self._bottom - _QUEUE_HEIGHT * count / longest
            outline += f"V{y:.1f}H{self._left + self._length * done / len(queue):.1f}"
        self.shapes.append((f"{outline}V{self._bottom}z", _QUEUE, "", ""))
        self.labels.append((self._left - 10, self._bottom - 11, "waiting", "end"))
        self._legend[f"requests waiting, at most {longest:,}"] = [_QUEUE]

    def _draw_legend(self) -> None:
        x, y = self._left, self._bottom + 31
        self.height = y - 1
        for text, paints in sorted(self._legend.items()):
            if x > self._left and x + 20 + _LETTER * len(text) > self.width:
                x, y = self._left, y + 18
            self.height = y + 21
            # A second paint is a strip along the bottom, as on the bars.
            for paint, box in zip(paints, [(x, y, 14, 11), (x, y + 7, 14, 4)], strict=False):
                self._fill([box], paint)
            self.labels.append((x + 20, y + 10, text, "start"))
            x += 36 + _LETTER * len(text)


def _tracks(chart: Chart) -> tuple[dict[tuple[int, int], int], dict[int, int]]:
    """Give gangs that share a worker separate tracks within its row.

    Return the track of each (`Bar.sharer`, row), and the number of tracks in each row.
    """
    tracks: dict[tuple[int, int], int] = {}
    ends: dict[int, list[float]] = {}
    for bar in sorted(chart.bars, key=lambda bar: bar.left):
        if bar.sharer is not None and bar.kind == "held":
            for row in {chart.row_of[address] for address in bar.workers}:
                taken = ends.setdefault(row, [])
                track = next((n for n, end in enumerate(taken) if end <= bar.left), len(taken))
                taken[track : track + 1] = [bar.right]
                tracks[bar.sharer, row] = track
    return tracks, {row: len(taken) for row, taken in ends.items()}


def _text_bar(label: str, cells: int, letters: dict[str, str]) -> str:
    """Draw a bar in characters. A label with too little room gets a letter in ``letters``."""
    if cells < 3:
        return "#" * max(cells, 1)
    shown = "".join(c if display_width(c) == 1 else "?" for c in label)
    if cells - 2 < min(len(shown), _READABLE):
        if len(letters) < len(string.ascii_uppercase):
            letters.setdefault(label, string.ascii_uppercase[len(letters)])
        shown = letters.get(label, "")
    return "[" + _shorten(shown, cells - 2, "~").ljust(cells - 2, "=") + "]"


def _shorten(label: str, room: int, mark: str) -> str:
    """Cut out the middle, because names such as "search-12" differ at their ends."""
    if len(label) <= room:
        return label
    tail = min(room // 2, 4)
    return label[: room - tail - 1] + mark + label[len(label) - tail :]


def _natural_order(name: str) -> str:
    """A key that sorts "worker-9" before "worker-10"."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name) + " " + name
