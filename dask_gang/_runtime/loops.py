"""The one way onto an event loop from another thread."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

logger = logging.getLogger("dask_gang")

T = TypeVar("T")
Callback = Callable[[], object]

_tasks: set[asyncio.Task[Any]] = set()


def start_task(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]
) -> asyncio.Task[T]:
    """Like ``create_task``, but keep a reference, so the garbage collector spares the task."""
    _tasks.add(task := loop.create_task(coroutine))
    task.add_done_callback(_tasks.discard)
    return task


async def together(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Like ``asyncio.gather``, but the first error ends the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_logged(callback: Callback) -> None:
    """Call ``callback`` and log its exception, so that the callbacks after it still run."""
    try:
        callback()
    except BaseException as error:
        ends_program = isinstance(error, (KeyboardInterrupt, SystemExit))
        if ends_program and threading.current_thread() is threading.main_thread():
            raise
        logger.exception("Failed to run %r", callback)


class _Batch:
    def __init__(self) -> None:
        self.callbacks: deque[Callback] = deque()
        self.announced = False

    def run(self) -> None:
        self.announced = False
        # What is posted from here on waits for the next turn, so that the loop gets to other work.
        try:
            for _ in range(len(self.callbacks)):
                run_logged(self.callbacks.popleft())
        except BaseException:
            asyncio.get_running_loop().call_soon(self.run)  # The loop may be run again.
            raise


_batches: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Batch] = weakref.WeakKeyDictionary()


def post(loop: asyncio.AbstractEventLoop, callback: Callback) -> bool:
    """Call ``callback`` on ``loop`` soon, in order of arrival. Return False if it has closed.

    Any thread may call this, and a burst of calls wakes the loop once. The callback does not run
    in the caller's context, so it is in none of the caller's blocks.
    """
    if loop.is_closed():
        return False
    batch = _batches.get(loop) or _batches.setdefault(loop, _Batch())
    batch.callbacks.append(callback)
    if not batch.announced:
        try:
            batch.announced = True
            loop.call_soon_threadsafe(batch.run, context=contextvars.Context())
        except RuntimeError:
            _batches.pop(loop, None)
            return False
        except BaseException:
            batch.announced = False  # Otherwise one Ctrl-C would strand all later callbacks.
            raise
    return True


class Batcher:
    """Calls ``flush()`` on ``loop`` soon after a `poke`, and at most once in each ``interval``.

    ``flush`` sends what has piled up, and returns whether there was anything. Waking a loop from
    another thread is slow. So for ``linger`` seconds after the last flush that sent something, the
    loop goes on flushing without a `poke`, every ``idle_interval`` seconds.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        flush: Callable[[], bool],
        interval: float,
        linger: float = 0,
        idle_interval: float | None = None,
    ) -> None:
        self._loop, self._flush = loop, flush
        self._interval, self._idle_interval = interval, idle_interval or interval
        self._linger = linger
        self._active = threading.Lock()

    def is_active(self) -> bool:
        """Whether what was added before this call will be flushed without a `poke`."""
        return self._active.locked()

    def poke(self) -> None:
        """Say that there is something to flush. Any thread may call this."""
        if self._active.acquire(blocking=False):
            post(self._loop, partial(self._look, None))

    def stop_lingering(self) -> None:
        self._linger = 0

    def _look(self, last_found: float | None) -> None:
        now, found = time.monotonic(), self._flush()
        if found or last_found is None:
            last_found = now
        if found or now - last_found < self._linger:
            pause = self._interval if found else self._idle_interval
            self._loop.call_later(pause, self._look, last_found)
            return
        self._active.release()
        if self._flush():  # Another thread has added something, and found the batcher active.
            self.poke()
