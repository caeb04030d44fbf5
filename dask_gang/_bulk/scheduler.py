"""Relays chunks. A client waits for the answer to each, so only a few are here at any time."""

from __future__ import annotations

from contextlib import suppress

from dask_gang._bulk import messages
from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask.patches import handling


class BulkService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._keepers: set[Peer] = set()
        hub.teardown.enter_context(handling(self.scheduler.handlers, messages.HANDLER, self._relay))

    async def _relay(self, address: str, request: dict[str, object]) -> object:
        """The answer is None if the worker has gone, which its caller is told in another way."""
        with suppress(OSError):
            if address in self.hub.workers:
                return await self.scheduler.rpc(address).gang_bulk(**request)
        return None

    @handles(messages.DropPiece)
    def _drop(self, message: messages.DropPiece, peer: Peer) -> None:
        if worker := self.hub.workers.get(message.address):
            worker.send(message)

    @handles(messages.KeepsPieces)
    def _note_keeper(self, message: messages.KeepsPieces, peer: Peer) -> None:
        self._keepers.add(peer)

    def client_left(self, peer: Peer) -> None:
        if peer in self._keepers:
            self._keepers.remove(peer)
            for worker in self.hub.workers.values():
                worker.send(messages.KeeperLeft(peer.id))
