"""Runs the ranks of unmodified XGBoost and LightGBM in child processes.

Those ranks are Dask tasks. The scheduler names our executor in their annotations, and the executor
hands each task, with its inputs, to a host in the gang's child process. A *parcel* is a pickled
value on its way between the worker and the child.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

from dask.typing import Key

from dask_gang._channel.messages import Message, Question, handles, to_problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import worker as internals
from dask_gang._dask.children import WrappingExecutor
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError, RankExitError
from dask_gang._hosting.call import read_reply
from dask_gang._hosting.host import CallHost
from dask_gang._hosting.messages import HostStopped, Replies, RunCall
from dask_gang._hosting.processes.messages import ForWorker, HostExited, Isolate
from dask_gang._hosting.processes.parcels import Claimed, Parcel, unpack
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._hosting.processes.script import LOG_LEVELS, WithLogLevels
from dask_gang._hosting.processes.worker import Child, ProcessService
from dask_gang._hosting.worker import HostService
from dask_gang._runtime.annotations import EXECUTOR, PROCESS
from dask_gang._runtime.future import Future
from dask_gang._runtime.scope import Block
from dask_gang._trainers import lightgbm

_CANCELLED = "the training was cancelled"


class OpenTrainerRank(Message):
    id: str
    label: str
    gang: str | None


class GetTask(Question[tuple[list[Key], Parcel]], ForWorker):
    """The answer is the keys of the inputs that hold ports, and the task with its other inputs."""

    id: str


class PutResult(Question[None], ForWorker):
    id: str
    parcel: Parcel


class ReleasePorts(Question[None], ForWorker):
    id: str


class _TrainerHost(CallHost):
    """A trainer's rank as the child process sees it."""

    def release(self) -> None:
        """Have the worker close the socket that reserves LightGBM's port.

        LightGBM gets this host in place of that socket, and calls this just before it needs the
        port.
        """
        self.run_on_loop(partial(self._ask, ReleasePorts(self.id)))

    async def _ask(self, question: Question[None]) -> None:
        await self.stream.ask(question)

    def _execute(self, message: RunCall) -> None:
        assert isinstance(self.stream, Pipe)
        ports, parcel = self.run_on_loop(partial(self.stream.ask_parcel, GetTask(self.id)))
        task, inputs = unpack(parcel)
        self.check()
        result = task({**inputs, **dict.fromkeys(ports, self)})
        # The result is that of the Dask task, so it goes to the worker however large it is.
        packed = self.stream.parcels.pack(result, f"the result of {self.scope.label}")
        self.run_on_loop(partial(self._ask, PutResult(self.id, packed)))
        self.stop(to_problem(GangError("this rank has returned")))


class _TrainerRank:
    """A trainer's rank as the worker sees it. The Dask task ends when the child's host stops."""

    def __init__(self, agent: Agent, spec: Isolate, task: Any, inputs: Mapping[Key, Any]) -> None:
        self.spec = spec
        self.task = task
        self.inputs = inputs
        self.ports = [key for key, value in inputs.items() if lightgbm.holds_port(value)]
        self.parcel: Claimed = b""
        #: The host's reply, as a function that unpickles it.
        self.outcome: Future[Any] = Future()
        self.stopped: Future[None] = Future()
        self.host = agent.service(ProcessService).open(spec, self._hear)
        self.host.relay(OpenTrainerRank(spec.id, spec.label, spec.gang))
        self.host.relay(RunCall(spec.id, b"", ()))

    def release_ports(self) -> None:
        for key in self.ports:
            self.inputs[key].release()

    def result(self) -> Any:
        """Wait for the rank to end, and return its result. This runs on the Dask task's thread."""
        self.stopped.result()
        if (error := self.outcome.result()()[1]) is not None:
            raise error
        return unpack(self.parcel)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Replies):
            self.outcome._settle(partial(read_reply, message.replies[0], self.spec.label))
            self.host.stop(None)
        elif isinstance(message, HostExited):
            error = RankExitError(message.text, self.spec.rank, message.returncode)
            self.outcome._settle(error=error)
        elif isinstance(message, HostStopped):
            self.outcome._settle(error=GangError(_CANCELLED))
            self.stopped._settle()


class TrainerService(WorkerService):
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._ranks: dict[str, _TrainerRank] = {}
        if not agent.in_child:
            executor: Any = WrappingExecutor(self._start)
            agent.teardown.enter_context(handling(self.worker.executors, EXECUTOR, executor))

    def ranks_of(self, turn: str) -> list[_TrainerRank]:
        return [rank for rank in self._ranks.values() if rank.spec.listener == turn]

    def _start(self, key: Key, task: Any, inputs: Mapping[Key, Any]) -> Any:
        if key in internals.cancelled_tasks(self.worker):
            raise GangError(_CANCELLED)
        marks = internals.annotations_of(self.worker, key)
        id = f"trainer-{uuid.uuid4().hex}"
        spec = Isolate(**{**marks[PROCESS], "id": id})
        task = WithLogLevels(task, marks.get(LOG_LEVELS, {}))
        rank = self._ranks[id] = _TrainerRank(self.agent, spec, task, inputs)
        rank.stopped._when_done(partial(self._ranks.pop, id))
        return rank.result

    @handles(OpenTrainerRank)
    def _open(self, message: OpenTrainerRank) -> None:
        host = _TrainerHost(
            self.agent, message.id, message.label, Block(message.gang, message.gang)
        )
        self.agent.service(HostService).open(host)

    @handles(GetTask)
    async def _get_task(self, message: GetTask, child: Child) -> tuple[list[Key], Parcel]:
        if (rank := self._ranks.get(message.id)) is None:
            raise GangError(_CANCELLED)
        inputs = {key: value for key, value in rank.inputs.items() if key not in rank.ports}
        what = f"the data of {rank.spec.label}"
        return rank.ports, await child.process.pipe.pack((rank.task, inputs), what)

    @handles(PutResult)
    def _put_result(self, message: PutResult, child: Child) -> None:
        parcel = child.process.pipe.parcels.claim(message.parcel)
        if rank := self._ranks.get(message.id):
            rank.parcel = parcel

    @handles(ReleasePorts)
    def _release_ports(self, message: ReleasePorts, child: Child) -> None:
        if rank := self._ranks.get(message.id):
            rank.release_ports()
