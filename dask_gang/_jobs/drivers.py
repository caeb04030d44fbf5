"""Finds a worker for each driver, on the scheduler. The worker stays available to gangs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._gangs.messages import Reserve
from dask_gang._gangs.placement import ByHost
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.scheduler.reservations import ReservationService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import settings
from dask_gang._spec import named_workers
from dask_gang._text import amounts, listing, printable


class DriverService(Service, LeaseObserver):
    """Keeps a driver's lease out of the allocator until a worker has room for the driver.

    The lease then locks only its own id as a name, so it is granted at once and blocks nobody.
    """

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._most = settings.JOBS_DRIVERS_PER_WORKER.get()
        #: The waiting drivers in order of arrival, grouped by what they need of a worker
        #: (`_needs`).
        self._waiting: dict[Hashable, dict[Lease, Reserve]] = {}
        #: The worker of each driver that has been placed.
        self._homes: dict[Lease, str] = {}
        #: For each ended lease, the clients that were in its processes.
        self._clients: dict[Lease, list[Peer]] = {}
        self._leases.observers.append(self)

    def new_lease(self, request: Reserve, owner: Party) -> Lease:
        lease = self._leases.new_lease(request, owner, "driver", (), 1)
        lease.spec = {**request.spec, "account": None}  # Only its gangs are charged.
        return lease

    def queue(self, lease: Lease, request: Reserve) -> None:
        if (named := named_workers(lease.spec)) and not request.again:
            candidates.resolve(self.scheduler, named)
        candidates.check_resource_names(self.scheduler, lease.spec["resources"] or {})
        self._waiting.setdefault(_needs(lease), {})[lease] = request
        self._place()
        if lease.queued:
            self._leases.defer(lease, request)

    def _place(self) -> None:
        for waiting in list(self._waiting.values()):
            while waiting and (address := self._best_for(lease := next(iter(waiting)))):
                self._homes[lease], lease.names = address, (lease.id,)
                self._leases.open(lease, waiting.pop(lease))
        self._waiting = {needs: waiting for needs, waiting in self._waiting.items() if waiting}

    def _best_for(self, lease: Lease) -> str | None:
        drivers, named = Counter(self._homes.values()), named_workers(lease.spec)
        names = self.hub.service(ReservationService).worker_names
        departures = self._leases.departures
        present = candidates.present(self.scheduler, departures.leaving)
        among = names.addresses(named) if named else present
        usable = filter(self.hub.is_usable, among)
        offering = candidates.offering(self.scheduler, usable, lease.spec["resources"] or {})
        stuck = self._leases.recovery.quarantined.keys() | self._leases.recovery.restarting.keys()
        free = [one for one in offering if drivers[one] < self._most and one not in stuck]
        lasting = ByHost("pack", {}, time_left=departures.time_left).longest_lived(free, 1)
        return min(lasting, key=drivers.__getitem__, default=None)

    def lease_granted(self, lease: Lease) -> None:
        if lease.kind == "driver":
            lease.names = (self._homes[lease],)

    def lease_ended(self, lease: Lease) -> None:
        if lease.kind == "driver":
            self._waiting.get(_needs(lease), {}).pop(lease, None)
            if lease in self._homes and lease.job is not None:
                peers = self.hub.clients.values()
                self._clients[lease] = [peer for peer in peers if peer.job == lease.job.id]

    def lease_freed(self, lease: Lease) -> None:
        if lease.kind == "driver" and self._homes.pop(lease, None) is not None:
            self.hub.loop.call_soon(self._after, self._clients.pop(lease, []))

    def _after(self, clients: list[Peer]) -> None:
        """Disconnect an ended driver's clients, and give its place to the next driver.

        The driver's process may outlive a frozen worker, and must not keep its gangs then.
        """
        for peer in clients:
            self.hub.drop_client(peer, "was in a driver that has ended")
        self._place()

    def describe_lease(self, lease: Lease) -> str:
        if lease.kind != "driver" or lease not in self._waiting.get(_needs(lease), ()):
            return ""
        named, resources = named_workers(lease.spec), lease.spec["resources"]
        which = f"one of the workers {listing(named)}" if named else "a worker"
        which += f" with {printable(amounts(resources))}" if resources else ""
        if not self._homes:
            return f"needs {which}"
        return f"needs {which} that has under {self._most} drivers (gang.jobs.drivers-per-worker)"

    def worker_changed(self, address: str) -> None:
        if self._waiting:
            self._place()

    def quarantine_changed(self, address: str) -> None:
        self.worker_changed(address)

    def worker_staying(self, address: str) -> None:
        self.worker_changed(address)

    def busy(self) -> bool:
        return any(self._waiting.values())

    def demand(self) -> int:
        waiting = sum(map(len, self._waiting.values()))
        leaving = len(self._leases.departures.leaving)
        return waiting and math.ceil((waiting + len(self._homes)) / self._most) + leaving


def _needs(lease: Lease) -> Hashable:
    return named_workers(lease.spec), frozenset((lease.spec["resources"] or {}).items())
