"""Runs users' callbacks when futures are done."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
import logging
import os
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, TypeVar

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


def on_done(x: T, callback: Callable[[T], Any]) -> bridge.Future[Any]:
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
    futures = futures_in(x)
    handle = Handle(_Call(x, callback, loop, None if is_async else _threads()))
    handle.watch(futures)
    return handle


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


class _Call:
    """All that a handle holds until its callback starts."""

    __slots__ = ("callback", "context", "loop", "threads", "watch", "x")

    def __init__(
        self,
        x: Any,
        callback: Callable[[Any], Any],
        loop: asyncio.AbstractEventLoop | None,
        threads: Threads | None,
    ) -> None:
        self.x = x
        self.callback = callback
        self.loop = loop
        self.threads = threads
        self.context = context_for_callbacks()
        self.watch: Watch | None = None


#: A loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()


def start_task(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    task = loop.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


class Handle(Startable[Any]):
    """What `on_done` returns."""

    def __init__(self, call: _Call) -> None:
        self._call: _Call | None = call
        self._name: str = getattr(call.callback, "__qualname__", type(call.callback).__name__)

    def __getattr__(self, name: str) -> Any:
        # A future's state is a dozen objects, and collecting garbage among those of many waiting
        # handles takes longer than all the rest. So it is made on first use, by any thread.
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

    def watch(self, futures: list[Any]) -> None:
        call = self._call
        assert call is not None
        if all(future.done() for future in futures):
            super().__init__()
            self._ready()
        else:
            call.watch = Watch(futures, self._ready)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        call, self._call = self._call, None
        if call is not None and call.watch is not None:
            call.watch.cancel()
        return True

    def _ready(self) -> None:
        if (call := self._call) is None:
            return
        if call.threads is not None:
            call.threads.post(self._run)
        elif call.loop is not None and not post(call.loop, self._run) and self.start():
            self._call = None
            self._fail(GangError("the event loop that registered the callback has closed"))

    def _run(self) -> None:
        call = self._call
        if call is None or not self.start():
            return
        self._call = None
        try:
            result = call.context.run(call.callback, call.x)
        except BaseException as error:
            self._fail(error)
        else:
            if not isinstance(result, CoroutineType):
                del call
                self.set_result(result)
            elif call.loop is None or not post(call.loop, lambda: self._continue(call, result)):
                result.close()
                self._fail(GangError("the callback needs the event loop that registered it"))

    def _continue(self, call: _Call, coroutine: Coroutine[Any, Any, Any]) -> None:
        assert call.loop is not None
        call.context.copy().run(start_task, call.loop, coroutine).add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            self.set_exception(GangError("the callback was cancelled on its event loop"))
        elif (error := task.exception()) is not None:
            self._fail(error)
        else:
            self.set_result(task.result())

    def _fail(self, error: BaseException) -> None:
        logger.error("The on_done callback %s failed", printable(self._name), exc_info=error)
        self.set_exception(error)
