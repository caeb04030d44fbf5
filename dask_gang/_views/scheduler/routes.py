"""``/gang``, ``/gang.json`` and ``/gang.txt``. They answer GET and change nothing."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import re
from datetime import timedelta, timezone
from functools import partial
from typing import NoReturn
from urllib.parse import urlencode

from tornado import web

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub
from dask_gang._dask import http
from dask_gang._display.markup import render
from dask_gang._gangs.messages import GetStacks
from dask_gang._gangs.scheduler.stacks import StackService
from dask_gang._jobs.scheduler import JobService
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import settings
from dask_gang._text import printable
from dask_gang._views import job_page, page
from dask_gang._views.overview import overview
from dask_gang._views.scheduler import jobs
from dask_gang._views.scheduler.history import SpanHistory
from dask_gang._views.scheduler.snapshot import snapshot, to_json_in_turns

#: The page draws at most this many past leases, because more would be thinner than a pixel.
_SPANS = 1000
_WIDTH = 1200


def serve(hub: Hub, history: SpanHistory) -> None:
    """Add the routes if the setting allows, by default if Dask serves its own pages of logs."""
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
        self._jobs = hub.service(JobService)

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
        if (job := self._job_of(query.id)) not in (None, query.id):
            given = {key: self.get_argument(key) for key in self.request.query_arguments}
            # The tab then stays with the job, also when the scheduler has forgotten that lease.
            return self.redirect(f"gang?{urlencode({**given, 'id': job})}")
        story = None if job is None else await jobs.story(self._jobs.dossiers[job])
        now = await snapshot(self._hub, query.rows, query.find, query.id)
        await asyncio.sleep(0)
        spans = history.report(self._last, _SPANS, query.find, query.id)
        scene = page.Scene(now, spans, history.names(), query, zone)
        if story is not None:
            build = partial(job_page.one_job, scene, story)
        elif query.id:
            forgotten = history.forgotten(self._last)
            output, tracebacks = list(history.output(query.id)), dict(history.tracebacks)
            build = partial(page.one_gang, scene, forgotten, output, tracebacks)
        else:
            ids = [entry["id"] for entry in (*now["holders"], *now["waiters"])]
            restarted = jobs.restarted(self._jobs, ids)
            gangs = await history.past(self._last, query.rows, query.find, self._jobs.dossiers)
            ended = await jobs.past_jobs(self._jobs, self._last, query.rows, query.find)
            forgotten = history.forgotten(self._last)
            build = partial(overview, scene, restarted, ended, gangs, forgotten)
        # Drawing thousands of rows would block the event loop for too long.
        html = await asyncio.to_thread(lambda: scene.html(build(), self._width))
        # The browser may run the page's own script, and may load nothing from anywhere else.
        digest = hashlib.sha256(render("_views/templates/page.js").encode()).digest()
        self.set_header(
            "Content-Security-Policy",
            f"default-src 'none'; script-src 'sha256-{base64.b64encode(digest).decode()}'; "
            "style-src 'unsafe-inline'; connect-src 'self'; img-src data:",
        )
        self.write(html)

    def _job_of(self, id: str) -> str | None:
        """The job that this id belongs to: its own, an attempt's, or that of a lease inside it."""
        if not id:
            return None
        if (job := id.partition(".")[0]) in self._jobs.dossiers:
            return job
        lease = self._hub.service(LeaseService).leases.get(id)
        around = self._history.job_around(id) if lease is None else jobs.enclosing_job(lease)
        return around if around in self._jobs.dossiers else None


class _Json(_Handler):
    async def get(self) -> None:
        query, history = self._query, self._history
        report = await snapshot(self._hub, query.limit, query.find, query.id)
        await asyncio.sleep(0)
        report["timeline"] = history.report(self._last, _SPANS, query.find, query.id)
        wanted = self._last, query.limit, query.id or query.find
        report["past"] = (await history.past(*wanted)).rows
        report["past_jobs"] = (await jobs.past_jobs(self._jobs, *wanted)).rows
        if (dossier := self._jobs.dossiers.get(query.id)) is not None:
            story = await jobs.story(dossier)
            report["job"] = {**story.record.pack(), **vars(story.course), "output": story.output}
        self.set_header("Content-Type", "application/json")
        self.write(await to_json_in_turns(report))


class _Stacks(_Handler):
    """Serves a gang's stacks, apart from the page, because taking them signals the processes."""

    async def get(self) -> None:
        try:
            stacks = await self._hub.service(StackService).stacks(GetStacks(self._query.id))
        except ValueError as error:
            self._refuse(404, error)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write("\n".join(map(printable, "\n".join(stacks).split("\n"))))
