"""``/gang`` and ``/gang.json``. They answer GET and change nothing."""

from __future__ import annotations

from typing import Any

from tornado import web

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub
from dask_gang._dask import http
from dask_gang._views import model
from dask_gang._views.render import page, tables
from dask_gang._views.scheduler.history import History
from dask_gang._views.scheduler.snapshot import snapshot

#: The most past leases that the page draws. More would be thinner than a pixel.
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

    def options_given(self) -> tuple[int | None, str, float | None]:
        """``limit``, ``find`` and ``last``. Bad ones end the request."""
        limit, last = self.get_argument("limit", ""), self.get_argument("last", "")
        try:
            if limit and not limit.isdecimal():
                raise ValueError(f"limit must be a whole number, not {limit!r}")
            rows = _arguments.whole_number(int(limit), "limit", minimum=0) if limit else None
            return rows, self.get_argument("find", ""), _arguments.duration(last or None, "last")
        except ValueError as error:
            self.set_status(400)
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            raise web.Finish(f"{error}\n") from None


class _Page(_Handler):
    async def get(self) -> None:
        limit, find, last = self.options_given()
        limit = tables.ROWS if limit is None else limit
        status = model.read_status(await snapshot(self._hub, limit, find))
        timeline = model.read_timeline(self._history.report(last, _SPANS))
        self.set_header("Content-Security-Policy", page.policy())
        window = self.get_argument("last", "")
        self.write(page.html(status, timeline, limit=limit, find=find, last=window))


class _Json(_Handler):
    async def get(self) -> None:
        limit, find, last = self.options_given()
        report: dict[str, Any] = await snapshot(self._hub, limit, find)
        report["timeline"] = self._history.report(last, _SPANS)
        self.set_header("Content-Type", "application/json")
        self.write(model.to_json(report))
