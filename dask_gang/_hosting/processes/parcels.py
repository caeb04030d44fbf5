"""Hands large values between a worker and its child, as the descriptors of shared memory.

A *parcel* is the part of a message that stands for such a value, and a *shipment* says where its
blocks of bytes lie. The descriptors travel ahead on a socket of their own. The receiver has to
*claim* them, or they stay open until that socket closes.
"""

from __future__ import annotations

import itertools
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from dask_gang._errors import GangError
from dask_gang._values import memory, pickling
from dask_gang._values.memory import Block, SharedBlock
from dask_gang._values.pickling import Frames
from dask_gang._values.segments import Segment

#: For each block: the number of its segment's descriptor, its offset, its size, and
#: `Block.is_for_many`.
Shipment = Sequence[tuple[int, int, int, bool]]
#: A plain pickle, or a count and a shipment. That many of the first blocks are the pickle itself,
#: and the rest are its buffers.
Parcel = bytes | tuple[int, Shipment]
#: A parcel whose descriptors have been claimed, so that it has the blocks themselves.
Claimed = bytes | tuple[int, Sequence[Block]]

#: So many descriptors travel in one datagram. Linux allows 253.
_AT_ONCE = 128


class Parcels:
    """One end of a datagram socket that carries descriptors. Each is claimed once."""

    def __init__(self, carrier: socket.socket) -> None:
        self._carrier = carrier
        self._numbers = itertools.count(step=_AT_ONCE)
        self._arrived: dict[int, int] = {}
        carrier.setblocking(True)

    def pack(self, value: Any, what: str) -> Parcel:
        """Pickle and ship a value, on any thread. ``what`` names the value in errors."""
        try:
            frames = pickling.split(value, what, partial(_refuse_gpu_data, what))
        except TypeError as error:
            if isinstance(error.__cause__, GangError):
                raise error.__cause__ from None
            raise
        if isinstance(frames, bytes):
            return frames
        blocks = [Block(view) for view in (*frames.stream, *frames.buffers)]
        return len(frames.stream), self.ship(blocks)

    def ship(self, blocks: Sequence[Block]) -> Shipment:
        """Send the blocks' descriptors, on any thread. Blocks not in shared memory are copied."""
        shared = memory.shared_copies(blocks)
        segments = list(dict.fromkeys(block.segment for block in shared))
        numbers: dict[Segment, int] = {}
        for start in range(0, len(segments), _AT_ONCE):
            some = segments[start : start + _AT_ONCE]
            first = self.send_descriptors(*(segment.descriptor for segment in some))
            numbers.update(zip(some, itertools.count(first)))
        return [(numbers[one.segment], one.offset, one.size, one.is_for_many) for one in shared]

    def send_descriptors(self, *descriptors: int) -> int:
        """Send descriptors, and return the number that claims the first. The others count on."""
        number = next(self._numbers)
        socket.send_fds(self._carrier, [b"%d" % number], descriptors)
        return number

    def claim_descriptor(self, number: int) -> int:
        while number not in self._arrived:
            # The descriptor was sent before the message that names it.
            text, descriptors, flags, _ = socket.recv_fds(self._carrier, 32, _AT_ONCE)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self._arrived.update(enumerate(descriptors, int(text)))
            if flags & socket.MSG_CTRUNC:
                raise GangError(f"process {os.getpid()} has too many open files to take a value")
        return self._arrived.pop(number)

    def receive(self, shipment: Shipment) -> list[Block]:
        """Claim a shipment's blocks. Call this or `claim` on the event loop for every shipment."""
        numbers = {number for number, *_ in shipment}
        segments = {number: Segment(self.claim_descriptor(number)) for number in numbers}
        blocks: list[Block] = []
        for number, offset, size, is_for_many in shipment:
            blocks.append(SharedBlock(segments[number], offset, size))
            blocks[-1].is_for_many = is_for_many
        return memory.sparing_descriptors(blocks)

    def claim(self, parcel: Parcel) -> Claimed:
        return parcel if isinstance(parcel, bytes) else (parcel[0], self.receive(parcel[1]))

    def close(self) -> None:
        self._carrier.close()
        while self._arrived:
            os.close(self._arrived.popitem()[1])


def unpack(parcel: Claimed) -> Any:
    if isinstance(parcel, bytes):
        return pickling.unsplit(parcel)
    count, blocks = parcel
    views = [block.view() for block in blocks]
    return Frames(views[:count], views[count:]).load()


def _refuse_gpu_data(what: str, obj: Any) -> None:
    if _is_on_gpu(obj):
        kind = type(obj)
        raise GangError(
            f"{what} holds a {kind.__module__}.{kind.__qualname__}, which lives on a GPU "
            "and cannot be handed to another process. Keep the data in host memory and move "
            'it to the GPU in the rank, or use isolation="thread".'
        )


def _is_on_gpu(obj: Any) -> bool:
    if isinstance(obj, type):
        return False
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(obj, tensor):
        return obj.device.type not in ("cpu", "meta")
    name = "__cuda_array_interface__"
    described = hasattr(type(obj), name) or name in getattr(obj, "__dict__", ())
    return described or str(type(obj).__module__).startswith("cudf.")
