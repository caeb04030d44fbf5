"""Moves the bytes of checkpoints between a rank and its owner. Nothing else knows their route.

They pass through the scheduler in pieces. A rank has one piece under way at a time, so however
large a checkpoint is, the scheduler holds little of it and never spends long on one message.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from dask_gang._reports import messages

#: It asks the owner a question, and waits for the answer.
Ask = Callable[[messages.ToOwner], bytes]
#: The first fields of every message: the listener, the lease and the rank.
Origin = tuple[str, str, int]


def piece_bytes(ranks: int) -> int:
    """All the ranks of a run may move a checkpoint at once, so they share 8 MiB."""
    return max(min(2**23 // ranks, 2**21), 2**16)


def send(ask: Ask, origin: Origin, frames: Sequence[memoryview], size: int) -> None:
    """Give the owner the joined ``frames``, which it gets from `Depot.take`."""
    offset = 0
    for piece in _pieces(frames, size):
        ask(messages.PutPiece(*origin, offset, piece))
        offset += len(piece)


def fetch(ask: Ask, origin: Origin, latest: bool, size: int) -> bytearray:
    """The pickle of the owner's checkpoint. It is empty if there is none."""
    data = bytearray()
    while True:
        data += (piece := ask(messages.GetPiece(*origin, latest, len(data), size)))
        if len(piece) < size:
            return data


def _pieces(frames: Sequence[memoryview], size: int) -> Iterator[bytes]:
    parts: list[memoryview] = []
    room = size
    for frame in frames:
        while len(frame) > room:
            yield b"".join([*parts, frame[:room]])
            frame, parts, room = frame[room:], [], size
        parts.append(frame)
        room -= len(frame)
    yield b"".join(parts)


class Depot:
    """The owner's end, with what each rank is in the middle of sending or fetching."""

    def __init__(self) -> None:
        self._arriving: dict[int, bytearray] = {}
        self._leaving: dict[int, memoryview] = {}

    def put(self, message: messages.PutPiece) -> None:
        if message.offset == 0:
            self._arriving[message.rank] = bytearray()
        self._arriving[message.rank] += message.data

    def take(self, rank: int) -> bytearray:
        return self._arriving.pop(rank)

    def get(self, message: messages.GetPiece, data: bytes | bytearray | None) -> bytes:
        """Only the first piece reads ``data``, since a newer one may replace it meanwhile."""
        if message.offset == 0:
            self._leaving[message.rank] = memoryview(data or b"")
        piece = bytes(self._leaving[message.rank][message.offset :][: message.size])
        if len(piece) < message.size:
            del self._leaving[message.rank]
        return piece
