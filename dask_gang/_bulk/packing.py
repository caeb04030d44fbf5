"""Pickles a value into pieces that are views of its large buffers, and puts it together again."""

from __future__ import annotations

import io
import os
import pickle
import socket
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from dask_gang._dask.buffers import copy_of
from dask_gang._runtime import payload

#: A pickle with fewer bytes travels inside its message.
SMALL = 2**18
#: A buffer with fewer bytes stays in its pickle, and a rest of a pickle stays in the reference.
_TINY = 2**14
#: A long pickle is cut after this many bytes, so that two which differ in one place share the rest.
_CUT = 2**20

#: The id of a piece, and its number of bytes.
Label = tuple[str, int]


class Reference(NamedTuple):
    """What a message carries for a large value. It arrives as a plain tuple."""

    #: The process that has the pieces.
    origin: str
    #: The pickle, in order, and its out-of-band buffers.
    stream: Sequence[bytes | Label]
    buffers: Sequence[Label]

    def labels(self) -> list[Label]:
        return [part for part in (*self.stream, *self.buffers) if not isinstance(part, bytes)]


#: A pickle as a message carries it.
Packed = bytes | Reference


class Piece:
    def __init__(self, data: memoryview) -> None:
        self.id = uuid.uuid4().hex
        self.data = data
        #: In how many places it has been packed. Workers keep a piece that is in several.
        self.uses = 0
        #: Whether several workers will want it, so that the scheduler is to relay it only once.
        self.is_for_many = False
        pieces[self.id] = self


#: The pieces of this process by their ids, for as long as a `Bulk` has them.
pieces: weakref.WeakValueDictionary[str, Piece] = weakref.WeakValueDictionary()
#: Pieces that do not change, by a sample of their content.
Known = weakref.WeakValueDictionary[int, Piece]
_copies = Known()


class Bulk:
    """A large value as its sender has it."""

    def __init__(self, stream: Sequence[bytes | Piece], buffers: Sequence[Piece]) -> None:
        self.stream, self.buffers = stream, buffers
        self.pieces = [part for part in (*stream, *buffers) if isinstance(part, Piece)]
        for piece in self.pieces:
            piece.uses += 1
        self.reference = Reference(
            f"{os.getpid()} on {socket.gethostname()}",
            [part if isinstance(part, bytes) else (part.id, len(part.data)) for part in stream],
            [(piece.id, len(piece.data)) for piece in buffers],
        )


class Writer:
    """Pickles values. ``snapshot`` says whether they may change before they have been sent.

    Writers that take no snapshots find the pieces that they have in common through ``known``.
    """

    def __init__(
        self,
        snapshot: bool,
        pickler: Callable[..., Any] = payload.Pickler,
        known: Known | None = None,
    ) -> None:
        self._snapshot = snapshot
        self._known = _copies if snapshot else known
        self._parts: list[bytes | bytearray] = []
        self._buffers: list[memoryview] = []
        # Neither function may refer to this object, or a cycle would keep the values alive.
        file, buffers = SimpleNamespace(write=self._parts.append), self._buffers

        def is_tiny(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _TINY:
                buffers.append(raw)
            return raw.nbytes < _TINY

        self.pickler = pickler(file, protocol=5, buffer_callback=is_tiny)

    def dump(self, value: object, what: str, after: Bulk | None = None) -> bytes | Bulk:
        """Call it once. A value that comes ``after`` another may refer to that one's objects."""
        try:
            self.pickler.dump(value)
        except Exception as error:
            raise TypeError(f"{what} cannot be pickled: {error}") from error
        parts, buffers = self._parts, self._buffers
        if after is None and sum(map(len, parts)) + sum(map(len, buffers)) < SMALL:
            return _inline(parts, buffers)
        stream = [part if len(part) < _TINY else self._piece(part) for part in _regrouped(parts)]
        own = [self._piece(buffer) for buffer in buffers]
        before = after or Bulk((), ())
        return Bulk([*before.stream, *stream], [*before.buffers, *own])

    def _piece(self, data: bytes | memoryview) -> Piece:
        if self._known is None:
            return Piece(memoryview(data))
        # Comparing is several times as quick as copying, and the object may have changed since
        # it was last packed, so it is the content that tells whether a piece is the same.
        view = memoryview(data)
        sample = hash((len(view), bytes(view[:256]), bytes(view[:: len(view) // 256])))
        known = self._known.get(sample)
        if known is None or not _equal(known.data, view):
            may_change = self._snapshot and not isinstance(data, bytes)
            known = self._known[sample] = Piece(copy_of(view) if may_change else view)
        return known


def _equal(one: memoryview, other: memoryview) -> bool:
    if len(one) != len(other):
        return False
    if one.obj is other.obj:
        return True
    # Views compare themselves byte by byte, which is ten times slower than this.
    starts = range(0, len(one), SMALL)
    return all(bytes(one[i : i + SMALL]).startswith(other[i : i + SMALL]) for i in starts)


def _inline(parts: Sequence[bytes | bytearray], buffers: Sequence[memoryview]) -> bytes:
    if not buffers:
        return b"".join(parts)
    return pickle.dumps(_WithBuffers(b"".join(parts), [bytearray(view) for view in buffers]), 5)


class _WithBuffers(NamedTuple):
    """It unpickles as the value of a pickle that has out-of-band buffers."""

    data: bytes
    buffers: Sequence[bytearray]

    def __reduce__(self) -> tuple[Any, ...]:
        return _loads, tuple(self)


def _loads(data: bytes, buffers: Sequence[bytearray]) -> Any:
    return pickle.loads(data, buffers=buffers)


def _regrouped(parts: Iterable[bytes | bytearray]) -> Iterable[bytes]:
    """The pickler writes frames of 64 kB, and a larger string as a part of its own."""
    group: list[bytes | bytearray] = []
    size = 0
    for part in parts:
        if group and (size >= _CUT or len(part) >= SMALL):
            yield b"".join(group)
            group, size = [], 0
        group.append(part)
        size += _CUT if len(part) >= SMALL else len(part)
    yield b"".join(group)


def load(reference: Reference, views: Sequence[memoryview]) -> Any:
    """``views`` has the data for each of its labels. The value's arrays are views of those."""
    rest = iter(views)
    stream = [memoryview(p) if isinstance(p, bytes) else next(rest) for p in reference.stream]
    file = io.BufferedReader(_Joined(stream))
    # With `peek`, the unpickler would read ahead into the next pickle.
    reader = SimpleNamespace(read=file.read, readinto=file.readinto, readline=file.readline)
    unpickler = pickle.Unpickler(reader, buffers=rest)
    value = unpickler.load()
    while file.peek(1):
        value = unpickler.load()
    return value


class _Joined(io.RawIOBase):
    """Reads several views as one file, since joining them would be one more copy."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self._views = [view for view in reversed(views) if len(view)]

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._views:
            return 0
        view = self._views.pop()
        count = min(len(target), len(view))
        target[:count] = view[:count]
        if count < len(view):
            self._views.append(view[count:])
        return count
