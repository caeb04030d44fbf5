"""A worker's end of the channel: an agent that passes messages on to services."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from distributed import Worker
from distributed.comm import connect

from dask_gang._channel import scope
from dask_gang._channel.stream import Background, Problem, Stream, to_problem
from dask_gang._dask.worker import around_execute
from dask_gang._errors import GangError, WorkerLostError

_EXTENSION = "dask-gang"


class WorkerService:
    """One feature's part on a worker. It adds its ops to ``agent.handlers`` when it is made.

    A handler is called as ``handler(**fields)``. Every hook runs on the worker's loop.
    """

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.worker = agent.worker

    def disconnected(self, problem: Problem) -> None:
        """The stream closed. The scheduler's services now count this worker as lost.

        May be called more than once.
        """

    def busy(self) -> bool:
        """Whether work from before a disconnection still runs, which delays reconnecting."""
        return False


S = TypeVar("S", bound=WorkerService)


class Agent:
    """The plugin as it is installed on a worker."""

    #: To the scheduler. A reconnection replaces it.
    stream: Stream

    def __init__(self, worker: Worker, services: Iterable[type[WorkerService]]) -> None:
        self.worker = worker
        self.loop = asyncio.get_running_loop()
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.background = Background()
        #: Unwound when the plugin is unregistered or the worker closes.
        self.teardown = ExitStack()
        self._kinds = services
        self._services: list[WorkerService] = []
        self._closed = False

    def service(self, kind: type[S]) -> S:
        return next(service for service in self._services if isinstance(service, kind))

    async def start(self) -> None:
        await self._connect()
        self.teardown.enter_context(
            around_execute(self.worker, scope.execute_in_scope(self.worker))
        )
        self.teardown.enter_context(scope.SECEDING)
        for kind in self._kinds:
            self._services.append(kind(self))
        self._start_serving()
        self.worker.extensions[_EXTENSION] = self

    def stop(self) -> None:
        self._closed = True
        self.worker.extensions.pop(_EXTENSION, None)
        self.stream.close(to_problem(WorkerLostError(f"worker {self.worker.address} is closing")))
        self._disconnect()
        self.background.close()
        self.teardown.close()

    async def _connect(self) -> None:
        address = self.worker.contact_address or self.worker.address
        comm = await connect(self.worker.scheduler.address, **self.worker.connection_args)
        await comm.write({"op": "gang_channel", "role": "worker", "id": address, "label": address})
        self.stream = Stream(comm, lambda op, fields: self.handlers[op](**fields))

    async def _serve(self) -> None:
        broken = to_problem(GangError("the worker lost its connection to the scheduler"))
        await self.stream.serve(broken)
        if not self._closed:
            self._disconnect()
            self.background.start(self._reconnect())

    def _start_serving(self) -> None:
        # Not in the context of the task or block that happened to register the plugin.
        self._serving = contextvars.Context().run(asyncio.create_task, self._serve())

    def _disconnect(self) -> None:
        assert self.stream.problem is not None
        for service in self._services:
            service.disconnected(self.stream.problem)

    async def _reconnect(self) -> None:
        while self.stream.problem:
            await asyncio.sleep(1)
            if not any(service.busy() for service in self._services):
                with suppress(OSError):
                    await self._connect()
        self._start_serving()


def agent_of(worker: Worker) -> Agent | None:
    """The worker's agent, if the plugin is set up there."""
    agent: Agent | None = worker.extensions.get(_EXTENSION)
    return agent
