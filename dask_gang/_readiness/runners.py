"""Gets functions called elsewhere, in order of arrival: on a loop, or on a few threads."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable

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

    While jobs wait and the limit allows, one thread is on its way to them. So no job waits for a
    slow one, and yet a burst of quick jobs does not cost a thread switch each.
    `ThreadPoolExecutor` gives neither: before Python 3.12 it takes busy threads for idle.
    """

    def __init__(self, limit: int, name: str) -> None:
        self._limit = limit
        self._name = name
        self._jobs: deque[Job] = deque()
        # Reentrant, because a finalizer may complete a future, and so post, at any allocation.
        self._lock = threading.RLock()
        self._count = 0
        self._sleepers: list[threading.Lock] = []
        self._summoned = False

    def post(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if not self._summoned:
                self._summon()

    def _summon(self) -> None:
        if self._sleepers:
            self._summoned = True
            self._sleepers.pop().release()
        elif self._count < self._limit:
            self._summoned = True
            self._count += 1
            try:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            except RuntimeError:  # The interpreter is exiting, or is out of threads.
                self._summoned = False
                self._count -= 1

    def _work(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        summoned = True
        while True:
            with self._lock:
                if summoned:
                    summoned = self._summoned = False
                job = self._jobs.popleft() if self._jobs else None
                if job is None:
                    self._sleepers.append(bell)
                elif self._jobs and not self._summoned:
                    self._summon()
            if job is not None:
                _run(job)
                del job
            elif not (summoned := self._sleep(bell)):
                return

    def _sleep(self, bell: threading.Lock) -> bool:
        """Wait to be summoned. If nobody does, sign off and return False."""
        if bell.acquire(timeout=_LINGER):
            return True
        with self._lock:
            if bell.acquire(blocking=False):
                return True
            self._sleepers.remove(bell)
            self._count -= 1
            return False
