"""Takes the requests for locks: ours, and those that ``distributed.MultiLock`` sends by itself.

A request of the second kind carries no client id, and its pooled connection may close under a live
holder. So a closed connection withdraws a waiter, but never releases a holder.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Sequence

from distributed.comm import Comm

from dask_gang._channel.messages import to_error, to_problem
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask.patches import Feature, handling, is_available
from dask_gang._dask.stock_lock import StockExtension, Wake
from dask_gang._errors import GangError, LeaseLostError, WaitTimeoutError
from dask_gang._leases.allocator import Name
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.messages import Acquire
from dask_gang._leases.requests import handles_request
from dask_gang._leases.scheduler import LeaseService
from dask_gang._locks.messages import AcquireLock
from dask_gang._text import listing

_NOT_HELD = "this MultiLock is not held: it timed out or was taken away"


class LockService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        #: The ``id`` of each ``distributed.MultiLock`` whose request came through our channel.
        self._stock_ids: dict[Lease, Hashable] = {}
        self._leases.observers.append(self)

    def held_as(self, stock_id: Hashable) -> Lease | None:
        leases = (lease for lease, id in self._stock_ids.items() if id == stock_id)
        return next((lease for lease in leases if lease.held), None)

    def lease_ended(self, lease: Lease) -> None:
        self._stock_ids.pop(lease, None)

    @handles_request(AcquireLock)
    def _lock(self, request: AcquireLock, peer: Peer) -> None:
        kind, names, count = request.kind, request.names, request.count
        if kind == "turn":
            gang = self._leases.enclosing(request.gang)
            if gang is not None:
                self._check_members(gang, names)
            # A turn without names is for all members, or for nothing if the gang has ended since.
            names = names or (gang.names if gang else (request.id,))
            count = count or len(names)
            if gang is None or set(gang.names).isdisjoint(names):
                kind = "stock"
        lease = self._leases.new_lease(request, peer, kind, names, count)
        self._leases.open(lease, request)
        if request.stock_id is not None and (lease.waiting or lease.held):
            self._stock_ids[lease] = request.stock_id

    def _check_members(self, gang: Lease, names: Sequence[Name]) -> None:
        members = set(gang.names)
        if outside := [n for n in names if n not in members and n in self.scheduler.workers]:
            raise GangError(
                f"this training needs {listing(outside)}, outside the gang {gang.title}. Was its "
                "DaskDMatrix built before the block? Build it inside, from gang.distribute(X, y)."
            )


class StockService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        #: The lease for the ``id`` of each ``distributed.MultiLock``, and the other way round.
        self._by_id: dict[Hashable, Lease] = {}
        self._ids: dict[Lease, Hashable] = {}
        self._wakes: dict[Lease, Wake] = {}
        self._comms: dict[Lease, Comm] = {}
        self._sweeping: asyncio.Task[None] | None = None
        self._handed_back = False
        if "multi_locks" not in self.scheduler.extensions:
            return
        if not is_available(Feature.STOCK_LOCKS, self.scheduler):
            return
        self._leases.observers.append(self)
        self._stock = StockExtension(self.scheduler)
        handlers = self.scheduler.handlers
        hub.teardown.enter_context(handling(handlers, "multi_lock_acquire", self._acquire))
        hub.teardown.enter_context(handling(handlers, "multi_lock_release", self._release))
        hub.teardown.callback(self._hand_back)
        for id, names, count, wake in self._stock.take_over(self._release_if_any):
            self._open(id, names, count, None, wake)

    def lease_granted(self, lease: Lease) -> None:
        if wake := self._wakes.pop(lease, None):
            wake(None)

    def lease_ended(self, lease: Lease) -> None:
        if lease in self._ids:
            del self._by_id[self._ids.pop(lease)]
            self._comms.pop(lease, None)
            if wake := self._wakes.pop(lease, None):
                wake(to_error(lease.problem) if lease.problem else LeaseLostError(_NOT_HELD))

    def _open(
        self, id: Hashable, names: Sequence[Name], count: int, timeout: float | None, wake: Wake
    ) -> Lease:
        if id in self._by_id:
            raise ValueError("this MultiLock is already held or requested")
        names = tuple(dict.fromkeys(names))
        lease = Lease(f"stock-{id}", "stock", names, min(count, len(names)))
        self._by_id[id], self._ids[lease], self._wakes[lease] = lease, id, wake
        try:
            self._leases.open(lease, Acquire(timeout=timeout))
        except BaseException:
            self.lease_ended(lease)
            raise
        return lease

    async def _acquire(
        self,
        comm: Comm,
        locks: Sequence[Name],
        id: Hashable,
        timeout: float | None,
        num_locks: int,
    ) -> bool:
        if not 0 < num_locks <= len(locks):
            raise ValueError(f"cannot take {num_locks} of {len(locks)} locks")
        answered = asyncio.Event()
        deadline = None if timeout is None else self.hub.loop.time() + timeout
        lease = self._open(id, locks, num_locks, timeout, lambda error: answered.set())
        if lease.waiting:
            self._comms[lease] = comm
            if self._sweeping is None or self._sweeping.done():
                self._sweeping = self.hub.background.start(self._sweep())
            await answered.wait()
            self._comms.pop(lease, None)
        if comm.closed():
            self._leases.release(lease)  # The answer can reach nobody.
        elif self._handed_back:
            left = None if deadline is None else max(deadline - self.hub.loop.time(), 0)
            return lease.token is not None or await self._stock.acquire(locks, id, left, num_locks)
        elif lease.problem is not None and lease.problem[0] != WaitTimeoutError.__name__:
            raise to_error(lease.problem)
        return lease.held

    async def _sweep(self) -> None:
        """Withdraw the waiters whose connections have closed. Dask has no callback for that."""
        while self._comms:
            await asyncio.sleep(0.1)
            for lease, comm in list(self._comms.items()):
                if comm.closed():
                    self._leases.release(lease)

    def _release(self, id: Hashable) -> None:
        """Release the ``distributed.MultiLock`` with this ``id``, whoever owns it."""
        if id in self._by_id:
            self._release_if_any(id)
        elif lease := self.hub.service(LockService).held_as(id):
            error = LeaseLostError("this MultiLock was released from elsewhere, by its id")
            self._leases.revoke(lease, to_problem(error))
        else:
            raise LeaseLostError(_NOT_HELD)

    def _release_if_any(self, id: Hashable) -> None:
        if id in self._by_id:
            self._leases.release(self._by_id[id])

    def _hand_back(self) -> None:
        """Give the held locks back to Dask's own extension, because the plugin is being removed."""
        self._handed_back = True
        held = {id: r.names for id, r in self._by_id.items() if r.held}
        self._stock.hand_back(held)
