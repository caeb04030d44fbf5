"""Which leases each client has, and how much it may ask for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dask_gang._channel.scheduler import Party
from dask_gang._errors import GangError
from dask_gang._leases.allocator import Name
from dask_gang._leases.lease import Lease
from dask_gang._runtime import settings


class Owners:
    def __init__(self) -> None:
        self._max_names = settings.MAX_NAMES.get()
        self._max_requests = settings.MAX_REQUESTS.get()
        self._leases: dict[Party, dict[Lease, None]] = {}

    def leases_of(self, peer: Party) -> Collection[Lease]:
        return self._leases.get(peer, ())

    def check_size(self, names: Sequence[Name]) -> None:
        if len(names) > self._max_names:
            raise ValueError(
                f"a request may have {self._max_names:,} names (gang.max-names), not {len(names):,}"
            )

    def check_room(self, peer: Party) -> None:
        if len(self.leases_of(peer)) >= self._max_requests:
            raise GangError(
                f"this client has {self._max_requests:,} leases and waiting requests, "
                "which is the limit (gang.max-requests)"
            )

    def add(self, lease: Lease) -> None:
        if lease.peer is not None:
            self._leases.setdefault(lease.peer, {})[lease] = None

    def remove(self, lease: Lease) -> None:
        if lease.peer is not None:
            del self._leases[lease.peer][lease]
            if not self._leases[lease.peer]:
                del self._leases[lease.peer]
