"""Chooses a gang's members among the free workers, by their hosts, data and lifetimes."""

from __future__ import annotations

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from distributed.comm import get_address_host

_host = functools.lru_cache(maxsize=2**14)(get_address_host)

#: A worker with at least this fraction of another's time left counts as equally good. Otherwise
#: small differences in lifetime would override the choice of hosts.
_ABOUT_AS_LONG = 0.9


@dataclass(frozen=True)
class ByHost:
    """A gang's ``strategy``, as the allocator's `Placement`."""

    strategy: str
    #: How many of the gang's partitions each worker holds.
    partitions: Mapping[str, int]
    #: Whether the gang would have to wait on a worker for tasks that hold the resources it needs.
    is_crowded: Callable[[str], bool] | None = None
    #: The seconds until the end of a worker's lifetime, given its address.
    time_left: Callable[[str], float] | None = None

    def capacity(self, names: Collection[str]) -> int:
        """The size of the largest gang that these workers allow."""
        if self.strategy == "strict_pack":
            return max(map(len, _by_host(names)), default=0)
        if self.strategy == "strict_spread":
            return len(_by_host(names))
        return len(names)

    def fits(self, names: Collection[str], count: int) -> bool:
        return self.capacity(names) >= count

    def choose(self, names: Sequence[str], count: int, begun: Container[str]) -> Sequence[str]:
        if self.is_crowded is not None:
            clear = [name for name in names if not self.is_crowded(name)]
            names = clear if self.fits(clear, count) else names
        names = self.longest_lived(names, count)
        best_first = sorted(names, key=lambda name: -self.partitions.get(name, 0))
        if self.strategy in ("spread", "strict_spread"):
            in_turns = itertools.chain.from_iterable(itertools.zip_longest(*_by_host(best_first)))
            return [name for name in in_turns if name is not None][:count]
        # ``begun`` has the workers that are partly taken. Filling those keeps whole workers free,
        # which matters more than using few hosts, but less than being where the data is.
        shared = [] if self.partitions else [name for name in best_first if name in begun]
        if self.fits(shared, count):
            return self._pack(shared, count)
        if self.strategy == "pack" and shared:
            return shared + self._pack(
                [n for n in best_first if n not in begun], count - len(shared)
            )
        return self._pack(best_first, count)

    def longest_lived(self, names: Sequence[str], count: int) -> Sequence[str]:
        """The workers that last about as long as the longest-lived gang could, longest first."""
        if self.time_left is None or min(map(self.time_left, names), default=math.inf) == math.inf:
            return names
        left = {name: max(self.time_left(name), 0) for name in names}
        ranked = sorted(names, key=left.__getitem__, reverse=True)
        sizes = range(count, len(ranked) + 1)
        enough = sizes[bisect_left(sizes, True, key=lambda size: self.fits(ranked[:size], count))]
        return [name for name in ranked if left[name] >= left[ranked[enough - 1]] * _ABOUT_AS_LONG]

    def _pack(self, names: list[str], count: int) -> list[str]:
        hosts = _by_host(names)
        chosen: list[str] = []
        while missing := count - len(chosen):
            host = max(hosts, key=lambda host: self._merit(host[:missing]))
            hosts.remove(host)
            chosen += host[:missing]
        return chosen

    def _merit(self, names: list[str]) -> tuple[int, int]:
        return len(names), sum(self.partitions.get(name, 0) for name in names)


def _by_host(names: Collection[str]) -> list[list[str]]:
    hosts: dict[str, list[str]] = {}
    for name in names:
        hosts.setdefault(_host(name), []).append(name)
    return list(hosts.values())
