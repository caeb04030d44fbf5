"""Questions on the graph of who waits for whom."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from dask_gang._locks.allocator.model import Deadlocked, Name, Request

_Step = tuple[str, Name, str]


def waits_for(waiter: Request, parent: Request) -> bool:
    """Whether ``waiter`` may be waiting for ``parent`` or one of its ancestors."""
    lineage = {parent, *parent.ancestors()}
    return any(request in lineage for request in _reach(waiter, through_keepers=True))


def find_deadlock(request: Request) -> Deadlocked | None:
    """The cycle that keeps ``request`` from ever being granted, if it is part of one.

    Keeping plays no part, because a child ignores the keepers that would close a cycle.
    """
    reached = set(_reach(request, through_keepers=False))
    if reached.isdisjoint(request.ancestors()):
        return None
    # Assume that every waiter is stuck. Then clear those that can do without the holders that
    # have a stuck descendant, until no more can.
    stuck = {other for other in reached if other.held is None and not other.parked}
    while request in stuck:
        blocked = {holder for waiter in stuck for holder in waiter.ancestors()}
        cleared = {
            waiter
            for waiter in stuck
            if waiter.fits([slot for slot in waiter.candidates if slot.holder not in blocked])
        }
        if not cleared:
            return _shortest_cycle(request, stuck)
        stuck -= cleared
    return None


def _reach(waiter: Request, *, through_keepers: bool) -> Iterator[Request]:
    """The waiter, and all the holders and waiters that it may be waiting for."""
    seen = {waiter}
    stack = [waiter]
    while stack:
        request = stack.pop()
        yield request
        if request.held is not None:
            others = list(request.waiting_descendants())
        elif request.parked:
            others = []
        else:
            others = [slot.holder for slot in request.candidates if slot.holder is not None]
            if through_keepers:
                order = request.order
                others[:0] = [k for slot in request.candidates for k in slot.keepers_before(order)]
        for other in others:
            if other not in seen:
                seen.add(other)
                stack.append(other)


def _shortest_cycle(request: Request, stuck: set[Request]) -> Deadlocked | None:
    lineage = set(request.ancestors())
    seen = {request}
    paths: deque[tuple[Request, tuple[_Step, ...]]] = deque([(request, ())])
    while paths:
        waiter, path = paths.popleft()
        for slot in waiter.candidates:
            if slot.holder is None:
                continue
            longer = (*path, (waiter.id, slot.name, slot.holder.id))
            if slot.holder in lineage:
                return Deadlocked(request.id, longer)
            for other in slot.holder.waiting_descendants():
                if other in stuck and other not in seen:
                    seen.add(other)
                    paths.append((other, longer))
    return None
