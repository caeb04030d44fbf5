"""A small plot of one series, as a line of blocks or as the coordinates for an SVG."""

from __future__ import annotations

from collections.abc import Sequence

_BLOCKS = "▁▂▃▄▅▆▇█"


class Curve:
    """A plot of at least one point, in order of x. Each x in ``marks`` gets a vertical line."""

    def __init__(
        self, label: str, points: Sequence[tuple[int, float]], marks: Sequence[int] = ()
    ) -> None:
        self.label = label
        self.first, self.last = points[0][0], points[-1][0]
        self.low, self.high = min(y for _, y in points), max(y for _, y in points)
        self.latest = points[-1][1]
        #: Points and marks are fractions of the plot's width and height, from its lower left
        #: corner.
        self.points = [(self._across(x), _fraction(y, self.low, self.high)) for x, y in points]
        self.marks = [self._across(x) for x in marks if self.first <= x <= self.last]

    def text(self, width: int = 40) -> str:
        count = min(width, len(self.points))
        picks = (round(n * (len(self.points) - 1) / max(count - 1, 1)) for n in range(count))
        blocks = "".join(_BLOCKS[round(self.points[n][1] * (len(_BLOCKS) - 1))] for n in picks)
        return f"{blocks}  {self.label}, between {self.low:.4g} and {self.high:.4g}"

    def _across(self, x: int) -> float:
        return _fraction(x, self.first, self.last)


def _fraction(value: float, low: float, high: float) -> float:
    # Halving keeps the difference of the largest floats finite.
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0.5
