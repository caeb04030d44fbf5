"""Wakes hosted code that waits for a future or a lock when its host is stopped.

Otherwise a rank that waits for a task which its failed run will never need would keep its worker
until that is restarted.
"""

from __future__ import annotations

import asyncio
import threading
from functools import partial
from typing import Any

from dask_gang._channel.messages import Problem, to_error
from dask_gang._dask import parking_waits
from dask_gang._dask.patches import SharedPatches
from dask_gang._runtime.clients import CLOSED
from dask_gang._runtime.future import Background, Work
from dask_gang._runtime.loops import running_loop
from dask_gang._runtime.waiting import Subscribe, block, this_thread

#: For how many seconds a wait may last that begins after the stop, as in a ``finally`` clause.
_CLEANING_UP = 2.0


class Waker:
    def __init__(self) -> None:
        self._problem: Problem | None = None
        self._wake: threading.Event | None = None

    def stop(self, problem: Problem) -> None:
        self._problem = problem
        if (wake := self._wake) is not None:
            wake.set()

    def block(self, subscribe: Subscribe, timeout: float | None) -> None:
        """What `waiting.block` does on the host's thread."""
        happened, wake = [], threading.Event()

        def happen() -> None:
            happened.append(True)
            wake.set()

        self._wake = wake
        limit = threading.TIMEOUT_MAX if self._problem is None else _CLEANING_UP
        withdraw = subscribe(happen)
        try:
            woken = wake.wait(limit if timeout is None else min(timeout, limit))
        finally:
            withdraw()
        timed_out = not woken and timeout is not None and timeout <= limit
        if self._problem is not None and not happened and not timed_out:
            raise to_error(self._problem)


def _can_wake() -> bool:
    return this_thread.blocker is not None and running_loop() is None


def _wait_on(loop: asyncio.AbstractEventLoop, work: Work[Any]) -> Any:
    future = Background(loop, CLOSED).submit(work)
    try:
        block(future._when_done)
    finally:
        future.cancel()
    return future.result()


WAKING = SharedPatches(partial(parking_waits.install_for_futures, _can_wake, _wait_on))
