"""The rows of a `Status`, and the spans of a `Timeline`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LeaseEntry:
    """A holder or a waiter."""

    #: What `force_release` takes. A job's entry has the job's id.
    id: str
    #: The name given to `reserve`, if any.
    name: str | None
    #: "lock", "stock" (a ``distributed.MultiLock``), "gang", "run", "turn" (a trainer's) or
    #: "driver". A driver's ``names`` has the worker of its process, which it does not hold.
    kind: str
    #: "waiting", "held", "draining" or "quarantined".
    state: str
    #: The client or task. None for a stock lock with no known owner.
    owner: str | None
    #: The names that the lease holds or asks for. Empty for a gang that waits for any workers.
    names: tuple[Any, ...]
    #: How many names it asked for.
    count: int
    #: Seconds in this state.
    age: float
    priority: float
    token: int | None
    #: The id of the enclosing gang.
    gang: str | None
    #: Why it waits, or what is special about a holder.
    reason: str | None
    #: A waiter's place in the queue, from 1.
    position: int | None = None
    #: A gang's share of each member, or None for all of it, and who is charged for it.
    uses: dict[str, float] | None = None
    account: str | None = None
    #: Whether a gang gives way to a higher priority, and whether it has been told to.
    preemptible: bool = False
    preempted: bool = False
    #: For how many seconds a held gang has done nothing, or 0 while it is at work.
    idle: float | None = None
    #: For how many seconds a gang may hold its workers.
    time_limit: float | None = None
    #: In how many seconds a waiter starts, if all before it use up their time limits.
    expected_start: float | None = None


@dataclass(frozen=True)
class DrainingWorker:
    """A worker on which code of an ended lease has not stopped."""

    worker: str
    #: The id of that lease.
    lease: str
    #: "draining", "copying its data", "restarting" or "quarantined".
    state: str
    #: Seconds since the lease ended.
    age: float
    reason: str


@dataclass(frozen=True)
class PoolEntry:
    """An open `Pool`, as its owner last reported it."""

    id: str
    name: str
    owner: str
    #: None if it follows the size of the cluster.
    size: int | None
    #: The address of each actor.
    actors: tuple[str, ...]
    #: How many items no actor has taken yet.
    backlog: int
    in_flight: int
    #: What it waits for, if anything.
    reason: str | None


@dataclass(frozen=True)
class RunEntry:
    """A run or a trainer's fit that has reported, or that has a slow rank."""

    #: The run's id, as in `Status.holders`.
    id: str
    name: str | None
    attempt: int
    #: How many reports rank 0 has made. A resumed job counts on from its checkpoint.
    reports: int
    #: The first 20 values of the latest report.
    metrics: dict[str, Any]
    #: Seconds since the latest report, and since this attempt's latest checkpoint.
    age: float | None
    checkpoint_age: float | None
    #: The rank that is persistently the last to reach collectives, and a sentence that says so.
    late_rank: int | None
    reason: str | None


@dataclass(frozen=True)
class AccountEntry:
    """An account under ``gang.order: fair``. The one without a name is for locks on workers."""

    name: str
    weight: float
    #: Workers times seconds, faded by ``gang.fair.half-life``.
    usage: float
    #: How many workers it holds. A share counts as its largest part of one.
    holds: float
    waiters: int


@dataclass(frozen=True)
class ProcessEntry:
    """A child process of a worker, for ``isolation="process"``."""

    worker: str
    #: The rank or actor that it runs, or ran last.
    label: str
    pid: int
    #: Its resident bytes, including those that it shares with other processes.
    memory: int


@dataclass(frozen=True)
class TreeEntry:
    """A task, rank or actor that has spawned children, with the counts of all its descendants."""

    name: str
    #: The address of its worker.
    worker: str
    #: Seconds since it started.
    age: float
    #: How many have returned, failed or been cancelled.
    finished: int
    running: int
    #: How many are parked or have not started.
    waiting: int
    #: Whether the retirement of its worker is waiting for it.
    retiring: bool


@dataclass(frozen=True)
class UnplacedEntry:
    """Dask tasks that are ready and have no worker for the same reason, as items of `schedule`."""

    #: The key of the task that has waited longest, and that task's client if it has one.
    name: str
    owner: str | None
    #: Seconds since it became ready.
    age: float
    count: int
    reason: str


@dataclass(frozen=True)
class Span:
    """A stretch of time that one lease spent on some workers. Times are Unix times."""

    id: str
    name: str | None
    kind: str
    #: "held", or "draining" from the lease's end until its code had stopped.
    state: str
    #: The workers' addresses.
    workers: tuple[str, ...]
    start: float
    #: None while it lasts.
    end: float | None
    #: Seconds from the request to the grant.
    waited: float
    #: The id of the enclosing gang.
    gang: str | None
    #: Counts the outermost leases in the order of their grants. It picks the colour.
    number: int
    #: Why the lease was taken away, or the error that has ended its work.
    error: str | None
    owner: str | None = None
    #: "released", "ended by an error", "preempted" or "lost". None while the span lasts. A job's
    #: last attempt is "done", "failed" or "cancelled", and others "retried", "preempted" or
    #: "grown".
    outcome: str | None = None
    #: The member whose loss ended the lease, if that was the cause.
    lost_worker: str | None = None
    #: Its share, priority and account, and whether it is preemptible, in words.
    terms: str = ""
    #: Whether the lease had only a share of each worker.
    shared: bool = False
    #: The id of the job in whose gang or process the lease was asked for.
    job: str | None = None
