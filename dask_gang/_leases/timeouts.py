"""Ends a request that has waited for its timeout, and a lease that was not renewed in its ttl."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from dask_gang._channel.messages import Problem, to_problem
from dask_gang._errors import LeaseLostError, WaitTimeoutError
from dask_gang._leases.explain import Explainer
from dask_gang._leases.lease import Lease
from dask_gang._leases.life import State

#: A ``CLEARING`` gang waits this many seconds for its workers' answers, however short its timeout.
_ROUND_TRIP = 0.5


class Timeouts:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        explainer: Explainer,
        revoke: Callable[[Lease, Problem], None],
    ) -> None:
        self._loop, self._explainer, self._revoke = loop, explainer, revoke

    def start_wait(self, lease: Lease, timeout: float | None) -> None:
        is_clearing = lease.life.state is State.CLEARING
        if timeout == 0 and not is_clearing:
            self._time_out(lease, 0)
        elif timeout is not None:
            delay = max(timeout, _ROUND_TRIP) if is_clearing else timeout
            lease.set_timer(self._loop.call_later(delay, self._time_out, lease, timeout))

    def start_ttl(self, lease: Lease) -> None:
        ttl, loop = lease.ttl, self._loop
        lease.set_timer(None if ttl is None else loop.call_later(ttl, self._expire, lease, ttl))

    def _time_out(self, lease: Lease, timeout: float) -> None:
        reason = self._explainer.reason(lease)
        error = WaitTimeoutError(f"{lease.title} timed out after {timeout:g} s: it {reason}")
        self._revoke(lease, to_problem(error))

    def _expire(self, lease: Lease, ttl: float) -> None:
        assert lease.timer is not None
        if self._loop.time() - lease.timer.when() > max(ttl / 3, 0.05):
            # The timer is late, so the scheduler itself stalled and renewals may be unread.
            lease.set_timer(self._loop.call_later(ttl / 3, self._expire, lease, ttl))
        else:
            error = LeaseLostError(f"{lease.title} was not renewed within its ttl of {ttl:g} s")
            self._revoke(lease, to_problem(error))
