"""The children that have not started. The engine's lock guards everything here."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from dask_gang._tasks.carrier import QUEUED, RUNNING, Fiber, FiberState, Pace

#: Only this many of the oldest parents offer a child to move, which keeps the search short.
_SEARCH = 100


#: The children of one parent, as a heap of (-priority, order, child). The order is the value of
#: `Backlog.added` at the child's arrival, negated for a child that goes before its older siblings.
Family = list[tuple[float, int, Fiber]]


class Backlog:
    """Children grouped by parent.

    The deepest children run in place first, which bounds memory. The shallowest move to other
    workers first, because they have the largest subtrees. A child that is removed stays in its
    queue until it comes to the front, since taking it from the middle of a heap would be slow.
    """

    def __init__(self) -> None:
        #: How many children were ever added.
        self.added = 0
        self.size = 0
        #: The `Pace` of the child that was added last.
        self.latest = Pace()
        self._families: OrderedDict[Fiber, Family] = OrderedDict()
        self._asked_for: list[Fiber] = []
        self._pinned: list[Fiber] = []

    def add(self, fiber: Fiber) -> None:
        fiber.state = QUEUED
        self.size += 1
        self.added += 1
        self.latest = fiber.pace
        if fiber.pinned or fiber.parent is None:
            self._pinned.append(fiber)
        else:
            first = fiber.backwards or fiber.frees_inputs
            entry = (-fiber.priority, -self.added if first else self.added, fiber)
            heapq.heappush(self._families.setdefault(fiber.parent, []), entry)

    def ask_for(self, fiber: Fiber) -> None:
        """Make ``fiber`` the next to run, because somebody is about to wait for it alone."""
        if fiber.state is QUEUED:
            self._asked_for.append(fiber)

    def remove(self, fiber: Fiber, state: FiberState) -> Fiber:
        fiber.state = state
        self.size -= 1
        if not self.size:
            self._families.clear()
            self._asked_for.clear()
            self._pinned.clear()
        return fiber

    def take_next(self) -> Fiber:
        """Remove the child that is to run in place. Call it only if `size` is above zero."""
        while True:
            if self._asked_for:
                fiber = self._asked_for.pop()
            elif self._families:
                parent, family = next(reversed(self._families.items()))
                if len(family) <= 1:
                    del self._families[parent]
                if not family:
                    continue
                fiber = heapq.heappop(family)[2]
            else:
                fiber = self._pinned.pop()
            if fiber.state is QUEUED:
                return self.remove(fiber, RUNNING)

    def oldest(self, among: int) -> Iterator[Fiber]:
        """Yield the next child of each old parent, if it is one of the first ``among`` added."""
        return filter(None, (self.first_of(family, among) for family in self.oldest_families()))

    def oldest_families(self) -> list[Family]:
        while self._families and not self.first_of(next(iter(self._families.values())), self.added):
            self._families.popitem(last=False)
        return list(islice(self._families.values(), _SEARCH))

    def first_of(self, family: Family, among: int) -> Fiber | None:
        while family and (family[0][2].state is not QUEUED or family[0][2].pinned):
            heapq.heappop(family)
        return family[0][2] if family and abs(family[0][1]) <= among else None
