"""Adapts the allocator to a cluster: owners, timeouts, losses and draining."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dask.config

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._channel.stream import Problem, to_error, to_problem
from dask_gang._errors import (
    DeadlockError,
    GangError,
    LeaseLostError,
    WaitTimeoutError,
    WorkerLostError,
)
from dask_gang._locks.allocator import Allocator, Decision, Granted
from dask_gang._locks.explain import Explainer, SlowWaits
from dask_gang._locks.record import Kind, Record
from dask_gang._locks.recovery import Recovery
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")

_REMEMBERED = 1000


def _setting(name: str, minimum: int) -> int:
    return _arguments.whole_number(dask.config.get(name), name, minimum=minimum)


class LeaseService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._max_names = _setting("gang.max-names", 1)
        self._max_requests = _setting("gang.max-requests", 1)
        # Tokens start from the clock, so that they also grow from one scheduler to the next.
        self.allocator = Allocator(_setting("gang.max-overtakes", 0), time.time_ns() // 1000)
        self.records: dict[str, Record] = {}
        #: Called first when a worker is lost (with how) or its quarantine begins or ends, so
        #: that it leaves the allocator's groups before its name comes free.
        self.recheck: Callable[[str, str], None] = lambda address, lost: None
        self.recovery = Recovery(hub, lambda address: self.recheck(address, ""))
        self.explainer = Explainer(hub, self.allocator, self.records, self.recovery)
        #: Each gets "requested", "granted", "ended", "vacated" or "freed", and the record.
        self.observers: list[Callable[[str, Record], None]] = []
        #: Why the latest aborted gangs and turns ended, for their work that is on its way.
        self.fallen: dict[str, Problem] = {}
        self._by_peer: dict[Peer, dict[Record, None]] = {}
        self._watched: dict[Record, None] = {}
        self._decisions: deque[Decision] = deque()
        self._applying = False
        self._slow = SlowWaits(hub, self.explainer)
        self.take_requests("lock", self._lock)
        hub.handlers.update(
            release=self._release,
            renew=self._renew,
            watch=self._watch,
            force_release=self._force_release,
        )

    # For the other services

    def take_requests(self, op: str, handler: Callable[..., None]) -> None:
        """Add a handler for `Lease.acquire`. What it raises ends the request."""

        def take(peer: Peer, **request: Any) -> None:
            try:
                handler(peer, **request)
            except Exception as error:
                peer.send("ended", id=request["id"], problem=to_problem(error))
                if not isinstance(error, GangError | ValueError):
                    raise

        self.hub.handlers[op] = take

    def held(self, id: str | None) -> Record | None:
        record = self.records.get(id) if id is not None else None
        return record if record is not None and record.state == "held" else None

    def enclosing(self, gang: str | None) -> Record | None:
        """The gang of that id, if it lives. Raises if it was aborted."""
        if gang is not None and gang in self.fallen:
            raise to_error(self.fallen[gang])
        return self.held(gang)

    def new_record(
        self, peer: Peer, kind: Kind, names: Sequence[Any], count: int, request: dict[str, Any]
    ) -> Record:
        """Make the record of a client's request. `request` has the fields of `Lease.acquire`."""
        if len(names) > self._max_names:
            raise ValueError(
                f"a request may have {self._max_names:,} names (gang.max-names), not {len(names):,}"
            )
        if len(self._by_peer.get(peer, ())) >= self._max_requests:
            raise GangError(
                f"this client has {self._max_requests:,} leases and waiting requests, "
                "which is the limit (gang.max-requests)"
            )
        id, worker = request["id"], request["worker"]
        if worker is not None and worker not in self.scheduler.workers:
            raise WorkerLostError(f"worker {worker}, on which this code runs, left the cluster")
        return Record(
            id,
            kind,
            names,
            count,
            notify=lambda op, **fields: peer.send(op, id=id, **fields),
            name=request["name"],
            priority=request["priority"],
            owner=peer.label if worker is None else f"{request['task']} on {worker}",
            peer=peer,
            worker=worker,
            gang=self.held(request["gang"]),
            ttl=request["ttl"],
        )

    def open(self, record: Record, request: Mapping[str, Any], **options: Any) -> None:
        """Queue a request. ``options`` go to `Allocator.request`."""
        timeout = request.get("timeout")
        above = self.held(request.get("parent")) or record.gang
        decisions = self.allocator.request(
            record.id,
            () if "group" in options else record.names,
            record.count,
            priority=record.priority,
            parent=None if above is None else above.id,
            lends=record.kind in ("gang", "run"),
            **options,
        )
        self.records[record.id] = record
        if record.peer is not None:
            self._by_peer.setdefault(record.peer, {})[record] = None
        if record.gang is not None:
            record.gang.inner[record] = None
        self._observe("requested", record)
        self.apply(decisions)
        if record.state != "waiting":
            return
        if timeout == 0:
            self._time_out(record, 0)
        else:
            if timeout is not None:
                record.set_timer(self.hub.loop.call_later(timeout, self._time_out, record, timeout))
            if request.get("tell_queued"):
                record.notify("queued")
            self._slow.add(record)
            self.tell_wanted()

    def end(self, record: Record, problem: Problem | None, *, aborted: bool = False) -> None:
        """End a request or lease. With a ``problem``, its owner is told."""
        if record.state not in ("waiting", "held"):
            return
        was_held = record.state == "held"
        record.state = "draining" if was_held else "ended"
        record.problem = problem
        record.aborted = aborted or problem is not None
        record.set_timer(None)
        self._slow.discard(record)
        self._watched.pop(record, None)
        if record.gang is not None:
            del record.gang.inner[record]
        if record.peer is not None:
            owned = self._by_peer[record.peer]
            del owned[record]
            if not owned:
                del self._by_peer[record.peer]
        if problem is not None:
            record.notify("ended", problem=problem)
        if was_held:
            self._end_inner(record)
        while record.on_end:
            try:
                record.on_end.pop()(problem)
            except Exception:  # The names must come free all the same.
                logger.exception("A step of ending %s failed", record.title)
        self._observe("ended", record)
        if was_held and record.occupants:
            self._drain(record)
        else:
            self._free(record)

    def end_all(self, records: Iterable[Record], problem: Problem) -> None:
        """End them with the waiters first, so that none of them is granted on the way."""
        ordered = sorted(records, key=lambda record: record.state != "waiting")
        waiting = sum(record.state == "waiting" for record in ordered)
        for record in [*reversed(ordered[:waiting]), *ordered[waiting:]]:
            self.end(record, problem)

    def apply(self, decisions: list[Decision]) -> None:
        """Carry out the allocator's decisions, in order, also those that follow from them."""
        self._decisions.extend(decisions)
        if self._applying:
            return
        self._applying = True
        try:
            while self._decisions:
                decision = self._decisions.popleft()
                record = self.records.get(decision.id)
                if record is None or record.state != "waiting":
                    continue
                if isinstance(decision, Granted):
                    self._grant(record, decision)
                else:
                    self.end(record, to_problem(DeadlockError(self.explainer.cycle(decision))))
        finally:
            self._applying = False

    def tell_wanted(self) -> None:
        for record in [r for r in self._watched if self._is_wanted(r)]:
            del self._watched[record]
            record.notify("wanted")

    def _is_wanted(self, record: Record) -> bool:
        waiters = (self.records[id] for id in self.allocator.waiters_for(record.id))
        return any((w.peer, w.name) != (record.peer, record.name) for w in waiters)

    # Steps of a lease's life

    def _observe(self, event: str, record: Record) -> None:
        for observer in self.observers:
            observer(event, record)

    def _grant(self, record: Record, grant: Granted) -> None:
        record.state, record.since = "held", time.monotonic()
        record.names, record.token = grant.names, grant.token
        self._slow.discard(record)
        self._start_ttl(record, record.ttl)
        if record.on_grant is not None:
            record.on_grant()
        self._observe("granted", record)
        record.notify("granted", names=record.names, token=record.token)

    def _time_out(self, record: Record, timeout: float) -> None:
        reason = self.explainer.reason(record)
        error = WaitTimeoutError(f"{record.title} timed out after {timeout:g} s: it {reason}")
        self.end(record, to_problem(error))

    def _start_ttl(self, record: Record, seconds: float | None) -> None:
        loop = self.hub.loop
        record.set_timer(
            None if seconds is None else loop.call_later(seconds, self._expire, record)
        )

    def _expire(self, record: Record) -> None:
        assert record.timer is not None and record.ttl is not None
        if self.hub.loop.time() - record.timer.when() > max(record.ttl / 3, 0.05):
            # It is the scheduler that stood still, and renewals may lie unread.
            self._start_ttl(record, record.ttl / 3)
            return
        error = LeaseLostError(f"{record.title} was not renewed within its ttl of {record.ttl:g} s")
        self.end(record, to_problem(error))

    def _end_inner(self, record: Record) -> None:
        """Abort the sub-leases of an aborted gang. Those that go on belong to the next gang out."""
        if record.aborted and record.on_workers:
            why = LeaseLostError(f"{record.title} was ended by an error or an interruption")
            problem = self.fallen[record.id] = record.problem or to_problem(why)
            if len(self.fallen) > _REMEMBERED:
                del self.fallen[next(iter(self.fallen))]
            members = set(record.names)
            self.end_all((r for r in record.inner if not members.isdisjoint(r.names)), problem)
        for inner in record.inner:
            inner.gang = record.gang
            if record.gang is not None:
                record.gang.inner[inner] = None
        record.inner.clear()

    def _drain(self, record: Record) -> None:
        record.since = time.monotonic()
        record.on_vacated = self._vacated
        if record.aborted:
            self.recovery.watch(record)
        idle = [name for name in record.names if name not in record.occupants]
        self.apply(self.allocator.shrink(record.id, idle))

    def _vacated(self, record: Record, address: str) -> None:
        self._observe("vacated", record)
        self.recovery.vacated(record, address)
        if not record.occupants:
            self._free(record)
        elif address in self.allocator.held(record.id):
            self.apply(self.allocator.shrink(record.id, [address]))

    def _free(self, record: Record) -> None:
        record.state = "ended"
        record.on_vacated = record.on_grant = record.detail = None
        record.set_timer(None)
        del self.records[record.id]
        self._observe("freed", record)
        if record.id in self.allocator.requests:  # It has dropped a deadlocked one itself.
            self.apply(self.allocator.release(record.id))

    # Messages

    def _lock(
        self, peer: Peer, kind: Kind, names: Sequence[Any], count: int, **request: Any
    ) -> None:
        if kind == "turn":
            gang = self.enclosing(request["gang"])
            if gang is not None:
                self._check_members(gang, names)
            # Without names it is for all members, or for nothing if the gang has ended since.
            names = names or (gang.names if gang else (request["id"],))
            count = count or len(names)
            if gang is None or set(gang.names).isdisjoint(names):
                kind = "stock"
        record = self.new_record(peer, kind, names, count, request)
        self.open(record, request)

    def _check_members(self, gang: Record, names: Sequence[Any]) -> None:
        members = set(gang.names)
        outside = [n for n in names if n not in members and n in self.scheduler.workers]
        if outside:
            raise GangError(
                f"this training needs {listing(outside)}, outside the gang {gang.title}. Was its "
                "DaskDMatrix built before the block? Build it inside, from gang.distribute(X, y)."
            )

    def _release(self, peer: Peer, id: str, aborted: bool) -> Any:
        record = self.records.get(id)
        if record is None:
            return None
        self.end(record, None, aborted=aborted)
        return self.after_probes(record) if record.probes else None

    async def after_probes(self, record: Record) -> Problem | None:
        """A trainer's error may follow from a death that the scheduler is just about to see."""
        await asyncio.wait(record.probes, timeout=1)
        return record.problem

    def _renew(self, peer: Peer, id: str) -> None:
        if record := self.held(id):
            self._start_ttl(record, record.ttl)

    def _watch(self, peer: Peer, id: str) -> None:
        if record := self.held(id):
            self._watched[record] = None
            self.tell_wanted()

    def _force_release(self, peer: Peer, id: str) -> None:
        record = self.records.get(id)
        if record is None:
            raise ValueError(f"there is no lease or request with the id {id!r}; see status()")
        if record.state == "draining":
            for address in list(record.occupants):
                record.vacate(address)
        else:
            why = f"{record.title} was ended with force_release by {peer.label}"
            self.end(record, to_problem(LeaseLostError(why)))

    # The hub's hooks

    def client_left(self, peer: Peer) -> None:
        problem = to_problem(LeaseLostError(f"the owner, {peer.label}, left the cluster"))
        self.end_all(self._by_peer.get(peer, ()), problem)

    def worker_changed(self, address: str) -> None:
        self.recovery.worker_changed(address)

    def worker_lost(self, address: str, how: str) -> None:
        gone = address not in self.scheduler.workers
        worker = self.hub.describe_worker(address)
        how = self.recovery.restarting.get(address, how)
        problem = to_problem(WorkerLostError(f"worker {worker} {how}"))
        self.recheck(address, problem[1])
        records = list(self.records.values())
        self.end_all((r for r in records if self._cannot_do_without(r, address)), problem)
        if gone:
            self.end_all((r for r in records if r.worker == address), problem)
        for record in records:
            if address in record.occupants:
                record.problem = record.problem or problem
                # A worker that is retiring still runs its ranks.
                if address not in self.hub.workers:
                    record.vacate(address)

    def reset(self, problem: Problem) -> None:
        self.end_all(self.records.values(), problem)

    def busy(self) -> bool:
        """A gang that waits for workers counts, as a task that waits for them does."""
        records = self.records.values()
        return any(r.occupants or (r.kind == "gang" and r.state == "waiting") for r in records)

    def needed_workers(self) -> Iterable[str]:
        for record in self.records.values():
            yield from (name for name in record.names if name in self.scheduler.workers)

    def _cannot_do_without(self, record: Record, address: str) -> bool:
        """A waiter for a group's workers is for `recheck` to judge."""
        named = record.on_workers and record.state != "ended" and address in record.names
        return named and not self.allocator.draws_on_group(record.id)
