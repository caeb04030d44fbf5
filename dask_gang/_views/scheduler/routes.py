"""``/gang``, ``/gang.json`` and ``/gang.txt``. They answer GET and change nothing."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import re
from dataclasses import replace
from datetime import timedelta, timezone
from typing import NoReturn

import msgspec
from markupsafe import Markup
from tornado import web

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub
from dask_gang._dask import http
from dask_gang._display.markup import render
from dask_gang._gangs.messages import GetStacks
from dask_gang._gangs.scheduler.stacks import StackService
from dask_gang._runtime import settings
from dask_gang._text import printable
from dask_gang._views import model, page
from dask_gang._views.scheduler.history import SpanHistory
from dask_gang._views.scheduler.snapshot import snapshot, to_json

#: The page draws at most this many past leases, because more would be thinner than a pixel.
_SPANS = 1000
_WIDTH = 1200
_RANKED = ("gang", "run", "turn")


def serve(hub: Hub, history: SpanHistory) -> None:
    """By default the page is as open as those of Dask's that show logs and stacks too."""
    wanted = settings.INSPECTION_PAGE.get()
    if not (http.serves_info_pages(hub.scheduler) if wanted == "auto" else wanted):
        return
    sources = {"hub": hub, "history": history}
    routes = [
        ("gang", _Page, sources),
        (r"gang\.json", _Json, sources),
        (r"gang\.txt", _Stacks, sources),
        ("gang/", web.RedirectHandler, {"url": "../gang", "permanent": False}),
    ]
    hub.teardown.enter_context(http.serving(hub.scheduler, routes))
    hub.teardown.enter_context(http.in_dashboard_menu(hub.scheduler, "gang"))
    hub.page = f"{http.url_prefix(hub.scheduler)}/gang"


class _Handler(web.RequestHandler):
    def initialize(self, hub: Hub, history: SpanHistory) -> None:
        self._hub = hub
        self._history = history

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Content-Type-Options", "nosniff")

    def compute_etag(self) -> None:
        return None

    def prepare(self) -> None:
        """Read the query, and answer a bad one with status 400."""
        last = self.get_argument("last", "")
        try:
            limit = self._number("limit", 0, 2**63 - 1)
            self._last = _arguments.duration(last or None, "last")
            self._width = min(max(self._number("width", 0, 10**6) or _WIDTH, 280), _WIDTH)
            self._zone = timezone(timedelta(minutes=self._number("zone", -1439, 1439) or 0))
        except ValueError as error:
            self._refuse(400, error)
        self._query = page.Query(
            self.get_argument("find", ""), last, limit, self.get_argument("id", "")
        )

    def _number(self, name: str, least: int, most: int) -> int | None:
        if not (text := self.get_argument(name, "")):
            return None
        if not re.fullmatch(r"-?[0-9]{1,19}", text) or not least <= int(text) <= most:
            raise ValueError(f"{name} must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    def _refuse(self, status: int, error: Exception) -> NoReturn:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        raise web.Finish(f"{error}\n")


class _Page(_Handler):
    async def get(self) -> None:
        query, history, zone = self._query, self._history, self._zone
        now = await snapshot(self._hub, query.rows, query.find, query.id)
        status = msgspec.convert(now, model.Status)
        timeline = msgspec.convert(
            history.report(self._last, _SPANS, query.find, query.id), model.Timeline
        )
        past = history.past(self._last, query.rows, query.find)
        found = replace(status, totals=now.get("matches", status.totals))
        if query.id:
            report = page.one_gang(found, past, timeline, query, zone)
        else:
            named = replace(timeline, workers=history.names())
            report = page.overview(model.summary(status), found, past, named, query, zone)
        picture = ""
        # The tables, the picture and the HTML each take long enough on a large cluster that other
        # work should get a turn between them.
        await asyncio.sleep(0)
        if any(span.workers for span in timeline.spans) or not (query.find or query.id):
            picture = model.timeline_chart(timeline, zone).svg(standalone=False, width=self._width)
            await asyncio.sleep(0)
        has_ranks = any(entry.id == query.id and entry.kind in _RANKED for entry in status.holders)
        html = render(
            "_views/templates/page.html",
            report=report,
            picture=Markup(picture),
            query=replace(query, find=printable(query.find), last=printable(query.last)),
            json=query.link("gang.json"),
            stacks=has_ranks and page.Query(id=query.id).link("gang.txt"),
            output=history.output(query.id),
            zone=zone,
        )
        # The browser may run the page's own script, and may load nothing from anywhere else.
        digest = hashlib.sha256(render("_views/templates/page.js").encode()).digest()
        self.set_header(
            "Content-Security-Policy",
            f"default-src 'none'; script-src 'sha256-{base64.b64encode(digest).decode()}'; "
            "style-src 'unsafe-inline'; connect-src 'self'; img-src data:",
        )
        self.write(html)


class _Json(_Handler):
    async def get(self) -> None:
        query, history = self._query, self._history
        report = await snapshot(self._hub, query.limit, query.find, query.id)
        report["timeline"] = history.report(self._last, _SPANS, query.find, query.id)
        past = history.past(self._last, query.limit, query.id or query.find)
        report["past"] = [vars(span) for span in past.spans]
        self.set_header("Content-Type", "application/json")
        self.write(to_json(report))


class _Stacks(_Handler):
    """The stacks are no part of the page, because taking stacks signals the ranks' processes."""

    async def get(self) -> None:
        try:
            stacks = await self._hub.service(StackService).stacks(GetStacks(self._query.id))
        except ValueError as error:
            self._refuse(404, error)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write("\n".join(map(printable, "\n".join(stacks).split("\n"))))
