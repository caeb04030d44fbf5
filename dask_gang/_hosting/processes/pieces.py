"""A child's large arguments and results. Its worker moves them, and hands them over as parcels."""

from __future__ import annotations

import pickle
from collections.abc import Awaitable, Sequence
from typing import Any, cast

from dask_gang._bulk.packing import Reference
from dask_gang._bulk.worker import Pieces, Received
from dask_gang._channel.messages import Question, handles
from dask_gang._channel.worker import WorkerService
from dask_gang._hosting.processes.messages import ForWorker
from dask_gang._hosting.processes.parcels import Parcel, unpack
from dask_gang._hosting.processes.pipe import Pipe

#: A view keeps all of its parcel in memory, so an actor that keeps a small array gets a copy.
_MAPPED = 2**24


class GetPieces(Question[tuple[None, Parcel]], ForWorker):
    id: str
    reference: Reference


class PutPieces(Question[str], ForWorker):
    id: str
    reference: Reference
    parcel: Parcel


class ChildPieces(Pieces):
    async def receive_pieces(self, host: str, reference: Reference) -> list[Received]:
        _, buffers = await cast("Pipe", self.agent.stream).ask_parcel(GetPieces(host, reference))
        return [Received(view, shared=len(view) < _MAPPED) for view in unpack(buffers)]

    async def deliver(self, host: str, reference: Reference, views: Sequence[memoryview]) -> str:
        pipe = cast("Pipe", self.agent.stream)
        return await pipe.ask(PutPieces(host, reference, await _pack(pipe, views)))


class PieceRelay(WorkerService):
    """The worker's end. Its handlers also get the child that asks."""

    @handles(GetPieces)
    async def _get(self, message: GetPieces, child: Any) -> tuple[None, Parcel]:
        reference = Reference(*message.reference)
        received = await self.agent.service(Pieces).receive_pieces(message.id, reference)
        return None, await _pack(child.process.pipe, [one.view for one in received])

    @handles(PutPieces)
    def _put(self, message: PutPieces, child: Any) -> Awaitable[str]:
        buffers = unpack(child.process.pipe.parcels.claim(message.parcel))
        views = [memoryview(buffer) for buffer in buffers]
        return self.agent.service(Pieces).deliver(message.id, Reference(*message.reference), views)


async def _pack(pipe: Pipe, views: Sequence[memoryview]) -> Parcel:
    return await pipe.pack([pickle.PickleBuffer(view) for view in views], "a large value")
