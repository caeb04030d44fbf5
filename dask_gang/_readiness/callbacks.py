"""Runs users' callbacks when futures are done."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, copy_context
from types import CoroutineType
from typing import Any, TypeVar, overload

from dask_gang import _arguments
from dask_gang._errors import GangError
from dask_gang._readiness.nests import futures_in
from dask_gang._readiness.threads import Threads
from dask_gang._readiness.watch import FuturesWatch
from dask_gang._runtime import dask_wait, settings
from dask_gang._runtime.future import Background, Future
from dask_gang._runtime.loops import post, running_loop
from dask_gang._runtime.scope import NO_BLOCK, Scope, current_block, current_scope
from dask_gang._text import printable
from dask_gang._values.payload import caused_by

logger = logging.getLogger("dask_gang")

T = TypeVar("T")
R = TypeVar("R")


@overload
def on_done(x: T, callback: Callable[[T], Coroutine[Any, Any, R]]) -> Future[R]: ...
@overload
def on_done(x: T, callback: Callable[[T], R]) -> Future[R]: ...
def on_done(x: T, callback: Callable[[T], object]) -> Future[Any]:
    """Call ``callback(x)`` exactly once, when `is_ready` holds for ``x``.

    That includes an ``x`` that is ready already, and one whose client closes. ``x`` is kept alive
    until then. No data moves.

    Parameters
    ----------
    x
        Anything that `is_ready` takes.
    callback
        A function runs on one of ``gang.readiness.threads`` threads, where it may block, read
        results and submit work. An ``async def`` function runs on the loop that calls `on_done`.

    Returns
    -------
    concurrent.futures.Future
        A handle, which can also be awaited. ``result()`` gives what the callback returned, or
        raises what it raised, which is also logged. ``cancel()`` succeeds until the callback
        starts, and lets go of ``x`` and the callback.

    Notes
    -----
    The callback fires even if you keep no reference to ``x`` or the handle. An ``async def``
    callback without a running loop is a ``TypeError``, and a callback's ``StopIteration`` comes as
    the cause of a `GangError`.

    All callbacks of a process share the threads, which end when they are idle. A slow callback
    holds up no other until all threads are taken, so fewer callbacks than there are threads should
    wait for later ones. A callback that is registered inside `reserve` submits its work to that
    gang, but does not hold the locks of the code that registered it. If a client closes, its
    watched actor calls fail with `GangError`.
    """
    _arguments.function(callback, "callback")
    loop = running_loop()
    is_async = inspect.iscoroutinefunction(callback)
    if is_async and loop is None:
        raise TypeError(
            "an 'async def' callback runs on the event loop that registers it, and none is "
            "running here. Call on_done() from a coroutine, or pass a plain function"
        )
    return Handle(x, callback, loop, None if is_async else _threads())


@functools.cache
def _threads() -> Threads:
    return Threads(settings.READINESS_THREADS.get(), "dask-gang callbacks")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


class Startable(Future[T]):
    """A future that can be cancelled only until its work starts, like an executor's."""

    def start(self) -> bool:
        """Mark the future as running, and return True, unless it is cancelled."""
        with self._condition:
            return not self.cancelled() and self.set_running_or_notify_cancel()

    def set_exception(self, exception: BaseException | None) -> None:
        if isinstance(exception, StopIteration):
            # An asyncio future refuses StopIteration, so whoever awaited this one would never wake.
            exception = caused_by(exception, "the call raised")
        super().set_exception(exception)


def context_for_callbacks() -> Context:
    """The caller's context, for code that runs beside the caller and may outlive it.

    That code stays in the caller's gang. It does not hold the caller's locks, and it cannot park
    the caller's task or give up its slot.
    """
    scope, block, context = current_scope(), current_block.get(), copy_context()
    if scope is not None:
        beside = Scope(scope.worker, f"a callback of {scope.label}")
        context.run(beside.enter, block.gang_only())
    elif block is not NO_BLOCK:
        context.run(current_block.set, block.gang_only())
    return context


class Handle(Startable[object]):
    """What `on_done` returns. Its callback runs on ``threads``, or without them on ``loop``."""

    def __init__(
        self,
        x: T,
        callback: Callable[[T], object],
        loop: asyncio.AbstractEventLoop | None,
        threads: Threads | None,
    ) -> None:
        futures = futures_in(x)
        #: None once the callback has started or the handle is cancelled.
        self._call: tuple[Context, Callable[[Any], object], object] | None
        self._call = context_for_callbacks(), callback, x
        self._name: str = getattr(callback, "__qualname__", type(callback).__name__)
        self._loop, self._threads = loop, threads
        self._watch: FuturesWatch | None = None
        if all(future.done() for future in futures):
            super().__init__()
            self._ready()
        else:
            # `Future.__init__` does this, but is skipped here: see `__getattr__`.
            dask_wait.teach(Future)
            self._watch = FuturesWatch(futures, self._ready)

    def __getattr__(self, name: str) -> Any:
        # The state of a future is a dozen objects. With many waiting handles, the garbage collector
        # would spend more time on those than the callbacks take, so they are made on first use.
        # Making them at once costs a quarter more time for callbacks on pending futures.
        mine = vars(self)
        for key, value in vars(Future()).items():
            mine.setdefault(key, value)
        if name not in mine:
            raise AttributeError(f"the handle of on_done has no attribute {name!r}")
        return mine[name]

    def __repr__(self) -> str:
        if self.done():
            state = "cancelled" if self.cancelled() else "failed" if self.exception() else "done"
        else:
            state = "running" if self.running() else "waiting"
        return f"<on_done {printable(self._name)}: {state}>"

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self._call = None
        if self._watch is not None:
            self._watch.cancel()
        return True

    def _ready(self) -> None:
        if self._threads is not None:
            self._threads.post(self._run)
        elif self._loop is not None and not post(self._loop, self._run) and self.start():
            self._call = None
            self._fail(GangError("the event loop that registered the callback has closed"))

    def _run(self) -> None:
        if not self.start():
            return
        assert self._call is not None
        (context, callback, x), self._call, self._watch = self._call, None, None
        try:
            result = context.run(callback, x)
        except BaseException as error:
            self._fail(error)
            return
        # Code that waits for the handle may rely on these two being released by then.
        del callback, x
        if not isinstance(result, CoroutineType):
            self.set_result(result)
        elif self._loop is None or self._loop.is_closed():
            result.close()
            self._fail(GangError("the callback needs the event loop that registered it"))
        else:
            background = Background(self._loop, "the callback was cancelled on its event loop")
            context.run(background.submit, functools.partial(self._await, result), self)

    async def _await(self, coroutine: Awaitable[object]) -> object:
        try:
            return await coroutine
        except Exception as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        logger.error("The on_done callback %s failed", printable(self._name), exc_info=error)
        self.set_exception(error)
