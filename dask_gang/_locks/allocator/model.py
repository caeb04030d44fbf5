"""What the allocator knows and what it answers."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

Name = Hashable
Order = tuple[float, int]

_order = attrgetter("order")


@dataclass(frozen=True)
class Granted:
    id: str
    names: tuple[Any, ...]
    token: int


@dataclass(frozen=True)
class Deadlocked:
    """A refusal. Each step is (waiter, name, holder), and that holder waits for the next waiter."""

    id: str
    cycle: tuple[tuple[str, Any, str], ...]


Decision = Granted | Deadlocked


@dataclass(frozen=True)
class Wait:
    """Why a request waits, with the first few (name, holder) and (name, keeper) in its way."""

    parked: bool
    held: tuple[tuple[Any, str], ...]
    kept: tuple[tuple[Any, str], ...]


class Placement(Protocol):
    """A pure rule on which names go together."""

    def fits(self, names: Collection[Any], count: int) -> bool:
        """Whether ``count`` of these, at least, will do. More names never turn it false."""

    def choose(self, names: Sequence[Any], count: int) -> Sequence[Any]:
        """Pick from names that fit. They come with the least wanted first."""


class Request:
    __slots__ = (
        "children",
        "count",
        "group",
        "held",
        "id",
        "lends",
        "order",
        "parent",
        "passes",
        "placement",
        "slots",
    )

    def __init__(
        self,
        id: str,
        order: Order,
        count: int,
        parent: Request | None,
        lends: bool,
        placement: Placement | None,
    ) -> None:
        self.id = id
        self.order = order
        self.count = count
        self.parent = parent
        self.lends = lends
        self.placement = placement
        #: A waiter draws on either `slots` or `group`.
        self.slots: tuple[Slot, ...] = ()
        self.group: Group | None = None
        #: None while it waits.
        self.held: dict[Name, Slot] | None = None
        self.passes = 0
        self.children: dict[Request, None] | None = None

    @property
    def candidates(self) -> Collection[Slot]:
        return self.slots if self.group is None else self.group.slots.values()

    @property
    def queues(self) -> Sequence[Queue]:
        return self.slots if self.group is None else (self.group,)

    @property
    def parked(self) -> bool:
        return self.group is not None and self in self.group.parked

    def fits(self, slots: Collection[Slot]) -> bool:
        if len(slots) < self.count:
            return False
        return self.placement is None or self.placement.fits(_Names(slots), self.count)

    def ancestors(self) -> Iterator[Request]:
        parent = self.parent
        while parent is not None:
            yield parent
            parent = parent.parent

    def waiting_descendants(self) -> Iterator[Request]:
        stack = list(self.children or ())
        while stack:
            child = stack.pop()
            if child.held is None:
                yield child
            else:
                stack.extend(child.children or ())


class Queue:
    """Waiters in order."""

    __slots__ = ("children", "keepers", "waiters")

    def __init__(self) -> None:
        self.waiters: list[Request] = []
        #: Those of the waiters for which names are kept.
        self.keepers: list[Request] = []
        #: How many of the waiters have a parent.
        self.children = 0

    def add(self, request: Request) -> None:
        insort(self.waiters, request, key=_order)
        self.children += request.parent is not None

    def keep_for(self, request: Request) -> None:
        insort(self.keepers, request, key=_order)

    def remove(self, request: Request, keeper: bool) -> None:
        del self.waiters[bisect_left(self.waiters, request.order, key=_order)]
        if keeper:
            del self.keepers[bisect_left(self.keepers, request.order, key=_order)]
        self.children -= request.parent is not None

    def after(self, order: Order | None) -> Request | None:
        index = 0 if order is None else bisect_right(self.waiters, order, key=_order)
        return self.waiters[index] if index < len(self.waiters) else None

    def before(self, order: Order) -> list[Request]:
        return self.waiters[: bisect_left(self.waiters, order, key=_order)]

    def has_room(self) -> bool:
        """False if it is certain that no waiter can gain from what is free here."""
        raise NotImplementedError


class Slot(Queue):
    """A name, or a lender's private copy of it, and those who wait for it by name."""

    __slots__ = ("groups", "holder", "lender", "name")

    def __init__(self, lender: Request | None, name: Name) -> None:
        super().__init__()
        self.lender = lender
        self.name = name
        self.holder: Request | None = None
        self.groups: tuple[Group, ...] = ()

    @property
    def queues(self) -> tuple[Queue, ...]:
        return (self, *self.groups)

    def has_room(self) -> bool:
        return self.holder is None

    def keepers_before(self, order: Order) -> Iterator[Request]:
        for queue in self.queues:
            for keeper in queue.keepers:
                if keeper.order >= order:
                    break
                yield keeper

    def demand(self) -> int:
        return sum(len(queue.waiters) for queue in self.queues)


class Group(Queue):
    """Names that share one queue, so that a waiter for any of 1,000 costs as much as for one."""

    __slots__ = ("counts", "free", "parked", "slots")

    def __init__(self) -> None:
        super().__init__()
        self.slots: dict[Name, Slot] = {}
        self.free: dict[Slot, None] = {}
        self.parked: dict[Request, None] = {}
        self.counts: Counter[int] = Counter()

    def add(self, request: Request) -> None:
        super().add(request)
        self.counts[request.count] += 1

    def remove(self, request: Request, keeper: bool) -> None:
        super().remove(request, keeper)
        self.counts[request.count] -= 1
        if not self.counts[request.count]:
            del self.counts[request.count]

    def has_room(self) -> bool:
        return bool(self.counts) and len(self.free) >= min(self.counts)


class _Names(Collection[Any]):
    """The names of some slots, without a copy."""

    def __init__(self, slots: Collection[Slot]) -> None:
        self._slots = slots

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[Any]:
        return (slot.name for slot in self._slots)

    def __contains__(self, name: object) -> bool:
        return name in iter(self)
