"""Explains waits outside our own queue: for a worker, for a thread, or on a closed port."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask import steering
from dask_gang._dask.scheduler import module_of
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.scheduler.confinement import ConfinementService
from dask_gang._hosting.processes.scheduler import in_processes
from dask_gang._hosting.scheduler import HostingService
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._text import amounts, clip_name, listing, plural, printable
from dask_gang._trainers import xgboost
from dask_gang._trainers.ports import SCHEDULER, ProbeService, Route, UsesOwnPorts, routes_among

#: A status looks at this many tasks at most, for each gang and among those without a worker.
_TASKS = 10_000
#: A gang whose own tasks fill a worker's threads counts as waiting only once those have run for
#: this many seconds.
_LONG = 1
#: The seconds after which a training's ports are tried, and between tries while some are closed.
_FIRST_PROBE, _NEXT_PROBE = 1, 10
_PARTNERS = 4


class WaitService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        #: For each lease that may be a training's, the timer for the next check of its ports.
        self._looks: dict[Lease, asyncio.TimerHandle] = {}
        #: The runs whose ranks on threads have begun to set a framework's group up.
        self._grouped: set[Lease] = set()
        self._closed_ports: dict[Lease, str] = {}
        #: Routes that were found open are not tried again, so an open cluster is probed once.
        self._open_routes: set[Route] = set()
        leases = hub.service(LeaseService)
        leases.observers.append(self)
        for lease in leases.leases.values():  # Stock locks may be older than the plugin.
            if lease.held:
                self.lease_granted(lease)

    def describe_lease(self, lease: Lease) -> str:
        if not lease.held:
            return ""
        if lease.kind == "gang":
            tasks = self.hub.service(ConfinementService).tasks_of(lease)
        else:
            tasks = list(self._xgboost_ranks(lease)) if lease.kind == "stock" else []
        return "; ".join(filter(None, [self._closed_ports.get(lease), self._for_threads(tasks)]))

    # Workers

    def report(self) -> dict[str, Any]:
        entries: dict[str, dict[str, Any]] = {}
        reasons: dict[str, str] = {}
        for task in itertools.islice(steering.unplaced(self.scheduler), _TASKS):
            needs = repr((steering.restrictions_of(task), task.resource_restrictions))
            reason = reasons.get(needs) or reasons.setdefault(needs, self._why_unplaced(task))
            if reason not in entries:
                entries[reason] = {
                    "name": str(task.key),
                    "owner": next((client.client_key for client in task.who_wants or ()), None),
                    "age": steering.unplaced_for(self.scheduler, task),
                    "count": 0,
                    "reason": reason,
                }
            entries[reason]["count"] += 1
        return {"unplaced": list(entries.values())}

    def _why_unplaced(self, task: TaskState) -> str:
        names, hosts, loose = steering.restrictions_of(task)
        workers = self.scheduler.workers
        allowed = list(workers)
        if (names or hosts) and not loose:
            allowed = [
                a for a, w in workers.items() if a in (names or ()) or w.host in (hosts or ())
            ]
            if not allowed:
                wanted = sorted(map(str, [*(names or ()), *(hosts or ())]))
                if len(wanted) == 1:
                    return f"needs worker {printable(wanted[0])}, which is not in the cluster"
                return f"needs one of the workers {listing(wanted)}, and none is in the cluster"
        if not allowed:
            return "needs a worker, and the cluster has none"
        resources = {} if loose else task.resource_restrictions or {}
        needs = printable(amounts(resources))
        if not (offering := candidates.offering(self.scheduler, allowed, resources)):
            return f"needs {needs}, which none of the workers that it may use has"
        named = listing([self.hub.describe_worker(address) for address in offering], 3)
        if all(workers[address].status != Status.running for address in offering):
            return f"needs a worker that is paused or retiring: {named}"
        return f"needs {needs + ' of ' if needs else ''}a worker that a gang holds: {named}"

    # Threads

    def _for_threads(self, tasks: list[TaskState]) -> str:
        """Say which of the tasks, or of their dependencies, lack a free thread, or return ""."""
        own = set(tasks)
        waiting: Counter[WorkerState] = Counter()
        queued = 0
        for task in itertools.islice(_with_inputs(tasks), _TASKS):
            queued += task.state == "queued"
            if (worker := task.processing_on) is not None and task not in worker.executing:
                waiting[worker] += 1
        count, obstacles = queued, []
        for worker, number in waiting.items():
            if (running := steering.holding_threads(worker)) is None:
                continue
            if any(task in own and seconds < _LONG for task, seconds in running.items()):
                continue
            keys = [f"task {clip_name(task.key, 60)}" for task in running]
            taken_by = listing(keys, 2) or "tasks that were cancelled or have just begun"
            where = self.hub.describe_worker(worker.address)
            obstacles.append(f"all threads of worker {where} are taken by {taken_by}")
            count += number
        if not obstacles and queued:
            obstacles.append("all threads of the cluster are taken")
        if not obstacles:
            return ""
        return f"waits for a free thread for {plural(count, 'task')}: {listing(obstacles, 3)}"

    # Ports

    @handles(UsesOwnPorts)
    def _on_own_ports(self, message: UsesOwnPorts, peer: Peer) -> None:
        host = self.hub.service(HostingService).hosts.get(message.id)
        if host is not None and host.lease in self._looks:
            self._grouped.add(host.lease)

    def lease_granted(self, lease: Lease) -> None:
        is_run = lease.kind == "run" or (lease.kind == "gang" and lease.job is not None)
        may_train = is_run or lease.kind in ("turn", "stock")
        if may_train and lease.names and all(n in self.scheduler.workers for n in lease.names):
            self._look_in(_FIRST_PROBE, lease)

    def lease_ended(self, lease: Lease) -> None:
        if (look := self._looks.pop(lease, None)) is not None:
            look.cancel()
            self._grouped.discard(lease)
            self._closed_ports.pop(lease, None)

    def worker_lost(self, address: str, how: str) -> None:
        self._open_routes = {route for route in self._open_routes if address not in route}

    def _look_in(self, seconds: float, lease: Lease) -> None:
        self._looks[lease] = self.hub.loop.call_later(seconds, self._look, lease)

    def _look(self, lease: Lease) -> None:
        members = [str(name) for name in lease.names]
        routes = routes_among(members, _PARTNERS)
        if lease.kind in ("turn", "stock") and any(self._xgboost_ranks(lease)):
            needs = "XGBoost needs"
            routes += [Route(member, SCHEDULER) for member in members]
        elif lease.kind == "turn" or lease in self._grouped:
            needs = "its framework needs"
        elif lease.kind != "stock" and in_processes(lease):
            needs = "PyTorch, XGBoost or JAX would need"
        else:
            return self._look_in(_FIRST_PROBE, lease)
        if untried := [route for route in routes if route not in self._open_routes]:
            self.hub.background.start(self._probe(lease, untried, needs))
        else:
            self._closed_ports.pop(lease, None)

    async def _probe(self, lease: Lease, routes: list[Route], needs: str) -> None:
        probes = await self.hub.service(ProbeService).probe(routes)
        self._open_routes.update(Route(p.source, p.target) for p in probes if p.problem == "")
        if lease not in self._looks:
            return
        closed = [
            f"{self._name(p.source)} cannot reach {self._name(p.target)} ({p.problem})"
            for p in probes
            if p.problem
        ]
        if closed:
            self._closed_ports[lease] = (
                f"{needs} to connect on ports other than Dask's, where {listing(closed, 2)}. "
                "See 'dask gang check'"
            )
        # With none closed, a worker may have been too busy to answer, so look again soon.
        self._look_in(_NEXT_PROBE if closed else _FIRST_PROBE, lease)

    def _name(self, address: str) -> str:
        return address if address == SCHEDULER else f"worker {self.hub.describe_worker(address)}"

    def _xgboost_ranks(self, lease: Lease) -> Iterator[TaskState]:
        for worker in filter(None, map(self.scheduler.workers.get, lease.names)):
            yield from (task for task in worker.processing if module_of(task) == xgboost.MODULE)


def _with_inputs(tasks: Iterable[TaskState]) -> Iterator[TaskState]:
    """The unfinished tasks and all that they wait for. Those that are ready come first."""
    pending = sorted(filter(steering.is_unfinished, tasks), key=lambda t: not t.waiting_on)
    seen = set(pending)
    while pending:
        yield (task := pending.pop())
        new = (task.waiting_on or set()) - seen
        seen |= new
        pending += new
