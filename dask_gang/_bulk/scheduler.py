"""Relays chunks. Each is a question, so a client has only a few of them here at any time."""

from __future__ import annotations

from collections.abc import Awaitable

from dask_gang._bulk import messages
from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._errors import WorkerLostError


class BulkService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._keepers: set[Peer] = set()

    @handles(messages.WriteChunk)
    def _write(self, message: messages.WriteChunk, peer: Peer) -> Awaitable[None]:
        return self._worker(message).ask(message)

    @handles(messages.ReadChunk)
    def _read(self, message: messages.ReadChunk, peer: Peer) -> Awaitable[bytes | memoryview]:
        return self._worker(message).ask(message)

    @handles(messages.DropPiece)
    def _drop(self, message: messages.DropPiece, peer: Peer) -> None:
        if worker := self.hub.workers.get(message.address):
            worker.send(message)

    @handles(messages.KeepsPieces)
    def _note_keeper(self, message: messages.KeepsPieces, peer: Peer) -> None:
        self._keepers.add(peer)

    def _worker(self, message: messages.ForAddress) -> Peer:
        if (worker := self.hub.workers.get(message.address)) is None:
            raise WorkerLostError(f"worker {message.address} has left the cluster")
        return worker

    def client_left(self, peer: Peer) -> None:
        if peer in self._keepers:
            self._keepers.remove(peer)
            for worker in self.hub.workers.values():
                worker.send(messages.KeeperLeft(peer.id))
