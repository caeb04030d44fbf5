"""Puts ranks and actors into children, and ends a gang's processes with it."""

from __future__ import annotations

import math

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._code.messages import Code
from dask_gang._hosting.messages import OpenActor
from dask_gang._hosting.processes import messages
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import settings
from dask_gang._spec import DEFAULTS, GangSpec, code_digest, variables


class IsolationService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        #: What each worker has last said of its children.
        self._listed: dict[str, messages.ProcessList] = {}
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self)
        # A process has to be gone before its worker would be restarted for it.
        own, drain = settings.PROCESSES_GRACE.get(), self._leases.recovery.grace
        self._grace = min(
            math.inf if own is None else own, math.inf if drain is None else drain / 2
        )
        #: The gangs that have had processes.
        self._gangs: set[Lease] = set()
        #: For each lease whose ranks are in processes, the gang that keeps those.
        self._users: dict[Lease, Lease] = {}

    def for_rank(
        self, id: str, label: str, lease: Lease, address: str, index: int, program: bool = False
    ) -> messages.Isolate:
        """What puts a rank of a run or turn in the process that its gang has for that index.

        A ``program`` replaces its process, so it gets one of its own.
        """
        gang = lease.own_gang
        if gang is not None:
            if lease not in self._users:
                lease.tell(messages.Printing(lease.id, True))
            self._users[lease] = gang
            self._gangs.add(gang)
        env, ranks = variables(spec_around(lease)), spec_around(lease)["ranks_per_worker"]
        kept_by = None if gang is None or program else gang.id
        if (share := lease.share(address)) is not None and lease.kind != "turn":
            share = share._replace(threads=max(share.threads // ranks, 1))
        mark = "driver" if lease.kind == "driver" else f"rank {index}"
        isolate = messages.Isolate(
            id, label, env, self._grace, lease.id, mark, kept_by, index, program, share
        )
        isolate.code = _code_of(gang)
        if lease.job is not None:
            isolate.job = lease.job.id
        elif (
            owner := lease.peer or (gang.peer if gang else None)
        ) is not None and owner.job is not None:
            _log_for(owner, isolate)
        return isolate

    def for_actor(self, actor: OpenActor, gang: Lease | None, owner: Peer) -> messages.Isolate:
        env = {**variables(spec_around(gang)), **(actor.env or {})}
        mark = f"{actor.label.removeprefix('an actor of ')} on {actor.address}"
        isolate = messages.Isolate(actor.id, actor.label, env, self._grace, actor.id, mark)
        isolate.share = None if gang is None else gang.share(actor.address)
        isolate.code = _code_of(gang and gang.own_gang)
        if actor.code is not None:
            isolate.code = Code(actor.code[0], owner.id, actor.code[1])
        if owner.job is not None:
            _log_for(owner, isolate)
        return isolate

    def _end_processes(self, gang: Lease) -> None:
        for address in gang.names:
            if isinstance(address, str) and (worker := self.hub.workers.get(address)):
                worker.send(messages.EndProcesses(gang.id))

    @handles(messages.ProcessLost)
    def _process_lost(self, message: messages.ProcessLost, peer: Peer) -> None:
        """Ranks of which only some have their state would disagree, so all start afresh."""
        if gang := self._leases.held(message.gang):
            self._end_processes(gang)

    @handles(messages.ProcessList)
    def _list(self, message: messages.ProcessList, peer: Peer) -> None:
        self._listed[peer.id] = message

    def lease_ended(self, lease: Lease) -> None:
        if lease in self._gangs:
            self._end_processes(lease)

    def lease_freed(self, lease: Lease) -> None:
        self._gangs.discard(lease)
        if (gang := self._users.pop(lease, None)) is not None:
            lease.tell(messages.Printing(lease.id, False))
            # A trainer's task travels on Dask's stream, so it may arrive after its gang's end.
            if gang is not lease and not gang.held:
                self._end_processes(gang)

    def report(self) -> dict[str, object]:
        rows = [
            {"worker": address, "label": label, "pid": pid, "memory": memory}
            for address, listed in self._listed.items()
            for label, pid, memory in listed.rows
        ]
        return {"processes": rows}

    def worker_lost(self, address: str, how: str) -> None:
        if address not in self.hub.workers:
            self._listed.pop(address, None)


def _code_of(gang: Lease | None) -> Code | None:
    if gang is None or gang.peer is None or (digest := code_digest(gang.spec)) is None:
        return None
    return Code(digest, gang.peer.id, gang.id)


def _log_for(owner: Party, isolate: messages.Isolate) -> None:
    """By way of the job's own process that owns it, the output would be thinned."""
    isolate.job, isolate.is_shown = owner.job, False


def spec_around(lease: Lease | None) -> GangSpec:
    """The spec of the gang that a lease is, or is in."""
    gang = lease and lease.own_gang
    return DEFAULTS if gang is None else gang.spec


def in_processes(lease: Lease | None) -> bool:
    return spec_around(lease)["isolation"] == "process"
