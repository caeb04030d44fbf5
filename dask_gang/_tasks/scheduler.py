"""Introduces idle workers, the *takers*, to workers that have children to spare, the *givers*.

A taker then asks its giver directly for as long as there are children. So the scheduler has no work
for each child or batch, and only keeps checking that the taker may still run them.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask.parking import unseceded_tasks
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._leases.scheduler import LeaseService
from dask_gang._tasks.census import CensusService
from dask_gang._tasks.messages import EngineReport, GiverOrTakerLost, StopTaking, TakeFrom

#: While children wait, idle slots are searched for at intervals of this many seconds.
_SEARCH = 0.02
#: A taker that stays idle is introduced again after this many seconds.
_AGAIN = 0.05
#: Children that have waited this many seconds ask an adaptive cluster for more workers.
_BACKLOG = 1


@dataclass
class _EngineState:
    """What is known of a worker that has jobs."""

    report: EngineReport = field(default_factory=lambda: EngineReport(False, 0, (), 0, 0))
    offering_since: float = 0


@dataclass
class _Taker:
    #: The gangs whose children the taker has been allowed to take.
    gangs: set[str] = field(default_factory=set)
    #: When the taker was last introduced to each giver. This is cleared when its load rises.
    introduced: dict[str, float] = field(default_factory=dict)


class TaskService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._states: dict[str, _EngineState] = {}
        self._takers: dict[str, _Taker] = {}
        self._census = hub.service(CensusService)
        self._timer: asyncio.TimerHandle | None = None
        self._leases = hub.service(LeaseService)
        self._exclusion = hub.service(ExclusionService)

    @handles(EngineReport)
    def _update(self, report: EngineReport, peer: Peer) -> None:
        state = self._states.pop(peer.id, None) or _EngineState()
        before, state.report = state.report, report
        if not before.gangs:
            state.offering_since = time.monotonic()
        if report.active:
            self._states[peer.id] = state
        if report.load > before.load and peer.id in self._takers:
            self._takers[peer.id].introduced.clear()
        has_more = report.gangs != before.gangs or report.spare > before.spare
        if report.load < before.load or (report.gangs and has_more):
            self._search_in(0)

    def _search_in(self, delay: float) -> None:
        if self._timer is not None:
            if self._timer.when() <= self.hub.loop.time() + delay:
                return
            self._timer.cancel()
        self._timer = self.hub.loop.call_later(delay, self._search)

    def _search(self) -> None:
        self._timer = None
        self._check_takers()
        givers = {address: state for address, state in self._states.items() if state.report.gangs}
        if not givers:
            if self._takers:
                self._search_in(5 * _SEARCH)
            return
        # Polling finds the slots that ordinary tasks leave idle, without slowing those tasks down.
        # A worker that is full of children needs no polling, since it reports an idle slot itself.
        workers, states = self.scheduler.workers, self._states
        is_full = (a in states and states[a].report.load >= w.nthreads for a, w in workers.items())
        self._search_in(5 * _SEARCH if all(is_full) else _SEARCH)
        now = time.monotonic()
        asked = Counter(
            giver
            for taker in self._takers.values()
            for giver, when in taker.introduced.items()
            if now - when < _SEARCH
        )
        for address in self.hub.workers:
            if self._idle_slots(address) <= 0:
                continue
            taker = self._takers.get(address) or _Taker()
            if now - max(taker.introduced.values(), default=-math.inf) < _AGAIN:
                continue
            offers = {
                giver: gangs
                for giver, state in givers.items()
                if giver != address and asked[giver] < state.report.spare
                if (gangs := self._offer(giver, address))
            }
            if offers:
                # The giver that has offered children longest is likely to have the largest
                # subtrees.
                giver = min(
                    offers,
                    key=lambda a: (
                        taker.introduced.get(a, 0),
                        asked[a] / givers[a].report.spare,
                        givers[a].offering_since,
                    ),
                )
                asked[giver] += 1
                self._takers[address], taker.introduced[giver] = taker, now
                taker.gangs.update(gangs := offers[giver])
                self.hub.workers[address].send(TakeFrom(giver, gangs, self._threads(gangs[0])))

    def _check_takers(self) -> None:
        for address, taker in list(self._takers.items()):
            may_go_on = all(self._may_run(gang, address) for gang in taker.gangs)
            if not (self._states and may_go_on and self._is_usable(address)):
                del self._takers[address]
                self.hub.workers[address].send(StopTaking())

    def _is_usable(self, address: str) -> bool:
        return self.hub.is_usable(address) and address not in self._census.retiring

    def _threads(self, gang: str) -> int:
        if record := self._leases.held(gang):
            members = self.scheduler.workers.keys() & record.names
            return sum(self.scheduler.workers[address].nthreads for address in members)
        return self.scheduler.total_nthreads

    def _offer(self, giver: str, taker: str) -> list[str]:
        return [gang for gang in self._states[giver].report.gangs if self._may_run(gang, taker)]

    def _idle_slots(self, address: str) -> int:
        if not self._is_usable(address):
            return 0
        worker = self.scheduler.workers[address]
        state = self._states.get(address)
        return worker.nthreads - max(unseceded_tasks(worker), state.report.load if state else 0)

    def _may_run(self, gang: str, address: str) -> bool:
        """Whether a child in ``gang`` may move to that worker."""
        if record := self._leases.held(gang):
            return address in record.names
        return not self._exclusion.is_fenced(address)

    def worker_lost(self, address: str, how: str) -> None:
        if address not in self.hub.workers:
            self._states.pop(address, None)
            self._takers.pop(address, None)
            for other in self.hub.workers.keys() & {*self._states, *self._takers}:
                self.hub.workers[other].send(GiverOrTakerLost(address))

    def reset(self, problem: Problem) -> None:
        self._states.clear()
        self._takers.clear()

    def needed_workers(self) -> Iterable[str]:
        return self._states

    def demand(self) -> int:
        """The workers that have jobs, and one more for each whose children have long waited."""
        now = time.monotonic()
        wanting = [
            state.report.spare
            for state in self._states.values()
            if "" in state.report.gangs and now - state.offering_since > _BACKLOG
        ]
        threads = max(self.scheduler.total_nthreads / max(len(self.scheduler.workers), 1), 1)
        return len(self._states) + min(len(wanting), math.ceil(sum(wanting) / threads))

    def report(self) -> dict[str, object]:
        return {"parked": {a: s.report.parked for a, s in self._states.items() if s.report.parked}}
