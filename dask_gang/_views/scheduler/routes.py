"""``/gang`` and ``/gang.json``. They answer GET and change nothing."""

from __future__ import annotations

import base64
import hashlib

import msgspec
from markupsafe import Markup
from tornado import web

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub
from dask_gang._dask import http
from dask_gang._display.markup import render
from dask_gang._text import printable
from dask_gang._views import chart, model
from dask_gang._views.scheduler.history import History
from dask_gang._views.scheduler.snapshot import snapshot, to_json

#: The page draws at most this many past leases, because more would be thinner than a pixel.
_SPANS = 1000


def serve(hub: Hub, history: History) -> None:
    sources = {"hub": hub, "history": history}
    routes = [
        ("gang", _Page, sources),
        (r"gang\.json", _Json, sources),
        ("gang/", web.RedirectHandler, {"url": "../gang", "permanent": False}),
    ]
    hub.teardown.enter_context(http.serving(hub.scheduler, routes))


class _Handler(web.RequestHandler):
    def initialize(self, hub: Hub, history: History) -> None:
        self._hub = hub
        self._history = history

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Content-Type-Options", "nosniff")

    def compute_etag(self) -> None:
        return None

    def prepare(self) -> None:
        """Read the query, and answer a bad one with status 400."""
        limit, last = self.get_argument("limit", ""), self.get_argument("last", "")
        try:
            if limit and not limit.isdecimal():
                raise ValueError(f"limit must be a whole number, not {limit!r}")
            self._limit = _arguments.whole_number(int(limit), "limit", minimum=0) if limit else None
            self._last = _arguments.duration(last or None, "last")
        except ValueError as error:
            self.set_status(400)
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            raise web.Finish(f"{error}\n") from None
        self._find = self.get_argument("find", "")


class _Page(_Handler):
    async def get(self) -> None:
        limit = model.ROWS if self._limit is None else self._limit
        status = msgspec.convert(await snapshot(self._hub, limit, self._find), model.Status)
        timeline = msgspec.convert(self._history.report(self._last, _SPANS), model.Timeline)
        colours = {s.id: chart.colour(s.number) for s in timeline.spans if s.end is None}
        page = render(
            "_views/templates/page.html",
            report=model.status_report(status, limit, colours),
            picture=Markup(model.timeline_chart(timeline).svg(standalone=False, width=1200)),
            limit=limit,
            find=printable(self._find),
            last=printable(self.get_argument("last", "")),
        )
        # The browser may run the page's own script, and may load nothing from anywhere else.
        digest = hashlib.sha256(render("_views/templates/page.js").encode()).digest()
        self.set_header(
            "Content-Security-Policy",
            f"default-src 'none'; script-src 'sha256-{base64.b64encode(digest).decode()}'; "
            "style-src 'unsafe-inline'; connect-src 'self'; img-src data:",
        )
        self.write(page)


class _Json(_Handler):
    async def get(self) -> None:
        report = await snapshot(self._hub, self._limit, self._find)
        report["timeline"] = self._history.report(self._last, _SPANS)
        self.set_header("Content-Type", "application/json")
        self.write(to_json(report))
