"""One call: its place in the tree, its outcome, and how its body waits."""

from __future__ import annotations

import asyncio
import concurrent.futures
import enum
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from dask.utils import funcname

from dask_gang._errors import GangError
from dask_gang._tasks.engine.failures import shortened

if TYPE_CHECKING:
    from dask_gang._tasks.engine.carrier import Carrier
    from dask_gang._tasks.engine.core import Engine

logger = logging.getLogger("dask_gang")

Callback = Callable[[], object]


class State(enum.Enum):
    #: In no queue of the engine: it waits for its arguments, or runs elsewhere.
    OUTSIDE = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"
    #: Woken, and waiting for its resources, a slot or its carrier.
    READY = "ready"
    STOPPED = "stopped"


class Home:
    """What a job shares with all its descendants that run in place."""

    #: Whether the youngest sibling runs first.
    backwards = False
    #: The home of its jobs' children, if that is another.
    below: Home | None = None

    def run(self, job: Job) -> Any:
        """Run the body to its end. The context is empty and the job's own."""
        raise NotImplementedError

    def take_thread(self) -> None:
        """One of its jobs is about to run on the calling thread."""

    def leave_thread(self) -> None:
        """The calling thread goes idle, or on to another home."""


class Lender(Protocol):
    """Gives up what a Dask task holds while its job is parked. Called under the engine's lock."""

    def lend(self, resources: bool) -> None: ...

    def take_back(self, then: Callback) -> bool:
        """Return False if there is nothing to wait for. Otherwise call ``then`` later."""


class Job:
    # These defaults hold for most jobs, which makes a job cheap to create.
    state = State.OUTSIDE
    #: Whether it has an outcome. A cancelled job has one at once, though its body may still run.
    done = False
    cancelled = False
    value: Any = None
    error: BaseException | None = None
    priority: float = 0
    #: Whether it must run in place.
    pinned = False
    #: Whether its arguments contain handles or futures.
    has_futures = False
    #: The blocks and annotations around its ``spawn``. The engine does not look inside.
    setting: Any = None
    lender: Lender | None = None
    #: For a root: called, under the engine's lock, when its body has stopped or never will start.
    on_stop: Callback | None = None
    #: How many calls with ``keep_resources`` it is inside.
    keeping = 0
    #: Once it has asked for a lease: says whether it holds or awaits one, and so needs no slot.
    is_driver: Callable[[], bool] | None = None
    carrier: Carrier | None = None
    greenlet: Any = None
    #: A wake-up that came while it was not parked.
    woken = False
    #: A cancellation that its body has not seen yet.
    interrupted = False
    #: Called in its body as that sees the cancellation.
    on_interruption: Callback | None = None
    #: Since when it has polled a handle without waiting.
    polling_since: float | None = None

    def __init__(
        self,
        engine: Engine,
        home: Home,
        parent: Job | None,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.engine = engine
        self.home = home
        self.parent = parent
        self.fn = fn
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = (args, kwargs)
        #: Those that have no outcome yet.
        self.children: dict[Job, None] = {}
        self.callbacks: dict[Callback, None] = {}

    @property
    def name(self) -> str:
        return str(funcname(getattr(self.fn, "func", self.fn)))

    def when_done(self, callback: Callback) -> Callable[[], None]:
        """Call ``callback`` once, on any thread, when there is an outcome. Return the undoing."""
        with self.engine.lock:
            done = self.done
            if not done:
                self.callbacks[callback] = None
        if done:
            callback()

        def unsubscribe() -> None:
            with self.engine.lock:
                self.callbacks.pop(callback, None)

        return unsubscribe

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        """Set the outcome, unless there is one, and cancel the descendants that have none."""
        self._settle(value, None if error is None else shortened(error), False)

    def cancel(self) -> bool:
        """Cancel it and its descendants. Return whether it is now cancelled."""
        self._settle(None, None, True)
        return self.cancelled

    def _settle(self, value: Any, error: BaseException | None, cancelled: bool) -> None:
        callbacks: list[Callback] = []
        # Users' objects must outlive the lock: their finalizers may do anything.
        dropped = []
        with self.engine.lock:
            if self.done:
                return
            self.value, self.error = value, error
            if self.parent is not None:
                self.parent.children.pop(self, None)
            jobs = [self]
            for job in jobs:
                job.cancelled = job.interrupted = cancelled or job is not self
                job.done = True
                job.parent = None
                dropped.append(job.arguments)
                job.arguments = None
                if job.children:
                    jobs.extend(job.children)
                    job.children.clear()
                if job.callbacks:
                    callbacks.extend(job.callbacks)
                    job.callbacks.clear()
            if cancelled or len(jobs) > 1:
                self.engine.withdraw([job for job in jobs if job.cancelled])
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logger.exception("A callback of %s failed", self.name)

    def outcome(self) -> Any:
        if self.cancelled:
            if self.engine.problem is not None:
                raise GangError(self.engine.problem)
            raise concurrent.futures.CancelledError(f"the call of {self.name} was cancelled")
        if self.error is not None:
            raise self.error
        return self.value

    def wake(self) -> None:
        """End the present or next `park`. Any thread may call it."""
        self.engine.wake(self)

    # Only the job's own body calls the methods below.

    def call(self) -> Any:
        arguments = self.arguments
        if arguments is None:
            raise asyncio.CancelledError
        return self.fn(*arguments[0], **arguments[1])

    def park(self, timeout: float | None) -> None:
        """Let other jobs run until `wake` or the timeout. It may return sooner."""
        assert self.carrier is not None
        self.polling_since = None
        self.carrier.park(self, timeout)

    def wait(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Park until ``condition()``, which is checked at each `wake`, or until the timeout."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self.take_interruption():
                raise asyncio.CancelledError
            if condition():
                return
            if deadline is not None and (timeout := deadline - time.monotonic()) <= 0:
                return
            self.park(timeout)

    def take_interruption(self) -> bool:
        """Whether to raise its cancellation now: once, so that cleaning up can wait again."""
        if not self.interrupted:
            return False
        self.interrupted = self.engine.closed
        if self.on_interruption is not None:
            self.on_interruption()
        return True

    def give_way(self) -> None:
        """Let a job that wants this one's slot or thread go first."""
        if self.engine.has_waiting():
            self.park(0.001)
