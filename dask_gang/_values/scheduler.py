"""Relays chunks. A client waits for the answer to each, so only a few are here at any time."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from contextlib import suppress

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask.patches import handling
from dask_gang._values import messages
from dask_gang._values.transport import handler_of


class BulkService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        #: For each client for which workers keep pieces: an event that is set when the client
        #: leaves.
        self._left: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        hub.teardown.enter_context(handling(self.scheduler.handlers, messages.HANDLER, self._relay))

    async def _relay(self, address: str, request: dict[str, object]) -> object:
        """Pass a request on to a worker, or return None if the worker has gone.

        The caller learns of that loss in another way.
        """
        with suppress(OSError):
            if address in self.hub.workers:
                return await handler_of(self.scheduler.rpc(address))(**request)
        return None

    @handles(messages.DropPiece)
    def _drop(self, message: messages.DropPiece, peer: Peer) -> None:
        if worker := self.hub.workers.get(message.address):
            worker.send(message)

    @handles(messages.PingWorker)
    async def _ping(self, message: messages.PingWorker, peer: Peer) -> bool:
        worker = self.hub.workers.get(message.address)
        return worker is not None and await worker.answers_within(message.seconds)

    @handles(messages.AwaitLeaving)
    async def _await_leaving(self, message: messages.AwaitLeaving, peer: Peer) -> None:
        if message.client in self.hub.clients:
            await self._left[message.client].wait()

    def client_left(self, peer: Peer) -> None:
        if left := self._left.pop(peer.id, None):
            left.set()
