"""Turns ``reserve`` into a request for the allocator, and keeps it in step with the cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dask_gang._channel.messages import to_problem
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask.patches import Feature, require
from dask_gang._errors import GangError, InfeasibleError, WorkerLostError
from dask_gang._gangs.messages import Homes, Reserve
from dask_gang._gangs.placement import ByHost
from dask_gang._gangs.scheduler import candidates, sharing
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.messages import Warn
from dask_gang._leases.scheduler import LeaseService, handles_request
from dask_gang._text import listing, plural, printable

_STRICT = {"strict_pack": " on one host", "strict_spread": " on different hosts"}


@dataclass(eq=False)
class _Group:
    """The workers that some waiting gangs choose from: one group of the allocator."""

    #: None stands for any.
    workers: frozenset[str] | None
    resources: Mapping[str, float]
    #: Those that qualify, and those of them that can be granted now.
    present: list[str] = field(default_factory=list)
    usable: list[str] = field(default_factory=list)
    waiters: dict[Lease, _Waiter] = field(default_factory=dict)

    @property
    def key(self) -> tuple[object, ...]:
        return self.workers, frozenset(self.resources.items())


@dataclass
class _Waiter:
    request: Reserve
    #: The workers that it named, in the order that its ranks are to have.
    asked: list[str] | None
    placement: ByHost
    #: A gang inside another has none, because it chooses from members that do not change.
    group: _Group | None = None
    warned: bool = False


class ReservationService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._groups: dict[tuple[object, ...], _Group] = {}
        self._waiters: dict[Lease, _Waiter] = {}
        self._elastic: dict[Lease, _Waiter] = {}
        self._leases.observers.append(self)

    def room_to_grow(self, gang: Lease) -> int:
        """How many more workers a held gang with ``min_size`` would get if it were reserved anew.

        It would have to queue again, so workers that others wait for do not count, even its own.
        """
        if (waiter := self._elastic.get(gang)) is None:
            return 0
        usable = filter(self.hub.is_usable, waiter.asked or self.scheduler.workers)
        offering = candidates.offering(self.scheduler, usable, waiter.request.resources)
        spare = waiter.placement.capacity(self._leases.allocator.unwanted(gang.id, offering))
        return max(min(spare, waiter.request.size or spare) - gang.count, 0)

    def lease_ended(self, lease: Lease) -> None:
        self._elastic.pop(lease, None)

    @handles_request(Reserve)
    def _reserve(self, request: Reserve, peer: Peer) -> None:
        outer, resources = self._leases.enclosing(request.gang), request.resources
        require(Feature.GANGS)
        if request.exclusive:
            require(Feature.EXCLUSIVE)
        if not request.fail_fast:
            candidates.check_resource_names(self.scheduler, resources)
        partitions = candidates.count_partitions(self.scheduler, request.parts)
        if request.parts and not partitions and not sharing.is_coming(self.scheduler, request):
            raise GangError("no worker holds the data any more: it was lost or released")
        placement = ByHost(request.strategy, partitions)
        names = self._names(request, placement, outer)
        most = request.size or len(names or ()) or 1
        count = min(request.min_size or most, most)
        if names is not None:
            names = self._qualified(names, count, resources, placement, outer)

        lease = self._leases.new_lease(request, peer, "gang", names or (), count)
        if resources or request.strategy in _STRICT:
            lease.needs = _describe(count, resources, placement)
        waiter = self._waiters[lease] = _Waiter(request, names, placement)
        try:
            if outer is None:
                group = waiter.group = self._group(names, resources)
                group.waiters[lease] = waiter
                if error := self._verdict(lease, waiter, group):
                    raise error
            self._leases.open(lease, request, waiter.group and waiter.group.key, placement, most)
        except BaseException:
            self.lease_freed(lease)
            raise

    def _group(self, names: list[str] | None, resources: Mapping[str, float]) -> _Group:
        group = _Group(None if names is None else frozenset(names), resources)
        if self._groups.setdefault(group.key, group) is group:
            self._refresh(group)
        return self._groups[group.key]

    def _names(self, request: Reserve, placement: ByHost, outer: Lease | None) -> list[str] | None:
        """The workers that it asks for or chooses from. None stands for any."""
        size = request.size
        if request.workers is not None:
            names = candidates.resolve(self.scheduler, request.workers)
            if size is not None and (request.min_size or size) > len(names):
                raise ValueError(f"size is {size}, but workers has only {len(names)} distinct ones")
            return names
        if size is not None:
            return None if outer is None else list(outer.names)
        everyone = candidates.present(self.scheduler) if outer is None else outer.names
        names = sorted(candidates.offering(self.scheduler, everyone, request.resources))
        names = [name for name in names if name in placement.partitions] or names
        return names if names or outer is not None else None

    def _qualified(
        self,
        names: list[str],
        count: int,
        resources: Mapping[str, float],
        placement: ByHost,
        outer: Lease | None,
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

    def lease_granted(self, lease: Lease) -> None:
        if (waiter := self._waiters.get(lease)) is None:
            return
        self.lease_freed(lease)
        members = set(lease.names)
        lease.names = tuple(name for name in waiter.asked or sorted(members) if name in members)
        if waiter.request.parts:
            homes = sharing.share_out(self.scheduler, waiter.request, lease.names)
            lease.tell(Homes(lease.id, homes))
        if waiter.group is not None and waiter.request.min_size is not None:
            self._elastic[lease] = waiter
        if waiter.request.exclusive:
            self.hub.service(ExclusionService).fence(lease)

    def lease_freed(self, lease: Lease) -> None:
        if (waiter := self._waiters.pop(lease, None)) and waiter.group is not None:
            del waiter.group.waiters[lease]
            self.hub.loop.call_soon(self._drop_if_unused, waiter.group)

    def describe_lease(self, lease: Lease) -> str:
        waiter = self._waiters.get(lease)
        return self._shortfall(lease, waiter, waiter.group) if waiter and waiter.group else ""

    def _drop_if_unused(self, group: _Group) -> None:
        if not group.waiters and self._groups.get(group.key) is group:
            del self._groups[group.key]
            self._leases.allocator.drop_group(group.key)

    def _refresh(self, group: _Group) -> None:
        present = candidates.present(self.scheduler)
        if group.workers is not None:
            present = [address for address in present if address in group.workers]
        group.present = [
            address
            for address in candidates.offering(self.scheduler, present, group.resources)
            if address not in self.hub.unfit
        ]
        quarantined = self._leases.recovery.quarantined
        group.usable = [a for a in group.present if self.hub.is_usable(a) and a not in quarantined]
        self._leases.apply(self._leases.allocator.set_group(group.key, group.usable))

    def _verdict(
        self, lease: Lease, waiter: _Waiter, group: _Group, lost: str = ""
    ) -> Exception | None:
        """Warn a waiter that the cluster cannot meet, or return the error that ends it."""
        if waiter.placement.fits(group.present, lease.count):
            return None
        unfit = [a for a in self.hub.unfit if group.workers is None or a in group.workers]
        if unfit := candidates.offering(self.scheduler, unfit, group.resources):
            return GangError(self.hub.unfit[unfit[0]])
        if group.workers is not None and lost:
            return WorkerLostError(lost)
        text = f"{lease.title} {self._shortfall(lease, waiter, group)}"
        if waiter.request.fail_fast:
            return InfeasibleError(text)
        if not waiter.warned:
            waiter.warned = True
            lease.tell(Warn(lease.id, f"{text}. It waits for workers to join."))
        return None

    def _shortfall(self, lease: Lease, waiter: _Waiter, group: _Group) -> str:
        placement = waiter.placement
        text = f"needs {_describe(lease.count, group.resources, placement)}"
        text += f", the cluster has {placement.capacity(group.present)}"
        if not placement.fits(group.present, lease.count):
            return text
        usable = set(group.usable)
        held_up = [
            self._why_unusable(address) for address in group.present if address not in usable
        ]
        return f"{text}, but {listing(held_up, 3)}"

    def _why_unusable(self, address: str) -> str:
        why = "paused" if address in self.hub.workers else "still connecting"
        if address in self.hub.surplus:
            why = "about to be scaled away"
        if address in self._leases.recovery.quarantined:
            why = "quarantined"
        return f"{self.hub.describe_worker(address)} is {why}"

    def worker_changed(self, address: str) -> None:
        self._recheck(address)

    def quarantine_changed(self, address: str) -> None:
        self._recheck(address)

    def worker_leaving(self, address: str, why: str) -> None:
        """It has to leave the groups before its name comes free."""
        self._recheck(address, why)

    def _recheck(self, address: str, lost: str = "") -> None:
        for group in list(self._groups.values()):
            if group.workers is None or address in group.workers:
                before = len(group.present)
                self._refresh(group)
                if len(group.present) < before or address in self.hub.unfit:
                    for lease, waiter in list(group.waiters.items()):
                        if lease.waiting and (e := self._verdict(lease, waiter, group, lost)):
                            self._leases.revoke(lease, to_problem(e))
        self._leases.tell_wanted()

    def demand(self) -> int:
        """The workers that are held, asked for by name or of no use, and room for the others."""
        taken = set(self._leases.needed_workers())
        wanted = sum(lease.count for lease in self._waiters if not lease.names)
        if wanted:
            taken.update(a for a in self.hub.workers if not self.hub.is_usable(a))
        return len(taken) + wanted + bool(self.hub.service(ExclusionService).kept_waiting())


def _describe(count: int, resources: Mapping[str, float], placement: ByHost) -> str:
    text = plural(count, "worker")
    if resources:
        text += f" with {printable(candidates.describe(resources))}"
    return text + _STRICT.get(placement.strategy, "")
