"""A link is a stream from an actor's owner straight to its worker, which spares the scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Client
from distributed.comm import Comm, connect
from distributed.core import Status

from dask_gang._channel.messages import Message, Problem, to_problem
from dask_gang._channel.reach import try_directly
from dask_gang._channel.stream import Stream, greet, welcome
from dask_gang._channel.wire import Wire
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError
from dask_gang._hosting.worker import HostService

BROKEN = to_problem(GangError("the link has broken"))
_HANDLER = "gang_link"


async def open_link(
    client: Client, address: str, id: str, receive: Callable[[Any], object]
) -> Stream | None:
    """A link to the host with this id, or None if its worker cannot be reached."""

    async def attempt() -> Wire:
        comm = await connect(address, **client.connection_args)
        return await greet(comm, "owner", id, client.id, handler=_HANDLER)

    wire = await try_directly(client, address, attempt)
    return None if wire is None else Stream(wire, receive)


class LinkService(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        agent.teardown.enter_context(handling(self.worker.handlers, _HANDLER, self._serve))

    async def _serve(self, comm: Comm, role: str, id: str, label: str, plain_tcp: bool) -> Any:
        agent = self.agent
        # Behind a gateway, the same address may be that of a worker in another cluster.
        if id not in agent.service(HostService).hosts and id not in agent.relays:
            return None

        def receive(message: Message) -> object:
            # Replies take the link only once a message has come on it, because the owner may have
            # given up waiting for the connection.
            agent.links[id] = link
            return agent.route(message)

        link = Stream(await welcome(comm, plain_tcp), receive)
        try:
            await link.serve(BROKEN)
        finally:
            agent.links.pop(id, None)
        return Status.dont_reply

    def disconnected(self, problem: Problem) -> None:
        for link in self.agent.links.values():
            link.close(problem)
