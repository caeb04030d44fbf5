"""What the scheduler knows of one request, from its arrival until its names are free again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dask_gang._channel.scheduler import Peer
from dask_gang._channel.stream import Problem
from dask_gang._text import printable

#: A "stock" lock is a ``distributed.MultiLock``. A "turn" is one inside a gang, as a trainer takes.
Kind = Literal["lock", "stock", "gang", "run", "turn"]
#: A lease that has ended is "draining" while code still runs under it on some of its workers.
State = Literal["waiting", "held", "draining", "ended"]


@dataclass(eq=False, slots=True)
class Record:
    id: str
    kind: Kind
    #: What it asks for; once granted, what it got. Empty while it waits for "any workers".
    names: Sequence[Any]
    count: int
    #: Tells the requester: ``notify("granted", names=, token=)``, ``notify("ended", problem=)``.
    notify: Callable[..., None]
    name: str | None = None
    priority: float = 0
    #: Describes the owner. None if the owner is unknown.
    owner: str | None = None
    peer: Peer | None = None
    #: The worker on which the owner runs, if it is a task.
    worker: str | None = None
    #: The enclosing gang.
    gang: Record | None = None
    ttl: float | None = None

    state: State = "waiting"
    since: float = field(default_factory=time.monotonic)
    token: int | None = None
    #: Why it ended, unless its owner ended it.
    problem: Problem | None = None
    #: Whether it ended by an error, an interruption or force, so that its work has to stop.
    aborted: bool = False
    timer: asyncio.TimerHandle | None = None
    #: What a gang asks for, in words, if that is more than a number of workers.
    needs: str | None = None
    #: Says why the cluster cannot meet a waiter, or what a holder's ranks wait for.
    detail: Callable[[], str] | None = None
    on_grant: Callable[[], None] | None = None
    #: Each is called with `problem` when it ends, in time to `occupy` its workers.
    on_end: list[Callable[[Problem | None], None]] = field(default_factory=list)
    #: The requests that have this one as their `gang`.
    inner: dict[Record, None] = field(default_factory=dict)
    #: Worker -> descriptions of the code that runs there under this lease.
    occupants: dict[str, dict[object, str]] = field(default_factory=dict)
    #: Questions to workers whose answers the owner's ``release`` waits for, briefly.
    probes: tuple[asyncio.Future[None], ...] = ()
    on_vacated: Callable[[Record, str], None] | None = None

    @property
    def on_workers(self) -> bool:
        """Whether its names stand for workers, so that it cannot outlive them."""
        return self.kind in ("gang", "run", "turn")

    @property
    def title(self) -> str:
        return self.id if not self.name else f"'{printable(self.name)}'"

    def occupy(self, address: str, what: str) -> Callable[[], None]:
        """Keep a worker from the next gang, even after the lease ends, until ``done()``."""
        ticket = object()
        self.occupants.setdefault(address, {})[ticket] = what

        def done() -> None:
            tickets = self.occupants.get(address)
            if tickets and tickets.pop(ticket, None) is not None and not tickets:
                self.vacate(address)

        return done

    def vacate(self, address: str) -> None:
        if self.occupants.pop(address, None) is not None and self.on_vacated is not None:
            self.on_vacated(self, address)

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer = timer
