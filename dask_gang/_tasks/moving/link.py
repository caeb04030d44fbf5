"""The stream between two workers, its messages, and the thread that pickles for all links.

The *giver* is the worker that has children to spare. The *taker* runs them, as its *visitors*.
"""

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
    """A taker's *wish* for children.

    An idle taker's wish stands for `taker.STANDS` seconds, unless it is served or withdrawn. A busy
    taker's wish is dropped if it cannot be served at once.
    """

    gangs: Sequence[str]
    #: How many threads could run the children, how many the taker has, and how many are idle.
    threads: int
    slots: int
    idle: int
    #: How many children from this giver the taker has yet to finish.
    left: int


class WantNoChildren(Message):
    pass


class Children(Message):
    origin: Origin
    #: The giver's number for each child, and the pickle of all their calls.
    numbers: Sequence[int]
    data: bytes
    #: The names of the large arguments, which the taker asks for with `ReadShared` if it lacks
    #: them.
    shared: Sequence[str]
    #: True if the giver sent fewer children than the taker's fair share of its backlog. The taker
    #: then asks for the next batch before it has finished this one.
    has_more: bool


class Outcomes(Message):
    outcomes: Sequence[tuple[int, Outcome]]


class LargeOutcome(Question[None]):
    """A child's outcome with a large result, which the taker keeps until the giver has answered."""

    number: int
    outcome: Outcome


class ReadShared(Question[Reference]):
    """From a taker: where can it read the large argument with this name?"""

    name: str


class CancelChildren(Message):
    numbers: Sequence[int]


class ForgetShared(Message):
    """From a giver: no child needs this argument any more."""

    name: str


class WorkerLink(Stream):
    """A stream to the worker at ``address``. Either end can be the giver, or both at once."""

    def __init__(self, wire: Wire, address: str, receive: Callable[[Message, WorkerLink], object]):
        super().__init__(wire, lambda message: receive(message, self))
        self.address = address

        #: As a giver: the children that the other worker has, by number, and the numbers for the
        #: next `CancelChildren`.
        self.given: dict[int, Job] = {}
        self.cancelled: deque[int] = deque()
        #: The names of the large arguments that the other worker has been told of. `last_sent`
        #: keeps those of the latest batch alive, so that the next batch need not send them again.
        self.sent: set[str] = set()
        self.last_sent: Sequence[Shared] = ()

        #: As a taker: the other worker's children by number, with None while one is being
        #: unpickled.
        self.visitors: dict[int, Job | None] = {}
        #: The large arguments that were read from the other worker, until the giver says to forget
        #: them.
        self.kept: dict[str, Shared] = {}
        #: The gangs whose children the scheduler lets this worker take, and how many threads in the
        #: cluster could run them.
        self.gangs: Sequence[str] = ()
        self.threads = 1
        #: Until this time, the latest wish is taken to stand, and is not sent again.
        self.wanted_until = 0.0
        #: The next batch may be asked for early, once, when at most this many visitors are left.
        self.low_mark = 0


class Mover:
    """The thread that pickles and unpickles children and their outcomes.

    Pickling runs users' code and may be slow, so it is kept off the worker's loop.
    """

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
        with suppress(RuntimeError):  # The mover is closed, and every job has been cancelled.
            self.submit(run_logged, partial(function, *args))

    def urgently(self, function: Callable[[], object]) -> None:
        """Like `later`, but `make_way` waits until the loop has written what ``function`` sends."""
        sent = self._urgent = threading.Event()

        def run() -> None:
            try:
                function()
            finally:
                post(self._agent.loop, sent.set)

        self.later(run)

    def make_way(self) -> None:
        """Pause the calling carrier, briefly, until the urgent work is done.

        While a carrier computes, the mover and the loop wait 5 ms each time they need the GIL.
        """
        if (sent := self._urgent) is not None:
            sent.wait(_MAKE_WAY)
            if self._urgent is sent:
                self._urgent = None
