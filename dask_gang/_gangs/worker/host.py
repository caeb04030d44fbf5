"""The host of a rank, and what a gang keeps from one run to the next."""

from __future__ import annotations

import os
import pickle
import socket
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar

from dask.typing import Key

from dask_gang._channel.messages import Problem, handles, to_problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import resources
from dask_gang._errors import GangError
from dask_gang._gangs import messages
from dask_gang._gangs.seating import Devices, neighbours
from dask_gang._gangs.worker import datasets, torchrun
from dask_gang._gangs.worker.mesh import Mesh
from dask_gang._gangs.worker.peers import Peers
from dask_gang._gangs.worker.pulse import pulsing
from dask_gang._gangs.worker.rank import Rank
from dask_gang._gangs.worker.wiring import WiringService
from dask_gang._hosting.host import CallHost
from dask_gang._hosting.messages import Reply, RunCall
from dask_gang._hosting.processes import shares
from dask_gang._hosting.worker import HostService
from dask_gang._leases.messages import Preempting
from dask_gang._leases.share import all_units, received
from dask_gang._logs.writer import LogWriter, copying_prints
from dask_gang._reports.messages import GetPosition
from dask_gang._reports.progress import piece_name
from dask_gang._reports.steps import Whereabouts
from dask_gang._reports.transfer import HostCourier
from dask_gang._reports.worker import Destination, RankSender
from dask_gang._runtime.loops import Callback, post, run_logged
from dask_gang._runtime.scope import Block
from dask_gang._trainers import torch
from dask_gang._trainers.network import reserve_port
from dask_gang._trainers.ports import UsesOwnPorts
from dask_gang._trainers.torch_activity import count_collectives
from dask_gang._values import payload

#: The most characters of a traceback that the scheduler gets.
_TRACEBACK = 20_000
#: Beside its newest batch of ports, a gang keeps this many older ones reserved, for the present run
#: and those just before it.
_OLDER_PORTS = 3


class Kept:
    """What one run of a gang leaves in this process for the next. Call it on the event loop."""

    def __init__(self) -> None:
        self.state: dict[Any, Any] = {}
        #: False until a rank of the gang has started in this process.
        self.was_used = False
        self._mesh: Mesh | None = None
        self._has_ended = False
        self._ports: list[socket.socket] = []

    def _hold_port(self, host: str) -> int:
        port, holder = reserve_port(host)
        self._ports.append(holder)
        return port

    def hold_ports(self, host: str, count: int) -> list[int]:
        ports = [self._hold_port(host) for _ in range(count)]
        while len(self._ports) > count + _OLDER_PORTS:
            self._ports.pop(0).close()
        return ports

    def take_mesh(self, id: str) -> Mesh | None:
        if self._mesh is not None and self._mesh.id != id:
            self.keep_mesh(None)
        mesh, self._mesh = self._mesh, None
        return mesh

    def keep_mesh(self, mesh: Mesh | None) -> None:
        old, self._mesh = self._mesh, mesh
        if old is not None:
            old.close()
        if mesh is not None and self._has_ended:
            self.keep_mesh(None)

    def end(self) -> None:
        self._has_ended = True
        while self._ports:
            self._ports.pop().close()
        self.keep_mesh(None)


class RankHost(CallHost):
    """The host of one rank, which makes one call. After an error it cleans up only once stopped.

    Cleaning up closes the rank's sockets, which makes its peers fail too. By then the scheduler has
    to know which error came first, and its `StopHost` shows that it does.
    """

    keeps_inputs = True
    #: In a child process, the host whose function is running.
    of_process: ClassVar[RankHost | None] = None

    def __init__(self, agent: Agent, rank: messages.OpenRank, kept: Kept) -> None:
        # The run lends its workers as a gang does, so the rank's own requests do not wait for it.
        block = Block(rank.run, rank.run, outer=Block(rank.gang, rank.gang))
        super().__init__(agent, rank.id, rank.label, block)
        self.index = rank.index
        self.members = rank.members
        self.share = received(rank.share)
        self._preempted = rank.preempted
        #: Whether `preempted` was false when the rank's code last looked.
        self._is_unwarned = False
        self.peers = Peers(self, rank, agent.service(WiringService), kept.take_mesh(rank.mesh))
        #: A callback that wakes the rank from native code. It runs on the event loop when the rank
        #: is stopped.
        self.on_interrupt: Callback | None = None
        #: Destroyed torch groups that must outlast their models. See `torch._drop_unused_groups`.
        self.old_groups: list[Any] = []
        #: A callback that runs on the event loop when the rank gets notice of a preemption.
        self.on_preemption: Callback = lambda: None
        self.pid = os.getpid()
        #: The `Rank` that the user's function was given, while that runs. A driver has none.
        self.rank: Rank | None = None
        self._venue = rank.venue
        self._rank = rank
        self._kept = kept
        origin, size = (rank.run, rank.run, rank.index), len(rank.members)
        self.reports = RankSender(HostCourier(self), origin, size, self._count_collectives)
        self._result_name = f"the result of {rank.label}"

    @property
    def preempted(self) -> bool:
        preempted = self._preempted
        self._is_unwarned = not preempted
        return preempted

    @preempted.setter
    def preempted(self, preempted: bool) -> None:
        is_news, self._preempted = preempted and not self._preempted, preempted
        if is_news:
            self.on_preemption()

    def whereabouts(self) -> Whereabouts:
        return self.reports.position(), self._is_unwarned

    def stop(self, problem: Problem | None) -> None:
        super().stop(problem)
        if (wake := self.on_interrupt) is not None:
            run_logged(wake)

    def meet(self, call: str, value: Any) -> Sequence[Any]:
        """Wait until every rank has made this call, and return the plain ``value`` of each."""
        # Only a framework's group, such as `torch_group`, calls `meet`, and it opens its own ports.
        if self.index == 0 and not self.agent.in_child:
            self.stream.send(UsesOwnPorts(self.id))
        return self.peers.meet(call, value)

    def local_index(self) -> int:
        if self.agent.in_child or shares.DEVICES in os.environ or self.share is not None:
            return torchrun.seat(self._rank, self.venue(), self.agent.in_child).local_index
        return neighbours(self.members, self.index).index(self.index)

    def venue(self) -> messages.Venue:
        async def ask() -> messages.Venue:
            return await self.stream.ask(messages.GetVenue(self.id))

        self._venue = self._venue or self.run_on_loop(ask)
        return messages.Venue(*self._venue)

    def in_process(self) -> bool:
        return self.agent.in_child

    def torchrun_variables(self) -> AbstractContextManager[None]:
        """Set torchrun's variables for a block. A rank in a child process has them anyway."""
        return nullcontext() if self.agent.in_child else self._setting_variables()

    def _setting_variables(self) -> AbstractContextManager[None]:
        ip, in_child = self.worker.ip.strip("[]"), self.agent.in_child
        values = torchrun.variables(self._rank, self.venue(), ip, in_child)
        return torchrun.setting(values, stay=in_child)

    def make_rank(self, values: Mapping[Key, Any]) -> Rank:
        """Build the `Rank`. ``values`` has the value of each key of its partitions."""
        rank = Rank(self, self._rank.attempt, *datasets.fill(self._rank, values), self._kept.state)
        # Unpickled here, and not on the event loop, because that may import a library.
        if self._rank.storage is not None:
            store, prefix = self._rank.storage
            name = partial(piece_name, prefix, self._rank.attempt, rank=self.index)
            self.reports.destination = Destination(pickle.loads(store), name)
        return rank

    def pulsing(self) -> AbstractContextManager[None]:
        return pulsing(self._rank.stall_timeout, self._count_collectives, self._pulse)

    def units(self) -> dict[str, list[int]]:
        if self.share is None:
            return all_units(resources.declared(self.worker))
        return {resource: list(units) for resource, units in self.share.units.items()}

    def shares_its_process(self) -> bool:
        """Whether the ranks of other gangs may run in this process at the same time."""
        return self.share is not None and not self.agent.in_child

    def leave_torch(self) -> bool:
        async def leave() -> bool:
            return await self.stream.ask(messages.LeaveTorch(self.id))

        return self.run_on_loop(leave)

    def _execute(self, message: RunCall) -> Any:
        if not self.agent.in_child or self._rank.role == "driver":
            return self._run(message)
        RankHost.of_process = self
        try:
            # The variables are set before unpickling the call imports the libraries that read them.
            with self._setting_variables(), torch.ending_own_group_after_error(self):
                return self._run(message)
        finally:
            RankHost.of_process = None

    def _run(self, message: RunCall) -> Any:
        self._check_state()
        keys = {*message.keys, *datasets.keys_of(self._rank)}
        (fn, args, kwargs), values = self._unpack(message, list(keys))
        rank = self.make_rank(values)
        self.rank = None if self._rank.role == "driver" else rank
        try:
            # A program pulses itself, once it has called current_rank().
            pulse = nullcontext() if self._rank.role == "program" else self.pulsing()
            with pulse, self._logging():
                result = self._call(partial(fn, rank, *args, **kwargs))
        except BaseException as error:
            if not (self.agent.in_child and isinstance(error, SystemExit) and not error.code):
                # The frames keep the rank's objects alive until it is stopped.
                frames = error.__traceback__
                self.cleanups.append(lambda: traceback.clear_frames(frames))
                raise
            result = None  # As in a script, ``sys.exit(0)`` is a way to finish.
        finally:
            self.rank = None
            self._tell_state()
            self.reports.close()
        self._wind_down()
        if self.peers.count:
            self.peers.tell_count()
        return result

    def _check_state(self) -> None:
        """Raise if the process with this rank's state was replaced. See `scheduler.states`."""
        if self._rank.has_state and not self._kept.was_used:
            self.stream.send(messages.StateLost(self.id))  # The scheduler words the run's error.
            raise GangError("rank.state was lost")
        self._kept.was_used = True

    def _tell_state(self) -> None:
        rank, has_state = self._rank, bool(self._kept.state)
        if rank.has_state not in (None, has_state):
            self.stream.send(messages.StateChanged(rank.gang, rank.run, rank.index, has_state))

    def _logging(self) -> AbstractContextManager[None]:
        if self._rank.job is None:
            return nullcontext()
        writer = LogWriter(self.agent, self._rank.job, f"rank {self.index}")
        return copying_prints(writer, self.scope)

    def _call(self, function: Callable[[], Any]) -> Any:
        """Call the function, and wait for a checkpoint in the background, even after an error."""
        try:
            result = self._finish(function())
        except SystemExit:
            self.reports.land()
            raise
        except Exception:
            with suppress(Exception):
                self.reports.land()
            raise
        self.reports.land()
        return result

    def _count_collectives(self) -> int:
        return self.peers.count + count_collectives()

    def _wind_down(self) -> None:
        super()._wind_down()
        torch.drop_old_groups(self)
        if (mesh := self.peers.end()) is not None:
            post(self.agent.loop, partial(self._kept.keep_mesh, mesh))

    def _pack_result(self, result: object) -> Reply:
        reply = super()._pack_result(result)
        self.stop(to_problem(GangError("this rank has returned")))
        return reply

    def _pack_error(self, error: BaseException) -> Reply:
        reply = super()._pack_error(error)
        if self.problem is None:
            self.stream.send(messages.RankRaised(self.id, _traceback_of(error)))
        return reply

    def _pulse(self, collectives: int | None) -> None:
        self.stream.send(messages.Pulse(self.id, collectives, self.reports.is_moving))


def _traceback_of(error: BaseException) -> str:
    """The traceback as text, from the user's function on. A long one loses its middle."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("dask_gang."):
        frames = frames.tb_next
    try:
        text = "".join(traceback.format_exception(type(error), error, frames))
    except Exception:  # An exception's attributes may be anything.
        text = payload.describe_error(error)
    half = _TRACEBACK // 2
    return text if len(text) <= _TRACEBACK else f"{text[:half]}\n...\n{text[-half:]}"


class RankService(WorkerService):
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._hosts = agent.service(HostService)
        #: By the gang's id. A process has at most one rank of each gang.
        self._kept: dict[str | None, Kept] = {}

    @handles(messages.OpenRank)
    def _open(self, message: messages.OpenRank) -> None:
        self._hosts.open(RankHost(self.agent, message, self._kept.setdefault(message.gang, Kept())))

    @handles(messages.HoldPorts)
    def _hold_ports(self, message: messages.HoldPorts) -> list[int]:
        kept = self._kept.setdefault(message.gang, Kept())
        return kept.hold_ports(self.worker.ip.strip("[]"), message.count)

    @handles(messages.GetDevices)
    def _devices(self, message: messages.GetDevices) -> Devices:
        limits = shares.environment(received(message.share), resources.declared(self.worker))
        is_share = shares.DEVICES in limits and shares.DEVICES not in message.env
        return shares.listed({**os.environ, **limits, **message.env}), is_share

    @handles(messages.ForgetState)
    def _forget_state(self, message: messages.ForgetState) -> None:
        if kept := self._kept.pop(message.gang, None):
            kept.end()

    @handles(Preempting)
    def _preempting(self, message: Preempting) -> None:
        if isinstance(host := self._hosts.hosts.get(message.id), RankHost):
            host.preempted = message.preempted

    @handles(GetPosition)
    def _position(self, message: GetPosition) -> Whereabouts | None:
        host = self._hosts.hosts.get(message.id)
        return host.whereabouts() if isinstance(host, RankHost) else None

    @handles(messages.Met)
    def _met(self, message: messages.Met) -> None:
        if isinstance(host := self._hosts.hosts.get(message.id), RankHost):
            host.peers.met._settle(message.values)

    def disconnected(self, problem: Problem) -> None:
        while self._kept:
            self._kept.popitem()[1].end()
