"""The files in which the processes of one host share memory.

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
from contextlib import suppress

from dask_gang._dask.buffers import empty_buffer

#: Linux allows a process some 65,000 mappings. Beyond this many, blocks are copied.
_MOST_MAPPINGS = 2**14
#: The most bytes that one system call writes or reads.
STEP = 2**23
_HUGE_PAGE, _MADV_COLLAPSE = 2**21, 25

#: This process's open segments and mappings. They are sets, which finalizers can safely change.
_descriptors: set[int] = set()
_mappings: set[int] = set()


@functools.cache
def host_of(user: int) -> str | None:
    """A name for this machine and user, or None if memory cannot be shared here.

    A container with its own network or process ids counts as a machine of its own.
    """
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
        return " ".join([boot.read().strip(), *spaces, str(user)]) if _has_memfd() else None
    return None


class Segment:
    """An open segment. It owns ``descriptor``, and closes that when it is garbage collected."""

    def __init__(self, descriptor: int, is_own: bool = False) -> None:
        self.descriptor = descriptor
        self._is_own = is_own
        _descriptors.add(descriptor)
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
        """Open another process's segment. Raise an OSError unless ``path`` still has ``name``."""
        # The descriptor's number may have been reused for a pipe or device, which must not be
        # opened.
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
        """A view whose changes nobody else sees. It is a copy if no more can be mapped."""
        if len(_mappings) < _MOST_MAPPINGS:
            with suppress(OSError):
                return self._map(offset, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE)
        return self.read(offset, size)

    def map_shared(self) -> memoryview:
        """A view of the whole segment that shows its creator's changes. Others can only read it."""
        access = mmap.PROT_READ | (mmap.PROT_WRITE if self._is_own else 0)
        view = self._map(0, self.size, access, mmap.MAP_SHARED)
        return view if self._is_own else view.toreadonly()

    def read(self, offset: int, size: int) -> memoryview:
        rest = target = empty_buffer(size)
        while rest:
            if not (count := os.preadv(self.descriptor, [rest[:STEP]], offset)):
                raise OSError("a file of shared memory is cut short")
            offset, rest = offset + count, rest[count:]
        return target

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            self._use_huge_pages(offset, offset + len(part := data[:STEP]))
            count = os.pwrite(self.descriptor, part, offset)
            offset, data = offset + count, data[count:]

    def _use_huge_pages(self, start: int, end: int) -> None:
        """Ask for huge pages under a span that is about to be written.

        Filling and freeing the span then take half the time. Linux has this from version 6.1. Where
        it is refused, the pages are the ordinary ones.
        """
        start, end = start + -start % _HUGE_PAGE, end - end % _HUGE_PAGE
        if start < end and sys.platform == "linux":
            # The kernel skips a huge page that is wholly empty.
            for page in range(start, end, _HUGE_PAGE):
                os.pwrite(self.descriptor, b"\0", page)
            address = self._mmap(start, end - start, mmap.PROT_READ, mmap.MAP_SHARED)
            _libc().madvise(address, end - start, _MADV_COLLAPSE)
            _libc().munmap(address, end - start)

    def _map(self, offset: int, size: int, access: int, kind: int) -> memoryview:
        """Map through libc, since Python's `mmap` would keep a descriptor open for each mapping."""
        memory = (ctypes.c_ubyte * size).from_address(at := self._mmap(offset, size, access, kind))
        _mappings.add(at)
        weakref.finalize(memory, _unmap, at, size).atexit = False
        return memoryview(memory).cast("B")

    def _mmap(self, offset: int, size: int, access: int, kind: int) -> int:
        wish = None
        if size >= _HUGE_PAGE:  # Huge pages need an aligned address, so find a free one.
            unbacked = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            room = _checked(_libc().mmap(None, size + _HUGE_PAGE, 0, unbacked, -1, 0))
            _libc().munmap(room, size + _HUGE_PAGE)
            wish = room + (offset - room) % _HUGE_PAGE
        return _checked(_libc().mmap(wish, size, access, kind, self.descriptor, offset))


def has_room() -> bool:
    """Whether to open more segments. Each takes a descriptor, and sockets need most of those."""
    return len(_descriptors) < min(os.sysconf("SC_OPEN_MAX") // 8, 1024)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, number
    return libc


def _has_memfd() -> bool:
    """Whether libc has ``memfd_create``. Some Pythons, as conda-forge's, lack it in `os`."""
    return hasattr(_libc(), "memfd_create")


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def _unmap(address: int, size: int) -> None:
    _mappings.discard(address)
    _libc().munmap(address, size)
