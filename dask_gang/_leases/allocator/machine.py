"""Events in, decisions out. The rules are in the package's docstring."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

from dask_gang._leases.allocator import shares, timetable
from dask_gang._leases.allocator.accounts import Fairness
from dask_gang._leases.allocator.answers import Decision, Name, Wait
from dask_gang._leases.allocator.books import Books
from dask_gang._leases.allocator.decider import Decider
from dask_gang._leases.allocator.model import Group, NameRequest, Placement


class Allocator:
    def __init__(
        self, max_overtakes: int | None, first_token: int = 1, fairness: Fairness | None = None
    ) -> None:
        self.books = Books(max_overtakes, fairness)
        self.requests = self.books.requests
        self.groups = self.books.groups
        self._decider = Decider(self.books, first_token)
        self._arrivals = itertools.count()

    # Events

    def request(
        self,
        id: str,
        names: Collection[Name] = (),
        count: int | None = None,
        *,
        most: int | None = None,
        group: Hashable = None,
        priority: float = 0,
        parent: str | None = None,
        lends: bool = False,
        placement: Placement | None = None,
        uses: Mapping[str, float] | None = None,
        preemptible: bool = False,
        account: str = "",
        limit: float | None = None,
        is_stated: bool = True,
        borrows: bool = False,
        place: int | None = None,
    ) -> list[Decision]:
        """Ask for ``count`` (by default all) of the distinct ``names``, or of a group's names.

        With both, the request chooses among those of ``names`` that are in the group. Only a
        request that draws on a group is charged to ``account``, and its ``uses`` are those of the
        group.

        ``limit`` is in seconds. ``is_stated`` is False if that is a default, which nobody chose for
        this request. ``place`` is the place in the queue of the preempted request that this one
        repeats.
        """
        books = self.books
        if id in self.requests:
            raise ValueError(f"request {id!r} exists already")
        if borrows and not preemptible:
            raise ValueError("only a preemptible request can borrow")
        count = len(names) if count is None else count
        too_few = count > len(names) and (group is None or len(names) > 0)
        if count < 1 or too_few or len(set(names)) < len(names):
            raise ValueError(f"cannot take {count} of {names!r}")
        holder = None if parent is None else self._holder(parent)
        lenders = [] if holder is None else [a for a in (holder, *holder.ancestors()) if a.lends]
        source = None if group is None else self.groups[group]
        if source is not None and lenders:
            raise ValueError("a request for a group cannot have a lender")

        payer = books.accounts.common if source is None else books.accounts.find(account)
        arrival = next(self._arrivals)
        order = (-priority, payer.standing, arrival if place is None else place, arrival)
        wants = shares.as_uses(uses) if source is None else source.uses
        request = NameRequest(
            id, order, count, most or count, payer, lends, preemptible, placement, wants
        )
        if limit is not None:
            request.limit, request.is_stated = limit, is_stated
        if source is None:
            request.entries = tuple(books.entry(_lender_of(name, lenders), name) for name in names)
        else:
            request.group, request.names = source, tuple(names)
            request.borrows = borrows
            _find_entries(request, source)
        request.is_starved = books.max_overtakes == 0 or bool(payer.name and not payer.requests)
        self.requests[id] = request
        payer.requests += 1
        books.accounts.add_waiters(payer, 1)
        books.set_parent(request, holder)
        self._decider.admit(request)
        return self._settle()

    def release(self, id: str) -> list[Decision]:
        """End a request, whether it waits or holds. Its children go to its parent."""
        self.books.remove(self.requests[id])
        return self._settle()

    def shrink(self, id: str, names: Iterable[Name]) -> list[Decision]:
        """Let go of some of a holder's names."""
        request = self._holder(id)
        assert request.held is not None
        for entry in [request.held[name] for name in dict.fromkeys(names)]:
            self.books.let_go(request, entry)
        return self._settle()

    def set_group(
        self, key: Hashable, names: Iterable[Name], uses: Mapping[str, float] | None = None
    ) -> list[Decision]:
        """Make a group whose waiters each want ``uses`` of a name, or change its names."""
        books = self.books
        group = self.groups.setdefault(key, Group(shares.as_uses(uses)))
        wanted = dict.fromkeys(names)
        gone = [name for name in group.entries if name not in wanted]
        new = [name for name in wanted if name not in group.entries]
        named = dict.fromkeys(r for name in gone + new for r in group.named.get(name, ()))
        for request in named:
            books.dequeue(request)
        for name in gone:
            books.leave(group, group.entries[name])
        for name in new:
            books.join(group, name)
        for request in named:
            _find_entries(request, group)
            books.enqueue(request)
            books.dirty.update(dict.fromkeys(request.queues))
        unsure = [r for r in group.infeasible if not r.names] if new else []
        unsure += group.waiters() if gone else ()
        for request in unsure:
            if request.infeasible == request.fits(request.candidates):
                books.dequeue(request)
                books.enqueue(request)
        books.dirty[group] = None
        for request in [*named, *unsure]:
            if request.parent is not None and not request.infeasible:
                self._decider.refuse_if_deadlocked(request)
        return self._settle()

    def regroup(self, id: str, key: Hashable) -> list[Decision]:
        """Have a waiter draw on another group with the same ``uses``. It keeps its place."""
        books, request, group = self.books, self.requests[id], self.groups[key]
        if request.group is None or request.uses != group.uses:
            raise ValueError(f"request {id!r} cannot draw on group {key!r}")
        books.dequeue(request)
        request.group = group
        _find_entries(request, group)
        books.enqueue(request)
        books.dirty.update(dict.fromkeys(request.queues))
        if request.parent is not None and not request.infeasible:
            self._decider.refuse_if_deadlocked(request)
        return self._settle()

    def drop_group(self, key: Hashable) -> None:
        group = self.groups[key]
        if group.length or group.infeasible or group.named:
            raise ValueError(f"group {key!r} has waiters")
        for entry in list(group.entries.values()):
            self.books.leave(group, entry)
        del self.groups[key]

    def set_capacity(self, name: Name, amounts: Mapping[str, float] | None) -> list[Decision]:
        """Set what a name has to share out, or None if it is gone. Holders keep their shares."""
        books = self.books
        if amounts is None:
            books.capacities.pop(name, None)
            return []
        books.capacities[name] = capacity = shares.as_stock(amounts)
        if (entry := books.entries.get((None, name))) is None or entry.capacity == capacity:
            return []
        entry.capacity = capacity
        books.recount(entry)
        books.look_again(entry)
        books.claims_in_doubt = True
        return self._settle()

    def set_time(self, now: float) -> None:
        """Set the time, in seconds. What follows from it is decided with the next event."""
        self.books.now = self.books.accounts.now = now

    def set_limit(self, id: str, seconds: float) -> list[Decision]:
        """Set for how many seconds from now a holder may stay."""
        request = self._holder(id)
        request.limit = seconds
        self.books.start_clock(request)
        return self._settle()

    def tick(self) -> list[Decision]:
        """Make the decisions that follow from the passing of time alone."""
        return self._settle()

    # Questions

    def held(self, id: str) -> Collection[Name]:
        return self.requests[id].held or ()

    def place(self, id: str) -> int:
        return self.requests[id].place

    def has_borrowed(self, id: str) -> bool:
        return bool(self.requests[id].creditors)

    def expected_starts(self, notice: float = 0) -> Mapping[str, float]:
        """When the first waiters start, where time limits tell. Victims stay ``notice`` seconds."""
        if not self.books.timed:
            return {}
        waiting = (r for r in self.requests.values() if r.held is None and not r.infeasible)
        return timetable.forecast(waiting, self.books.now, notice)

    def share(self, id: str, name: Name) -> shares.Stock:
        """A holder's share of a name. Empty if it has all of the name, or all its lender has."""
        request = self.requests[id]
        return (request.held or {})[name].holders[request].share

    def could_lend(self, id: str, uses: Mapping[str, float], name: Name) -> bool:
        """Whether what a holder has of a name is enough for such a share inside it."""
        entry = (self.requests[id].held or {})[name]
        capacity, wants = self.share(id, name) or entry.capacity, shares.as_uses(uses)
        return capacity is None or wants is None or shares.carve(capacity, wants) is not None

    def holders(self, name: Name) -> list[str]:
        entry = self.books.entries.get((None, name))
        return [] if entry is None else [holder.id for holder in entry.holders]

    def draws_on_group(self, id: str) -> bool:
        return self.requests[id].group is not None

    def waiters_for(self, id: str) -> Iterator[str]:
        """The waiters that lack room on one of this holder's names. An id may come repeatedly."""
        for entry in (self.requests[id].held or {}).values():
            for queue in entry.queues:
                for lane in queue.lanes.values():
                    if not entry.has_room(lane.kind.uses):
                        yield from (waiter.id for waiter in lane.waiters)

    def claimant_of(self, id: str) -> str | None:
        """The first waiter that has this holder as a victim."""
        victim = self.requests[id]
        claimants = [r for r in self.books.claimants if r.claim and victim in r.claim.victims]
        return min(claimants, key=lambda request: request.order).id if claimants else None

    def unwanted(self, id: str, names: Iterable[Name]) -> list[Name]:
        """Those of the names that nobody waits for, and that this holder has or has room on."""
        request = self.requests[id]
        entries = ((name, self.books.entries.get((None, name))) for name in names)
        return [
            name
            for name, e in entries
            if not e or ((request in e.holders or e.has_room(request.uses)) and not e.demand())
        ]

    def waiters(self) -> list[str]:
        waiting = [request for request in self.requests.values() if request.held is None]
        return [request.id for request in sorted(waiting, key=lambda request: request.order)]

    def accounts(self) -> list[tuple[str, float, float, float, int]]:
        """The name, weight, faded usage, names held and waiters of each account in fair order."""
        accounts = self.books.accounts
        return [
            (one.name, one.weight, accounts.usage(one), one.holding / shares.ONE, one.waiting)
            for one in (accounts.by_name.values() if accounts.fairness else ())
            if one.name or one.holding or one.usage
        ]

    def explain(self, id: str, most: int = 3) -> Wait:
        request = self.requests[id]
        held: list[tuple[Name, str]] = []
        kept: list[tuple[Name, str]] = []
        entries = request.candidates if request.claim is None else request.claim.entries
        for entry in () if request.infeasible else entries:
            if not entry.has_room(request.uses):
                held += [(entry.name, holder.id) for holder in entry.holders]
            elif entry.claims and entry.share_for(request) is None:
                kept.append((entry.name, min(entry.claims, key=lambda other: other.order).id))
            elif (starved := self.books.kept_for(entry, request)) is not None:
                kept.append((entry.name, starved.id))
            if len(held) + len(kept) >= most:
                break
        return Wait(request.infeasible, tuple(held), tuple(kept))

    def _holder(self, id: str) -> NameRequest:
        request = self.requests[id]
        if request.held is None:
            raise ValueError(f"request {id!r} holds nothing")
        return request

    def _settle(self) -> list[Decision]:
        return self._decider.settle()


def _find_entries(request: NameRequest, group: Group) -> None:
    request.entries = tuple(group.entries[name] for name in request.names if name in group.entries)


def _lender_of(name: Name, lenders: list[NameRequest]) -> NameRequest | None:
    for lender in lenders:
        if name in (lender.held or ()):
            return lender
    return None
