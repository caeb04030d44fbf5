"""What owners and the scheduler say about leases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Latest, Message, Problem, Question
from dask_gang._leases.allocator import Name

# To the scheduler


class Acquire(Message):
    """The base of each kind of request. The answer is `LeaseGranted` or `Ended`."""

    _: KW_ONLY
    name: str | None = None
    priority: float = 0
    ttl: float | None = None
    timeout: float | None = None
    # `ClientLease.acquire` fills in the rest.
    id: str = ""
    #: The ids of the innermost lease, and of the innermost gang, in whose block the request is
    #: made.
    parent: str | None = None
    gang: str | None = None
    #: Where the owner runs and what it is called, if it is code on a worker.
    worker: str | None = None
    task: str | None = None
    #: Whether that worker knows its scheduler by another address, and so may be of another cluster.
    may_be_foreign: bool = False
    tell_queued: bool = False
    #: Whether the owner asks again after a preemption, and the place that its last request had.
    requeues: bool = False
    place: int | None = None
    #: Some of the unfinished futures that the request needs. It is deferred until `Ready` comes.
    pending: Sequence[Key] = ()


class Ready(Message):
    """The request's futures have finished. Only their client can tell if one never will."""

    id: str


class Release(Question[Problem | None]):
    """Ends a lease. If the scheduler finds meanwhile that it was lost, the answer says why."""

    id: str
    aborted: bool
    #: The error that has ended the owner's block or wait, as text.
    failure: str | None = None


class Renew(Message, Latest):
    id: str


class RestartLimit(Question[None]):
    """A gang begins another trial, which gets the whole time limit.

    A gang whose workers do not last for that long is ended, so that its owner asks for others.
    """

    id: str


class WatchWanted(Question[None]):
    """Asks for one `Wanted`. If the lease is wanted already, that comes before the answer."""

    id: str


class CheckHeld(Question[None]):
    """Asks whether a gang is still held. If it is not, the question fails with the reason."""

    id: str


class InTheWay(Question[Sequence[str]]):
    """The answer has the ids of leases that hold names which this request waits for."""

    id: str


class ForceRelease(Question[None]):
    id: str


# To the owner


class LeaseGranted(Addressed):
    names: Sequence[Name]
    token: int
    #: How many threads of each worker the lease has, or None if it has all.
    threads: int | None = None
    place: int | None = None
    time_limit: float | None = None
    #: In how many seconds the first of its workers reaches the end of its lifetime.
    time_left: float | None = None


class Queued(Addressed):
    """The request could not be granted at once."""


class Wanted(Addressed):
    """Another request waits for one of the lease's names, or one of its workers is leaving."""


class Preempting(Addressed, Latest):
    """The gang around this lease or host has to give up its workers soon, or no longer."""

    preempted: bool


class OutOfTime(Addressed):
    """Whether the `Preempting` that follows is due to this lease's own time limit."""

    is_out: bool


class SlowWait(Addressed):
    text: str


class Warn(Addressed):
    text: str
