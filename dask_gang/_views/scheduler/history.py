"""Remembers which lease was on which workers when, up to a bound."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from distributed import Scheduler

from dask_gang._errors import PreemptedError, WorkerLostError
from dask_gang._leases.lease import Lease
from dask_gang._text import amounts, clip
from dask_gang._views.entries import Span
from dask_gang._views.page import Past
from dask_gang._views.scheduler.jobs import enclosing_job
from dask_gang._views.scheduler.turns import in_turns

#: The length of the queue is sampled at this many times.
_STEPS = 600
#: After a normal end, draining gets a bar only if it lasts for more than this many seconds.
_BRIEF_DRAIN = 1
#: The most lines of output that are kept for a gang, and the most gangs that have any kept.
_LINES, _PRINTERS = 100, 100
#: The most characters that are kept of a traceback, and the most tracebacks.
_TRACEBACK_LETTERS, _TRACEBACKS = 20_000, 100


class SpanHistory:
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
        #: The spans that have ended, in the order of their ends.
        self._past: deque[Span] = deque()
        #: The size of `_past`, which `_size` bounds. A span counts once for each of its workers.
        self._weight = 0
        #: The end of the latest span that has been dropped.
        self._forgot_until = -math.inf
        #: The worker whose loss is ending its leases at this moment.
        self._leaving: str | None = None
        #: For each worker that has left: its name, when it left, and when one of that name joined
        #: again.
        self._absences: deque[tuple[str, float, float | None]] = deque(maxlen=size)
        self._present: set[str] = set()
        #: The latest lines of the gangs that have printed last.
        self._output: dict[str, deque[str]] = {}
        #: The tracebacks of the latest failed runs, by id. A job keeps its own.
        self.tracebacks: dict[str, str] = {}
        self._numbers = itertools.count()
        self._prune_at = 1000
        for address in scheduler.workers:
            self.note_worker(address)

    def note_worker(self, address: str) -> None:
        if (worker := self._scheduler.workers.get(address)) is not None:
            name = self._names[address] = str(worker.name)
            if address not in self._present:
                self._present.add(address)
                for index, (absent, left, back) in enumerate(list(self._absences)):
                    if absent == name and back is None:
                        self._absences[index] = name, left, time.monotonic()
        if len(self._names) > self._prune_at:
            self._names = self._names_for([*self._past, *self._open.values()])
            self._prune_at = 2 * len(self._names) + 1000

    def worker_leaving(self, address: str) -> None:
        self._leaving = address

    def worker_lost(self, address: str) -> None:
        if address in self._present and address not in self._scheduler.workers:
            self._present.remove(address)
            name = self._names.get(address, address)
            # A nanny's new worker may have joined before the old one is known to be gone.
            if name not in map(self._names.get, self._present):
                self._absences.append((name, time.monotonic(), None))

    def printed(self, lease: Lease, mark: str, lines: Sequence[str]) -> None:
        while lease.gang is not None:
            lease = lease.gang
        if lease.job is not None or enclosing_job(lease) is not None:
            return  # The job's log has the lines.
        kept = self._output[lease.shown_id] = self._output.pop(lease.shown_id, deque(maxlen=_LINES))
        kept.extend(clip(f"[{mark}] {line}".expandtabs(), 500) for line in lines[-_LINES:])
        if len(self._output) > _PRINTERS:
            del self._output[next(iter(self._output))]

    def output(self, id: str) -> Sequence[str]:
        return self._output.get(id, ())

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
            span = _described(span, lease)
            died = lease.problem and lease.problem[0] == WorkerLostError.__name__
            lost = self._leaving if died and self._leaving in span.workers else None
            self._keep(replace(_ended(span, lease, now), lost_worker=lost))
            busy = tuple(address for address in span.workers if address in lease.life.occupants)
            if busy and lease.kind != "driver":
                self._open[lease] = replace(
                    span, state="draining", workers=busy, start=now, waited=0
                )
        elif (asked := self._waiting.pop(lease, None)) is not None:
            now = time.monotonic()
            # Very short waits are left out, or a caller who polls would fill the history.
            if now - asked > 0.01 or lease.job is not None:
                self._keep(_ended(self._span(lease, "waiting", (), asked, now), lease, now))

    def amend(self, lease: Lease) -> None:
        """Update the latest span of a run or job with what has since become known of its end."""
        if lease.traceback and lease.job is None:
            self.tracebacks[lease.id] = lease.traceback[-_TRACEBACK_LETTERS:]
            if len(self.tracebacks) > _TRACEBACKS:
                del self.tracebacks[next(iter(self.tracebacks))]
        if lease in self._waiting or (lease in self._open and self._open[lease].state == "held"):
            return  # The lease is in the middle of ending, and `ended` follows.
        for back, span in enumerate(reversed(self._past), 1):
            if span.id == lease.shown_id and span.state != "draining":
                self._past[-back] = _ended(span, lease, span.end or 0)
                return
        if lease.token is None:  # A job that was refused at once.
            now = time.monotonic()
            self._keep(_ended(self._span(lease, "waiting", (), now, now), lease, now))

    def vacated(self, lease: Lease) -> None:
        if (span := self._open.pop(lease, None)) is None:
            return
        now = time.monotonic()
        free = tuple(address for address in span.workers if address not in lease.life.occupants)
        if free and (lease.life.aborted or now - span.start > _BRIEF_DRAIN):
            self._keep(replace(span, workers=free, end=now))
        if busy := tuple(address for address in span.workers if address in lease.life.occupants):
            self._open[lease] = replace(span, workers=busy)

    async def past(
        self, last: float | None, most: int | None, find: str, but: Container[str] = ()
    ) -> Past[Span]:
        """The ended outermost leases that match and are not in ``but``, with Unix times."""
        found = [
            span
            async for part in in_turns(list(reversed(self._past)))
            for span in part
            if _is_listed(span) and span.id not in but and _matches(span, find)
        ]
        since, shift = _ago(last), time.time() - time.monotonic()
        spans = [span for span in found if (span.end or 0) > since]
        rows = [Span(**_shifted(s, shift)) async for part in in_turns(spans[:most]) for s in part]
        return Past(rows, len(spans), len(found) - len(spans))

    def forgotten(self, last: float | None) -> float | None:
        """The Unix time up to which spans have been dropped, if that is in the time asked for."""
        shift = time.time() - time.monotonic()
        return self._forgot_until + shift if self._has_forgotten(last) else None

    def report(
        self, last: float | None, most: int | None = None, find: str = "", id: str = ""
    ) -> dict[str, object]:
        """The fields of `model.Timeline`: the open spans, and the latest ``most`` past ones.

        With ``find`` or ``id``, the report has only the leases that match and those inside them.
        """
        now = time.monotonic()
        recent = list(self._recent(last))
        current = [_described(span, lease) for lease, span in self._open.items()]
        waiting = self._waiting
        if find or id:
            both = (*recent, *current)
            ids = {s.id for s in both if _matches(s, find)} if find else {id}
            recent, current = (
                [s for s in part if s.id in ids or s.gang in ids or s.job in ids]
                for part in (recent, current)
            )
            waiting = {}
        past = recent[:most]
        spans = sorted([*past, *current], key=lambda span: span.start)
        waits = [(s.start - s.waited, s.start) for s in spans if s.waited and s.gang is None]
        waits += [(asked, now) for lease, asked in waiting.items() if lease.gang is None]

        start = min(itertools.chain([now], (s.start for s in spans), (w[0] for w in waits)))
        end = now if current or waiting or not past else past[0].end or now
        if self._absences and not (find or id):
            # The loss of a worker is often the last event, and its absence has to show.
            _, left, back = self._absences[-1]
            end = max(end, min(back or now, left + (left - start) / 10)) if left > start else end
        if last is not None:
            start, end = now - last, now
        if past and (len(recent) > len(past) or (self._has_forgotten(last) and not (find or id))):
            # Older spans are missing, so before this time busy workers would look idle.
            start = max(start, min(past[-1].end or now, end - 0.01))
        end = max(end, start + 0.01)

        shift = time.time() - now
        return {
            "spans": [_shifted(span, shift) for span in spans if span.workers or id],
            "workers": self._names_for(spans),
            "start": start + shift,
            "end": end + shift,
            "queue": _queue(waits, start, end),
            "absences": [
                (name, left + shift, back and back + shift)
                for name, left, back in self._absences
                if left < end and (back or now) > start
            ],
            "omitted": len(recent) - len(past),
        }

    def names(self) -> dict[str, str]:
        return dict(self._names)

    def job_around(self, id: str) -> str | None:
        return next((span.job for span in reversed(self._past) if span.id == id), None)

    def _recent(self, last: float | None) -> Iterator[Span]:
        since = _ago(last)
        return itertools.takewhile(lambda span: (span.end or 0) > since, reversed(self._past))

    def _has_forgotten(self, last: float | None) -> bool:
        return self._forgot_until > _ago(last)

    def _span(
        self, lease: Lease, state: str, workers: tuple[str, ...], asked: float, start: float
    ) -> Span:
        outer = None if lease.gang is None else self._open.get(lease.gang)
        if outer is not None and not set(outer.workers).issuperset(workers):
            outer = None
        number = outer.number if outer else next(self._numbers) if workers else 0
        gang = None if outer is None else outer.id
        identity = lease.shown_id, lease.name, lease.kind
        span = Span(
            *identity,
            state,
            workers,
            start,
            None,
            start - asked,
            gang,
            number,
            None,
            job=enclosing_job(lease),
        )
        return _described(span, lease) if state == "waiting" else span

    def _keep(self, span: Span) -> None:
        self._past.append(span)
        self._weight += len(span.workers) or 1
        while self._weight > self._size:
            oldest = self._past.popleft()
            self._weight -= len(oldest.workers) or 1
            self._forgot_until = oldest.end or 0

    def _names_for(self, spans: Iterable[Span]) -> dict[str, str]:
        wanted = set(self._scheduler.workers).union(*(span.workers for span in spans))
        return {address: name for address, name in self._names.items() if address in wanted}


def _ago(seconds: float | None) -> float:
    return -math.inf if seconds is None else time.monotonic() - seconds


def _described(span: Span, lease: Lease) -> Span:
    """Return the span with the lease's present name, owner and terms.

    A stock lock's name and owner become known only after its grant.
    """
    terms = [
        lease.uses and f"uses {amounts(lease.uses)}",
        lease.priority and f"priority {lease.priority:g}",
        lease.spec["preemptible"] and "preemptible",
        (account := lease.spec["account"]) and f"account {clip(account, 100)}",
    ]
    owner, words = lease.owner or lease.submitter, ", ".join(str(term) for term in terms if term)
    known = {"name": lease.name, "owner": owner, "terms": words, "shared": bool(lease.shares)}
    return Span(**{**vars(span), **known})


def _ended(span: Span, lease: Lease, now: float) -> Span:
    kind, error = lease.problem or (None, None)
    if lease.outcome is not None:
        outcome, error = lease.outcome, lease.failure
    elif not span.workers:
        error = error or lease.failure
        outcome = "failed while it waited" if error else "withdrawn while it waited"
    elif kind is None:
        outcome, error = "ended by an error" if lease.life.aborted else "released", lease.failure
    else:
        outcome = "preempted" if kind == PreemptedError.__name__ else "lost"
    return replace(span, end=now, error=error, outcome=outcome)


def _shifted(span: Span, shift: float) -> dict[str, Any]:
    return {**vars(span), "start": span.start + shift, "end": span.end and span.end + shift}


def _is_listed(span: Span) -> bool:
    return span.gang is None and span.state != "draining"


def _matches(span: Span, find: str) -> bool:
    return find.casefold() in f"{span.id} {span.name or ''} {span.owner or ''}".casefold()


def _queue(waits: Iterable[tuple[float, float]], start: float, end: float) -> tuple[int, ...]:
    """How many of the waits go on at each step. One that is shorter than a step may be missed."""
    changes = [0] * (_STEPS + 1)
    scale = _STEPS / (end - start)
    for begin, finish in waits:
        if finish > start and begin < end:
            changes[round((begin - start) * scale) if begin > start else 0] += 1
            changes[round((finish - start) * scale) if finish < end else _STEPS] -= 1
    return tuple(itertools.accumulate(changes[:-1]))
