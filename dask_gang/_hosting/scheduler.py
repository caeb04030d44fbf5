"""Relays the calls of hosts, and stops those whose owner, worker or lease is gone.

A host with a running call *occupies* its worker: if its lease ends, the worker goes to no other
gang until the call has stopped.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import cast

from dask.typing import Key

from dask_gang._channel.messages import Problem, Question, handles, to_problem
from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._channel.stream import Ping
from dask_gang._dask import children
from dask_gang._errors import (
    GangError,
    InfeasibleError,
    LeaseLostError,
    RankExitError,
    WaitTimeoutError,
    WorkerLostError,
)
from dask_gang._hosting import messages
from dask_gang._hosting.owners import Owners
from dask_gang._hosting.processes.messages import (
    AwaitExits,
    FetchesCode,
    Finishing,
    HostExited,
    LetFinish,
    Printed,
)
from dask_gang._hosting.processes.scheduler import IsolationService, in_processes
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._text import printable
from dask_gang._values.messages import Collect, Supply

#: For how many seconds a worker may take to say where its code is.
_STACK_PATIENCE = 3
_CODE = "its working_dir"


class Hosted:
    """What the scheduler knows of a host, until its thread has stopped or its worker is gone."""

    def __init__(self, id: str, label: str, worker: Peer, lease: Lease | None) -> None:
        self.id = id
        self.label = label
        self.worker = worker
        self.lease = lease
        #: How many calls are not yet answered.
        self.calls = 0
        #: Whether the host has been told to stop.
        self.stopping = False
        #: The large values that are on their way between the host and its owner, in words.
        self.transfers: list[str] = []
        #: While the host occupies its worker: the function that ends the occupation.
        self.vacate: Callable[[], None] | None = None

    @property
    def moving(self) -> str | None:
        """The oldest of the host's `transfers`, or None."""
        return next(iter(self.transfers), None)

    def rest(self) -> None:
        """Stop occupying the worker, which may go to the next gang, since the code is idle."""
        vacate, self.vacate = self.vacate, None
        if vacate is not None:
            vacate()

    def replied(self, message: messages.Replies) -> None:
        """Hook: some calls have ended. It is not called once the host is `stopping`."""

    def stopped(self) -> None:
        """Hook: the host's thread has ended, or its worker is gone."""

    def exited(self, message: HostExited) -> None:
        """Hook: the host's process has ended unasked, or did not start. It still needs a stop."""

    def lose(self, problem: Problem) -> None:
        """Hook: the host's worker or the whole cluster is going away."""

    async def wait_for_inputs(self, keys: Sequence[Key]) -> bytes | None:
        """Wait for the inputs of the running call. Return a failed one's pickled error, or None."""
        raise NotImplementedError


class HostedActor(Hosted):
    def __init__(self, id: str, label: str, worker: Peer, lease: Lease | None, owner: Peer) -> None:
        super().__init__(id, label, worker, lease)
        self.owner = owner
        #: Calls that are held back until it is clear whether an adaptive cluster retires the
        #: worker.
        self.deferred: list[messages.RunCall] = []
        #: Whether the owner may be sending calls on a link. That counts as one more in `calls`.
        self.linked = False
        self.is_isolated = False
        #: Whether the actor's process has been told that it may end as a script does.
        self.may_finish = False
        self.has_stopped = asyncio.Event()

    def replied(self, message: messages.Replies) -> None:
        self.owner.send(message)
        if not self.calls:
            self.rest()

    def stopped(self) -> None:
        self.lose(to_problem(GangError(f"{self.label} has stopped")))
        self.owner.send(messages.HostStopped(self.id))
        self.has_stopped.set()

    def exited(self, message: HostExited) -> None:
        kind = RankExitError if message.overdue is None else WaitTimeoutError
        self.lose(to_problem(kind(message.text)), message.returncode, message.overdue)

    def lose(
        self, problem: Problem | None, returncode: int | None = None, overdue: int | None = None
    ) -> None:
        """Tell the actor to stop and, if there is a ``problem``, tell its owner."""
        if not self.stopping:
            self.stopping = True
            self.worker.send(messages.StopHost(self.id))
            self.calls -= len(self.deferred)
            self.deferred.clear()
            if problem is not None:
                delivered = self.calls - self.linked
                lost = messages.ActorLost(self.id, problem, delivered, returncode, overdue)
                self.owner.send(lost)

    async def wait_for_inputs(self, keys: Sequence[Key]) -> bytes | None:
        return await self.owner.ask(messages.AwaitInputs(self.id, keys))


class HostingService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.hosts: dict[str, Hosted] = {}
        #: A callback for what child processes print. It gets the lease, the child's mark (the
        #: prefix of its lines, such as "rank 0") and the lines.
        self.on_output: Callable[[Lease, str, Sequence[str]], object] | None = None
        self._leases = hub.service(LeaseService)
        self.owners = Owners(hub)
        self._leases.observers.extend([self.owners, self])
        self._leases.recovery.residents.append(self._actors_on)

    def actors(self) -> list[HostedActor]:
        return [host for host in self.hosts.values() if isinstance(host, HostedActor)]

    def _actors_on(self, address: str) -> list[str]:
        return [one.label for one in self.actors() if one.worker.id == address and not one.stopping]

    def gang_of(self, label: str, gang: str) -> Lease:
        """The lease of the gang in which ``label`` is to start."""
        if (lease := self._leases.enclosing(gang)) is None:
            raise LeaseLostError(f"cannot start {label}: its gang has been released")
        return lease

    def count_call(self, host: Hosted, what: str) -> None:
        """Count a call that is about to be sent. The host occupies its worker until it rests."""
        self._occupy(host, what)
        host.calls += 1

    def _occupy(self, host: Hosted, what: str) -> None:
        if host.vacate is None and host.lease is not None:
            host.vacate = self._leases.occupy(host.lease, host.worker.id, what)

    async def stack_of(self, host: Hosted) -> str:
        """The stack of the host's code as text, or why the worker cannot give it."""
        return await self.ask_for_stack(host.worker, messages.GetStack(host.id))

    async def ask_for_stack(self, worker: Peer, question: Question[str]) -> str:
        try:
            return await asyncio.wait_for(worker.ask(question), _STACK_PATIENCE)
        except asyncio.TimeoutError:
            return "  Its worker does not answer: it is frozen, or native code holds its GIL.\n"
        except GangError as error:
            return f"  Its worker does not answer: {error}\n"

    # From owners

    @handles(messages.OpenActor)
    def _open(self, message: messages.OpenActor, peer: Peer) -> None:
        label, address = printable(message.label), message.address
        try:
            if address in self.hub.unfit:
                raise GangError(self.hub.unfit[address])
            refusal = f"cannot start {label}: worker {printable(address)} is not"
            if address not in self.hub.workers:
                raise WorkerLostError(f"{refusal} in the cluster")
            lease = None if message.gang is None else self.gang_of(label, message.gang)
            if lease is not None and address not in lease.names:
                raise InfeasibleError(f"{refusal} a member of its gang")
        except GangError as error:
            peer.send(messages.ActorLost(message.id, to_problem(error), delivered=0))
            peer.send(messages.HostStopped(message.id))
        else:
            worker, message.label = self.hub.workers[address], label
            actor = self.hosts[message.id] = HostedActor(message.id, label, worker, lease, peer)
            self.owners.add(peer, actor)
            isolation = self.hub.service(IsolationService)
            if message.isolation == "process" or (
                message.isolation is None and in_processes(lease)
            ):
                actor.is_isolated = True
                worker.send(isolation.for_actor(message, lease, peer))
            else:
                message.job = peer.job
            worker.send(message)

    @handles(messages.RunCall)
    def _call(self, message: messages.RunCall, peer: Peer) -> None:
        if actor := self._live_actor(message.id):
            self.count_call(actor, f"a call of {actor.label}")
            if actor.deferred or actor.worker.id in self.hub.surplus:
                actor.deferred.append(message)
            else:
                actor.worker.send(message)

    @handles(messages.ActorBusy)
    async def _busy(self, message: messages.ActorBusy, peer: Peer) -> None:
        if actor := self._live_actor(message.id):
            actor.linked = True
            self.count_call(actor, f"a call of {actor.label}")
            while actor.worker.id in self.hub.surplus and not actor.stopping:
                await asyncio.sleep(0.05)
            if actor.calls > 1:  # A call on the link must not overtake one that was relayed.
                await actor.worker.ask(Ping())
        # `ActorLost` has told the owner why, so this error only has to keep the calls from being
        # sent.
        if actor is None or actor.stopping:
            raise GangError("the actor has ended")

    @handles(messages.ActorIdle)
    def _idle(self, message: messages.ActorIdle, peer: Peer) -> None:
        if (actor := self._live_actor(message.id)) and actor.linked:
            # Calls that were relayed may have been answered on the link.
            actor.linked, actor.calls = False, 0
            self.hub.touch()
            actor.rest()

    @handles(messages.LinkBroke)
    async def _link_broke(self, message: messages.LinkBroke, peer: Peer) -> None:
        if actor := self._live_actor(message.id):
            # If the worker has died, that is the cause to name, and `worker_lost` does so.
            with suppress(GangError):
                await actor.worker.ask(Ping())
                worker = self.hub.describe_worker(actor.worker.id)
                text = f"the connection to worker {worker}, which hosted {actor.label}, broke"
                actor.lose(to_problem(WorkerLostError(text)))

    @handles(messages.SkipCall)
    def _skip(self, message: messages.SkipCall, peer: Peer) -> None:
        if actor := self._live_actor(message.id):
            actor.worker.send(message)

    @handles(messages.StopHost)
    def _close(self, message: messages.StopHost, peer: Peer) -> None:
        if actor := self._live_actor(message.id):
            self._let_finish(actor)
            actor.lose(None)

    def _let_finish(self, actor: HostedActor) -> None:
        """Let an actor's process end as a script does, and occupy its worker meanwhile.

        Call this before an actor is stopped without an error.
        """
        if actor.is_isolated and not actor.stopping:
            actor.may_finish = True
            if actor.calls == actor.linked:
                actor.rest()  # An idle link counts as a call for a moment, and would be shown.
            self._occupy(actor, f"the exit of {actor.label}")
            actor.worker.send(LetFinish(actor.id))

    @handles(AwaitExits)
    async def _await_exits(self, message: AwaitExits, peer: Peer) -> list[str]:
        isolation, gang = self.hub.service(IsolationService), self._leases.leases.get(message.gang)
        if gang is None or isolation.is_outlasted(gang):
            return []

        exits = isolation.exits_of(gang)
        actors = [one for one in self.actors() if one.lease is gang and one.may_finish]

        async def ended_on(worker: Peer) -> None:
            if worker.id in exits:
                await asyncio.wait([exits[worker.id]])
            for actor in actors:
                if actor.worker is worker:
                    await actor.has_stopped.wait()

        workers = [self.hub.workers[one] for one in gang.names if one in self.hub.workers]
        waits = (one.while_it_answers(ended_on(one), message.patience) for one in workers)
        ended = await asyncio.gather(*waits)
        return [one.id for one, has_ended in zip(workers, ended, strict=True) if not has_ended]

    def _live_actor(self, id: str) -> HostedActor | None:
        actor = self.hosts.get(id)
        return actor if isinstance(actor, HostedActor) and not actor.stopping else None

    # From workers

    @handles(messages.Replies)
    def _replies(self, message: messages.Replies, peer: Peer) -> None:
        if (host := self.hosts.get(message.id)) and not host.stopping:
            host.calls -= len(message.replies)
            self.hub.touch()
            host.replied(message)

    @handles(messages.FindInputs)
    async def _find_inputs(
        self, message: messages.FindInputs, peer: Peer
    ) -> tuple[bytes | None, Mapping[Key, Sequence[str]], Sequence[int]]:
        if (host := self.hosts.get(message.id)) is None or host.stopping:
            raise GangError("the call was cancelled")
        failure = await host.wait_for_inputs(message.keys)
        sizes = children.sizes_of(self.scheduler, message.keys)
        return failure, self.scheduler.get_who_has(message.keys), sizes

    @handles(Supply)
    def _supply(self, message: Supply, peer: Peer) -> Awaitable[object]:
        return self._ask_owner(message, "its arguments or checkpoint")

    @handles(Collect)
    def _collect(self, message: Collect, peer: Peer) -> Awaitable[object]:
        return self._ask_owner(message, "its result or checkpoint")

    async def _ask_owner(self, message: Supply | Collect, what: str) -> object:
        # A trainer's rank is a Dask task and has no host here, so its id starts with its turn's.
        turn = self._leases.held(message.id.partition("/")[0])
        if turn is not None and turn.kind == "turn" and turn.peer is not None:
            return await turn.peer.ask(cast("Question[object]", message))
        if (host := self.hosts.get(message.id)) is None or host.stopping:
            raise GangError("the call was cancelled")
        owner: Party | Lease
        if isinstance(host, HostedActor):
            owner = host.owner
        else:
            assert host.lease is not None
            owner, message.id = host.lease, host.lease.id
        answer = owner.ask(cast("Question[object]", message))
        if host.lease is not None:
            host.lease.wait_for_owner(answer)
        host.transfers.append(what)
        try:
            return await answer
        finally:
            host.transfers.remove(what)

    @handles(HostExited)
    def _exited(self, message: HostExited, peer: Peer) -> None:
        if host := self.hosts.get(message.id):
            host.exited(message)

    @handles(Finishing)
    def _finishing(self, message: Finishing, peer: Peer) -> None:
        if isinstance(actor := self.hosts.get(message.id), HostedActor):
            actor.owner.send(message)

    @handles(FetchesCode)
    def _fetches_code(self, message: FetchesCode, peer: Peer) -> None:
        if (host := self.hosts.get(message.id)) and message.is_waiting:
            host.transfers.append(_CODE)
        elif host and _CODE in host.transfers:
            host.transfers.remove(_CODE)

    @handles(Printed)
    def _printed(self, message: Printed, peer: Peer) -> None:
        if isinstance(actor := self.hosts.get(message.id), HostedActor):
            actor.owner.send(message)
            lease = actor.lease
        elif lease := self._leases.leases.get(message.id):
            lease.tell(message)
        if lease is not None and self.on_output is not None:
            self.on_output(lease, message.mark, message.lines)

    @handles(messages.HostStopped)
    def _stopped(self, message: messages.HostStopped, peer: Peer) -> None:
        if host := self.hosts.pop(message.id, None):
            self.hub.touch()
            if isinstance(host, HostedActor):
                self.owners.discard(host.owner, host)
            host.stopped()
            host.rest()

    # Hooks

    def describe_lease(self, lease: Lease) -> str:
        if lease.open_questions:
            for actor in self.actors():
                if actor.lease is lease and actor.moving:
                    return f"{actor.label} waits for the transfer of {actor.moving}"
        return ""

    def lease_ended(self, lease: Lease) -> None:
        if lease.on_workers:
            for actor in self.actors():
                if actor.lease is lease:
                    if not lease.life.aborted:
                        self._let_finish(actor)
                    elif actor.may_finish:
                        actor.worker.send(messages.StopHost(actor.id))
                    released = LeaseLostError(f"the gang of {actor.label} was released")
                    actor.lose(lease.problem or to_problem(released))

    def client_left(self, peer: Peer) -> None:
        for actor in self.actors():
            if actor.owner is peer:
                actor.lose(None)

    def worker_changed(self, address: str) -> None:
        if address not in self.hub.surplus:
            for actor in self.actors():
                while actor.worker.id == address and actor.deferred:
                    actor.worker.send(actor.deferred.pop(0))

    def worker_lost(self, address: str, how: str) -> None:
        worker = self.hub.describe_worker(address)
        for host in [host for host in self.hosts.values() if host.worker.id == address]:
            error = WorkerLostError(f"worker {worker}, which hosted {host.label}, {how}")
            host.lose(to_problem(error))
            if host.worker.problem:  # A worker that is only retiring says when it has stopped.
                self._stopped(messages.HostStopped(host.id), host.worker)

    def reset(self, problem: Problem) -> None:
        for host in list(self.hosts.values()):
            host.lose(problem)

    def busy(self) -> bool:
        return bool(self.needed_workers())

    def demand(self) -> int:
        return len(self.needed_workers())

    def needed_workers(self) -> set[str]:
        return {host.worker.id for host in self.hosts.values() if host.calls}
