"""Gives a gang notice and then ends it, for a preemption, a leaving worker or its time limit.

A gang that has *notice* is in the state ``YIELDING``: it goes on, and its code sees ``preempted``,
so that it can save its work. It is *spared* if the notice is withdrawn.
"""

from __future__ import annotations

import asyncio
import math
import time
from typing import Protocol

from dask_gang._channel.messages import Problem, to_problem
from dask_gang._errors import PreemptedError
from dask_gang._leases import messages
from dask_gang._leases.allocator import Allocator, Decision
from dask_gang._leases.explain import Explainer
from dask_gang._leases.lease import Lease, Observers, OuterLimit
from dask_gang._leases.life import Event, State
from dask_gang._leases.limits import time_limit_error
from dask_gang._runtime import settings

#: The notice takes at most this fraction of a limit or lifetime, because a gang with notice ends at
#: its next checkpoint.
_MOST_NOTICE = 0.25


class _Leases(Protocol):
    """What `Notices` needs of the `LeaseService`."""

    explainer: Explainer
    observers: Observers

    @property
    def allocator(self) -> Allocator: ...
    def apply(self, decisions: list[Decision]) -> None: ...
    def handle_event(self, lease: Lease, event: Event) -> None: ...
    def revoke(self, lease: Lease, problem: Problem) -> None: ...


class Notices:
    def __init__(self, loop: asyncio.AbstractEventLoop, leases: _Leases) -> None:
        self._loop, self._leases = loop, leases
        grace = settings.PREEMPTION_GRACE.get()
        self.grace = math.inf if grace is None else grace

    def length(self, seconds: float) -> float:
        """How long before the end of a time limit or a lifetime of ``seconds`` the notice comes."""
        return min(self.grace, seconds * _MOST_NOTICE)

    def end(self, gang: Lease) -> None:
        self._leases.revoke(gang, self.why(gang))

    def why(self, gang: Lease) -> Problem:
        if gang.out_of_time:
            return to_problem(time_limit_error(gang))
        if gang.departure is not None:
            return gang.departure
        text = f"{gang.title} was preempted by {self._leases.explainer.preemptor(gang)}"
        return to_problem(PreemptedError(text))

    # Preemption

    def preempt(self, lease: Lease) -> None:
        if lease.life.state is State.HELD:
            self._leases.handle_event(lease, Event.PREEMPT)
        elif lease.life.state is State.CLEARING:
            self.end(lease)  # The lease was never granted, so it has no work to save.

    def spare(self, lease: Lease) -> None:
        if lease.departure is not None:
            return
        if lease.out_of_time:
            lease.cancel_notice()  # The timer of its time limit still ends it.
        elif lease.life.state is State.YIELDING:
            self._leases.handle_event(lease, Event.SPARE)

    def give(self, lease: Lease) -> None:
        if not lease.out_of_time:
            self._end_within(lease, self.grace)
        self._announce(lease)

    def withdraw(self, lease: Lease) -> None:
        lease.cancel_notice()
        self._announce(lease)

    def move(self, lease: Lease, why: Problem, seconds: float) -> None:
        """Give a lease ``seconds`` to get off a leaving worker. This notice is never withdrawn."""
        lease.departure = lease.departure or why
        if lease.held or lease.waiting:
            self._end_within(lease, seconds)
            self.preempt(lease)

    def _end_within(self, lease: Lease, seconds: float) -> None:
        """End the lease in ``seconds``, unless an earlier notice ends it sooner."""
        if self._loop.time() + seconds < (
            math.inf if lease.notice is None else lease.notice.when()
        ):
            lease.cancel_notice()
            lease.notice = self._loop.call_later(seconds, self.end, lease)

    def _announce(self, lease: Lease) -> None:
        if lease.kind == "gang":
            lease.tell(messages.Preempting(lease.id, lease.preempted))
            self._leases.observers.notify("preemption_changed", lease)
        for inner in list(lease.inner):
            if inner.held:
                self._announce(inner)

    # Time limits

    def start_clock(self, lease: Lease) -> float | None:
        """Count a lease's time limit from now. Return the seconds that it has, if limited."""
        now, seconds, outer = time.monotonic(), lease.time_limit, lease.outer_limit
        if outer is not None and outer.deadline - now < (seconds or math.inf):
            seconds, lease.time_limit = max(outer.deadline - now, 0), outer.seconds
        if seconds is not None:
            lease.stop_clock()
            lease.deadline, notice = now + seconds, self.length(seconds)
            lease.clock = self._loop.call_later(seconds - notice, self._run_out, lease, notice)
        return seconds

    def restart_clock(self, lease: Lease) -> None:
        """`start_clock` for a lease that is already held, so the allocator is told as well."""
        if (seconds := self.start_clock(lease)) is None:
            return
        if lease.out_of_time:
            lease.out_of_time = False
            lease.tell(messages.OutOfTime(lease.id, False))
            is_victim = self._leases.allocator.claimant_of(lease.id) is not None
            self.give(lease) if is_victim else self.spare(lease)
        self._leases.apply(self._leases.allocator.set_limit(lease.id, seconds))

    def pass_limit_on(self, gang: Lease) -> None:
        """Pass an ending gang's deadline on to the leases inside it.

        Those that outlast the gang keep its workers, which the queue expects back by the deadline.
        """
        if gang.deadline is None or gang.time_limit is None:
            return
        limit = OuterLimit(gang.deadline, gang.time_limit)
        for inner in list(gang.inner):
            if inner.on_workers and not inner.deferred:
                inner.outer_limit = min(limit, inner.outer_limit or limit)
                if inner.held and limit.deadline < (inner.deadline or math.inf):
                    self.restart_clock(inner)

    def _run_out(self, lease: Lease, notice: float) -> None:
        lease.clock = self._loop.call_later(notice, self.end, lease)
        lease.out_of_time = True
        lease.tell(messages.OutOfTime(lease.id, True))
        self.preempt(lease)
