"""The allocator's invariants, which its tests check after every event."""

from __future__ import annotations

from collections import Counter

from dask_gang._leases.allocator import waits
from dask_gang._leases.allocator.machine import Allocator
from dask_gang._leases.allocator.model import Queue, Request


def validate(allocator: Allocator) -> None:
    requests = set(allocator.requests.values())
    waiting = [r for r in requests if r.held is None and not r.infeasible]
    waiting.sort(key=lambda request: request.order)

    for key, entry in allocator.entries.items():
        assert key == (entry.lender, entry.name)
        assert entry.holder or entry.waiters or entry.groups, f"{entry.name!r} is unused"
        assert entry.lender is None or entry.name in (entry.lender.held or ())
        if entry.holder is not None:
            assert entry.holder in requests
            assert (entry.holder.held or {})[entry.name] is entry
        assert all(group.entries[entry.name] is entry for group in entry.groups)
        _validate_queue(allocator, entry, waiting)

    for group in allocator.groups.values():
        assert set(group.free) == {
            entry for entry in group.entries.values() if entry.holder is None
        }
        assert group.counts == Counter(waiter.count for waiter in group.waiters)
        assert all(r in requests and not r.fits(r.candidates) for r in group.infeasible)
        _validate_queue(allocator, group, waiting)

    for request in requests:
        assert request.passes <= allocator.max_overtakes
        assert request.parent is None or request.parent in requests
        assert set(request.children or ()) == {r for r in requests if r.parent is request}
        assert all(entry.holder is request for entry in (request.held or {}).values())

    assert all(starved in requests and parent in requests for starved, parent in allocator.deferred)
    deferred = dict(allocator.deferred)
    for request in waiting:
        assert request.fits(request.candidates)
        free = [
            entry
            for entry in request.candidates
            if entry.holder is None and allocator.kept_for(entry, request) is None
        ]
        assert not request.fits(free), f"{request.id} waits for names that are free"
        assert waits.find_deadlock(request) is None, f"{request.id} is deadlocked"
    allocator.deferred = deferred  # Asking who keeps a name adds to it.


def _validate_queue(allocator: Allocator, queue: Queue, waiting: list[Request]) -> None:
    assert queue.waiters == [request for request in waiting if queue in request.queues]
    assert queue.starved == [request for request in queue.waiters if allocator.is_starved(request)]
    assert queue.children == sum(request.parent is not None for request in queue.waiters)
