"""Gets functions called elsewhere, in order of arrival: on a loop, or on a few threads."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from dask_gang._channel.scope import NO_BLOCK, Block, Scope, current_block, current_scope

logger = logging.getLogger("dask_gang")

Job = Callable[[], object]

#: Seconds after which a thread with nothing to do ends.
_LINGER = 2


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def context_for_callbacks() -> contextvars.Context:
    """The caller's context, for code that runs beside the caller and may outlive it.

    That code stays in the caller's gang. It does not hold the caller's locks, and it cannot park
    the caller's task or give up its slot.
    """
    scope, block = current_scope(), current_block.get()
    context = contextvars.copy_context()
    if scope is not None:
        beside = Scope(scope.worker, f"a callback of {scope.label}")
        context.run(beside.enter, Block(block.gang, block.gang))
    elif block is not NO_BLOCK:
        context.run(current_block.set, Block(block.gang, block.gang))
    return context


def _run(job: Job) -> None:
    try:
        job()
    except BaseException as error:
        # A done-callback that reads a result may raise anything. The jobs behind it must still run.
        ends_program = isinstance(error, (KeyboardInterrupt, SystemExit))
        if ends_program and threading.current_thread() is threading.main_thread():
            raise
        logger.exception("Failed to run %r", job)


class _Batch:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self.announced = False

    def run(self) -> None:
        self.announced = False
        # Jobs posted from here on wait for the next turn, so that the loop gets to other work.
        try:
            for _ in range(len(self.jobs)):
                _run(self.jobs.popleft())
        except BaseException:
            asyncio.get_running_loop().call_soon(self.run)  # The loop may be run again.
            raise


_batches: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Batch] = weakref.WeakKeyDictionary()


def post(loop: asyncio.AbstractEventLoop, job: Job) -> bool:
    """Like ``call_soon_threadsafe``, but a burst wakes the loop once. False if it has closed."""
    if loop.is_closed():
        return False
    batch = _batches.get(loop) or _batches.setdefault(loop, _Batch())
    batch.jobs.append(job)
    if not batch.announced:
        try:
            batch.announced = True
            loop.call_soon_threadsafe(batch.run, context=contextvars.Context())
        except RuntimeError:
            _batches.pop(loop, None)
            return False
        except BaseException:
            batch.announced = False  # Ctrl-C must not strand later jobs.
            raise
    return True


class Threads:
    """At most ``limit`` daemon threads, which exist only while there are jobs.

    While jobs wait and the limit allows, one thread is free to take them, so that no job waits for
    a slow one. `ThreadPoolExecutor` does not promise that: before Python 3.12 it takes busy threads
    for idle. Its threads also never end, and keep the program from exiting.
    """

    def __init__(self, limit: int, name: str) -> None:
        self._limit = limit
        self._name = name
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        # It is reentrant, because a finalizer may complete a future, and so post, at any time.
        self._lock = threading.RLock()
        self._count = 0
        self._busy: set[int] = set()

    def post(self, job: Job) -> None:
        self._jobs.put(job)
        self._add_thread_if_needed()

    def _add_thread_if_needed(self) -> None:
        # Each change that can make this true is followed by a call, so the test needs no lock.
        if len(self._busy) == self._count and not self._jobs.empty():
            with self._lock:
                if self._count < self._limit:
                    self._count += 1
                    try:
                        threading.Thread(target=self._work, name=self._name, daemon=True).start()
                    except RuntimeError:  # The interpreter is exiting, or is out of threads.
                        self._count -= 1

    def _work(self) -> None:
        me = threading.get_ident()
        with suppress(Empty):
            while True:
                job = self._jobs.get(timeout=_LINGER)
                self._busy.add(me)
                self._add_thread_if_needed()
                _run(job)
                del job
                self._busy.remove(me)
        with self._lock:
            self._count -= 1
        self._add_thread_if_needed()
