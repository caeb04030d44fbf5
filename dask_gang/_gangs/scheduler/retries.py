"""What the next attempt of a `submit_gang` waits for before it reserves its workers."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._gangs import messages
from dask_gang._gangs.scheduler import candidates
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.requests import handles_request
from dask_gang._leases.scheduler import NOWHERE, LeaseService
from dask_gang._text import listing

_REMEMBERED_NAMES = 100_000
#: For how many seconds an attempt waits for the ranks of the last, if their grace has no end.
_DRAINING = 10


class RetryService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._waiters: dict[Lease, messages.AwaitWorkers] = {}
        self._drained: dict[Lease, asyncio.Event] = {}
        #: The name of each worker, by its address without the scheme. It outlasts the worker.
        self._names: dict[str, str | int] = {}
        self._leases.observers.append(self)

    def find(self, workers: Sequence[str | int]) -> dict[str | int, str]:
        """The address of each that is here. A worker that comes back keeps only its name."""
        present, found = set(candidates.present(self.scheduler)), {}
        for worker in workers:
            for spelling in (worker, self._names.get(str(worker).rpartition("://")[2], worker)):
                with suppress(ValueError):
                    (address,) = candidates.resolve(self.scheduler, [spelling])
                    if address in present and address in self.hub.workers:
                        found[worker] = address
                        break
        return found

    @handles_request(messages.AwaitWorkers)
    def _await_workers(self, request: messages.AwaitWorkers, peer: Peer) -> None:
        if len(found := self._addresses(request)) >= request.count:
            return peer.send(messages.WorkersFound(request.id, found))
        lease = self._leases.new_lease(request, peer, "gang", (), request.count)
        self._waiters[lease] = request
        try:
            self._leases.open(lease, request, NOWHERE)
        except BaseException:
            self.lease_freed(lease)
            raise

    @handles(messages.AwaitDrained)
    async def _await_drained(self, message: messages.AwaitDrained, peer: Peer) -> None:
        if lease := self._leases.leases.get(message.id):
            drained = self._drained.setdefault(lease, asyncio.Event())
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(drained.wait(), self._leases.recovery.grace or _DRAINING)

    def worker_changed(self, address: str) -> None:
        worker = self.scheduler.workers.get(address)
        if worker is not None and isinstance(worker.name, str | int):
            self._names[address.rpartition("://")[2]] = worker.name
            if len(self._names) > _REMEMBERED_NAMES:
                del self._names[next(iter(self._names))]
        for lease, request in list(self._waiters.items()):
            if len(found := self._addresses(request)) >= request.count:
                lease.tell(messages.WorkersFound(lease.id, found))
                self._leases.release(lease)

    def lease_freed(self, lease: Lease) -> None:
        self._waiters.pop(lease, None)
        if drained := self._drained.pop(lease, None):
            drained.set()

    def describe_lease(self, lease: Lease) -> str:
        if (request := self._waiters.get(lease)) is None:
            return ""
        found = self.find(request.workers)
        gone = [repr(worker) for worker in request.workers if worker not in found]
        short = request.count - len(found)
        which = "worker" if len(gone) == 1 else f"{short} of the workers"
        return f"needs {which} {listing(gone)} to come back"

    def _addresses(self, request: messages.AwaitWorkers) -> list[str]:
        return list(dict.fromkeys(self.find(request.workers).values()))
