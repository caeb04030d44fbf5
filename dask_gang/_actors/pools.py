"""What the scheduler knows of pools: enough to offer them workers, ask for more, and show them."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask_gang._actors.gangs import follow_gang
from dask_gang._channel.scheduler import Hub, Peer
from dask_gang._channel.stream import Problem
from dask_gang._errors import InfeasibleError
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._locks.record import Record as Lease
from dask_gang._locks.scheduler import LeaseService
from dask_gang._text import plural, printable

#: An adaptive cluster asks for the demand every second by default. After this long, it is gone.
_ADAPTIVE_SILENCE = 60


@dataclass(eq=False)
class PoolRecord:
    id: str
    name: str
    owner: Peer
    size: int | None
    #: The members of its gang, if it has one.
    members: Sequence[str] | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    #: The live gangs in whose blocks it has been given items.
    visited: set[Lease] = field(default_factory=set)
    #: The members of the other exclusive gangs.
    fenced: frozenset[str] = frozenset()
    # As last reported by the owner:
    addresses: Sequence[str] = ()
    building: int = 0
    backlog: int = 0
    in_flight: int = 0

    def demand(self) -> int:
        if self.members is not None:
            return 0
        if self.size is not None:
            return self.size
        if not self.backlog:
            return 0
        # Nothing is known of how long items take, so double for as long as some have to wait.
        actors = len(self.addresses)
        return min(actors + self.backlog, max(1, 2 * (actors - self.building), actors))

    def reason(self) -> str | None:
        """What it waits for, to follow the word "it"."""
        if self.building and (self.backlog or self.building == len(self.addresses)):
            return f"waits for the constructor of {plural(self.building, 'actor')}"
        if self.backlog and self.fenced and self.fenced.issuperset(self.addresses):
            return "waits for an exclusive gang to end"
        if self.backlog:
            return "waits for a free actor" if self.addresses else "waits for a worker to join"
        return None


class Pools:
    def __init__(self, hub: Hub, hosts: Callable[[], Iterable[str]]) -> None:
        """``hosts()`` gives the address of every actor."""
        self.hub = hub
        self.records: dict[str, PoolRecord] = {}
        self._hosts = hosts
        self._offering = False
        self._last_asked = -math.inf
        self._exclusion = hub.service(ExclusionService)
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self._observe)
        handlers: dict[str, Callable[..., Any]] = {
            "pool_open": self._open,
            "pool_state": self._state,
            "pool_visit": self._visit,
            "pool_close": lambda peer, id: self.end(id, None),
            "pool_is_adaptive": lambda _: time.monotonic() - self._last_asked < _ADAPTIVE_SILENCE,
        }
        hub.handlers.update(handlers)

    def _open(self, peer: Peer, id: str, name: str, size: int | None, gang: str | None) -> None:
        pool = PoolRecord(id, printable(name), peer, size)
        if gang is not None:
            lease = follow_gang(self.hub, gang, pool.name, pool.cleanup, partial(self.end, id))
            pool.members = list(lease.names)
            if size is not None and size > len(pool.members):
                pool.cleanup.close()
                members = plural(len(pool.members), "member")
                raise InfeasibleError(f"{pool.name} has size={size}, and its gang has {members}")
        self.records[id] = pool
        self._offer([pool])

    def _state(self, peer: Peer, id: str, state: Sequence[Any]) -> None:
        if pool := self.records.get(id):
            pool.addresses, pool.building, pool.backlog, pool.in_flight = state

    def _visit(self, peer: Peer, id: str, gang: str) -> None:
        if (pool := self.records.get(id)) and (lease := self._leases.held(gang)):
            pool.visited.add(lease)
            if not pool.fenced.isdisjoint(lease.names):
                self._offer([pool])

    def _observe(self, event: str, lease: Lease) -> None:
        if event == "ended":
            for pool in self.records.values():
                pool.visited.discard(lease)
        if lease.kind == "gang" and event in ("granted", "ended"):
            self.workers_changed()

    def end(self, id: str, problem: Problem | None) -> None:
        if pool := self.records.pop(id, None):
            pool.cleanup.close()
            if problem is not None:
                pool.owner.send("pool_lost", id=id, problem=problem)

    def workers_changed(self) -> None:
        if self.records and not self._offering:
            self._offering = True
            self.hub.loop.call_soon(self._offer_to_all)

    def _offer_to_all(self) -> None:
        self._offering = False
        self._offer(self.records.values())

    def _offer(self, pools: Iterable[PoolRecord]) -> None:
        """Tell them which workers they may use: those with the fewest actors first."""
        actors = Counter(self._hosts())
        usable = [address for address in self.hub.workers if self.hub.is_usable(address)]
        unfit = next(iter(self.hub.unfit.values()), None)
        exclusive = frozenset(filter(self._exclusion.is_fenced, self.hub.workers))
        for pool in pools:
            if pool.members is None:
                pool.fenced = exclusive.difference(*(gang.names for gang in pool.visited))
            free = [address for address in pool.members or usable if address not in pool.fenced]
            free.sort(key=actors.__getitem__)
            fenced = list(pool.fenced)
            pool.owner.send("pool_workers", id=pool.id, addresses=free, fenced=fenced, unfit=unfit)

    def busy(self) -> bool:
        return any(pool.backlog for pool in self.records.values())

    def demand(self) -> int:
        self._last_asked = time.monotonic()
        return max((pool.demand() for pool in self.records.values()), default=0)

    def needed_workers(self) -> Iterable[str]:
        for pool in self.records.values():
            if pool.size is not None or pool.backlog:
                yield from pool.addresses

    def report(self) -> list[dict[str, Any]]:
        return [
            {
                "id": pool.id,
                "name": pool.name,
                "owner": pool.owner.label,
                "size": pool.size,
                "actors": list(pool.addresses),
                "backlog": pool.backlog,
                "in_flight": pool.in_flight,
                "reason": pool.reason(),
            }
            for pool in self.records.values()
        ]
