"""The children that have not started. The engine's lock guards everything here."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from dask_gang._tasks.engine.job import Job, State

#: How many of the oldest parents are searched for a child that may move.
_SEARCH = 100

_Entry = tuple[float, int, Job]


class Backlog:
    """Children grouped by parent. The deepest run in place first, and the shallowest move first.

    A job that leaves the state QUEUED stays in its queue until it comes to the front.
    """

    def __init__(self) -> None:
        #: How many children were ever added.
        self.added = 0
        self.size = 0
        self._families: OrderedDict[Job, list[_Entry]] = OrderedDict()
        self._asked_for: list[Job] = []
        self._pinned: list[Job] = []

    def add(self, job: Job) -> None:
        job.state = State.QUEUED
        self.size += 1
        self.added += 1
        if job.pinned or job.parent is None:
            self._pinned.append(job)
            return
        order = -self.added if job.home.backwards else self.added
        siblings = self._families.get(job.parent)
        if siblings is None:
            siblings = self._families[job.parent] = []
        heapq.heappush(siblings, (-job.priority, order, job))

    def ask_for(self, job: Job) -> None:
        """Make ``job`` the next to run."""
        if job.state is State.QUEUED:
            self._asked_for.append(job)

    def remove(self, job: Job, state: State) -> Job:
        job.state = state
        self.size -= 1
        if not self.size:
            self._families.clear()
            self._asked_for.clear()
            self._pinned.clear()
        return job

    def take_next(self) -> Job:
        """The child to run in place. Call it only if `size` is above zero."""
        while True:
            if self._asked_for:
                job = self._asked_for.pop()
            elif self._families:
                parent = next(reversed(self._families))
                job = self._pop(parent)
            else:
                job = self._pinned.pop()
            if job.state is State.QUEUED:
                return self.remove(job, State.RUNNING)

    def take_oldest(self, suits: Callable[[Job], bool], before: int) -> Job | None:
        """A child to move, among the first ``before`` that were added."""
        for parent, (_, order, job) in self._fronts():
            if abs(order) <= before and suits(job):
                return self.remove(self._pop(parent), State.OUTSIDE)
        return None

    def oldest(self) -> list[Job]:
        """The children that `take_oldest` chooses from."""
        return [entry[2] for _, entry in self._fronts()]

    def _fronts(self) -> Iterator[tuple[Job, _Entry]]:
        for parent, siblings in list(islice(self._families.items(), _SEARCH)):
            while siblings and siblings[0][2].state is not State.QUEUED:
                self._pop(parent)
            if siblings:
                yield parent, siblings[0]

    def _pop(self, parent: Job) -> Job:
        siblings = self._families[parent]
        job = heapq.heappop(siblings)[2]
        if not siblings:
            del self._families[parent]
        return job
