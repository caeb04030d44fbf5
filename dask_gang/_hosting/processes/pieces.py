"""A child's large arguments and results. Its worker moves them, and the two share their memory."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, cast

from dask_gang._channel.messages import Question, handles
from dask_gang._channel.worker import WorkerService
from dask_gang._hosting.processes.messages import ForWorker
from dask_gang._hosting.processes.parcels import Shipment
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._values.memory import Block
from dask_gang._values.pieces import Bulk, Piece, Reference
from dask_gang._values.worker import Pieces


class GetPieces(Question[Shipment], ForWorker):
    id: str
    reference: Reference


class PutPieces(Question[str], ForWorker):
    id: str
    reference: Reference
    shipment: Shipment


class ChildPieces(Pieces):
    async def receive_pieces(self, host: str, reference: Reference) -> list[Block]:
        pipe = cast("Pipe", self.agent.stream)
        return await pipe.ask_and_claim(GetPieces(host, reference), pipe.parcels.receive)

    async def deliver(self, host: str, value: Bulk) -> str:
        pipe = cast("Pipe", self.agent.stream)
        blocks = [piece.block for piece in value.pieces]
        shipment = await asyncio.to_thread(pipe.parcels.ship, blocks)
        return await pipe.ask(PutPieces(host, value.reference, shipment))


class PieceRelay(WorkerService):
    """The worker's end of `ChildPieces`. Its handlers also get the `worker.Child` that asks."""

    @handles(GetPieces)
    async def _get(self, message: GetPieces, child: Any) -> Shipment:
        reference = Reference(*message.reference)
        blocks = await self.agent.service(Pieces).receive_pieces(message.id, reference)
        pipe: Pipe = child.process.pipe
        return await asyncio.to_thread(pipe.parcels.ship, blocks)

    @handles(PutPieces)
    def _put(self, message: PutPieces, child: Any) -> Awaitable[str]:
        own = map(Piece, child.process.pipe.parcels.receive(message.shipment))
        parts = Reference(*message.reference).stream
        stream = [part if isinstance(part, bytes) else next(own) for part in parts]
        return self.agent.service(Pieces).deliver(message.id, Bulk(stream, list(own)))
