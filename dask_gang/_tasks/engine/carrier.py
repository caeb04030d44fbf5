"""A thread that runs jobs on greenlets. A job that has started stays on its carrier."""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import itertools
import queue
import sys
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from greenlet import getcurrent, greenlet

from dask_gang._tasks.engine.job import Home, Job, State

if TYPE_CHECKING:
    from dask_gang._tasks.engine.core import Engine

#: How many greenlets a carrier keeps for later jobs.
_SPARE_GREENLETS = 64


class _Here(threading.local):
    job: Job | None = None


_here = _Here()


def current_job() -> Job | None:
    """The job whose body is calling. Unlike a context variable, no callback inherits it."""
    return _here.job


class Carrier:
    def __init__(self, engine: Engine, name: str) -> None:
        self.engine = engine
        # The engine's lock guards these.
        #: The job that it was last given, unless it is idle, and since when.
        self.job: Job | None = None
        self.since = 0.0
        self.has_slot = False
        #: How many jobs have started on it and not stopped, and those that asked for a lease.
        self.load = 0
        self.drivers: set[Job] = set()
        #: Jobs that can resume, with and without a slot.
        self.ready: deque[Job] = deque()
        self.ready_drivers: deque[Job] = deque()

        #: The next job, or None to stop.
        self.inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._timers: list[tuple[float, int, Job]] = []
        self._timer_of: dict[Job, int] = {}
        self._numbers = itertools.count(1)
        self._spare: list[Any] = []
        self._home: Home | None = None
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        # Where threads inherit a context, this one must not keep that of its first caller.
        contextvars.Context().run(self.thread.start)

    def keeps_waiting(self) -> bool:
        """Whether a job could resume if the thread were free."""
        return bool(self.ready or self.ready_drivers) or any(
            deadline <= time.monotonic() and self._timer_of.get(job) == number
            for deadline, number, job in self._timers[:]
        )

    def park(self, job: Job, timeout: float | None) -> None:
        """Switch from the body of ``job`` to the thread's own greenlet."""
        if timeout is not None:
            number = self._timer_of[job] = next(self._numbers)
            heapq.heappush(self._timers, (time.monotonic() + timeout, number, job))
        # asyncio keeps these two per thread, and the next job must not see them.
        loop = asyncio._get_running_loop()
        hooks = sys.get_asyncgen_hooks()
        asyncio._set_running_loop(None)
        sys.set_asyncgen_hooks(None, None)
        job.greenlet = getcurrent()
        try:
            self._main.switch(None)
        finally:
            asyncio._set_running_loop(loop)
            sys.set_asyncgen_hooks(*hooks)
        if self._timer_of.pop(job, None) and len(self._timers) > 2 * len(self._timer_of):
            self._timers = sorted(t for t in self._timers if self._timer_of.get(t[2]) == t[1])

    def _serve(self) -> None:
        self._main = getcurrent()
        self.engine.prepare_thread()
        while self._step():
            pass
        while self._spare:
            self._spare.pop().throw()

    def _step(self) -> bool:
        """Run the next job until it parks or stops."""
        if self.inbox.empty():
            self._move_to(None)
        try:
            timeout = self._time_to_timer() if self._timers else None
            job = self.inbox.get(timeout=timeout)
        except queue.Empty:
            self._fire_timers()
            return True
        if job is None:
            self._move_to(None)
            return False
        if job.home is not self._home:
            self._move_to(job.home)
        _here.job = job
        if job.greenlet is None:
            runner = self._spare.pop() if self._spare else greenlet(self._run_jobs)
            runner.gr_context = contextvars.Context()
            stopped = runner.switch()
        else:
            stopped = job.greenlet.switch()
        _here.job = None
        # A greenlet whose job has stopped hands itself back.
        if stopped is not None:
            job.greenlet = stopped.gr_context = None
            if len(self._spare) < _SPARE_GREENLETS:
                self._spare.append(stopped)
            else:
                stopped.throw()
        if self._timers:
            self._fire_timers()
        self.engine.stepped(self, job, State.PARKED if stopped is None else State.STOPPED)
        return True

    def _run_jobs(self) -> None:
        while True:
            self._run_job()
            self._main.switch(getcurrent())

    def _run_job(self) -> None:
        job = _here.job
        assert job is not None
        try:
            value = job.home.run(job)
        except BaseException as error:
            job.finish(error=error)
        else:
            job.finish(value)

    def _move_to(self, home: Home | None) -> None:
        if self._home is not None:
            self._home.leave_thread()
        self._home = home
        if home is not None:
            home.take_thread()

    def _time_to_timer(self) -> float:
        return min(max(self._timers[0][0] - time.monotonic(), 0), 3600)

    def _fire_timers(self) -> None:
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            _, number, job = heapq.heappop(self._timers)
            if self._timer_of.get(job) == number:
                job.wake()
