"""Which time limit a gang has, and the clock that gives it notice and then ends it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from dask_gang._errors import TimeLimitError
from dask_gang._leases.lease import Lease
from dask_gang._runtime import settings
from dask_gang._spec import GangSpec, time_limit_of

#: The notice takes this part of a limit at most, since a gang's next checkpoint then ends it.
_MOST_NOTICE = 0.25


class TimeLimits:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        on_notice: Callable[[Lease], object],
        on_end: Callable[[Lease], object],
    ) -> None:
        self._loop, self._on_notice, self._on_end = loop, on_notice, on_end
        self._most = settings.MAX_TIME_LIMIT.get() or math.inf
        self._default = min(settings.TIME_LIMIT.get() or math.inf, self._most)
        grace = settings.PREEMPTION_GRACE.get()
        self._notice = math.inf if grace is None else grace

    def check(self, spec: GangSpec) -> None:
        if (limit := time_limit_of(spec)) is not None and limit > self._most:
            raise ValueError(
                f"time_limit is {limit:g} s, but this cluster allows {self._most:g} s at most "
                "(gang.max-time-limit)"
            )

    def choose(self, spec: GangSpec, *, takes_workers: bool) -> float | None:
        """The default is not for a driver, or for a gang that only has another's workers."""
        limit = time_limit_of(spec) or (self._default if takes_workers else math.inf)
        return limit if limit < math.inf else None

    def start(self, lease: Lease, seconds: float) -> None:
        self.stop(lease)
        lease.deadline = time.monotonic() + seconds
        notice = min(self._notice, seconds * _MOST_NOTICE)
        lease.clock = self._loop.call_later(seconds - notice, self._give_notice, lease, notice)

    def stop(self, lease: Lease) -> None:
        if lease.clock is not None:
            lease.clock.cancel()
            lease.clock = None

    def _give_notice(self, lease: Lease, notice: float) -> None:
        lease.clock = self._loop.call_later(notice, self._on_end, lease)
        self._on_notice(lease)


def time_limit_error(lease: Lease) -> TimeLimitError:
    text = f"{lease.title} reached its time limit of {lease.time_limit:g} s"
    if time_limit_of(lease.spec) != lease.time_limit:
        text += ", which it has from the cluster's settings or from the gang that was around it"
    return TimeLimitError(text)
