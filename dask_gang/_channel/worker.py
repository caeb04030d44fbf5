"""A worker's end of the channel: an agent that passes messages on to services."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from distributed import Worker
from distributed.comm import connect
from distributed.core import Status

from dask_gang._channel.messages import ClusterId, Message, Problem, Receiver, Router, to_problem
from dask_gang._channel.stream import PLUGIN_REMOVED, Stream, greet
from dask_gang._dask.worker import CLUSTER, lifetime_of
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._runtime import scope
from dask_gang._runtime.future import Background
from dask_gang._runtime.loops import run_logged

_EXTENSION = "dask-gang"
_IN_CHILD = "dask-gang in a child"


class WorkerService(Receiver):
    """One feature's part on a worker. Its handlers and hooks run on the worker's loop."""

    #: Whether the worker's child processes run this service too, because their hosts need it.
    in_children = False

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.worker = agent.worker

    def disconnected(self, problem: Problem) -> None:
        """The stream closed, so the scheduler counts this worker as lost. May be called again."""

    def busy(self) -> bool:
        """Whether work from before a disconnection still runs, which delays reconnecting."""
        return False


class Agent(Router[WorkerService]):
    """The plugin as it is installed on a worker, or in one of its child processes."""

    #: The stream to the scheduler, once the services are made. A reconnection replaces it.
    stream: Stream

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self.worker = worker
        self.loop = asyncio.get_running_loop()
        self.background = Background(self.loop, f"worker {worker.address} is closing")
        #: Cleanups that run when the plugin is unregistered or the worker closes.
        self.teardown = ExitStack()
        #: Whether `worker` is only a stand-in, and `stream` leads to the real one.
        self.in_child = False
        #: For each host that runs in a child, by its id: the function that forwards its messages
        #: there.
        self.relays: dict[str, Callable[[Any], object]] = {}
        #: The streams that come straight from the owners of hosts, by the host's id.
        self.links: dict[str, Stream] = {}
        self._closed = False

    def stream_for(self, id: str) -> Stream:
        """The stream to a host's owner: its direct link, or else the scheduler's. Thread-safe."""
        return self.links.get(id, self.stream)

    def route(self, message: Message, *args: object) -> object:
        if type(message) is ClusterId:
            self.worker.extensions[CLUSTER] = message.cluster
            return None
        if self.relays and (relay := self.relays.get(getattr(message, "id", ""))):
            return relay(message)
        return super().route(message, *args)

    def route_here(self, message: Message, *args: object) -> object:
        """Give a message to a service of this process, whatever its ``id``."""
        return super().route(message, *args)

    def attach(self, stream: Stream, services: Iterable[type[WorkerService]]) -> None:
        """Start the services in a child process, which calls this in place of `start`."""
        self.stream, self.in_child = stream, True
        self.worker.extensions[_IN_CHILD] = self
        for service in services:
            self.add(service(self))

    async def start(self, services: Iterable[type[WorkerService]]) -> None:
        try:
            self.teardown.enter_context(scope.scoping_tasks(self.worker))
            self.teardown.enter_context(scope.SECEDING)
            for service in services:
                self.add(service(self))
            # This comes last, because the scheduler gives work to any worker that has connected.
            await self._connect()
        except BaseException:
            self.background.close()
            run_logged(self.teardown.close)
            raise
        # The stream must not inherit the context of the task or block that registered the plugin.
        self._serving = contextvars.Context().run(asyncio.create_task, self._serve())
        self.worker.extensions[_EXTENSION] = self

    def stop(self) -> None:
        self._closed = True
        self.worker.extensions.pop(_EXTENSION, None)
        self.worker.extensions.pop(CLUSTER, None)
        if self.stream.problem:
            self._serving.cancel()  # `_serve` is trying to reconnect.
        closing = to_problem(WorkerLostError(f"worker {self.worker.address} is closing"))
        stays = self.worker.status in (Status.running, Status.paused)
        self.stream.close(PLUGIN_REMOVED if stays else closing)
        self._disconnect()
        self.background.close()
        run_logged(self.teardown.close)

    async def _connect(self) -> None:
        address = self.worker.contact_address or self.worker.address
        comm = await connect(self.worker.scheduler.address, **self.worker.connection_args)
        wire = await greet(comm, "worker", address, address, lifetime=lifetime_of(self.worker))
        self.stream = Stream(wire, self.route)

    async def _serve(self) -> None:
        broken = to_problem(GangError("the worker lost its connection to the scheduler"))
        while True:
            await self.stream.serve(broken)
            if self._closed:
                return
            self._disconnect()
            while self.stream.problem:
                await asyncio.sleep(1)
                if not any(service.busy() for service in self.services):
                    with suppress(OSError, GangError):
                        await self._connect()

    def _disconnect(self) -> None:
        assert self.stream.problem is not None
        for service in self.services:
            run_logged(partial(service.disconnected, self.stream.problem))


def agent_of(worker: Worker) -> Agent | None:
    """The worker's agent, if the plugin is set up there."""
    agent: Agent | None = worker.extensions.get(_EXTENSION)
    return agent


def nearest_agent(worker: Worker) -> Agent | None:
    """Like `agent_of`, but in a child process it is the child's own, with its fewer services."""
    return agent_of(worker) or worker.extensions.get(_IN_CHILD)
