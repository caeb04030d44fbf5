"""Questions on the graph of who waits for whom."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from dask_gang._leases.allocator.answers import Deadlocked, Name
from dask_gang._leases.allocator.model import NameEntry, NameRequest

_Step = tuple[str, Name, str]


def waits_for(waiter: NameRequest, parent: NameRequest) -> bool:
    """Whether ``waiter`` may be waiting for ``parent`` or one of its ancestors."""
    lineage = {parent, *parent.ancestors()}
    return any(request in lineage for request in _reach(waiter, through_starved=True))


def find_deadlock(request: NameRequest) -> Deadlocked | None:
    """The cycle that keeps ``request`` from ever being granted, if it is part of one.

    Names that are kept for starved waiters do not count, because a child ignores the starved
    waiters that would close a cycle (rule 4 of the package).
    """
    reached = set(_reach(request, through_starved=False))
    if reached.isdisjoint(request.ancestors()):
        return None
    # Assume that every waiter is stuck. Then clear those that can do without the holders that
    # have a stuck descendant, until no more can.
    stuck = {other for other in reached if other.held is None and not other.infeasible}
    while request in stuck:
        blocked = {holder for waiter in stuck for holder in waiter.ancestors()}
        cleared = {
            waiter
            for waiter in stuck
            if waiter.fits([entry for entry in waiter.candidates if _ever(entry, waiter, blocked)])
        }
        if not cleared:
            return _shortest_cycle(request, stuck)
        stuck -= cleared
    return None


def _ever(entry: NameEntry, waiter: NameRequest, blocked: set[NameRequest]) -> bool:
    """Whether the entry has room for the waiter once all but the blocked holders have left."""
    staying = [hold.share for holder, hold in entry.holders.items() if holder in blocked]
    return entry.share_beside(staying, waiter.uses) is not None


def _reach(waiter: NameRequest, *, through_starved: bool) -> Iterator[NameRequest]:
    """The waiter, and all the holders and waiters that it may be waiting for."""
    seen = {waiter}
    stack = [waiter]
    while stack:
        request = stack.pop()
        yield request
        if request.held is not None:
            others = list(request.waiting_descendants())
        elif request.infeasible:
            others = []
        else:
            others = [holder for entry in request.candidates for holder in entry.holders]
            if through_starved:
                order = request.order
                others[:0] = [
                    k for entry in request.candidates for k in entry.starved_before(order)
                ]
        for other in others:
            if other not in seen:
                seen.add(other)
                stack.append(other)


def _shortest_cycle(request: NameRequest, stuck: set[NameRequest]) -> Deadlocked | None:
    lineage = set(request.ancestors())
    seen = {request}
    paths: deque[tuple[NameRequest, tuple[_Step, ...]]] = deque([(request, ())])
    while paths:
        waiter, path = paths.popleft()
        full = (entry for entry in waiter.candidates if not entry.has_room(waiter.uses))
        for name, holder in ((entry.name, holder) for entry in full for holder in entry.holders):
            longer = (*path, (waiter.id, name, holder.id))
            if holder in lineage:
                return Deadlocked(request.id, longer)
            for other in holder.waiting_descendants():
                if other in stuck and other not in seen:
                    seen.add(other)
                    paths.append((other, longer))
    return None
