"""Which time limit a gang has, from its own options and the cluster's settings."""

from __future__ import annotations

import math

from dask_gang._errors import TimeLimitError
from dask_gang._leases.lease import Lease
from dask_gang._runtime import settings
from dask_gang._spec import GangSpec, time_limit_of


class TimeLimits:
    def __init__(self) -> None:
        self._most = settings.MAX_TIME_LIMIT.get() or math.inf
        self._default = min(settings.TIME_LIMIT.get() or math.inf, self._most)

    def check(self, spec: GangSpec) -> None:
        if (limit := time_limit_of(spec)) is not None and limit > self._most:
            raise ValueError(
                f"time_limit is {limit:g} s, but this cluster allows {self._most:g} s at most "
                "(gang.max-time-limit)"
            )

    def choose(self, spec: GangSpec, *, takes_workers: bool) -> float | None:
        """The gang's limit in seconds, or None.

        The cluster's default applies only if the gang ``takes_workers``. A driver does not, and
        neither does a gang that only uses the workers of the gang around it.
        """
        limit = time_limit_of(spec) or (self._default if takes_workers else math.inf)
        return limit if limit < math.inf else None


def time_limit_error(lease: Lease) -> TimeLimitError:
    text = f"{lease.title} reached its time limit of {lease.time_limit:g} s"
    if time_limit_of(lease.spec) != lease.time_limit:
        text += ", which it has from the cluster's settings or from the gang that was around it"
    return TimeLimitError(text)
