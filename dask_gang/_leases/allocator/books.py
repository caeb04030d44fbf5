"""The allocator's state: who holds, waits for and claims what.

`Books` decides nothing. It marks the queues whose waiters may have gained from a change as `dirty`,
and `Decider` goes through those. The package's docstring defines the terms.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from dask_gang._leases.allocator import shares, waits
from dask_gang._leases.allocator.accounts import Account, Accounts, Fairness
from dask_gang._leases.allocator.answers import Name
from dask_gang._leases.allocator.model import (
    Claim,
    Group,
    Hold,
    Kind,
    NameEntry,
    NameRequest,
    Queue,
)
from dask_gang._leases.allocator.shares import WHOLE, Stock

#: Without ``max_overtakes``: how often a lock may be passed, and a gang at least.
OVERTAKES = 8
#: Kept names lie idle, so a wide gang may be passed more often: `OVERTAKES` times for each name
#: that it needs, but at most this many times for each name beyond the first that it could have.
OVERTAKES_PER_NAME = 2.5
#: With more passes than this, the widest gangs of a large cluster lose more than others gain.
_MOST_OVERTAKES = 256
#: A queue with more waiters than this, or than names, is long. If all its gangs counted passes,
#: all would soon be starved, and the order would be strict just when that costs most.
_LONG_QUEUE = 100


class Books:
    def __init__(self, max_overtakes: int | None, fairness: Fairness | None) -> None:
        self.max_overtakes = max_overtakes
        self.now = 0.0
        self.accounts = Accounts(fairness)
        self.requests: dict[str, NameRequest] = {}
        self.entries: dict[tuple[NameRequest | None, Name], NameEntry] = {}
        self.groups: dict[Hashable, Group] = {}
        self.capacities: dict[Name, Stock] = {}
        #: Pairs of a starved waiter and a parent whose child gave way to it. If the waiter comes to
        #: wait for that parent, the child no longer has to (rule 4).
        self.deferred: dict[tuple[NameRequest, NameRequest], None] = {}
        #: The entries that somebody waits for by name, and that are free or only partly taken.
        self.open: dict[NameEntry, None] = {}
        #: The entries that have a preemptible holder, and the priorities of those holders.
        self.reclaimable: dict[NameEntry, None] = {}
        self.priorities: Counter[float] = Counter()
        #: Only a priority above this can preempt anybody.
        self.lowest = math.inf
        self.claimants: dict[NameRequest, None] = {}
        #: The holders that have a time limit, and how many names each borrower has.
        self.timed: dict[NameRequest, None] = {}
        self.loans: Counter[NameRequest] = Counter()
        #: Lists of waiting gangs that differ only in time limit and arrival, the shortest limit
        #: first.
        self.by_length: dict[Hashable, list[NameRequest]] = {}
        #: How many of the waiting gangs may borrow.
        self.borrowers = 0
        # What has changed since the last decisions.
        self.dirty: dict[Queue, None] = {}
        self.claims_changed = False
        self.claims_in_doubt = False
        #: Whether the names or waiters of any group have changed. If not, `Decider` skips looking
        #: ahead.
        self.gangs_changed = False

    # Questions

    def patience(self, waiter: NameRequest, passer: NameRequest) -> float:
        """How many passes make ``waiter`` starved, if ``passer`` is the latest to pass it."""
        if self.max_overtakes is not None:
            return self.max_overtakes
        if waiter.group is None or passer.priority < waiter.priority:
            return OVERTAKES
        most = OVERTAKES_PER_NAME * (len(waiter.candidates) - 1)
        return max(OVERTAKES, min(OVERTAKES * waiter.count, most, _MOST_OVERTAKES))

    def first_gangs(self) -> set[NameRequest]:
        """The gang that is first in each queue."""
        queues: list[Queue] = [*self.groups.values()]
        for group in self.groups.values():
            queues += (group.entries[name] for name in group.named if name in group.entries)
        return {first for queue in queues if (first := queue.first_gang()) is not None}

    def passed_by(
        self, request: NameRequest, entries: Iterable[NameEntry], *, queued: bool, only_firsts: bool
    ) -> set[NameRequest]:
        """The waiters that a grant of these entries to ``request`` passes.

        Of the gangs, only each queue's first counts with ``only_firsts``, or as rule 11 says.
        """
        passed: set[NameRequest] = set()
        if not self.by_length:  # No gang waits, so take the fast path for locks.
            for entry in entries:
                if entry.length:
                    entry.collect_before(request.order, passed, gangs=True)
            return passed
        queues: set[Queue] = set()
        for entry in entries:
            if entry.length:
                queues.add(entry)
            if entry.groups:
                queues.update(entry.groups)
        own = request.group if queued and not request.names else None
        for queue in queues:
            every_gang = not only_firsts
            if every_gang and self.max_overtakes is None:
                others = queue.length - (queue is own)
                every_gang = isinstance(queue, Group) and others <= min(
                    len(queue.entries), _LONG_QUEUE
                )
            queue.collect_before(request.order, passed, gangs=every_gang)
            if not every_gang:
                first = queue.first_gang()
                if first is not None and first.order < request.order:
                    passed.add(first)
        return passed

    def kept_for(self, entry: NameEntry, request: NameRequest) -> NameRequest | None:
        """The starved waiter that keeps ``entry`` from ``request``, if any."""
        if entry.starved or entry.groups:
            parent = request.parent
            for starved in entry.starved_before(request.order):
                if parent is None or starved.parent is parent:
                    return starved
                if not waits.waits_for(starved, parent):
                    self.deferred[starved, parent] = None
                    return starved
        return None

    def is_available(self, entry: NameEntry, request: NameRequest) -> bool:
        if entry.holders and not entry.has_room(request.uses):
            return False
        if entry.claims and entry.share_for(request) is None:
            return False
        return self.kept_for(entry, request) is None

    # Names

    def entry(self, lender: NameRequest | None, name: Name) -> NameEntry:
        entry = self.entries.get((lender, name))
        if entry is None:
            if lender is None:
                capacity = self.capacities.get(name)
            else:
                assert lender.held is not None
                capacity = lender.held[name].holders[lender].share or lender.held[name].capacity
            entry = self.entries[lender, name] = NameEntry(lender, name, capacity)
        return entry

    def forget_if_unused(self, entry: NameEntry) -> None:
        if not entry.holders and not entry.length and not entry.groups:
            del self.entries[entry.lender, entry.name]

    def join(self, group: Group, name: Name) -> None:
        entry = group.entries[name] = self.entry(None, name)
        entry.groups += (group,)
        self.recount(entry)

    def leave(self, group: Group, entry: NameEntry) -> None:
        del group.entries[entry.name]
        group.free.pop(entry, None)
        entry.groups = tuple(other for other in entry.groups if other is not group)
        self.claims_in_doubt = self.gangs_changed = True
        self.look_again(entry)
        self.forget_if_unused(entry)

    def look_again(self, entry: NameEntry) -> None:
        if not entry.holders or entry.free is not None or entry in self.reclaimable:
            if entry.length:
                self.dirty[entry] = None
            for group in entry.groups:
                self.dirty[group] = None
                self.gangs_changed = True

    def recount(self, entry: NameEntry) -> None:
        """Update `NameEntry.free`, `Group.free` and `open` after an entry's holders changed."""
        if entry.capacity is not None:
            taken = [hold.share for hold in entry.holders.values()]
            shared = taken and WHOLE not in taken
            entry.free = shares.without(entry.capacity, taken) if shared else None
        for group in entry.groups:
            self.gangs_changed = True
            if entry.has_room(group.uses):
                group.free[entry] = None
            else:
                group.free.pop(entry, None)
        if entry.length:
            if not entry.holders or entry.free is not None:
                self.open[entry] = None
            else:
                self.open.pop(entry, None)

    # Waiters

    def set_parent(self, request: NameRequest, parent: NameRequest | None) -> None:
        request.parent = parent
        if parent is not None:
            if parent.children is None:
                parent.children = {}
            parent.children[request] = None

    def enqueue(self, request: NameRequest) -> None:
        if (group := request.group) is not None:
            for name in request.names:
                group.named.setdefault(name, {})[request] = None
            if not request.fits(request.candidates):
                group.infeasible[request] = None
                return
        kind = request.kind
        for queue in request.queues:
            queue.add(request, kind)
        if group is not None:
            insort(self.by_length.setdefault(_sort(request, kind), []), request, key=_length)
            self.borrowers += request.borrows
            self.gangs_changed = True
        for entry in request.entries:
            if not entry.holders or entry.free is not None:
                self.open[entry] = None
        if request.is_starved:
            self.starve(request)

    def count_passes(self, granted: NameRequest, passed: Collection[NameRequest]) -> None:
        parent, least = (
            granted.parent,
            OVERTAKES if self.max_overtakes is None else self.max_overtakes,
        )
        for waiter in passed:
            if not waiter.is_starved and (parent is None or parent is waiter.parent):
                waiter.passes += 1
                if waiter.passes >= least and waiter.passes >= self.patience(waiter, granted):
                    self.starve(waiter)

    def starve(self, request: NameRequest) -> None:
        request.is_starved = True
        for queue in request.queues:
            queue.keep_for(request)
        self.claims_in_doubt = True

    def dequeue(self, request: NameRequest) -> None:
        if (group := request.group) is not None:
            for name in request.names:
                del group.named[name][request]
                if not group.named[name]:
                    del group.named[name]
            if request.infeasible:
                del group.infeasible[request]
                return
        self.drop_claim(request)
        kind, starved = request.kind, request.is_starved
        for queue in request.queues:
            queue.remove(request, kind, starved)
        if group is not None:
            alike = self.by_length[sort := _sort(request, kind)]
            del alike[bisect_left(alike, _length(request), key=_length)]
            if not alike:
                del self.by_length[sort]
            self.borrowers -= request.borrows
            self.gangs_changed = True
        for entry in request.entries:
            if not entry.length:
                self.open.pop(entry, None)
        if starved:
            for entry in request.candidates:
                self.look_again(entry)

    def remove(self, request: NameRequest) -> None:
        del self.requests[request.id]
        request.ended = True
        request.account.requests -= 1
        if request.parent is not None:
            assert request.parent.children is not None
            del request.parent.children[request]
        if request.held is None:
            self.dequeue(request)
            self.accounts.add_waiters(request.account, -1)
            for entry in request.entries:
                self.forget_if_unused(entry)
            return
        self.timed.pop(request, None)
        for entry in list(request.held.values()):
            self.let_go(request, entry)
        for child in request.children or ():
            if child.held is None:
                self.dequeue(child)
                self.set_parent(child, request.parent)
                self.enqueue(child)
                self.dirty.update(dict.fromkeys(child.queues))
            else:
                self.set_parent(child, request.parent)
                for waiter in child.waiting_descendants():
                    self.dirty.update(dict.fromkeys(waiter.queues))
        request.children = None

    # Holders

    def start_clock(self, request: NameRequest) -> None:
        request.ends = self.now + request.limit
        self.timed[request] = None
        self.gangs_changed = True

    def hold(
        self,
        request: NameRequest,
        entry: NameEntry,
        share: Stock,
        account: Account,
        source: NameRequest,
    ) -> None:
        assert request.held is not None
        charge = 0
        if entry.capacity is not None and entry.lender is None:
            charge = shares.fraction(share, entry.capacity)
            self.accounts.add_holding(account, charge)
        request.held[entry.name] = entry
        entry.holders[request] = Hold(share, account, charge, source)
        if source.preemptible:
            self.reclaimable[entry] = None
            self.priorities[source.priority] += 1
            self.lowest = min(self.lowest, source.priority)
            if source.creditors:
                self.loans[source] += 1
        if entry.claims:
            self.claims_in_doubt = True
        self.recount(entry)

    def let_go(self, request: NameRequest, entry: NameEntry) -> None:
        hold = self._unhold(request, entry)
        copy = self.entries.pop((request, entry.name), None) if request.lends else None
        if copy is not None:
            for heir in list(copy.holders):
                own = self._unhold(heir, copy)
                source = hold.source if hold.source.warned else own.source
                self.hold(heir, entry, own.share or hold.share, hold.account, source)
            for waiter in list(copy.waiters()):
                self.dequeue(waiter)
                waiter.entries = tuple(entry if e is copy else e for e in waiter.entries)
                self.enqueue(waiter)
                self.dirty.update(dict.fromkeys(waiter.queues))
        self.recount(entry)
        self.look_again(entry)
        self.forget_if_unused(entry)

    def _unhold(self, request: NameRequest, entry: NameEntry) -> Hold:
        assert request.held is not None
        del request.held[entry.name]
        hold = entry.holders.pop(request)
        if hold.charge:
            self.accounts.add_holding(hold.account, -hold.charge)
        if hold.source.preemptible:
            if not any(other.source.preemptible for other in entry.holders.values()):
                del self.reclaimable[entry]
            self.priorities[hold.source.priority] -= 1
            if not self.priorities[hold.source.priority]:
                del self.priorities[hold.source.priority]
                self.lowest = min(self.priorities, default=math.inf)
            if hold.source.creditors:
                self.loans[hold.source] -= 1
                if not self.loans[hold.source]:
                    del self.loans[hold.source]
        return hold

    # Claims

    def set_claim(self, request: NameRequest, claim: Claim) -> None:
        self.drop_claim(request)
        for entry in claim.entries:
            share = entry.share_for(request, claim.victims)
            assert share is not None
            self.claims_in_doubt |= bool(entry.claims)
            entry.claims[request] = share
        request.claim = claim
        self.claimants[request] = None
        self.claims_changed = self.gangs_changed = True

    def drop_claim(self, request: NameRequest) -> None:
        if request.claim is not None:
            for entry in request.claim.entries:
                del entry.claims[request]
                self.look_again(entry)
            request.claim = None
            del self.claimants[request]
            self.claims_changed = self.gangs_changed = True

    def drop_void_claims(self, claimants: Iterable[NameRequest]) -> bool:
        """Drop each claim that would not let its waiter start any more. Return whether any went."""
        before = len(self.claimants)
        for request in sorted(claimants, key=lambda request: request.order):
            assert request.claim is not None
            if not all(self._stands(request, request.claim, e) for e in request.claim.entries):
                self.drop_claim(request)
                self.dirty.update(dict.fromkeys(request.queues))
        return len(self.claimants) < before

    def _stands(self, request: NameRequest, claim: Claim, entry: NameEntry) -> bool:
        if request.group is not None and request.group not in entry.groups:
            return False
        if self.kept_for(entry, request) is not None:
            return False
        taken, share = entry.in_the_way(request, claim.victims), entry.claims[request]
        if share is WHOLE or entry.capacity is None or WHOLE in taken:
            return not taken
        return shares.covers(shares.without(entry.capacity, taken), share)


def _sort(request: NameRequest, kind: Kind) -> Hashable:
    return kind, request.group, request.names, request.priority, request.borrows


def _length(request: NameRequest) -> tuple[float, int, int]:
    return request.limit, request.order[2], request.order[3]
