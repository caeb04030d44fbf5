"""Runs users' callbacks when futures are done."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
import logging
import os
from collections.abc import Callable, Coroutine
from contextvars import Context
from types import CoroutineType
from typing import Any, TypeVar, overload

import dask.config

from dask_gang import _arguments
from dask_gang._channel import bridge
from dask_gang._channel.payload import describe_error
from dask_gang._errors import GangError
from dask_gang._readiness.nests import futures_in
from dask_gang._readiness.runners import Threads, context_for_callbacks, post, running_loop
from dask_gang._readiness.watch import Watch
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

T = TypeVar("T")
R = TypeVar("R")


@overload
def on_done(x: T, callback: Callable[[T], Coroutine[Any, Any, R]]) -> bridge.Future[R]: ...
@overload
def on_done(x: T, callback: Callable[[T], R]) -> bridge.Future[R]: ...
def on_done(x: T, callback: Callable[[T], object]) -> bridge.Future[Any]:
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
    setting = "gang.readiness.threads"
    limit = _arguments.whole_number(dask.config.get(setting), setting, minimum=1)
    return Threads(limit, "dask-gang callbacks")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


class Startable(bridge.Future[T]):
    """A future that can be cancelled only until its work starts, like an executor's."""

    def start(self) -> bool:
        """Mark it as running, unless it is cancelled."""
        with self._condition:
            return not self.cancelled() and self.set_running_or_notify_cancel()

    def set_exception(self, exception: BaseException | None) -> None:
        if isinstance(exception, StopIteration):
            # An asyncio future refuses it, so whoever awaited this one would never wake.
            cause, exception = exception, GangError(f"the call raised {describe_error(exception)}")
            exception.__cause__ = cause
        super().set_exception(exception)


#: A loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()


def start_task(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]
) -> asyncio.Task[T]:
    task = loop.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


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
        self._watch: Watch | None = None
        if all(future.done() for future in futures):
            super().__init__()
            self._ready()
        else:
            self._watch = Watch(futures, self._ready)

    def __getattr__(self, name: str) -> Any:
        # The state of a future is a dozen objects. With many waiting handles, the garbage collector
        # would spend more time on those than the callbacks take, so they are made on first use.
        mine = vars(self)
        for key, value in vars(concurrent.futures.Future()).items():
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
        del callback, x  # Whoever waits for the handle may count on their being released.
        if not isinstance(result, CoroutineType):
            self.set_result(result)
        elif not (self._loop and post(self._loop, lambda: context.run(self._continue, result))):
            result.close()
            self._fail(GangError("the callback needs the event loop that registered it"))

    def _continue(self, coroutine: Coroutine[object, None, object]) -> None:
        assert self._loop is not None
        start_task(self._loop, coroutine).add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[object]) -> None:
        if task.cancelled():
            self.set_exception(GangError("the callback was cancelled on its event loop"))
        elif (error := task.exception()) is not None:
            self._fail(error)
        else:
            self.set_result(task.result())

    def _fail(self, error: BaseException) -> None:
        logger.error("The on_done callback %s failed", printable(self._name), exc_info=error)
        self.set_exception(error)
