"""Starts the ranks of a run or of a job's attempt, and routes their messages to their `Ranks`."""

from __future__ import annotations

import asyncio

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._errors import LeaseLostError
from dask_gang._gangs import messages
from dask_gang._gangs.scheduler.inputs import InputService
from dask_gang._gangs.scheduler.pace import Late
from dask_gang._gangs.scheduler.ranks import HostedRank, Ranks
from dask_gang._gangs.scheduler.states import KeptStates
from dask_gang._gangs.scheduler.venues import Venues
from dask_gang._hosting.processes.messages import Warned
from dask_gang._hosting.processes.scheduler import in_processes
from dask_gang._hosting.scheduler import HostingService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.messages import Preempting
from dask_gang._leases.requests import handles_request
from dask_gang._leases.scheduler import LeaseService


class RunService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._hosts = hub.service(HostingService).hosts
        self._waiting: dict[Lease, messages.RunRanks] = {}
        self._started: dict[Lease, Ranks] = {}
        #: For each gang that has had ranks. Its end sends `ForgetState` to its workers.
        self._venues: dict[Lease, Venues] = {}
        #: For each gang whose last run has ended well, the id of its ranks' connections.
        self._meshes: dict[Lease | None, str] = {}
        #: By the id of each held gang that has had a run in processes.
        self._states: dict[str | None, KeptStates] = {}
        self._leases.observers.append(self)

    def start(
        self, lease: Lease, request: messages.RunRanks, attempt: int = 0, is_sharded: bool = False
    ) -> Ranks:
        """Start ranks under a held lease: a run in a gang, or the gang of a job itself.

        The ranks release the lease when all have returned, and abort it at the first error.
        ``is_sharded`` says that several ranks gave the checkpoint from which they start.
        """
        gang = lease.own_gang
        assert gang is not None
        venues = self._venues.setdefault(gang, Venues(self.hub, gang))
        mesh = self._meshes.pop(gang, lease.id)
        # A job has only one run. A program, and a run within a run, get processes of their own.
        is_inner = any(other in self._started for other in gang.inner)
        states = None
        if lease.kind == "run" and gang.held and not is_inner and not request.program:
            states = self._states.setdefault(gang.id, KeptStates()) if in_processes(gang) else None
        ranks = self._started[lease] = Ranks(self.hub, lease, mesh, venues, states)
        ranks.start(gang, request, attempt, is_sharded)
        return ranks

    @handles_request(messages.RunRanks)
    def _request(self, request: messages.RunRanks, peer: Peer) -> None:
        gang = self._gang_of(request)
        lease = self._leases.new_lease(request, peer, "run", gang.names, gang.count)

        def queue() -> None:
            self._gang_of(request)
            self._waiting[lease] = request
            try:
                self._leases.open(lease, request)
            except BaseException:
                self._waiting.pop(lease, None)
                raise

        self.hub.service(InputService).when_ready(lease, request, queue)

    def _gang_of(self, request: messages.RunRanks) -> Lease:
        if (gang := self._leases.enclosing(request.gang)) is None:
            raise LeaseLostError("the gang's lease has ended")
        return gang

    @handles(messages.Waiting)
    def _on_waiting(self, message: messages.Waiting, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.waits(rank.index, message)

    @handles(messages.Meet)
    def _on_meet(self, message: messages.Meet, peer: Peer) -> None:
        self._on_waiting(message, peer)

    @handles(messages.Left)
    def _on_left(self, message: messages.Left, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.left(rank.index, message)

    @handles(messages.LateRank)
    def _on_late_rank(self, message: messages.LateRank, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.watch.note_late(message.late and Late(*message.late))

    @handles(messages.RankRaised)
    def _on_raised(self, message: messages.RankRaised, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.tracebacks[rank.index] = message.traceback

    @handles(messages.StateChanged)
    def _on_state_changed(self, message: messages.StateChanged, peer: Peer) -> None:
        if (states := self._states.get(message.gang)) is not None:
            states.note(message.run, message.index, message.has_state)

    @handles(messages.StateLost)
    def _on_state_lost(self, message: messages.StateLost, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.fail_for_lost_state()

    @handles(messages.Pulse)
    def _on_pulse(self, message: messages.Pulse, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.watch.pulse(rank.index, message.collectives, message.is_moving)

    @handles(messages.GetVenue)
    async def _on_get_venue(self, message: messages.GetVenue, peer: Peer) -> messages.Venue:
        if (rank := self._live(message.id)) is None:
            raise LeaseLostError("the run has ended")
        return await asyncio.shield(rank.ranks.venue())

    @handles(Warned)
    def _on_warned(self, message: Warned, peer: Peer) -> None:
        if rank := self._live(message.id):
            rank.ranks.warned()

    @handles(messages.LeaveTorch)
    async def _on_leave_torch(self, message: messages.LeaveTorch, peer: Peer) -> bool:
        rank = self._live(message.id)
        return rank is not None and await rank.ranks.leave_torch(rank.index)

    def _live(self, id: str) -> HostedRank | None:
        rank = self._hosts.get(id)
        return rank if isinstance(rank, HostedRank) and rank.ranks.lease.held else None

    def lease_granted(self, lease: Lease) -> None:
        if request := self._waiting.pop(lease, None):
            self.start(lease, request)

    def preemption_changed(self, gang: Lease) -> None:
        for ranks in filter(None, map(self._started.get, [gang, *gang.inner])):
            for rank in ranks.running.values():
                rank.worker.send(Preempting(rank.id, ranks.lease.preempted))

    def lease_ended(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)
        if ranks := self._started.pop(lease, None):
            # The ranks of a run within a run do not always get the same processes.
            gang = lease.gang if lease.kind == "run" else None
            if ranks.mesh and not ranks.running and gang and gang.held and gang.kind == "gang":
                self._meshes[gang] = ranks.mesh
            ranks.stop()
        self._meshes.pop(lease, None)
        self._states.pop(lease.id, None)
        if self._venues.pop(lease, None):
            for address in lease.names:
                if worker := self.hub.workers.get(address):
                    worker.send(messages.ForgetState(lease.id))

    def describe_lease(self, lease: Lease) -> str:
        if (ranks := self._started.get(lease)) is None:
            return ""
        return "; ".join(filter(None, [ranks.describe(), ranks.watch.activity.note]))
