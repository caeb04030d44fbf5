"""The planned end of a worker: its lifetime, a retirement, a restart or a drain.

1. A worker that is *leaving* is granted to no gang.
2. Each job and trial on it gets notice, as for a preemption, and moves at no cost in retries.
   Any other gang cannot be requested again, so it keeps the worker until the worker is gone.
3. A retirement or restart waits until those jobs and trials have gone, or their notice is over.
   The end of a lifetime cannot be delayed, so its notice begins that long before the end.
4. A drain gives no notice. It retires the worker once nothing holds it.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager

from dask_gang._channel.messages import Problem, to_problem
from dask_gang._channel.scheduler import Hub
from dask_gang._dask import retiring
from dask_gang._errors import LifetimeError, PreemptedError
from dask_gang._leases.lease import Lease, Observers
from dask_gang._leases.life import State
from dask_gang._leases.notices import Notices

#: The seconds between two checks of whether a worker's leases have ended.
_INTERVAL = 0.05
#: The seconds between two tries to retire a drained worker whose data no other worker can take.
_TRY_AGAIN = 10


class Departures:
    def __init__(
        self,
        hub: Hub,
        leases: Mapping[str, Lease],
        notices: Notices,
        observers: Observers,
        stuck: Collection[str],
    ) -> None:
        """``stuck`` has the workers that `Recovery` is restarting. They get no notice."""
        self._hub, self._leases, self._notices = hub, leases, notices
        self._observers, self._stuck = observers, stuck
        #: Why each leaving worker leaves. Each reason completes the sentence "worker X ...".
        self.leaving: dict[str, list[str]] = {}
        #: Whether any worker has ever had a lifetime.
        self.has_lifetimes = False
        #: For each worker with a lifetime: when it ends, and the timer that gives notice of that.
        self._ends: dict[str, tuple[float, asyncio.TimerHandle]] = {}
        self._drained: set[str] = set()
        hub.teardown.enter_context(retiring.around_planned_ends(hub.scheduler, self._planned_end))
        hub.teardown.callback(self._stop_timers)

    def time_left(self, address: str) -> float:
        return self._ends[address][0] - time.monotonic() if address in self._ends else math.inf

    def least_time_left(self, addresses: Iterable[str]) -> float:
        return min(map(self.time_left, addresses), default=math.inf) if self._ends else math.inf

    def describe(self, addresses: Iterable[str]) -> str:
        """A sentence on why the first leaving worker among these leaves, or "" if none does."""
        address = next(filter(self.leaving.__contains__, addresses), None) if self.leaving else None
        if address is None:
            return ""
        return f"worker {self._hub.describe_worker(address)} {self.leaving[address][0]}"

    def worker_changed(self, address: str) -> None:
        if address not in self._ends and (lifetime := self._hub.lifetimes.get(address)):
            total, left = lifetime
            notice = self._notices.length(total)
            timer = self._hub.loop.call_later(left - notice, self._run_out, address, total)
            self._ends[address], self.has_lifetimes = (time.monotonic() + left, timer), True
            if left <= notice:
                self.leaving.setdefault(address, []).append("reaches the end of its lifetime")

    def worker_lost(self, address: str) -> None:
        """End the leases that have notice of this worker's end as preempted, to cost no retry."""
        for lease in self._movable(address) if address in self.leaving else ():
            if lease.departure is not None:
                self._notices.end(lease)
        if address not in self._hub.scheduler.workers:
            self.leaving.pop(address, None)
            self._drained.discard(address)
            if address in self._ends:
                self._ends.pop(address)[1].cancel()

    def holders(self, address: str) -> list[Lease]:
        return [lease for lease in self._leases.values() if _holds(lease, address)]

    def drain(self, address: str) -> None:
        if address not in self._drained:
            self._drained.add(address)
            self._mark([address], "is being drained")
            self._hub.background.start(self._retire_when_free(address))

    async def _retire_when_free(self, address: str) -> None:
        # A run or turn may begin meanwhile and outlast its gang, so look for holders again.
        while holders := self.holders(address):
            await self._while_held(holders, [address], lambda: address in self._drained)
            if address not in self._drained:
                return
        while address in self._drained:
            await retiring.retire(self._hub.scheduler, address)
            await asyncio.sleep(_TRY_AGAIN)

    def _run_out(self, address: str, lifetime: float) -> None:
        left = self.time_left(address)
        self._mark([address], "reaches the end of its lifetime")
        for lease in self._movable(address):
            had_its_chance = time.monotonic() + left - lease.since > lifetime / 2
            error = LifetimeError if had_its_chance else PreemptedError
            self._notices.move(lease, self._why(lease, address, error), left)

    @asynccontextmanager
    async def _planned_end(
        self, addresses: Collection[str], how: str, is_certain: bool
    ) -> AsyncIterator[None]:
        """Give the jobs and trials on these workers notice, and enter once they have moved.

        Dask ends the workers within the block, or after it if ``is_certain``. Otherwise a worker
        that outlasts the block is no longer leaving.
        """
        addresses = [address for address in addresses if address not in self._stuck]
        reasons = self._mark(addresses, how)
        try:
            seconds = min(self._notices.grace, self.least_time_left(addresses))
            deadline = time.monotonic() + seconds
            movable = {lease: address for address in addresses for lease in self._movable(address)}
            for lease, address in movable.items():
                self._notices.move(lease, self._why(lease, address, PreemptedError), seconds)
            await self._while_held(movable, addresses, lambda: time.monotonic() < deadline)
            yield
        finally:
            # Dask calls a retirement off if no other worker can take the data.
            for address, own in reasons.items():
                if not is_certain and self.leaving.get(address) is own:
                    own.remove(how)
                    if not own:
                        del self.leaving[address]
                        self._observers.notify("worker_staying", address)

    def _mark(self, addresses: Collection[str], how: str) -> dict[str, list[str]]:
        """Mark workers as leaving, tell the observers, and return each worker's list of reasons.

        All are marked before any observer is told, or a gang could move from one to the next.
        """
        reasons = {address: self.leaving.setdefault(address, []) for address in addresses}
        for own in reasons.values():
            own.append(how)
        for address in addresses:
            self._observers.notify("worker_leaving", address, self.describe([address]))
        return reasons

    def _why(self, lease: Lease, address: str, error: type[PreemptedError]) -> Problem:
        return to_problem(error(f"{lease.title} had to move: {self.describe([address])}"))

    def _movable(self, address: str) -> list[Lease]:
        return [lease for lease in self.holders(address) if lease.can_move]

    async def _while_held(
        self, leases: Collection[Lease], addresses: Collection[str], goes_on: Callable[[], bool]
    ) -> None:
        while goes_on() and any(_holds(lease, one) for lease in leases for one in addresses):
            await asyncio.sleep(_INTERVAL)

    def _stop_timers(self) -> None:
        for _, timer in self._ends.values():
            timer.cancel()


def _holds(lease: Lease, address: str) -> bool:
    """Whether the lease holds the worker, or still runs code there that is not yet stuck."""
    if lease.draining:
        return address in lease.life.occupants and lease.life.state is not State.STUCK
    return (lease.held or lease.life.state is State.CLEARING) and address in lease.names
