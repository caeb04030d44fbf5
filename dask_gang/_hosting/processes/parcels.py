"""Hands values from one process to another with one copy of their arrays.

The sender writes them to a file that has no name, and passes its descriptor. The receiver maps it,
and its arrays are views of that memory. It goes when the last of them does, however a process ends.
"""

from __future__ import annotations

import ctypes
import functools
import io
import itertools
import mmap
import os
import pickle
import socket
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Any

from dask_gang._errors import GangError
from dask_gang._runtime import payload

#: A plain pickle, or the number of a file and the start and end of each buffer in it.
Parcel = bytes | tuple[int, Sequence[tuple[int, int]]]

_SMALL = 2**16
_ALIGNMENT = 64
#: A smaller file is read, because a process may have only some 65,000 mappings.
_MAPPED = 2**20


class Parcels:
    """One end of a datagram socket that carries descriptors. A parcel is unpacked once."""

    def __init__(self, carrier: socket.socket) -> None:
        self._carrier = carrier
        self._numbers = itertools.count()
        self._arrived: dict[int, int] = {}
        carrier.setblocking(True)

    def pack(self, value: Any, what: str) -> Parcel:
        """Any thread may call this. ``what`` names the value in errors."""
        stream = io.BytesIO()
        pickler = _Pickler(stream, what)
        try:
            pickler.dump(value)
        except GangError:
            raise
        except Exception as error:
            raise TypeError(f"{what} cannot be pickled for another process: {error}") from error
        if not pickler.buffers and stream.tell() < _SMALL:
            return stream.getvalue()
        with _nameless_file() as file:
            spans = [_append(file, part) for part in (stream.getbuffer(), *pickler.buffers)]
            file.flush()
            return self.send_descriptor(file.fileno()), spans

    def send_descriptor(self, descriptor: int) -> int:
        """Give the other process a copy, and return the number under which it can claim that."""
        number = next(self._numbers)
        socket.send_fds(self._carrier, [b"%d" % number], [descriptor])
        return number

    def claim_descriptor(self, number: int) -> int:
        while number not in self._arrived:  # It was sent before the message that names it.
            text, (descriptor,), *_ = socket.recv_fds(self._carrier, 32, 1)
            self._arrived[int(text)] = descriptor
        return self._arrived.pop(number)

    def claim(self, parcel: Parcel) -> list[memoryview]:
        """What `unpack` takes. Call it on the loop, for each parcel that arrives."""
        if isinstance(parcel, bytes):
            return [memoryview(parcel)]
        number, spans = parcel
        with open(self.claim_descriptor(number), "rb") as file:
            size = os.fstat(descriptor := file.fileno()).st_size
            is_small = size < _MAPPED
            memory = memoryview(
                bytearray(os.pread(descriptor, size, 0)) if is_small else _map(descriptor, size)
            ).cast("B")
        return [memory[start:end] for start, end in spans]

    def close(self) -> None:
        self._carrier.close()
        while self._arrived:
            os.close(self._arrived.popitem()[1])


def unpack(buffers: Sequence[memoryview]) -> Any:
    return pickle.loads(buffers[0], buffers=buffers[1:])


class _Pickler(payload.Pickler):
    def __init__(self, file: IO[bytes], what: str) -> None:
        #: Memory views, and arrays that are not contiguous.
        self.buffers: list[Any] = []
        self._strided: dict[int, Any] = {}
        self._what = what
        # The callback must not refer to the pickler, or a cycle would keep the values alive.
        buffers, strided = self.buffers, self._strided

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if id(buffer) in strided:
                buffers.append(strided.pop(id(buffer)))
            elif buffer.raw().nbytes >= _SMALL // 16:
                buffers.append(buffer.raw())
            else:
                return True
            return False

        super().__init__(file, protocol=5, buffer_callback=set_aside)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if _is_on_gpu(obj):
            raise GangError(
                f"{self._what} holds a {kind.__module__}.{kind.__qualname__}, which lives on a GPU "
                "and cannot be handed to another process. Keep the data in host memory and move "
                'it to the GPU in the rank, or use isolation="thread".'
            )
        # NumPy and torch would copy these into the pickle first.
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if not obj.flags.forc and not obj.dtype.hasobject and obj.nbytes > _SMALL:
                placeholder = pickle.PickleBuffer(bytearray(1))
                self._strided[id(placeholder)] = obj
                return kind, (obj.shape, obj.dtype, placeholder)
        elif kind is getattr(sys.modules.get("torch"), "Tensor", None) and not vars(obj):
            try:
                return _tensor, (obj.numpy(),)
            except (TypeError, RuntimeError):
                pass  # It has gradients, or a layout or dtype that NumPy lacks.
        return super().reducer_override(obj)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


def _is_on_gpu(obj: Any) -> bool:
    if isinstance(obj, type):
        return False
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(obj, tensor):
        return obj.device.type not in ("cpu", "meta")
    name = "__cuda_array_interface__"
    described = hasattr(type(obj), name) or name in getattr(obj, "__dict__", ())
    return described or str(type(obj).__module__).startswith("cudf.")


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = address, size
    return libc


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _map(descriptor: int, size: int) -> Any:
    """A private view of a file. Python's `mmap` would keep a descriptor open for each."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _checked(_libc().mmap(None, size, access, mmap.MAP_PRIVATE, descriptor, 0))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memory


def _nameless_file() -> IO[bytes]:
    # Builds of Python for old systems, such as conda-forge's, lack os.memfd_create on any system.
    if hasattr(_libc(), "memfd_create"):
        close_on_exec = 1
        return open(_checked(_libc().memfd_create(b"dask-gang", close_on_exec)), "w+b")
    return tempfile.TemporaryFile()


def _append(file: IO[bytes], part: Any) -> tuple[int, int]:
    start = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
    end = start + part.nbytes
    if isinstance(part, memoryview):
        file.write(part)
    else:
        file.truncate(end)
        with mmap.mmap(file.fileno(), end) as memory:
            type(part)(part.shape, part.dtype, memory, start)[...] = part
        file.seek(end)
    return start, end
