"""Reads the settings of fair order, and ticks the allocator, as usage changes with time alone."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sized

from dask_gang._leases.allocator import Fairness
from dask_gang._runtime import settings
from dask_gang._runtime.future import Background

#: The seconds between two checks of whether the order has changed.
_INTERVAL = 1


class FairOrder:
    def __init__(self, background: Background, leases: Sized, tick: Callable[[], None]) -> None:
        self._background, self._leases, self._tick = background, leases, tick
        self._ticking: asyncio.Task[None] | None = None
        #: None if waiters are served in order of arrival.
        self.fairness: Fairness | None = None
        if settings.ORDER.get() == "fair":
            weights, half_life = settings.FAIR_WEIGHTS.get(), settings.FAIR_HALF_LIFE.get()
            self.fairness = Fairness(lambda name: weights.get(settings.as_key(name), 1), half_life)

    def keep_ticking(self) -> None:
        if self.fairness is not None and (self._ticking is None or self._ticking.done()):
            self._ticking = self._background.start(self._tick_while_needed())

    async def _tick_while_needed(self) -> None:
        while self._leases:
            await asyncio.sleep(_INTERVAL)
            self._tick()
