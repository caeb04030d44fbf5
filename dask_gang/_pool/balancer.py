"""Decides which worker gets the next item. It does no I/O and takes no locks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

W = TypeVar("W", bound=Hashable)

#: A worker is slow if the others, on average, are this many times as fast.
_SLOW = 3


class Balancer(Generic[W]):
    """Lets each worker hold ``buffer`` items. The least loaded is next, and equals take turns."""

    def __init__(self, buffer: int, concurrency: int = 1) -> None:
        self.buffer = buffer
        #: How many of its items a worker runs at once. Even a slow worker may hold that many.
        self.concurrency = concurrency
        self._loads: dict[W, int] = {}
        #: How many items each worker may hold for now. It is zero while the worker is suspended.
        self._limits: dict[W, int] = {}
        #: The workers that have room, by their load. Each level is in the order of their turns.
        self._levels: dict[int, OrderedDict[W, None]] = {}
        #: The number of items finished so far, and what it was after each worker's last one.
        self._finished = 0
        self._marks: dict[W, int] = {}

    def __len__(self) -> int:
        return len(self._loads)

    def add(self, worker: W) -> None:
        self._limits[worker] = self.buffer
        self._marks[worker] = self._finished
        self._set_load(worker, 0)

    def remove(self, worker: W) -> None:
        self._unlist(worker)
        del self._loads[worker], self._limits[worker], self._marks[worker]

    def suspend(self, worker: W, suspended: bool) -> None:
        """Say whether a worker is to get no more items for now."""
        if suspended != (self._limits[worker] == 0):
            load = self._unlist(worker)
            self._limits[worker] = 0 if suspended else self.buffer
            self._set_load(worker, load)

    def take(self, weight: int = 1) -> W | None:
        """Add ``weight`` to the load of one worker and return it, or None if none has the room."""
        if not self._levels or (load := min(self._levels)) + weight > self.buffer:
            return None
        worker = next(iter(self._levels[load]))
        self._set_load(worker, self._unlist(worker) + weight)
        return worker

    def give_back(self, worker: W, weight: int = 1) -> None:
        self._set_load(worker, self._unlist(worker) - weight)

    def give_back_paced(self, worker: W, weight: int, backlog: int) -> None:
        """`give_back`, and shrink a slow worker's buffer as the ``backlog`` of items runs out.

        The last items would finish late on such a worker. A worker's pace is measured without a
        clock, as the number of items that the others have finished during its last one. An idle
        worker always has room.
        """
        others = self._finished - self._marks[worker]
        self._finished = self._marks[worker] = self._finished + 1
        load = self._unlist(worker) - weight
        slow = others > _SLOW * (len(self._loads) - 1)
        if self._limits[worker]:
            limit = self.concurrency + backlog // others if slow else self.buffer
            self._limits[worker] = min(self.buffer, limit)
        self._set_load(worker, load)

    def _unlist(self, worker: W) -> int:
        load = self._loads[worker]
        if load < self._limits[worker]:
            level = self._levels[load]
            del level[worker]
            if not level:
                del self._levels[load]
        return load

    def _set_load(self, worker: W, load: int) -> None:
        self._loads[worker] = load
        if load < self._limits[worker]:
            if load not in self._levels:
                self._levels[load] = OrderedDict()
            self._levels[load][worker] = None
