"""Turns ``reserve`` into a request for the allocator, and keeps it in step with the cluster."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from dask.typing import Key

from dask_gang._channel.messages import handles, to_problem
from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._dask.patches import Feature, require
from dask_gang._errors import GangError, InfeasibleError, PreemptedError, WorkerLostError
from dask_gang._gangs.messages import Drain, Homes, Reserve
from dask_gang._gangs.placement import ByHost
from dask_gang._gangs.scheduler import candidates, sharing
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.inputs import InputService
from dask_gang._gangs.scheduler.names import WorkerNames, waits_for_return
from dask_gang._gangs.scheduler.resources import ResourceService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.messages import Warn
from dask_gang._leases.requests import handles_request
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import settings
from dask_gang._spec import GangSpec, named_workers, seconds, time_limit_of
from dask_gang._text import amounts, listing, plural, printable

_STRICT = {"strict_pack": " on one host", "strict_spread": " on different hosts"}
#: For how many seconds a group outlives its waiters, because making one checks every worker.
_LINGER = 1
#: The size of a gang that has only a ``min_size``: more workers than any cluster has.
_EVERY_WORKER = 2**31


@dataclass(eq=False)
class _Group:
    """The workers that suit some waiting gangs: one group of the allocator."""

    #: The spec of the group's first waiter. The others have the same needs of a worker.
    spec: GangSpec
    #: The seconds of lifetime that a worker must have left.
    limit: float
    #: The workers that qualify, and those of them that can be granted now.
    present: dict[str, None] = field(default_factory=dict)
    usable: dict[str, None] = field(default_factory=dict)
    waiters: dict[Lease, _Waiter] = field(default_factory=dict)
    expiry: asyncio.TimerHandle | None = None
    #: The timer for when the next of its workers has too little time left.
    aging: asyncio.TimerHandle | None = None

    @property
    def key(self) -> Hashable:
        needs = self.spec["resources"], self.spec["uses"]
        return self.limit, *(frozenset((amounts or {}).items()) for amounts in needs)


@dataclass
class _Waiter:
    parts: Sequence[Sequence[Key]]
    #: The workers that the gang chooses from, in the order that its ranks are to have. None stands
    #: for any.
    asked: list[str] | None
    placement: ByHost
    #: None for a gang inside another, which chooses from members that do not change.
    group: _Group | None = None
    warned: bool = False

    def among(self, workers: Collection[str]) -> Collection[str]:
        return workers if self.asked is None else [a for a in self.asked if a in workers]


class ReservationService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._groups: dict[Hashable, _Group] = {}
        self._waiters: dict[Lease, _Waiter] = {}
        self._resources = hub.service(ResourceService)
        self._departures = self._leases.departures
        #: Whether groups differ by time limit, which they need not until some worker has a
        #: lifetime.
        self._minds_time = False
        self.worker_names = WorkerNames(hub, self._departures.leaving)
        self._idle_timeout = settings.IDLE_TIMEOUT.get()
        self._leases.observers.append(self)

    def room_to_grow(self, gang: Lease, among: Iterable[str] | None) -> int:
        """How many more workers a held gang with ``min_size`` would get if it were reserved anew.

        The gang would have to queue again, so workers that others wait for do not count, even its
        own.
        """
        usable = filter(self.hub.is_usable, self._present() if among is None else among)
        suitable = self._suitable(usable, gang.spec, self._limit(gang.spec))
        unwanted = self._leases.allocator.unwanted(gang.id, suitable)
        spare = ByHost(gang.spec["strategy"], {}).capacity(unwanted)
        return max(min(spare, gang.spec["size"] or spare) - gang.count, 0)

    @handles_request(Reserve)
    def _reserve(self, request: Reserve, peer: Peer) -> None:
        lease = self.new_gang(request, peer)
        queue = partial(self.queue, lease, request)
        lacks = partial(self.lacks_workers, request, lease.count)
        if not waits_for_return(request.spec) and (lack := lacks()):
            raise InfeasibleError(f"{lease.title} {lack}")
        self.hub.service(InputService).when_ready(lease, request, queue, request.keys, lacks)

    @handles(Drain)
    def _drain(self, question: Drain, peer: Peer) -> tuple[str, list[str]]:
        (address,) = candidates.resolve(self.scheduler, [question.worker])
        self._departures.drain(address)
        holders = self._departures.holders(address)
        return address, [lease.title for lease in holders if lease.gang is None]

    def lacks_workers(self, request: Reserve, count: int) -> str:
        """Say which named workers have to come back before the request is queued, or return ""."""
        named = named_workers(request.spec) if request.again else ()
        return self.worker_names.shortfall(named, count) if named else ""

    def new_gang(self, request: Reserve, peer: Party) -> Lease:
        """Check a request, and make its lease. Nothing changes until that is deferred or queued."""
        spec, outer = request.spec, self._leases.enclosing(request.gang)
        require(Feature.GANGS)
        self._leases.limits.check(spec)
        if spec["exclusive"]:
            require(Feature.EXCLUSIVE)
            if outer is not None and outer.shares is not None:
                raise ValueError("a gang cannot be exclusive inside one that shares its workers")
        if candidates.declared(spec["uses"]):
            require(Feature.SHARES)
        count = spec["min_size"] or spec["size"] or len(named_workers(spec)) or 1
        lease = self._leases.new_lease(request, peer, "gang", (), count)
        lease.spec, lease.idle_limit = spec, seconds(spec["idle_timeout"])
        if lease.idle_limit is None and outer is None:
            lease.idle_limit = self._idle_timeout
        return lease

    def queue(self, lease: Lease, request: Reserve) -> None:
        """Work out which workers a gang may have, now that its data exists, and open its lease."""
        spec, outer, declared = lease.spec, lease.gang, candidates.declared(lease.uses)
        if not spec["fail_fast"]:
            candidates.check_resource_names(
                self.scheduler, {**(spec["resources"] or {}), **declared}
            )
        is_crowded = None
        if declared and (outer is None or outer.shares is None):
            is_crowded = partial(self._resources.is_crowded, declared)
        partitions = candidates.count_partitions(self.scheduler, request.parts)
        placement = ByHost(spec["strategy"], partitions, is_crowded, self._departures.time_left)
        size = spec["size"] or (_EVERY_WORKER if spec["min_size"] and not spec["workers"] else None)
        names = self._names(spec, size, placement, outer, request.again)
        most = size or len(names or ()) or 1
        count = min(spec["min_size"] or most, most)
        if names is not None:
            names = self._qualified(names, count, spec, placement, outer, request.again)
        self._leases.owners.check_size(names or ())
        lease.names, lease.count = names or (), count
        if spec["resources"] or spec["uses"] or spec["strategy"] in _STRICT:
            lease.needs = _describe(count, spec)
        waiter = self._waiters[lease] = _Waiter(request.parts, names, placement)
        try:
            if outer is None:
                group = waiter.group = self._group(spec)
                group.waiters[lease] = waiter
                if error := self._verdict(lease, waiter, group):
                    raise error
            self._leases.open(lease, request, waiter.group and waiter.group.key, placement, most)
        except BaseException:
            self.lease_freed(lease)
            raise

    def _group(self, spec: GangSpec) -> _Group:
        group = _Group(spec, self._limit(spec))
        if self._groups.setdefault(group.key, group) is group:
            self._refresh(group)
        return self._groups[group.key]

    def _limit(self, spec: GangSpec) -> float:
        """The seconds of lifetime that the gang needs of a worker: its own ``time_limit``, or 0.

        The cluster's default limit does not count, since it says nothing of how long a gang runs.
        """
        return (time_limit_of(spec) or 0) if self._minds_time else 0

    def _present(self) -> list[str]:
        return candidates.present(self.scheduler, self._departures.leaving)

    def _suitable(self, addresses: Iterable[str], spec: GangSpec, limit: float = 0) -> list[str]:
        if limit:
            addresses = [one for one in addresses if self._departures.time_left(one) >= limit]
        return candidates.offering(self.scheduler, addresses, spec["resources"] or {}, spec["uses"])

    def _names(
        self, spec: GangSpec, size: int | None, placement: ByHost, outer: Lease | None, again: bool
    ) -> list[str] | None:
        """The workers that the gang asks for or chooses from. None stands for any."""
        if named := named_workers(spec):
            find = (
                self.worker_names.addresses
                if again
                else partial(candidates.resolve, self.scheduler)
            )
            names = find(named)
            if size is not None and (spec["min_size"] or size) > len(names):
                raise ValueError(f"size is {size}, but workers has only {len(names)} distinct ones")
            return names
        if size is not None:
            return None if outer is None else list(outer.names)
        everyone, limit = (
            (self._present(), self._limit(spec)) if outer is None else (outer.names, 0)
        )
        names = sorted(self._suitable(everyone, spec, limit))
        names = [name for name in names if name in placement.partitions] or names
        return names if names or outer is not None else None

    def _qualified(
        self,
        names: list[str],
        count: int,
        spec: GangSpec,
        placement: ByHost,
        outer: Lease | None,
        again: bool,
    ) -> list[str]:
        """Those of ``names`` that can be members. Raise if too few can, since no more will come."""
        # A gang inside another may use members that are leaving, until they close.
        staying = set(self._present() if outer is None else candidates.present(self.scheduler))
        retiring = [name for name in names if name not in staying]
        if retiring and len(names) - len(retiring) < count:
            why = f"worker {self.hub.describe_worker(retiring[0])} is retiring"
            raise WorkerLostError(self._departures.describe(retiring) or why)
        members = staying if outer is None else set(outer.names)
        # A job that starts again waits for its workers to come back with more time.
        limit = self._limit(spec) if outer is None and not again else 0
        qualified = [name for name in self._suitable(names, spec, limit) if name in members]
        if outer is not None and (uses := spec["uses"]) is not None:
            has_room = partial(self._leases.allocator.could_lend, outer.id, uses)
            qualified = list(filter(has_room, qualified))
        if not placement.fits(qualified, count):
            among = "the chosen workers have"
            if outer is not None:
                outside = [name for name in names if name not in members]
                among = f"the enclosing gang {outer.title} has"
                among = f"{listing(outside)} are not members, so {among}" if outside else among
            needs = _describe(count, spec, limit)
            raise InfeasibleError(
                f"the gang needs {needs}; {among} {placement.capacity(qualified)}"
            )
        usable = [name for name in qualified if self.hub.is_usable(name)]
        return usable if outer is not None and placement.fits(usable, count) else qualified

    def lease_granted(self, lease: Lease) -> None:
        if (waiter := self._waiters.get(lease)) is None:
            return
        self.lease_freed(lease)
        members = set(lease.names)
        lease.names = tuple(name for name in waiter.asked or sorted(members) if name in members)
        if waiter.parts:
            homes = sharing.share_out(self.scheduler, lease.spec, waiter.parts, lease.names)
            lease.tell(Homes(lease.id, homes))
        if lease.spec["exclusive"]:
            self.hub.service(ExclusionService).fence(lease)

    def lease_freed(self, lease: Lease) -> None:
        if (waiter := self._waiters.pop(lease, None)) and waiter.group is not None:
            self._leave(lease, waiter.group)

    def _leave(self, lease: Lease, group: _Group) -> None:
        del group.waiters[lease]
        if not group.waiters and group.expiry is None:
            group.expiry = self.hub.loop.call_later(_LINGER, self._drop_if_unused, group)

    def describe_lease(self, lease: Lease) -> str:
        if lease.held and lease.on_workers and lease.gang is None:
            return self._departures.describe(lease.names)
        waiter = self._waiters.get(lease)
        if waiter is None or waiter.group is None or not lease.queued:
            return ""
        return self._shortfall(lease, waiter, waiter.group)

    def _drop_if_unused(self, group: _Group) -> None:
        group.expiry = None
        if not group.waiters:
            del self._groups[group.key]
            if group.aging is not None:
                group.aging.cancel()
            self._leases.allocator.drop_group(group.key)

    def _refresh(self, group: _Group) -> None:
        offering = self._suitable(self._present(), group.spec, group.limit)
        group.present = {address: None for address in offering if address not in self.hub.unfit}
        if group.aging is not None:
            group.aging.cancel()
        if group.limit and (left := self._departures.least_time_left(offering)) < math.inf:
            first = min(offering, key=self._departures.time_left)
            group.aging = self.hub.loop.call_later(left - group.limit, self._recheck, first)
        quarantined = self._leases.recovery.quarantined
        usable = filter(self.hub.is_usable, group.present)
        group.usable = {address: None for address in usable if address not in quarantined}
        self._leases.apply(
            self._leases.allocator.set_group(group.key, group.usable, group.spec["uses"])
        )

    def _verdict(
        self, lease: Lease, waiter: _Waiter, group: _Group, lost: str = ""
    ) -> Exception | None:
        """If the cluster cannot meet a waiter, warn it once, or return the error that ends it."""
        if waiter.placement.fits(waiter.among(group.present), lease.count):
            return None
        if unfit := self._suitable(waiter.among(self.hub.unfit), group.spec):
            return GangError(self.hub.unfit[unfit[0]])
        if waiter.asked is not None and lost:
            is_planned = any(address in self._departures.leaving for address in waiter.asked)
            return (PreemptedError if is_planned and lease.can_move else WorkerLostError)(lost)
        text = f"{lease.title} {self._shortfall(lease, waiter, group)}"
        if lease.spec["fail_fast"]:
            return InfeasibleError(text)
        if not waiter.warned:
            waiter.warned = True
            lease.tell(Warn(lease.id, f"{text}. It waits for workers to join."))
        return None

    def _shortfall(self, lease: Lease, waiter: _Waiter, group: _Group) -> str:
        placement, present = waiter.placement, waiter.among(group.present)
        text = f"needs {_describe(lease.count, lease.spec, group.limit)}"
        text += f", the cluster has {placement.capacity(present)}"
        if not placement.fits(present, lease.count):
            leaving = self._departures.describe(waiter.among(self._departures.leaving))
            return f"{text}, and {leaving}" if leaving else text
        held_up = [self._why_unusable(a) for a in present if a not in group.usable]
        return f"{text}, but {listing(held_up, 3)}"

    def _why_unusable(self, address: str) -> str:
        why = "paused" if address in self.hub.workers else "still connecting"
        if address in self.hub.surplus:
            why = "about to be scaled away"
        if address in self._leases.recovery.quarantined:
            why = "quarantined"
        return f"{self.hub.describe_worker(address)} is {why}"

    def worker_changed(self, address: str) -> None:
        self.worker_names.note(address)
        if self._departures.has_lifetimes and not self._minds_time:
            self._minds_time = True
            self._regroup()
        self._recheck(address)

    def _regroup(self) -> None:
        """Regroup the waiters by time limit, before the first worker with a lifetime is granted."""
        for lease, waiter in list(self._waiters.items()):
            if waiter.group is None or not lease.queued or not self._limit(lease.spec):
                continue
            group = self._group(lease.spec)
            if lease.queued:  # Making the group may have let the allocator grant any waiter.
                self._leave(lease, waiter.group)
                waiter.group, group.waiters[lease] = group, waiter
                self._leases.apply(self._leases.allocator.regroup(lease.id, group.key))

    def worker_staying(self, address: str) -> None:
        self._recheck(address)

    def quarantine_changed(self, address: str) -> None:
        self._recheck(address)

    def worker_leaving(self, address: str, why: str) -> None:
        """Take the worker out of the groups, before the end of its leases lets it be granted."""
        self._recheck(address, why)

    def _recheck(self, address: str, lost: str = "") -> None:
        for group in list(self._groups.values()):
            before = len(group.present)
            self._refresh(group)
            if len(group.present) < before or address in self.hub.unfit:
                for lease, waiter in list(group.waiters.items()):
                    concerned = lease.queued and (waiter.asked is None or address in waiter.asked)
                    if concerned and (error := self._verdict(lease, waiter, group, lost)):
                        self._leases.revoke(lease, to_problem(error))
        self._leases.tell_wanted()

    def demand(self) -> int:
        """How many workers gangs need, for adaptive scaling.

        That is those that are held or asked for by name, and room for the other waiters. Workers
        that those waiters cannot use are added, so that they do not count as that room.
        """
        taken = set(self._leases.needed_workers())
        shapes = (lease for lease in self._waiters if not lease.names)
        wanted = candidates.workers_for(self.scheduler, [(one.count, one.uses) for one in shapes])
        if wanted:
            taken.update(a for a in self.hub.workers if not self.hub.is_usable(a))
            taken.update(self._departures.leaving, self._too_old())
        return len(taken) + wanted + bool(self.hub.service(ExclusionService).kept_waiting())

    def _too_old(self) -> Iterable[str]:
        """The workers that end before a waiter's time limit, although new ones would not."""
        limits = [group.limit for group in self._groups.values() if group.waiters]
        for address, (lifetime, _) in self.hub.lifetimes.items():
            if any(self._departures.time_left(address) < limit < lifetime for limit in limits):
                yield address


def _describe(count: int, spec: GangSpec, limit: float = 0) -> str:
    text = plural(count, "worker")
    if needs := {**(spec["resources"] or {}), **(spec["uses"] or {})}:
        text += f" with {printable(amounts(needs))}"
    text += _STRICT.get(spec["strategy"], "")
    return f"{text} whose lifetime covers its time_limit of {limit:g} s" if limit else text
