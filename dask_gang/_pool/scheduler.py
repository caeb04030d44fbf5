"""What the scheduler knows of pools: enough to offer them workers, ask for more, and show them."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dask.typing import Key

from dask_gang._channel.messages import Ended, Problem, handles, to_problem
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask.futures import departed_worker_needed
from dask_gang._errors import InfeasibleError, LeaseLostError
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._hosting.processes.scheduler import in_processes
from dask_gang._hosting.scheduler import HostingService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._pool import messages
from dask_gang._text import amounts, plural, printable

#: An adaptive cluster asks for the demand every second by default. After this many seconds without
#: that question, the cluster no longer counts as adaptive.
_ADAPTIVE_SILENCE = 60


@dataclass(eq=False)
class PoolRecord:
    name: str
    owner: Peer
    size: int | None
    gang: Lease | None
    #: What the owner has last reported.
    state: messages.PoolState
    per_worker: int
    #: The workers that the pool may use, by name, since a name outlasts a restart. None means any.
    workers: frozenset[object] | None
    resources: Mapping[str, float]
    #: The live gangs in whose blocks the pool has been given items.
    used_in: set[Lease] = field(default_factory=set)
    #: The members of the other exclusive gangs.
    excluded: frozenset[str] = frozenset()

    def demand(self) -> int:
        if self.gang is not None or self.workers or not (self.size or self.state.backlog):
            return 0
        # Nothing is known of how long items take, so the demand doubles for as long as some have to
        # wait.
        actors = len(self.state.addresses)
        doubled = max(1, 2 * (actors - self.state.building), actors)
        return -(-(self.size or min(actors + self.state.backlog, doubled)) // self.per_worker)

    def reason(self) -> str | None:
        """What the pool waits for, as words that follow "it", or None."""
        state = self.state
        if state.building and (state.backlog or state.building == len(state.addresses)):
            return f"waits for the constructor of {plural(state.building, 'actor')}"
        if not state.backlog:
            return None
        if self.excluded and self.excluded.issuperset(state.addresses):
            return "waits for an exclusive gang to end"
        if state.addresses:
            return "waits for a free actor"
        needs = f" with {amounts(self.resources)}" if self.resources else ""
        return f"waits for {'one of its workers' if self.workers else 'a worker'}{needs} to join"

    def entry(self, silence: str) -> dict[str, object]:
        """The pool's row in the status.

        ``silence`` is empty unless the owner has stopped answering. That is then the reason for any
        wait, since the owner sends the items and fetches the large results.
        """
        return {
            "id": self.state.id,
            "name": self.name,
            "owner": self.owner.label,
            "size": self.size,
            "actors": list(self.state.addresses),
            "backlog": self.state.backlog,
            "in_flight": self.state.in_flight,
            "reason": f"waits for its owner, which {silence}" if silence else self.reason(),
        }


class PoolService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.pools: dict[str, PoolRecord] = {}
        self._offering = False
        self._last_asked = -math.inf
        self._hosting = hub.service(HostingService)
        self._exclusion = hub.service(ExclusionService)
        self._leases = hub.service(LeaseService)
        # This observer comes first, so that an owner hears of the end of the pool before that of
        # its actors.
        self._leases.observers.insert(0, self)

    @handles(messages.OpenPool)
    def _open(self, message: messages.OpenPool, peer: Peer) -> None:
        id, name, size = message.id, printable(message.name), message.size
        gang = None if message.gang is None else self._hosting.gang_of(name, message.gang)
        if message.needs_processes and not in_processes(gang):
            raise ValueError(f'{message.needs_processes} needs isolation="process"')
        candidates.check_resource_names(self.scheduler, message.resources)
        workers = None
        if message.workers is not None:
            addresses = candidates.resolve(self.scheduler, message.workers)
            workers = frozenset(self.scheduler.workers[address].name for address in addresses)
        state, per_worker = messages.PoolState(id), message.per_worker
        pool = PoolRecord(name, peer, size, gang, state, per_worker, workers, message.resources)
        if gang is not None:
            fit = self._fit_for(pool, map(str, gang.names))
            if (size or 1) > len(fit) * per_worker:
                members = plural(len(fit), "member")
                members += "" if len(fit) == len(gang.names) else " that it may use"
                raise InfeasibleError(f"{name} has size={size}, and its gang has {members}")
        elif workers is not None and not self._fit_for(pool, self.scheduler.workers):
            needs = amounts(message.resources)
            raise InfeasibleError(f"{name} needs {needs}, and none of its workers has that")
        self.pools[id] = pool
        self._offer([pool])

    def _fit_for(self, pool: PoolRecord, addresses: Iterable[str]) -> list[str]:
        fit = candidates.offering(self.scheduler, addresses, pool.resources)
        chosen = pool.workers
        return [a for a in fit if chosen is None or self.scheduler.workers[a].name in chosen]

    @handles(messages.AskForWorkers)
    def _offer_again(self, message: messages.AskForWorkers, peer: Peer) -> None:
        self._offer_soon()

    @handles(messages.PoolState)
    def _note_state(self, message: messages.PoolState, peer: Peer) -> None:
        if pool := self.pools.get(message.id):
            pool.state = message

    @handles(messages.PoolUsedInGang)
    def _note_gang(self, message: messages.PoolUsedInGang, peer: Peer) -> None:
        if (pool := self.pools.get(message.id)) and (lease := self._leases.held(message.gang)):
            pool.used_in.add(lease)
            if not pool.excluded.isdisjoint(lease.names):
                self._offer([pool])

    @handles(messages.ClosePool)
    def _close(self, message: messages.ClosePool, peer: Peer) -> None:
        self.pools.pop(message.id, None)

    @handles(messages.IsAdaptive)
    def _is_adaptive(self, message: messages.IsAdaptive, peer: Peer) -> bool:
        return time.monotonic() - self._last_asked < _ADAPTIVE_SILENCE

    @handles(messages.FindStranded)
    def _find_stranded(self, message: messages.FindStranded, peer: Peer) -> dict[Key, str]:
        found = {key: departed_worker_needed(self.scheduler, key) for key in message.keys}
        return {key: address for key, address in found.items() if address is not None}

    def lease_granted(self, lease: Lease) -> None:
        if lease.kind == "gang":
            self._offer_soon()

    def lease_ended(self, lease: Lease) -> None:
        if lease.kind == "gang":
            for pool in list(self.pools.values()):
                pool.used_in.discard(lease)
                if pool.gang is lease:
                    released = LeaseLostError(f"the gang of {pool.name} was released")
                    self._end(pool, lease.problem or to_problem(released))
            self._offer_soon()

    def _end(self, pool: PoolRecord, problem: Problem) -> None:
        del self.pools[pool.state.id]
        pool.owner.send(Ended(pool.state.id, problem))

    def _offer_soon(self) -> None:
        """Make one offer to each pool for all the changes in this turn of the loop."""
        if self.pools and not self._offering:
            self._offering = True
            self.hub.loop.call_soon(self._offer_to_all)

    def _offer_to_all(self) -> None:
        self._offering = False
        self._offer(self.pools.values())

    def _offer(self, pools: Iterable[PoolRecord]) -> None:
        """Tell ``pools`` which workers they may use: those with the fewest actors first."""
        actors = Counter(actor.worker.id for actor in self._hosting.actors())
        usable = [address for address in self.hub.workers if self.hub.is_usable(address)]
        unfit = next(iter(self.hub.unfit.values()), None)
        exclusive = frozenset(filter(self._exclusion.is_fenced, self.hub.workers))
        for pool in pools:
            if pool.gang is None:
                pool.excluded = exclusive.difference(*(gang.names for gang in pool.used_in))
                free = [address for address in usable if address not in pool.excluded]
            else:
                free = [str(name) for name in pool.gang.names]
            free = sorted(self._fit_for(pool, free), key=actors.__getitem__)
            pool.owner.send(messages.PoolWorkers(pool.state.id, free, list(pool.excluded), unfit))

    def worker_changed(self, address: str) -> None:
        self._offer_soon()

    def worker_lost(self, address: str, how: str) -> None:
        self._offer_soon()

    def client_left(self, peer: Peer) -> None:
        self.pools = {id: pool for id, pool in self.pools.items() if pool.owner is not peer}

    def reset(self, problem: Problem) -> None:
        for pool in list(self.pools.values()):
            self._end(pool, problem)

    def busy(self) -> bool:
        return any(pool.state.backlog for pool in self.pools.values())

    def demand(self) -> int:
        self._last_asked = time.monotonic()
        return max((pool.demand() for pool in self.pools.values()), default=0)

    def needed_workers(self) -> Iterable[str]:
        for pool in self.pools.values():
            if pool.size is not None or pool.state.backlog:
                yield from pool.state.addresses

    def report(self) -> dict[str, object]:
        silence = self._hosting.owners.silence
        return {"pools": [pool.entry(silence(pool.owner)) for pool in self.pools.values()]}
