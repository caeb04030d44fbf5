"""Connects two ranks through their workers' own ports, so that no other port has to be open.

Each rank ends up with a plain socket. On TCP that is the connection itself. On any other kind of
comm, such as TLS, it is one end of a socket pair, and the worker copies bytes between the other end
and the comm.
"""

from __future__ import annotations

import asyncio
import socket
from contextlib import ExitStack, suppress
from typing import Any

from distributed.comm import Comm, connect
from distributed.core import Status

from dask_gang._channel.messages import handles
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.comms import is_plain_tcp, take_socket
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._gangs.messages import Connect
from dask_gang._gangs.worker.mesh import Connection
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._hosting.processes.worker import Child
from dask_gang._runtime.loops import start_task

_HANDLER = "gang_peer"
_PUMPED = 2**20


class WiringService(WorkerService):
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: Each connection that a rank here waits for, by the run's id, its index and its peer's.
        self._awaited: dict[tuple[str, int, int], asyncio.Future[Connection]] = {}
        #: An event that is set, and replaced, whenever `_awaited` gets an entry.
        self._added = asyncio.Event()
        if not agent.in_child:
            agent.teardown.enter_context(handling(self.worker.handlers, _HANDLER, self._serve))

    async def connect(self, request: Connect) -> Connection:
        """Connect to a peer, once that asks too. The rank with the higher index calls the other."""
        if isinstance(pipe := self.agent.stream, Pipe):
            number, unread = await pipe.ask(request)
            return socket.socket(fileno=pipe.parcels.claim_descriptor(number)), unread
        if request.own > request.peer:
            try:
                return await self._call(request)
            except OSError as error:
                peer = f"rank {request.peer} on {request.address}"
                raise WorkerLostError(f"cannot reach {peer}: {error}") from error
        key = request.run, request.own, request.peer
        awaited: asyncio.Future[Connection] = self.agent.loop.create_future()
        self._awaited[key] = awaited
        self._added.set()
        self._added = asyncio.Event()
        try:
            return await awaited
        finally:
            del self._awaited[key]

    @handles(Connect)
    async def _connect_child(self, request: Connect, child: Child) -> tuple[int, bytes]:
        connecting = asyncio.ensure_future(self.connect(request))
        try:
            while not (await asyncio.wait([connecting], timeout=1))[0]:
                if request.id not in child.hosts:
                    raise GangError("the rank has ended")
        finally:
            connecting.cancel()
        connection, unread = connecting.result()
        with connection:
            send = child.process.pipe.parcels.send_descriptors
            return await asyncio.to_thread(send, connection.fileno()), unread

    async def _call(self, request: Connect) -> Connection:
        comm = await connect(request.address, **self.worker.connection_args)
        with ExitStack() as on_failure:
            on_failure.callback(comm.abort)
            key = request.run, request.peer, request.own
            await comm.write({"op": _HANDLER, "key": key, "plain_tcp": is_plain_tcp(comm)})
            if not isinstance(plain_tcp := await comm.read(), bool):
                raise ConnectionRefusedError(f"its worker does not serve {_HANDLER!r}")
            await comm.write(True)
            on_failure.pop_all()
        return self._as_socket(comm, plain_tcp)[0]

    async def _serve(self, comm: Comm, key: Any, plain_tcp: bool) -> Status:
        # The caller sends nothing until it has our answer, so this read ends early only if it gives
        # up.
        reading = asyncio.ensure_future(comm.read())
        try:
            with suppress(OSError):
                while (key := tuple(key)) not in self._awaited and not reading.done():
                    added = asyncio.ensure_future(self._added.wait())
                    await asyncio.wait([reading, added], return_when=asyncio.FIRST_COMPLETED)
                    added.cancel()
                plain_tcp = plain_tcp and is_plain_tcp(comm)
                await comm.write(plain_tcp)
                await reading
                if (awaited := self._awaited.get(key)) is not None and not awaited.done():
                    connection, pumping = self._as_socket(comm, plain_tcp)
                    awaited.set_result(connection)
                    await asyncio.gather(*pumping)
        finally:
            reading.cancel()
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            comm.abort()
        return Status.dont_reply

    def _as_socket(
        self, comm: Comm, plain_tcp: bool
    ) -> tuple[Connection, list[asyncio.Task[None]]]:
        """Turn a comm into a rank's connection. Also return the task that copies for it, if any."""
        if plain_tcp:
            try:
                return take_socket(comm, lambda: None), []
            finally:
                comm.abort()
        ours, theirs = socket.socketpair()
        return (theirs, b""), [start_task(self.agent.loop, _pump(comm, ours))]


async def _pump(comm: Comm, near: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    near.setblocking(False)
    comm.allow_offload = False

    async def outwards() -> None:
        with suppress(OSError):
            while data := await loop.sock_recv(near, _PUMPED):
                await comm.write(data)
            await comm.close()  # Unlike ``abort``, this lets the peer read all that was sent.

    async def inwards() -> None:
        with suppress(OSError):
            while True:
                await loop.sock_sendall(near, await comm.read())

    tasks = [asyncio.ensure_future(outwards()), asyncio.ensure_future(inwards())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        comm.abort()
        await asyncio.wait(tasks)
        near.close()
