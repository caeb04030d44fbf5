"""When a waiter can start, if every holder stays until its time limit.

A time of infinity is unknown. Minus infinity means that the waiter depends on no limit: there is
room already, or it can be made by preemption.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter, itemgetter

from dask_gang._leases.allocator import victims
from dask_gang._leases.allocator.model import NameEntry, NameRequest
from dask_gang._leases.allocator.shares import WHOLE, Stock

#: A holder's stay on a name: when it ends, and the share that it takes.
Stay = tuple[float, Stock]
#: To stay quick, a forecast stops after this many waiters, or after this many names.
_MOST_WAITERS, _MOST_LOOKS = 100, 10_000


class Outlook:
    """The start of one waiter, if nobody else gets a name before it."""

    def __init__(
        self, waiter: NameRequest, may_preempt: bool, *, stated_only: bool = False
    ) -> None:
        self.waiter = waiter
        self._gone = victims.eligible(waiter, waiter.candidates) if may_preempt else set()
        self._opens = _opening_times(waiter, self._gone, stated_only)
        self.start = _start(waiter, self._opens)

    def ready(self) -> dict[NameEntry, None]:
        """The names that have room for the waiter at its start."""
        return {entry: None for entry, time in self._opens.items() if time <= self.start}

    def has_room_beside(self, entry: NameEntry, share: Stock) -> bool:
        """Whether the name would still have room at the start, with one more holder."""
        taken = [other for ends, other in _stays(entry, self._gone) if ends > self.start]
        return entry.share_beside([*taken, share], self.waiter.uses) is not None


def forecast(waiters: Iterable[NameRequest], now: float, notice: float) -> dict[str, float]:
    """The known starts of the first waiters, if they go in order and each stays for its limit.

    A holder that is preempted is taken to stay for ``notice`` seconds.
    """
    starts, looks = {}, 0
    planned: dict[NameEntry, list[Stay]] = {}
    kept_until: dict[NameEntry, float] = {}
    for waiter in heapq.nsmallest(_MOST_WAITERS, waiters, key=attrgetter("order")):
        if looks >= _MOST_LOOKS:
            break
        entries = waiter.candidates
        looks += len(entries)
        gone = victims.eligible(waiter, entries)
        stays, opens = {}, {}
        for entry in entries:
            stays[entry] = planned.get(entry, []) + [
                (min(holder.ends, now + notice) if hold.source in gone else holder.ends, hold.share)
                for holder, hold in entry.holders.items()
            ]
            opens[entry] = max(_opens(entry, waiter, stays[entry]), kept_until.get(entry, now))
        start = _start(waiter, opens)
        kept_until.update({entry: max(start, kept_until.get(entry, now)) for entry in entries})
        if start < math.inf:
            starts[waiter.id] = start
            ready = [entry for entry in entries if opens[entry] <= start]
            for entry in waiter.choose(ready, waiter.size_among(ready)):
                taken = [share for ends, share in stays[entry] if ends > start]
                share = entry.share_beside(taken, waiter.uses) or WHOLE
                planned.setdefault(entry, []).append((start + waiter.limit, share))
    return starts


def _stays(
    entry: NameEntry, gone: Collection[NameRequest], stated_only: bool = False
) -> list[Stay]:
    return [
        (holder.ends if holder.is_stated or not stated_only else math.inf, hold.share)
        for holder, hold in entry.holders.items()
        if hold.source not in gone
    ]


def _opening_times(
    waiter: NameRequest, gone: Collection[NameRequest], stated_only: bool
) -> dict[NameEntry, float]:
    if waiter.uses is not None:
        return {e: _opens(e, waiter, _stays(e, gone, stated_only)) for e in waiter.candidates}
    # The same as above for whole names, inlined because it runs at almost every event.
    times = dict.fromkeys(waiter.candidates, -math.inf)
    for entry in times:
        for holder, hold in entry.holders.items():
            if hold.source not in gone:
                ends = holder.ends if holder.is_stated or not stated_only else math.inf
                if ends > times[entry]:
                    times[entry] = ends
    return times


def _opens(entry: NameEntry, waiter: NameRequest, stays: list[Stay]) -> float:
    """When enough of these stays have ended for the name to have room for the waiter."""
    stays = sorted(stays, key=itemgetter(0))
    taken: list[Stock] = []
    for ends, share in reversed(stays):
        taken.append(share)
        if entry.share_beside(taken, waiter.uses) is None:
            return ends
    return -math.inf


def _start(waiter: NameRequest, opens: Mapping[NameEntry, float]) -> float:
    entries = sorted(opens, key=opens.__getitem__)
    for count in range(waiter.count, len(entries) + 1):
        if waiter.fits(entries[:count]):
            return opens[entries[count - 1]]
    return math.inf
