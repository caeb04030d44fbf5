"""What the allocator knows and what it answers."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

#: What is locked. It is a value of the user's, or the address of a worker.
Name = Any
Order = tuple[float, int]

_order = attrgetter("order")


@dataclass(frozen=True)
class Granted:
    id: str
    names: tuple[Name, ...]
    token: int


@dataclass(frozen=True)
class Deadlocked:
    """A refusal. Each step is (waiter, name, holder), and that holder waits for the next waiter."""

    id: str
    cycle: tuple[tuple[str, Name, str], ...]


Decision = Granted | Deadlocked


@dataclass(frozen=True)
class Wait:
    """Why a request waits: the first few names in its way, and whom each is held or kept for."""

    infeasible: bool
    held: tuple[tuple[Name, str], ...]
    kept: tuple[tuple[Name, str], ...]


class Placement(Protocol):
    """A pure rule on which names go together."""

    def fits(self, names: Collection[Name], count: int) -> bool:
        """Whether ``count`` of these, at least, will do. More names never turn it false."""

    def choose(self, names: Sequence[Name], count: int) -> Sequence[Name]:
        """Pick from names that fit. They come with the least wanted first."""


@dataclass(eq=False, repr=False, slots=True)
class Request:
    id: str
    order: Order
    count: int
    parent: Request | None
    lends: bool
    placement: Placement | None
    #: A waiter draws on either `entries` or `group`.
    entries: tuple[Entry, ...] = ()
    group: Group | None = None
    #: It is None while the request waits.
    held: dict[Name, Entry] | None = None
    passes: int = 0
    most: int = 0
    children: dict[Request, None] | None = None

    @property
    def candidates(self) -> Collection[Entry]:
        return self.entries if self.group is None else self.group.entries.values()

    @property
    def queues(self) -> Sequence[Queue]:
        return self.entries if self.group is None else (self.group,)

    @property
    def infeasible(self) -> bool:
        return self.group is not None and self in self.group.infeasible

    def fits(self, entries: Collection[Entry]) -> bool:
        if len(entries) < self.count:
            return False
        return self.placement is None or self.placement.fits(_Names(entries), self.count)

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

    __slots__ = ("children", "starved", "waiters")

    def __init__(self) -> None:
        self.waiters: list[Request] = []
        #: The starved ones among the waiters, for which names are kept.
        self.starved: list[Request] = []
        #: How many of the waiters have a parent.
        self.children = 0

    def add(self, request: Request) -> None:
        insort(self.waiters, request, key=_order)
        self.children += request.parent is not None

    def keep_for(self, request: Request) -> None:
        insort(self.starved, request, key=_order)

    def remove(self, request: Request, starved: bool) -> None:
        del self.waiters[bisect_left(self.waiters, request.order, key=_order)]
        if starved:
            del self.starved[bisect_left(self.starved, request.order, key=_order)]
        self.children -= request.parent is not None

    def after(self, order: Order | None) -> Request | None:
        index = 0 if order is None else bisect_right(self.waiters, order, key=_order)
        return self.waiters[index] if index < len(self.waiters) else None

    def before(self, order: Order) -> list[Request]:
        return self.waiters[: bisect_left(self.waiters, order, key=_order)]

    def has_room(self) -> bool:
        """False if it is certain that no waiter can gain from what is free here."""
        raise NotImplementedError


class Entry(Queue):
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

    def starved_before(self, order: Order) -> Iterator[Request]:
        for queue in self.queues:
            for starved in queue.starved:
                if starved.order >= order:
                    break
                yield starved

    def demand(self) -> int:
        return sum(len(queue.waiters) for queue in self.queues)


class Group(Queue):
    """Names that share one queue, so that a waiter for any of 1,000 costs as much as for one."""

    __slots__ = ("counts", "entries", "free", "infeasible")

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[Name, Entry] = {}
        self.free: dict[Entry, None] = {}
        self.infeasible: dict[Request, None] = {}
        self.counts: Counter[int] = Counter()

    def add(self, request: Request) -> None:
        super().add(request)
        self.counts[request.count] += 1

    def remove(self, request: Request, starved: bool) -> None:
        super().remove(request, starved)
        self.counts[request.count] -= 1
        if not self.counts[request.count]:
            del self.counts[request.count]

    def has_room(self) -> bool:
        return bool(self.counts) and len(self.free) >= min(self.counts)


class _Names(Collection[Name]):
    """The names of some entries, without a copy."""

    def __init__(self, entries: Collection[Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Name]:
        return (entry.name for entry in self._entries)

    def __contains__(self, name: object) -> bool:
        return name in iter(self)
