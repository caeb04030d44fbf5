"""Decides who gets a slot.

There are as many slots as the worker has threads, and jobs share them with *outsiders*, the
worker's ordinary tasks. A free slot goes to the first of these that exists:

1. an outsider that waits at the gate;
2. a root that another worker waits for, or that has run out of patience;
3. a job that can resume on an idle carrier;
4. the deepest child that has not started;
5. a root.

So a tree is finished depth first before the next begins. Jobs never exceed the slots. Jobs and
outsiders wait for each other only for `patience`, since either may be blocked on the other. A
driver, which is a job that holds a lease, takes no slot.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

from dask_gang._tasks.engine.backlog import Backlog
from dask_gang._tasks.engine.carrier import Carrier
from dask_gang._tasks.engine.job import Callback, Job, State

#: How many more carriers may be started while drivers occupy the others.
_EXTRA_CARRIERS = 3


def _nothing() -> None:
    pass


class Engine:
    """Any thread may call its methods.

    ``changed`` is called, under the lock, when it gets spare children or a spare slot.
    ``prepare_thread`` is the first thing that each carrier calls.
    """

    def __init__(
        self,
        slots: int,
        *,
        carriers: int,
        patience: float = 0,
        changed: Callback = _nothing,
        prepare_thread: Callback = _nothing,
    ) -> None:
        self.lock = threading.RLock()
        self.slots = slots
        self.prepare_thread = prepare_thread
        self.backlog = Backlog()
        self.carriers: list[Carrier] = []
        self.closed = False
        #: Why it was closed, if that is an error for those who wait for its jobs.
        self.problem: str | None = None
        #: How many jobs have started and not stopped, and how many of those have a slot.
        self.started = 0
        self.running = 0
        self._wanted_carriers = carriers
        self._patience = patience
        self._changed = changed
        self._idle: list[Carrier] = []
        #: The idle carriers that have a job to resume.
        self._resumable: dict[Carrier, None] = {}
        self._urgent_roots: deque[Job] = deque()
        self._roots: deque[tuple[float, Job]] = deque()
        self._outsiders: dict[Hashable, None] = {}
        self._gate: dict[Hashable, Callback] = {}
        self._held_up_since: float | None = None

    # Jobs

    def adopt(self, job: Job) -> bool:
        """Enter a new job in its parent's children. Return False if the parent has ended."""
        assert job.parent is not None
        with self.lock:
            if job.parent.done:
                return False
            job.parent.children[job] = None
            return True

    def add_child(self, job: Job) -> None:
        with self.lock:
            if not job.done:
                self.backlog.add(job)
                if self.running < self.slots:
                    self._dispatch()
                if self.backlog.size <= 1:
                    self._changed()

    def add_root(self, job: Job, *, urgent: bool) -> None:
        with self.lock:
            if urgent:
                self._urgent_roots.append(job)
            else:
                self._roots.append((time.monotonic() + self._patience, job))
            self._dispatch()

    def ask_for(self, job: Job) -> None:
        """Somebody is about to wait for ``job`` alone."""
        with self.lock:
            self.backlog.ask_for(job)

    def wake(self, job: Job) -> None:
        with self.lock:
            if job.state is State.PARKED:
                self._rouse(job)
                self._dispatch()
            elif job.state is State.RUNNING:
                job.woken = True

    def withdraw(self, jobs: list[Job]) -> None:
        """These were cancelled. Call it under the lock."""
        for job in reversed(jobs):
            if job.state is State.QUEUED:
                self.backlog.remove(job, State.STOPPED)
            elif job.state is State.PARKED:
                self._rouse(job)
            elif job.state is State.RUNNING:
                job.woken = True
            elif job.state is State.OUTSIDE and job.on_stop is not None:
                job.state = State.STOPPED
                self._roots = deque(root for root in self._roots if root[1] is not job)
                self._urgent_roots = deque(root for root in self._urgent_roots if root is not job)
                job.on_stop()
        self._dispatch()

    def make_driver(self, job: Job, is_driver: Callable[[], bool]) -> None:
        """From now on, ``job`` resumes without a slot whenever ``is_driver()``."""
        with self.lock:
            if job.carrier is not None and job.state is not State.STOPPED:
                job.is_driver = is_driver
                job.carrier.drivers.add(job)

    def stepped(self, carrier: Carrier, job: Job, state: State) -> None:
        """``job`` has parked or stopped, and its carrier is free."""
        with self.lock:
            self.running -= carrier.has_slot
            carrier.job = None
            job.state = state
            self._idle.append(carrier)
            if state is State.STOPPED:
                self.started -= 1
                carrier.load -= 1
                carrier.drivers.discard(job)
                job.is_driver = job.carrier = None
                if job.on_stop is not None:
                    job.on_stop()
            else:
                if job.lender is not None:
                    job.lender.lend(resources=not job.keeping and not job.woken)
                if job.woken:
                    job.woken = False
                    self._make_ready(job)
            if carrier.job is None:
                if carrier.ready_drivers:
                    self._assign(carrier, carrier.ready_drivers.popleft(), slot=False)
                elif carrier.ready:
                    self._resumable[carrier] = None
            self._dispatch(carrier)
            if self.closed:
                self._dismiss_carriers()
            if self.running < self.slots:
                self._changed()

    def has_waiting(self) -> bool:
        """Whether anybody waits for a slot or a carrier."""
        return bool(self._gate) or self._has_new() or any(c.keeps_waiting() for c in self.carriers)

    def is_active(self) -> bool:
        return bool(self.started) or self._has_new()

    def close(self, problem: str | None = None) -> None:
        """Let the threads end. The caller cancels the jobs."""
        with self.lock:
            self.closed, self.problem = True, problem
            while self._gate:
                self._gate.popitem()[1]()
            self._outsiders.clear()
            self._dispatch()
            self._dismiss_carriers()

    # Outsiders

    def enter(self, outsider: Hashable) -> bool:
        """Give ``outsider`` a slot, unless jobs have them."""
        with self.lock:
            self._outsiders.pop(outsider, None)
            if self.running and self._free() <= 0:
                return False
            self._outsiders[outsider] = None
            return True

    def queue_at_gate(self, outsider: Hashable, admit: Callback) -> None:
        """Give ``outsider`` the next free slot, and then call ``admit`` under the lock."""
        with self.lock:
            self._gate[outsider] = admit
            self._dispatch()

    def force_in(self, outsider: Hashable) -> None:
        with self.lock:
            self._gate.pop(outsider, None)
            self._outsiders[outsider] = None

    def leave(self, outsider: Hashable) -> None:
        with self.lock:
            self._gate.pop(outsider, None)
            self._outsiders.pop(outsider, None)
            if self.is_active():
                self._dispatch()

    def review_outsiders(self, takes_slot: Callable[[Hashable], bool]) -> None:
        """Stop counting those that have seceded, and one that has held jobs up for too long."""
        with self.lock:
            self._outsiders = dict.fromkeys(filter(takes_slot, self._outsiders))
            self._dispatch()
            now = time.monotonic()
            if not (self._outsiders and self.running < self.slots and self._wants_slot()):
                self._held_up_since = None
            elif self._held_up_since is None:
                self._held_up_since = now
            elif now - self._held_up_since >= self._patience:
                del self._outsiders[next(iter(self._outsiders))]
                self._dispatch()

    def load(self) -> int:
        """How many slots are taken or about to be."""
        with self.lock:
            if self._gate or self._wants_slot():
                return self.slots
            return self.running and self.running + len(self._outsiders)

    # Under the lock

    def _free(self) -> int:
        return self.slots - self.running - len(self._outsiders)

    def _has_new(self) -> bool:
        return bool(self.backlog.size or self._urgent_roots or self._roots)

    def _wants_slot(self) -> bool:
        return bool(self._resumable) or self._has_new()

    def _rouse(self, job: Job) -> None:
        job.state = State.READY
        if job.lender is None or not job.lender.take_back(functools.partial(self._repaid, job)):
            self._make_ready(job)

    def _repaid(self, job: Job) -> None:
        with self.lock:
            self._make_ready(job)
            self._dispatch()

    def _make_ready(self, job: Job) -> None:
        job.state = State.READY
        carrier = job.carrier
        assert carrier is not None
        if job.is_driver is None or not job.is_driver():
            carrier.ready.append(job)
            if carrier.job is None:
                self._resumable[carrier] = None
        elif carrier.job is None:
            self._assign(carrier, job, slot=False)
        else:
            carrier.ready_drivers.append(job)

    def _dispatch(self, near: Carrier | None = None) -> None:
        """Hand out the free slots. Children start on ``near`` if they can, to spare a switch."""
        while self._gate and (self._free() > 0 or not self.running):
            outsider = next(iter(self._gate))
            self._outsiders[outsider] = None
            self._gate.pop(outsider)()
        while self._free() > 0:
            overdue = self._urgent_roots or (self._roots and self._roots[0][0] <= time.monotonic())
            if overdue and (carrier := self._choose_carrier(None)):
                self._start(carrier, self._take_root())
            elif self._resumable:
                carrier = next(iter(self._resumable))
                self._assign(carrier, carrier.ready.popleft(), slot=True)
            elif self.backlog.size and (carrier := self._choose_carrier(near)):
                self._start(carrier, self.backlog.take_next())
            elif self._roots and (carrier := self._choose_carrier(None)):
                self._start(carrier, self._take_root())
            else:
                return

    def _take_root(self) -> Job:
        return self._urgent_roots.popleft() if self._urgent_roots else self._roots.popleft()[1]

    def _choose_carrier(self, near: Carrier | None) -> Carrier | None:
        """Prefer one on which the new job and the parked ones are unlikely to block each other."""
        if near is not None and near.job is None and not near.drivers:
            return near
        while len(self.carriers) < self._wanted_carriers:
            self._add_carrier()
        if not self._idle and len(self.carriers) < self._wanted_carriers + _EXTRA_CARRIERS:
            self._add_carrier()
        return min(self._idle, key=lambda c: (len(c.drivers), c.load), default=None)

    def _add_carrier(self) -> None:
        carrier = Carrier(self, f"dask-gang-carrier-{len(self.carriers)}")
        self.carriers.append(carrier)
        self._idle.append(carrier)

    def _start(self, carrier: Carrier, job: Job) -> None:
        self.started += 1
        carrier.load += 1
        job.carrier = carrier
        self._assign(carrier, job, slot=True)

    def _assign(self, carrier: Carrier, job: Job, *, slot: bool) -> None:
        job.state = State.RUNNING
        self._idle.remove(carrier)
        self._resumable.pop(carrier, None)
        if slot:
            self.running += 1
            self._held_up_since = None
        carrier.job, carrier.has_slot, carrier.since = job, slot, time.monotonic()
        carrier.inbox.put(job)

    def _dismiss_carriers(self) -> None:
        if not self.is_active():
            for carrier in self.carriers:
                carrier.inbox.put(None)
            self.carriers, self._idle = [], []
