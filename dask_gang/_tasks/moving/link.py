"""The stream between two workers, what they say on it, and the thread that serves all links."""

from __future__ import annotations

import concurrent.futures
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from dask_gang._channel.messages import Message, Question
from dask_gang._channel.stream import Stream
from dask_gang._channel.wire import Wire
from dask_gang._channel.worker import Agent
from dask_gang._dask.worker import set_current_worker
from dask_gang._runtime.loops import post, run_logged
from dask_gang._tasks.arguments import Shared
from dask_gang._tasks.job import Job
from dask_gang._tasks.messages import Origin
from dask_gang._tasks.moving.parcels import Outcome
from dask_gang._values.pieces import Reference

T = TypeVar("T")

#: A carrier waits this many seconds at most for urgent work of the mover.
_MAKE_WAY = 0.005


class WantChildren(Message):
    """From a taker. If it is idle, this stands for a while, unless it is served or withdrawn."""

    gangs: Sequence[str]
    #: How many threads could run the children, how many the taker has, and how many are idle.
    threads: int
    slots: int
    idle: int
    #: How many children from this giver it has yet to finish.
    left: int


class WantNoChildren(Message):
    pass


class Children(Message):
    origin: Origin
    #: The giver's number for each child, and their calls.
    numbers: Sequence[int]
    data: bytes
    #: The names of the large arguments, which the taker reads if it lacks them.
    shared: Sequence[str]
    #: Whether the batch is less than the taker's share, so that it is worth asking ahead for more.
    has_more: bool


class Outcomes(Message):
    outcomes: Sequence[tuple[int, Outcome]]


class LargeOutcome(Question[None]):
    """The taker offers the pieces of the child's result until the answer."""

    number: int
    outcome: Outcome


class ReadShared(Question[Reference]):
    """From a taker that lacks this argument."""

    name: str


class CancelChildren(Message):
    numbers: Sequence[int]


class ForgetShared(Message):
    """From a giver: no child needs this argument any more."""

    name: str


class WorkerLink(Stream):
    """Either end can be the giver, or both at once."""

    def __init__(self, wire: Wire, address: str, receive: Callable[[Message, WorkerLink], object]):
        super().__init__(wire, lambda message: receive(message, self))
        self.address = address

        #: As a giver: the children that are over there, and those of them to be cancelled.
        self.given: dict[int, Job] = {}
        self.cancelled: deque[int] = deque()
        #: The names of the arguments that it has been sent. Those of the last batch are kept alive.
        self.sent: set[str] = set()
        self.last_sent: Sequence[Shared] = ()

        #: As a taker: the visitors from there, with None while one is being unpacked.
        self.visitors: dict[int, Job | None] = {}
        #: The arguments that were read from there, until the giver says to forget them.
        self.kept: dict[str, Shared] = {}
        #: The gangs whose children the scheduler lets us take, and the threads that could run them.
        self.gangs: Sequence[str] = ()
        self.threads = 1
        #: Until when our latest wish for children stands.
        self.wanted_until = 0.0
        #: We may ask ahead, once, when no more than this many visitors are left.
        self.low_mark = 0


class Mover:
    """The thread that pickles. That runs users' code and may be slow, so it is off the loop."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dask-gang-mover")
        self._urgent: threading.Event | None = None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def submit(self, function: Callable[..., T], *args: object) -> concurrent.futures.Future[T]:
        context = contextvars.Context()
        context.run(set_current_worker, self._agent.worker)
        return self._thread.submit(context.run, function, *args)

    def later(self, function: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # It has been closed, and every job has been cancelled.
            self.submit(run_logged, partial(function, *args))

    def urgently(self, function: Callable[[], object]) -> None:
        """Like `later`, and `make_way` lasts until what it sends has been written."""
        sent = self._urgent = threading.Event()

        def run() -> None:
            try:
                function()
            finally:
                post(self._agent.loop, sent.set)

        self.later(run)

    def make_way(self) -> None:
        """A carrier that computes costs the mover and the loop 5 ms each time they need the GIL."""
        if (sent := self._urgent) is not None:
            sent.wait(_MAKE_WAY)
            if self._urgent is sent:
                self._urgent = None
