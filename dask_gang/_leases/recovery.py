"""Deals with workers on which the code of an aborted lease does not stop."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable

from dask_gang._channel.scheduler import Hub
from dask_gang._dask import retiring
from dask_gang._leases.lease import Lease
from dask_gang._runtime import settings
from dask_gang._text import listing, plural

logger = logging.getLogger("dask_gang")

_SLOW_BYTES_A_SECOND = 1e6
_ADVICE = 'With isolation="process", a rank is killed without its worker.'


class Recovery:
    def __init__(
        self,
        hub: Hub,
        occupy: Callable[[Lease, str, str], Callable[[], None]],
        sharers: Callable[[str], list[Lease]],
        on_change: Callable[[str], None],
    ) -> None:
        """``sharers`` gives the gangs that still work on shares of a worker.

        ``on_change`` gets a worker whose quarantine began or ended.
        """
        self.grace = settings.DRAIN_GRACE.get()
        self._hub = hub
        self._occupy = occupy
        self._sharers = sharers
        self._on_change = on_change
        self._copy_timeout = settings.DRAIN_COPY_TIMEOUT.get()
        self._may_restart = settings.DRAIN_RESTART.get()
        #: For each quarantined worker, why it is not restarted.
        self.quarantined: dict[str, str] = {}
        #: For each worker that we restart, what its leases are told when it goes.
        self.restarting: dict[str, str] = {}
        self._stages: dict[str, str] = {}
        self._stuck: dict[str, set[Lease]] = {}
        #: For each worker whose data could not be copied, the workers that were there then.
        self._no_room: dict[str, set[str]] = {}
        #: The workers whose restart waits for the other gangs on them.
        self._shared: set[str] = set()
        # Workers restart one at a time, so that two stuck ones can keep each other's data.
        self._one_at_a_time = asyncio.Lock()

    def stage(self, address: str) -> str:
        if address in self.quarantined:
            return "quarantined"
        return self._stages.get(address, "draining")

    def recover(self, lease: Lease) -> None:
        """Restart or quarantine the workers that a lease still occupies after its grace."""
        for address in lease.life.occupants:
            if address not in self._stuck:
                self._hub.background.start(self._recover(address, lease.title))
            self._stuck.setdefault(address, set()).add(lease)
        self.neighbour_left(lease.life.occupants)

    def vacated(self, lease: Lease, address: str) -> None:
        leases = self._stuck.get(address)
        if leases is not None:
            leases.discard(lease)
            if not leases:
                del self._stuck[address]
                self._no_room.pop(address, None)
                self._shared.discard(address)
                if self.quarantined.pop(address, None) is not None:
                    self._on_change(address)

    def worker_changed(self, address: str) -> None:
        """A new worker may take the data that kept a quarantined one from being restarted."""
        for stuck, tried in list(self._no_room.items()):
            if address not in tried and self._hub.is_usable(address):
                del self._no_room[stuck]
                if leases := self._stuck.get(stuck):
                    self._hub.background.start(self._recover(stuck, next(iter(leases)).title))

    def neighbour_left(self, addresses: Iterable[str]) -> None:
        for address in self._shared.intersection(addresses):
            self._shared.remove(address)
            self._hub.background.start(
                self._recover(address, next(iter(self._stuck[address])).title)
            )

    def _neighbours(self, address: str) -> list[str]:
        """A gang whose own run is stuck is none, since it cannot go on without the restart."""
        stuck: set[Lease] = set()
        lease: Lease | None
        for lease in self._stuck.get(address, ()):
            while lease is not None:
                stuck.add(lease)
                lease = lease.gang
        return [gang.title for gang in self._sharers(address) if stuck and gang not in stuck]

    async def _recover(self, address: str, title: str) -> None:
        worker = self._hub.scheduler.workers.get(address)
        if worker is None:
            return
        stuck = f"Worker {self._hub.describe_worker(address)} still runs code of {title}"
        why: str | None
        if not self._may_restart:
            why = "gang.drain.restart is off"
        elif not worker.nanny:
            why = "it has no nanny to restart it"
        elif neighbours := self._neighbours(address):
            why = f"a restart would also end {listing(neighbours, 3)}"
            self._shared.add(address)
        else:
            async with self._one_at_a_time:
                if address not in self._stuck:
                    return
                logger.warning(
                    "%s after the grace of %g s. Restarting it. %s", stuck, self.grace, _ADVICE
                )
                self.restarting[address] = (
                    f"is being restarted, because {title} did not stop. {_ADVICE}"
                )
                # Should the rank stop after all, the next gang must not get a doomed worker.
                holds = [self._occupy(one, address, "its restart") for one in self._stuck[address]]
                try:
                    why = await self._restart(address)
                finally:
                    self._stages.pop(address, None)
                    del self.restarting[address]
                    for done in holds:
                        done()
        if why is not None and address in self._stuck:
            logger.warning("%s. It is quarantined until that ends: %s. %s", stuck, why, _ADVICE)
            self.quarantined[address] = why
            self._on_change(address)
            for other in list(self._hub.workers):
                self.worker_changed(other)

    async def _restart(self, address: str) -> str | None:
        """Return why it could not be done."""
        scheduler = self._hub.scheduler
        self._stages[address] = "copying its data"
        others = {address, *filter(self._hub.is_usable, scheduler.workers)}
        await self._copy_data(address)
        if address not in scheduler.workers:
            return None
        if unique := retiring.unique_data(scheduler, address).irreplaceable:
            await retiring.call_off(scheduler, address)
            self._no_room[address] = others
            return f"a restart would lose {plural(unique, 'result')} that no other worker can take"
        self._stages[address] = "restarting"
        try:
            await retiring.restart(scheduler, address)
        except Exception as error:
            await retiring.call_off(scheduler, address)
            return f"its restart failed: {error}"
        return None

    async def _copy_data(self, address: str) -> None:
        scheduler = self._hub.scheduler
        left = retiring.unique_data(scheduler, address)
        if not left.results:
            return
        copying = self._hub.background.start(retiring.copy_away(scheduler, address))
        progress = time.monotonic()
        while not (await asyncio.wait([copying], timeout=0.5))[0]:
            before, left = left, retiring.unique_data(scheduler, address)
            if left.results < before.results:
                progress = time.monotonic()
            elif time.monotonic() > progress + self._patience(left):
                copying.cancel()
                return

    def _patience(self, left: retiring.UniqueData) -> float:
        """Some results cannot be copied at all, such as the sockets that LightGBM keeps."""
        limit = math.inf if self._copy_timeout is None else self._copy_timeout
        return limit if left.irreplaceable else min(limit, 3 + left.nbytes / _SLOW_BYTES_A_SECOND)
