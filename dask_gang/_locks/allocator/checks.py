"""The allocator's invariants. Slow: for tests."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from dask_gang._locks.allocator import waits
from dask_gang._locks.allocator.model import Queue, Request

if TYPE_CHECKING:
    from dask_gang._locks.allocator.machine import Allocator


def validate(allocator: Allocator) -> None:
    requests = set(allocator.requests.values())
    waiting = [r for r in requests if r.held is None and not r.parked]
    waiting.sort(key=lambda request: request.order)

    for key, slot in allocator.slots.items():
        assert key == (slot.lender, slot.name)
        assert slot.holder or slot.waiters or slot.groups, f"{slot.name!r} is unused"
        assert slot.lender is None or slot.name in (slot.lender.held or ())
        if slot.holder is not None:
            assert slot.holder in requests
            assert (slot.holder.held or {})[slot.name] is slot
        assert all(group.slots[slot.name] is slot for group in slot.groups)
        _validate_queue(allocator, slot, waiting)

    for group in allocator.groups.values():
        assert set(group.free) == {slot for slot in group.slots.values() if slot.holder is None}
        assert group.counts == Counter(waiter.count for waiter in group.waiters)
        assert all(r in requests and not r.fits(r.candidates) for r in group.parked)
        _validate_queue(allocator, group, waiting)

    for request in requests:
        assert request.passes <= allocator.max_overtakes
        assert request.parent is None or request.parent in requests
        assert set(request.children or ()) == {r for r in requests if r.parent is request}
        assert all(slot.holder is request for slot in (request.held or {}).values())

    assert all(keeper in requests and parent in requests for keeper, parent in allocator.deferred)
    deferred = dict(allocator.deferred)
    for request in waiting:
        assert request.fits(request.candidates)
        free = [
            slot
            for slot in request.candidates
            if slot.holder is None and allocator.keeper_of(slot, request) is None
        ]
        assert not request.fits(free), f"{request.id} waits for names that are free"
        assert waits.find_deadlock(request) is None, f"{request.id} is deadlocked"
    allocator.deferred = deferred  # Asking who keeps a name adds to it.


def _validate_queue(allocator: Allocator, queue: Queue, waiting: list[Request]) -> None:
    assert queue.waiters == [request for request in waiting if queue in request.queues]
    assert queue.keepers == [request for request in queue.waiters if allocator.is_keeper(request)]
    assert queue.children == sum(request.parent is not None for request in queue.waiters)
