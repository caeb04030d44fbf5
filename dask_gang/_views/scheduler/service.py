"""Follows the leases, and feeds the history, the metrics and the events."""

from __future__ import annotations

import time

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._hosting.scheduler import HostingService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import settings
from dask_gang._text import printable
from dask_gang._views.messages import GetFitness, GetStatus, GetTimeline
from dask_gang._views.scheduler import routes
from dask_gang._views.scheduler.events import Events
from dask_gang._views.scheduler.history import SpanHistory
from dask_gang._views.scheduler.metrics import Metrics
from dask_gang._views.scheduler.snapshot import snapshot
from dask_gang._views.scheduler.stock import name_trainings


class InspectionService(Service, LeaseObserver):
    """Observes all leases. Four of its hooks run for every lock, so they have to be quick."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._history = SpanHistory(self.scheduler, settings.INSPECTION_HISTORY.get())
        self._events = Events(hub, settings.INSPECTION_EVENTS_PER_SECOND.get())
        self._metrics = Metrics(hub)
        #: When each waiter arrived. The lease cannot tell, because a grant resets its time.
        self._asked: dict[Lease, float] = {}
        self._draining: set[Lease] = set()
        #: The stock locks that are held.
        self._stock: set[Lease] = set()
        self._leases.observers.append(self)
        hub.service(HostingService).on_output = self._history.printed
        self._metrics.expose()
        routes.serve(hub, self._history)

    @handles(GetStatus)
    async def _status(self, message: GetStatus, peer: Peer) -> dict[str, object]:
        return await snapshot(self.hub, message.limit)

    @handles(GetTimeline)
    def _timeline(self, message: GetTimeline, peer: Peer) -> dict[str, object]:
        return self._history.report(message.last)

    @handles(GetFitness)
    def _fitness(self, message: GetFitness, peer: Peer) -> tuple[object, ...]:
        fit, unfit = self.hub.workers, self.hub.unfit
        return list(fit), unfit, sorted(self.scheduler.workers.keys() - fit.keys() - unfit.keys())

    def lease_requested(self, lease: Lease) -> None:
        self._asked[lease] = lease.since
        self._history.requested(lease)
        self._events.lease("requested", lease)

    def lease_granted(self, lease: Lease) -> None:
        waited = lease.since - self._asked.pop(lease, lease.since)
        self._history.granted(lease)
        if lease.kind == "stock":
            self._stock.add(lease)
        self._metrics.granted(lease.kind, waited)
        self._events.lease("granted", lease, waited=waited)

    def outcome_changed(self, lease: Lease) -> None:
        self._history.amend(lease)
        if lease.outcome is not None:
            self._events.lease("job", lease, outcome=lease.outcome)

    def lease_vacated(self, lease: Lease) -> None:
        self._history.vacated(lease)

    def lease_freed(self, lease: Lease) -> None:
        if lease in self._draining:
            self._draining.remove(lease)
            self._history.vacated(lease)
            self._events.lease("drained", lease, seconds=time.monotonic() - lease.since)

    def worker_changed(self, address: str) -> None:
        self._history.note_worker(address)

    def worker_leaving(self, address: str, why: str) -> None:
        self._history.worker_leaving(address)

    def worker_lost(self, address: str, how: str) -> None:
        # This may be called twice: when the worker's stream breaks, and when Dask removes the
        # worker.
        self._history.worker_lost(address)

    def graph_added(self, graph: Graph) -> None:
        if self._stock:
            name_trainings(self.scheduler, self._stock, graph.keys)

    def lease_ended(self, lease: Lease) -> None:
        self._stock.discard(lease)
        # `_asked` tells whether the lease was never granted. Its token does not, because a gang
        # that waits for tasks to free its resources already has one.
        if self._asked.pop(lease, None) is not None:
            outcome = "withdrawn" if lease.problem is None else "failed"
        elif lease.job is not None and lease.problem is None and lease.failure is not None:
            outcome = "failed"
        else:
            outcome = "released" if lease.problem is None else "lost"
        self._history.ended(lease)
        self._metrics.ended(lease.kind, outcome)
        self._events.lease(outcome, lease, seconds=time.monotonic() - lease.since)
        if lease.life.occupants:
            self._draining.add(lease)
            self._events.lease("draining", lease, workers=list(lease.life.occupants))

    def quarantine_changed(self, address: str) -> None:
        why = self._leases.recovery.quarantined.get(address)
        if why is None:
            self._events.publish("quarantine-ended", worker=address)
        else:
            self._events.publish("quarantined", worker=address, reason=printable(why))
