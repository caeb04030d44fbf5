"""Gives the frames of a large value names, by which workers ask for them."""

from __future__ import annotations

import asyncio
import os
import threading
import uuid
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dask_gang._values import memory
from dask_gang._values.memory import Block, Place, SharedBlock
from dask_gang._values.pickling import SMALL, TINY, Frames, flat, snapshot_of

#: The id of a piece, and its number of bytes.
Label = tuple[str, int]

#: Identifies this process together with its pid. Containers can have the same host name and pid,
#: and a fork inherits this value but gets another pid.
_PROCESS = uuid.uuid4().hex


class Reference(NamedTuple):
    """What a message carries for a large value. It arrives as a plain tuple."""

    #: The process that has the pieces.
    origin: str
    #: The pickle, in order, and its out-of-band buffers.
    stream: Sequence[bytes | Label]
    buffers: Sequence[Label]

    def labels(self) -> list[Label]:
        return [part for part in (*self.stream, *self.buffers) if not isinstance(part, bytes)]

    def count_bytes(self) -> int:
        parts = *self.stream, *self.buffers
        return sum(len(part) if isinstance(part, bytes) else part[1] for part in parts)

    def frames(self, blocks: Sequence[Block]) -> Frames:
        """The value's frames, given one block for each of `labels`. This may copy the blocks."""
        rest = iter(blocks)
        stream = [memoryview(p) if isinstance(p, bytes) else next(rest).view() for p in self.stream]
        return Frames(stream, [block.own() for block in rest])


#: A pickle as a message carries it.
Packed = bytes | Reference


class Piece:
    def __init__(self, block: Block) -> None:
        self.id = uuid.uuid4().hex
        self.block = block
        #: How many times the piece has been packed. Workers keep a piece that is used more than
        #: once.
        self.uses = 0
        #: Whether several workers will want the piece, so that it should cross to each host once.
        self.is_for_many = False
        self.moving = threading.Lock()
        by_id[self.id] = self

    @property
    def label(self) -> Label:
        return self.id, self.block.size


#: The pieces of this process, for as long as a `Bulk` has them.
by_id: weakref.WeakValueDictionary[str, Piece] = weakref.WeakValueDictionary()
#: A cache of pieces that do not change, by a hash of a sample of their content.
Known = weakref.WeakValueDictionary[int, Piece]
_snapshots = Known()


class Bulk:
    """A large value as its sender has it."""

    def __init__(self, stream: Sequence[bytes | Piece], buffers: Sequence[Piece] = ()) -> None:
        self.stream, self.buffers = stream, buffers
        self.pieces = [part for part in (*stream, *buffers) if isinstance(part, Piece)]
        for piece in self.pieces:
            piece.uses += 1
        self.reference = Reference(
            f"{_PROCESS} {os.getpid()}",
            [part if isinstance(part, bytes) else part.label for part in stream],
            [piece.label for piece in buffers],
        )

    def for_many(self) -> Bulk:
        for piece in self.pieces:
            piece.is_for_many = True
        return self


def packed(data: bytes | Bulk) -> Packed:
    """What a message carries for ``data``. Keep a `Bulk` until the message is answered."""
    return data if isinstance(data, bytes) else data.reference


def name(
    frames: Frames, snapshot: bool = False, known: Known | None = None, after: Bulk | None = None
) -> Bulk:
    """Make a `Bulk` of the frames. Without ``snapshot``, they must not change while it lives.

    Snapshots share their equal pieces, and so do values with the same ``known``. ``after`` is an
    earlier value to whose objects this pickle refers, and is put in front of it.
    """
    known = _snapshots if snapshot else known

    def piece(view: memoryview) -> Piece:
        if known is None:
            return Piece(Block(view))
        # The object may have changed since it was last packed, so only the content can tell whether
        # a piece is the same. Comparing is several times as quick as copying.
        must_copy, view = snapshot and view.c_contiguous, flat(view)
        sample = hash((len(view), bytes(view[:256]), bytes(view[:: len(view) // 256])))
        if (found := known.get(sample)) is None or not _equal(found.block, view):
            found = known[sample] = Piece(Block(snapshot_of(view) if must_copy else view))
        return found

    before = after or Bulk(())
    stream = [bytes(view) if len(view) < TINY else piece(view) for view in frames.stream]
    return Bulk([*before.stream, *stream], [*before.buffers, *map(piece, frames.buffers)])


async def share(pieces: Sequence[Piece]) -> list[Place] | None:
    """Move the pieces into shared memory, once, and say where they are. None if that fails."""
    if memory.may_share() and not all(isinstance(one.block, SharedBlock) for one in pieces):
        await asyncio.to_thread(_move, list(pieces))
    return memory.places_of([piece.block for piece in pieces])


def _move(pieces: list[Piece]) -> None:
    pieces = sorted(set(pieces), key=lambda piece: piece.id)
    with ExitStack() as stack, suppress(OSError):
        for piece in pieces:
            stack.enter_context(piece.moving)
        copies = memory.shared_copies([piece.block for piece in pieces])
        for piece, copy in zip(pieces, copies, strict=True):
            piece.block = copy


def _equal(block: Block, view: memoryview) -> bool:
    if block.size != len(view):
        return False
    if (own := block.view()).obj is view.obj:
        return True
    # ``==`` on memoryviews goes byte by byte, which is ten times slower than this.
    starts = range(0, len(view), SMALL)
    return all(bytes(own[i : i + SMALL]).startswith(view[i : i + SMALL]) for i in starts)
