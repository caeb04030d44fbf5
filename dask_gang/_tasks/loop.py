"""The event loop of an ``async def`` job: asyncio's own, except that being idle parks the job.

With a loop each, a job and all the asyncio tasks that it starts take one slot between them, and a
blocking call in one job holds up no other. Most such jobs only ever await their children, so a loop
stays *bare*, without a selector or timers, until something needs those. That leans on private
fields of asyncio, and is kept because a whole loop makes an empty ``async def`` child 2.3x as slow.
"""

from __future__ import annotations

import asyncio
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from types import CoroutineType
from typing import Any

from dask_gang._tasks.job import Job, current_job

#: A loop that is never idle lets other jobs run after this many seconds.
_TURN = 0.02
#: A parked job cannot watch its sockets, so it polls them, with pauses between these two lengths.
_POLL = (0.0005, 0.02)
#: The default selector takes a file descriptor, and thousands of jobs may be parked at once.
_BaseSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def run_coroutine(job: Job, value: Any) -> Any:
    """Return ``value``, or its result if it is a coroutine. Call it in the body of ``job``."""
    if not isinstance(value, CoroutineType):
        return value
    loop = job.loop = _Loop(job)
    try:
        return loop.run(value)
    finally:
        job.loop = None
        loop.close()


def join_on_loop(jobs: Sequence[Job]) -> bool:
    """`Job.join` for a coroutine. It returns False if other work on the loop could be held up."""
    loop = asyncio._get_running_loop()
    if type(loop) is not _Loop or not loop.bare or loop._job is not current_job():
        return False
    return loop._job.join(jobs, loop._ready.__len__)


class _Selector(_BaseSelector):  # type: ignore[misc, valid-type]
    """Parks where a selector would block."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self._pause = _POLL[0]
        self._turn_began = time.monotonic()

    def register(self, *args: object) -> object:
        self._pause = _POLL[0]
        return super().register(*args)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = []
        # A timer in a job that has children may be a timeout on those children.
        watchful = timeout is not None and self.job.has_children()
        if self.get_map():
            events = super().select(0)
            self._pause = _POLL[0] if events else min(2 * self._pause, _POLL[1])
            timeout = 0 if events else min(self._pause, 1 if timeout is None else timeout)
        main = self.job.main
        if timeout != 0 and not (self.job.interrupted and main):
            self.job.park(timeout, watchful)
            self._turn_began = time.monotonic()
        elif timeout == 0 and time.monotonic() - self._turn_began > _TURN:
            self.job.give_way()
            self._turn_began = time.monotonic()
        if main is not None and self.job.take_interruption():
            main.cancel()
        return events


class _Loop(asyncio.SelectorEventLoop):
    bare = True
    # asyncio reads only these fields and `_ready` to run a task that awaits no asyncio future.
    _closed = _debug = False
    _thread_id: int | None = None

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ready: deque[asyncio.Handle] = deque()

    def __getattr__(self, name: str) -> Any:
        """Set the whole loop up when asyncio first misses a part of it."""
        if not self.bare:
            raise AttributeError(name)
        self.bare = False
        present = dict(vars(self))
        self._unfinished: set[asyncio.Task[Any]] = set()
        # asyncio's constructor runs on a second object, because it would replace `_ready`, to which
        # other threads may be adding callbacks.
        whole = object.__new__(_Loop)
        whole.bare = False
        asyncio.SelectorEventLoop.__init__(whole, _Selector(self._job))
        vars(self).update({k: v for k, v in vars(whole).items() if k not in present})
        whole._closed = True
        return getattr(self, name)

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run ``coroutine`` and then clean up, as `asyncio.run` does."""
        main = self._job.main = asyncio.Task(coroutine, loop=self)
        try:
            self._run_first_step()
            return (
                main.result()
                if main.done() and self.bare and not self._ready
                else self.run_until_complete(main)
            )
        finally:
            self._job.main = None
            if main.done() and not main.cancelled():
                main.exception()  # Or asyncio would log a SystemExit as never retrieved.
            if not (self.bare and main.done()):
                self._clean_up(main)

    def _run_first_step(self) -> None:
        outer, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        self._thread_id = threading.get_ident()
        sys.set_asyncgen_hooks(self._asyncgen_firstiter_hook, self._asyncgen_finalizer_hook)
        asyncio._set_running_loop(self)
        try:
            self._ready.popleft()._run()
        finally:
            self._thread_id = None
            asyncio._set_running_loop(outer)
            sys.set_asyncgen_hooks(*hooks)

    def _clean_up(self, main: asyncio.Task[Any]) -> None:
        if not main.done():
            self._unfinished.add(main)
        if self._unfinished:
            for task in self._unfinished:
                task.cancel()
            self.run_until_complete(asyncio.gather(*self._unfinished, return_exceptions=True))
        if getattr(self, "_asyncgens", True):
            self.run_until_complete(self.shutdown_asyncgens())

    def close(self) -> None:
        if self.bare:
            self._closed = True
        else:
            super().close()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        # The loop keeps its own set, as asyncio.all_tasks looks through those of every parked job.
        task = super().create_task(coro, **options)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        return task

    # asyncio wakes a loop through a pair of sockets. This one is woken through its job.

    def _make_self_pipe(self) -> None:
        pass

    def _close_self_pipe(self) -> None:
        pass

    def _write_to_self(self) -> None:
        self._job.engine.wake(self._job)
