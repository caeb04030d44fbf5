"""Moves checkpoints between code on a worker and its owner. Large ones go through `_values`.

A checkpoint is one ordinary pickle, without out-of-band buffers, so that it can be stored as it is.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from dask_gang._channel.messages import Question
from dask_gang._channel.worker import Agent
from dask_gang._dask.buffers import empty_buffer
from dask_gang._errors import CheckpointError, GangError
from dask_gang._hosting.host import CallHost
from dask_gang._reports import messages
from dask_gang._reports.messages import Sent
from dask_gang._runtime.future import Future, Work
from dask_gang._values import pieces
from dask_gang._values.client import Transfers
from dask_gang._values.pickling import SMALL, Frames, Splitter
from dask_gang._values.pieces import Bulk, Packed, Reference
from dask_gang._values.worker import Pieces

T = TypeVar("T")

#: A copy holds the GIL, so the owner copies this many bytes at a time.
_SLICE = 2**22
#: In place of a piece that a rank could not send or store. Its step is dropped.
LOST = messages.Piece(None, None, None)


def dump(checkpoint: Any, what: str = "the checkpoint", snapshot: bool = False) -> list[memoryview]:
    """Pickle a checkpoint into frames. Unless ``snapshot``, some are views of its live arrays."""
    splitter = Splitter(in_band=True)
    try:
        splitter.add(checkpoint, what)
    except TypeError as error:
        if isinstance(cause := error.__cause__, OSError):  # Such as a `Folder` without its files.
            raise CheckpointError(cause.errno, f"{what} cannot be read: {cause}") from cause
        raise
    frames = splitter.frames()
    return list((frames.snapshot() if snapshot else frames).stream)


def if_small(frames: Sequence[memoryview]) -> bytes | None:
    return b"".join(frames) if sum(map(len, frames)) < SMALL else None


class Courier:
    """Sends and fetches checkpoints on a worker.

    ``run(work)`` runs a coroutine on the agent's loop and waits for it. ``id`` names the host of
    the code, by which the scheduler finds the owner.
    """

    def __init__(self, agent: Agent, id: str, run: Callable[[Work[Any]], Any]) -> None:
        self.stream = agent.stream
        self.loop = agent.loop
        self._pieces = agent.service(Pieces)
        self._id = id
        self._run = run

    def ask(self, question: Question[T | None]) -> T:
        async def ask() -> T | None:
            return await self.stream.ask(question)

        answer: T | None = self._run(ask)
        if answer is None:
            raise GangError("this attempt has ended, so its reports and checkpoints are refused")
        return answer

    def check(self) -> None:
        """Raise if the code that uses this courier has been told to stop."""

    def wait(self, future: Future[T]) -> T:
        return future.result()

    def send(self, views: Sequence[memoryview]) -> Sent:
        """Return when the owner has the pickle, or at once if a message can carry it."""
        if (small := if_small(views)) is not None:
            return small
        return str(self._run(partial(self._pieces.deliver, self._id, pieces.name(Frames(views)))))

    def load(self, offered: Packed) -> Any:
        """Fetch and unpickle a checkpoint of which the owner has made an `offer`."""
        if isinstance(offered, bytes):
            return pickle.loads(offered) if offered else None
        reference = Reference(*offered)
        blocks = self._run(partial(self._pieces.receive_pieces, self._id, reference))
        return reference.frames(blocks).load()


class HostCourier(Courier):
    """The courier of a rank or an actor, whose waits raise when that is stopped."""

    def __init__(self, host: CallHost) -> None:
        super().__init__(host.agent, host.id, host.run_on_loop)
        self._host = host

    def check(self) -> None:
        self._host.check()

    def wait(self, future: Future[T]) -> T:
        return self._host.wait(future)


def offer(data: bytes | memoryview | None) -> bytes | Bulk:
    """On the owner, make a pickle fetchable. Ranks can fetch a `Bulk` while it is referenced."""
    if data is None or len(data) < SMALL:
        return bytes(data or b"")
    return pieces.name(Frames([memoryview(data)])).for_many()


def take(transfers: Transfers | None, sent: Sent | None) -> list[memoryview]:
    """The parts of the pickle that a `Courier` has sent."""
    if not isinstance(sent, str):
        return [memoryview(sent or b"")]
    assert transfers is not None
    return list(transfers.take(sent).stream)


async def join(views: list[memoryview]) -> bytes | memoryview:
    return if_small(views) or await asyncio.to_thread(_join, views)


async def receive(transfers: Transfers, sent: Sent) -> bytes | memoryview:
    return sent if isinstance(sent, bytes) else await join(take(transfers, sent))


def _join(views: list[memoryview]) -> memoryview:
    joined, end = empty_buffer(sum(map(len, views))), 0
    for view in views:
        for offset in range(0, len(view), _SLICE):
            part = view[offset : offset + _SLICE]
            joined[end : end + len(part)] = part
            end += len(part)
    return joined
