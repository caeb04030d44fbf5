"""Moves checkpoints between code on a worker and its owner: large ones as `_bulk` does results.

A checkpoint is one ordinary pickle, without out-of-band buffers, so that it can be stored as it is.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import cloudpickle

from dask_gang._bulk.client import Transfers
from dask_gang._bulk.packing import SMALL, Bulk, Packed, Piece, Reference
from dask_gang._bulk.worker import Pieces
from dask_gang._channel.messages import Question
from dask_gang._channel.worker import Agent
from dask_gang._dask.buffers import empty_buffer
from dask_gang._errors import GangError
from dask_gang._hosting.host import CallHost
from dask_gang._reports.messages import Sent
from dask_gang._runtime.future import Work

T = TypeVar("T")

#: A copy holds the GIL, so the owner copies this many bytes at a time.
_SLICE = 2**22


def dump(checkpoint: Any, what: str = "the checkpoint") -> bytes | Bulk:
    """A `Bulk` has views of the caller's arrays. It has to be sent before the caller goes on."""
    frames = _Frames()
    try:
        cloudpickle.Pickler(frames, protocol=5).dump(checkpoint)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled: {error}") from error
    if sum(map(len, frames)) < SMALL:
        return b"".join(frames)
    views: list[memoryview] = []
    for is_small, group in groupby(frames, lambda frame: len(frame) < SMALL):
        same = list(group)
        views += [memoryview(b"".join(same))] if is_small else same
    return Bulk([Piece(view) for view in views], [])


class _Frames(list[memoryview]):
    """The pickler hands a large buffer over as it is."""

    def write(self, frame: bytes | bytearray | pickle.PickleBuffer) -> None:
        self.append(pickle.PickleBuffer(frame).raw())


class Courier:
    """The worker's end. ``run(work)`` runs a coroutine on the agent's loop and waits for it.

    ``id`` is that of the host, by which the scheduler finds the owner.
    """

    def __init__(self, agent: Agent, id: str, run: Callable[[Work[Any]], Any]) -> None:
        self.stream = agent.stream
        self.loop = agent.loop
        self._pieces = agent.service(Pieces)
        self._id = id
        self._run = run

    @classmethod
    def of(cls, host: CallHost) -> Courier:
        return cls(host.agent, host.id, host.run_on_loop)

    def ask(self, question: Question[T | None]) -> T:
        async def ask() -> T | None:
            return await self.stream.ask(question)

        answer: T | None = self._run(ask)
        if answer is None:
            raise GangError("this attempt has ended, so its reports and checkpoints are refused")
        return answer

    def send(self, data: bytes | Bulk) -> Sent:
        if isinstance(data, bytes):
            return data
        views = [piece.data for piece in data.pieces]
        return str(self._run(partial(self._pieces.deliver, self._id, data.reference, views)))

    def load(self, offered: Packed) -> Any:
        """The checkpoint of which the owner has made an `offer`."""
        if isinstance(offered, bytes):
            return pickle.loads(offered) if offered else None
        (piece,) = self._run(partial(self._pieces.receive_pieces, self._id, Reference(*offered)))
        return pickle.loads(piece.view)


def offer(data: bytes | memoryview | None) -> bytes | Bulk:
    """On the owner's side. Ranks can fetch a `Bulk` for as long as it is kept."""
    if data is None or len(data) < SMALL:
        return bytes(data or b"")
    piece = Piece(memoryview(data))
    piece.is_for_many = True
    return Bulk([piece], [])


async def receive(transfers: Transfers, sent: Sent) -> bytes | memoryview:
    """The pickle that a `Courier` has sent."""
    return sent if isinstance(sent, bytes) else await asyncio.to_thread(_join, transfers.take(sent))


def _join(views: list[memoryview]) -> memoryview:
    joined, end = empty_buffer(sum(map(len, views))), 0
    for view in views:
        for offset in range(0, len(view), _SLICE):
            part = view[offset : offset + _SLICE]
            joined[end : end + len(part)] = part
            end += len(part)
    return joined
