"""Memory that the processes of one host share.

A *segment* is a file without a name. A value is written into it once, and each process that needs
the value maps it privately, so the pages are shared until somebody changes one. The kernel frees
the file with its last descriptor and mapping, however their processes end, and it takes no room in
``/dev/shm``.

A child gets the descriptor from its worker. Any other process opens it under ``/proc``, which the
kernel allows to the same user alone, and which works while the holder is frozen. Where that fails,
or a segment cannot be made, the bytes stay in ordinary memory and travel over the network.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from dask_gang._dask.buffers import copy_of, empty_buffer
from dask_gang._runtime import settings
from dask_gang._values.pickling import SMALL, flat

#: Where another process finds a block: the path of the segment, its name, and the block's offset.
Place = tuple[str, str, int]

#: So many of a value's largest blocks have a segment each, which is freed without the others.
_APART = 8
#: Linux allows a process some 65,000 mappings. Beyond this many, blocks are copied.
_MOST_MAPPINGS = 2**14
#: The most bytes that one system call writes or reads.
_STEP = 2**24

#: The descriptors and the addresses that this process has. A set is safe for finalizers to change.
_segments: set[int] = set()
_mappings: set[int] = set()


def host() -> str | None:
    """A name that is equal for processes that may share memory, or None if this one may not."""
    return _host(os.getuid()) if sys.platform == "linux" and settings.SHARED_MEMORY.get() else None


@functools.cache
def _host(user: int) -> str | None:
    """A container with a network of its own counts as a host, as it does for its user."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
        return " ".join([boot.read().strip(), *spaces, str(user)]) if _has_memfd() else None
    return None


class Segment:
    """It takes the descriptor over."""

    def __init__(self, descriptor: int, is_own: bool = False) -> None:
        self.descriptor = descriptor
        self._is_own = is_own
        _segments.add(descriptor)
        weakref.finalize(self, _close, descriptor).atexit = False

    @classmethod
    def create(cls, size: int) -> Segment:
        if _has_memfd():
            name, close_on_exec = f"dask-gang-{os.urandom(16).hex()}".encode(), 1
            segment = cls(_checked(_libc().memfd_create(name, close_on_exec)), is_own=True)
            os.fchmod(segment.descriptor, 0o600)
        else:
            with tempfile.TemporaryFile() as file:
                segment = cls(os.dup(file.fileno()), is_own=True)
        os.ftruncate(segment.descriptor, size)
        return segment

    @classmethod
    def open(cls, path: str, name: str) -> Segment:
        """Raise an OSError unless ``path`` is still that segment."""
        # The number may have gone to a pipe or a device, which must not be opened.
        handle = os.open(path, os.O_PATH)
        try:
            if os.readlink(own := f"/proc/self/fd/{handle}") != name:
                raise FileNotFoundError(f"{path} is another file by now")
            return cls(os.open(own, os.O_RDONLY))
        finally:
            os.close(handle)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def whereabouts(self) -> tuple[str, str]:
        """The arguments of `open`."""
        name = os.readlink(f"/proc/self/fd/{self.descriptor}")
        return f"/proc/{os.getpid()}/fd/{self.descriptor}", name

    def map(self, offset: int, size: int) -> memoryview:
        """A view whose changes nobody else sees."""
        return self._map(offset, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE)

    def map_shared(self) -> memoryview:
        """A view of all of it that shows the changes of its maker, who alone may make any."""
        access = mmap.PROT_READ | (mmap.PROT_WRITE if self._is_own else 0)
        view = self._map(0, self.size, access, mmap.MAP_SHARED)
        return view if self._is_own else view.toreadonly()

    def _map(self, offset: int, size: int, access: int, kind: int) -> memoryview:
        """Python's `mmap` would keep a descriptor open for each mapping."""
        address = _checked(_libc().mmap(None, size, access, kind, self.descriptor, offset))
        memory = (ctypes.c_ubyte * size).from_address(address)
        _mappings.add(address)
        weakref.finalize(memory, _unmap, address, size).atexit = False
        return memoryview(memory).cast("B")


class Block:
    """Bytes in ordinary memory, which nobody changes once they are all there."""

    #: Whether several calls get it. Each of those must then have bytes of its own to change.
    is_for_many = False

    def __init__(self, view: memoryview) -> None:
        self.size = view.nbytes
        self._view = view

    def view(self) -> memoryview:
        """All of it, for reading."""
        self._view = flat(self._view)
        return self._view

    def own(self) -> memoryview:
        """All of it, for the caller to keep and to change."""
        return copy_of(self.view()) if self.is_for_many else self.view()

    def read(self, start: int, end: int) -> memoryview:
        return self.view()[start:end]

    def write(self, start: int, data: memoryview) -> None:
        self._view[start : start + len(data)] = data

    def parts(self) -> Iterator[memoryview]:
        """Its bytes in order. A strided array is copied a few rows at a time."""
        if self._view.c_contiguous:
            yield self._view
            return
        array: Any = self._view.obj
        rows = max(_STEP * len(array) // self.size, 1)
        for start in range(0, len(array), rows):
            part = sys.modules["numpy"].ascontiguousarray(array[start : start + rows])
            yield memoryview(part.reshape(-1).view("u1"))


class SharedBlock(Block):
    """Bytes in a segment. Its views do not keep the descriptor open."""

    def __init__(self, segment: Segment, offset: int, size: int) -> None:
        self.segment, self.offset, self.size = segment, offset, size

    def view(self) -> memoryview:
        if self.size >= SMALL and len(_mappings) < _MOST_MAPPINGS:
            with suppress(OSError):
                return self.segment.map(self.offset, self.size)
        return self.read(0, self.size)

    def own(self) -> memoryview:
        # A mapping keeps all of its segment. That is the point if others have the same value, and
        # a leak if the caller keeps only a small part of each of many values.
        if self.is_for_many or 2 * self.size >= self.segment.size:
            return self.view()
        return self.read(0, self.size)

    def read(self, start: int, end: int) -> memoryview:
        rest = target = empty_buffer(min(end, self.size) - start)
        while rest:
            offset = self.offset + start + len(target) - len(rest)
            if not (count := os.preadv(self.segment.descriptor, [rest[:_STEP]], offset)):
                raise OSError("a file of shared memory is cut short")
            rest = rest[count:]
        return target

    def write(self, start: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self.segment.descriptor, data[:_STEP], self.offset + start)
            start, data = start + count, data[count:]

    def parts(self) -> Iterator[memoryview]:
        return (self.read(start, start + _STEP) for start in range(0, self.size, _STEP))


def may_share() -> bool:
    """Whether to make more segments. Each takes a descriptor, of which sockets need most."""
    return host() is not None and len(_segments) < _most_segments()


def allocate(sizes: Sequence[int]) -> list[Block]:
    """Empty blocks, which are shared if they can be. They take no memory until they are written."""
    if may_share():
        with suppress(OSError):  # A limit on the size of files applies to segments too.
            return [*_allocate_shared(sizes)]
    return [Block(empty_buffer(size)) for size in sizes]


def shared_copies(blocks: Sequence[Block]) -> list[SharedBlock]:
    """These blocks, with a copy in place of each that is not shared. It may take a while."""
    copies = iter(_allocate_shared([one.size for one in blocks if type(one) is Block]))
    shared = []
    for block in blocks:
        if not isinstance(block, SharedBlock):
            original, block, start = block, next(copies), 0
            block.is_for_many = original.is_for_many
            for part in original.parts():
                block.write(start, part)
                start += len(part)
        shared.append(block)
    return shared


def places_of(blocks: Sequence[Block]) -> list[Place] | None:
    """For `borrow` in another process, while these are kept. None unless all are shared."""
    shared = [block for block in blocks if isinstance(block, SharedBlock)]
    if len(shared) < len(blocks):
        return None
    found = {segment: segment.whereabouts() for segment in {block.segment for block in shared}}
    return [(*found[block.segment], block.offset) for block in shared]


def borrow(places: Sequence[Place], sizes: Sequence[int]) -> list[Block]:
    """The blocks of another process. It raises an OSError if those cannot be opened."""
    keeps_descriptors = may_share()
    segments = {where: Segment.open(*where) for where in {place[:2] for place in places}}
    blocks: list[Block] = [
        SharedBlock(segments[place[:2]], place[2], size)
        for place, size in zip(places, sizes, strict=True)
    ]
    return blocks if keeps_descriptors else [Block(block.own()) for block in blocks]


def _allocate_shared(sizes: Sequence[int]) -> list[SharedBlock]:
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    large = [index for index in order if sizes[index] >= SMALL]
    # Small blocks are copied out, so they must not stay in a segment that is mapped.
    groups = [*([index] for index in large[:_APART]), large[_APART:], order[len(large) :]]
    blocks: dict[int, SharedBlock] = {}
    for group in filter(None, groups):
        offsets, end = [], 0
        for index in group:
            offsets.append(end + -end % mmap.ALLOCATIONGRANULARITY)
            end = offsets[-1] + sizes[index]
        segment = Segment.create(end)
        for index, offset in zip(group, offsets, strict=True):
            blocks[index] = SharedBlock(segment, offset, sizes[index])
    return [blocks[index] for index in range(len(sizes))]


def _most_segments() -> int:
    return min(os.sysconf("SC_OPEN_MAX") // 8, 1024)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = address, size
    return libc


def _has_memfd() -> bool:
    """Builds of Python for old systems, such as conda-forge's, lack os.memfd_create on any."""
    return hasattr(_libc(), "memfd_create")


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _close(descriptor: int) -> None:
    _segments.discard(descriptor)
    os.close(descriptor)


def _unmap(address: int, size: int) -> None:
    _mappings.discard(address)
    _libc().munmap(address, size)
