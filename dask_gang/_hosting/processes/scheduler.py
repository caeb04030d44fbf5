"""Puts ranks and actors into children, and ends a gang's processes with it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping, Sequence

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._code.messages import Code
from dask_gang._hosting.messages import OpenActor
from dask_gang._hosting.processes import messages
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._leases.share import Share
from dask_gang._runtime import settings
from dask_gang._spec import DEFAULTS, GangSpec, code_digest, variables

#: For how many different ``env`` the scheduler remembers which libraries their children use.
_REMEMBERED = 16


class IsolationService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        #: The latest list of its children from each worker.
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
        #: For each released gang that drains, the answers that tell when its processes have ended.
        self._exits: dict[Lease, dict[str, asyncio.Future[messages.FailedExit | None]]] = {}
        #: For each gang whose processes were replaced, the cause of the latest replacement.
        self.losses: dict[Lease, str] = {}
        self._libraries: dict[object, Sequence[str]] = {}

    def for_rank(
        self, id: str, label: str, lease: Lease, address: str, index: int, program: bool = False
    ) -> messages.Isolate:
        """The message that puts a rank of a run or turn in its gang's process for that index.

        A ``program`` replaces its process, so it gets one of its own.
        """
        gang = lease.own_gang
        if gang is not None:
            for listener in {lease, gang}:
                if listener not in self._users and listener not in self._gangs:
                    listener.tell(messages.Printing(listener.id, True))
            self._users[lease] = gang
            self._gangs.add(gang)
        env, share = variables(spec_around(lease)), _share_of_rank(lease, address)
        kept_by = None if gang is None or program else gang.id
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

    def exits_of(self, gang: Lease) -> Mapping[str, asyncio.Future[messages.FailedExit | None]]:
        """For each member of a just released gang, a future of its processes' exit and failure."""
        return self._exits.get(gang, {})

    def is_outlasted(self, gang: Lease) -> bool:
        """Whether a run or a training goes on in the processes of this released gang."""
        return any(user.held for user, used in self._users.items() if used is gang)

    def _end_processes(
        self, gang: Lease, is_orderly: bool
    ) -> dict[str, asyncio.Future[messages.FailedExit | None]]:
        answers = {}
        for address in gang.names:
            if isinstance(address, str) and (worker := self.hub.workers.get(address)):
                answers[address] = worker.ask(messages.EndProcesses(gang.id, is_orderly))
                answers[address].add_done_callback(asyncio.Future.exception)
        return answers

    @handles(messages.LibrariesUsed)
    def _libraries_used(self, message: messages.LibrariesUsed, peer: Peer) -> None:
        self._libraries.pop(key := frozenset(message.env.items()), None)
        self._libraries[key] = message.libraries
        if len(self._libraries) > _REMEMBERED:
            del self._libraries[next(iter(self._libraries))]

    @handles(messages.ProcessLost)
    def _process_lost(self, message: messages.ProcessLost, peer: Peer) -> None:
        """End all the gang's processes. Ranks would disagree if only some had ``rank.state``."""
        if gang := self._leases.held(message.gang):
            self.losses[gang] = message.cause
            self._end_processes(gang, is_orderly=True)

    @handles(messages.ProcessList)
    def _list(self, message: messages.ProcessList, peer: Peer) -> None:
        self._listed[peer.id] = message

    def lease_granted(self, lease: Lease) -> None:
        """Have the members start their templates now, while they load libraries and data."""
        if lease.kind == "gang" and in_processes(lease):
            env = variables(lease.spec)
            libraries = self._libraries.get(frozenset(env.items()), ())
            for address in lease.names:
                if worker := self.hub.workers.get(address):
                    worker.send(messages.WarmUp(env, _share_of_rank(lease, address), libraries))

    def lease_ended(self, lease: Lease) -> None:
        if lease not in self._gangs:
            return
        answers = self._end_processes(lease, is_orderly=not lease.life.aborted)
        if not lease.life.aborted:
            self._exits[lease] = answers
            for address, answer in answers.items():
                vacate = self._leases.occupy(lease, address, "the exit of its processes")
                answer.add_done_callback(lambda _, vacate=vacate: vacate())  # type: ignore[misc]

    def outcome_changed(self, lease: Lease) -> None:
        """A job that is cancelled while its processes end does not wait for them."""
        if lease in self._exits and lease.job is not None and lease.job.has_ended:
            self._end_processes(lease, is_orderly=False)

    def lease_freed(self, lease: Lease) -> None:
        if lease in self._gangs or lease in self._users:
            lease.tell(messages.Printing(lease.id, False))
        self._gangs.discard(lease)
        self.losses.pop(lease, None)
        if not all(answer.done() for answer in self._exits.pop(lease, {}).values()):
            # The lease was forced to give up its workers.
            self._end_processes(lease, is_orderly=False)
        # A trainer's task travels on Dask's stream, so it may arrive after its gang's end.
        if (gang := self._users.pop(lease, lease)) is not lease and not gang.held:
            self._end_processes(gang, is_orderly=not gang.life.aborted)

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


def _share_of_rank(lease: Lease, address: str) -> Share | None:
    if (share := lease.share(address)) is None or lease.kind == "turn":
        return share
    return share._replace(threads=max(share.threads // spec_around(lease)["ranks_per_worker"], 1))


def _code_of(gang: Lease | None) -> Code | None:
    if gang is None or gang.peer is None or (digest := code_digest(gang.spec)) is None:
        return None
    return Code(digest, gang.peer.id, gang.id)


def _log_for(owner: Party, isolate: messages.Isolate) -> None:
    """Send the output of a child whose owner runs in a job straight to that job's log.

    Passing it through the owner's process would drop lines, at the rate limit of `output`.
    """
    isolate.job, isolate.is_shown = owner.job, False


def spec_around(lease: Lease | None) -> GangSpec:
    """The spec of the gang that a lease is, or is in."""
    gang = lease and lease.own_gang
    return DEFAULTS if gang is None else gang.spec


def in_processes(lease: Lease | None) -> bool:
    return spec_around(lease)["isolation"] == "process"
