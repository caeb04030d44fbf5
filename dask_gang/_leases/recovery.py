"""Deals with workers on which the code of an aborted lease does not stop.

Such a worker is *stuck*. Its data is copied away and its nanny restarts it. While a restart is
impossible or would do harm, the worker is *quarantined*: no other gang gets it.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping

from dask_gang._channel.scheduler import Hub
from dask_gang._dask import retiring
from dask_gang._leases.lease import Lease
from dask_gang._runtime import settings
from dask_gang._text import listing, plural, printable

logger = logging.getLogger("dask_gang")

_SLOW_BYTES_A_SECOND = 1e6
#: The seconds between two checks of whether a quarantined worker can be restarted after all.
_LOOK_AGAIN = 0.2
_ADVICE = 'With isolation="process", a rank is killed without its worker.'


class Recovery:
    def __init__(
        self,
        hub: Hub,
        occupy: Callable[[Lease, str, str], Callable[[], None]],
        leases: Mapping[str, Lease],
        on_change: Callable[[str], None],
    ) -> None:
        """``on_change(address)`` is called when a worker's quarantine begins or ends."""
        self.grace = settings.DRAIN_GRACE.get()
        self._hub = hub
        self._occupy = occupy
        self._leases = leases
        self._on_change = on_change
        self._copy_timeout = settings.DRAIN_COPY_TIMEOUT.get()
        self._may_restart = settings.DRAIN_RESTART.get()
        #: For each quarantined worker, why it is not restarted.
        self.quarantined: dict[str, str] = {}
        #: For each worker that we restart, what its leases are told when it goes.
        self.restarting: dict[str, str] = {}
        self._stages: dict[str, str] = {}
        self._stuck: dict[str, set[Lease]] = {}
        #: For each stuck worker, the task that deals with it.
        self._tasks: dict[str, asyncio.Task[None]] = {}
        #: Services add a function here, which names their objects that a worker's restart would
        #: end.
        self.residents: list[Callable[[str], Iterable[str]]] = []
        # Workers restart one at a time, so that two stuck ones can keep each other's data.
        self._one_at_a_time = asyncio.Lock()

    def stage(self, address: str) -> str:
        if address in self.quarantined:
            return "quarantined"
        return self._stages.get(address, "draining")

    def recover(self, lease: Lease) -> None:
        """Restart or quarantine the workers that a lease still occupies after its grace."""
        for address in lease.life.occupants:
            self._stuck.setdefault(address, set()).add(lease)
            if address not in self._tasks:
                self._tasks[address] = self._hub.background.start(self._recover(address))

    def vacated(self, lease: Lease, address: str) -> None:
        leases = self._stuck.get(address)
        if leases is not None:
            leases.discard(lease)
            if not leases:
                del self._stuck[address]
                if self.quarantined.pop(address, None) is not None:
                    self._on_change(address)

    async def _recover(self, address: str) -> None:
        """Keep the worker in quarantine until its code ends or a restart would do no harm."""
        # Why the last restart failed, the other workers at that time, and the count of
        # irreplaceable results. Only a new worker, or fewer such results, is a reason to try again.
        failure: tuple[str, set[str], int] | None = None
        try:
            while address in self._stuck and address in self._hub.scheduler.workers:
                why = self._objection(address)
                if why is None and failure is not None:
                    reason, others, kept = failure
                    if self._others(address) <= others and self._irreplaceable(address) >= kept:
                        why = reason
                if why is not None:
                    self._quarantine(address, why)
                    await asyncio.sleep(_LOOK_AGAIN)
                    continue
                async with self._one_at_a_time:
                    if address in self._stuck and self._objection(address) is None:
                        others = self._others(address)
                        why = await self._restart_held(address)
                        why = why or "its nanny did not restart it"
                        failure = why, others, self._irreplaceable(address)
        finally:
            del self._tasks[address]

    def _others(self, address: str) -> set[str]:
        return set(filter(self._hub.is_usable, self._hub.scheduler.workers)) - {address}

    def _irreplaceable(self, address: str) -> int:
        return retiring.unique_data(self._hub.scheduler, address).irreplaceable

    def _objection(self, address: str) -> str | None:
        """Why the worker must not be restarted now, if there is a reason."""
        if not self._may_restart:
            return "gang.drain.restart is off"
        if (worker := self._hub.scheduler.workers.get(address)) is None or not worker.nanny:
            return "it has no nanny to restart it"
        others = [
            *self._neighbours(address),
            *(name for names_on in self.residents for name in names_on(address)),
            *sorted(f"the Dask actor {printable(task.key)}" for task in worker.actors),
        ]
        return f"a restart would also end {listing(others, 3)}" if others else None

    def _neighbours(self, address: str) -> list[str]:
        """The titles of the other gangs on a worker. Even an idle one has its ``rank.state`` there.

        A gang around the stuck lease is left out, since it cannot go on without the restart.
        """
        own: set[Lease] = set()
        lease: Lease | None
        for lease in self._stuck.get(address, ()):
            while lease is not None:
                own.add(lease)
                lease = lease.gang
        held = (one for one in self._leases.values() if one.on_workers and one.held)
        others = [one for one in held if one not in own and address in one.names]
        return [one.title for one in others if one.gang not in others]

    def _describe(self, address: str) -> str:
        title = next(iter(self._stuck[address])).title
        return f"Worker {self._hub.describe_worker(address)} still runs code of {title}"

    def _quarantine(self, address: str, why: str) -> None:
        is_new = address not in self.quarantined
        self.quarantined[address] = why
        if is_new:
            stuck = self._describe(address)
            logger.warning("%s. It is quarantined until that ends: %s. %s", stuck, why, _ADVICE)
            self._on_change(address)

    async def _restart_held(self, address: str) -> str | None:
        """Run `_restart` while occupying the worker, so no gang gets it if the stuck code ends."""
        stuck, title = self._describe(address), next(iter(self._stuck[address])).title
        logger.warning("%s after the grace of %g s. Restarting it. %s", stuck, self.grace, _ADVICE)
        self.restarting[address] = f"is being restarted, because {title} did not stop. {_ADVICE}"
        holds = [self._occupy(lease, address, "its restart") for lease in self._stuck[address]]
        try:
            return await self._restart(address)
        finally:
            self._stages.pop(address, None)
            del self.restarting[address]
            for done in holds:
                done()

    async def _restart(self, address: str) -> str | None:
        """Copy the worker's data away and restart it. Return the reason if that fails."""
        scheduler = self._hub.scheduler
        self._stages[address] = "copying its data"
        await self._copy_data(address)
        if address not in scheduler.workers:
            return None
        why = self._objection(address)  # Other work may have arrived during the copy.
        if unique := self._irreplaceable(address):
            why = f"a restart would lose {plural(unique, 'result')} that no other worker can take"
        if why is None:
            self._stages[address] = "restarting"
            try:
                await retiring.restart(scheduler, address)
            except Exception as error:
                why = f"its restart failed: {error}"
        if why is not None:
            await retiring.call_off(scheduler, address)
        return why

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
        """For how many seconds the copy may go without progress.

        Some results cannot be copied at all, such as the sockets that LightGBM keeps. So the wait
        is short if all that is left can be computed again.
        """
        limit = math.inf if self._copy_timeout is None else self._copy_timeout
        return limit if left.irreplaceable else min(limit, 3 + left.nbytes / _SLOW_BYTES_A_SECOND)
