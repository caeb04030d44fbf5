"""Wakes hosted code that waits for a future or a lock when its host is stopped.

Otherwise a rank that waits for a task which its failed run will never need would keep its worker
until that is restarted.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from dask_gang._channel.messages import Problem, to_error
from dask_gang._dask import parking_waits
from dask_gang._dask.patches import SharedPatches
from dask_gang._runtime.clients import wait_on
from dask_gang._runtime.loops import Callback
from dask_gang._runtime.waiting import Subscribe, block_thread, this_thread, until_on_loop

#: The most seconds for a wait that begins after the host was stopped, as in a ``finally`` clause.
_CLEANING_UP = 2.0


class Waker:
    def __init__(self) -> None:
        self._problem: Problem | None = None
        #: The callback that wakes each wait under way. Coroutines can have several waits at once.
        self._wakes: set[Callback] = set()

    def stop(self, problem: Problem) -> None:
        self._problem = problem
        for wake in list(self._wakes):
            wake()

    def block(self, subscribe: Subscribe, timeout: float | None) -> None:
        """What `waiting.block` does on the host's thread."""
        with self._stoppable(subscribe, timeout) as (event_or_stop, limit):
            block_thread(event_or_stop, limit)

    async def until(self, subscribe: Subscribe, timeout: float | None) -> None:
        """What `waiting.until` does on the host's thread."""
        with self._stoppable(subscribe, timeout) as (event_or_stop, limit):
            await until_on_loop(event_or_stop, limit)

    @contextmanager
    def _stoppable(
        self, subscribe: Subscribe, timeout: float | None
    ) -> Iterator[tuple[Subscribe, float | None]]:
        """Yield ``subscribe`` and ``timeout``, changed so that a stop of the host ends the wait.

        After the block, raise the host's problem if the stop, and not the event, has ended the
        wait.
        """
        is_late = self._problem is not None
        is_cut_short = is_late and (timeout is None or timeout > _CLEANING_UP)
        happened: list[bool] = []
        wakes: list[Callback] = []

        def event_or_stop(wake: Callback) -> Callback:
            def happen() -> None:
                happened.append(True)
                wake()

            if not is_late:
                wakes.append(wake)
                self._wakes.add(wake)
                if self._problem is not None:
                    # `stop` ran just now, and may have missed this callback.
                    wake()
            return subscribe(happen)

        try:
            yield event_or_stop, _CLEANING_UP if is_cut_short else timeout
        finally:
            self._wakes.difference_update(wakes)
        if self._problem is not None and not happened and (is_cut_short or not is_late):
            raise to_error(self._problem)


def _can_wake() -> bool:
    return this_thread.blocker is not None


WAKING = SharedPatches(partial(parking_waits.install_for_futures, _can_wake, wait_on))
