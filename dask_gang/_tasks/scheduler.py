"""Pairs idle slots with workers that have children to spare.

The scheduler asks a *giver* to move children to a *taker*, and keeps the taker's slot promised
until the giver declines, or a task arrives whose key ends with the ticket of the request.
"""

from __future__ import annotations

import asyncio
import math
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._dask.parking import unseceded_tasks
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._leases.scheduler import LeaseService
from dask_gang._tasks.messages import BatchRunningOut, EngineReport, GiveChildren, NothingToGive

#: While children wait, idle slots are searched for at intervals of this many seconds.
_SEARCH = 0.02
#: A slot stays promised to a worker that does not answer for this many seconds.
_PROMISE = 5
#: Children that have waited this long ask an adaptive cluster for more workers.
_BACKLOG = 1
_TICKET_LENGTH = 32


@dataclass
class _State:
    """What is known of a worker that has jobs."""

    report: EngineReport = field(default_factory=lambda: EngineReport(False, 0, (), 0, 0))
    offering_since: float = 0
    #: After a refusal, it is not asked again before this time.
    rests_until: float = 0


class _Promise(NamedTuple):
    giver: str
    taker: str
    expires: float


class TaskService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._states: dict[str, _State] = {}
        self._promises: dict[str, _Promise] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._leases = hub.service(LeaseService)
        self._exclusion = hub.service(ExclusionService)

    @handles(EngineReport)
    def _update(self, report: EngineReport, peer: Peer) -> None:
        state = self._states.pop(peer.id, None) or _State()
        before, state.report = state.report, report
        if not before.gangs:
            state.offering_since = time.monotonic()
        if report.active:
            self._states[peer.id] = state
        if report.load < before.load or (report.gangs and report.gangs != before.gangs):
            self._search_in(0)

    @handles(NothingToGive)
    def _declined(self, refusal: NothingToGive, peer: Peer) -> None:
        self._promises.pop(refusal.ticket, None)
        if state := self._states.get(peer.id):
            state.rests_until = time.monotonic() + _SEARCH
        self._search_in(0)

    @handles(BatchRunningOut)
    def _running_out(self, batch: BatchRunningOut, peer: Peer) -> None:
        """Ask for the next batch at once, unless the taker has other work."""
        taker = batch.taker
        if peer.id not in self._states or not self.hub.is_usable(taker) or self.scheduler.queued:
            return
        has_tasks = unseceded_tasks(self.scheduler.workers[taker]) > batch.left
        has_children = taker in self._states and self._states[taker].report.spare
        if not has_tasks and not has_children and (gangs := self._offer(peer.id, taker)):
            self._ask(peer.id, taker, gangs)

    def _search_in(self, delay: float) -> None:
        if self._timer is not None:
            if self._timer.when() <= self.hub.loop.time() + delay:
                return
            self._timer.cancel()
        self._timer = self.hub.loop.call_later(delay, self._search)

    def _search(self) -> None:
        self._timer = None
        now = time.monotonic()
        self._promises = {key: p for key, p in self._promises.items() if p.expires > now}
        givers = {address: state for address, state in self._states.items() if state.report.gangs}
        if not givers:
            return
        # Polling finds the slots that ordinary tasks leave idle, without slowing those tasks down.
        self._search_in(_SEARCH)
        asked = Counter(promise.giver for promise in self._promises.values())
        promised = Counter(promise.taker for promise in self._promises.values())
        for taker in self.hub.workers:
            for _ in range(self._idle_slots(taker) - promised[taker]):
                offers = {
                    address: gangs
                    for address, state in givers.items()
                    if address != taker and asked[address] < state.report.spare
                    if state.rests_until < now and (gangs := self._offer(address, taker))
                }
                if not offers:
                    break
                # Whoever has offered longest is likely to have the largest subtrees.
                giver = min(offers, key=lambda a: (asked[a], givers[a].offering_since))
                asked[giver] += 1
                self._ask(giver, taker, offers[giver])

    def _ask(self, giver: str, taker: str, gangs: list[str]) -> None:
        ticket = uuid.uuid4().hex
        self._promises[ticket] = _Promise(giver, taker, time.monotonic() + _PROMISE)
        request = GiveChildren(taker, ticket, gangs, self.scheduler.total_nthreads)
        self.hub.workers[giver].send(request)

    def _offer(self, giver: str, taker: str) -> list[str]:
        return [gang for gang in self._states[giver].report.gangs if self._may_run(gang, taker)]

    def _idle_slots(self, address: str) -> int:
        if not self.hub.is_usable(address):
            return 0
        worker = self.scheduler.workers[address]
        state = self._states.get(address)
        return worker.nthreads - max(unseceded_tasks(worker), state.report.load if state else 0)

    def _may_run(self, gang: str, address: str) -> bool:
        """Whether a child in ``gang`` may move to that worker."""
        if record := self._leases.held(gang):
            return address in record.names
        return not self._exclusion.is_fenced(address)

    def graph_added(self, graph: Graph) -> None:
        if self._promises:
            for key in graph.keys[:100]:
                if isinstance(key, str):
                    self._promises.pop(key[-_TICKET_LENGTH:], None)

    def worker_lost(self, address: str, how: str) -> None:
        if address not in self.hub.workers:
            self._states.pop(address, None)
        self._promises = {
            ticket: promise
            for ticket, promise in self._promises.items()
            if address not in (promise.giver, promise.taker)
        }

    def reset(self, problem: Problem) -> None:
        self._states.clear()
        self._promises.clear()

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
