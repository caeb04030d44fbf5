"""The event loop of an ``async def`` job: asyncio's own, except that being idle parks the job.

With a loop each, a job and all the asyncio tasks that it starts take one slot between them, and a
blocking call in one job holds up no other.
"""

from __future__ import annotations

import asyncio
import selectors
import time
from collections.abc import Coroutine
from types import CoroutineType
from typing import Any

from dask_gang._tasks.job import Job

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
        # A timer beside children may be their time limit.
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
    def __init__(self, job: Job) -> None:
        self._job = job
        self._unfinished: set[asyncio.Task[Any]] = set()
        super().__init__(_Selector(job))

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run it and then clean up, as `asyncio.run` does."""
        main = self._job.main = super().create_task(coroutine)
        try:
            return self.run_until_complete(main)
        finally:
            self._job.main = None
            if not main.done():
                self._unfinished.add(main)
            if self._unfinished:
                for task in self._unfinished:
                    task.cancel()
                self.run_until_complete(asyncio.gather(*self._unfinished, return_exceptions=True))
            if getattr(self, "_asyncgens", True):
                self.run_until_complete(self.shutdown_asyncgens())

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
