"""A client's end of the channel. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import contextvars
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from distributed import Client
from distributed.comm import Comm, connect
from distributed.protocol.pickle import dumps

from dask_gang._channel.bootstrap import PLUGIN_NAME, Recipe
from dask_gang._channel.messages import Addressed, Ended, Problem, to_problem
from dask_gang._channel.stream import Stream
from dask_gang._dask.client import scheduler_of
from dask_gang._errors import GangError, LeaseLostError
from dask_gang._runtime.clients import CLOSED, Attachment, attachment_of
from dask_gang._runtime.scope import SECEDING


class Channel(Stream):
    """The one stream from a client to the scheduler."""

    def __init__(self, client: Client, comm: Comm) -> None:
        super().__init__(comm, self._route)
        self.client = client
        #: Each gets the messages with its id. A message to an id that has ended is dropped.
        self.listeners: dict[str, Callable[[Addressed], object]] = {}
        self._patches: set[AbstractContextManager[None]] = set()
        self._teardown = ExitStack()
        self.use(SECEDING)

    def use(self, patches: AbstractContextManager[None]) -> None:
        """Keep ``patches`` entered while the channel is open. Repeating it does nothing."""
        if patches not in self._patches and not self.problem:
            self._patches.add(patches)
            self._teardown.enter_context(patches)

    def close(self, problem: Problem) -> None:
        if self.problem:
            return
        super().close(problem)
        while self.listeners:
            id, listener = self.listeners.popitem()
            listener(Ended(id, problem))
        self._teardown.close()

    def _route(self, message: Addressed) -> object:
        listener = self.listeners.get(message.id)
        return None if listener is None else listener(message)


#: The latest attempt of each client to open a channel.
_attempts: dict[Client, asyncio.Task[Channel]] = {}


def open_channel_of(client: Client) -> Channel | None:
    """The client's channel, if it is open now. Any thread may call this."""
    attempt = _attempts.get(client)
    if attempt is None or not attempt.done() or attempt.cancelled() or attempt.exception():
        return None
    return None if attempt.result().problem else attempt.result()


async def channel_of(client: Client) -> Channel:
    """The client's channel. The first call registers the plugin and connects."""
    if channel := open_channel_of(client):
        return channel
    attachment, attempt = attachment_of(client), _attempts.get(client)
    if attempt is None:
        attachment.teardown.callback(_close, client)
    if attempt is None or attempt.done():
        # The channel outlives this caller, so it must not run in the caller's blocks.
        attempt = contextvars.Context().run(asyncio.create_task, _open(attachment))
        attempt.add_done_callback(lambda task: task.cancelled() or task.exception())
        _attempts[client] = attempt
    await asyncio.wait([attempt])
    if attempt.cancelled():
        raise GangError(CLOSED)
    return attempt.result()


async def _open(attachment: Attachment) -> Channel:
    client = attachment.client
    await client
    scheduler = scheduler_of(client)
    try:
        await scheduler.register_scheduler_plugin(
            plugin=dumps(Recipe("scheduler_plugin")), name=PLUGIN_NAME, idempotent=True
        )
        comm = await connect(scheduler.address, **client.connection_args)
        label = f"{client.id} (pid {os.getpid()} on {socket.gethostname()})"
        await comm.write({"op": "gang_channel", "role": "client", "id": client.id, "label": label})
    except OSError as error:
        raise GangError(f"cannot reach the scheduler at {scheduler.address}: {error}") from error
    except (ImportError, TypeError, ValueError) as error:
        raise GangError(str(error)) from error
    channel = Channel(client, comm)
    broken = to_problem(LeaseLostError("the connection to the scheduler was lost"))
    attachment.background.start(channel.serve(broken))
    return channel


def _close(client: Client) -> None:
    channel = open_channel_of(client)
    _attempts.pop(client).cancel()
    if channel is not None:
        channel.close(to_problem(LeaseLostError(CLOSED)))
