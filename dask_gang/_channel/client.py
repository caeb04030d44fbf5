"""A client's end of the channel. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import contextvars
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from distributed import Client
from distributed.comm import Comm, connect
from distributed.protocol.pickle import dumps

from dask_gang._channel import bootstrap
from dask_gang._channel.scheduler import PLUGIN_NAME
from dask_gang._channel.scope import SECEDING
from dask_gang._channel.stream import Problem, Stream, to_problem
from dask_gang._dask.client import scheduler_of
from dask_gang._errors import GangError, LeaseLostError

#: Gets ``(op, fields)`` for each message to its id, and at last ``("closed", {"problem": ...})``.
Listener = Callable[[str, dict[str, Any]], Any]


class Channel(Stream):
    """The one stream from a client to the scheduler.

    Each message from the scheduler has an ``id`` field and goes to ``listeners[id]``, if any.
    """

    def __init__(self, comm: Comm) -> None:
        super().__init__(comm, self._route)
        self.listeners: dict[str, Listener] = {}
        self._wrappers: set[AbstractContextManager[Any]] = set()
        self._teardown = ExitStack()
        self.use(SECEDING)
        broken = to_problem(LeaseLostError("the connection to the scheduler was lost"))
        self.serving = contextvars.Context().run(asyncio.create_task, self.serve(broken))

    def use(self, wrappers: AbstractContextManager[Any]) -> None:
        """Keep ``wrappers`` entered while the channel is open. Repeating it does nothing."""
        if wrappers not in self._wrappers and not self.problem:
            self._wrappers.add(wrappers)
            self._teardown.enter_context(wrappers)

    def close(self, problem: Problem) -> None:
        if self.problem:
            return
        super().close(problem)
        while self.listeners:
            self.listeners.popitem()[1]("closed", {"problem": problem})
        self._teardown.close()

    def _route(self, op: str, fields: dict[str, Any]) -> Any:
        listener = self.listeners.get(fields["id"])
        return None if listener is None else listener(op, fields)


async def open_channel(client: Client) -> Channel:
    """Register the plugin if it is missing, and connect."""
    await client
    scheduler = scheduler_of(client)
    try:
        await scheduler.register_scheduler_plugin(
            plugin=dumps(bootstrap.Recipe("scheduler_plugin")), name=PLUGIN_NAME, idempotent=True
        )
        comm = await connect(scheduler.address, **client.connection_args)
        label = f"{client.id} (pid {os.getpid()} on {socket.gethostname()})"
        await comm.write({"op": "gang_channel", "role": "client", "id": client.id, "label": label})
    except OSError as error:
        raise GangError(f"cannot reach the scheduler at {scheduler.address}: {error}") from error
    except (ImportError, ValueError) as error:
        raise GangError(str(error)) from error
    return Channel(comm)
