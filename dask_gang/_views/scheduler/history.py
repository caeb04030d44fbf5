"""Remembers which lease was on which workers when, up to a bound."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from distributed import Scheduler

from dask_gang._leases.lease import Lease
from dask_gang._views.model import Span

#: The length of the queue is sampled at this many times.
_STEPS = 600
#: After a normal end, draining gets a bar only if it lasts for more than this many seconds.
_BRIEF_DRAIN = 1


class History:
    """Keeps spans on the monotonic clock. A wait that got nothing is a span with no workers.

    Locks on names other than workers are left out, because they have no row and come in floods.
    """

    def __init__(self, scheduler: Scheduler, size: int) -> None:
        self._scheduler = scheduler
        self._size = size
        #: The name of each worker that is present or may have a span.
        self._names: dict[str, str] = {}
        self._waiting: dict[Lease, float] = {}
        self._open: dict[Lease, Span] = {}
        #: In the order of their ends.
        self._past: deque[Span] = deque()
        #: The past spans count against `_size` once for each of their workers.
        self._weight = 0
        self._forgot = False
        self._numbers = itertools.count()
        self._prune_at = 1000
        for address in scheduler.workers:
            self.note_worker(address)

    def note_worker(self, address: str) -> None:
        if (worker := self._scheduler.workers.get(address)) is not None:
            self._names[address] = str(worker.name)
        if len(self._names) > self._prune_at:
            self._names = self._names_for([*self._past, *self._open.values()])
            self._prune_at = 2 * len(self._names) + 1000

    def requested(self, lease: Lease) -> None:
        if lease.on_workers or not self._names.keys().isdisjoint(lease.names):
            self._waiting[lease] = lease.since

    def granted(self, lease: Lease) -> None:
        asked = self._waiting.pop(lease, None)
        if asked is None:
            return
        workers = tuple(name for name in lease.names if name in self._names)
        if workers:
            self._open[lease] = self._span(lease, "held", workers, asked, lease.since)

    def ended(self, lease: Lease) -> None:
        if (span := self._open.pop(lease, None)) is not None:
            now = time.monotonic()
            self._keep(replace(span, end=now, error=lease.problem and lease.problem[1]))
            if busy := tuple(
                address for address in span.workers if address in lease.life.occupants
            ):
                self._open[lease] = replace(
                    span, state="draining", workers=busy, start=now, waited=0
                )
        elif (asked := self._waiting.pop(lease, None)) is not None:
            now = time.monotonic()
            if now - asked > 0.01:  # Otherwise a caller who polls would fill the history.
                self._keep(replace(self._span(lease, "waiting", (), asked, now), end=now))

    def vacated(self, lease: Lease) -> None:
        if (span := self._open.pop(lease, None)) is None:
            return
        now = time.monotonic()
        free = tuple(address for address in span.workers if address not in lease.life.occupants)
        if free and (lease.life.aborted or now - span.start > _BRIEF_DRAIN):
            self._keep(replace(span, workers=free, end=now))
        if busy := tuple(address for address in span.workers if address in lease.life.occupants):
            self._open[lease] = replace(span, workers=busy)

    def report(self, last: float | None, most: int | None = None) -> dict[str, object]:
        """The fields of `model.Timeline`: the open spans, and the latest ``most`` past ones."""
        now = time.monotonic()
        recent: Iterator[Span] = reversed(self._past)
        if last is not None:
            recent = itertools.takewhile(lambda span: (span.end or now) > now - last, recent)
        past = list(itertools.islice(recent, most))
        spans = sorted([*past, *self._open.values()], key=lambda span: span.start)
        waits = [(s.start - s.waited, s.start) for s in spans if s.waited and s.gang is None]
        waits += [(asked, now) for lease, asked in self._waiting.items() if lease.gang is None]

        start = min(itertools.chain([now], (s.start for s in spans), (w[0] for w in waits)))
        end = now if self._open or self._waiting or not past else past[0].end or now
        if last is not None:
            start, end = now - last, now
        if past and (next(recent, None) is not None or (last is None and self._forgot)):
            # Older spans are missing, so before this time busy workers would look idle.
            start = max(start, min(past[-1].end or now, end - 0.01))
        end = max(end, start + 0.01)

        shift = time.time() - now
        return {
            "spans": [
                {**vars(span), "start": span.start + shift, "end": span.end and span.end + shift}
                for span in spans
                if span.workers
            ],
            "workers": self._names_for(spans),
            "start": start + shift,
            "end": end + shift,
            "queue": _queue(waits, start, end),
        }

    def _span(
        self, lease: Lease, state: str, workers: tuple[str, ...], asked: float, start: float
    ) -> Span:
        outer = None if lease.gang is None else self._open.get(lease.gang)
        if outer is not None and not set(outer.workers).issuperset(workers):
            outer = None
        number = outer.number if outer else next(self._numbers) if workers else 0
        gang = None if outer is None else outer.id
        identity = lease.id, lease.name, lease.kind
        return Span(*identity, state, workers, start, None, start - asked, gang, number, None)

    def _keep(self, span: Span) -> None:
        self._past.append(span)
        self._weight += len(span.workers) or 1
        while self._weight > self._size:
            self._weight -= len(self._past.popleft().workers) or 1
            self._forgot = True

    def _names_for(self, spans: Iterable[Span]) -> dict[str, str]:
        wanted = set(self._scheduler.workers).union(*(span.workers for span in spans))
        return {address: name for address, name in self._names.items() if address in wanted}


def _queue(waits: Iterable[tuple[float, float]], start: float, end: float) -> tuple[int, ...]:
    """How many of the waits go on at each step. One that is shorter than a step may be missed."""
    changes = [0] * (_STEPS + 1)
    scale = _STEPS / (end - start)
    for begin, finish in waits:
        if finish > start and begin < end:
            changes[round((begin - start) * scale) if begin > start else 0] += 1
            changes[round((finish - start) * scale) if finish < end else _STEPS] -= 1
    return tuple(itertools.accumulate(changes[:-1]))
