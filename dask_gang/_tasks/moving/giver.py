"""The side of a worker that gives its oldest children away, and receives their outcomes.

The *taker* is the worker that gets them, and a *wish* is its `WantChildren` message.
"""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

from dask_gang._channel.worker import Agent
from dask_gang._errors import GangError
from dask_gang._runtime.loops import post
from dask_gang._tasks.arguments import Shared
from dask_gang._tasks.carrier import OUTSIDE, Fiber, Pace
from dask_gang._tasks.chains import Chain, take_followers_along
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.job import Job
from dask_gang._tasks.moving import parcels, placed
from dask_gang._tasks.moving.link import (
    CancelChildren,
    Children,
    ForgetShared,
    Mover,
    Outcomes,
    WantChildren,
    WorkerLink,
)
from dask_gang._tasks.moving.parcels import size_of
from dask_gang._tasks.moving.taker import STANDS, Visitor
from dask_gang._tasks.trees import WorkerTree, tree_of, waits_for_hidden_inputs

#: For each of the taker's threads, a batch has at most `_SECONDS` of work and `_MOST` children.
_SECONDS, _MOST = 0.25, 1000
#: For each thread, a batch has at most this many calls of a function that has not moved before,
#: since their results may be large.
_UNKNOWN = 4
#: A batch's calls take about this many bytes at most, and so do their results for each thread.
_BYTES = 2**23
#: New children move at once if they are at least this many seconds of work together.
_WORTH_IT = 0.003


class Giver:
    """Answers takers' wishes with batches from the engine's backlog.

    ``names`` has the large arguments by name, and ``announce`` reports a tree to the scheduler. The
    engine's lock guards `wishes`.
    """

    def __init__(
        self,
        agent: Agent,
        engine: Engine,
        mover: Mover,
        names: MutableMapping[str, Shared],
        announce: Callable[[WorkerTree], None],
    ) -> None:
        self._loop = agent.loop
        self._engine, self._mover = engine, mover
        self._names, self._announce = names, announce
        #: Each taker's wish, with the time at which it expires.
        self.wishes: dict[WorkerLink, tuple[WantChildren, float]] = {}
        self._numbers = itertools.count()
        #: `Backlog.added` at the latest review. A newer child normally stays, because its parent is
        #: likely to wait for it at once, and running it in place is far cheaper than moving it.
        self._aged = 0
        self._giving = False
        #: Whether some children are neither in the backlog nor given, as they are being packed.
        self.is_packing = False

    def offer(self) -> tuple[str, ...]:
        """Serve the wishes that can be, and return the gangs of the children that could move.

        "" stands for children outside any gang. Call it under the engine's lock.
        """
        backlog, now = self._engine.backlog, time.monotonic()
        self.wishes = {link: wish for link, wish in self.wishes.items() if wish[1] > now}
        if self.wishes and any(backlog.oldest(self._aged)):
            self._give_soon(self._aged)
        self._aged = backlog.added
        oldest = backlog.oldest(self._aged)
        return tuple(sorted({_gang(job) for job in oldest if job.pace.movable}))

    def before_step(self) -> None:
        """Give new children away at once if they are enough work.

        While there are wishes, a carrier calls this before it runs its next job.
        """
        if self._is_worth_it():
            self._give_soon(self._engine.backlog.added)

    def wish(self, link: WorkerLink, want: WantChildren) -> None:
        with self._engine.lock:
            self.wishes[link] = want, time.monotonic() + STANDS
            if backlog := self._engine.backlog.size:
                self._give_soon(self._engine.backlog.added if self._is_worth_it() else self._aged)
            if not backlog and not want.idle:
                del self.wishes[link]

    def withdraw(self, link: WorkerLink) -> None:
        with self._engine.lock:
            # Two workers that have dialled each other have two links.
            self.wishes = {k: wish for k, wish in self.wishes.items() if k.address != link.address}

    def _is_worth_it(self) -> bool:
        backlog = self._engine.backlog
        return backlog.size * backlog.latest.step > _WORTH_IT and backlog.latest.movable

    def _give_soon(self, among: int) -> None:
        if not self._giving:
            self._giving = True
            self._mover.urgently(partial(self._give, among))

    # The rest runs on the mover's thread.

    def _give(self, among: int) -> None:
        self.is_packing = True
        try:
            self._serve_wishes(among)
        finally:
            self.is_packing = False

    def _serve_wishes(self, among: int) -> None:
        engine, batches = self._engine, []
        with engine.lock:
            self._giving = False
            work = engine.backlog.size + engine.running
            for link, (want, _) in list(self.wishes.items()):
                # The taker's share is such that all threads finish at the same time, including
                # those of takers that ask later.
                fraction = want.slots / max(want.threads, want.slots + engine.slots)
                share = max(int((work + want.left) * fraction) - want.left, want.idle)
                # A taker that is still busy gets no share of just one child, which is as likely to
                # upset the balance as to improve it.
                jobs = self._choose(want, among, share, fraction) if want.idle or share > 1 else []
                if jobs or not want.idle:
                    del self.wishes[link]
                batches.append((link, jobs, share))
        for link, jobs, share in batches:
            if jobs and not self._send(link, jobs, share):
                # An empty batch makes the taker ask again.
                link.send(Children(tree_of(jobs[0]).origin, (), b"", (), False))

    def _choose(self, want: WantChildren, among: int, share: int, fraction: float) -> list[Job]:
        """Take children of one tree out of the backlog."""
        backlog = self._engine.backlog
        jobs: list[Job] = []
        room = float(want.slots)
        for family in backlog.oldest_families():
            # Older parents have larger subtrees, so a count of children says little about the work.
            # The taker therefore gets its fraction of each family.
            quota = math.ceil(len(family) * fraction) + len(jobs)
            while (job := backlog.first_of(family, among)) and job.pace.movable:
                assert isinstance(job, Job)
                if job.tree is not jobs[0].tree if jobs else _gang(job) not in want.gangs:
                    break
                room -= _weight(job.pace)
                is_enough = room < 0 or (job.pace.has_children and len(jobs) >= quota)
                if len(jobs) >= share or (is_enough and len(jobs) >= max(want.idle, 1)):
                    return jobs
                jobs.append(job)
                backlog.remove(job, OUTSIDE)
            if len(jobs) >= max(want.idle, 1) and jobs[-1].pace.has_children:
                break
        return jobs

    def _send(self, link: WorkerLink, chosen: Sequence[Job], share: int) -> bool:
        """Send the ``chosen`` children as one batch, and return whether any of them has left."""
        tree, jobs = tree_of(chosen[0]), []
        for job in chosen:
            if isinstance(job, Visitor) and job.link.address == link.address:
                job.go_back()
            elif link.problem:
                tree.start(job)
            elif _is_ready(job):
                jobs.append(job)
        if (pickler := self._pack(link, jobs)) is None:
            return False
        self._announce(tree)
        for name, shared in pickler.shared.items():
            if name not in link.sent:
                link.sent.add(name)
                weakref.finalize(shared, post, self._loop, partial(_forget, link, name))
        link.last_sent = list(pickler.shared.values())
        numbers = [self._register(link, job) for job in jobs]
        data, names = pickler.file.getvalue(), list(pickler.shared)
        link.send(Children(tree.origin, numbers, data, names, len(jobs) < share))
        self._watch(link, numbers)
        return True

    def _pack(self, link: WorkerLink, jobs: list[Job]) -> parcels.BatchPickler | None:
        """Pickle as many ``jobs`` as fit. The others leave the list and are queued again."""
        while jobs:
            pickler = parcels.BatchPickler(self._names)
            for count, job in enumerate(jobs, 1):
                try:
                    pickler.add(job)
                    size = pickler.size(without=link.sent)
                except BaseException as error:
                    tree_of(job).take_back(jobs.pop(count - 1), error)
                    break
                if size > _BYTES or count == len(jobs):
                    for other in jobs[count:]:
                        other.tree.start(other)
                    del jobs[count:]
                    return pickler
        return None

    def _register(self, link: WorkerLink, job: Job) -> int:
        link.given[number := next(self._numbers)] = job
        return number

    def _watch(self, link: WorkerLink, numbers: Sequence[int]) -> None:
        """Tell the taker if one of these children is cancelled.

        Call it after the batch is sent, so that a cancellation cannot overtake the batch.
        """
        for number in numbers:
            link.given[number].when_done(partial(self._ended, link, number))

    def _ended(self, link: WorkerLink, number: int) -> None:
        if link.given.pop(number, None) is not None:
            link.cancelled.append(number)
            post(self._loop, partial(_cancel, link))

    def receive(self, link: WorkerLink, message: Outcomes) -> None:
        for number, outcome in message.outcomes:
            if (job := link.given.pop(number, None)) is None:
                continue
            kind, _, seconds, has_children = outcome
            if kind == "returned":
                job.tree.start(job)
                continue
            pace = job.pace
            pace.seconds, pace.has_children, pace.result_bytes = (
                seconds,
                has_children,
                size_of(outcome),
            )
            if isinstance(job, Visitor):
                job.seconds, job.spawned = seconds, has_children
            try:
                job.finish(*parcels.unpack_outcome(outcome, exact=True))
            except GangError as error:
                if not isinstance(job.fn, Chain):
                    pace.movable = False
                tree_of(job).take_back(job, error)

    def link_ended(self, link: WorkerLink, died: bool) -> None:
        self.withdraw(link)
        link.last_sent = ()
        for number in list(link.given):
            if (job := link.given.pop(number, None)) is not None:
                job.losses += died
                if job.losses < 2:
                    job.tree.start(job)
                else:
                    # The child may be what kills workers. As a Dask task, it fails with
                    # KilledWorker if that goes on.
                    placed.submit(self._mover, job)


def _is_ready(job: Job) -> bool:
    """Whether a chosen child can be packed now. If not, something else will start it."""
    try:
        if job.shared and waits_for_hidden_inputs(job):
            return False
        take_followers_along(job)
    except Exception as error:  # The parent may be changing an argument during the search.
        tree_of(job).take_back(job, error)
        return False
    return True


def _gang(job: Fiber) -> str:
    assert isinstance(job, Job)
    return tree_of(job).origin.gang or ""


def _weight(pace: Pace) -> float:
    """The fraction of one thread's batch that a call with this ``pace`` takes up."""
    if pace.seconds is None:
        return 1 / _UNKNOWN
    return max(pace.seconds / _SECONDS, pace.result_bytes / _BYTES, 1 / _MOST)


def _cancel(link: WorkerLink) -> None:
    if numbers := [link.cancelled.popleft() for _ in range(len(link.cancelled))]:
        link.send(CancelChildren(numbers))


def _forget(link: WorkerLink, name: str) -> None:
    link.sent.discard(name)
    link.send(ForgetShared(name))
