"""Notices when a gang has nothing to do, and ends it if it keeps others waiting for too long."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from dask.typing import Key

from dask_gang._channel.messages import handles, to_problem
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._dask import steering
from dask_gang._errors import LeaseLostError
from dask_gang._gangs.messages import ActorsAtWork, QuietFor
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.resources import ResourceService
from dask_gang._hosting.scheduler import HostingService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime.annotations import GANG
from dask_gang._text import age

#: The seconds between two polls. A hook on the end of every task would slow other people's tasks.
_INTERVAL = 0.1


class IdlenessService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self)
        #: For each gang, the tasks that have not been seen to finish.
        self._tasks: dict[Lease, deque[Key]] = {}
        #: For each gang, the workers on which its Dask actors are being called.
        self._actors: dict[Lease, set[str]] = {}
        self._limited: dict[Lease, float] = {}
        self._watching: asyncio.Task[None] | None = None

    def graph_added(self, graph: Graph) -> None:
        id = graph.annotations.get(GANG)
        if isinstance(id, str) and (lease := self._leases.held(id)):
            self._add_tasks(lease, graph.keys)

    @handles(ActorsAtWork)
    def _actors_at_work(self, message: ActorsAtWork, peer: Peer) -> None:
        if lease := self._leases.held(message.gang):
            workers = self._actors.setdefault(lease, set())
            (workers.add if message.at_work else workers.discard)(peer.id)
            self._add_tasks(lease, [])

    @handles(QuietFor)
    def _quiet_for(self, question: QuietFor, peer: Peer) -> float:
        gang = self._leases.held(question.gang)
        return 0 if gang is None else gang.quiet_for(time.monotonic())

    def lease_granted(self, lease: Lease) -> None:
        if lease.idle_limit is not None:
            self._limited[lease] = lease.idle_limit
            self._keep_watching()

    def lease_ended(self, lease: Lease) -> None:
        self._limited.pop(lease, None)
        self._actors.pop(lease, None)
        if (keys := self._tasks.pop(lease, None)) and lease.gang is not None and lease.gang.held:
            self._add_tasks(lease.gang, keys)

    def _add_tasks(self, lease: Lease, keys: Iterable[Key]) -> None:
        self._tasks.setdefault(lease, deque()).extend(keys)
        lease.has_tasks = True
        self._keep_watching()

    def _keep_watching(self) -> None:
        if self._watching is None or self._watching.done():
            self._watching = self.hub.background.start(self._watch())

    async def _watch(self) -> None:
        while self._tasks or self._limited:
            await asyncio.sleep(_INTERVAL)
            now = time.monotonic()
            for lease, keys in list(self._tasks.items()):
                # Trim both ends, or the keys of a gang that always has a new task would pile up.
                while keys and not self._is_unfinished(keys[-1]):
                    keys.pop()
                while keys and not self._is_unfinished(keys[0]):
                    keys.popleft()
                if not keys and not self._actors.get(lease):
                    del self._tasks[lease]
                    lease.has_tasks, lease.active_at = False, now
            idle = {gang: gang.idle_for(now) or 0 for gang in self._limited}
            overdue = [gang for gang, limit in self._limited.items() if idle[gang] > limit]
            # Ending one gang may satisfy the waiters, so the longest idle goes first.
            for gang in sorted(overdue, key=idle.__getitem__, reverse=True):
                if gang.held:
                    self._end_if_wanted(gang, idle[gang])

    def _is_unfinished(self, key: Key) -> bool:
        task = self.scheduler.tasks.get(key)
        return task is not None and steering.is_unfinished(task)

    def _waiter_for(self, gang: Lease) -> str | None:
        if (id := next(self._leases.allocator.waiters_for(gang.id), None)) is not None:
            return self._leases.leases[id].title
        kept_out = next(self.hub.service(ExclusionService).kept_out(gang), None)
        if kept_out is not None or self.hub.service(ResourceService).holds_back(gang):
            return "other tasks"
        return None

    def _end_if_wanted(self, gang: Lease, idle: float) -> None:
        if (waiter := self._waiter_for(gang)) is not None:
            why = (
                f"{gang.title} was ended after being idle for {age(idle)}, because "
                f"{waiter} waited for its workers "
                f"(its idle_timeout is {self._limited[gang]:g} s)"
            )
            if silence := self.hub.service(HostingService).owners.silence(gang.peer):
                why += f". Its owner {silence}"
            self._leases.revoke(gang, to_problem(LeaseLostError(why)))
