"""Fibers, which are calls that can be suspended, and the carrier threads that run them."""

from __future__ import annotations

import asyncio
import bisect
import enum
import queue
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import Context

from greenlet import getcurrent, greenlet

from dask_gang._hosting.host import Host
from dask_gang._runtime.loops import Callback
from dask_gang._tasks.loans import Loan

#: Makes the block in which a carrier has the thread-local state that a fiber expects.
ThreadState = Callable[[], AbstractContextManager[None]]

#: A new greenlet costs more than an empty task, so a carrier keeps this many for later fibers.
_SPARE_GREENLETS = 64


class FiberState(enum.Enum):
    #: It is not in the backlog, because it is a root, waits for its arguments or runs elsewhere.
    OUTSIDE = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"
    #: It has been woken, and waits for its resources, a slot or its carrier.
    READY = "ready"
    STOPPED = "stopped"


# Looking a member up on its class is slow enough to show in the cost of a child.
OUTSIDE, QUEUED, RUNNING, PARKED, READY, STOPPED = FiberState


class Pace:
    """What has been seen of the calls of one function in one tree."""

    #: How many steps in a row were so short that no other fiber would mind waiting for them.
    quick_steps = 0
    #: How many seconds the latest step took.
    step = 0.0
    #: It turns false when a call has come back from another worker undone.
    movable = True
    #: It turns false when a call has had to stay after it had taken its followers along.
    takes_followers = True
    #: Of the latest call that moved: how long it and its descendants took, and what it was like.
    seconds: float | None = None
    has_children = True
    result_bytes = 0


class Fiber:
    """The part of a job that the engine schedules.

    Fields have their defaults on the class, because that makes a fiber cheap to create.
    """

    thread_state: ThreadState
    pace = Pace()
    state = OUTSIDE
    #: Whether it has an outcome. A cancelled one has that at once, though its body may still run.
    done = False
    parent: Fiber | None = None
    priority: float = 0
    #: Whether it must not move to another worker.
    pinned = False
    #: Whether the youngest of it and its siblings runs first.
    backwards = False
    #: Whether it takes other children's results. It then goes first, so that those can be freed.
    frees_inputs = False
    #: The context variables that its body starts with, if not those that it inherits.
    context: Context | None = None
    #: What its Dask task gives up while it is parked.
    loan: Loan | None = None
    #: How many calls with ``keep_resources`` its body is inside.
    keeping = 0
    #: A root calls this under the engine's lock when its body has stopped or will never start.
    on_stop: Callback | None = None
    #: Once it has asked for a lease, this says whether it still holds or awaits one.
    is_driver: Callable[[], bool] | None = None
    #: A greenlet can resume only on the thread that started it, so a fiber keeps its carrier.
    carrier: Carrier | None = None
    suspended: greenlet | None = None
    #: Whether it was woken while it ran, in which case it must not stay parked next time.
    woken = False
    #: Whether its present wait may well end before its children do, as one with a timeout may.
    watchful = False
    #: Whether its body has called Dask's ``secede``, and how many reviews have found it running so.
    seceded = False
    reviews_seceded = 0

    def first_context(self) -> Context:
        raise NotImplementedError

    def has_children(self) -> bool:
        raise NotImplementedError

    def outranks(self, other: Fiber) -> bool:
        """Whether it may resume beside ``other``, which has the slot that it needs."""
        raise NotImplementedError

    def run(self) -> None:
        """Run the body to its end, without raising."""
        raise NotImplementedError


class Carrier(Host[Fiber]):
    """A host that runs each fiber in its inbox until that parks or stops.

    It calls ``before_step`` and ``on_step`` around that, and ``on_timeout`` with a parked fiber
    whose time is up.
    """

    def __init__(
        self,
        name: str,
        before_step: Callback,
        on_step: Callable[[Carrier, Fiber, FiberState], None],
        on_timeout: Callable[[Fiber], None],
    ) -> None:
        super().__init__(name)
        # The engine writes the fields of this first group, under its lock.
        #: The fiber that it is running, since when, and whether that takes a slot.
        self.fiber: Fiber | None = None
        self.since = 0.0
        self.has_slot = False
        #: How many fibers have started on it and not stopped, and those that asked for a lease.
        self.load = 0
        self.drivers: set[Fiber] = set()
        #: How many of those that are parked are watchful.
        self.watchers = 0
        #: The fibers that can resume. Those in the second queue need no slot.
        self.ready: deque[Fiber] = deque()
        self.ready_at_once: deque[Fiber] = deque()

        self._before_step, self._on_step, self._on_timeout = before_step, on_step, on_timeout
        #: The deadlines of parked fibers, in order. The ids keep fibers from being compared.
        self._timers: list[tuple[float, int, Fiber]] = []
        self._spare: list[greenlet] = []
        self._thread_state: ThreadState = nullcontext
        self._entered = ExitStack()

    def keeps_waiting(self) -> bool:
        """Whether a fiber could resume if the thread were free. Any thread may ask."""
        overdue = any(deadline <= time.monotonic() for deadline, _, _ in self._timers[:1])
        return bool(overdue or self.ready or self.ready_at_once)

    def park(self, fiber: Fiber, timeout: float | None) -> None:
        """Switch from the body of ``fiber`` to the thread's own greenlet."""
        if timeout is not None:
            timer = (time.monotonic() + timeout, id(fiber), fiber)
            bisect.insort(self._timers, timer)
        fiber.suspended = getcurrent()
        if (loop := asyncio._get_running_loop()) is None and sys.get_asyncgen_hooks()[0] is None:
            self._main.switch(None)
        else:
            # asyncio keeps these two per thread, and the next fiber must not see them.
            hooks = sys.get_asyncgen_hooks()
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(None, None)
            try:
                self._main.switch(None)
            finally:
                asyncio._set_running_loop(loop)
                sys.set_asyncgen_hooks(*hooks)
        if timeout is not None:
            index = bisect.bisect_left(self._timers, timer)
            if timer in self._timers[index : index + 1]:
                del self._timers[index]

    def _serve(self) -> None:
        self._main = getcurrent()
        while self._step():
            pass
        self._use(nullcontext)
        while self._spare:
            self._spare.pop().throw()

    def _step(self) -> bool:
        """Run the next fiber until it parks or stops. Return False if the thread is to end."""
        if self.inbox.empty():
            self._use(nullcontext)
        # A queue refuses a timeout that is negative or very large.
        timeout = min(max(self._timers[0][0] - time.monotonic(), 0), 3600) if self._timers else None
        try:
            fiber = self.inbox.get(timeout=timeout)
        except queue.Empty:
            self._fire_timers()
            return True
        if fiber is None:
            return False
        self._before_step()
        if fiber.thread_state is not self._thread_state:
            self._use(fiber.thread_state)
        runner = fiber.suspended
        if runner is None:
            runner = self._spare.pop() if self._spare else greenlet(self._run_fibers)
            runner.gr_context = fiber.first_context()
        if stopped := runner.switch():
            fiber.suspended = runner.gr_context = None
            if len(self._spare) < _SPARE_GREENLETS:
                self._spare.append(runner)
            else:
                runner.throw()
        if self._timers:
            self._fire_timers()
        self._on_step(self, fiber, STOPPED if stopped else PARKED)
        return True

    def _run_fibers(self) -> None:
        while self.fiber is not None:
            self.fiber.run()
            self._main.switch(True)

    def _use(self, thread_state: ThreadState) -> None:
        """Successive fibers mostly share their thread state, so it is changed only on demand."""
        if thread_state is not self._thread_state:
            self._entered.close()
            self._thread_state = thread_state
            self._entered.enter_context(thread_state())

    def _fire_timers(self) -> None:
        while self._timers and self._timers[0][0] <= time.monotonic():
            self._on_timeout(self._timers.pop(0)[2])
