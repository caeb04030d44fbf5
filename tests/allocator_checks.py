"""The allocator's invariants, which its tests check after every event."""

from __future__ import annotations

import math
from collections import Counter

from dask_gang._leases.allocator import Allocator, shares, waits


def validate(allocator: Allocator) -> None:
    books = allocator.books
    requests = set(books.requests.values())
    waiting = [r for r in requests if r.held is None and not r.infeasible]
    waiting.sort(key=lambda request: request.order)
    entries = books.entries.values()

    for key, entry in books.entries.items():
        assert key == (entry.lender, entry.name)
        assert entry.holders or entry.length or entry.groups, f"{entry.name!r} is unused"
        assert entry.lender is None or entry.name in (entry.lender.held or ())
        for holder, hold in entry.holders.items():
            assert holder in requests
            assert (holder.held or {})[entry.name] is entry
            assert hold.share is not shares.WHOLE or len(entry.holders) == 1
        assert all(group.entries[entry.name] is entry for group in entry.groups)
        assert set(entry.claims) == {r for r in waiting if r.claim and entry in r.claim.entries}
        _validate_queue(books, entry, waiting)

    for group in books.groups.values():
        assert set(group.free) == {e for e in group.entries.values() if e.has_room(group.uses)}
        assert all(r in requests and not r.fits(r.candidates) for r in group.infeasible)
        named = {(name, r) for r in requests if r.group is group for name in r.names}
        assert {(name, r) for name, some in group.named.items() for r in some} == named
        _validate_queue(books, group, waiting)

    holds = [(entry, hold) for entry in entries for hold in entry.holders.values()]
    assert set(books.open) == {e for e in entries if e.length and (e.free or not e.holders)}
    assert set(books.reclaimable) == {entry for entry, hold in holds if hold.source.preemptible}
    assert books.priorities == Counter(h.source.priority for _, h in holds if h.source.preemptible)
    assert set(books.claimants) == {request for request in requests if request.claim}
    assert set(books.timed) == {r for r in requests if r.held is not None and r.ends < math.inf}
    assert books.loans == Counter(hold.source for _, hold in holds if hold.source.creditors)
    gangs = [request for request in waiting if request.group is not None]
    assert Counter(r for alike in books.by_length.values() for r in alike) == Counter(gangs)
    assert books.borrowers == sum(request.borrows for request in gangs)
    for account in books.accounts.by_name.values():
        assert account.holding == sum(hold.charge for _, hold in holds if hold.account is account)
        assert account.requests == sum(r.account is account for r in requests)
        assert account.waiting == sum(r.account is account and r.held is None for r in requests)

    for request in requests:
        assert books.max_overtakes is None or request.passes <= books.max_overtakes
        assert request.parent is None or request.parent in requests
        assert set(request.children or ()) == {r for r in requests if r.parent is request}
        assert all(request in entry.holders for entry in (request.held or {}).values())

    assert all(starved in requests and parent in requests for starved, parent in books.deferred)
    deferred = dict(books.deferred)
    for request in waiting:
        assert request.fits(request.candidates)
        free = [entry for entry in request.candidates if books.is_available(entry, request)]
        assert not request.fits(free), f"{request.id} waits for names that are free"
        assert waits.find_deadlock(request) is None, f"{request.id} is deadlocked"
    books.deferred = deferred  # Asking who keeps a name adds to it.


def _validate_queue(books, queue, waiting) -> None:
    own = [request for request in waiting if queue in request.queues]
    assert queue.length == len(own)
    lanes = {r.kind: [other for other in own if other.kind == r.kind] for r in own}
    assert {kind: lane.waiters for kind, lane in queue.lanes.items()} == lanes
    starved = [request for request in own if request.is_starved]
    heads = [some[0].order for some in queue.starved.values()]
    assert queue.kept_after in heads if heads else all(r.order < queue.kept_after for r in own)
    assert queue.starved == {
        r.account: [s for s in starved if s.account is r.account] for r in starved
    }
