"""Takes the requests that ``distributed.MultiLock`` sends by itself to our allocator.

Such a request carries no client id, and its pooled connection may close under a live holder. So
a closed connection withdraws a waiter, but never releases a holder.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from distributed.comm import Comm

from dask_gang._channel.scheduler import Hub, Service
from dask_gang._channel.stream import to_error
from dask_gang._dask.stock_lock import StockExtension
from dask_gang._dask.wrapping import handling
from dask_gang._errors import LeaseLostError, WaitTimeoutError
from dask_gang._locks.record import Record
from dask_gang._locks.scheduler import LeaseService


class StockService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._records: dict[Hashable, Record] = {}
        self._comms: dict[Record, Comm] = {}
        self._sweeping: asyncio.Task[None] | None = None
        self._handed_back = False
        if "multi_locks" not in self.scheduler.extensions:
            return
        self._stock = StockExtension(self.scheduler)
        handlers = self.scheduler.handlers
        hub.teardown.enter_context(handling(handlers, "multi_lock_acquire", self._acquire))
        hub.teardown.enter_context(handling(handlers, "multi_lock_release", self._release))
        hub.teardown.callback(self._hand_back)
        for id, names, count, wake in self._stock.take_over(self._release_if_any):
            self._open(id, names, count, None, functools.partial(_wake, wake))

    def _open(
        self,
        id: Hashable,
        names: Sequence[Any],
        count: int,
        timeout: float | None,
        notify: Callable[..., None],
    ) -> Record:
        if id in self._records:
            raise ValueError("this MultiLock is already held or requested")
        names = tuple(dict.fromkeys(names))
        record = Record(f"stock-{id}", "stock", names, min(count, len(names)), notify)
        record.on_end.append(lambda problem: self._forget(id))
        self._records[id] = record
        try:
            self._leases.open(record, {"timeout": timeout})
        except BaseException:
            self._records.pop(id, None)
            raise
        return record

    def _forget(self, id: Hashable) -> None:
        self._comms.pop(self._records.pop(id), None)

    async def _acquire(
        self,
        comm: Comm,
        locks: Sequence[Any],
        id: Hashable,
        timeout: float | None,
        num_locks: int,
    ) -> bool:
        if not 0 < num_locks <= len(locks):
            raise ValueError(f"cannot take {num_locks} of {len(locks)} locks")
        answered = asyncio.Event()
        deadline = None if timeout is None else self.hub.loop.time() + timeout
        record = self._open(id, locks, num_locks, timeout, functools.partial(_tell, answered))
        if record.state == "waiting":
            record.on_end.append(lambda problem: answered.set())
            self._comms[record] = comm
            if self._sweeping is None or self._sweeping.done():
                self._sweeping = self.hub.background.start(self._sweep())
            await answered.wait()
            self._comms.pop(record, None)
        if comm.closed():
            self._leases.end(record, None)  # The answer can reach nobody.
        elif self._handed_back:
            left = None if deadline is None else max(deadline - self.hub.loop.time(), 0)
            return record.token is not None or await self._stock.acquire(locks, id, left, num_locks)
        elif record.problem is not None and record.problem[0] != WaitTimeoutError.__name__:
            raise to_error(record.problem)
        return record.state == "held"

    async def _sweep(self) -> None:
        """Dask gives no callback for a comm that closes."""
        while self._comms:
            await asyncio.sleep(0.1)
            for record, comm in list(self._comms.items()):
                if comm.closed():
                    self._leases.end(record, None)

    def _release(self, id: Hashable) -> None:
        if id not in self._records:
            raise LeaseLostError("this MultiLock is not held: it timed out or was taken away")
        self._release_if_any(id)

    def _release_if_any(self, id: Hashable) -> None:
        if id in self._records:
            self._leases.end(self._records[id], None)

    def _hand_back(self) -> None:
        """Leave the stock locks as they would be without the plugin."""
        self._handed_back = True
        held = {id: r.names for id, r in self._records.items() if r.state == "held"}
        self._stock.hand_back(held)


def _tell(answered: asyncio.Event, op: str, **fields: Any) -> None:
    if op == "granted":
        answered.set()


def _wake(wake: Callable[[Exception | None], None], op: str, **fields: Any) -> None:
    if op in ("granted", "ended"):
        wake(to_error(fields["problem"]) if op == "ended" else None)
