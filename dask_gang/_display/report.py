"""A heading and some tables, described once and drawn as text or as HTML.

Callers pass users' text through `printable` or `clip`. The template escapes it for HTML.
"""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dask_gang._display.curves import Curve
from dask_gang._display.markup import render
from dask_gang._text import display_width, pad


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    #: The class in report.css. In text, a "number" is aligned to the right, and a "sentence",
    #: which must be the last column, moves under its row if the line would be too long.
    style: Literal["text", "number", "id", "name", "list", "minor", "state", "sentence"] = "text"
    #: In HTML, the colour of a dot in front of each cell.
    dots: Sequence[str] = ()
    #: In HTML, each cell's link, and the whole text for the tooltip of a cell that was cut short.
    links: Sequence[str] = ()
    wholes: Sequence[str] = ()


class Table:
    """A table with a title and a footer. Columns in which every cell is empty are left out.

    ``total`` counts the rows that are not shown as well. ``highlight`` is the index of a row.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        title: str = "",
        total: int = 0,
        footer: str = "",
        highlight: int | None = None,
    ) -> None:
        self.columns = [column for column in columns if any(column.cells)]
        self.title, self.total, self.footer, self.highlight = title, total, footer, highlight
        #: In HTML, the address of the "Show more" link.
        self.more = ""
        #: In HTML, why each row stands out: "failed", "stalled", "cancelled", "retried" or "".
        self.troubles: Sequence[str] = ()

    def lines(self, width: int = sys.maxsize) -> Iterator[str]:
        indent = "  " if self.title else ""
        if self.title:
            yield from ("", self.title)
        rows = list(zip(*map(_aligned, self.columns), strict=True))
        too_wide = rows and display_width(indent + "  ".join(rows[0])) > width
        for number, row in enumerate(rows):
            if too_wide and self.columns[-1].style == "sentence":
                yield indent + "  ".join(row[:-1]).rstrip()
                if number > 0:
                    wrapped = textwrap.wrap(row[-1], max(width - 7, 40), break_on_hyphens=False)
                    yield from (" " * 7 + line for line in wrapped)
            else:
                yield indent + "  ".join(row).rstrip()
        if self.footer:
            yield indent + self.footer


class Share(NamedTuple):
    """One part of a progress bar."""

    label: str
    amount: int
    colour: str


@dataclass(frozen=True)
class Report:
    heading: str
    tables: Sequence[Table]
    #: The progress bar under the heading, and the amount for which it leaves room at its end.
    shares: Sequence[Share] = ()
    remaining: int = 0
    curves: Sequence[Curve] = ()
    #: In HTML, the address of the live page.
    page: str | None = None

    @property
    def counts(self) -> str:
        """The progress bar in words."""
        return ", ".join(f"{share.amount:,} {share.label}" for share in self.shares)

    def text(self, width: int = sys.maxsize) -> str:
        lines = [self.heading, self.counts] if self.shares else [self.heading]
        lines += [curve.text() for curve in self.curves]
        return "\n".join(lines + [line for table in self.tables for line in table.lines(width)])

    def html(self) -> str:
        return render("_display/templates/report.html", report=self)


def _aligned(column: Column) -> list[str]:
    """The column's title and cells, all of the same width."""
    cells = [column.title, *column.cells]
    width = max(map(display_width, cells))
    return [pad(cell, width, right=column.style == "number") for cell in cells]
