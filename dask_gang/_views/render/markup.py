"""The tables as HTML, for notebooks and the page."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from dask_gang._views.render import tables

if TYPE_CHECKING:
    from dask_gang._views.model import Status

_NUMBERS = {"#", "for", "priority", "parked", "actors", "in flight", "backlog"}


@functools.cache
def asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def styled(html: str) -> str:
    return f'<div class="dask-gang"><style>{asset("tables.css")}</style>{html}</div>'


def status_html(status: Status, most: int | None) -> str:
    return summary_html(status) + tables_html(status, most, {})


def summary_html(status: Status) -> str:
    return f'<p class="gang-summary">{escape(tables.summary(status))}</p>'


def tables_html(status: Status, most: int | None, colours: Mapping[str, str]) -> str:
    """``colours`` has the colour in the timeline of some ids."""
    return "".join(_table(table, colours) for table in tables.of(status, most))


def _table(table: tables.Table, colours: Mapping[str, str]) -> str:
    used = [(i, name) for i, name in enumerate(table.columns) if any(r[i] for r in table.rows)]
    head = "".join(f'<th scope="col" class="{_class(name)}">{name}</th>' for _, name in used)
    body = "".join(
        "<tr>" + "".join(_cell(name, row[i], colours) for i, name in used) + "</tr>"
        for row in table.rows
    )
    more = f" ({table.left_out})" if table.left_out else ""
    return (
        f'<div class="gang-table"><table><caption>{table.title} '
        f"<span>{table.total:,}{more}</span></caption>"
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _cell(column: str, text: str, colours: Mapping[str, str]) -> str:
    html = escape(text)
    if column == "id" and colours:
        html = f'<i style="background:{colours.get(text, "#8884")}"></i>{html}'
    elif column == "state":
        html = f'<b class="{"gang-bad" if text == "quarantined" else ""}">{html}</b>'
    return f'<td class="{_class(column)}">{html}</td>'


def _class(column: str) -> str:
    return "gang-number" if column in _NUMBERS else f"gang-{column}"
