"""The children that have not started. The engine's lock guards everything here."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from dask_gang._tasks.carrier import QUEUED, RUNNING, Fiber, State

#: Only this many of the oldest parents offer a child to move, which keeps the search short.
_SEARCH = 100


class Backlog:
    """Children grouped by parent.

    The deepest run in place first, which bounds memory. The shallowest move first, because they
    have the largest subtrees. A child that is removed stays in its queue until it comes to the
    front, since taking it from the middle of a heap would be slow.
    """

    def __init__(self) -> None:
        #: How many children were ever added.
        self.added = 0
        self.size = 0
        self._families: OrderedDict[Fiber, list[tuple[float, int, Fiber]]] = OrderedDict()
        self._asked_for: list[Fiber] = []
        self._pinned: list[Fiber] = []

    def add(self, fiber: Fiber) -> None:
        fiber.state = QUEUED
        self.size += 1
        self.added += 1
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

    def remove(self, fiber: Fiber, state: State) -> Fiber:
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
                fiber = self._pop(next(reversed(self._families)))
            else:
                fiber = self._pinned.pop()
            if fiber.state is QUEUED:
                return self.remove(fiber, RUNNING)

    def oldest(self, among: int) -> Iterator[Fiber]:
        """The next child of each old parent, if it is ``among`` the first that were added."""
        for parent, siblings in list(islice(self._families.items(), _SEARCH)):
            while siblings and (siblings[0][2].state is not QUEUED or siblings[0][2].pinned):
                self._pop(parent)
            if siblings and abs(siblings[0][1]) <= among:
                yield siblings[0][2]

    def _pop(self, parent: Fiber) -> Fiber:
        siblings = self._families[parent]
        fiber = heapq.heappop(siblings)[2]
        if not siblings:
            del self._families[parent]
        return fiber
