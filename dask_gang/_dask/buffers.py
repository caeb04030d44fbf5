"""Sends buffers over Dask's comms without copying them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from distributed.protocol import Serialize, Serialized, to_serialize
from distributed.protocol.compression import decompress
from distributed.protocol.serialize import merge_and_deserialize
from distributed.protocol.utils import host_array


def empty_buffer(size: int) -> memoryview:
    """Unlike a ``bytearray``, it is not filled with zeros first, if NumPy is installed."""
    return host_array(size)


def copy_of(view: memoryview) -> memoryview:
    """NumPy copies without the GIL, so the loop goes on sending meanwhile."""
    numpy = sys.modules.get("numpy")
    return memoryview(bytearray(view) if numpy is None else numpy.array(view))


def as_frames(views: Sequence[memoryview]) -> list[object]:
    """For a message, whose receiver calls `own_frames`."""
    # Dask reads the first buffer into the memory behind its header, where an array would not be
    # aligned. So the first is one byte that means nothing.
    return [to_serialize(view) for view in (memoryview(bytearray(1)), *views)]


def unwrapped(frame: Any) -> memoryview:
    """A frame as the scheduler gets it, whose connections leave all data as it was sent."""
    if isinstance(frame, Serialized):
        frame = merge_and_deserialize(frame.header, decompress(frame.header, frame.frames))
    return memoryview(frame.data if isinstance(frame, Serialize) else frame)


def own_frames(frames: Sequence[memoryview], address: str) -> list[memoryview]:
    """Frames that have come over a comm, as buffers that the receiver may change."""
    # Within one process, a comm hands over the sender's own objects.
    in_process = address.startswith("inproc://")
    return [copy_of(f) if in_process or f.readonly else f for f in frames[1:]]
