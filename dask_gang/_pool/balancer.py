"""Decides which worker gets the next item. It does no I/O and takes no locks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

W = TypeVar("W", bound=Hashable)


class Balancer(Generic[W]):
    """Gives each worker ``buffer`` slots. The emptiest goes first, and equals take turns."""

    def __init__(self, buffer: int) -> None:
        self.buffer = buffer
        self._loads: dict[W, int] = {}
        #: The workers that have room, by the number of their slots that are taken.
        self._levels: dict[int, OrderedDict[W, None]] = {}

    def __len__(self) -> int:
        return len(self._loads)

    def __contains__(self, worker: W) -> bool:
        return worker in self._loads

    def add(self, worker: W) -> None:
        self._place(worker, 0)

    def remove(self, worker: W) -> int:
        """Forget a worker, and return how many of its slots were taken."""
        load = self._loads.pop(worker)
        if load < self.buffer:
            level = self._levels[load]
            del level[worker]
            if not level:
                del self._levels[load]
        return load

    def take(self, slots: int = 1) -> W | None:
        """Take slots of one worker and return it, or None if nobody has that many free."""
        if not self._levels or (load := min(self._levels)) + slots > self.buffer:
            return None
        worker = next(iter(self._levels[load]))
        self._place(worker, self.remove(worker) + slots)
        return worker

    def give_back(self, worker: W, slots: int = 1) -> None:
        self._place(worker, self.remove(worker) - slots)

    def _place(self, worker: W, load: int) -> None:
        self._loads[worker] = load
        if load < self.buffer:
            if load not in self._levels:
                self._levels[load] = OrderedDict()
            self._levels[load][worker] = None
