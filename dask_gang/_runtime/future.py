"""The one future class, and the way to run a coroutine for a caller on another thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from dask_gang._errors import GangError
from dask_gang._runtime import dask_wait
from dask_gang._runtime.loops import Callback, post, run_logged, start_task
from dask_gang._runtime.scope import step_aside
from dask_gang._runtime.waiting import block, until

logger = logging.getLogger("dask_gang")

T = TypeVar("T")
R = TypeVar("R", covariant=True)
#: A function that makes a coroutine. It is called only once that can run, so none goes unawaited.
Work = Callable[[], Coroutine[Any, Any, T]]


class Waitable(Generic[R]):
    """What `gather` and the readiness functions need of everything that we return to wait on."""

    __slots__ = ()

    def done(self) -> bool:
        raise NotImplementedError

    def result(self, timeout: float | None = None) -> R:
        raise NotImplementedError

    def _when_done(self, callback: Callback) -> Callback:
        """Call ``callback`` when done. Return a function that unsubscribes it."""
        raise NotImplementedError


class _InterruptSafeCondition(threading.Condition):
    """A condition whose lock Ctrl-C cannot leave held.

    The base class enters and leaves in Python code, so ``KeyboardInterrupt`` can come between the
    ``with`` statement and the lock. The event loop would then block for ever at that future. Here
    the statement calls the lock's own C methods.
    """

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[T], Waitable[T]):
    """A standard future that can also be awaited, on any loop.

    Inside a task, waiting for it gives up the task's slot. ``distributed.wait`` takes it too.
    """

    _listeners: dict[Callback, None] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._condition.__class__ = _InterruptSafeCondition  # Cheaper than making a second one.
        dask_wait.teach(Future)

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        # concurrent.futures.wait does not see a cancelled future until this has been called, once.
        if self.__dict__.setdefault("_notifier", me := object()) is me:
            self.set_running_or_notify_cancel()
        return True

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            step_aside()
        return self._outcome().__await__()

    def _settle(self, value: Any = None, error: BaseException | None = None) -> None:
        """Set its result or exception, unless it has one or has been cancelled."""
        with suppress(concurrent.futures.InvalidStateError):
            self.set_result(value) if error is None else self.set_exception(error)

    def _wait(self, timeout: float | None) -> None:
        if not self.done() and timeout != 0:
            step_aside()
            block(self._when_done, timeout)

    async def _outcome(self) -> T:
        """Await the result, keeping the task's slot. Cancelling the wait cancels the future."""
        try:
            if not self.done():
                await until(self._when_done)
        except BaseException:
            self.cancel()
            raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def _when_done(self, callback: Callback) -> Callback:
        # `add_done_callback` will not do, because its callbacks cannot be removed again.
        with self._condition:
            if not self.done():
                listeners = self._listeners = self._listeners or {}
                listeners[callback] = None
                return partial(listeners.pop, callback, None)
        callback()
        return _do_nothing

    def _invoke_callbacks(self) -> None:
        # Wake the waiters first, so that a slow callback of the user's does not hold them up.
        if listeners := self._listeners:
            self._listeners = None
            for callback in list(listeners):
                run_logged(callback)
        super()._invoke_callbacks()  # type: ignore[misc]


def _do_nothing() -> None:
    pass


class Background:
    """The asyncio tasks of one owner. It keeps them alive, and ends them when the owner closes.

    ``closed`` is the message of the GangError that callers get if that cuts their work short.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, closed: str = "its owner closed") -> None:
        self.loop = loop
        self.tasks: set[asyncio.Task[Any]] = set()
        self.closed = closed
        self._futures: set[Future[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a coroutine whose result nobody needs, and log its failure. Call it on the loop."""
        task = start_task(self.loop, coroutine)
        self.tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def submit(self, work: Work[T], future: Future[T] | None = None) -> Future[T]:
        """Run ``work`` in the caller's context, from any thread. Cancelling the future stops it."""
        future = future or Future()
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if not post(self.loop, partial(contextvars.copy_context().run, self._begin, work, future)):
            future._settle(error=GangError(self.closed))
        return future

    def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        for future in list(self._futures):
            future._settle(error=GangError(self.closed))

    def _begin(self, work: Work[T], future: Future[T]) -> None:
        if not future.done():
            task = self.start(self._run(work, future))
            future._when_done(lambda: future.cancelled() and post(self.loop, task.cancel))

    async def _run(self, work: Work[T], future: Future[T]) -> None:
        try:
            future._settle(await work())
        except asyncio.CancelledError:
            future._settle(error=GangError(self.closed))
            raise
        except BaseException as error:
            future._settle(error=error)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("A background task failed", exc_info=task.exception())
