"""Keeps ordinary tasks off the members of exclusive gangs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from weakref import WeakSet

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._dask import steering
from dask_gang._gangs.annotations import GANG
from dask_gang._hosting.messages import Admit
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._text import plural


@dataclass(eq=False)
class _Fence:
    members: frozenset[str]
    #: The tasks that the gang's work depends on.
    admitted: WeakSet[TaskState] = field(default_factory=WeakSet)
    #: Keys to admit whose graph has not arrived yet.
    expected: set[Key] = field(default_factory=set)


class ExclusionService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._fences: dict[Lease, _Fence] = {}
        self._patches = ExitStack()
        self._leases.observers.append(self)

    def fence(self, gang: Lease) -> None:
        if not self._fences:
            self._patches.enter_context(
                steering.fencing(self.scheduler, self.is_fenced, self._barred, self._is_admitted)
            )
        self._fences[gang] = _Fence(frozenset(gang.names))
        steering.refresh(self.scheduler, gang.names)

    def kept_waiting(self) -> int:
        """How many tasks have no worker while there is a fence."""
        return steering.without_worker(self.scheduler) if self._fences else 0

    def describe_lease(self, lease: Lease) -> str:
        count = self.kept_waiting() if lease in self._fences else 0
        return f"is exclusive, while {plural(count, 'other task')} cannot start" if count else ""

    def lease_ended(self, lease: Lease) -> None:
        if self._fences.pop(lease, None) is not None:
            if not self._fences:
                self._patches.close()
            steering.refresh(self.scheduler, lease.names)

    def _around(self, gang: object) -> list[_Fence]:
        """The fences of a gang and of those that enclose it."""
        fences = []
        lease = self._leases.held(gang) if isinstance(gang, str) else None
        while lease is not None:
            if lease in self._fences:
                fences.append(self._fences[lease])
            lease = lease.gang
        return fences

    def is_fenced(self, address: str) -> bool:
        return any(address in fence.members for fence in self._fences.values())

    def _is_admitted(self, task: TaskState) -> bool:
        return any(task in fence.admitted for fence in self._fences.values())

    def _barred(self, task: TaskState) -> set[str]:
        own = self._around((task.annotations or {}).get(GANG))
        return {
            address
            for fence in self._fences.values()
            if fence not in own and task not in fence.admitted
            for address in fence.members
        }

    def _admit(self, fence: _Fence, tasks: Iterable[TaskState]) -> None:
        """Admit tasks with all that they depend on, also what only a lost result would need."""
        stack, new = list(tasks), []
        while stack:
            task = stack.pop()
            if task not in fence.admitted:
                fence.admitted.add(task)
                new.append(task)
                stack.extend(task.dependencies)
        self.hub.loop.call_soon(steering.reconsider, self.scheduler, new)

    def _admit_expected(self, fence: _Fence) -> None:
        if arrived := {key for key in fence.expected if key in self.scheduler.tasks}:
            fence.expected -= arrived
            self._admit(fence, (self.scheduler.tasks[key] for key in arrived))

    def admit(self, gang: str, keys: Sequence[Key]) -> None:
        """Let the tasks of these keys, present or to come, onto the members of a gang."""
        for fence in self._around(gang):
            fence.expected.update(keys)
            self._admit_expected(fence)

    @handles(Admit)
    def _on_admit(self, message: Admit, peer: Peer) -> None:
        self.admit(message.gang, message.keys)

    def graph_added(self, graph: Graph) -> None:
        if not self._fences:
            return
        own = self._around(graph.annotations.get(GANG))
        submitter = self.scheduler.tasks.get(graph.submitter or "")
        for fence in self._fences.values():
            self._admit_expected(fence)
            if fence in own or (submitter is not None and submitter in fence.admitted):
                self._admit(fence, (self.scheduler.tasks[key] for key in graph.keys))
