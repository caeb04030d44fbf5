"""Connects the allocator and the life of each lease to a cluster: its owners, clock and workers."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from dask_gang._channel.messages import Ended, Problem, to_error, to_problem
from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._errors import DeadlockError, GangError, LeaseLostError, WorkerLostError
from dask_gang._leases import messages
from dask_gang._leases.allocator import (
    Allocator,
    Deadlocked,
    Decision,
    Granted,
    Name,
    Placement,
    Preempted,
)
from dask_gang._leases.departures import Departures
from dask_gang._leases.explain import Explainer, SlowWaits
from dask_gang._leases.fair_order import FairOrder
from dask_gang._leases.lease import FAILURES, Kind, Lease, Observers
from dask_gang._leases.life import SETTLED, Effect, Effects, Event, State
from dask_gang._leases.limits import TimeLimits
from dask_gang._leases.messages import Acquire
from dask_gang._leases.notices import Notices
from dask_gang._leases.owners import Owners
from dask_gang._leases.recovery import Recovery
from dask_gang._leases.share import as_share
from dask_gang._leases.timeouts import Timeouts
from dask_gang._runtime import settings
from dask_gang._runtime.loops import run_logged
from dask_gang._spec import DEFAULTS, THREADS, time_limit_of

logger = logging.getLogger("dask_gang")

_REMEMBERED_ABORTS = 1000


class LeaseService(Service):
    """Feeds events to the allocator and to each lease's `Life`, and does what those two decide."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.leases: dict[str, Lease] = {}
        self._order = FairOrder(
            hub.background, self.leases, lambda: self.apply(self.allocator.tick())
        )
        # The first token is the time, so that tokens keep growing after a scheduler restart.
        self._allocator = Allocator(
            settings.MAX_OVERTAKES.get(), time.time_ns() // 1000, self._order.fairness
        )
        self.owners = Owners()
        self.limits = TimeLimits()
        self.notices = Notices(hub.loop, self)
        self.observers = Observers()
        #: Why each recently aborted gang, run or turn ended, to fail its work that arrives late.
        self.aborts: dict[str, Problem] = {}
        self.recovery = Recovery(
            hub,
            self.occupy,
            self.leases,
            functools.partial(self.observers.notify, "quarantine_changed"),
        )
        self.explainer = Explainer(hub, self.allocator, self.leases, self.recovery, self.observers)
        self._slow = SlowWaits(hub, self.explainer)
        self._timeouts = Timeouts(hub.loop, self.explainer, self.revoke)
        self.departures = Departures(
            hub, self.leases, self.notices, self.observers, self.recovery.restarting
        )
        self._watched: dict[Lease, None] = {}
        self._decisions: deque[Decision] = deque()
        self._applying = False
        self._effects = {effect: getattr(self, f"_{effect.name.lower()}") for effect in Effect}

    # For the other services

    @property
    def allocator(self) -> Allocator:
        """The allocator, set to the present time, since it has no clock of its own."""
        self._allocator.set_time(time.monotonic())
        return self._allocator

    def queue(self) -> list[str]:
        """The ids of the waiters, in the order in which they are served."""
        clearing = [id for id, lease in self.leases.items() if lease.life.state is State.CLEARING]
        deferred = [id for id, lease in self.leases.items() if lease.deferred]
        return clearing + self.allocator.waiters() + deferred

    def find(self, shown_id: str) -> Lease | None:
        """The lease that users know by this id."""
        aliased = (lease for lease in self.leases.values() if lease.alias == shown_id)
        return self.leases.get(shown_id) or next(aliased, None)

    def held(self, id: str | None) -> Lease | None:
        lease = self.leases.get(id) if id is not None else None
        return lease if lease is not None and lease.held else None

    def enclosing(self, gang: str | None) -> Lease | None:
        """The gang with this id, if it is held. If it was aborted, raise the reason."""
        if gang is not None and gang in self.aborts:
            raise to_error(self.aborts[gang])
        return self.held(gang)

    def new_lease(
        self, request: Acquire, peer: Party, kind: Kind, names: Sequence[Name], count: int
    ) -> Lease:
        """Check a request against the size limits and make its lease, for `defer` or `open`."""
        self.owners.check_size(names)
        self.owners.check_room(peer)
        worker = request.worker
        if (
            worker is not None
            and worker not in self.scheduler.workers
            and not request.may_be_foreign
        ):
            raise WorkerLostError(f"worker {worker}, on which this code runs, left the cluster")
        lease = Lease(request.id, kind, names, count, request.name, request.priority, request.ttl)
        lease.owner = peer.label if worker is None else f"{request.task} on {worker}"
        lease.peer, lease.worker, lease.gang = peer, worker, self.held(request.gang)
        lease.requeues = request.requeues
        return lease

    def defer(self, lease: Lease, request: Acquire) -> None:
        """Register a request that cannot be queued yet. A later `open` queues it."""
        self.handle_event(lease, Event.DEFER)
        self._take_in(lease)
        self._watch_wait(lease, request.timeout)

    def open(
        self,
        lease: Lease,
        request: Acquire,
        group: Hashable = None,
        placement: Placement | None = None,
        most: int | None = None,
    ) -> None:
        """Queue a lease for its own names, for those of ``group``, or for those in both."""
        parent = self.held(request.parent) or lease.gang
        if lease.spec is not DEFAULTS:
            lease.time_limit = self.limits.choose(lease.spec, takes_workers=group is not None)
        decisions = self.allocator.request(
            lease.id,
            lease.names,
            lease.count,
            most=most,
            group=group,
            priority=lease.priority,
            parent=None if parent is None else parent.id,
            lends=lease.kind in ("gang", "run"),
            placement=placement,
            uses=lease.uses,
            preemptible=lease.spec["preemptible"],
            account=lease.spec["account"] or "",
            limit=lease.time_limit,
            is_stated=lease.time_limit == time_limit_of(lease.spec),
            borrows=lease.spec["preemptible"] and lease.asks_again,
            place=request.place,
        )
        if was_deferred := lease.deferred:
            self.handle_event(lease, Event.QUEUE)
        else:
            self._take_in(lease)
        self.apply(decisions)
        if lease.waiting and not was_deferred:
            self._watch_wait(lease, request.timeout)
        if not lease.waiting:
            return
        self._order.keep_ticking()
        if request.tell_queued:
            lease.tell(messages.Queued(lease.id))
        self.tell_wanted()

    def grant(self, lease: Lease) -> None:
        """Grant a ``CLEARING`` lease, once Dask's tasks have left the resources that it uses."""
        if lease.life.state is State.CLEARING:
            self.handle_event(lease, Event.GRANT)
            if lease.held:
                # The allocator has counted the time limit from the assignment, which was earlier.
                self.notices.restart_clock(lease)

    def renew(self, lease: Lease) -> None:
        self.handle_event(lease, Event.RENEW)

    def watch(self, lease: Lease) -> None:
        """Send the owner one `Wanted`, once others wait for its names or a member is leaving."""
        self._watched[lease] = None
        self.tell_wanted()

    def give_way(self, lease: Lease) -> None:
        """If this lease or a gang around it has notice, end that gang now."""
        if (gang := lease.yielding) is not None:
            self.notices.end(gang)

    def release(self, lease: Lease, *, aborted: bool = False, failure: str | None = None) -> None:
        """End a lease on its owner's behalf, unless it has ended. ``failure`` says why."""
        if lease.life.state is State.YIELDING:
            # Inner leases would inherit the workers without the notice, so they end too.
            self._revoke_inner(lease, self.notices.why(lease))
        if lease.waiting or lease.held:
            lease.failure = failure
            self.handle_event(lease, Event.ABORT if aborted else Event.RELEASE)

    def revoke(self, lease: Lease, problem: Problem) -> None:
        """End a lease and tell its owner why, unless it has ended."""
        if lease.waiting or lease.held:
            lease.problem = problem
            self.handle_event(lease, Event.REVOKE)

    def revoke_all(self, leases: Iterable[Lease], problem: Problem) -> None:
        """Revoke leases, the waiters first and in reverse, so that none is granted on the way."""
        leases = list(leases)
        for lease in [lease for lease in reversed(leases) if lease.waiting] + leases:
            self.revoke(lease, problem)

    def stop_draining(self, lease: Lease) -> None:
        """Free the workers of a lease that has ended, whatever still runs on them."""
        for address in list(lease.life.occupants):
            self._vacate(lease, address)

    def occupy(self, lease: Lease, address: str, what: str) -> Callable[[], None]:
        """Mark a worker as running the code ``what``, and return the function that unmarks it.

        Until then the next gang does not get the worker, even if the lease has ended.
        """
        ticket = object()
        self._carry_out(lease, lease.life.occupy(address, ticket, what))

        def done() -> None:
            tickets = lease.life.occupants.get(address)
            if tickets and tickets.pop(ticket, None) is not None and not tickets:
                self._vacate(lease, address)

        return done

    def apply(self, decisions: list[Decision]) -> None:
        """Carry out the allocator's decisions in order, and then those that follow from them."""
        self._decisions.extend(decisions)
        if self._applying:
            return
        self._applying = True
        try:
            while self._decisions:
                decision = self._decisions.popleft()
                if (lease := self.leases.get(decision.id)) is not None:
                    self._decide(lease, decision)
        finally:
            self._applying = False

    def tell_wanted(self) -> None:
        for lease in list(self._watched):
            waiters = (self.leases[id] for id in self.allocator.waiters_for(lease.id))
            others = ((other.peer, other.name) != (lease.peer, lease.name) for other in waiters)
            if any(others) or self.departures.describe(lease.names):
                del self._watched[lease]
                lease.tell(messages.Wanted(lease.id))

    async def after_probes(self, lease: Lease) -> Problem | None:
        """Wait briefly for `Lease.probes`, and return why the lease was revoked, if it was.

        A trainer's error may be caused by a worker's death that the scheduler has not seen yet.
        """
        await asyncio.wait(lease.probes, timeout=1)
        return lease.problem

    def _take_in(self, lease: Lease) -> None:
        self.leases[lease.id] = lease
        self.owners.add(lease)
        if lease.gang is not None:
            lease.gang.inner[lease] = None
        self.observers.notify("lease_requested", lease)

    def _watch_wait(self, lease: Lease, timeout: float | None) -> None:
        self._slow.add(lease)
        self._timeouts.start_wait(lease, timeout)

    # Events

    def _decide(self, lease: Lease, decision: Decision) -> None:
        state = lease.life.state
        if isinstance(decision, Granted):
            if state is State.WAITING:
                lease.names, lease.token = decision.names, decision.token
                lease.count, lease.place = len(lease.names), self._allocator.place(lease.id)
                self._note_shares(lease)
                self.handle_event(lease, Event.ASSIGN if lease.clears else Event.GRANT)
                if lease.held and lease.outer_limit is not None:
                    # The allocator does not know of the limit inherited from an outer gang.
                    self.notices.restart_clock(lease)
        elif isinstance(decision, Deadlocked):
            if state is State.WAITING:
                self.revoke(lease, to_problem(DeadlockError(self.explainer.cycle(decision))))
        elif isinstance(decision, Preempted):
            self.notices.preempt(lease)
        else:
            self.notices.spare(lease)

    def _note_shares(self, lease: Lease) -> None:
        if lease.uses is not None:
            workers, stock = self.scheduler.workers, self.allocator.share
            lease.shares = {
                address: as_share(stock(lease.id, address), lease.uses, workers[address].resources)
                for address in lease.names
                if address in workers
            }
        elif lease.gang is not None:
            lease.shares = lease.gang.shares

    def handle_event(self, lease: Lease, event: Event) -> None:
        self._carry_out(lease, lease.life.handle(event))

    def _carry_out(self, lease: Lease, effects: Effects) -> None:
        for effect in effects:
            try:
                self._effects[effect](lease)
            except FAILURES as error:
                # The later effects free the names, so they must still run.
                logger.exception("Failed to carry out %s for %s", effect.name, lease.id)
                why = GangError(f"the scheduler failed to serve {lease.title}: {error!r}")
                self.hub.loop.call_soon(self.revoke, lease, to_problem(why))

    def _vacate(self, lease: Lease, address: str) -> None:
        settled = lease.life.state in SETTLED
        effects = lease.life.vacate(address)
        lease.active_at = time.monotonic()
        if settled:
            self.observers.notify("lease_vacated", lease)
            run_logged(functools.partial(self.recovery.vacated, lease, address))
        self._carry_out(lease, effects)

    # Effects. Each method has the name of its `Effect`.

    def _start_ttl(self, lease: Lease) -> None:
        self._timeouts.start_ttl(lease)

    def _announce_assignment(self, lease: Lease) -> None:
        self.observers.notify("lease_assigned", lease)

    def _announce_grant(self, lease: Lease) -> None:
        assert lease.token is not None
        lease.since = time.monotonic()
        self._slow.discard(lease)
        self.notices.start_clock(lease)
        self.observers.notify("lease_granted", lease)
        share = next(iter(lease.shares.values()), None) if lease.shares else None
        threads = None if share is None else share.threads
        left = self.departures.least_time_left(lease.names)
        terms = threads, lease.place, lease.time_limit, left if left < math.inf else None
        lease.tell(messages.LeaseGranted(lease.id, lease.names, lease.token, *terms))
        if lease.gang is not None and lease.kind == "gang" and lease.preempted:
            lease.tell(messages.Preempting(lease.id, True))

    def _give_notice(self, lease: Lease) -> None:
        self.notices.give(lease)

    def _withdraw_notice(self, lease: Lease) -> None:
        self.notices.withdraw(lease)

    def _detach(self, lease: Lease) -> None:
        lease.set_timer(None)
        lease.cancel_notice()
        lease.stop_clock()
        self._slow.discard(lease)
        self._watched.pop(lease, None)
        if lease.gang is not None:
            del lease.gang.inner[lease]
            lease.gang.active_at = time.monotonic()
        self.owners.remove(lease)

    def _tell_owner(self, lease: Lease) -> None:
        assert lease.problem is not None
        lease.tell(Ended(lease.id, lease.problem))

    def _abort_inner(self, lease: Lease) -> None:
        if lease.on_workers:
            why = LeaseLostError(f"{lease.title} was ended by an error or an interruption")
            problem = self.aborts[lease.id] = lease.problem or to_problem(why)
            if len(self.aborts) > _REMEMBERED_ABORTS:
                del self.aborts[next(iter(self.aborts))]
            self._revoke_inner(lease, problem)

    def _revoke_inner(self, lease: Lease, problem: Problem) -> None:
        members = set(lease.names)
        inner = (i for i in lease.inner if i.deferred or not members.isdisjoint(i.names))
        self.revoke_all(inner, problem)

    def _announce_end(self, lease: Lease) -> None:
        self.notices.pass_limit_on(lease)
        # The inner leases that outlive this one now belong to the gang around it.
        for inner in lease.inner:
            inner.gang = lease.gang
            if lease.gang is not None:
                lease.gang.inner[inner] = None
        lease.inner.clear()
        self.observers.notify("lease_ended", lease)

    def _settle(self, lease: Lease) -> None:
        lease.since = time.monotonic()
        self.handle_event(lease, Event.SETTLE)

    def _start_grace(self, lease: Lease) -> None:
        if (grace := self.recovery.grace) is not None:
            lease.set_timer(
                self.hub.loop.call_later(grace, self.handle_event, lease, Event.GRACE_OVER)
            )

    def _free_idle_names(self, lease: Lease) -> None:
        idle = [name for name in self.allocator.held(lease.id) if name not in lease.life.occupants]
        self.observers.notify("lease_shrinking", lease, idle)
        self.apply(self.allocator.shrink(lease.id, idle))

    def _recover(self, lease: Lease) -> None:
        self.recovery.recover(lease)

    def _free(self, lease: Lease) -> None:
        lease.set_timer(None)
        del self.leases[lease.id]
        self.observers.notify("lease_freed", lease)
        # The allocator has already dropped a request that deadlocked.
        if lease.id in self.allocator.requests:
            self.apply(self.allocator.release(lease.id))

    # The hub's hooks

    def client_left(self, peer: Peer) -> None:
        problem = to_problem(LeaseLostError(f"the owner, {peer.label}, left the cluster"))
        self.revoke_all(self.owners.leases_of(peer), problem)

    def worker_changed(self, address: str) -> None:
        if (worker := self.scheduler.workers.get(address)) is not None:
            self.departures.worker_changed(address)
            capacity = {**worker.resources, THREADS: worker.nthreads}
            self.apply(self.allocator.set_capacity(address, capacity))

    def worker_lost(self, address: str, how: str) -> None:
        how = self.recovery.restarting.get(address, how)
        problem = to_problem(WorkerLostError(f"worker {self.hub.describe_worker(address)} {how}"))
        self.observers.notify("worker_leaving", address, problem[1])
        self.departures.worker_lost(address)
        leases = list(self.leases.values())
        self.revoke_all((lease for lease in leases if self._needs(lease, address)), problem)
        if address not in self.scheduler.workers:
            self.allocator.set_capacity(address, None)
            self.revoke_all((lease for lease in leases if lease.worker == address), problem)
        for lease in leases:
            if address in lease.life.occupants:
                lease.problem = lease.problem or problem
                # A worker that is retiring still runs its ranks.
                if address not in self.hub.workers:
                    self._vacate(lease, address)

    def reset(self, problem: Problem) -> None:
        self.revoke_all(self.leases.values(), problem)

    def report(self) -> dict[str, object]:
        fields = ("name", "weight", "usage", "holds", "waiters")
        return {
            "accounts": [dict(zip(fields, row, strict=True)) for row in self.allocator.accounts()]
        }

    def busy(self) -> bool:
        """Whether code runs under a lease or a gang waits. Dask counts a waiting task too."""
        leases = self.leases.values()
        return any(one.life.occupants or (one.kind == "gang" and one.waiting) for one in leases)

    def needed_workers(self) -> Iterable[str]:
        for lease in self.leases.values():
            yield from (name for name in lease.names if name in self.scheduler.workers)

    def _needs(self, lease: Lease, address: str) -> bool:
        """Whether the lease has to end when this worker is lost.

        A waiter that draws on a group may do without the worker. The observers decide that, in
        `LeaseObserver.worker_leaving`.
        """
        named = lease.on_workers and lease.id in self.leases and address in lease.names
        return named and not lease.deferred and not self.allocator.draws_on_group(lease.id)
