"""A timeline as SVG. It has no style sheet and no ids, so any number can share a document."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from html import escape
from typing import TYPE_CHECKING

from dask_gang._views.render import layout

if TYPE_CHECKING:
    from dask_gang._views.model import Span, Timeline

#: White text has a contrast of at least 4.5 on each. Red and amber are kept for trouble.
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
    "#5f7082",
)
_DRAINING, _LOST, _GREY = "#e9a23b", "#e5484d", "#888888"
_ROW, _TALLEST, _QUEUE, _PAD = 30, 500, 30, 12
#: The width of a character at the font size of 12, at the generous end.
_LETTER = 7


def colour(span: Span) -> str:
    return _COLOURS[span.number % len(_COLOURS)]


def svg(timeline: Timeline, *, standalone: bool, width: int = 880) -> str:
    """A standalone picture has a white ground. Another takes the colour of the text around it."""
    if timeline.spans or any(timeline.queue):
        drawing = _Drawing(timeline, width)
        body, height = "".join(drawing.parts()), drawing.height
    else:
        body, height = _text(_PAD, 24, layout.EMPTY), 40
    if standalone:
        body = f'<rect width="100%" height="100%" rx="8" fill="#fff"/>{body}'
    ink = ";color:#24292f" if standalone else ""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height:.0f}" '
        f'width="{width}" height="{height:.0f}" style="max-width:100%;height:auto{ink}" role="img" '
        'aria-label="Workers against time, coloured by gang" font-family="system-ui,sans-serif" '
        f'font-size="12" fill="currentColor">{body}</svg>'
    )


class _Drawing:
    def __init__(self, timeline: Timeline, width: int) -> None:
        self._timeline = timeline
        self._labels, self._row_of = layout.rows(timeline)
        self._row = min(_ROW, _TALLEST / max(len(self._labels), 1))
        self._gap = 2 if self._row >= 12 else 0.5 if self._row >= 4 else 0
        self._left = 2 * _PAD + _LETTER * max(map(len, ["waiting", *self._labels]))
        self._length = width - self._left - 2 * _PAD
        self._rows_end = _PAD + self._row * len(self._labels)
        self._bottom = self._rows_end + (_QUEUE + 10 if any(timeline.queue) else 0)
        self._keys = list(self._legend_keys())
        self.height = self._bottom + (52 if self._keys else 30)

    def parts(self) -> Iterator[str]:
        yield from self._frame()
        spans = self._timeline.spans
        outer = [span for span in spans if span.state == "held" and span.gang is None]
        yield from map(self._bar, outer)
        yield from (self._strip(s) for s in spans if s.state == "held" and s.gang is not None)
        for span in spans:
            if span.state == "draining":
                yield self._shape(span, self._boxes(span), f'fill="{_DRAINING}"')
        yield from map(self._loss, (span for span in outer if span.error))
        if any(self._timeline.queue):
            yield from self._queue()
        yield from self._legend()

    def _x(self, place: float) -> float:
        return self._left + place * self._length

    def _frame(self) -> Iterator[str]:
        rows = range(len(self._labels))
        lanes = [(row, 1) for row in rows] if self._gap else [(0, len(rows))]
        ground = [(self._left, y, self._length, h) for y, h in itertools.starmap(self._band, lanes)]
        yield f'<path d="{_path(ground)}" fill="{_GREY}" opacity=".1"/>'
        for row in rows[:: math.ceil(15 / self._row)]:
            y = _PAD + (row + 0.5) * self._row + 4
            yield _text(self._left - 10, y, self._labels[row], 'text-anchor="end"')
        for place, text in layout.ticks(self._timeline, 10):
            x = self._x(place)
            yield f'<path d="M{x:.1f} {_PAD}V{self._bottom + 4:.1f}" stroke="#8884"/>'
            yield _text(x, self._bottom + 18, text, 'text-anchor="middle" opacity=".7"')

    def _band(self, row: int, rows: int) -> tuple[float, float]:
        """The top and the height of some adjacent rows."""
        return _PAD + row * self._row + self._gap, rows * self._row - 2 * self._gap

    def _boxes(self, span: Span) -> list[tuple[float, float, float, float]]:
        """One for each worker, or for each run of adjacent workers if the rows are thin."""
        left, right = map(self._x, layout.extent(self._timeline, span))
        runs: list[list[int]] = []
        for row in sorted({self._row_of[address] for address in span.workers}):
            if self._row < 12 and runs and sum(runs[-1]) == row:
                runs[-1][1] += 1
            else:
                runs.append([row, 1])
        bands = itertools.starmap(self._band, runs)
        return [(left, top, max(right - left - 1, 1), height) for top, height in bands]

    def _shape(self, span: Span, boxes: Iterable[tuple[float, ...]], paint: str) -> str:
        title = escape(layout.story(self._timeline, span))
        return f'<path d="{_path(boxes)}" {paint}><title>{title}</title></path>'

    def _bar(self, span: Span) -> str:
        boxes = self._boxes(span)
        parts = [self._shape(span, boxes, f'fill="{colour(span)}"')]
        label, room = layout.label(span), int((boxes[0][2] - 8) / _LETTER)
        if not label.isascii():
            room //= 2
        if room >= min(len(label), 4):
            label = layout.shorten(label, room, "…")
            for x, y, _, height in boxes:
                if height >= 12:
                    style = 'fill="#fff" pointer-events="none"'
                    parts.append(_text(x + 5, y + height / 2 + 3.5, label, style))
        return "".join(parts)

    def _strip(self, span: Span) -> str:
        thick = min(4, self._row / 4)
        boxes = [(x, y + height - thick, w, thick) for x, y, w, height in self._boxes(span)]
        return self._shape(span, boxes, 'fill="#000" opacity=".4"')

    def _loss(self, span: Span) -> str:
        boxes = [(x + max(w - 4, 0), y, 4, height) for x, y, w, height in self._boxes(span)]
        return self._shape(span, boxes, f'fill="{_LOST}"')

    def _queue(self) -> Iterator[str]:
        queue = self._timeline.queue
        peak, done = max(queue), 0
        outline = f"M{self._left} {self._bottom:.1f}"
        for count, steps in itertools.groupby(queue):
            done += len(list(steps))
            y = self._bottom - _QUEUE * count / peak
            outline += f"V{y:.1f}H{self._x(done / len(queue)):.1f}"
        yield f'<path d="{outline}V{self._bottom:.1f}z" fill="{_GREY}" opacity=".45"/>'
        yield _text(self._left - 10, self._bottom - 11, "waiting", 'text-anchor="end" opacity=".7"')

    def _legend_keys(self) -> Iterator[tuple[str, str]]:
        spans = self._timeline.spans
        if peak := max(self._timeline.queue, default=0):
            yield f'fill="{_GREY}" opacity=".45"', f"requests waiting, at most {peak:,}"
        if any(span.gang is not None for span in spans):
            yield "", "a training or run in the gang"
        if any(span.state == "draining" for span in spans):
            yield f'fill="{_DRAINING}"', "draining"
        if any(span.error and span.gang is None for span in spans):
            yield f'fill="{_LOST}"', "lost"

    def _legend(self) -> Iterator[str]:
        x, y = self._left, self._bottom + 31
        for paint, text in self._keys:
            swatch = _path([(x, y, 14, 11)])
            if paint:
                yield f'<path d="{swatch}" {paint}/>'
            else:
                yield f'<path d="{swatch}" fill="{_COLOURS[0]}"/>'
                yield f'<path d="{_path([(x, y + 7, 14, 4)])}" fill="#000" opacity=".4"/>'
            yield _text(x + 20, y + 10, text, 'opacity=".7"')
            x += 36 + _LETTER * len(text)


def _path(boxes: Iterable[tuple[float, ...]]) -> str:
    return "".join(f"M{x:.1f} {y:.1f}h{w:.1f}v{h:.2f}h{-w:.1f}z" for x, y, w, h in boxes)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
