"""Turns ``reserve`` into a request for the allocator, and keeps it in step with the cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key

from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._channel.stream import to_problem
from dask_gang._errors import GangError, InfeasibleError, WorkerLostError
from dask_gang._gangs.placement import ByHost
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._locks.record import Record
from dask_gang._locks.scheduler import LeaseService
from dask_gang._text import listing, plural, printable

_STRICT = {"strict_pack": " on one host", "strict_spread": " on different hosts"}


@dataclass(eq=False)
class _Pool:
    """The workers that some waiting gangs choose from: one group of the allocator."""

    #: None for any.
    workers: frozenset[str] | None
    resources: Mapping[str, float]
    #: Those that qualify, and those of them that can be granted now.
    present: list[str] = field(default_factory=list)
    usable: list[str] = field(default_factory=list)
    waiters: dict[Record, _Waiter] = field(default_factory=dict)

    @property
    def key(self) -> tuple[Any, ...]:
        return self.workers, frozenset(self.resources.items())


@dataclass
class _Waiter:
    pool: _Pool
    placement: ByHost
    fail_fast: bool
    warned: bool = False


class ReservationService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._pools: dict[tuple[Any, ...], _Pool] = {}
        self._waiters: dict[Record, _Waiter] = {}
        self._leases.observers.append(self._observe)
        self._leases.recheck = self._recheck
        self._leases.take_requests("reserve", self._reserve)

    def _reserve(
        self,
        peer: Peer,
        size: int | None,
        workers: Sequence[Any] | None,
        parts: Sequence[Sequence[Key]],
        resources: Mapping[str, float],
        strategy: str,
        exclusive: bool,
        fail_fast: bool,
        **request: Any,
    ) -> None:
        outer = self._leases.enclosing(request["gang"])
        if not fail_fast:
            candidates.check_resource_names(self.scheduler, resources)
        placement = ByHost(strategy, candidates.count_partitions(self.scheduler, parts))
        if parts and not placement.partitions:
            raise GangError("no worker holds the data any more: it was lost or released")
        names = self._names(size, workers, resources, placement, outer)
        count = size or len(names or ()) or 1
        if names is not None:
            names = self._qualified(names, count, resources, placement, outer)

        record = self._leases.new_record(peer, "gang", names or (), count, request)
        if resources or strategy in _STRICT:
            record.needs = _describe(count, resources, placement)
        record.on_grant = lambda: self._granted(record, names, parts, exclusive)
        if outer is not None:
            self._leases.open(record, request, placement=placement)
            return
        pool = _Pool(None if names is None else frozenset(names), resources)
        if self._pools.setdefault(pool.key, pool) is pool:
            self._refresh(pool)
        pool = self._pools[pool.key]
        waiter = self._waiters[record] = pool.waiters[record] = _Waiter(pool, placement, fail_fast)
        record.detail = lambda: self._shortfall(record, waiter)
        try:
            if error := self._judge(record, waiter):
                raise error
            self._leases.open(record, request, group=pool.key, placement=placement)
        except BaseException:
            self._observe("freed", record)
            raise

    def _names(
        self,
        size: int | None,
        workers: Sequence[Any] | None,
        resources: Mapping[str, float],
        placement: ByHost,
        outer: Record | None,
    ) -> list[str] | None:
        """The workers that it asks for or chooses from. None for any."""
        if workers is not None:
            names = candidates.resolve(self.scheduler, workers)
            if size is not None and size > len(names):
                raise ValueError(f"size is {size}, but workers has only {len(names)} distinct ones")
            return names
        if size is not None:
            return None if outer is None else list(outer.names)
        everyone = candidates.present(self.scheduler) if outer is None else outer.names
        names = sorted(candidates.offering(self.scheduler, everyone, resources))
        names = [name for name in names if name in placement.partitions] or names
        return names if names or outer is not None else None

    def _qualified(
        self,
        names: list[str],
        count: int,
        resources: Mapping[str, float],
        placement: ByHost,
        outer: Record | None,
    ) -> list[str]:
        """Those of the named workers that can be members. No joining worker will add to them."""
        staying = set(candidates.present(self.scheduler))
        retiring = [name for name in names if name not in staying]
        if retiring and len(names) - len(retiring) < count:
            raise WorkerLostError(f"worker {self.hub.describe_worker(retiring[0])} is retiring")
        members = staying if outer is None else set(outer.names)
        offering = candidates.offering(self.scheduler, names, resources)
        qualified = [name for name in offering if name in members]
        if not placement.fits(qualified, count):
            among = "the chosen workers have"
            if outer is not None:
                outside = [name for name in names if name not in members]
                among = f"the enclosing gang {outer.title} has"
                among = f"{listing(outside)} are not members, so {among}" if outside else among
            raise InfeasibleError(
                f"the gang needs {_describe(count, resources, placement)}; "
                f"{among} {placement.capacity(qualified)}"
            )
        usable = [name for name in qualified if self.hub.is_usable(name)]
        return usable if outer is not None and placement.fits(usable, count) else qualified

    def _granted(
        self,
        record: Record,
        asked: list[str] | None,
        parts: Sequence[Sequence[Key]],
        exclusive: bool,
    ) -> None:
        members = set(record.names)
        record.names = tuple(name for name in asked or sorted(members) if name in members)
        record.detail = None
        if parts:
            record.notify("homes", homes=candidates.share_out(self.scheduler, parts, record.names))
        if exclusive:
            self.hub.service(ExclusionService).fence(record)

    def _observe(self, event: str, record: Record) -> None:
        if event in ("granted", "freed") and (waiter := self._waiters.pop(record, None)):
            del waiter.pool.waiters[record]
            self.hub.loop.call_soon(self._drop_if_unused, waiter.pool)

    def _drop_if_unused(self, pool: _Pool) -> None:
        if not pool.waiters and self._pools.get(pool.key) is pool:
            del self._pools[pool.key]
            self._leases.allocator.drop_group(pool.key)

    def _refresh(self, pool: _Pool) -> None:
        present = candidates.present(self.scheduler)
        if pool.workers is not None:
            present = [address for address in present if address in pool.workers]
        pool.present = [
            address
            for address in candidates.offering(self.scheduler, present, pool.resources)
            if address not in self.hub.unfit
        ]
        quarantined = self._leases.recovery.quarantined
        pool.usable = [a for a in pool.present if self.hub.is_usable(a) and a not in quarantined]
        self._leases.apply(self._leases.allocator.set_group(pool.key, pool.usable))

    def _judge(self, record: Record, waiter: _Waiter, lost: str = "") -> Exception | None:
        """Warn a waiter that the cluster cannot meet, or return the error that ends it."""
        pool = waiter.pool
        if waiter.placement.fits(pool.present, record.count):
            return None
        unfit = [a for a in self.hub.unfit if pool.workers is None or a in pool.workers]
        if unfit := candidates.offering(self.scheduler, unfit, pool.resources):
            return GangError(self.hub.unfit[unfit[0]])
        if pool.workers is not None and lost:
            return WorkerLostError(lost)
        text = f"{record.title} {self._shortfall(record, waiter)}"
        if waiter.fail_fast:
            return InfeasibleError(text)
        if not waiter.warned:
            waiter.warned = True
            record.notify("warning", text=f"{text}. It waits for workers to join.")
        return None

    def _shortfall(self, record: Record, waiter: _Waiter) -> str:
        pool, placement = waiter.pool, waiter.placement
        text = f"needs {_describe(record.count, pool.resources, placement)}"
        text += f", the cluster has {placement.capacity(pool.present)}"
        if not placement.fits(pool.present, record.count):
            return text
        usable = set(pool.usable)
        held_up = [self._why_unusable(address) for address in pool.present if address not in usable]
        return f"{text}, but {listing(held_up, 3)}"

    def _why_unusable(self, address: str) -> str:
        why = "paused" if address in self.hub.workers else "still connecting"
        if address in self.hub.surplus:
            why = "about to be scaled away"
        if address in self._leases.recovery.quarantined:
            why = "quarantined"
        return f"{self.hub.describe_worker(address)} is {why}"

    def worker_changed(self, address: str) -> None:
        self._recheck(address, "")

    def _recheck(self, address: str, lost: str) -> None:
        for pool in list(self._pools.values()):
            if pool.workers is None or address in pool.workers:
                before = len(pool.present)
                self._refresh(pool)
                if len(pool.present) < before or address in self.hub.unfit:
                    for record, waiter in list(pool.waiters.items()):
                        if record.state == "waiting" and (e := self._judge(record, waiter, lost)):
                            self._leases.end(record, to_problem(e))
        self._leases.tell_wanted()

    def demand(self) -> int:
        """The workers that are held, asked for by name or of no use, and room for the others."""
        taken = set(self._leases.needed_workers())
        wanted = sum(record.count for record in self._waiters if not record.names)
        if wanted:
            taken.update(a for a in self.hub.workers if not self.hub.is_usable(a))
        return len(taken) + wanted + bool(self.hub.service(ExclusionService).kept_waiting())


def _describe(count: int, resources: Mapping[str, float], placement: ByHost) -> str:
    text = plural(count, "worker")
    if resources:
        text += f" with {printable(candidates.describe(resources))}"
    return text + _STRICT.get(placement.strategy, "")
