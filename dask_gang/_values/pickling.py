"""The one pickler of users' code and values. It does not copy their large buffers."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from dask_gang._dask.buffers import copy_of
from dask_gang._runtime import generators, pythons, shield, signals

#: A value with fewer bytes travels inside its message.
SMALL = 2**18
#: A buffer with fewer bytes stays in its pickle.
TINY = 2**14
#: A long pickle is cut after this many bytes, so that two which differ in one place share the rest.
_CUT = 2**20

#: A function that sees each object other than plain containers, numbers and text. It returns what
#: to pickle in the object's place, in the form of ``__reduce__``, or None.
Hook = Callable[[Any], Any]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: object, hook: Hook | None = None, **options: object) -> None:
        super().__init__(file, protocol=5, **options)
        self._hook = hook

    def reducer_override(self, obj: Any) -> Any:
        if self._hook is not None and (reduced := self._hook(obj)) is not None:
            return reduced
        if (module := generators.module_of(obj)) is not None:
            return generators.of, (module,)
        if type(obj) is CodeType:
            return pythons.reduce_code(obj)
        if type(obj) is GeneratorsOf:
            return GeneratorsOf, (obj.function,)
        return super().reducer_override(obj)


class GeneratorsOf:
    """Pickled beside a function that Dask pickles, to undo its cloning of global generators.

    Within one pickle, this object and the function get the very same clones, so loading it can pass
    them to `generators.adopt`. ``stamp`` is unused: a `shield.Stamp` acts by being pickled.
    """

    def __init__(
        self, function: object, clones: list[object] | None = None, stamp: object = None
    ) -> None:
        self.function, self._clones = function, clones
        for clone in clones or ():
            generators.adopt(clone)

    def __reduce__(self) -> tuple[object, ...]:
        if self._clones is not None:
            return GeneratorsOf, (self.function, self._clones, shield.Stamp())
        found: list[object] = []

        def note(obj: object) -> None:
            if generators.module_of(obj) is not None:
                found.append(obj)

        with suppress(TypeError):  # Dask will say what cannot be pickled.
            check(self.function, "the function", note)
        return GeneratorsOf, (self.function, found, shield.Stamp())


class Frames(NamedTuple):
    """A pickle in parts, and its out-of-band buffers. Large ones are the value's own memory.

    A buffer is a flat view of bytes, or else a strided array that `flat` has yet to copy.
    """

    stream: Sequence[memoryview]
    buffers: Sequence[memoryview] = ()

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in (*self.stream, *self.buffers))

    def snapshot(self) -> Frames:
        """Frames that stay as they are, whatever happens to the value."""
        return Frames([*map(snapshot_of, self.stream)], [*map(snapshot_of, self.buffers)])

    def joined(self) -> bytes:
        """One ordinary pickle of the same value."""
        stream = b"".join(self.stream)
        if not self.buffers:
            return stream
        return pickle.dumps(_WithBuffers(stream, [bytearray(view) for view in self.buffers]), 5)

    def load(self) -> Any:
        """The last value that was pickled. Its arrays are views of the buffers."""
        return self.load_all()[-1]

    def load_all(self) -> list[Any]:
        file = io.BufferedReader(_Joined(self.stream))
        # With `peek`, the unpickler would read ahead into the next pickle.
        reader = SimpleNamespace(read=file.read, readinto=file.readinto, readline=file.readline)
        unpickler = pickle.Unpickler(reader, buffers=self.buffers)
        with signals.UNPICKLING:
            values = [unpickler.load()]
            while file.peek(1):
                values.append(unpickler.load())
        return values


class Splitter:
    """Pickles values into frames. A later value may refer to the objects of an earlier one.

    With ``in_band``, the result is one ordinary pickle without buffers, which can be stored.
    """

    def __init__(self, hook: Hook | None = None, in_band: bool = False) -> None:
        self._parts: list[Any] = []
        self._arrays = _Arrays(hook)
        # The pickler must not refer back to `self`, or a reference cycle would keep the values
        # alive.
        file = SimpleNamespace(write=self._parts.append)
        if in_band:
            self.pickler = Pickler(file, hook)
        else:
            self.pickler = Pickler(file, self._arrays.reduce, buffer_callback=self._arrays.is_tiny)

    def add(self, value: object, what: str) -> None:
        """Pickle one more value. If that fails, raise a TypeError that calls it ``what``."""
        try:
            self.pickler.dump(value)
        except Exception as error:
            raise TypeError(f"{what} cannot be pickled: {error}") from error

    def frames(self) -> Frames:
        return Frames(list(_regrouped(self._parts)), self._arrays.buffers)

    def stream(self) -> bytes:
        """The pickle, without its out-of-band buffers."""
        return b"".join(self._parts)

    def result(self, below: int = SMALL) -> bytes | Frames:
        """One ordinary pickle if that has fewer than ``below`` bytes, and otherwise the frames."""
        if len(self._parts) == 1 and not self._arrays.buffers and len(self._parts[0]) < below:
            return self.stream()
        frames = self.frames()
        return frames.joined() if frames.nbytes < below else frames


def split(value: object, what: str, hook: Hook | None = None, below: int = SMALL) -> bytes | Frames:
    splitter = Splitter(hook)
    splitter.add(value, what)
    return splitter.result(below)


def dumps(value: object, what: str, hook: Hook | None = None) -> bytes:
    """One ordinary pickle, of any size."""
    splitter = Splitter(hook, in_band=True)
    splitter.add(value, what)
    return splitter.stream()


def unsplit(data: bytes | Frames) -> Any:
    if not isinstance(data, bytes):
        return data.load()
    with signals.UNPICKLING:
        return pickle.loads(data)


def check(value: object, what: str, hook: Hook | None = None) -> None:
    """Raise the TypeError that sending ``value`` would raise, if any."""
    Splitter(hook).add(value, what)


def flat(view: memoryview) -> memoryview:
    if view.c_contiguous:
        return view
    return memoryview(sys.modules["numpy"].ascontiguousarray(view.obj).reshape(-1).view("u1"))


def snapshot_of(view: memoryview) -> memoryview:
    return flat(view) if type(view.obj) is bytes or not view.c_contiguous else copy_of(view)


class _Arrays:
    """Keeps large arrays out of a pickle, also those that NumPy and torch would copy into it."""

    def __init__(self, hook: Hook | None) -> None:
        self.buffers: list[memoryview] = []
        self._hook = hook
        #: The buffers that NumPy does not offer, by the ids of their placeholders.
        self._placed: dict[int, memoryview] = {}

    def is_tiny(self, buffer: pickle.PickleBuffer) -> bool:
        if (view := self._placed.pop(id(buffer), None)) is None:
            view = buffer.raw()
        if view.nbytes >= TINY:
            self.buffers.append(view)
        return view.nbytes < TINY

    def reduce(self, obj: Any) -> Any:
        if self._hook is not None and (reduced := self._hook(obj)) is not None:
            return reduced
        name = (kind := type(obj)).__name__
        if name == "ndarray" and kind is getattr(sys.modules.get("numpy"), name, None):
            is_dates = obj.dtype.kind in "mM" and obj.flags.c_contiguous
            if (is_dates or not obj.flags.forc) and not obj.dtype.hasobject and obj.nbytes >= TINY:
                placeholder = pickle.PickleBuffer(bytearray(1))
                raw = obj.reshape(-1).view("u1") if is_dates else obj.view(f"V{obj.itemsize}")
                self._placed[id(placeholder)] = memoryview(raw)
                return kind, (obj.shape, obj.dtype, placeholder)
        elif name == "Tensor" and kind is getattr(torch := sys.modules.get("torch"), name, None):
            # These errors say that the tensor has gradients, or a layout or dtype that NumPy lacks.
            with suppress(BufferError, ImportError, RuntimeError, TypeError):
                is_plain = obj.is_cpu and obj.is_contiguous() and not obj.is_neg()
                if is_plain and obj.nbytes >= SMALL and not vars(obj):
                    return _as_tensor(torch, obj)
        return None


def _as_tensor(torch: Any, tensor: Any) -> tuple[object, ...]:
    """Reduce a tensor to a NumPy view, by DLPack: ``tensor.numpy()`` would forbid resizing it."""
    import numpy

    array = numpy.from_dlpack(tensor)
    # NumPy before 2.2 takes every such array for read-only.
    return torch.from_numpy, (array if array.flags.writeable else tensor.numpy(),)


def _regrouped(parts: Iterable[Any]) -> Iterator[memoryview]:
    """Join the pickler's small writes into parts of about `_CUT` bytes, and pass large ones on.

    The pickler writes frames of 64 kB, and hands a larger string or buffer over as it is.
    """
    group: list[memoryview] = []
    size = 0
    for view in (pickle.PickleBuffer(part).raw() for part in parts):
        if group and (size >= _CUT or len(view) >= SMALL):
            yield memoryview(b"".join(group))
            group, size = [], 0
        if len(view) >= SMALL:
            yield view
        else:
            group.append(view)
            size += len(view)
    if group:
        yield memoryview(b"".join(group))


class _WithBuffers(NamedTuple):
    """An object that unpickles as the value of ``data``, a pickle with out-of-band buffers."""

    data: bytes
    buffers: Sequence[bytearray]

    def __reduce__(self) -> tuple[Any, ...]:
        return _loads, tuple(self)


def _loads(data: bytes, buffers: Sequence[bytearray]) -> Any:
    """Load a `_WithBuffers`. Stored calls of jobs name this function, so it has to stay here."""
    return pickle.loads(data, buffers=buffers)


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
