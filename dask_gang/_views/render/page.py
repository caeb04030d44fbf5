"""The whole ``/gang`` page."""

from __future__ import annotations

import base64
import hashlib
from html import escape
from string import Template
from typing import TYPE_CHECKING

from dask_gang._text import printable
from dask_gang._views.render import markup, picture

if TYPE_CHECKING:
    from dask_gang._views.model import Status, Timeline

_WINDOWS = {"": "All history", "1m": "Last minute", "10m": "Last 10 minutes", "1h": "Last hour"}


def policy() -> str:
    """The content security policy: the page's own script, and nothing from outside."""
    digest = base64.b64encode(hashlib.sha256(markup.asset("page.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:"
    )


def html(status: Status, timeline: Timeline, *, limit: int, find: str, last: str) -> str:
    colours = {span.id: picture.colour(span) for span in timeline.spans if span.end is None}
    windows = "".join(
        f'<option value="{_text(value)}"{" selected" * (value == last)}>{_text(text)}</option>'
        for value, text in {**_WINDOWS, last: _WINDOWS.get(last, f"Last {last}")}.items()
    )
    return Template(markup.asset("page.html")).substitute(
        tables_css=markup.asset("tables.css"),
        script=markup.asset("page.js"),
        find=_text(find),
        limit=limit,
        windows=windows,
        main=markup.summary_html(status)
        + picture.svg(timeline, standalone=False, width=1200)
        + markup.tables_html(status, limit, colours),
    )


def _text(text: str) -> str:
    return escape(printable(text))
