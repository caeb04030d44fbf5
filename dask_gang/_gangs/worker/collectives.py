"""The collectives. Every rank combines values in rank order, so all get the same result."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import cloudpickle

from dask_gang._channel.messages import Problem
from dask_gang._gangs.worker.reduction import combine
from dask_gang._trainers import torch

#: A pickle and its out-of-band buffers.
Frames = Sequence[bytes | bytearray | memoryview]


class Link(torch.Link, Protocol):
    """What a rank needs of its host. `RankHost` describes each of these."""

    problem: Problem | None
    offers: dict[int, Frames]

    def pull(self, indexes: Sequence[int], part: int) -> list[Frames]: ...


#: How much of one collective's values, in all, may pass through the scheduler.
_INLINE_BYTES = 2**15
_WHOLE = -1


def broadcast(link: Link, value: Any, root: int) -> Any:
    call = f"broadcast(root={root})"
    heard = _announce(link, call, _pack(value) if link.index == root else ())
    return _collect(link, call, heard, [root])[0]


def allgather(link: Link, value: Any, call: str = "allgather()") -> list[Any]:
    return _collect(link, call, _announce(link, call, _pack(value)), range(len(link.members)))


def allreduce(link: Link, value: Any, op: str | Callable[[Any, Any], Any]) -> Any:
    size = len(link.members)
    if not isinstance(op, str):
        return functools.reduce(op, allgather(link, value, "allreduce(op=<function>)"))
    call = f"allreduce(op={op!r})"
    layout = ""
    if _is_array(value) and not value.dtype.hasobject and value.nbytes > _INLINE_BYTES:
        layout = f"{value.dtype} {value.shape}"
        slices = sys.modules["numpy"].array_split(value.ravel(), size)
        link.offers = dict(enumerate(map(_pack, slices)))
    heard = _announce(link, call, _pack(value), layout)
    if layout and all(other == layout for other in heard):
        # Each rank reduces one slice, so it moves two arrays' worth however large the gang is.
        own = combine([_unpack(frames) for frames in link.pull(range(size), link.index)], op)
        return sys.modules["numpy"].concatenate(allgather(link, own, call)).reshape(value.shape)
    return combine(_collect(link, call, heard, range(size)), op)


def _announce(link: Link, call: str, frames: Frames, layout: str = "") -> list[Frames | str]:
    """Meet, and hear from each rank its frames or, if they have to be pulled, a string."""
    small = sum(len(frame) for frame in frames) * len(link.members) <= _INLINE_BYTES
    link.offers = {**link.offers, _WHOLE: frames}
    return list(link.meet(call, [bytes(frame) for frame in frames] if small else layout))


def _collect(link: Link, call: str, heard: list[Frames | str], senders: Sequence[int]) -> list[Any]:
    large = [index for index in senders if isinstance(heard[index], str)]
    if large:
        for index, pulled in zip(large, link.pull(large, _WHOLE), strict=True):
            heard[index] = _own_copy(pulled)
        # The offers are views of the callers' arrays: nobody returns before all have been read.
        link.meet(call, None)
    link.offers = {}
    return [_unpack(cast(Frames, heard[index])) for index in senders]


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray


def _pack(value: Any) -> Frames:
    buffers: list[pickle.PickleBuffer] = []
    try:
        header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    except Exception as error:
        raise TypeError(f"the value of a collective cannot be pickled: {error}") from error
    return [header, *(buffer.raw() or b"" for buffer in buffers)]


def _own_copy(frames: Frames) -> Frames:
    """Writable, and shared with no other rank of this process."""
    return [frame if type(frame) is bytearray else bytearray(frame) for frame in frames]


def _unpack(frames: Frames) -> Any:
    header, *buffers = _own_copy(frames)
    return pickle.loads(header, buffers=buffers)
