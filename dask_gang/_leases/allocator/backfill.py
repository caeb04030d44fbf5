"""Finds a later gang that can use names which are kept for an earlier one, without delaying it.

See rules 13 and 14 of the package. A name's *keepers* are the starved waiters for which it is kept.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dask_gang._leases.allocator.books import Books
from dask_gang._leases.allocator.model import NameEntry, NameRequest
from dask_gang._leases.allocator.timetable import Outlook

#: At most this many entries of `Books.by_length` are tried, the oldest first. Gangs that name their
#: workers may each have their own entry, and must not make every event slow.
_MOST_SORTS = 128

#: The first two starved waiters for which a name is kept.
_Keepers = tuple[NameRequest, ...]


class Gap(NamedTuple):
    """The names that a gang may backfill on."""

    request: NameRequest
    entries: list[NameEntry]
    #: The entries that the gang would only borrow, each with the waiter that lends it.
    borrowed: dict[NameEntry, NameRequest]


class Backfill:
    """One search for a gang that can backfill. Its caches are valid until `Books` changes."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._outlooks: dict[NameRequest, Outlook] = {}
        self._rooms: dict[Hashable, dict[_Keepers, list[NameEntry]]] = {}

    def find(self) -> Gap | None:
        for request in sorted(self._candidates(), key=_shortest_first):
            if (gap := self._gap(request)) is not None:
                return gap
        return None

    def _candidates(self) -> Iterator[NameRequest]:
        books = self._books
        for alike in itertools.islice(books.by_length.values(), _MOST_SORTS):
            request = alike[0]
            assert request.group is not None
            if request.count <= len(request.group.free) and (books.timed or request.borrows):
                yield request

    def _gap(self, request: NameRequest) -> Gap | None:
        harmless: list[NameEntry] = []
        borrowed: dict[NameEntry, NameRequest] = {}
        ready: dict[NameRequest, dict[NameEntry, None]] = {}
        for keepers, entries in self._room(request).items():
            if self._books.claimants:
                entries = [entry for entry in entries if entry.share_for(request) is not None]
            keepers = tuple(keeper for keeper in keepers if keeper.order < request.order)
            if not keepers:
                harmless += entries
            elif (keeper := keepers[0]).group is not None:  # Nobody backfills ahead of a lock.
                outlook = self._promise(keeper)
                if outlook is not None and self._books.now + request.limit <= outlook.start:
                    harmless += entries
                    continue
                if outlook is not None and len(keepers) == 1:
                    if keeper not in ready:
                        ready[keeper] = outlook.ready()
                    harmless += _spare(request, entries, outlook, ready[keeper])
                if request.borrows:
                    borrowed.update(dict.fromkeys(entries, keeper))
        if request.fits(harmless):
            return Gap(request, harmless, {})
        for entry in harmless:
            borrowed.pop(entry, None)
        entries = [*harmless, *borrowed]
        return Gap(request, entries, borrowed) if request.fits(entries) else None

    def _room(self, request: NameRequest) -> dict[_Keepers, list[NameEntry]]:
        """The names that have room for a gang, grouped by their keepers."""
        assert request.group is not None
        key, free = (request.group, request.names), request.group.free
        if key not in self._rooms:
            room = self._rooms[key] = {}
            entries = [e for e in request.entries if e in free] if request.names else list(free)
            # Names that nobody asks for by name have the keepers of their groups.
            known: dict[object, _Keepers] = {}
            for entry in entries if len(entries) >= request.count else ():
                queues = entry if entry.starved else entry.groups
                if queues not in known:
                    known[queues] = entry.first_starved(2)
                room.setdefault(known[queues], []).append(entry)
        return self._rooms[key]

    def _promise(self, keeper: NameRequest) -> Outlook | None:
        """The keeper's `Outlook`, or None if time limits do not tell when it starts."""
        if not self._books.timed:
            return None
        if keeper not in self._outlooks:
            self._outlooks[keeper] = Outlook(keeper, bool(self._books.reclaimable))
        return outlook if math.isfinite((outlook := self._outlooks[keeper]).start) else None


def _spare(
    request: NameRequest, entries: list[NameEntry], outlook: Outlook, ready: dict[NameEntry, None]
) -> Iterator[NameEntry]:
    """Yield the entries that the keeper can do without at its start, and update ``ready``."""
    keeper = outlook.waiter
    for entry in entries:
        if request.uses is not None:
            share = entry.share_for(request)
            assert share is not None
            if entry not in ready or outlook.has_room_beside(entry, share):
                yield entry
                continue
        if len(ready) > keeper.count:
            del ready[entry]
            if keeper.fits(ready):
                yield entry
            else:
                ready[entry] = None
        elif request.uses is None:
            return


def _shortest_first(request: NameRequest) -> tuple[object, ...]:
    priority, standing, *arrival = request.order
    return priority, standing, request.limit, arrival
