"""Keeps a request out of the queue until its data and arguments exist.

A gang that held workers while it waited for them could keep their tasks from running.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dask.typing import Key

from dask_gang._channel.messages import handles, to_problem
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._errors import GangError
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.messages import Acquire, Ready
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime.loops import Callback
from dask_gang._text import listing

#: The seconds between two polls. A hook on the end of every task would slow other people's tasks.
_INTERVAL = 0.05
#: After checking this many requests, the poll yields to the event loop.
_AT_ONCE = 200


@dataclass
class _Needs:
    lease: Lease
    queue: Callback
    #: The unfinished futures that the owner watches, until it sends `Ready`. Their tasks may not
    #: even have reached the scheduler yet.
    pending: Sequence[Key]
    keys: Sequence[Key]
    also: Callable[[], str]
    #: The keys that had no value at the last poll.
    missing: Sequence[Key] = ()


class InputService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self)
        #: The deferred requests, by the id under which the owner knows each.
        self._deferred: dict[str, _Needs] = {}
        self._looking: asyncio.Task[None] | None = None

    def when_ready(
        self,
        lease: Lease,
        request: Acquire,
        queue: Callback,
        keys: Sequence[Key] = (),
        also: Callable[[], str] = str,
    ) -> None:
        """Defer the lease until its inputs exist, and then call ``queue``, which opens it.

        ``also()`` says what else the lease waits for, or returns "". An error that ``queue`` or
        ``also`` raises ends the request.
        """
        needs = _Needs(lease, queue, request.pending, keys, also)
        if self._is_ready(needs):
            queue()
            return
        self._deferred[lease.shown_id] = needs
        self._leases.defer(lease, request)
        if self._looking is None or self._looking.done():
            self._looking = self.hub.background.start(self._keep_looking())

    @handles(Ready)
    def _on_ready(self, message: Ready, peer: Peer) -> None:
        if needs := self._deferred.get(message.id):
            needs.pending = ()
            self._look_at(needs)

    def lease_ended(self, lease: Lease) -> None:
        if lease.token is None:
            self._deferred.pop(lease.shown_id, None)

    def describe_lease(self, lease: Lease) -> str:
        if not lease.deferred or (needs := self._deferred.get(lease.shown_id)) is None:
            return ""
        unfinished = [key for key in needs.pending if not candidates.holders(self.scheduler, key)]
        if keys := unfinished or needs.pending or needs.missing:
            return (
                f"needs its data or arguments, which are still being computed ({listing(keys, 3)})"
            )
        return needs.also()

    async def _keep_looking(self) -> None:
        while self._deferred:
            await asyncio.sleep(_INTERVAL)
            for count, needs in enumerate(list(self._deferred.values()), 1):
                self._look_at(needs)
                if not count % _AT_ONCE:
                    await asyncio.sleep(_INTERVAL / 5)

    def _look_at(self, needs: _Needs) -> None:
        try:
            if needs.lease.deferred and self._is_ready(needs):
                del self._deferred[needs.lease.shown_id]
                needs.queue()
        except (GangError, ValueError) as error:
            self._leases.revoke(needs.lease, to_problem(error))

    def _is_ready(self, needs: _Needs) -> bool:
        if needs.pending:
            return False
        if still := candidates.lacking(self.scheduler, needs.missing):
            needs.missing = still
            return False
        needs.missing = candidates.lacking(self.scheduler, needs.keys)
        if needs.missing and needs.lease.gang is not None:
            self.hub.service(ExclusionService).admit(needs.lease.gang.id, needs.missing)
        return not needs.missing and not needs.also()
