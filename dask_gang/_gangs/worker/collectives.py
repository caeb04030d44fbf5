"""The collectives. Every rank combines values in rank order, so all get the same result.

Each begins with an announcement from every rank to every other, which carries small values.
A large array is cut into one slice for each rank. That moves as few bytes as a ring does, in two
steps in place of one for each rank, and keeps the order in which floats are added.
"""

from __future__ import annotations

import copy
import functools
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dask_gang._dask.buffers import copy_of, empty_buffer
from dask_gang._gangs.worker.peers import Peers
from dask_gang._gangs.worker.reduction import combine, combine_into
from dask_gang._runtime import payload

#: A pickle and its out-of-band buffers.
Frames = Sequence[memoryview]
#: The keys and indexes that lead to one element of a nest.
_Path = tuple[object, ...]

#: A value of more bytes is not sent until its receiver is known to be reading.
_SMALL = 2**15
#: An array is reduced in slices of at most this many bytes, which stay in the processor's cache.
_SLICE = 2**20


def barrier(peers: Peers) -> None:
    with peers.entered("barrier()"):
        peers.announce(None)


def broadcast(peers: Peers, value: Any, root: int) -> Any:
    is_root = peers.index == root
    own = _pack(value) if is_root else ()
    with peers.entered(f"broadcast(root={root})"):
        frames, is_coming = _frames_for(peers.announce(_described(own))[root], own, is_root)
        if is_coming:
            _spread(peers, own if is_root else frames, root)
    return _unpack(frames)


def allgather(peers: Peers, value: Any, call: str = "allgather()") -> list[Any]:
    own = _pack(value)
    with peers.entered(call):
        everyones = _gather(peers, own, peers.announce(_described(own)))
    return [_unpack(frames) for frames in everyones]


def allreduce(peers: Peers, value: Any, op: str | Callable[[Any, Any], Any]) -> Any:
    if not isinstance(op, str):
        return functools.reduce(op, allgather(peers, value, "allreduce(op=<function>)"))
    large: dict[_Path, Any] = {}

    def set_aside(path: _Path, element: Any) -> Any:
        if (array := _as_large_array(element)) is None:
            return element
        large[path] = array, array is not element
        return 0

    own = _pack(_rebuilt(value, set_aside))
    layout = repr([(path, a.dtype.str, a.shape, tensor) for path, (a, tensor) in large.items()])
    with peers.entered(f"allreduce(op={op!r})"):
        layouts, described = zip(*peers.announce((layout, _described(own))), strict=True)
        if len(set(layouts)) > 1:
            # `combine` knows whether such values go together, and what to say if they do not.
            large, own = {}, _pack(value)
            described = tuple(peers.announce(_described(own)))
        everyones = _gather(peers, own, described)
        reduced = {path: _reduce(peers, array, op) for path, (array, _) in large.items()}

    def put_back(path: _Path, element: Any) -> Any:
        if path not in large:
            return element
        return sys.modules["torch"].from_numpy(reduced[path]) if large[path][1] else reduced[path]

    result = combine([_unpack(frames) for frames in everyones], op)
    return _rebuilt(result, put_back) if large else result


def _gather(peers: Peers, own: Frames, described: Sequence[Any]) -> list[Frames]:
    found = [_frames_for(one, own, index == peers.index) for index, one in enumerate(described)]
    sources = dict.fromkeys(peers.others, own) if found[peers.index][1] else {}
    targets = {peer: found[peer][0] for peer in peers.others if found[peer][1]}
    if sources or targets:
        peers.exchange(sources, targets)
    return [frames for frames, _ in found]


def _spread(peers: Peers, frames: Frames, root: int) -> None:
    """The root gives each other rank a slice, and those pass theirs on to each other."""
    receivers = [index for index in range(peers.size) if index != root]

    def slices(receiver: int) -> list[memoryview]:
        return [
            frame[_slice(len(frame), receivers.index(receiver), len(receivers))] for frame in frames
        ]

    if peers.index == root:
        peers.exchange({peer: slices(peer) for peer in receivers}, {})
    else:
        own, others = slices(peers.index), [peer for peer in peers.others if peer != root]
        peers.exchange({}, {root: own})
        peers.exchange(dict.fromkeys(others, own), {peer: slices(peer) for peer in others})


def _reduce(peers: Peers, array: Any, op: str) -> Any:
    """Each rank combines one slice, and gives the result to the others."""
    numpy, size, flat = sys.modules["numpy"], peers.size, array.ravel()
    result = numpy.empty(flat.shape, combine([flat[:0]] * size, op).dtype)
    length = min(_SLICE // flat.itemsize, -(-len(flat) // size))
    arriving = {peer: numpy.empty(length, flat.dtype) for peer in peers.others}

    def views(arrays: dict[int, Any]) -> dict[int, list[memoryview]]:
        return {peer: [arrays[peer].view("u1").data] for peer in peers.others}

    for start in range(0, len(flat), length * size):
        cuts = {i: slice(start + i * length, start + (i + 1) * length) for i in range(size)}
        own = flat[cuts[peers.index]]
        parts = {peer: buffer[: len(own)] for peer, buffer in arriving.items()}
        peers.exchange(views({i: flat[cut] for i, cut in cuts.items()}), views(parts))
        results = {i: result[cut] for i, cut in cuts.items()}
        combine_into(results[peers.index], [parts.get(i, own) for i in range(size)], op)
        peers.exchange(views(dict.fromkeys(cuts, results[peers.index])), views(results))
    return result.reshape(array.shape)


def _slice(length: int, index: int, count: int) -> slice:
    return slice(length * index // count, length * (index + 1) // count)


def _as_large_array(value: Any) -> Any:
    """A large array of numbers, or such a view of a tensor whose sums are the same. Else None."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and "numpy" in sys.modules:
        is_plain = value.is_cpu and not value.requires_grad and str(value.layout) == "torch.strided"
        if is_plain and str(value.dtype) in ("torch.float32", "torch.float64"):
            value = value.resolve_neg().numpy()
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return value if is_array and value.dtype.kind in "biufc" and value.nbytes > _SMALL else None


def _rebuilt(nest: Any, change: Callable[[_Path, Any], Any], path: _Path = ()) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)(_rebuilt(one, change, (*path, i)) for i, one in enumerate(nest))
    if not isinstance(nest, dict):
        return change(path, nest)
    rebuilt = copy.copy(nest)
    for key, one in nest.items():
        rebuilt[key] = _rebuilt(one, change, (*path, key))
    return rebuilt


def _pack(value: Any) -> Frames:
    buffers: list[pickle.PickleBuffer] = []
    header = io.BytesIO()
    try:
        payload.Pickler(header, protocol=5, buffer_callback=buffers.append).dump(value)
    except Exception as error:
        raise TypeError(f"the value of a collective cannot be pickled: {error}") from error
    return [memoryview(header.getvalue()), *(buffer.raw() or memoryview(b"") for buffer in buffers)]


def _described(frames: Frames) -> Sequence[bytes] | Sequence[int]:
    """What is announced: the frames if they are small, and else their sizes."""
    sizes = [len(frame) for frame in frames]
    return sizes if sum(sizes) > _SMALL else [bytes(frame) for frame in frames]


def _frames_for(described: Sequence[Any], own: Frames, is_own: bool) -> tuple[Frames, bool]:
    """Writable frames for what a rank has announced, and whether they are yet to be sent."""
    if not isinstance(described[0], int):
        return [memoryview(bytearray(frame)) for frame in described], False
    return [*map(copy_of, own)] if is_own else [*map(empty_buffer, described)], True


def _unpack(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])
