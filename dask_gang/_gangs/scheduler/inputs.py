"""Shows the gangs and runs that wait for their data or arguments before they ask for workers."""

from __future__ import annotations

from collections.abc import Sequence

from dask.typing import Key

from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._gangs.messages import Prepare
from dask_gang._gangs.scheduler import candidates
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.requests import handles_request
from dask_gang._leases.scheduler import NOWHERE, LeaseService
from dask_gang._text import listing


class InputService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self)
        self._keys: dict[Lease, Sequence[Key]] = {}

    @handles_request(Prepare)
    def _prepare(self, request: Prepare, peer: Peer) -> None:
        lease = self._leases.new_lease(request, peer, request.kind, (), request.count)
        lease.uses, lease.account = request.uses, request.account
        self._leases.open(lease, request, NOWHERE)
        self._keys[lease] = request.keys

    def lease_freed(self, lease: Lease) -> None:
        self._keys.pop(lease, None)

    def describe_lease(self, lease: Lease) -> str:
        if (keys := self._keys.get(lease)) is None:
            return ""
        left = [key for key in keys if not candidates.holders(self.scheduler, key)] or keys
        return f"needs its data or arguments, which are still being computed ({listing(left, 3)})"
