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

#: What a callback may raise. Even plain code gets `CancelledError`, from a cancelled future.
FAILURES = (Exception, asyncio.CancelledError)

#: A "stock" lock is a ``distributed.MultiLock``, and a "turn" is one that a trainer takes inside a
#: gang. A "driver" names the worker of its process, but does not keep others off that worker.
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
    """One request for names. Only `LeaseService` changes its state, by the table in `life`."""

    id: str
    kind: Kind
    #: The names asked for and, after the grant, those held. Empty while any workers would do.
    names: Sequence[Name]
    count: int
    name: str | None = None
    priority: float = 0
    ttl: float | None = None
    #: What a gang asks for, in words, if that is more than a number of workers.
    needs: str | None = None

    #: The options of a gang.
    spec: GangSpec = field(default_factory=lambda: DEFAULTS)
    #: After how many idle seconds the gang may be ended, by its spec or the scheduler's setting.
    idle_limit: float | None = None
    #: For how many seconds the lease may be held (by its spec or the scheduler's settings), when
    #: that ends, and whether the notice of that end has been given.
    time_limit: float | None = None
    deadline: float | None = None
    out_of_time: bool = False
    outer_limit: OuterLimit | None = None
    #: The place in the queue, which the next request of a preempted job or trial takes over.
    place: int | None = None
    #: Whether the owner is a trial runner, which asks again after a preemption.
    requeues: bool = False
    #: The error to end the lease with, once it has notice because one of its workers is leaving.
    departure: Problem | None = None
    #: The lease's share of each worker, if it or a gang around it takes only a share.
    shares: Mapping[str, Share] | None = None

    #: The owner's description and stream. A stock lock that Dask itself sent has neither.
    owner: str | None = None
    peer: Party | None = None
    #: The job of which this lease is an attempt. It gets the lease's messages in place of `peer`.
    job: Owner | None = None
    #: That job's id, while this is its latest attempt. Users know the lease by this id.
    alias: str | None = None
    #: For a stock lock without an owner: the client that has submitted its training.
    submitter: str | None = None
    #: The worker on which the owner runs, if it is a task.
    worker: str | None = None
    #: The enclosing gang, and the requests that this one encloses.
    gang: Lease | None = None
    inner: dict[Lease, None] = field(default_factory=dict)

    life: Life = field(default_factory=Life)
    #: When the present `phase` began.
    since: float = field(default_factory=time.monotonic)
    #: When anything last happened in a gang, and whether its Dask tasks or actors may be at work.
    active_at: float = 0
    has_tasks: bool = False
    #: How many questions of its ranks or actors the owner has yet to answer.
    open_questions: int = 0
    token: int | None = None
    #: Why the lease was revoked.
    problem: Problem | None = None
    #: The text of the error, if the lease's own work has ended it with one.
    failure: str | None = None
    #: The traceback of that error, if a rank has raised it.
    traceback: str = ""
    #: What became of a job's attempt, in the job's words.
    outcome: str | None = None
    #: The timer of the timeout, the ttl or the grace, whichever applies in the present state.
    timer: asyncio.TimerHandle | None = None
    #: The timer that ends the lease when the notice of a preemption or a departure runs out.
    notice: asyncio.TimerHandle | None = None
    #: The timer that gives notice of the time limit, and then the one that ends the lease.
    clock: asyncio.TimerHandle | None = None
    #: Questions to workers, whose answers show that they are alive. See
    #: `LeaseService.after_probes`.
    probes: tuple[asyncio.Future[None], ...] = ()

    @property
    def shown_id(self) -> str:
        return self.alias or self.id

    @property
    def uses(self) -> Mapping[str, float] | None:
        return self.spec["uses"]

    @property
    def own_gang(self) -> Lease | None:
        """This lease if it is a gang or a driver, or else the nearest such lease around it."""
        return self if self.kind in ("gang", "driver") else self.gang and self.gang.own_gang

    @property
    def deferred(self) -> bool:
        return self.life.state is State.DEFERRED

    @property
    def waiting(self) -> bool:
        return self.life.state in NOT_YET_HELD

    @property
    def queued(self) -> bool:
        """Whether the lease is in the allocator's queue: waiting, but not deferred or clearing."""
        return self.life.state is State.WAITING

    @property
    def held(self) -> bool:
        return self.life.state in STILL_HELD

    @property
    def draining(self) -> bool:
        """Whether the lease has ended, while code may still run on some of its workers."""
        return not (self.waiting or self.held or self.life.state is State.FREED)

    @property
    def yielding(self) -> Lease | None:
        """The outermost lease that has notice, among this one and the gangs around it."""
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
        """Whether the work goes on with other workers if the lease ends in `PreemptedError`."""
        return self.asks_again and self.gang is None

    @property
    def phase(self) -> str:
        """The lease's state as users see it."""
        return "waiting" if self.waiting else "held" if self.held else "draining"

    @property
    def on_workers(self) -> bool:
        """Whether the names are workers' addresses, so that the lease cannot outlive those."""
        return self.kind in ("gang", "run", "turn", "driver")

    @property
    def clears(self) -> bool:
        """Whether Dask's tasks have to free the lease's resources before it can be granted.

        That is not needed inside a gang with a share, which has cleared them already. But that gang
        may end while this lease waits, so the answer can change.
        """
        if self.uses is None or self.uses.keys() == {THREADS}:
            return False
        return self.gang is None or self.gang.shares is None

    @property
    def title(self) -> str:
        return self.shown_id if not self.name else f"'{printable(self.name)}'"

    def share(self, address: str) -> Share | None:
        """The lease's share of a worker, or None if it has the whole worker."""
        return None if self.shares is None else self.shares.get(address)

    def idle_for(self, now: float) -> float | None:
        """For how long a held gang has had no task, rank, actor's call or lease inside it."""
        if self.kind != "gang" or not self.held:
            return None
        return 0 if self.life.occupants else self.quiet_for(now)

    def quiet_for(self, now: float) -> float:
        """Like `idle_for`, but the gang's own ranks and actors do not count as activity."""
        is_busy = self.has_tasks or self.inner or self.open_questions
        return 0 if is_busy else now - max(self.since, self.active_at)

    def wait_for_owner(self, answer: asyncio.Future[T]) -> None:
        """Count the gang as neither idle nor stalled until the owner has given ``answer``."""

        def answered(_: object) -> None:
            self.open_questions -= 1
            self.active_at = time.monotonic()

        self.open_questions += 1
        answer.add_done_callback(answered)

    def tell(self, message: Addressed) -> None:
        if (owner := self.job or self.peer) is not None:
            owner.send(message)

    def ask(self, question: Question[T]) -> asyncio.Future[T]:
        """Ask the owner a question. A lease that runs users' code always has an owner."""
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

    Observers are called in order. An exception in one is logged, and stops neither the other
    observers nor the lease.
    """

    def lease_requested(self, lease: Lease) -> None:
        """The request has arrived, and is queued or deferred."""

    def lease_assigned(self, lease: Lease) -> None:
        """A lease that `Lease.clears` has its names. Call `LeaseService.grant` once it is clear."""

    def lease_granted(self, lease: Lease) -> None:
        """The lease holds its names. The owner is told after this hook."""

    def preemption_changed(self, gang: Lease) -> None:
        """The gang has been given notice, or its notice has been withdrawn."""

    def lease_ended(self, lease: Lease) -> None:
        """The lease no longer waits or is held. This is the last chance to occupy its workers."""

    def outcome_changed(self, lease: Lease) -> None:
        """More is known of why the lease ended. It may have been freed already."""

    def lease_vacated(self, lease: Lease) -> None:
        """One of the workers of a draining lease has become idle."""

    def lease_shrinking(self, lease: Lease, names: Sequence[Name]) -> None:
        """A draining lease is about to give these names up, and keeps others."""

    def lease_freed(self, lease: Lease) -> None:
        """The scheduler is forgetting the lease."""

    def describe_lease(self, lease: Lease) -> str:
        """Say why the cluster cannot meet a waiter or what a holder waits for, or return ""."""
        return ""

    def worker_leaving(self, address: str, why: str) -> None:
        """A worker is lost or about to end. Its leases end, and free its name, only after this."""

    def worker_staying(self, address: str) -> None:
        """The planned end of a worker has been called off."""

    def quarantine_changed(self, address: str) -> None:
        """A worker's quarantine has begun or ended."""


class Observers(list[LeaseObserver]):
    """The observers of leases. `notify` skips empty hooks, whose calls would slow each lock."""

    def __init__(self) -> None:
        super().__init__()
        #: For each hook, the observers that override it; and the list for which that cache is
        #: valid.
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
