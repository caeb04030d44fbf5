"""The collectives. Every rank combines values in rank order, so all get the same result.

Each collective begins with an *announcement*: a short message from every rank to every other, which
carries a small value itself, and only the sizes of a large one. A large array is cut into one slice
for each rank. That moves as few bytes as a ring does, in two steps in place of one for each rank,
and keeps the order in which floats are added. A large value is sent to each host once, and the
ranks there share it: see `neighbours`.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

from dask_gang._dask.buffers import empty_buffer
from dask_gang._gangs.worker.neighbours import SLOT, Neighbours, Views
from dask_gang._gangs.worker.peers import Peers
from dask_gang._gangs.worker.reduction import combine, combine_into
from dask_gang._values import pickling
from dask_gang._values.pickling import Frames

#: The keys and indexes that lead to one element of a nest.
_Path = tuple[object, ...]
#: A value as it is announced: its pickle if that is small, or else the sizes of the pickle's parts
#: and of its buffers.
_Described = bytes | tuple[Sequence[int], Sequence[int]]


def barrier(peers: Peers) -> None:
    with peers.entered("barrier()"):
        peers.announce(None)


def broadcast(peers: Peers, value: Any, root: int) -> Any:
    own, described = _pack(value, peers) if peers.index == root else ((), b"")
    with peers.entered(f"broadcast(root={root})"):
        announced = {root: peers.announce(described)[root]}
        (pickled,) = _move(peers, own, announced)
    return pickling.unsplit(pickled)


def allgather(peers: Peers, value: Any, call: str = "allgather()") -> list[Any]:
    own, described = _pack(value, peers)
    with peers.entered(call):
        everyones = _move(peers, own, dict(enumerate(peers.announce(described))))
    return [pickling.unsplit(one) for one in everyones]


def allreduce(peers: Peers, value: Any, op: str | Callable[[Any, Any], Any]) -> Any:
    if not isinstance(op, str):
        return functools.reduce(op, allgather(peers, value, "allreduce(op=<function>)"))
    large: dict[_Path, Any] = {}

    def set_aside(path: _Path, element: Any) -> Any:
        if (array := _as_large_array(element, _carried(peers))) is None:
            return element
        large[path] = array, array is not element
        return 0

    own, described = _pack(_rebuilt(value, set_aside), peers)
    layout = repr([(path, a.dtype.str, a.shape, tensor) for path, (a, tensor) in large.items()])
    with peers.entered(f"allreduce(op={op!r})"):
        layouts, announced = zip(*peers.announce((layout, described)), strict=True)
        if len(set(layouts)) > 1:
            # `combine` knows whether such values go together, and what to say if they do not.
            large, (own, described) = {}, _pack(value, peers)
            announced = tuple(peers.announce(described))
        everyones = _move(peers, own, dict(enumerate(announced)))
        if large:
            near = peers.neighbours(sum(array.nbytes for array, _ in large.values()))
            reduced = {path: _reduce(peers, near, one, op) for path, (one, _) in large.items()}

    def put_back(path: _Path, element: Any) -> Any:
        if path not in large:
            return element
        return sys.modules["torch"].from_numpy(reduced[path]) if large[path][1] else reduced[path]

    result = combine([pickling.unsplit(one) for one in everyones], op)
    return _rebuilt(result, put_back) if large else result


def _move(peers: Peers, own: Views, announced: dict[int, _Described]) -> list[bytes | Frames]:
    """Bring each announced value to every rank. Each rank gets a copy that it may change."""
    sizes = {r: [*one[0], *one[1]] for r, one in announced.items() if not isinstance(one, bytes)}
    if not sizes:
        return cast("list[bytes | Frames]", list(announced.values()))
    near, me = peers.neighbours(sum(map(sum, sizes.values()))), peers.index
    held: dict[int, Views] = {
        source: own if source == me else [empty_buffer(size) for size in sizes[source]]
        for source in sizes
        if near.holder(source, me) == me
    }
    if len(announced) == 1:
        (root,) = sizes
        _spread(peers, held.get(root, ()), root, _far_holders(near, root))
    else:
        sources = dict.fromkeys(_far_holders(near, me), own) if me in sizes else {}
        peers.exchange(sources, {source: views for source, views in held.items() if source != me})
    values = near.hand_round(peers, held, sizes)

    def frames(source: int, count: int) -> Frames:
        found = Frames(values[source][:count], values[source][count:])
        return found.snapshot() if values[source] is own else found

    return [d if isinstance(d, bytes) else frames(r, len(d[0])) for r, d in announced.items()]


def _far_holders(near: Neighbours, source: int) -> list[int]:
    return sorted(set(near.firsts) - {near.firsts[source]})


def _spread(peers: Peers, views: Views, root: int, receivers: list[int]) -> None:
    """Broadcast buffers: the root sends each receiver one slice, which that sends to the others."""

    def slices(receiver: int) -> list[memoryview]:
        return [one[_slice(len(one), receivers.index(receiver), len(receivers))] for one in views]

    if peers.index == root:
        peers.exchange({peer: slices(peer) for peer in receivers}, {})
    elif peers.index in receivers:
        own, others = slices(peers.index), [peer for peer in receivers if peer != peers.index]
        peers.exchange({}, {root: own})
        peers.exchange(dict.fromkeys(others, own), {peer: slices(peer) for peer in others})


def _reduce(peers: Peers, near: Neighbours, array: Any, op: str) -> Any:
    """Reduce a large array: each rank combines one slice, and sends the result to the others.

    Ranks on one host use shared memory, where each has a *board* with a slot for every rank. A rank
    writes each neighbour's slice to that neighbour's slot of its own board, and its result to its
    own slot. One byte on their socket says that the slot is filled, and that the previous one was
    read.
    """
    numpy, size, me, flat = sys.modules["numpy"], peers.size, peers.index, array.ravel()
    result = numpy.empty(flat.shape, combine([flat[:0]] * size, op).dtype)
    # Sockets are quickest with few, long writes.
    most = SLOT if near.are_any() else 16 * SLOT
    length = min(most // result.itemsize, -(-len(flat) // size))
    close = [peer for peer in peers.others if near.is_near(peer)]
    signs = {peer: [memoryview(bytearray(1))] for peer in close}

    def slot(of: int, number: int, like: Any) -> Any:
        return numpy.frombuffer(near.slot(of, number), like.dtype, len(like))

    def room(unfilled: Any, count: int) -> Any:
        """A buffer for a peer's slice. Reusing the unfilled result saves allocating one."""
        fits = unfilled.dtype == flat.dtype and len(unfilled) >= count
        return unfilled[:count] if fits else numpy.empty(count, flat.dtype)

    def views(arrays: dict[int, Any]) -> dict[int, list[memoryview]]:
        return {peer: signs.get(peer) or [arrays[peer].view("u1").data] for peer in peers.others}

    for start in range(0, len(flat), length * size):
        cuts = {i: slice(start + i * length, start + (i + 1) * length) for i in range(size)}
        given, results = ({i: one[cut] for i, cut in cuts.items()} for one in (flat, result))
        parts = {p: room(results[p], len(given[me])) for p in peers.others if p not in signs}
        for peer in close:
            slot(me, peer, given[peer])[:] = given[peer]
            parts[peer] = slot(peer, me, given[me])
        peers.exchange(views(given), views(parts))
        combine_into(results[me], [parts.get(i, given[me]) for i in range(size)], op)
        if close:
            slot(me, me, results[me])[:] = results[me]
        peers.exchange(views(dict.fromkeys(cuts, results[me])), views(results))
        for peer in close:
            results[peer][:] = slot(peer, peer, results[peer])
    return result.reshape(array.shape)


def _slice(length: int, index: int, count: int) -> slice:
    return slice(length * index // count, length * (index + 1) // count)


def _as_large_array(value: Any, least: int) -> Any:
    """``value`` as a NumPy array of numbers, if it has at least ``least`` bytes. Otherwise None.

    A tensor is viewed as an array only for the types that NumPy sums as torch does.
    """
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and "numpy" in sys.modules:
        is_plain = value.is_cpu and not value.requires_grad and str(value.layout) == "torch.strided"
        if is_plain and str(value.dtype) in ("torch.float32", "torch.float64"):
            value = value.resolve_neg().numpy()
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return value if is_array and value.dtype.kind in "biufc" and value.nbytes >= least else None


def _rebuilt(nest: Any, change: Callable[[_Path, Any], Any], path: _Path = ()) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)(_rebuilt(one, change, (*path, i)) for i, one in enumerate(nest))
    if not isinstance(nest, dict):
        return change(path, nest)
    rebuilt = copy.copy(nest)
    for key, one in nest.items():
        rebuilt[key] = _rebuilt(one, change, (*path, key))
    return rebuilt


def _carried(peers: Peers) -> int:
    """The size in bytes below which a value goes in the announcement, which all peers get."""
    return max(pickling.SMALL // peers.size, pickling.TINY)


def _pack(value: Any, peers: Peers) -> tuple[Views, _Described]:
    """Pickle a value. Return the buffers to send after the announcement, and the announcement."""
    data = pickling.split(value, "the value of a collective", below=_carried(peers))
    if isinstance(data, bytes):
        return (), data
    stream, buffers = data.stream, [pickling.flat(view) for view in data.buffers]
    return [*stream, *buffers], ([*map(len, stream)], [*map(len, buffers)])
