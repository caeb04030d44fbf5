"""Other libraries' futures, and things that behave like futures, in the shape of our own.

A kind is known by its methods, so that none of those libraries has to be imported.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import lru_cache
from operator import methodcaller
from typing import Any, NamedTuple

from dask_gang._readiness.polling import poll
from dask_gang._runtime.future import Future, Waitable
from dask_gang._runtime.loops import Callback


class _Kind(NamedTuple):
    methods: tuple[str, ...]
    is_done: Callable[[Any], object]
    #: Returns the result of a future that is done, or raises its exception.
    result: Callable[[Any], object] = lambda x: x


def _is_computed(array: Any) -> bool:
    """Whether an array of JAX is ready."""
    # JAX crashes the process if it is asked about a deleted array. `map` makes both calls without
    # returning to Python, so that no other thread can delete the array between them.
    questions = (getattr(array, "is_deleted", bool), array.is_ready)
    return any(map(methodcaller("__call__"), questions))


_DONE, _RESULT = methodcaller("done"), methodcaller("result")

#: The first row whose methods an object has is its kind.
_KINDS = (
    _Kind(("done", "add_done_callback", "result"), _DONE, _RESULT),
    # Futures of PyTorch.
    _Kind(("done", "add_done_callback", "wait", "value"), _DONE, methodcaller("wait")),
    _Kind(("done", "add_done_callback"), _DONE),
    _Kind(("done", "result"), _DONE, _RESULT),
    _Kind(("is_ready", "block_until_ready"), _is_computed, methodcaller("block_until_ready")),
    # What an asynchronous collective of torch.distributed returns.
    _Kind(("is_completed", "get_future", "wait"), methodcaller("is_completed")),
    # Events and streams of PyTorch and Numba, and then those of CuPy.
    _Kind(("query", "synchronize"), methodcaller("query")),
    _Kind(("record", "synchronize"), lambda event: event.done),
    # AsyncResult of multiprocessing.
    _Kind(("ready", "successful", "get"), methodcaller("ready"), methodcaller("get")),
    # subprocess.Popen.
    _Kind(("poll", "communicate"), lambda process: process.poll() is not None),
)


class Foreign(Waitable[object]):
    __slots__ = ("_kind", "source")

    def __init__(self, source: Any, kind: _Kind) -> None:
        self.source = source
        self._kind = kind

    def __repr__(self) -> str:
        # The text of a JAX array has its values in it, so making that would wait for them.
        return f"<{type(self.source).__name__}>"

    def done(self) -> bool:
        try:
            return bool(self._kind.is_done(self.source))
        except Exception:
            return True  # A device that has failed raises here, and a failure counts as done.

    def result(self, timeout: float | None = None) -> object:
        return self._kind.result(self.source)

    def _when_done(self, callback: Callback) -> Callback:
        if "add_done_callback" not in self._kind.methods:
            return poll(self.done, callback)
        if (signal := _signals.get(id(self.source))) is None:
            signal = _Signal(self.source)
        return signal._when_done(callback)


class _Signal(Future[None]):
    """The one done-callback of a foreign future, however often a wait for it is given up.

    A foreign future can neither remove a callback nor, in general, take an attribute.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        # While this refers to the source, no other object can have its id.
        self._source = source
        self._id = id(source)
        source.add_done_callback(self._fire)
        _signals[self._id] = self
        if self.done():
            _signals.pop(self._id, None)

    def _fire(self, *_: object) -> None:
        self._settle()
        _signals.pop(self._id, None)
        self._source = None


_signals: weakref.WeakValueDictionary[int, _Signal] = weakref.WeakValueDictionary()


def as_future(x: object) -> Foreign | None:
    """``x`` as one of our futures, or None if it does not behave like one."""
    cls: type = type(x)
    kind = _kind_of_class(cls)
    if kind is None and cls.__dictoffset__ and not isinstance(x, type):
        # Asking the object itself would trust proxies that claim to have every attribute.
        attributes = object.__getattribute__(x, "__dict__")
        if callable(attributes.get("done")):
            kind = _kind_with(lambda name: attributes.get(name) or getattr(cls, name, None))
    return None if kind is None else Foreign(x, kind)


@lru_cache(maxsize=256)
def _kind_of_class(cls: type) -> _Kind | None:
    return _kind_with(lambda name: getattr(cls, name, None))


def _kind_with(look_up: Callable[[str], object]) -> _Kind | None:
    return next((k for k in _KINDS if all(callable(look_up(name)) for name in k.methods)), None)
