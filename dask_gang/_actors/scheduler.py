"""Relays the calls of actors, and ends those whose client, worker or gang is gone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask.typing import Key

from dask_gang._actors.gangs import follow_gang
from dask_gang._actors.pools import Pools
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._channel.stream import Problem, to_problem
from dask_gang._errors import GangError, InfeasibleError, WorkerLostError
from dask_gang._locks.record import Record as Lease
from dask_gang._text import printable


@dataclass(eq=False)
class Record:
    """An actor, until its thread has stopped or its worker is gone."""

    id: str
    label: str
    owner: Peer
    host: Peer
    #: Calls that are not yet answered.
    calls: int = 0
    #: The last of them, which wait to see whether an adaptive cluster retires the worker.
    deferred: list[tuple[bytes, Sequence[Key]]] = field(default_factory=list)
    #: Whether it was told to stop.
    ending: bool = False
    lease: Lease | None = None
    #: While a gang's actor has calls: lets its worker go to the next gang.
    vacate: Callable[[], None] | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)

    def rest(self) -> None:
        vacate, self.vacate = self.vacate, None
        if vacate is not None:
            vacate()


class ActorService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.actors: dict[str, Record] = {}
        self.pools = Pools(hub, lambda: (actor.host.id for actor in self.actors.values()))
        handlers: dict[str, Callable[..., Any]] = {
            "actor_open": self._open,
            "actor_call": self._call,
            "actor_skip": self._skip,
            "actor_close": self._close,
            "actor_replies": self._replies,
            "actor_inputs": self._inputs,
            "actor_stopped": self._stopped,
        }
        hub.handlers.update(handlers)

    # From clients

    def _open(self, peer: Peer, id: str, address: str, label: str, gang: str | None) -> None:
        label = printable(label)
        try:
            actor = Record(id, label, peer, self._host(address, label))
            if gang is not None:
                self._join(actor, gang)
        except GangError as error:
            peer.send("actor_lost", id=id, problem=to_problem(error), delivered=0)
        else:
            self.actors[id] = actor
            actor.host.send("actor_open", id=id, label=label, gang=gang)

    def _host(self, address: str, label: str) -> Peer:
        if address in self.hub.unfit:
            raise GangError(self.hub.unfit[address])
        if address not in self.hub.workers:
            raise WorkerLostError(
                f"cannot start {label}: worker {printable(address)} is not in the cluster"
            )
        return self.hub.workers[address]

    def _join(self, actor: Record, gang: str) -> None:
        ended = partial(self._end, actor)
        actor.lease = follow_gang(self.hub, gang, actor.label, actor.cleanup, ended)
        if actor.host.id not in actor.lease.names:
            actor.cleanup.close()
            raise InfeasibleError(
                f"cannot start {actor.label}: worker {actor.host.id} is not a member of its gang"
            )

    def _call(self, peer: Peer, id: str, data: bytes, keys: Sequence[Key]) -> None:
        if actor := self._live(id):
            if not actor.calls and actor.lease is not None:
                actor.vacate = actor.lease.occupy(actor.host.id, f"a call of {actor.label}")
            actor.calls += 1
            if actor.deferred or actor.host.id in self.hub.surplus:
                actor.deferred.append((data, keys))
            else:
                actor.host.send("actor_call", id=id, data=data, keys=keys)

    def _skip(self, peer: Peer, id: str, number: int) -> None:
        if actor := self._live(id):
            actor.host.send("actor_skip", id=id, number=number)

    def _close(self, peer: Peer, id: str) -> None:
        if actor := self._live(id):
            self._end(actor, None)

    # From workers

    def _replies(self, peer: Peer, id: str, replies: Sequence[tuple[bool, bytes]]) -> None:
        if actor := self._live(id):
            actor.calls -= len(replies)
            actor.owner.send("actor_replies", id=id, replies=replies)
            if not actor.calls:
                self.hub.touch()
                actor.rest()

    async def _inputs(self, peer: Peer, id: str, keys: Sequence[Key]) -> Any:
        """Once the futures of the running call are done: why one has no value, and their homes."""
        if not (actor := self._live(id)):
            raise GangError("the actor has ended")
        failure = await actor.owner.ask("actor_inputs", id=id)
        return failure, self.scheduler.get_who_has(keys)

    def _stopped(self, peer: Peer, id: str) -> None:
        if actor := self.actors.pop(id, None):
            actor.cleanup.close()
            actor.rest()
            actor.owner.send("actor_stopped", id=id)

    def _live(self, id: str) -> Record | None:
        actor = self.actors.get(id)
        return None if actor is None or actor.ending else actor

    def _end(self, actor: Record, problem: Problem | None) -> None:
        """Tell the actor to stop and, given a ``problem``, its owner why."""
        if not actor.ending:
            actor.ending = True
            actor.host.send("actor_close", id=actor.id)
            actor.calls -= len(actor.deferred)
            actor.deferred.clear()
            if problem is not None:
                actor.owner.send("actor_lost", id=actor.id, problem=problem, delivered=actor.calls)

    # Hooks

    def client_left(self, peer: Peer) -> None:
        for actor in self.actors.values():
            if actor.owner is peer:
                self._end(actor, None)
        for pool in [pool for pool in self.pools.records.values() if pool.owner is peer]:
            self.pools.end(pool.id, None)

    def worker_changed(self, address: str) -> None:
        if address not in self.hub.surplus:
            for actor in self.actors.values():
                if actor.deferred and actor.host.id == address:
                    for data, keys in actor.deferred:
                        actor.host.send("actor_call", id=actor.id, data=data, keys=keys)
                    actor.deferred.clear()
        self.pools.workers_changed()

    def worker_lost(self, address: str, how: str) -> None:
        for actor in [actor for actor in self.actors.values() if actor.host.id == address]:
            worker = self.hub.describe_worker(address)
            error = WorkerLostError(f"worker {worker}, which hosted {actor.label}, {how}")
            self._end(actor, to_problem(error))
            if actor.host.problem:  # One that is retiring can still say when it has stopped.
                self._stopped(actor.host, actor.id)
        self.pools.workers_changed()

    def reset(self, problem: Problem) -> None:
        for id in list(self.pools.records):
            self.pools.end(id, problem)
        for actor in self.actors.values():
            self._end(actor, problem)

    def busy(self) -> bool:
        return bool(self._working()) or self.pools.busy()

    def demand(self) -> int:
        return max(len(self._working()), self.pools.demand())

    def needed_workers(self) -> Iterable[str]:
        return self._working().union(self.pools.needed_workers())

    def report(self) -> dict[str, Any]:
        return {"pools": self.pools.report()}

    def _working(self) -> set[str]:
        return {actor.host.id for actor in self.actors.values() if actor.calls}
