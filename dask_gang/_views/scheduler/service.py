"""Follows the leases, and feeds the history, the metrics and the events."""

from __future__ import annotations

import time

import dask.config

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub, Service
from dask_gang._locks.record import Record
from dask_gang._locks.scheduler import LeaseService
from dask_gang._text import printable
from dask_gang._views.scheduler import routes
from dask_gang._views.scheduler.events import Events
from dask_gang._views.scheduler.history import History
from dask_gang._views.scheduler.metrics import Metrics
from dask_gang._views.scheduler.snapshot import snapshot


def _count(setting: str) -> int:
    return _arguments.whole_number(dask.config.get(setting), setting, minimum=0)


class InspectionService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._history = History(self.scheduler, _count("gang.inspection.history"))
        self._events = Events(hub, _count("gang.inspection.events-per-second"))
        self._metrics = Metrics(hub)
        #: When each waiter arrived. The record cannot tell, because a grant resets its time.
        self._asked: dict[Record, float] = {}
        self._draining: set[Record] = set()

        self._leases.observers.append(self.observe)
        self._tell_others = self._leases.recovery.on_change
        self._leases.recovery.on_change = self._quarantine_changed
        hub.handlers.update(
            status=lambda peer, limit=None: snapshot(hub, limit),
            timeline=lambda peer, last: self._history.report(last),
        )
        hub.teardown.callback(self._events.close)
        self._metrics.expose()
        if dask.config.get("gang.inspection.page"):
            routes.serve(hub, self._history)

    def observe(self, event: str, record: Record) -> None:
        """This runs four times for every lock, so it has to be quick."""
        if event == "requested":
            self._asked[record] = record.since
            self._history.requested(record)
            self._events.lease("requested", record)
        elif event == "granted":
            waited = record.since - self._asked.pop(record, record.since)
            self._history.granted(record)
            self._metrics.granted(record.kind, waited)
            self._events.lease("granted", record, waited=waited)
        elif event == "ended":
            self._ended(record)
        elif record in self._draining:
            self._history.vacated(record)
            if event == "freed":
                self._draining.remove(record)
                self._events.lease("drained", record, seconds=time.monotonic() - record.since)

    def worker_changed(self, address: str) -> None:
        self._history.note_worker(address)

    def _ended(self, record: Record) -> None:
        if record.token is None:
            self._asked.pop(record, None)
            outcome = "withdrawn" if record.problem is None else "failed"
        else:
            outcome = "released" if record.problem is None else "lost"
        self._history.ended(record)
        self._metrics.ended(record.kind, outcome)
        self._events.lease(outcome, record, seconds=time.monotonic() - record.since)
        if record.occupants:
            self._draining.add(record)
            self._events.lease("draining", record, workers=list(record.occupants))

    def _quarantine_changed(self, address: str) -> None:
        why = self._leases.recovery.quarantined.get(address)
        if why is None:
            self._events.publish("quarantine-ended", worker=address)
        else:
            self._events.publish("quarantined", worker=address, reason=printable(why))
        self._tell_others(address)
