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
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from contextvars import Context

from greenlet import getcurrent, greenlet

from dask_gang._hosting.host import Host
from dask_gang._runtime.loops import Callback
from dask_gang._tasks.loans import Loan

#: Returns a context manager that gives a carrier the thread-local state that a fiber expects.
ThreadState = Callable[[], AbstractContextManager[None]]

#: A new greenlet costs more than an empty task, so a carrier keeps this many for later fibers.
_SPARE_GREENLETS = 64


class FiberState(enum.Enum):
    #: The fiber is not in the backlog: it is a root, waits for its arguments, or runs elsewhere.
    OUTSIDE = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"
    #: The fiber has been woken, and waits for its resources, a slot or its carrier.
    READY = "ready"
    STOPPED = "stopped"


# Looking a member up on its class is slow enough to show in the cost of a child.
OUTSIDE, QUEUED, RUNNING, PARKED, READY, STOPPED = FiberState


class Pace:
    """Measurements of one function's calls in one tree, which guide where the next ones run.

    A *step* is the time from a fiber's start or resumption until it parks or stops.
    """

    #: How many steps in a row were so short that no other fiber would mind waiting for them.
    quick_steps = 0
    #: How many seconds the latest step took.
    step = 0.0
    #: False once another worker could not load a call, or could not send its outcome back.
    movable = True
    #: False once a call could not move together with its followers (see `chains`).
    takes_followers = True
    #: For the latest call that moved: how long it and its descendants took, whether it spawned
    #: children, and the size of its result.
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
    #: Whether the fiber has an outcome. Cancelling sets this at once, though the body may still
    #: run.
    done = False
    parent: Fiber | None = None
    priority: float = 0
    #: Whether the fiber must not move to another worker.
    pinned = False
    #: Whether the fiber and its siblings run youngest first, instead of oldest first.
    backwards = False
    #: Whether the fiber takes other children's results. It then runs before its siblings, so that
    #: those results can be freed.
    frees_inputs = False
    #: The context variables that the body starts with, or None for the inherited ones.
    context: Context | None = None
    #: The slot and resources that the fiber's Dask task gives up while the fiber is parked.
    loan: Loan | None = None
    #: How many calls with ``keep_resources`` the body is inside.
    keeping = 0
    #: Only a root has this callback. The engine calls it, under its lock, when the body has stopped
    #: or will never start.
    on_stop: Callback | None = None
    #: Set once the fiber has asked for a lease. Returns whether it still holds or awaits one.
    is_driver: Callable[[], bool] | None = None
    #: A greenlet can resume only on the thread that started it, so a fiber keeps its carrier.
    carrier: Carrier | None = None
    suspended: greenlet | None = None
    #: Whether the fiber was woken while it ran. Its next `park` must then end at once.
    woken = False
    #: Whether the fiber's present wait may end before its children do, as one with a timeout may.
    #: The engine tries to keep other fibers off the carrier of such a *watchful* fiber.
    watchful = False
    #: Whether the body has called Dask's ``secede``, and how many calls of `Engine.review` have
    #: found it running since.
    seceded = False
    reviews_seceded = 0

    def first_context(self) -> Context:
        raise NotImplementedError

    def has_children(self) -> bool:
        raise NotImplementedError

    def outranks(self, other: Fiber) -> bool:
        """Whether this fiber may resume without a slot while ``other`` is slow to free one."""
        raise NotImplementedError

    def run(self) -> None:
        """Run the body to its end, without raising."""
        raise NotImplementedError


class Carrier(Host[Fiber]):
    """A thread that runs each fiber in its inbox until that fiber parks or stops.

    ``before_step`` and ``on_step`` are called before and after each such step. ``on_timeout`` is
    called with a parked fiber whose timeout has passed.
    """

    def __init__(
        self,
        name: str,
        before_step: Callback,
        on_step: Callable[[Carrier, Fiber, FiberState], None],
        on_timeout: Callable[[Fiber], None],
    ) -> None:
        super().__init__(name)
        # The engine writes the fields of this first group, under its lock. The running fiber, when
        # its step began, and whether it takes a slot.
        self.fiber: Fiber | None = None
        self.since = 0.0
        self.has_slot = False
        #: How many fibers have started here and not stopped, and which of them have asked for a
        #: lease.
        self.load = 0
        self.drivers: set[Fiber] = set()
        #: How many of the fibers that are parked here are watchful.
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
            # asyncio keeps the running loop and the asyncgen hooks per thread, and the next fiber
            # must not see them.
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
        try:
            fiber = self._take_until(self._timers[0][0]) if self._timers else self.inbox.get()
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

    def _take_until(self, deadline: float) -> Fiber | None:
        # Before Python 3.13, the first `get` that finds a SimpleQueue empty computes its timeout a
        # second time, and waits for ever if that has turned negative. So that one must not wait.
        with suppress(queue.Empty):
            return self.inbox.get_nowait()
        # A queue refuses a timeout that is negative or very large.
        return self.inbox.get(timeout=min(max(deadline - time.monotonic(), 0), 3600))

    def _run_fibers(self) -> None:
        while self.fiber is not None:
            self.fiber.run()
            self._main.switch(True)

    def _use(self, thread_state: ThreadState) -> None:
        """Enter ``thread_state`` unless it is in force. Successive fibers mostly share one."""
        if thread_state is not self._thread_state:
            self._entered.close()
            self._thread_state = thread_state
            self._entered.enter_context(thread_state())

    def _fire_timers(self) -> None:
        while self._timers and self._timers[0][0] <= time.monotonic():
            self._on_timeout(self._timers.pop(0)[2])
