"""The ranks of one host, which pass large values through shared memory in place of sockets.

For ``allreduce``, each has a *board*: a segment of shared memory with one slot for each rank of the
gang. Only its own rank writes to a board, and the other ranks of the host read it.
"""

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
    """The part of `peers.Peers` that this module uses."""

    index: int
    size: int

    def announce(self, value: object) -> list[Any]: ...
    def exchange(self, sources: Mapping[int, Views], targets: Mapping[int, Views]) -> None: ...


class Neighbours:
    """Which ranks share memory. Use `find`; the constructor treats each rank as alone on a host."""

    def __init__(self, talk: Talk) -> None:
        self._index = talk.index
        #: For each rank, the first rank of its host.
        self.firsts = list(range(talk.size))
        #: The board of each rank of this host. Empty if this rank is alone there.
        self._boards: dict[int, memoryview] = {}

    @classmethod
    def find(cls, talk: Talk) -> Neighbours:
        """Find the ranks that share memory. This is a collective, which every rank must call.

        The ranks of a host share memory only if each of them could open the boards of all.
        """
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
        """The rank that receives the value of rank ``source`` on behalf of the host of ``rank``."""
        return source if self.firsts[source] == self.firsts[rank] else self.firsts[rank]

    def hand_round(
        self, talk: Talk, held: Mapping[int, Views], sizes: Mapping[int, Sequence[int]]
    ) -> dict[int, Views]:
        """Share values within each host, and return all of them. Every rank must call this.

        ``held`` has the values of which this rank is the `holder`, and ``sizes`` the buffer sizes
        of all values. Both, and the result, are keyed by the rank that gave the value. A rank that
        is alone on its host gets the views of ``held`` back, uncopied.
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
        # The holders keep their segments open until this announcement is over. A rank that could
        # not open one gets the value through its socket.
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
