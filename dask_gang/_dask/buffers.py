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
    """A new buffer. With NumPy installed it is not filled with zeros, as a ``bytearray`` is."""
    return host_array(size)


def copy_of(view: memoryview) -> memoryview:
    """Copy a buffer, with NumPy if imported: that releases the GIL, so the loop goes on."""
    numpy = sys.modules.get("numpy")
    return memoryview(bytearray(view) if numpy is None else numpy.array(view))


def as_frames(views: Sequence[memoryview]) -> list[object]:
    """Wrap buffers for one of Dask's messages. The receiver unwraps them with `own_frames`."""
    # Dask reads the first buffer into the memory behind its header, where an array would not be
    # aligned. So the first is one byte that means nothing.
    return [to_serialize(view) for view in (memoryview(bytearray(1)), *views)]


def unwrapped(frame: Any) -> memoryview:
    """The bytes of a frame on the scheduler, whose comms do not deserialize what they receive."""
    if isinstance(frame, Serialized):
        frame = merge_and_deserialize(frame.header, decompress(frame.header, frame.frames))
    return memoryview(frame.data if isinstance(frame, Serialize) else frame)


def own_frames(frames: Sequence[memoryview], address: str) -> list[memoryview]:
    """Frames that have come over a comm, as buffers that the receiver may change."""
    # Within one process, a comm hands over the sender's own objects.
    in_process = address.startswith("inproc://")
    return [copy_of(f) if in_process or f.readonly else f for f in frames[1:]]
