"""Goes through the waiters that may have gained from an event, and grants or claims for each.

The package's docstring has the rules and defines the terms. A waiter is *urgent* if its priority is
above that of some preemptible holder.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Container

from dask_gang._leases.allocator import shares, victims, waits
from dask_gang._leases.allocator.answers import Decision, Granted, Preempted, Spared
from dask_gang._leases.allocator.backfill import Backfill
from dask_gang._leases.allocator.books import Books
from dask_gang._leases.allocator.model import ANY_PARENT, Group, Lane, NameEntry, NameRequest, Order
from dask_gang._leases.allocator.shares import WHOLE
from dask_gang._leases.allocator.timetable import Outlook


class Decider:
    def __init__(self, books: Books, first_token: int) -> None:
        self.books = books
        self.warned: dict[NameRequest, None] = {}
        self._tokens = itertools.count(first_token)
        self._serials = itertools.count()
        # The state of the current event: a heap with a cursor into each lane that is to be scanned.
        self._cursors: list[tuple[Order, int, NameRequest, Lane]] = []
        self._scanning: dict[Lane, NameRequest] = {}
        self._decisions: list[Decision] = []
        self._may_backfill = False

    def admit(self, request: NameRequest) -> None:
        """Grant a new request, or queue it."""
        books = self.books
        reordered = self._rank()
        # Most requests are granted without queuing. But if fair order has changed, others may be
        # first.
        if not reordered and (entries := self._pick(request)):
            self._grant(request, entries, queued=False)
            return
        books.enqueue(request)
        if request.parent is not None and not request.infeasible:
            self.refuse_if_deadlocked(request)
        if not request.ended and not request.infeasible and (reordered or self._urgent(request)):
            books.dirty.update(dict.fromkeys(request.queues))

    def refuse_if_deadlocked(self, request: NameRequest) -> None:
        if (deadlock := waits.find_deadlock(request)) is not None:
            self._decisions.append(deadlock)
            self.books.remove(request)

    def settle(self) -> list[Decision]:
        """Make every grant and claim that has become possible, and return the event's decisions."""
        books = self.books
        self._review()
        while books.dirty or self._review_children() or (self._may_backfill and self._backfill()):
            self._scan()
        if books.claims_changed:
            self._tell_victims()
        decisions, self._decisions = self._decisions, []
        return decisions

    # One waiter

    def _serve(self, request: NameRequest) -> bool:
        """Grant a waiter, or make or reduce its claim. Return whether anything changed."""
        if entries := self._pick(request):
            self._grant(request, entries, queued=True)
            return True
        return self._urgent(request) and self._claim(request)

    def _pick(self, request: NameRequest) -> list[NameEntry]:
        """The entries that the request would get now, or none if it cannot be granted."""
        is_available = self.books.is_available
        candidates = self._perhaps_free(request)
        spare = len(candidates) - request.count
        free = []
        for entry in candidates:
            if spare < 0:
                return []
            if is_available(entry, request):
                free.append(entry)
            else:
                spare -= 1
        if not request.fits(free):
            return []
        return free if len(free) == request.count else _best(request, free)

    def _perhaps_free(self, request: NameRequest) -> Collection[NameEntry]:
        return request.entries if request.group is None or request.names else request.group.free

    def _grant(
        self, request: NameRequest, entries: list[NameEntry], *, queued: bool, fills: bool = False
    ) -> None:
        books = self.books
        owes_all = (
            request.borrows
            and books.max_overtakes is None
            and (not fills or bool(request.creditors))
        )
        passed = books.passed_by(request, entries, queued=queued, only_firsts=fills or owes_all)
        if owes_all:
            # A borrower gives the names back, which serves a waiter better than counting a pass.
            request.creditors = {*request.creditors, *(w for w in passed if w.group is not None)}
            passed.difference_update(request.creditors)
        if request.limit < math.inf:
            books.start_clock(request)
        request.held = {}
        for entry in entries:
            share = WHOLE if request.uses is None else entry.share_for(request)
            assert share is not None
            books.hold(request, entry, share, request.account, request)
        if queued:
            books.dequeue(request)
        books.accounts.add_waiters(request.account, -1)
        for entry in request.entries:
            books.forget_if_unused(entry)
        request.entries, request.names, request.group, request.placement = (), (), None, None
        self._decisions.append(Granted(request.id, tuple(request.held), next(self._tokens)))
        if passed:
            books.count_passes(request, passed)

    def _urgent(self, request: NameRequest) -> bool:
        return -request.order[0] > self.books.lowest

    def _claim(self, request: NameRequest) -> bool:
        books, old = self.books, request.claim
        entries = dict.fromkeys(self._perhaps_free(request))
        if old is None:
            if request.group is not None and not request.names:
                entries.update((e, None) for e in books.reclaimable if request.group in e.groups)
        elif len(old.victims) == 1:
            return False
        else:
            # With what has come free meanwhile, the request may need fewer victims.
            if request.group is not None and not request.names:
                held = (e for victim in old.victims for e in (victim.held or {}).values())
                entries.update((e, None) for e in held if request.group in e.groups)
            entries = dict.fromkeys([*old.entries, *(e for e in entries if not e.claims)])
        usable = [entry for entry in entries if books.kept_for(entry, request) is None]
        among = victims.eligible(request, usable) if old is None else old.victims
        claim = victims.plan(request, usable, among)
        if claim is None or (old is not None and len(claim.victims) == len(old.victims)):
            return False
        books.set_claim(request, claim)
        return True

    # All waiters

    def _scan(self) -> None:
        """Go through the waiters of all dirty queues, in their common order."""
        self._open_cursors(None)
        last = None
        while self._cursors:
            order, _, request, lane = heapq.heappop(self._cursors)
            if self._scanning.get(lane) is not request:
                continue  # This heap item is stale: the lane's cursor was moved since.
            del self._scanning[lane]
            if request is not last and request.held is None:
                if not self._may_gain(lane, request):
                    continue
                last = request
                if self._serve(request):
                    if self._review():
                        self.books.dirty[lane.queue] = None
                        return self._close_cursors()
                    # The names that were kept for this request can only help the waiters behind it.
                    self._open_cursors(order)
            if request.held is not None or request.claim or not self._is_spent(lane, request):
                self._advance(lane, order)

    def _open_cursors(self, order: Order | None) -> None:
        dirty, self.books.dirty = self.books.dirty, {}
        for queue in dirty:
            for lane in queue.lanes.values():
                self._advance(lane, order)

    def _close_cursors(self) -> None:
        self.books.dirty.update((cursor[3].queue, None) for cursor in self._cursors)
        self._cursors.clear()
        self._scanning.clear()

    def _advance(self, lane: Lane, order: Order | None) -> None:
        """Put the lane's cursor on the first waiter behind ``order`` that may gain."""
        index = 0 if order is None else lane.index_after(order)
        if index == len(lane.waiters):
            return
        first = lane.waiters[index]
        if first.entries and lane.kind.parent is None and not self._urgent(first):
            request = lane.first_with_a_chance(index, self.books.open)
        else:
            request = first if self._may_gain(lane, first) else None
        if request is not None and self._scanning.get(lane) is not request:
            self._scanning[lane] = request
            heapq.heappush(self._cursors, (request.order, next(self._serials), request, lane))

    def _may_gain(self, lane: Lane, request: NameRequest) -> bool:
        """A quick test: False if neither this waiter nor any behind it in the lane can gain."""
        books, queue, urgent = self.books, lane.queue, self._urgent(request)
        if isinstance(queue, Group):
            free = len(queue.free)
        else:
            assert isinstance(queue, NameEntry)
            if not queue.has_room(request.uses) and not (urgent and queue in books.reclaimable):
                return False
            free = len(books.open)
        if request.count > free + (len(books.reclaimable) if urgent else 0):
            return False
        return bool(lane.kind.parent or not queue.keeps_from(request.order))

    def _is_spent(self, lane: Lane, request: NameRequest) -> bool:
        """Whether the rest of the lane can be skipped, after ``request`` was tried in vain."""
        books, queue = self.books, lane.queue
        if lane.kind.parent is ANY_PARENT:
            return False
        if not isinstance(queue, NameEntry) or not self._within_reach([queue], request):
            return True
        # The later waiters want other names too. Counting the names within reach costs a look at
        # each, so do it only after that many misses.
        lane.misses += 1
        others = books.reclaimable if self._urgent(request) else {}
        if lane.misses < len(books.open) + len(others):
            return False
        lane.misses = 0
        return self._within_reach(books.open | others, request) < request.count

    def _within_reach(self, entries: Collection[NameEntry], request: NameRequest) -> int:
        gone = victims.eligible(request, entries) if self._urgent(request) else ()
        return sum(
            entry.share_for(request, gone) is not None and not self.books.kept_for(entry, request)
            for entry in entries
        )

    # Looking ahead

    def _look_ahead(self) -> bool:
        """Starve first gangs whose start is promised, and claim borrowed names (rules 11, 14).

        Return whether a claim was made or reduced.
        """
        books = self.books
        books.gangs_changed, self._may_backfill = False, bool(books.timed or books.borrowers)
        if not (books.timed or books.loans):
            return False
        waiters = books.first_gangs()
        if books.timed and books.max_overtakes is None:
            for first in waiters:
                if not first.is_starved:
                    outlook = Outlook(first, bool(books.reclaimable), stated_only=True)
                    if math.isfinite(outlook.start):
                        books.starve(first)
        if not books.loans:
            return False
        creditors = {creditor for loan in books.loans for creditor in loan.creditors}
        waiters.update(c for c in creditors if c.held is None and not (c.ended or c.infeasible))
        waiters.update(books.claimants)
        return any(map(self._recall, sorted(waiters, key=lambda waiter: waiter.order)))

    def _recall(self, waiter: NameRequest) -> bool:
        if waiter.claim is None:
            owed = sum(count for loan, count in self.books.loans.items() if loan.owes(waiter))
            is_short = len(self._perhaps_free(waiter)) + owed < waiter.count
            if not owed or (is_short and not self._urgent(waiter)):
                return False
        return not self._pick(waiter) and self._claim(waiter)

    def _backfill(self) -> bool:
        """Grant one gang names that are kept for another. Return whether there was such a gang."""
        if (gap := Backfill(self.books).find()) is None:
            self._may_backfill = False
            return False
        request, borrowed = gap.request, gap.borrowed
        entries = _best(request, gap.entries, last=borrowed)
        request.creditors = {borrowed[entry] for entry in entries if entry in borrowed}
        self._grant(request, entries, queued=True, fills=True)
        self._review()
        return True

    # What an event may have overturned

    def _rank(self) -> bool:
        books = self.books
        if not books.accounts.rank():
            return False
        # Only requests that draw on a group have accounts.
        for entry in books.open | books.reclaimable:
            if entry.groups:
                books.look_again(entry)
        books.dirty.update(dict.fromkeys(books.groups.values()))
        books.claims_in_doubt = books.gangs_changed = True
        return True

    def _review(self) -> bool:
        """Bring the order and the claims up to date. Return whether earlier waiters may gain."""
        books, changed = self.books, self._rank()
        while books.claims_in_doubt or books.gangs_changed:
            if books.claims_in_doubt:
                changed |= bool(books.claimants) and books.drop_void_claims(books.claimants)
                books.claims_in_doubt = False
            else:
                changed |= self._look_ahead()
        return changed

    def _review_children(self) -> bool:
        """Check again whom children have to give way to (rule 4). Return whether any may gain."""
        books = self.books
        if books.claimants:
            books.drop_void_claims([request for request in books.claimants if request.parent])
        for starved, parent in list(books.deferred):
            if starved.ended or starved.held is not None or not parent.children:
                del books.deferred[starved, parent]
            elif waits.waits_for(starved, parent):
                del books.deferred[starved, parent]
                for entry in starved.candidates:
                    books.look_again(entry)
        if books.gangs_changed:
            self._review()
        return bool(books.dirty)

    def _tell_victims(self) -> None:
        """Add `Preempted` and `Spared` for the event's net changes only, to warn nobody in vain."""
        self.books.claims_changed = False
        claims = (request.claim for request in self.books.claimants)
        now = {victim for claim in claims if claim for victim in claim.victims if not victim.ended}
        for victim in sorted(now ^ self.warned.keys(), key=lambda victim: victim.order[3]):
            if victim in now:
                self.warned[victim], victim.warned = None, True
                self._decisions.append(Preempted(victim.id))
            else:
                del self.warned[victim]
                if not victim.ended:
                    victim.warned = False
                    self._decisions.append(Spared(victim.id))


def _best(
    request: NameRequest, entries: list[NameEntry], last: Container[NameEntry] = ()
) -> list[NameEntry]:
    """The entries that a request takes, out of enough that fit. Those in ``last`` go last."""
    count = request.size_among(entries)
    if len(entries) > count:
        entries.sort(key=lambda entry: _merit(entry, request))
        if last:
            entries.sort(key=last.__contains__)
    return request.choose(entries, count)


def _merit(entry: NameEntry, request: NameRequest) -> tuple[bool, int, int]:
    """The sort key of entries: first the unclaimed, then the fullest, then the least wanted."""
    claimed = len(entry.claims) > (request in entry.claims)
    if entry.free is None or entry.capacity is None or request.uses is None:
        return claimed, shares.ONE + 1, entry.demand()
    left = {resource: entry.free[resource] for resource, _ in request.uses}
    return claimed, shares.fraction(left, entry.capacity), entry.demand()
