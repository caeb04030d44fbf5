"""Decides which fiber or Dask task gets each of a worker's slots.

Fibers share the worker's slots with its *ordinary* tasks, which are those without ``@task``. A
*root* is the fiber of a Dask task. A free slot goes to the first of these that exists:

1. an ordinary task that waits for one;
2. a root that another worker waits for, or that has waited for longer than ``patience``;
3. a fiber that can resume on an idle carrier;
4. the deepest child that has not started;
5. any other root.

So a tree is finished depth first before the next begins. Fibers and ordinary tasks wait for each
other only for ``patience``, since either may be blocked on the other. These fibers run without a
slot:

- a *driver*, which is a fiber that holds a lease, because its ranks need the slots;
- a fiber whose timeout has passed, or whose slot is taken by its own slow descendant;
- a fiber that has seceded and then blocks its thread.
"""

from __future__ import annotations

import bisect
import functools
import threading
import time
from collections.abc import Callable, Collection, Hashable

from dask_gang._runtime.loops import Callback
from dask_gang._tasks.backlog import Backlog
from dask_gang._tasks.carrier import (
    OUTSIDE,
    PARKED,
    QUEUED,
    READY,
    RUNNING,
    STOPPED,
    Carrier,
    Fiber,
    FiberState,
)

#: This many more carriers may be started while drivers or watchful fibers occupy the others.
_EXTRA_CARRIERS = 3
#: A step is quick if it takes under `_QUICK` seconds. A function is quick after `_QUICK_STEPS` such
#: steps in a row.
_QUICK, _QUICK_STEPS = 0.002, 4
#: Once a fiber's step has lasted this many seconds, its ancestors may resume without a slot.
_SLOW = 0.02
#: A fiber that secedes usually parks soon after, so it keeps its slot for this many calls of
#: `review`.
_SECEDED_REVIEWS = 3


class Engine:
    """Runs fibers on carriers, within a number of slots. Any thread may call its methods.

    ``changed`` is called under the lock when there may newly be a child or a slot to spare.
    """

    def __init__(
        self, slots: int, *, carriers: int, patience: float = 0, changed: Callback = lambda: None
    ) -> None:
        self.lock = threading.RLock()
        self.slots = slots
        self.backlog = Backlog()
        self.carriers: list[Carrier] = []
        self.closed = False
        #: Why the engine was closed, if those who wait for its fibers are to get that as an error.
        self.problem: str | None = None
        #: How many fibers have started and not stopped, and how many of those have a slot.
        self.started = 0
        self.running = 0
        self._wanted_carriers = carriers
        self._most_carriers = carriers + _EXTRA_CARRIERS
        self._patience = patience
        self.changed = changed
        #: Each carrier calls this function without the lock, before it runs its next fiber.
        self.before_step: Callback | None = None
        self._idle: list[Carrier] = []
        #: The idle carriers that have a fiber to resume.
        self._resumable: dict[Carrier, None] = {}
        #: The roots that have not started, each with the time from which it goes before other
        #: fibers, and sorted by that.
        self._roots: list[tuple[float, Fiber]] = []
        #: The ordinary tasks that have a slot, and those that wait for one.
        self._ordinary: dict[Hashable, None] = {}
        self._ordinary_waiting: dict[Hashable, Callback] = {}
        self._held_up_since: float | None = None
        #: The watchful fibers that have children.
        self._watchers: set[Fiber] = set()

    def add_child(self, fiber: Fiber) -> None:
        with self.lock:
            if not fiber.done:
                self.backlog.add(fiber)
                if self.running < self.slots:
                    self._dispatch()
                if self.backlog.size <= 1:
                    self.changed()

    def add_root(self, fiber: Fiber, *, urgent: bool) -> None:
        with self.lock:
            due = 0 if urgent else time.monotonic() + self._patience
            bisect.insort(self._roots, (due, fiber), key=lambda root: root[0])
            self._dispatch()

    def wake(self, fiber: Fiber) -> None:
        """Let ``fiber`` resume. If it is running, its next `park` ends at once."""
        with self.lock:
            self._wake(fiber)
            if self.running < self.slots:
                self._dispatch()

    def _time_is_up(self, fiber: Fiber) -> None:
        with self.lock:
            self.wake(fiber)
            if fiber.watchful:
                self._resume_without_slot(fiber)

    def withdraw(self, cancelled: list[Fiber]) -> None:
        """Drop the fibers that have not started, and wake the others. Call it under the lock."""
        for fiber in reversed(cancelled):
            if fiber.state is QUEUED:
                self.backlog.remove(fiber, STOPPED)
            elif fiber.state is OUTSIDE and fiber.on_stop is not None:
                self._roots = [root for root in self._roots if root[1] is not fiber]
                fiber.on_stop()
            else:
                self._wake(fiber)
        self._dispatch()

    def make_driver(self, fiber: Fiber, is_driver: Callable[[], bool]) -> None:
        """From now on, ``fiber`` resumes without a slot whenever ``is_driver()``."""
        with self.lock:
            if fiber.carrier is not None:
                fiber.is_driver = is_driver
                fiber.carrier.drivers.add(fiber)

    def has_waiting(self) -> bool:
        """Whether any fiber or ordinary task waits for a slot or a carrier."""
        waiting = self._ordinary_waiting or self._has_new()
        return bool(waiting) or any(carrier.keeps_waiting() for carrier in self.carriers)

    def is_active(self) -> bool:
        return bool(self.started) or self._has_new()

    def load(self) -> int:
        """How many slots are taken or about to be.

        It is 0 if only ordinary tasks have slots, because the scheduler counts those itself.
        """
        with self.lock:
            if self._ordinary_waiting or self._wants_slot():
                return self.slots
            return self.running and self.running + len(self._ordinary)

    def idle_slots(self) -> int:
        with self.lock:
            return 0 if self.has_other_work() or self._wants_slot() else max(self._free(), 0)

    def has_other_work(self) -> bool:
        """Whether Dask's tasks wait for a slot."""
        return bool(self._ordinary_waiting or self._roots)

    def is_full_of_ordinary_tasks(self) -> bool:
        return len(self._ordinary) >= self.slots

    def close(self, problem: str | None = None) -> None:
        """Let the threads end once their fibers have stopped. The caller cancels those."""
        with self.lock:
            self.closed, self.problem = True, problem
            while self._ordinary_waiting:
                self._ordinary_waiting.popitem()[1]()
            self._ordinary.clear()
            self._dispatch()
            self._dismiss_carriers()

    # Ordinary tasks

    def enter(self, task: Hashable, *, force: bool = False) -> bool:
        """Give ``task`` a slot. Without ``force``, return False instead if fibers have them."""
        with self.lock:
            self._ordinary_waiting.pop(task, None)
            self._ordinary.pop(task, None)
            if not force and self.running and self._free() <= 0:
                return False
            self._ordinary[task] = None
            return True

    def enter_later(self, task: Hashable, admit: Callback) -> None:
        """Give ``task`` the next free slot, and then call ``admit`` under the lock."""
        with self.lock:
            self._ordinary_waiting[task] = admit
            self._dispatch()

    def leave(self, task: Hashable) -> None:
        with self.lock:
            self._ordinary_waiting.pop(task, None)
            self._ordinary.pop(task, None)
            if self.is_active():
                self._dispatch()

    def review(self, with_slots: Collection[Hashable]) -> None:
        """Take the slots back from tasks and fibers that have seceded. The worker calls it often.

        ``with_slots`` has the Dask tasks that have not seceded. If ordinary tasks have kept fibers
        waiting for ``patience``, the oldest of them stops counting too.
        """
        with self.lock:
            self._ordinary = {task: None for task in self._ordinary if task in with_slots}
            now = time.monotonic()
            for carrier in self.carriers:
                if carrier.fiber is not None and carrier.has_slot:
                    self._review_running(carrier, carrier.fiber, now)
            self._dispatch()
            if not (self._ordinary and self.running < self.slots and self._wants_slot()):
                self._held_up_since = None
            elif self._held_up_since is None:
                self._held_up_since = now
            elif now - self._held_up_since >= self._patience:
                self.leave(next(iter(self._ordinary)))

    # Callbacks

    def _stepped(self, carrier: Carrier, fiber: Fiber, state: FiberState) -> None:
        """Record that ``fiber`` has parked or stopped, and give its carrier the next work."""
        with self.lock:
            self.running -= carrier.has_slot
            carrier.fiber = None
            fiber.state = state
            pace = fiber.pace
            pace.step = time.monotonic() - carrier.since
            pace.quick_steps = pace.quick_steps + 1 if pace.step < _QUICK else 0
            self._idle.append(carrier)
            if state is STOPPED:
                self.started -= 1
                carrier.load -= 1
                carrier.drivers.discard(fiber)
                fiber.is_driver = fiber.carrier = None
                if fiber.on_stop is not None:
                    fiber.on_stop()
            else:
                if fiber.watchful:
                    carrier.watchers += 1
                    if fiber.has_children():
                        self._watchers.add(fiber)
                if fiber.seceded and fiber.reviews_seceded < _SECEDED_REVIEWS:
                    fiber.reviews_seceded = 0
                if fiber.loan is not None:
                    fiber.loan.lend(resources=not fiber.keeping and not fiber.woken)
                if fiber.woken:
                    fiber.woken = False
                    self._make_ready(fiber)
            if carrier.fiber is None:
                if carrier.ready_at_once:
                    self._assign(carrier, carrier.ready_at_once.popleft(), slot=False)
                elif carrier.ready:
                    self._resumable[carrier] = None
            self._dispatch(carrier)
            if self.closed:
                self._dismiss_carriers()
            if self.running < self.slots:
                self.changed()

    def _stepping(self) -> None:
        if (before_step := self.before_step) is not None:
            before_step()

    def _repaid(self, fiber: Fiber) -> None:
        with self.lock:
            self._make_ready(fiber)
            self._dispatch()

    # The rest is called under the lock.

    def _free(self) -> int:
        return self.slots - self.running - len(self._ordinary)

    def _has_new(self) -> bool:
        return bool(self.backlog.size or self._roots)

    def _wants_slot(self) -> bool:
        return bool(self._resumable) or self._has_new()

    def _wake(self, fiber: Fiber) -> None:
        if fiber.state is RUNNING:
            fiber.woken = True
        elif fiber.state is PARKED:
            fiber.state = READY
            if not (fiber.loan and fiber.loan.take_back(functools.partial(self._repaid, fiber))):
                self._make_ready(fiber)

    def _review_running(self, carrier: Carrier, fiber: Fiber, now: float) -> None:
        if fiber.seceded:
            fiber.reviews_seceded += 1
        if fiber.seceded and fiber.reviews_seceded >= _SECEDED_REVIEWS:
            carrier.has_slot = False
            self.running -= 1
        elif now - carrier.since > _SLOW and self._free() <= 0:
            for ready in [other for idle in self._resumable for other in idle.ready]:
                if ready.outranks(fiber):
                    self._resume_without_slot(ready)

    def _resume_without_slot(self, fiber: Fiber) -> None:
        carrier = fiber.carrier
        if fiber.state is READY and carrier is not None and fiber in carrier.ready:
            carrier.ready.remove(fiber)
            if carrier.fiber is None:
                self._assign(carrier, fiber, slot=False)
            else:
                carrier.ready_at_once.append(fiber)

    def _make_ready(self, fiber: Fiber) -> None:
        fiber.state = READY
        carrier = fiber.carrier
        assert carrier is not None
        if fiber.is_driver is None or not fiber.is_driver():
            carrier.ready.append(fiber)
            if carrier.fiber is None:
                self._resumable[carrier] = None
        elif carrier.fiber is None:
            self._assign(carrier, fiber, slot=False)
        else:
            carrier.ready_at_once.append(fiber)

    def _dispatch(self, near: Carrier | None = None) -> None:
        """Hand out the free slots. Children prefer the carrier ``near``, to save a switch."""
        while self._ordinary_waiting and (self._free() > 0 or not self.running):
            task = next(iter(self._ordinary_waiting))
            self._ordinary[task] = None
            self._ordinary_waiting.pop(task)()
        while self.running + len(self._ordinary) < self.slots:
            root_is_next = self._roots and (
                self._roots[0][0] <= time.monotonic() or not (self._resumable or self.backlog.size)
            )
            has_carrier = self._idle or len(self.carriers) < self._most_carriers
            if root_is_next and has_carrier:
                fiber = self._roots.pop(0)[1]
                self._assign(self._choose_carrier(fiber, None), fiber)
            elif self._resumable:
                carrier = next(iter(self._resumable))
                self._assign(carrier, carrier.ready.popleft())
            elif self.backlog.size and has_carrier:
                fiber = self.backlog.take_next()
                self._assign(self._choose_carrier(fiber, near), fiber)
            else:
                return

    def _choose_carrier(self, fiber: Fiber, near: Carrier | None) -> Carrier:
        """Choose a carrier where ``fiber`` and parked fibers are unlikely to block each other."""
        quick = fiber.pace.quick_steps >= _QUICK_STEPS
        near_is_free = near and near.fiber is None and not near.drivers and not near.watchers
        if near and near_is_free and (quick or not near.load):
            return near
        while len(self.carriers) < self._wanted_carriers:
            self._add_carrier()
        best = min(
            self._idle,
            key=lambda c: (len(c.drivers), c.watchers, c.load, c is not near),
            default=None,
        )
        # When a watchful fiber ends, its ancestors resume and need their threads too. So while
        # there is one, a new carrier is better than any that has parked fibers.
        if best is None or (
            self._watchers and best.load and len(self.carriers) < self._most_carriers
        ):
            return self._add_carrier()
        return best

    def _add_carrier(self) -> Carrier:
        name = f"dask-gang-carrier-{len(self.carriers)}"
        carrier = Carrier(name, self._stepping, self._stepped, self._time_is_up)
        carrier.start()
        self.carriers.append(carrier)
        self._idle.append(carrier)
        return carrier

    def _assign(self, carrier: Carrier, fiber: Fiber, *, slot: bool = True) -> None:
        if fiber.carrier is None:
            fiber.carrier = carrier
            self.started += 1
            carrier.load += 1
        elif fiber.watchful:
            carrier.watchers -= 1
            self._watchers.discard(fiber)
        fiber.state = RUNNING
        self._idle.remove(carrier)
        self._resumable.pop(carrier, None)
        if slot:
            self.running += 1
            self._held_up_since = None
        carrier.fiber, carrier.has_slot, carrier.since = fiber, slot, time.monotonic()
        carrier.inbox.put(fiber)

    def _dismiss_carriers(self) -> None:
        if not self.is_active():
            for carrier in self.carriers:
                carrier.inbox.put(None)
            self.carriers, self._idle = [], []
