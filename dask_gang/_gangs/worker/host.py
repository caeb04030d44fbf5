"""The host of a rank, which also links it with its peers.

Ranks *meet* at the scheduler, which can therefore see who waits for whom. Small values ride along.
Large ones are *offered*, and the peers *pull* them from worker to worker, on Dask's own comms.
A rank in a child process has its worker pull for it, and hands its offers over as parcels.
"""

from __future__ import annotations

import asyncio
import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from distributed.protocol import to_serialize

from dask_gang._channel.messages import Problem, handles, to_problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import resources
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._gangs import messages
from dask_gang._gangs.worker import datasets
from dask_gang._gangs.worker.collectives import Frames
from dask_gang._gangs.worker.pulse import pulsing
from dask_gang._gangs.worker.rank import Rank
from dask_gang._hosting.host import CallHost
from dask_gang._hosting.messages import Reply, RunCall
from dask_gang._hosting.processes.parcels import Parcel, unpack
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._hosting.processes.worker import Child, ProcessService
from dask_gang._hosting.worker import HostService
from dask_gang._leases.messages import Preempting
from dask_gang._leases.share import all_units, received
from dask_gang._reports.worker import Sender
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Callback, run_logged
from dask_gang._runtime.scope import Block


class RankHost(CallHost):
    """It has one call. After an error it waits to be stopped, and only then cleans up.

    Cleaning up closes the rank's sockets, which makes its peers fail too. By then the scheduler
    has to know which error came first.
    """

    keeps_inputs = True

    def __init__(self, agent: Agent, rank: messages.OpenRank, state: dict[Any, Any]) -> None:
        # The run lends its workers as a gang does, so the rank's own requests do not wait for it.
        block = Block(rank.run, rank.run, outer=Block(rank.gang, rank.gang))
        super().__init__(agent, rank.id, rank.label, block)
        self.index = rank.index
        self.members = rank.members
        self.share = received(rank.share)
        self.preempted = rank.preempted
        self.offers: dict[int, Frames] = {}
        self.meeting: Future[Sequence[Any]] = Future()
        #: It is called on the loop if the rank is stopped, to wake it from native code.
        self.on_interrupt: Callback | None = None
        self._rank = rank
        self._state = state
        origin = rank.run, rank.run, rank.index
        self.reports = Sender(self.stream, agent.loop, self.run_on_loop, origin, len(rank.members))
        self._result_name = f"the result of {rank.label}"

    def stop(self, problem: Problem | None) -> None:
        super().stop(problem)
        if (wake := self.on_interrupt) is not None:
            run_logged(wake)

    def meet(self, call: str, value: Any) -> Sequence[Any]:
        """Wait until every rank has made this call, and return the plain ``value`` of each."""
        self.check()
        self.meeting = Future()
        self.stream.send(messages.Meet(self.id, call, value))
        return self.wait(self.meeting)

    def pull(self, indexes: Sequence[int], part: int) -> list[Frames]:
        """What each of these ranks offers under the number ``part``."""

        async def pull_all() -> list[Frames]:
            return await asyncio.gather(*(self._pull(index, part) for index in indexes))

        return self.run_on_loop(pull_all)

    def units(self) -> dict[str, list[int]]:
        if self.share is None:
            return all_units(resources.declared(self.worker))
        return {resource: list(units) for resource, units in self.share.units.items()}

    def shares_its_process(self) -> bool:
        """Whether the ranks of other gangs may run in this process at the same time."""
        return self.share is not None and not self._agent.in_child

    def leave_torch(self) -> bool:
        async def leave() -> bool:
            return await self.stream.ask(messages.LeaveTorch(self.id))

        return self.run_on_loop(leave)

    def _execute(self, message: RunCall) -> Any:
        keys = {*message.keys, *datasets.keys_of(self._rank)}
        (fn, args, kwargs), values = self._unpack(message, list(keys))
        rank = Rank(self, self._rank.attempt, *datasets.fill(self._rank, values), self._state)
        try:
            with pulsing(self._rank.stall_timeout, self._pulse):
                result = self._finish(fn(rank, *args, **kwargs))
        except BaseException as error:
            if not (self._agent.in_child and isinstance(error, SystemExit) and not error.code):
                frames = error.__traceback__  # They keep its objects alive until it is stopped.
                self.cleanups.append(lambda: traceback.clear_frames(frames))
                raise
            result = None  # As in a script, ``sys.exit(0)`` is a way to finish.
        finally:
            self.reports.flush()
        self._wind_down()
        return result

    def _pack_result(self, result: object) -> Reply:
        reply = super()._pack_result(result)
        self.stop(to_problem(GangError("this rank has returned")))
        return reply

    def _pulse(self, torch_collectives: int) -> None:
        self.stream.send(messages.Pulse(self.id, torch_collectives))

    async def _pull(self, index: int, part: int) -> Frames:
        if index == self.index:
            return self.offers[part]
        address, id = self.members[index], messages.host_id(self._rank.run, index)
        try:
            if isinstance(self.stream, Pipe):
                _, parcel = await self.stream.ask_parcel(messages.Pull(id, address, part))
                frames: Frames | None = unpack(parcel)
            else:
                frames = await self._agent.service(RankService).pull(id, address, part)
        except (OSError, WorkerLostError) as error:
            raise WorkerLostError(f"cannot reach rank {index} on {address}: {error}") from error
        while frames is None:
            # The peer has failed, so this rank is about to be stopped.
            await asyncio.Event().wait()
        return frames


class RankService(WorkerService):
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._hosts = agent.service(HostService)
        #: The ``rank.state`` of each gang. A process has one rank of a gang at most.
        self._states: dict[str | None, dict[Any, Any]] = {}
        if not agent.in_child:
            agent.teardown.enter_context(handling(self.worker.handlers, "gang_pull", self._serve))

    async def pull(self, id: str, address: str, part: int) -> Frames | None:
        """What the rank with this id offers, or None if it has stopped. Only a worker can pull."""
        frames: Frames | None = await self.worker.rpc(address).gang_pull(id=id, part=part)
        return frames

    async def _serve(self, id: str, part: int) -> list[object] | None:
        frames = self._offer(id, part)
        if remote := self.agent.service(ProcessService).host(id):
            with suppress(GangError):  # Its process has ended.
                pipe = remote.child.process.pipe
                frames = unpack((await pipe.ask_parcel(messages.GetOffer(id, part)))[1])
        return None if frames is None else [to_serialize(frame) for frame in frames]

    def _offer(self, id: str, part: int) -> Frames | None:
        host = self._hosts.hosts.get(id)
        return host.offers.get(part) if isinstance(host, RankHost) else None

    @handles(messages.OpenRank)
    def _open(self, message: messages.OpenRank) -> None:
        state = {} if message.gang is None else self._states.setdefault(message.gang, {})
        self._hosts.open(RankHost(self.agent, message, state))

    @handles(messages.ForgetState)
    def _forget_state(self, message: messages.ForgetState) -> None:
        self._states.pop(message.gang, None)

    @handles(Preempting)
    def _preempting(self, message: Preempting) -> None:
        if isinstance(host := self._hosts.hosts.get(message.id), RankHost):
            host.preempted = message.preempted

    @handles(messages.Met)
    def _met(self, message: messages.Met) -> None:
        if isinstance(host := self._hosts.hosts.get(message.id), RankHost):
            host.meeting._settle(message.values)

    @handles(messages.Pull)
    async def _pull_for(self, message: messages.Pull, child: Child) -> tuple[None, Parcel]:
        try:
            frames = await self.pull(message.id, message.address, message.part)
        except OSError as error:
            raise WorkerLostError(str(error)) from error
        return None, await _pack(child.process.pipe, frames)

    @handles(messages.GetOffer)
    async def _get_offer(self, message: messages.GetOffer) -> tuple[None, Parcel]:
        assert isinstance(self.agent.stream, Pipe)
        return None, await _pack(self.agent.stream, self._offer(message.id, message.part))

    def disconnected(self, problem: Problem) -> None:
        self._states.clear()


async def _pack(pipe: Pipe, frames: Frames | None) -> Parcel:
    buffers = None if frames is None else [pickle.PickleBuffer(frame) for frame in frames]
    return await pipe.pack(buffers, "the value of a collective")
