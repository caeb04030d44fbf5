"""What the scheduler knows of one request, from its arrival until its names are free again."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeVar

from dask_gang._channel.messages import Addressed, Problem, Question
from dask_gang._channel.scheduler import Party
from dask_gang._leases.allocator import Name
from dask_gang._leases.life import NOT_YET_HELD, STILL_HELD, Life, State
from dask_gang._leases.share import Share
from dask_gang._spec import DEFAULTS, THREADS, GangSpec
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: Plain code raises the second when it asks a cancelled future for its result.
FAILURES = (Exception, asyncio.CancelledError)

#: A "stock" lock is a ``distributed.MultiLock``. A "turn" is one inside a gang, as a trainer takes.
#: A "driver" names the worker of its process, and keeps nobody else from that.
Kind = Literal["lock", "stock", "gang", "run", "turn", "driver"]


class OuterLimit(NamedTuple):
    """The time limit of a gang that has ended, for a lease that was inside it."""

    deadline: float
    seconds: float


class Owner(Protocol):
    """A job, as the lease of one of its attempts sees it."""

    id: str

    @property
    def has_ended(self) -> bool: ...
    def refuse(self, problem: Problem) -> None: ...
    def send(self, message: Addressed) -> None: ...
    def ask(self, question: Question[T]) -> asyncio.Future[T]: ...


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

    #: The options of a gang.
    spec: GangSpec = field(default_factory=lambda: DEFAULTS)
    #: After how many idle seconds it may be ended, by its spec or by the scheduler's setting.
    idle_limit: float | None = None
    #: For how many seconds it may be held, by its spec or by the scheduler's settings, until when,
    #: and whether it has notice of that.
    time_limit: float | None = None
    deadline: float | None = None
    out_of_time: bool = False
    outer_limit: OuterLimit | None = None
    #: Its place in the queue, which the next request of a preempted job or trial takes over.
    place: int | None = None
    #: Whether its owner is a trial runner, which asks again after a preemption.
    requeues: bool = False
    #: What it ends with, once it has notice because one of its workers is leaving.
    departure: Problem | None = None
    #: What it has of each worker, if it or a gang around it has only a share.
    shares: Mapping[str, Share] | None = None

    #: The owner's description and stream. A stock lock that Dask itself sent has neither.
    owner: str | None = None
    peer: Party | None = None
    #: The job that this is an attempt of. It hears of the lease in place of `peer`.
    job: Owner | None = None
    #: The id of that job, while this is its latest attempt. Users know the lease by it.
    alias: str | None = None
    #: For a stock lock without an owner: the client that has submitted its training.
    submitter: str | None = None
    #: The worker on which the owner runs, if it is a task.
    worker: str | None = None
    #: The enclosing gang, and the requests that this one encloses.
    gang: Lease | None = None
    inner: dict[Lease, None] = field(default_factory=dict)

    life: Life = field(default_factory=Life)
    #: When it began to wait, to be held or to drain.
    since: float = field(default_factory=time.monotonic)
    #: When anything last happened in a gang, and whether its Dask tasks or actors may be at work.
    active_at: float = 0
    has_tasks: bool = False
    #: How many questions of its ranks or actors the owner has yet to answer.
    open_questions: int = 0
    token: int | None = None
    #: Why it was revoked.
    problem: Problem | None = None
    #: The error with which its own work has ended it, as text.
    failure: str | None = None
    #: The traceback of that error, if a rank has raised it.
    traceback: str = ""
    #: What became of a job's attempt, in the job's words.
    outcome: str | None = None
    #: Its timeout, its ttl or its grace, whichever applies in its state.
    timer: asyncio.TimerHandle | None = None
    #: What ends it when it has been preempted.
    notice: asyncio.TimerHandle | None = None
    #: What gives it notice of its time limit, and then ends it.
    clock: asyncio.TimerHandle | None = None
    #: Questions to workers whose answers the owner's ``release`` waits for, briefly.
    probes: tuple[asyncio.Future[None], ...] = ()

    @property
    def shown_id(self) -> str:
        return self.alias or self.id

    @property
    def uses(self) -> Mapping[str, float] | None:
        return self.spec["uses"]

    @property
    def own_gang(self) -> Lease | None:
        """The gang that it is, or is in. There may be runs between the two."""
        return self if self.kind in ("gang", "driver") else self.gang and self.gang.own_gang

    @property
    def deferred(self) -> bool:
        return self.life.state is State.DEFERRED

    @property
    def waiting(self) -> bool:
        return self.life.state in NOT_YET_HELD

    @property
    def queued(self) -> bool:
        """Whether it waits for the allocator."""
        return self.life.state is State.WAITING

    @property
    def held(self) -> bool:
        return self.life.state in STILL_HELD

    @property
    def draining(self) -> bool:
        """Whether it has ended, while code may still run under it on some of its workers."""
        return not (self.waiting or self.held or self.life.state is State.FREED)

    @property
    def yielding(self) -> Lease | None:
        """The outermost gang that has notice, of itself and those around it."""
        outer = self.gang and self.gang.yielding
        return outer or (self if self.life.state is State.YIELDING else None)

    @property
    def preempted(self) -> bool:
        return self.yielding is not None

    @property
    def asks_again(self) -> bool:
        return self.requeues or self.job is not None

    @property
    def can_move(self) -> bool:
        """Whether its work goes on with other workers if it is ended with `PreemptedError`."""
        return self.asks_again and self.gang is None

    @property
    def phase(self) -> str:
        """Its state as users see it."""
        return "waiting" if self.waiting else "held" if self.held else "draining"

    @property
    def on_workers(self) -> bool:
        """Whether its names stand for workers, so that it cannot outlive them."""
        return self.kind in ("gang", "run", "turn", "driver")

    @property
    def clears(self) -> bool:
        """Whether Dask's tasks have to leave its resources to it before it is granted.

        A share around it has seen to that, but may end while this one waits.
        """
        if self.uses is None or self.uses.keys() == {THREADS}:
            return False
        return self.gang is None or self.gang.shares is None

    @property
    def title(self) -> str:
        return self.shown_id if not self.name else f"'{printable(self.name)}'"

    def share(self, address: str) -> Share | None:
        """What it has of a worker. None stands for all of it."""
        return None if self.shares is None else self.shares.get(address)

    def idle_for(self, now: float) -> float | None:
        """For how long a held gang has had no task, rank, actor's call or lease inside it."""
        if self.kind != "gang" or not self.held:
            return None
        return 0 if self.life.occupants else self.quiet_for(now)

    def quiet_for(self, now: float) -> float:
        """`idle_for`, if its own ranks and actors did not count."""
        is_busy = self.has_tasks or self.inner or self.open_questions
        return 0 if is_busy else now - max(self.since, self.active_at)

    def wait_for_owner(self, answer: asyncio.Future[T]) -> None:
        """Until ``answer`` is done, the silence of its code is neither idleness nor a stall."""

        def answered(_: object) -> None:
            self.open_questions -= 1
            self.active_at = time.monotonic()

        self.open_questions += 1
        answer.add_done_callback(answered)

    def tell(self, message: Addressed) -> None:
        if (owner := self.job or self.peer) is not None:
            owner.send(message)

    def ask(self, question: Question[T]) -> asyncio.Future[T]:
        """Ask the owner, which a lease that runs users' code always has."""
        owner = self.job or self.peer
        assert owner is not None
        return owner.ask(question)

    def stop_clock(self) -> None:
        if self.clock is not None:
            self.clock.cancel()
            self.clock = None

    def cancel_notice(self) -> None:
        if self.notice is not None:
            self.notice.cancel()
            self.notice = None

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
        """It has arrived, and is queued or deferred."""

    def lease_assigned(self, lease: Lease) -> None:
        """A lease that `clears` has its names. Whoever clears them calls `LeaseService.grant`."""

    def lease_granted(self, lease: Lease) -> None:
        """It holds its names. The owner hears of that afterwards."""

    def preemption_changed(self, gang: Lease) -> None:
        """It has been preempted, or spared."""

    def lease_ended(self, lease: Lease) -> None:
        """It has stopped waiting or being held. This is the last chance to occupy its workers."""

    def outcome_changed(self, lease: Lease) -> None:
        """More is known of why it has ended. It may have been freed already."""

    def lease_vacated(self, lease: Lease) -> None:
        """One of the workers of a draining lease has become idle."""

    def lease_shrinking(self, lease: Lease, names: Sequence[Name]) -> None:
        """A draining lease is about to give these names up, and keeps others."""

    def lease_freed(self, lease: Lease) -> None:
        """The scheduler forgets it."""

    def describe_lease(self, lease: Lease) -> str:
        """Why the cluster cannot meet a waiter or what a holder waits for, if it knows."""
        return ""

    def worker_leaving(self, address: str, why: str) -> None:
        """A worker is lost or about to end. Its leases end, and free its name, only after this."""

    def worker_staying(self, address: str) -> None:
        """The planned end of a worker has been called off."""

    def quarantine_changed(self, address: str) -> None:
        """A worker's quarantine has begun or ended."""


class Observers(list[LeaseObserver]):
    """Most observers have one or two hooks, and calling their empty ones would slow each lock."""

    def __init__(self) -> None:
        super().__init__()
        #: Those that have each hook, and the observers for which that was worked out.
        self._listening: dict[str, list[LeaseObserver]] = {}
        self._indexed: list[LeaseObserver] = []

    def notify(self, hook: str, *args: object) -> None:
        if self._indexed != self:
            self._indexed, self._listening = list(self), {}
        if (listening := self._listening.get(hook)) is None:
            empty = getattr(LeaseObserver, hook)
            listening = [one for one in self if getattr(type(one), hook, None) is not empty]
            self._listening[hook] = listening
        for observer in listening:
            try:
                getattr(observer, hook)(*args)
            except FAILURES:
                logger.exception("%s.%s failed", type(observer).__name__, hook)
