"""The ranks under one lease: starts them, lets them meet in collectives, and ends them as one."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import cast

from dask.typing import Key

from dask_gang._channel.messages import Ended, Problem, to_problem
from dask_gang._channel.scheduler import Hub, Peer
from dask_gang._data.parts import Dataset
from dask_gang._errors import GangError, PreemptedError, RankExitError, WorkerLostError
from dask_gang._gangs import messages
from dask_gang._gangs.scheduler import candidates, sharing
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.stalls import StallWatch
from dask_gang._gangs.scheduler.states import KeptStates
from dask_gang._gangs.scheduler.venues import Venues
from dask_gang._hosting.messages import Replies, Reply, RunCall, StopHost
from dask_gang._hosting.processes.messages import FailedExit, HostExited, PassSignal
from dask_gang._hosting.processes.scheduler import IsolationService
from dask_gang._hosting.scheduler import Hosted, HostingService
from dask_gang._leases.lease import Lease
from dask_gang._leases.messages import Preempting
from dask_gang._leases.scheduler import LeaseService
from dask_gang._reports.commits import Commits
from dask_gang._reports.messages import GetPosition
from dask_gang._reports.scheduler import ReportService
from dask_gang._reports.steps import Whereabouts
from dask_gang._spec import seconds
from dask_gang._text import listing
from dask_gang._values import payload

#: For how many seconds a rank that leaves ``torch_group()`` keeps its sockets open for its peers.
_LINGER = 5
_STATES_LOST = "The gang's processes are replaced, so every rank.state is lost."


class Ranks:
    #: `start` sets these two.
    watch: StallWatch
    commits: Commits

    def __init__(
        self, hub: Hub, lease: Lease, mesh: str, venues: Venues, states: KeptStates | None
    ) -> None:
        self.hub = hub
        self.lease = lease
        #: The address of each rank.
        self.members: Sequence[str] = lease.names
        #: The ranks that have not returned, by index.
        self.running: dict[int, HostedRank] = {}
        #: The collective that each waiting rank is in.
        self.meeting: dict[int, messages.Waiting] = {}
        #: How many collectives each rank is known to have finished.
        self._finished = defaultdict[int, int](int)
        #: The id of the ranks' connections, or None once a later run must not reuse those.
        self.mesh: str | None = mesh
        #: A check that raises if inputs which Dask has just computed again have changed.
        self.check_inputs: Callable[[], Awaitable[None]] | None = None
        self.tracebacks: dict[int, str] = {}
        self._leases = hub.service(LeaseService)
        #: The ranks that have left ``torch_group()`` before the others, and an event for when all
        #: have.
        self._left_torch: set[int] = set()
        self._all_left_torch = asyncio.Event()
        #: The error with which `stop` stops the ranks, if one of them has failed.
        self._cause: Problem | None = None
        #: The error of the first rank whose process has ended unasked.
        self._exit: RankExitError | None = None
        self._states = states
        #: Whether any rank had a ``rank.state`` when the run was aborted.
        self._had_state = False
        self._venues = venues
        self._venue: asyncio.Task[messages.Venue] | None = None
        #: Once the programs have been signalled to end: what to call when all have, and the ranks
        #: that have ended so far.
        self._after_signal: Callable[[], None] | None = None
        self._obeyed: set[int] = set()

    def start(
        self, gang: Lease, request: messages.RunRanks, attempt: int, is_sharded: bool
    ) -> None:
        hosting, lease, mesh = self.hub.service(HostingService), self.lease, self.mesh or ""
        isolating, each = self.hub.service(IsolationService), gang.spec["ranks_per_worker"]
        stall_timeout = seconds(gang.spec["stall_timeout"])
        is_isolated = gang.spec["isolation"] == "process" or request.program
        job = lease.job.id if lease.job else lease.peer.job if lease.peer else None
        shares = sharing.by_member(request.datasets, lease.names)
        self.members = [address for address in lease.names for _ in range(each)]
        role = "driver" if lease.kind == "driver" else "program" if request.program else "function"
        venue = None
        if is_isolated and role != "driver" and (asked := self.venue()).done():
            venue = None if asked.exception() else asked.result()
        for index, address in enumerate(self.members):
            rank = self.running[index] = HostedRank(self, index, self.hub.workers[address])
            hosting.hosts[rank.id] = rank
            hosting.count_call(rank, rank.label)
            if is_isolated:
                place = lease, address, index, request.program
                rank.worker.send(isolating.for_rank(rank.id, rank.label, *place))
            rank.worker.send(
                messages.OpenRank(
                    lease.id,
                    index,
                    self.members,
                    rank.label,
                    gang.id,
                    _divide(shares[address], index % each, each),
                    attempt,
                    stall_timeout,
                    lease.share(address),
                    lease.preempted,
                    mesh,
                    request.storage,
                    None if is_isolated else job,
                    request.retries,
                    role,
                    venue,
                    None if self._states is None else index in self._states.ranks,
                )
            )
            if request.program and lease.preempted:
                rank.worker.send(Preempting(rank.id, True))
            rank.worker.send(RunCall(rank.id, request.data, request.keys))
        self.watch = StallWatch(self, attempt, stall_timeout)
        if not request.program:  # A program is watched from its first pulse on, if it gives any.
            self.watch.begin()
        self.commits = Commits(self.hub, lease, len(self.members), is_sharded, self._locate)
        self.hub.service(ReportService).gather_checkpoints(lease, self.commits)
        self.hub.touch()

    def venue(self) -> asyncio.Task[messages.Venue]:
        self._venue = self._venue or self._venues.take(self.members)
        return self._venue

    def warned(self) -> None:
        """Note that the programs got a preemption's SIGTERM, so their exits mean giving way."""
        self._after_signal = self._after_signal or self._give_way

    def pass_signal(self, number: int, then: Callable[[], None]) -> None:
        self._after_signal = then
        for rank in self.running.values():
            rank.worker.send(PassSignal(rank.id, number))

    def _give_way(self) -> None:
        self._leases.give_way(self.lease)
        text = f"{self.lease.title} has ended for a preemption, which was then withdrawn"
        self._leases.revoke(self.lease, to_problem(PreemptedError(text)))

    def stop(self) -> None:
        """Stop the ranks that still run. Their answers also show that their workers are alive."""
        self.watch.stop()
        if self._states is not None and self.lease.life.aborted:
            self._had_state = self._states.forget(self.lease.id)
        cause = self._cause or self._leases.aborts.get(self.lease.id)
        for rank in self.running.values():
            rank.stopping = True
            probe = rank.worker.ask(StopHost(rank.id, cause))
            probe.add_done_callback(asyncio.Future.exception)
            self.lease.probes += (probe,)

    def waits(self, index: int, message: messages.Waiting) -> None:
        self.meeting[index] = message
        self.watch.heard(index)
        together = self._waiting_in(message.number)
        if any(one.call != message.call for one in together.values()):
            self._fail(f"the ranks called different collectives: {self._calls(together)}")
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
        if self._after_signal is not None:  # The other programs may still be saving.
            self._obeyed.add(index)
            if not reply[1]:
                self.commits.returned(index, self.watch.activity.counts.get(index, 0))
            if self.running.keys() <= self._obeyed:
                self._after_signal()
            return
        if failure := reply[1]:
            text = self._failure_text(index, failure)
            self._cause = to_problem(GangError(text))
            self._leases.release(self.lease, aborted=True, failure=text)
            self.hub.background.start(self._report(index, reply))
            return
        self.commits.returned(index, self.watch.activity.counts.get(index, 0))
        self.running.pop(index).rest()
        address, is_last = self.members[index], not self.running
        ended = messages.RankEnded(self.lease.id, index, address, reply, is_last)
        if self.running:
            self.lease.tell(ended)
            self._check_nobody_left()
        elif self.lease.job is not None and self.lease.spec["isolation"] == "process":
            self._leases.release(self.lease)
            exits = [*self.hub.service(IsolationService).exits_of(self.lease).values()]
            self.hub.background.start(self._tell_after(exits, ended))
        else:
            self.lease.tell(ended)
            self._leases.release(self.lease)

    async def _tell_after(
        self, exits: Sequence[Awaitable[FailedExit | None]], ended: messages.RankEnded
    ) -> None:
        """Send a job's last result once its processes, which may still be saving, have ended."""
        try:
            failure = next(filter(None, await asyncio.gather(*exits)), None)
        except GangError as error:
            text = f"a worker was lost while the processes of {self.lease.title} ended: {error}"
            return self.lease.tell(Ended(self.lease.id, to_problem(WorkerLostError(text))))
        if failure is not None:
            index, returncode, text = failure
            ended = self._ended_by(RankExitError(text, index, returncode))
        self.lease.tell(ended)

    def exited(self, index: int, message: HostExited) -> None:
        """Handle the unasked end of a rank's process, which is the run's error.

        Peers fail because of it, and the error of one of them may have arrived first.
        """
        error = RankExitError(message.text, index, message.returncode)
        if self.lease.held or self._exit is None:
            self._exit = error
        if self.lease.held:
            self.replied(index, self._ended_by(error).reply)

    def _ended_by(self, error: RankExitError) -> messages.RankEnded:
        assert error.rank is not None
        reply = payload.dump_error(error), payload.describe_error(error)
        who = self.lease.id, error.rank, self.members[error.rank]
        return messages.RankEnded(*who, reply, returncode=error.returncode, exited=True)

    def _failure_text(self, index: int, failure: str) -> str:
        """Say who has failed, unless the error is a process's exit, whose text says so itself."""
        has_exited = self._exit is not None and self._exit.rank == index
        return failure if has_exited else f"{self.named([index])} failed with {failure}"

    def fail_for_lost_state(self) -> None:
        losses, gang = self.hub.service(IsolationService).losses, self.lease.gang or self.lease
        why = losses.get(gang, "one of them had died or had to be stopped.")
        self._fail(
            "every rank.state was lost before this run, and the next run starts with empty ones. "
            f"The gang's processes were replaced, because {why}"
        )

    def waits_for_inputs(self) -> bool:
        return any(rank.missing for rank in self.running.values())

    def describe(self) -> str:
        for index, rank in self.running.items():
            if rank.moving:
                return f"{self.named([index])} waits for the transfer of {rank.moving}"
            if self.watch.is_storing(index):
                return f"{self.named([index])} writes or reads its checkpoint"
            if rank.missing:
                return f"{self.named([index])} waits for its input {listing(rank.missing, 3)}"
        waiting = self._waiting_in(self._latest_collective())
        late = self.running.keys() - waiting.keys()
        whom = f", waiting for {self.named(late)}" if late else ""
        return self._calls(waiting) + whom if waiting else ""

    def _locate(self, index: int) -> asyncio.Future[Whereabouts | None]:
        rank = self.running[index]
        return rank.worker.ask(GetPosition(rank.id))

    async def _report(self, index: int, reply: Reply) -> None:
        """Tell the owner the run's error, once it is known not to stem from a peer's death."""
        lease = self.lease
        if problem := await self._leases.after_probes(lease):
            lease.failure = None
            lease.tell(Ended(lease.id, problem))
        else:
            if (error := self._exit) is None:
                ended = messages.RankEnded(lease.id, index, self.members[index], reply)
                ended.traceback = self.tracebacks.get(index, "")
            else:
                if self._had_state:
                    error.args = (f"{error}\n{_STATES_LOST}",)
                ended = self._ended_by(error)
            if left := self._left_torch - {ended.index}:
                ended.note = f"By then, {self.named(left)} had left torch_group()."
            elif self._had_state and error is None and self.running:
                ended.note = "If a peer has to be interrupted, every rank.state is lost."
            lease.failure = self._failure_text(ended.index, ended.reply[1])
            lease.traceback = ended.traceback
            lease.tell(ended)
        if lease.job is None:  # A job announces its outcome itself.
            self._leases.observers.notify("outcome_changed", lease)

    def _check_nobody_left(self) -> None:
        if not self.meeting or len(self.running) == len(self.members):
            return
        # A rank may have done its part of a collective and returned while its peers still read.
        number = self._latest_collective()
        returned = set(range(len(self.members))) - self.running.keys()
        if left := [index for index in returned if self._finished[index] < number]:
            calls = self._calls(self._waiting_in(number))
            self._fail(f"{self.named(left)} returned and left peers waiting: {calls}")

    def _latest_collective(self) -> int:
        return max((message.number for message in self.meeting.values()), default=0)

    def _waiting_in(self, number: int) -> dict[int, messages.Waiting]:
        """The ranks in one collective. Others may not yet have said that they left the last."""
        return {index: one for index, one in self.meeting.items() if one.number == number}

    def _fail(self, text: str) -> None:
        self._leases.revoke(self.lease, to_problem(GangError(text)))

    def named(self, indexes: Iterable[int]) -> str:
        if self.lease.kind == "driver":
            return f"the driver on {self.members[0]}"
        return listing([f"rank {index} on {self.members[index]}" for index in sorted(indexes)])

    def _calls(self, waiting: dict[int, messages.Waiting]) -> str:
        callers = defaultdict(list)
        for index, message in waiting.items():
            callers[message.call].append(index)
        return "; ".join(f"{self.named(indexes)} in {call}" for call, indexes in callers.items())


class HostedRank(Hosted):
    def __init__(self, ranks: Ranks, index: int, worker: Peer) -> None:
        id = messages.host_id(ranks.lease.id, index)
        what = "the driver" if ranks.lease.kind == "driver" else f"rank {index} of"
        super().__init__(id, f"{what} {ranks.lease.title}", worker, ranks.lease)
        self.ranks = ranks
        self.index = index
        #: The inputs that the rank waits for, because Dask is computing them again.
        self.missing: list[Key] = []

    def replied(self, message: Replies) -> None:
        self.ranks.replied(self.index, message.replies[0])

    def exited(self, message: HostExited) -> None:
        self.ranks.exited(self.index, message)

    def stopped(self) -> None:
        self.ranks.running.pop(self.index, None)

    async def wait_for_inputs(self, keys: Sequence[Key]) -> None:
        """Poll until the keys have values. The owner cannot, as it may have only a pickled gang."""
        scheduler, pause = self.ranks.hub.scheduler, 0.01
        while not self.stopping:
            self.missing = candidates.lacking(scheduler, keys)
            if not self.missing:
                if self.ranks.check_inputs is not None:
                    await self.ranks.check_inputs()
                return
            self.ranks.hub.service(ExclusionService).admit(self.ranks.lease.id, self.missing)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)


def _divide(datasets: list[Dataset], index: int, count: int) -> list[Dataset]:
    """The partitions of one of the ``count`` ranks on a member, in their order."""
    shares: list[Dataset] = []
    for name, parts, zipped in datasets:
        start, end = (math.ceil(len(parts) * i / count) for i in (index, index + 1))
        shares.append((name, parts[start:end], zipped))
    return shares
