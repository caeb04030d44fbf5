"""Events in, decisions out. The rules are in the package's docstring."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator

from dask_gang._leases.allocator import waits
from dask_gang._leases.allocator.model import (
    Decision,
    Entry,
    Granted,
    Group,
    Name,
    Order,
    Placement,
    Queue,
    Request,
    Wait,
)


class Allocator:
    def __init__(self, max_overtakes: int, first_token: int = 1) -> None:
        self.max_overtakes = max_overtakes
        self.requests: dict[str, Request] = {}
        self.entries: dict[tuple[Request | None, Name], Entry] = {}
        self.groups: dict[Hashable, Group] = {}
        #: Starved waiters, each with a parent whose child gave way. Later waits may overturn that.
        self.deferred: dict[tuple[Request, Request], None] = {}
        self._tokens = itertools.count(first_token)
        self._serials = itertools.count()
        # The work of the current event: a cursor into each queue that needs another look.
        self._cursors: list[tuple[Order, int, Request, Queue]] = []
        self._scanning: set[Queue] = set()
        self._dirty: dict[Queue, None] = {}
        self._decisions: list[Decision] = []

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
    ) -> list[Decision]:
        """Ask for ``count`` (by default all) of the distinct ``names``, or of a group's names."""
        if id in self.requests:
            raise ValueError(f"request {id!r} exists already")
        count = len(names) if count is None else count
        if count < 1 or (group is None and count > len(names)) or len(set(names)) < len(names):
            raise ValueError(f"cannot take {count} of {names!r}")
        holder = None if parent is None else self._holder(parent)
        request = Request(id, (-priority, next(self._serials)), count, holder, lends, placement)
        request.most = most or count
        lenders = [ancestor for ancestor in request.ancestors() if ancestor.lends]
        if group is None:
            request.entries = tuple(self._entry(_lender_of(name, lenders), name) for name in names)
        elif names or lenders:
            raise ValueError("a request for a group can have neither names nor a lender")
        else:
            request.group = self.groups[group]

        self.requests[id] = request
        self._set_parent(request, holder)
        self._enqueue(request)
        if not request.infeasible and not self._try(request) and holder is not None:
            self._refuse_if_deadlocked(request)
        return self._settle()

    def release(self, id: str) -> list[Decision]:
        """End a request, whether it waits or holds. Its children go to its parent."""
        self._remove(self.requests[id])
        return self._settle()

    def shrink(self, id: str, names: Iterable[Name]) -> list[Decision]:
        """Let go of some of a holder's names."""
        request = self._holder(id)
        assert request.held is not None
        for entry in [request.held[name] for name in dict.fromkeys(names)]:
            self._let_go(request, entry)
        return self._settle()

    def set_group(self, key: Hashable, names: Iterable[Name]) -> list[Decision]:
        """Make a group, or change its names."""
        group = self.groups.setdefault(key, Group())
        wanted = dict.fromkeys(names)
        gone = [entry for name, entry in group.entries.items() if name not in wanted]
        for entry in gone:
            self._leave(group, entry)
            self._look_again(entry)
        for name in wanted:
            if name not in group.entries:
                entry = group.entries[name] = self._entry(None, name)
                entry.groups += (group,)
                if entry.holder is None:
                    group.free[entry] = None
        unsure = [*group.infeasible, *(group.waiters if gone else ())]
        for request in unsure:
            if request.infeasible == request.fits(request.candidates):
                self._dequeue(request)
                self._enqueue(request)
        self._dirty[group] = None
        for request in unsure:
            if request.parent is not None and not request.infeasible:
                self._refuse_if_deadlocked(request)
        return self._settle()

    def drop_group(self, key: Hashable) -> None:
        group = self.groups[key]
        if group.waiters or group.infeasible:
            raise ValueError(f"group {key!r} has waiters")
        for entry in list(group.entries.values()):
            self._leave(group, entry)
        del self.groups[key]

    # Questions

    def held(self, id: str) -> Collection[Name]:
        return self.requests[id].held or ()

    def draws_on_group(self, id: str) -> bool:
        return self.requests[id].group is not None

    def waiters_for(self, id: str) -> Iterator[str]:
        """Those that wait for one of this holder's names, some of them more than once."""
        for entry in (self.requests[id].held or {}).values():
            for queue in entry.queues:
                yield from (waiter.id for waiter in queue.waiters)

    def unwanted(self, id: str, names: Iterable[Name]) -> list[Name]:
        """Those of the names that nobody waits for, and that are free or held by this holder."""
        request = self.requests[id]
        entries = ((name, self.entries.get((None, name))) for name in names)
        return [n for n, e in entries if not e or (e.holder in (None, request) and not e.demand())]

    def waiters(self) -> list[str]:
        waiting = [request for request in self.requests.values() if request.held is None]
        return [request.id for request in sorted(waiting, key=lambda request: request.order)]

    def explain(self, id: str, most: int = 3) -> Wait:
        request = self.requests[id]
        held: list[tuple[Name, str]] = []
        kept: list[tuple[Name, str]] = []
        for entry in () if request.infeasible else request.candidates:
            if entry.holder is not None:
                held.append((entry.name, entry.holder.id))
            elif (starved := self.kept_for(entry, request)) is not None:
                kept.append((entry.name, starved.id))
            if len(held) + len(kept) == most:
                break
        return Wait(request.infeasible, tuple(held), tuple(kept))

    def kept_for(self, entry: Entry, request: Request) -> Request | None:
        """The waiter that keeps ``entry`` from ``request``, if any."""
        if entry.starved or entry.groups:
            parent = request.parent
            for starved in entry.starved_before(request.order):
                if parent is None or starved.parent is parent:
                    return starved
                if not waits.waits_for(starved, parent):
                    self.deferred[starved, parent] = None
                    return starved
        return None

    def is_starved(self, request: Request) -> bool:
        return request.passes >= self.max_overtakes

    # Bookkeeping

    def _holder(self, id: str) -> Request:
        request = self.requests[id]
        if request.held is None:
            raise ValueError(f"request {id!r} holds nothing")
        return request

    def _entry(self, lender: Request | None, name: Name) -> Entry:
        entry = self.entries.get((lender, name))
        if entry is None:
            entry = self.entries[lender, name] = Entry(lender, name)
        return entry

    def _forget_if_unused(self, entry: Entry) -> None:
        if entry.holder is None and not entry.waiters and not entry.groups:
            del self.entries[entry.lender, entry.name]

    def _leave(self, group: Group, entry: Entry) -> None:
        del group.entries[entry.name]
        group.free.pop(entry, None)
        entry.groups = tuple(other for other in entry.groups if other is not group)
        self._forget_if_unused(entry)

    def _look_again(self, entry: Entry) -> None:
        if entry.holder is None:
            self._dirty[entry] = None
            for group in entry.groups:
                self._dirty[group] = None

    def _set_parent(self, request: Request, parent: Request | None) -> None:
        request.parent = parent
        if parent is not None:
            if parent.children is None:
                parent.children = {}
            parent.children[request] = None

    def _enqueue(self, request: Request) -> None:
        if request.group is not None and not request.fits(request.candidates):
            request.group.infeasible[request] = None
            return
        starved = self.is_starved(request)
        for queue in request.queues:
            queue.add(request)
            if starved:
                queue.keep_for(request)

    def _dequeue(self, request: Request) -> None:
        if request.group is not None and request.infeasible:
            del request.group.infeasible[request]
            return
        starved = self.is_starved(request)
        for queue in request.queues:
            queue.remove(request, starved)
        if starved:
            for entry in request.candidates:
                self._look_again(entry)

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        if request.parent is not None:
            assert request.parent.children is not None
            del request.parent.children[request]
        if request.held is None:
            self._dequeue(request)
            for entry in request.entries:
                self._forget_if_unused(entry)
            return
        for entry in list(request.held.values()):
            self._let_go(request, entry)
        for child in request.children or ():
            if child.held is None:
                self._dequeue(child)
                self._set_parent(child, request.parent)
                self._enqueue(child)
                self._dirty.update(dict.fromkeys(child.queues))
            else:
                self._set_parent(child, request.parent)
                for waiter in child.waiting_descendants():
                    self._dirty.update(dict.fromkeys(waiter.queues))
        request.children = None

    def _let_go(self, request: Request, entry: Entry) -> None:
        assert request.held is not None
        del request.held[entry.name]
        entry.holder = None
        copy = self.entries.pop((request, entry.name), None) if request.lends else None
        if copy is not None:
            for waiter in list(copy.waiters):
                self._dequeue(waiter)
                waiter.entries = tuple(
                    entry if other is copy else other for other in waiter.entries
                )
                self._enqueue(waiter)
            if (heir := copy.holder) is not None:
                assert heir.held is not None
                heir.held[entry.name] = entry
                entry.holder = heir
                return
        for group in entry.groups:
            group.free[entry] = None
        self._look_again(entry)
        self._forget_if_unused(entry)

    # Deciding

    def _refuse_if_deadlocked(self, request: Request) -> None:
        if (deadlock := waits.find_deadlock(request)) is not None:
            self._decisions.append(deadlock)
            self._remove(request)

    def _try(self, request: Request) -> bool:
        """Grant ``request`` if it can be."""
        candidates = request.entries if request.group is None else request.group.free
        spare = len(candidates) - request.count
        free = []
        for entry in candidates:
            if spare < 0:
                return False
            if entry.holder is None and self.kept_for(entry, request) is None:
                free.append(entry)
            else:
                spare -= 1
        if not request.fits(free):
            return False
        count = min(request.most, len(free))
        while request.placement and not request.placement.fits([e.name for e in free], count):
            count -= 1
        if len(free) > count:
            free.sort(key=Entry.demand)
            if request.placement is not None:
                by_name = {entry.name: entry for entry in free}
                free = [by_name[n] for n in request.placement.choose(list(by_name), count)]
        self._grant(request, free[:count])
        return True

    def _grant(self, request: Request, entries: list[Entry]) -> None:
        for entry in entries:
            entry.holder = request
            for group in entry.groups:
                del group.free[entry]
        self._dequeue(request)
        request.held = {entry.name: entry for entry in entries}
        for entry in request.entries:
            self._forget_if_unused(entry)
        request.entries, request.group, request.placement = (), None, None
        self._decisions.append(Granted(request.id, tuple(request.held), next(self._tokens)))

        queues = {queue for entry in entries for queue in entry.queues if queue.waiters}
        for waiter in {waiter for queue in queues for waiter in queue.before(request.order)}:
            if request.parent in (None, waiter.parent) and not self.is_starved(waiter):
                waiter.passes += 1
                if self.is_starved(waiter):
                    for queue in waiter.queues:
                        queue.keep_for(waiter)

    def _settle(self) -> list[Decision]:
        """Make every grant that has become possible, and return the event's decisions."""
        while self._dirty or self._overturn_deferrals():
            self._scan()
        decisions, self._decisions = self._decisions, []
        return decisions

    def _scan(self) -> None:
        """Go through the waiters of all dirty queues, in their common order."""
        self._open_cursors(None)
        last = None
        while self._cursors:
            order, _, request, queue = heapq.heappop(self._cursors)
            self._scanning.discard(queue)
            if not queue.has_room():
                continue
            if request is not last and request.held is None:
                last = request
                if self._try(request):
                    # What was kept for it matters only to those behind it.
                    self._open_cursors(order)
            if request.held is not None or queue.children or not self.is_starved(request):
                self._advance(queue, order)

    def _open_cursors(self, order: Order | None) -> None:
        dirty, self._dirty = self._dirty, {}
        for queue in dirty:
            self._advance(queue, order)

    def _advance(self, queue: Queue, order: Order | None) -> None:
        if queue not in self._scanning and queue.has_room():
            request = queue.after(order)
            if request is not None:
                self._scanning.add(queue)
                heapq.heappush(self._cursors, (request.order, next(self._serials), request, queue))

    def _overturn_deferrals(self) -> bool:
        for starved, parent in list(self.deferred):
            live = self.requests.get(starved.id) is starved and starved.held is None
            if not live or not parent.children:
                del self.deferred[starved, parent]
            elif waits.waits_for(starved, parent):
                del self.deferred[starved, parent]
                for entry in starved.candidates:
                    self._look_again(entry)
        return bool(self._dirty)


def _lender_of(name: Name, lenders: list[Request]) -> Request | None:
    for lender in lenders:
        if name in (lender.held or ()):
            return lender
    return None
