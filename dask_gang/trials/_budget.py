"""The clock of ``time_budget``. Everything here runs on the client's event loop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from dask_gang._runtime.loops import Callback
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._storage.journal import JournalError


class Budget:
    """Counts the time from `start` to `stop`, and calls ``ran_out`` when none is left."""

    def __init__(
        self, experiment: Experiment, ran_out: Callback, crashed: Callable[[BaseException], None]
    ) -> None:
        self._experiment = experiment
        self._ran_out = ran_out
        self._crashed = crashed
        self._timer: asyncio.TimerHandle | None = None
        self._since = 0.0

    def start(self) -> None:
        self._since = time.monotonic()
        budget = self._experiment.settings.time_budget
        if budget is not None and not self._experiment.is_out_of_time:
            # Record the time used at intervals, because a killed runner loses what is unrecorded.
            interval = min(max(budget / 100, 0.1), 60)
            left = budget - self._experiment.spent
            self._experiment.deadline = self._since + left
            self._timer = asyncio.get_running_loop().call_later(min(interval, left), self._tick)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            with suppress(OSError, JournalError):  # A failing journal may be why we stop.
                self._charge()

    def _tick(self) -> None:
        try:
            self._charge()
        except (OSError, JournalError) as error:
            return self._crashed(error)
        self.start()
        if self._experiment.is_out_of_time:
            self._ran_out()

    def _charge(self) -> None:
        self._timer = None
        self._experiment.spend(time.monotonic() - self._since)
