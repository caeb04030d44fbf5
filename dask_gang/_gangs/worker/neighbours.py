"""The ranks of one host, which pass large values through shared memory in place of sockets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from dask_gang._dask.buffers import empty_buffer
from dask_gang._values import memory
from dask_gang._values.memory import Block
from dask_gang._values.segments import Segment

#: The bytes of one slot of a board. Slices of this size stay in the processor's cache.
SLOT = 2**20

Views = Sequence[memoryview]


class Talk(Protocol):
    """What this needs of `peers.Peers`."""

    index: int
    size: int

    def announce(self, value: object) -> list[Any]: ...
    def exchange(self, sources: Mapping[int, Views], targets: Mapping[int, Views]) -> None: ...


class Neighbours:
    """Which ranks share memory. A new one takes each rank for a host of its own."""

    def __init__(self, talk: Talk) -> None:
        self._index = talk.index
        #: For each rank, the first rank of its host.
        self.firsts = list(range(talk.size))
        #: That of each rank of this host, unless this rank is alone there. Only its own rank writes
        #: to a *board*, which has a slot for each rank of the gang.
        self._boards: dict[int, memoryview] = {}

    @classmethod
    def find(cls, talk: Talk) -> Neighbours:
        """Every rank calls this. A host counts as one only if all its ranks open all its boards."""
        found, host, own = cls(talk), memory.host(), None
        with suppress(OSError):
            own = Segment.create(talk.size * SLOT) if memory.may_share() else None
        offers = talk.announce(own and (host, own.whereabouts()))
        hosts = [offer and offer[0] for offer in offers]
        boards = {}
        with suppress(OSError):
            boards = {
                rank: (own if rank == talk.index else Segment.open(*offer[1])).map_shared()
                for rank, offer in enumerate(offers)
                if own and hosts[rank] == host
            }
        outcomes = zip(hosts, talk.announce(bool(boards)), strict=True)
        failed = {one for one, has_opened in outcomes if not has_opened}
        found.firsts = [r if one in failed else hosts.index(one) for r, one in enumerate(hosts)]
        found._boards = boards if host not in failed and len(boards) > 1 else {}
        return found

    def are_any(self) -> bool:
        """Whether any two ranks of the gang share memory."""
        return len(set(self.firsts)) < len(self.firsts)

    def is_near(self, rank: int) -> bool:
        return rank in self._boards

    def slot(self, of: int, number: int) -> memoryview:
        return self._boards[of][number * SLOT : (number + 1) * SLOT]

    def holder(self, source: int, rank: int) -> int:
        """The rank that gets the value of ``source`` for the whole host of ``rank``."""
        return source if self.firsts[source] == self.firsts[rank] else self.firsts[rank]

    def hand_round(
        self, talk: Talk, held: Mapping[int, Views], sizes: Mapping[int, Sequence[int]]
    ) -> dict[int, Views]:
        """Every rank calls this with what it is the `holder` of, and gets each value of ``sizes``.

        They are keyed by their sources. The views of ``held`` come back if this rank is alone.
        """
        if not self.are_any():
            return dict(held)
        shared: dict[int, Sequence[Block]] = {}
        with suppress(OSError):
            for source in held if self._boards and memory.may_share() else ():
                shared[source] = memory.shared_copies([Block(view) for view in held[source]])
        offers = talk.announce({source: memory.places_of(shared[source]) for source in shared})
        holders = {source: self.holder(source, self._index) for source in sizes}
        for source in sizes.keys() - held.keys():
            with suppress(KeyError, OSError):
                shared[source] = memory.borrow(offers[holders[source]][source], sizes[source])
        values = {**held, **{source: [b.view() for b in shared[source]] for source in shared}}
        # Until this is over, the holders keep their segments open.
        lacks = talk.announce(sorted(sizes.keys() - values.keys()))
        sources: dict[int, list[memoryview]] = {}
        targets: dict[int, list[memoryview]] = {}
        for rank, source in ((r, source) for r, some in enumerate(lacks) for source in some):
            if rank == self._index:
                values[source] = [empty_buffer(size) for size in sizes[source]]
                targets.setdefault(holders[source], []).extend(values[source])
            elif self.holder(source, rank) == self._index:
                sources.setdefault(rank, []).extend(held[source])
        talk.exchange(sources, targets)
        return values
