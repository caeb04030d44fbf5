"""Ties actors and pools to the lease of their gang, on the scheduler."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress

from dask_gang._channel.scheduler import Hub
from dask_gang._channel.stream import Problem, to_problem
from dask_gang._errors import LeaseLostError
from dask_gang._locks.record import Record as Lease
from dask_gang._locks.scheduler import LeaseService


def follow_gang(
    hub: Hub, gang: str, label: str, cleanup: ExitStack, end: Callable[[Problem], None]
) -> Lease:
    """Return a gang's lease. If that ends before ``cleanup`` is closed, call ``end(why)``."""
    lease = hub.service(LeaseService).enclosing(gang)
    if lease is None:
        raise LeaseLostError(f"cannot start {label}: its gang has been released")

    def ended(problem: Problem | None) -> None:
        end(problem or to_problem(LeaseLostError(f"the gang of {label} was released")))

    def forget() -> None:
        with suppress(ValueError):
            lease.on_end.remove(ended)

    lease.on_end.append(ended)
    cleanup.callback(forget)
    return lease
