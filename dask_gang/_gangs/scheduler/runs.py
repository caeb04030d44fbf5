"""Starts the ranks of ``gang.run``, lets them meet in collectives, and ends them as one."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import cast

from dask.typing import Key

from dask_gang._channel.messages import Ended, Problem, handles, to_problem
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._errors import GangError, LeaseLostError, RankExitError
from dask_gang._gangs import messages
from dask_gang._gangs.scheduler import candidates, sharing
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.pace import Late
from dask_gang._gangs.scheduler.watch import Watch
from dask_gang._hosting.isolation import THREADS
from dask_gang._hosting.messages import Replies, Reply, RunCall, StopHost
from dask_gang._hosting.processes.messages import HostExited
from dask_gang._hosting.processes.scheduler import IsolationService
from dask_gang._hosting.scheduler import Hosted, HostingService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.messages import Preempting
from dask_gang._leases.requests import handles_request
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import payload
from dask_gang._text import listing

#: For how many seconds a rank that leaves ``torch_group()`` keeps its sockets open for its peers.
_LINGER = 5


class _Run:
    """The ranks of one lease of the kind "run"."""

    #: It exists once the ranks have started.
    watch: Watch

    def __init__(self, hub: Hub, lease: Lease, request: messages.Run) -> None:
        self.hub = hub
        self.lease = lease
        #: The address of each rank.
        self.members: Sequence[str] = lease.names
        #: The ranks that have not returned, by index.
        self.running: dict[int, _Rank] = {}
        #: The collective that each waiting rank is in.
        self.meeting: dict[int, messages.Waiting] = {}
        #: How many collectives each rank is known to have finished.
        self._finished = defaultdict[int, int](int)
        #: The id of its ranks' connections, or None once a later run must not use those.
        self.mesh: str | None = None
        self._leases = hub.service(LeaseService)
        self._request: messages.Run | None = request
        #: The ranks that have left ``torch_group()`` before the others, and when the last does.
        self._left_torch: set[int] = set()
        self._all_left_torch = asyncio.Event()
        #: What peers are told, if it is more than that the run has ended.
        self._cause: Problem | None = None
        #: The first rank whose process has ended unasked, and the error that says so.
        self._exit: tuple[int, Reply] | None = None

    def start(self, mesh: str) -> None:
        self.mesh = mesh
        request, self._request = self._request, None  # Its pickle may be large.
        assert request is not None
        hosting, lease = self.hub.service(HostingService), self.lease
        gang = None if lease.gang is None else lease.gang.id
        isolating = self.hub.service(IsolationService)
        kind, _, each = isolating.of(lease)
        shares = sharing.by_member(request.datasets, lease.names)
        self.members = [address for address in lease.names for _ in range(each)]
        for index, address in enumerate(self.members):
            rank = self.running[index] = _Rank(self, index, self.hub.workers[address])
            hosting.hosts[rank.id] = rank
            hosting.count_call(rank, rank.label)
            if kind == "process" or request.program:
                place = lease, address, index, request.program
                rank.worker.send(isolating.for_rank(rank.id, rank.label, *place))
            share = (
                _divide(shares[address], index % each, each),
                request.attempt,
                request.stall_timeout,
            )
            rank.worker.send(
                messages.OpenRank(
                    lease.id,
                    index,
                    self.members,
                    rank.label,
                    gang,
                    *share,
                    lease.share(address),
                    lease.preempted,
                    mesh,
                )
            )
            rank.worker.send(RunCall(rank.id, request.data, request.keys))
        self.watch = Watch(self, request)
        self.hub.touch()

    def stop(self) -> None:
        """Tell the ranks that still run. Their answers show that their workers are alive."""
        if self._request is None:
            self.watch.stop()
        cause = self._cause or self._leases.aborts.get(self.lease.id)
        for rank in self.running.values():
            rank.stopping = True
            probe = rank.worker.ask(StopHost(rank.id, cause))
            probe.add_done_callback(asyncio.Future.exception)
            self.lease.probes += (probe,)

    def waits(self, index: int, message: messages.Waiting) -> None:
        self.meeting[index] = message
        self.watch.heard(index)
        # Another rank may not yet have said that it has left the collective before.
        together = [one for one in self.meeting.values() if one.number == message.number]
        if any(one.call != message.call for one in together):
            self._fail(f"the ranks called different collectives: {self._calls()}")
        elif isinstance(message, messages.Meet) and len(together) == len(self.members):
            values = [cast("messages.Meet", self.meeting[i]).value for i in range(len(together))]
            for rank in self.running.values():
                self.left(rank.index, messages.Left(rank.id, message.number))
                rank.worker.send(messages.Met(rank.id, values))
        else:
            self._check_nobody_left()

    def left(self, index: int, message: messages.Left) -> None:
        self.meeting.pop(index, None)
        self._finished[index] = message.count
        self.watch.heard(index)
        if message.broken:
            self.mesh = None

    async def leave_torch(self, index: int) -> bool:
        all_left = self._all_left_torch
        self._left_torch.add(index)
        if len(self._left_torch) == len(self.members):
            all_left.set()
            self._left_torch, self._all_left_torch = set(), asyncio.Event()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(all_left.wait(), _LINGER)
        return all_left.is_set()

    def replied(self, index: int, reply: Reply) -> None:
        if failure := reply[1]:
            self._cause = to_problem(GangError(f"{self.ranks([index])} failed with {failure}"))
            self._leases.release(self.lease, aborted=True)
            self.hub.background.start(self._report(index, reply))
            return
        self.running.pop(index).rest()
        self.lease.tell(messages.RankEnded(self.lease.id, index, reply))
        if self.running:
            self._check_nobody_left()
        else:
            self._leases.release(self.lease)

    def exited(self, index: int, message: HostExited) -> None:
        """Its peers may fail because of it, and one of them may have been heard first."""
        error = RankExitError(message.text, index, message.returncode)
        reply = payload.dump_error(error), payload.describe_error(error)
        if self.lease.held:
            self._exit = index, reply
            self.replied(index, reply)
        elif self._exit is None:
            self._exit = index, reply

    def waits_for_inputs(self) -> bool:
        return any(rank.missing for rank in self.running.values())

    def describe(self) -> str:
        for index, rank in self.running.items():
            if rank.moving:
                return f"{self.ranks([index])} waits for the transfer of {rank.moving}"
            if rank.missing:
                return f"{self.ranks([index])} waits for its input {listing(rank.missing, 3)}"
        late = self.running.keys() - self.meeting.keys()
        whom = f", waiting for {self.ranks(late)}" if late else ""
        return self._calls() + whom if self.meeting else ""

    async def _report(self, index: int, reply: Reply) -> None:
        """A rank's error may be a mere echo of the death of a peer."""
        if problem := await self._leases.after_probes(self.lease):
            self.lease.tell(Ended(self.lease.id, problem))
        else:
            index, reply = self._exit or (index, reply)
            left = self._left_torch - {index}
            note = f"By then, {self.ranks(left)} had left torch_group()." if left else ""
            self.lease.tell(messages.RankEnded(self.lease.id, index, reply, note))

    def _check_nobody_left(self) -> None:
        if not self.meeting or len(self.running) == len(self.members):
            return
        # A rank may have done its part of a collective and returned while its peers still read.
        number = max(message.number for message in self.meeting.values())
        returned = set(range(len(self.members))) - self.running.keys()
        if left := [index for index in returned if self._finished[index] < number]:
            self._fail(f"{self.ranks(left)} returned and left peers waiting: {self._calls()}")

    def _fail(self, text: str) -> None:
        self._leases.revoke(self.lease, to_problem(GangError(text)))

    def ranks(self, indexes: Iterable[int]) -> str:
        return listing([f"rank {index} on {self.members[index]}" for index in sorted(indexes)])

    def _calls(self) -> str:
        callers = defaultdict(list)
        for index, message in self.meeting.items():
            callers[message.call].append(index)
        return "; ".join(f"{self.ranks(indexes)} in {call}" for call, indexes in callers.items())


class _Rank(Hosted):
    def __init__(self, run: _Run, index: int, worker: Peer) -> None:
        id = messages.host_id(run.lease.id, index)
        super().__init__(id, f"rank {index} of {run.lease.title}", worker, run.lease)
        self.run = run
        self.index = index
        #: The inputs that it waits for, because they are being computed again.
        self.missing: list[Key] = []

    def replied(self, message: Replies) -> None:
        self.run.replied(self.index, message.replies[0])

    def exited(self, message: HostExited) -> None:
        self.run.exited(self.index, message)

    def stopped(self) -> None:
        self.run.running.pop(self.index, None)

    async def wait_for_inputs(self, keys: Sequence[Key]) -> None:
        """The scheduler watches them itself, because the owner may have only a pickled gang."""
        scheduler, pause = self.run.hub.scheduler, 0.01
        while not self.stopping:
            for key in keys:
                task = scheduler.tasks.get(key)
                if task is None or task.state in ("erred", "released"):
                    why = "was lost or cancelled" if task is None else "failed or was released"
                    raise GangError(f"the input {key!r} {why}")
            self.missing = [key for key in keys if not candidates.holders(scheduler, key)]
            if not self.missing:
                return
            self.run.hub.service(ExclusionService).admit(self.run.lease.id, self.missing)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)


def _divide(datasets: list[messages.Dataset], index: int, count: int) -> list[messages.Dataset]:
    """The share of one of the ``count`` ranks on a member. The partitions keep their order."""
    shares: list[messages.Dataset] = []
    for name, parts, zipped in datasets:
        start, end = (math.ceil(len(parts) * i / count) for i in (index, index + 1))
        shares.append((name, parts[start:end], zipped))
    return shares


class RunService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._hosts = hub.service(HostingService).hosts
        self._runs: dict[Lease, _Run] = {}
        #: The gangs whose ranks may have left a ``rank.state`` on threads.
        self._with_state: set[Lease] = set()
        #: For each gang whose last run has ended well, the id of its ranks' connections.
        self._meshes: dict[Lease | None, str] = {}
        self._leases.observers.append(self)

    @handles_request(messages.Run)
    def _request(self, request: messages.Run, peer: Peer) -> None:
        gang = self._leases.enclosing(request.gang)
        if gang is None:
            raise LeaseLostError("the gang's lease has ended")
        lease = self._leases.new_lease(request, peer, "run", gang.names, gang.count)
        self._runs[lease] = _Run(self.hub, lease, request)
        try:
            self._leases.open(lease, request)
        except BaseException:
            self.lease_freed(lease)
            raise

    @handles(messages.Waiting)
    def _waiting(self, message: messages.Waiting, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.run.waits(rank.index, message)

    @handles(messages.Meet)
    def _meet(self, message: messages.Meet, peer: Peer) -> None:
        self._waiting(message, peer)

    @handles(messages.Left)
    def _left(self, message: messages.Left, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.run.left(rank.index, message)

    @handles(messages.LateRank)
    def _late_rank(self, message: messages.LateRank, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.run.watch.note_late(message.late and Late(*message.late))

    @handles(messages.Pulse)
    def _pulse(self, message: messages.Pulse, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.run.watch.pulse(rank.index, message.collectives)

    @handles(messages.LeaveTorch)
    async def _leave_torch(self, message: messages.LeaveTorch, peer: Peer) -> bool:
        rank = self._live(message.id)
        return rank is not None and await rank.run.leave_torch(rank.index)

    def _live(self, id: str) -> _Rank | None:
        rank = self._hosts.get(id)
        return rank if isinstance(rank, _Rank) and rank.run.lease.held else None

    def lease_granted(self, lease: Lease) -> None:
        if run := self._runs.get(lease):
            run.start(self._meshes.pop(lease.gang, lease.id))
            if lease.gang is not None and self.hub.service(IsolationService).of(lease) is THREADS:
                self._with_state.add(lease.gang)

    def preemption_changed(self, gang: Lease) -> None:
        for lease in gang.inner:
            for rank in self._runs[lease].running.values() if lease in self._runs else ():
                rank.worker.send(Preempting(rank.id, lease.preempted))

    def lease_ended(self, lease: Lease) -> None:
        if run := self._runs.get(lease):
            # The ranks of a run within a run do not always get the same processes.
            gang = lease.gang
            if run.mesh and not run.running and gang and gang.held and gang.kind == "gang":
                self._meshes[gang] = run.mesh
            run.stop()
        self._meshes.pop(lease, None)
        if lease in self._with_state:
            self._with_state.remove(lease)
            for address in lease.names:
                if worker := self.hub.workers.get(address):
                    worker.send(messages.ForgetState(lease.id))

    def lease_freed(self, lease: Lease) -> None:
        self._runs.pop(lease, None)

    def describe_lease(self, lease: Lease) -> str:
        if (run := self._runs.get(lease)) is None or not lease.held:
            return ""
        return "; ".join(filter(None, [run.describe(), run.watch.activity.note]))
