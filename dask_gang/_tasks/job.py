"""One call: its place in a tree, its outcome, and how its body waits."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from contextvars import Context
from functools import partial
from typing import Any

from dask.utils import funcname

from dask_gang._errors import GangError
from dask_gang._runtime.loops import Callback, run_logged
from dask_gang._runtime.scope import Scope
from dask_gang._runtime.waiting import Subscribe, this_thread
from dask_gang._tasks import thread_locals
from dask_gang._tasks.arguments import Shared, Sharing
from dask_gang._tasks.carrier import Fiber, Pace, ThreadState
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.failures import shortened
from dask_gang._tasks.inherited import NOTHING, Inherited

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Call = tuple[Callable[..., Any], Arguments]


def current_job() -> Job | None:
    """The job whose body is calling."""
    return this_thread.parker  # type: ignore[return-value]  # Only jobs can park.


class Tree:
    """What the jobs under one Dask task, rank, actor or direct call share."""

    #: Whether the tree's jobs park in every wait, and not only while they wait for children.
    always_parks = True

    def __init__(self, engine: Engine, thread_state: ThreadState = nullcontext) -> None:
        self.engine = engine
        self.thread_state = thread_state
        self.paces: defaultdict[str, Pace] = defaultdict(Pace)
        #: How many children have been spawned on this worker, and how many of those have ended.
        self.spawned = self.ended = 0

    def start(self, job: Job) -> None:
        """Queue a child whose arguments are ready."""
        self.engine.add_child(job)

    def start_after(
        self, job: Job, inputs: Collection[Job], others: Sequence[Subscribe] = ()
    ) -> None:
        """Queue a child once its ``inputs`` have ended, and the ``others`` have happened.

        If one of them has failed, the child fails as it starts.
        """
        job.awaits, job.frees_inputs = inputs, True

        def start() -> None:
            job.awaits = ()
            if not job.is_carried:
                self.start(job)

        events = [*(other.when_done for other in inputs), *others]
        one_done = countdown(len(events), start)
        for subscribe in events:
            job.when_done(subscribe(one_done))

    def enter_scope(self, job: Job) -> Scope | None:
        """Give the body of ``job`` a new scope, if it is on a worker. The caller ends it."""
        return None

    def run(self, job: Job) -> Any:
        """Run the body of ``job`` and return its result."""
        raise NotImplementedError


class Job(Fiber):
    """One call of a task or child. While its body runs, the job is the thread's `Parker`."""

    parent: Job | None
    cancelled = False
    value: Any = None
    error: BaseException | None = None
    inherited = NOTHING
    #: What the latest child has inherited, if that differs from `inherited`. The next may reuse it.
    passed_on: Inherited | None = None
    #: The records of the arguments that may be large, the parent's `Sharing` that holds those
    #: records, and this job's own `Sharing` for its next children.
    shared: Sequence[Shared] = ()
    noted_in: Sharing | None = None
    _sharing: Sharing | None = None
    #: Puts the parent's own memos back into the copied call (see `snapshots.memos`). `share_memos`
    #: calls it when the job starts or moves.
    with_memos: Callable[[Call], Call] | None = None
    #: If this job stands in as the parent for code that is not a job: the value of
    #: `waits_outside_jobs` at that code's latest spawn.
    waits_seen = 0
    #: How many children this job has spawned.
    spawned = 0
    #: Whether the job counts among the children of its tree, unlike a root or another worker's
    #: child.
    counted = False
    #: The parent that waits for this job in `join`, and how many children this job still waits for
    #: in its own `join`.
    _joiner: Job | None = None
    _missing = 0
    #: The job's ``spawn.options``, which are arguments of ``Client.submit``.
    options: Mapping[str, object] = {}
    #: The jobs that this one is waiting for, if it needs them all and has no timeout.
    awaits: Collection[Job] = ()
    #: How many workers have died after this child had moved to them.
    losses = 0
    #: How many more times the function is called if it raises.
    retries = 0
    #: Whether the arguments contain handles or futures.
    has_futures = False
    #: The `chains.Follower` that may go along if this job moves, and whether this job's own call
    #: has gone along with another job as its follower.
    follower: Any = None
    is_carried = False
    #: Whether the job has been cancelled, and its body has yet to get the ``CancelledError``.
    interrupted = False
    #: While the body is a coroutine: the job's own event loop, and the asyncio task that is
    #: cancelled with the job.
    loop: asyncio.AbstractEventLoop | None = None
    main: asyncio.Task[object] | None = None
    #: When the body began to poll `Handle.done`, if it has not parked since.
    polling_since: float | None = None

    def __init__(
        self,
        tree: Tree,
        parent: Job | None = None,
        fn: Callable[..., Any] = object,
        arguments: Arguments = ((), {}),
    ) -> None:
        """A job without ``fn`` never runs. It is the parent for code that is not a job."""
        self.tree, self.engine, self.thread_state = tree, tree.engine, tree.thread_state
        self.parent = parent
        self.fn = fn
        self._name = getattr(fn, "__name__", None) or _unnamed(fn)
        self.pace = tree.paces[self._name]
        #: The arguments are dropped as soon as there is an outcome, because they may be large.
        self.arguments: Arguments | None = arguments
        #: The children that have no outcome yet.
        self._children: dict[Job, None] = {}
        self._callbacks: dict[Callback, None] = {}

    @property
    def name(self) -> str:
        if (fn := self.fn) is object:
            return str(self._name).strip("<>")
        return str(funcname(getattr(fn, "func", fn)))

    def outranks(self, other: Fiber) -> bool:
        # A cancelled job has forgotten its parent.
        if other.done:
            return isinstance(other, Job) and other.tree is self.tree
        ancestor = other.parent if self._children else None
        while ancestor is not None and ancestor is not self:
            ancestor = ancestor.parent
        return ancestor is self

    def has_children(self) -> bool:
        return bool(self._children)

    def first_context(self) -> Context:
        context, self.context = self.context, None
        return self.inherited.context.copy() if context is None else context

    def sharing(self) -> Sharing:
        if self._sharing is None:
            self._sharing = Sharing(self.shared, self.noted_in)
        return self._sharing

    def forget_sharing(self) -> None:
        """Drop the records of children's arguments, which the body may change from here on."""
        self._sharing = None

    def share_memos(self) -> None:
        """Put the parent's memos into the call. Call this before `fn` or `arguments` is used."""
        if (with_memos := self.with_memos) is not None and (arguments := self.arguments):
            call = with_memos((self.fn, arguments))
            with self.engine.lock:
                if not self.done:
                    (self.fn, self.arguments), self.with_memos = call, None

    def adopt(self, child: Job) -> None:
        """Make ``child`` end with this job.

        If this job has already ended, a caller that is a job gets ``CancelledError``. For any other
        caller the child is cancelled.
        """
        with self.engine.lock:
            if not self.done:
                self._children[child] = None
                self.spawned += 1
                child.backwards = self.backwards
                self.tree.spawned += child.counted
                return
        child.counted = False
        if (caller := current_job()) is not None:
            caller.take_interruption()
            raise asyncio.CancelledError
        child.cancel()

    def when_done(self, callback: Callback) -> Callback:
        """Call ``callback`` once, on any thread, when there is an outcome.

        Return a function that withdraws the callback.
        """
        with self.engine.lock:
            done = self.done
            if not done:
                self._callbacks[callback] = None
        if done:
            callback()
        return partial(self._callbacks.pop, callback, None)

    def cancel_children(self) -> None:
        with self.engine.lock:
            children = list(self._children)
        for child in children:
            child.cancel()

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        """Set the outcome, unless there is one, and cancel the descendants that have none."""
        self._settle(value, None if error is None else shortened(error), False)

    def cancel(self) -> bool:
        """Cancel the job and its descendants. Return False if it had already finished."""
        self._settle(None, None, True)
        return self.cancelled

    def _settle(self, value: Any, error: BaseException | None, cancelled: bool) -> None:
        callbacks: list[Callback] = []
        # Users' objects must outlive the lock, because their finalizers may do anything.
        dropped: list[object] = []
        joiners = []
        with self.engine.lock:
            if self.done:
                return
            self.value, self.error = value, error
            if not cancelled:
                # A closure or a bound method may hold as much as an argument does.
                dropped.append(self.fn)
                self.fn = object
            if self.parent is not None:
                self.parent._children.pop(self, None)
            # This list grows as it is walked. Recursion would overflow the stack in a deep tree.
            jobs = [self]
            for job in jobs:
                job.cancelled = job.interrupted = cancelled or job is not self
                job.done = True
                dropped.append((job.arguments, job.shared, job.with_memos))
                job.parent = job.arguments = job.noted_in = job.with_memos = None
                job.awaits = job.shared = ()
                job.tree.ended += job.counted
                if job._children:
                    jobs += job._children
                    job._children.clear()
                if job._callbacks:
                    # The copy is needed because other threads withdraw callbacks without the lock.
                    callbacks += job._callbacks.copy()
                    job._callbacks.clear()
                if (joiner := job._joiner) is not None:
                    job._joiner = None
                    failed = job.cancelled or error is not None
                    joiner._missing = 0 if failed else joiner._missing - 1
                    if not joiner._missing:
                        joiners.append(joiner)
            if cancelled or len(jobs) > 1:
                self.engine.withdraw([job for job in jobs if job.cancelled])
            for joiner in joiners:
                self.engine.wake(joiner)
        for callback in callbacks:
            run_logged(callback)

    def outcome(self) -> Any:
        if self.cancelled:
            if self.engine.problem is not None:
                raise GangError(self.engine.problem)
            raise concurrent.futures.CancelledError(f"the call of {self.name} was cancelled")
        if self.error is not None:
            raise self.error
        return self.value

    # Only the job's own greenlet calls the methods below.

    def run(self) -> None:
        this_thread.parker = self
        try:
            try:
                value = self.tree.run(self)
            finally:
                thread_locals.set_aside()
            self._settle(value, None, False)
        except BaseException as error:
            self.finish(error=error)
        this_thread.parker = None

    def park(self, timeout: float | None, watchful: bool = False) -> None:
        """Let other jobs run until the engine wakes this one or time is up, or a little sooner."""
        assert self.carrier is not None
        self.watchful = watchful
        changed = thread_locals.set_aside()
        self.polling_since = self._sharing = this_thread.parker = None
        self.carrier.park(self, timeout)
        this_thread.parker = self
        if changed:
            thread_locals.restore(changed)

    def join(self, jobs: Sequence[Job], until: Callable[[], object] | None = None) -> bool:
        """Park until all the ``jobs`` have succeeded, and return whether they have.

        This is a short cut for the commonest wait. It gives up at anything unusual, such as a
        failure, a shared handle or ``until()`` becoming true. The caller then falls back on
        `waiters.wait_for_all` or `waiters.await_all`.
        """
        # As in `begin_wait`, `awaits` is set before the other jobs' is read, so that a circle of
        # waits cannot go unseen.
        self.awaits = jobs
        try:
            with self.engine.lock:
                missing = []
                for job in jobs:
                    if job.done:
                        if job.cancelled or job.error is not None:
                            return False
                    elif job.parent is not self or job._joiner or job.awaits:
                        return False
                    else:
                        missing.append(job)
                self._missing = 0
                for job in missing:
                    self._missing += job._joiner is None  # `jobs` may have the same job twice.
                    job._joiner = self
            return not missing or self._park_for(missing, until)
        finally:
            self.awaits = ()

    def _park_for(self, jobs: list[Job], until: Callable[[], object] | None) -> bool:
        succeeded = True
        try:
            while self._missing > 0 and not self.interrupted and not (until and until()):
                self.park(None)
        finally:
            with self.engine.lock:
                for job in jobs:
                    job._joiner = None
                    if not job.done or job.cancelled or job.error is not None:
                        succeeded = False
        if self.interrupted and self.take_interruption():
            raise asyncio.CancelledError
        return succeeded

    def parks(self, for_children: bool) -> bool:
        return for_children or self.tree.always_parks

    def can_await(self) -> bool:
        return self.loop is not None and self.loop is asyncio._get_running_loop()

    def park_until(self, subscribe: Subscribe, timeout: float | None, for_children: bool) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        happened = []

        def notify() -> None:
            happened.append(True)
            self.engine.wake(self)

        watchful = timeout is not None or (for_children and not self.awaits and self.has_children())
        withdraw = subscribe(notify)
        try:
            while True:
                if self.take_interruption():
                    raise asyncio.CancelledError
                timeout = None if deadline is None else deadline - time.monotonic()
                if happened or (timeout is not None and timeout <= 0):
                    break
                self.park(timeout, watchful)
        finally:
            withdraw()
        if (
            happened
            and self.is_driver
            and self.carrier
            and self.is_driver() == self.carrier.has_slot
        ):
            # A driver runs without a slot, and any other job with one. A lease began or ended
            # before the job had parked, so park once to let the engine put that right.
            self.park(0)

    def take_interruption(self) -> bool:
        """Return whether the body is to get ``CancelledError`` now.

        This is true only once, so that ``finally`` blocks can wait again. On a closed engine it is
        true at every wait, because nothing is left there to wait for.
        """
        if not self.interrupted:
            return False
        self.interrupted = self.engine.closed
        if self.loop and self.main and asyncio.current_task(self.loop) not in (None, self.main):
            # The error goes to a blocking wait in another asyncio task, so cancel the main one too.
            self.loop.call_soon(self.main.cancel)
        return True

    def give_way(self, watchful: bool = False) -> None:
        """Let a job that wants this one's slot or thread go first."""
        if self.engine.has_waiting():
            self.park(0.001, watchful)


def _unnamed(fn: object) -> str:
    return getattr(getattr(fn, "func", None), "__name__", None) or type(fn).__name__


def countdown(count: int, callback: Callback) -> Callable[..., object]:
    """A function that calls ``callback`` when it is called for the ``count``-th time."""
    calls = itertools.count(1)  # `next` on an `itertools.count` is atomic, so no lock is needed.
    return lambda *_: next(calls) == count and callback()
