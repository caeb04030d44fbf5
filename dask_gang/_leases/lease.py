"""What the scheduler knows of one request, from its arrival until its names are free again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dask_gang._channel.messages import Addressed, Problem
from dask_gang._channel.scheduler import Peer
from dask_gang._leases.allocator import Name
from dask_gang._leases.life import Life, State
from dask_gang._text import printable

#: A "stock" lock is a ``distributed.MultiLock``. A "turn" is one inside a gang, as a trainer takes.
Kind = Literal["lock", "stock", "gang", "run", "turn"]


@dataclass(eq=False, slots=True)
class Lease:
    """Features read it. Only `LeaseService` moves it on, by the table in `life`."""

    id: str
    kind: Kind
    #: What it asks for and, once granted, what it got. Empty while it waits for any workers.
    names: Sequence[Name]
    count: int
    name: str | None = None
    priority: float = 0
    ttl: float | None = None
    #: What a gang asks for, in words, if that is more than a number of workers.
    needs: str | None = None

    #: The owner's description and stream. A stock lock that Dask itself sent has neither.
    owner: str | None = None
    peer: Peer | None = None
    #: The worker on which the owner runs, if it is a task.
    worker: str | None = None
    #: The enclosing gang, and the requests that this one encloses.
    gang: Lease | None = None
    inner: dict[Lease, None] = field(default_factory=dict)

    life: Life = field(default_factory=Life)
    #: When it began to wait, to be held or to drain.
    since: float = field(default_factory=time.monotonic)
    token: int | None = None
    #: Why it was revoked.
    problem: Problem | None = None
    #: Its timeout, its ttl or its grace, whichever applies in its state.
    timer: asyncio.TimerHandle | None = None
    #: Questions to workers whose answers the owner's ``release`` waits for, briefly.
    probes: tuple[asyncio.Future[None], ...] = ()

    @property
    def waiting(self) -> bool:
        return self.life.state is State.WAITING

    @property
    def held(self) -> bool:
        return self.life.state is State.HELD

    @property
    def draining(self) -> bool:
        """Whether it has ended, while code may still run under it on some of its workers."""
        return self.life.state not in (State.WAITING, State.HELD, State.FREED)

    @property
    def phase(self) -> str:
        """Its state as users see it."""
        return "waiting" if self.waiting else "held" if self.held else "draining"

    @property
    def on_workers(self) -> bool:
        """Whether its names stand for workers, so that it cannot outlive them."""
        return self.kind in ("gang", "run", "turn")

    @property
    def title(self) -> str:
        return self.id if not self.name else f"'{printable(self.name)}'"

    def tell(self, message: Addressed) -> None:
        if self.peer is not None:
            self.peer.send(message)

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer = timer


class LeaseObserver:
    """How a service follows leases: it derives from this and joins `LeaseService.observers`.

    Observers are called in order. What one raises is logged, and stops neither the others nor the
    lease.
    """

    def lease_requested(self, lease: Lease) -> None:
        """It has joined the queue."""

    def lease_granted(self, lease: Lease) -> None:
        """It holds its names. The owner hears of that afterwards."""

    def lease_ended(self, lease: Lease) -> None:
        """It has stopped waiting or being held. This is the last chance to occupy its workers."""

    def lease_vacated(self, lease: Lease) -> None:
        """One of the workers of a draining lease has become idle."""

    def lease_freed(self, lease: Lease) -> None:
        """The scheduler forgets it."""

    def describe_lease(self, lease: Lease) -> str:
        """Why the cluster cannot meet a waiter or what a holder waits for, if it knows."""
        return ""

    def worker_leaving(self, address: str, why: str) -> None:
        """A worker is lost. This comes before its leases end, and so before its name is free."""

    def quarantine_changed(self, address: str) -> None:
        """A worker's quarantine has begun or ended."""
