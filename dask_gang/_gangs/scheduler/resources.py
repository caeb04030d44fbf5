"""Counts what gangs use of a worker's declared resources against Dask's tasks, and the reverse.

The allocator knows only gangs. So each member withholds a gang's part from the tasks that have not
started, and the gang is granted when those that are running have made room.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_gang._channel.messages import handles, to_problem
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._dask import resources, steering
from dask_gang._errors import DeadlockError
from dask_gang._gangs import withholding
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.withholding import DRAWS_ON, SLACK, WITHHOLD
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime.annotations import GANG
from dask_gang._runtime.scope import task_label
from dask_gang._text import amounts, listing, plural, printable


class ResourceService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self)
        #: For each worker, the gangs whose resources it withholds, each with the leases that still
        #: need those: a run that has not stopped keeps the resources of a gang that has ended.
        self._withheld: dict[str, dict[Lease, set[Lease]]] = {}
        #: For each of those leases, the gang whose resources it uses.
        self._gangs: dict[Lease, Lease] = {}
        #: For each gang that is not yet granted, the tasks in its way on each member.
        self._unclear: dict[Lease, dict[str, Sequence[Key]]] = {}
        self._held_back: dict[str, Sequence[Key]] = {}
        self._patches = ExitStack()
        hub.teardown.callback(self._patches.close)

    def is_crowded(self, wanted: Mapping[str, float], address: str) -> bool:
        """Whether the tasks that a worker has been given leave too little for one more gang."""
        if address not in self.scheduler.workers:
            return False
        taken = resources.assigned(self.scheduler, address)
        return any(
            taken.get(name, 0) > SLACK and taken[name] + amount > self._left(address, name) + SLACK
            for name, amount in wanted.items()
        )

    def _left(self, address: str, name: str, own: object = None) -> float:
        others = (gang.uses or {} for gang in self._withheld.get(address, ()) if gang.id != own)
        declared = self.scheduler.workers[address].resources.get(name, 0)
        return declared - sum(candidates.declared(uses).get(name, 0) for uses in others)

    def _has_room(self, task: TaskState, address: str) -> bool:
        return address not in self._withheld or all(
            amount <= self._left(address, name, withholding.gang_of(task)) + SLACK
            for name, amount in (task.resource_restrictions or {}).items()
        )

    def lease_assigned(self, lease: Lease) -> None:
        if not self._withheld:
            self._patches.enter_context(resources.preferring(self.scheduler, self._has_room))
        self._gangs[lease] = lease
        self._unclear[lease] = dict.fromkeys(lease.names, ())
        for address in lease.names:
            self._withheld.setdefault(address, {})[lease] = {lease}
            self._send(address, lease, candidates.declared(lease.uses))

    def lease_granted(self, lease: Lease) -> None:
        if lease.gang is not None and lease.on_workers and (gang := self._gangs.get(lease.gang)):
            self._gangs[lease] = gang
            for address in lease.names:
                self._withheld.get(address, {}).get(gang, set()).add(lease)

    def lease_shrinking(self, lease: Lease, names: Iterable[str]) -> None:
        if (gang := self._gangs.get(lease)) is None:
            return
        for address in names:
            if lease in (keepers := self._withheld.get(address, {}).get(gang, set())):
                keepers.remove(lease)
                if not keepers:
                    self._give_back(address, gang)

    def lease_freed(self, lease: Lease) -> None:
        if lease in self._gangs:
            self.lease_shrinking(lease, lease.names)
            self._unclear.pop(lease, None)
            del self._gangs[lease]

    def _give_back(self, address: str, gang: Lease) -> None:
        self._send(address, gang, None)
        del self._withheld[address][gang]
        if not self._withheld[address]:
            del self._withheld[address]
            self._held_back.pop(address, None)
        if not self._withheld:
            self._patches.close()

    def _send(self, address: str, gang: Lease, uses: Mapping[str, float] | None) -> None:
        if address in self.hub.workers:
            self.scheduler.worker_send(address, {"op": WITHHOLD, "gang": gang.id, "amounts": uses})

    @handles(withholding.TasksInTheWay)
    def _in_the_way(self, message: withholding.TasksInTheWay, peer: Peer) -> None:
        if (gang := self._leases.leases.get(message.gang)) is None or gang not in self._unclear:
            return
        if (error := self._waits_for_owner(gang, peer.id, message.keys)) is not None:
            return self._leases.revoke(gang, to_problem(error))
        unclear = self._unclear[gang]
        unclear[peer.id] = message.keys
        if not message.keys:
            del unclear[peer.id]
        if not unclear:
            del self._unclear[gang]
            self._leases.grant(gang)

    def _waits_for_owner(self, gang: Lease, address: str, keys: Sequence[Key]) -> Exception | None:
        """A `DeadlockError` if the task that asked for the gang holds the resources that it needs.

        The task keeps its resources until it ends, and its gangs end with it.
        """
        own = (key for key in keys if gang.owner == f"{task_label(key)} on {address}")
        for task in filter(None, map(self.scheduler.tasks.get, own)):
            has, uses = task.resource_restrictions or {}, candidates.declared(gang.uses)
            total = self.scheduler.workers[address].resources
            if any(has.get(name, 0) + uses[name] > total.get(name, 0) + SLACK for name in uses):
                return DeadlockError(
                    f"deadlock: {gang.title} needs {printable(amounts(uses))} on worker "
                    f"{self.hub.describe_worker(address)}, where the task that asked for it holds "
                    f"{printable(amounts(has))}. Submit that task without resources."
                )
        return None

    @handles(withholding.HeldBack)
    def _on_held_back(self, message: withholding.HeldBack, peer: Peer) -> None:
        if peer.id in self._withheld:
            self._held_back[peer.id] = message.keys
            for key in message.keys:
                resources.move_if_possible(self.scheduler, key, peer.id)

    def graph_added(self, graph: Graph) -> None:
        id = graph.annotations.get(GANG) if self._gangs else None
        lease = self._leases.held(id) if isinstance(id, str) else None
        if lease is not None and (gang := self._gangs.get(lease)):
            for task in (self.scheduler.tasks[key] for key in graph.keys):
                if task.resource_restrictions:
                    task.annotations = {**(task.annotations or {}), DRAWS_ON: gang.id}

    def worker_changed(self, address: str) -> None:
        """Retry all unplaced tasks. Dask offers a resumed worker only those that prefer it."""
        if address in self._withheld:
            steering.reconsider(self.scheduler, steering.unplaced(self.scheduler))

    def holds_back(self, gang: Lease) -> int:
        """How many tasks cannot start on the members for want of a resource the gang uses."""
        if self._gangs.get(gang) is not gang:
            return 0
        keys = (key for address in gang.names for key in self._held_back.get(address, ()))
        tasks = filter(None, map(self.scheduler.tasks.get, keys))
        used = (gang.uses or {}).keys()
        return sum(not used.isdisjoint(task.resource_restrictions or ()) for task in tasks)

    def describe_lease(self, lease: Lease) -> str:
        if self._gangs.get(lease) is not lease:
            return ""
        uses = printable(amounts(candidates.declared(lease.uses)))
        if unclear := self._unclear.get(lease):
            places = [
                f"worker {self.hub.describe_worker(address)}, "
                + (f"held by the task {listing(keys, 3)}" if keys else "which has yet to answer")
                for address, keys in unclear.items()
            ]
            return f"needs {uses} on {listing(places, 3)}"
        count = self.holds_back(lease)
        return f"uses {uses}, while {plural(count, 'task')} cannot start" if count else ""
