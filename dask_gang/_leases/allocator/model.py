"""What the allocator knows: requests, names, and the queues that join them.

The package's docstring has the rules and defines the terms.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Protocol

from dask_gang._leases.allocator import shares
from dask_gang._leases.allocator.accounts import Account
from dask_gang._leases.allocator.answers import Name
from dask_gang._leases.allocator.shares import WHOLE, Stock, Uses

#: The sort key of waiters: minus the priority, `Account.standing`, the place, and the arrival's
#: number. The place is that number too, unless the request took over a preempted one's place.
Order = tuple[float, list[float], int, int]

_order = attrgetter("order")
_entries = attrgetter("entries")
_LAST: Order = (math.inf, [], 0, 0)


class Placement(Protocol):
    """A pure rule on which names go together."""

    @property
    def strategy(self) -> Hashable:
        """Placements with the same strategy agree on what `fits`."""

    def fits(self, names: Collection[Name], count: int) -> bool:
        """Whether ``count`` or more of these names will do. Adding names never makes it False."""

    def choose(self, names: Sequence[Name], count: int, begun: Container[Name]) -> Sequence[Name]:
        """Pick ``count`` of names that fit, given best first. Others have shares of ``begun``."""


@dataclass(eq=False, repr=False, slots=True)
class NameRequest:
    id: str
    order: Order
    count: int
    most: int
    account: Account
    lends: bool
    preemptible: bool
    placement: Placement | None
    uses: Uses | None
    #: For how many seconds the request may hold names, whether its owner chose that, and until
    #: when.
    limit: float = math.inf
    is_stated: bool = True
    ends: float = math.inf
    #: Whether the request may borrow names, and the waiters from which it has borrowed.
    borrows: bool = False
    creditors: Collection[NameRequest] = ()
    parent: NameRequest | None = None
    children: dict[NameRequest, None] | None = None
    #: A waiter draws on `entries`, or on all of its `group`. With `names` and a group, the entries
    #: are those of the names that are in the group at present.
    entries: tuple[NameEntry, ...] = ()
    group: Group | None = None
    names: tuple[Name, ...] = ()
    passes: int = 0
    is_starved: bool = False
    claim: Claim | None = None
    #: None while the request waits.
    held: dict[Name, NameEntry] | None = None
    #: Whether the request is a victim that has had `Preempted`, and whether it has been released.
    warned: bool = False
    ended: bool = False

    @property
    def priority(self) -> float:
        return -self.order[0]

    @property
    def place(self) -> int:
        return self.order[2]

    @property
    def candidates(self) -> Collection[NameEntry]:
        return self.entries if self.group is None or self.names else self.group.entries.values()

    @property
    def queues(self) -> Sequence[Queue]:
        return self.entries if self.group is None or self.names else (self.group,)

    @property
    def infeasible(self) -> bool:
        return self.group is not None and self in self.group.infeasible

    @property
    def kind(self) -> Kind:
        parent = self.parent
        return Kind(
            self.account,
            self.count,
            self.count == len(self.entries),
            self.uses,
            None if self.placement is None else self.placement.strategy,
            parent if parent is None or parent.lends else ANY_PARENT,
            self.group is not None,
        )

    def owes(self, waiter: NameRequest) -> bool:
        """Whether this holder has borrowed names that it has to give up for ``waiter``."""
        if not self.creditors or waiter.group is None or waiter.priority < self.priority:
            return False
        return waiter.place < self.place or waiter in self.creditors

    def fits(self, entries: Collection[NameEntry]) -> bool:
        if len(entries) < self.count:
            return False
        return self.placement is None or self.placement.fits(_Names(entries), self.count)

    def size_among(self, entries: Collection[NameEntry]) -> int:
        """How many names the request takes, out of entries that fit."""
        count = min(self.most, len(entries))
        while self.placement and not self.placement.fits(_Names(entries), count):
            count -= 1
        return count

    def choose(self, entries: list[NameEntry], count: int) -> list[NameEntry]:
        """Pick ``count`` of entries that fit, which are given best first."""
        if self.placement is None or len(entries) == count:
            return entries[:count]
        by_name = {entry.name: entry for entry in entries}
        begun = {entry.name for entry in entries if entry.holders}
        return [by_name[name] for name in self.placement.choose(list(by_name), count, begun)]

    def ancestors(self) -> Iterator[NameRequest]:
        parent = self.parent
        while parent is not None:
            yield parent
            parent = parent.parent

    def waiting_descendants(self) -> Iterator[NameRequest]:
        stack = list(self.children or ())
        while stack:
            child = stack.pop()
            if child.held is None:
                yield child
            else:
                stack.extend(child.children or ())


class Hold(NamedTuple):
    """What one holder has of one name."""

    share: Stock
    #: Who is charged, and for how many millionths of a name.
    account: Account
    charge: int
    #: The request whose preemption ends this hold: the holder, or the victim that it inherited
    #: from.
    source: NameRequest


class Claim(NamedTuple):
    entries: Sequence[NameEntry]
    victims: Collection[NameRequest]


#: Stands in `Kind.parent` for any parent that does not lend. Each waiter may have a different such
#: parent, and they would otherwise need a lane each.
ANY_PARENT = "any"


class Kind(NamedTuple):
    """What the waiters of one `Lane` have in common."""

    account: Account
    size: int
    needs_all: bool
    uses: Uses | None
    strategy: Hashable
    parent: NameRequest | str | None
    #: Whether the waiters draw on a group, as a gang does unless it is inside another.
    in_group: bool


class Lane:
    """The waiters of one kind in one queue, in order.

    If the free names are too few for one waiter, they are too few for those behind it. So the cost
    of an event grows with the kinds of waiters, and not with their number.
    """

    __slots__ = ("kind", "misses", "queue", "waiters")

    def __init__(self, queue: Queue, kind: Kind) -> None:
        self.queue = queue
        self.kind = kind
        self.waiters: list[NameRequest] = []
        #: How many waiters have been tried in vain since the free names were last counted.
        self.misses = 0

    def index_after(self, order: Order) -> int:
        return bisect_right(self.waiters, order, key=_order)

    def first_with_a_chance(self, start: int, open: Collection[NameEntry]) -> NameRequest | None:
        """The first waiter from ``start`` on with enough names that are ``open`` and not kept.

        This is only a quick filter, for waiters that list their names, have no parent and may not
        preempt. A long queue spends most of its time here, so the loop calls no function.
        """
        waiters, count = self.waiters, self.kind.size
        if self.queue not in open or len(open) < count:
            return None
        end = self.index_after(self.queue.kept_after) if self.queue.starved else len(waiters)
        stop = min(start + len(open) // 4 + 8, end)
        some: Iterable[NameRequest] = waiters[start:stop]
        while True:
            for waiter in some:
                order, spare = waiter.order, len(waiter.entries) - count
                for entry in waiter.entries:
                    if entry not in open or entry.kept_after < order:
                        if not spare:
                            break
                        spare -= 1
                else:
                    return waiter
            if stop == end:
                return None
            # After that many misses, it pays to work out which names are left for the later
            # waiters.
            order = waiters[stop].order
            left = {entry for entry in open if entry.kept_after >= order}
            if len(left) < count:
                return None
            start, stop = stop, min(stop + 4 * len(open), end)
            some = waiters[start:stop]
            if self.kind.needs_all:
                some = itertools.compress(some, map(left.issuperset, map(_entries, some)))


class Queue:
    __slots__ = ("kept_after", "lanes", "length", "starved")

    def __init__(self) -> None:
        self.lanes: dict[Kind, Lane] = {}
        self.length = 0
        #: The starved waiters, for which names are kept: by account, and in order.
        self.starved: dict[Account, list[NameRequest]] = {}
        #: The `Order` of the first starved waiter. A change of fair order may put another before
        #: it.
        self.kept_after = _LAST

    def waiters(self) -> Iterator[NameRequest]:
        for lane in self.lanes.values():
            yield from lane.waiters

    def add(self, request: NameRequest, kind: Kind) -> None:
        if (lane := self.lanes.get(kind)) is None:
            lane = self.lanes[kind] = Lane(self, kind)
        insort(lane.waiters, request, key=_order)
        self.length += 1

    def keep_for(self, request: NameRequest) -> None:
        insort(starved := self.starved.setdefault(request.account, []), request, key=_order)
        if starved[0].order < self.kept_after:
            self.kept_after = starved[0].order

    def remove(self, request: NameRequest, kind: Kind, starved: bool) -> None:
        if not _remove(self.lanes[kind].waiters, request):
            del self.lanes[kind]
        if starved:
            if not _remove(self.starved[request.account], request):
                del self.starved[request.account]
            self.kept_after = _LAST
            for requests in self.starved.values():
                if requests[0].order < self.kept_after:
                    self.kept_after = requests[0].order
        self.length -= 1

    def first_gang(self) -> NameRequest | None:
        heads = [lane.waiters[0] for kind, lane in self.lanes.items() if kind.in_group]
        return min(heads, key=_order, default=None)

    def collect_before(self, order: Order, found: set[NameRequest], *, gangs: bool) -> None:
        for lane in self.lanes.values():
            if lane.waiters[0].order < order and (gangs or not lane.kind.in_group):
                found.update(lane.waiters[: bisect_left(lane.waiters, order, key=_order)])

    def keeps_from(self, order: Order) -> bool:
        for starved in self.starved.values():  # noqa: SIM110 (this is three times as fast)
            if starved[0].order < order:
                return True
        return False


def _remove(requests: list[NameRequest], request: NameRequest) -> list[NameRequest]:
    del requests[0 if requests[0] is request else bisect_left(requests, request.order, key=_order)]
    return requests


class NameEntry(Queue):
    """A name, or a lender's private copy of it, and the queue of those who ask for it by name."""

    __slots__ = ("capacity", "claims", "free", "groups", "holders", "lender", "name")

    def __init__(self, lender: NameRequest | None, name: Name, capacity: Stock | None) -> None:
        super().__init__()
        self.lender = lender
        self.name = name
        self.capacity = capacity
        self.holders: dict[NameRequest, Hold] = {}
        #: What is left of the capacity while the holders have only shares, and otherwise None.
        self.free: Stock | None = None
        self.claims: dict[NameRequest, Stock] = {}
        self.groups: tuple[Group, ...] = ()

    @property
    def queues(self) -> tuple[Queue, ...]:
        return (self, *self.groups)

    def has_room(self, uses: Uses | None) -> bool:
        if not self.holders:
            return True
        if uses is None or self.free is None:
            return False
        return shares.carve(self.free, uses) is not None

    def share_beside(self, taken: Collection[Stock], uses: Uses | None) -> Stock | None:
        """The share that fits beside the ``taken`` ones, or None. On a free name anything fits."""
        if uses is None or self.capacity is None or WHOLE in taken:
            return None if taken else WHOLE
        share = shares.carve(shares.without(self.capacity, taken), uses)
        return WHOLE if share is None and not taken else share

    def in_the_way(self, request: NameRequest, gone: Container[NameRequest]) -> list[Stock]:
        """The shares of the holders that are not ``gone``, and of earlier claims."""
        taken = [hold.share for hold in self.holders.values() if hold.source not in gone]
        if self.claims:
            taken += [share for other, share in self.claims.items() if other.order < request.order]
        return taken

    def share_for(self, request: NameRequest, gone: Container[NameRequest] = ()) -> Stock | None:
        return self.share_beside(self.in_the_way(request, gone), request.uses)

    def starved_before(self, order: Order) -> Iterator[NameRequest]:
        for queue in self.queues:
            for requests in queue.starved.values():
                for starved in requests:
                    if starved.order >= order:
                        break
                    yield starved

    def first_starved(self, count: int) -> tuple[NameRequest, ...]:
        some = [r for q in self.queues for starved in q.starved.values() for r in starved[:count]]
        return tuple(sorted(some, key=_order)[:count])

    def demand(self) -> int:
        return self.length + sum(group.length for group in self.groups)


class Group(Queue):
    """Names that share one queue, so that a waiter for any of 1,000 costs as much as for one."""

    __slots__ = ("entries", "free", "infeasible", "named", "uses")

    def __init__(self, uses: Uses | None) -> None:
        super().__init__()
        #: What each waiter of the group wants of a name, and the entries that have room for that.
        self.uses = uses
        self.free: dict[NameEntry, None] = {}
        self.entries: dict[Name, NameEntry] = {}
        self.infeasible: dict[NameRequest, None] = {}
        #: For each name, the group's waiters that list it. They wait in that name's own queue.
        self.named: dict[Name, dict[NameRequest, None]] = {}


class _Names(Collection[Name]):
    """The names of some entries, without a copy."""

    def __init__(self, entries: Collection[NameEntry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Name]:
        return (entry.name for entry in self._entries)

    def __contains__(self, name: object) -> bool:
        return name in iter(self)
