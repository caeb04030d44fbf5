"""Finds the owners of gangs and actors that have fallen silent, so that `status` can name them."""

from __future__ import annotations

import asyncio
import time

from dask_gang._channel.scheduler import Hub, Party, Peer
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._text import age

#: The seconds between two pings, and those after which an owner that has not answered is silent.
_INTERVAL, _PATIENCE = 0.5, 1.5


class Owners(LeaseObserver):
    """Pings each client for as long as that owns something. A silent client loses nothing."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._owned: dict[Party, set[object]] = {}
        self._silent_since: dict[Party | None, float] = {}

    def add(self, owner: Party | None, thing: object) -> None:
        if isinstance(owner, Peer):  # A detached job's owner is a part of the scheduler.
            if owner not in self._owned:
                self._owned[owner] = set()
                self._hub.background.start(self._watch(owner))
            self._owned[owner].add(thing)

    def discard(self, owner: Party | None, thing: object) -> None:
        if owner is not None and owner in self._owned:
            self._owned[owner].discard(thing)

    def silence(self, owner: Party | None) -> str:
        """For a silent owner, the words that follow "its owner" in a status. Otherwise ""."""
        if (since := self._silent_since.get(owner)) is None:
            return ""
        return f"has not answered for {age(time.monotonic() - since)} (that client may be frozen)"

    async def _watch(self, owner: Peer) -> None:
        try:
            await asyncio.sleep(_INTERVAL)
            while self._owned[owner] and not owner.problem:
                asked = time.monotonic()
                if await owner.answers_within(_PATIENCE):
                    self._silent_since.pop(owner, None)
                    await asyncio.sleep(_INTERVAL)
                else:
                    self._silent_since.setdefault(owner, asked)
        finally:
            del self._owned[owner]
            self._silent_since.pop(owner, None)

    def lease_requested(self, lease: Lease) -> None:
        if lease.on_workers:
            self.add(lease.peer, lease)

    def lease_ended(self, lease: Lease) -> None:
        if lease.on_workers:
            self.discard(lease.peer, lease)

    def describe_lease(self, lease: Lease) -> str:
        if lease.on_workers and not lease.draining and (silence := self.silence(lease.peer)):
            return f"its owner {silence}"
        return ""
