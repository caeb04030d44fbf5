"""Keeps ordinary tasks off the members of exclusive gangs.

What keeps them off is a gang's *fence*. It must never keep out what its own gang needs, so there
are four ways through it:

- What the gang's tasks and ranks depend on is *admitted*.
- What the gang's block merely waits for gets in if it can run nowhere else.
- Gangs that need each other's members let in what the other needs, on the same condition.
- The outputs of a shuffle that began before the fence run where their data has been sent.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from weakref import WeakSet

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._dask import steering
from dask_gang._hosting.awaited import Awaited, KeptOut
from dask_gang._hosting.messages import Admit
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime.annotations import GANG
from dask_gang._text import plural, printable


@dataclass(eq=False)
class _Tasks:
    """A set of tasks with all their dependencies, even those needed only if a result is lost."""

    known: WeakSet[TaskState] = field(default_factory=WeakSet)
    #: The keys whose graph has not arrived yet.
    expected: set[Key] = field(default_factory=set)

    def add(self, tasks: Iterable[TaskState]) -> list[TaskState]:
        """Add the tasks and their dependencies, and return those that were not known yet."""
        stack, new = list(tasks), []
        while stack:
            task = stack.pop()
            if task not in self.known:
                self.known.add(task)
                new.append(task)
                stack.extend(task.dependencies)
        return new


@dataclass(eq=False)
class _Fence:
    title: str
    members: frozenset[str]
    #: What the gang's work depends on, and what its block waits for.
    admitted: _Tasks = field(default_factory=_Tasks)
    awaited: _Tasks = field(default_factory=_Tasks)
    #: The other fences that let through what this gang needs, if it can run nowhere else.
    may_pass: WeakSet[_Fence] = field(default_factory=WeakSet)
    #: Whether `awaited` has every task that other tasks have submitted so far.
    knows_subtasks: bool = False

    def needs(self, task: TaskState) -> bool:
        return task in self.admitted.known or task in self.awaited.known


class ExclusionService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._fences: dict[Lease, _Fence] = {}
        self._patches = ExitStack()
        self._cycle_check_is_due = False
        self._leases.observers.append(self)

    def fence(self, gang: Lease) -> None:
        if not self._fences:
            self._patches.enter_context(
                steering.fencing(self.scheduler, self.is_fenced, self._barred, self._skips_queue)
            )
        self._fences[gang] = _Fence(gang.title, frozenset(gang.names))
        steering.refresh(self.scheduler, gang.names)
        self._reconsider_awaited()

    def kept_waiting(self) -> int:
        """How many tasks have no worker while there is a fence."""
        return steering.without_worker(self.scheduler) if self._fences else 0

    def kept_out(self, gang: Lease) -> Iterator[TaskState]:
        """The tasks that have no worker because this gang is exclusive."""
        if (fence := self._fences.get(gang)) is not None:
            if self._all_are_fenced():
                yield from steering.queued(self.scheduler)
            yield from (t for t in steering.unplaced(self.scheduler) if fence in self._in_way_of(t))

    def describe_lease(self, lease: Lease) -> str:
        if (fence := self._fences.get(lease)) is None:
            return ""
        for task, other in self._obstacles(fence):
            return (
                f"is exclusive, and needs task {printable(task.key)}, "
                f"which waits for the exclusive gang {other.title}"
            )
        count = self.kept_waiting()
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

    def _all_are_fenced(self) -> bool:
        return all(map(self.is_fenced, steering.running(self.scheduler)))

    def _skips_queue(self, task: TaskState) -> bool:
        fences = self._fences.values()
        if any(task in fence.admitted.known for fence in fences):
            return True
        return any(task in fence.awaited.known for fence in fences) and self._all_are_fenced()

    def _closed_to(self, task: TaskState) -> list[_Fence]:
        """The fences that keep the task out."""
        if steering.is_shuffle_output(task):
            return []
        own, fences = self._around((task.annotations or {}).get(GANG)), self._fences.values()
        closed = [f for f in fences if f not in own and task not in f.admitted.known]
        needing = [fence for fence in fences if fence.needs(task)]
        if closed and needing and self._shuts_out(closed, task):
            return [f for f in closed if not any(f is n or f in n.may_pass for n in needing)]
        return closed

    def _shuts_out(self, fences: list[_Fence], task: TaskState) -> bool:
        return steering.eligible(self.scheduler, task) <= _members(fences)

    def _barred(self, task: TaskState) -> set[str]:
        closed = self._closed_to(task)
        is_needed = closed and any(fence.needs(task) for fence in self._fences.values())
        if is_needed and not self._cycle_check_is_due and self._shuts_out(closed, task):
            self._cycle_check_is_due = True
            self.hub.loop.call_soon(self._open_cycles)
        return _members(closed)

    def _obstacles(self, fence: _Fence) -> Iterator[tuple[TaskState, _Fence]]:
        """Each task without a worker that the fence's gang needs, with each fence in its way."""
        for task in steering.unplaced(self.scheduler) if len(self._fences) > 1 else ():
            if fence.needs(task):
                yield from ((task, other) for other in self._in_way_of(task))

    def _in_way_of(self, task: TaskState) -> list[_Fence]:
        eligible = steering.eligible(self.scheduler, task)
        return [fence for fence in self._closed_to(task) if not fence.members.isdisjoint(eligible)]

    def _open_cycles(self) -> None:
        """Let gangs that wait for each other through each other's fences, for as long as both last.

        Opening them for the present tasks alone would leave the next one of a chain shut out.
        """
        self._cycle_check_is_due = False
        waits = {f: {other for _, other in self._obstacles(f)} for f in self._fences.values()}
        opened = False
        for fence, others in waits.items():
            for other in others:
                if fence in _reachable(waits, other):
                    fence.may_pass.add(other)
                    opened = True
        if opened:
            steering.reconsider(self.scheduler, steering.unplaced(self.scheduler))

    def _add(self, fence: _Fence, group: _Tasks, tasks: Iterable[TaskState]) -> None:
        new = group.add(tasks)
        if not fence.knows_subtasks and any(map(_runs_outside_gangs, new)):
            # A running task may be waiting for tasks that it submitted before the gang came to need
            # it.
            fence.knows_subtasks = True
            new += fence.awaited.add(filter(steering.is_subtask, self.scheduler.tasks.values()))
        self.hub.loop.call_soon(self._reconsider, new)

    def _reconsider(self, tasks: Iterable[TaskState]) -> None:
        """Have Dask try again to place the tasks, except those that are to stay in its queue."""
        free = [task for task in tasks if task.state != "queued" or self._skips_queue(task)]
        steering.reconsider(self.scheduler, free)

    def _reconsider_awaited(self) -> None:
        """Try again to place awaited tasks, whose last worker outside the fences may be gone."""
        for fence in self._fences.values():
            if fence.awaited.known:
                self.hub.loop.call_soon(self._reconsider, fence.awaited.known)

    def _add_expected(self, fence: _Fence, group: _Tasks) -> None:
        if arrived := {key for key in group.expected if key in self.scheduler.tasks}:
            group.expected -= arrived
            self._add(fence, group, (self.scheduler.tasks[key] for key in arrived))

    def _expect(self, fence: _Fence, group: _Tasks, keys: Sequence[Key]) -> None:
        group.expected.update(keys)
        self._add_expected(fence, group)

    def admit(self, gang: str, keys: Sequence[Key]) -> None:
        """Let the tasks of these keys, present or to come, onto the members of a gang."""
        for fence in self._around(gang):
            self._expect(fence, fence.admitted, keys)

    @handles(Admit)
    def _on_admit(self, message: Admit, peer: Peer) -> None:
        self.admit(message.gang, message.keys)

    @handles(Awaited)
    def _on_awaited(self, message: Awaited, peer: Peer) -> None:
        for fence in self._around(message.gang):
            self._expect(fence, fence.awaited, message.keys)

    @handles(KeptOut)
    def _is_kept_out(self, question: KeptOut, peer: Peer) -> bool:
        gang = self._leases.held(question.gang)
        stuck = set(() if gang is None else self.kept_out(gang))
        tasks = filter(None, map(self.scheduler.tasks.get, question.keys))
        return bool(stuck) and not stuck.isdisjoint(_Tasks().add(tasks))

    def graph_added(self, graph: Graph) -> None:
        if not self._fences:
            return
        own = self._around(graph.annotations.get(GANG))
        submitter = self.scheduler.tasks.get(graph.submitter or "")
        tasks = [self.scheduler.tasks[key] for key in graph.keys]
        for fence in self._fences.values():
            for group in (fence.admitted, fence.awaited):
                self._add_expected(fence, group)
            if fence in own or submitter in fence.admitted.known:
                self._add(fence, fence.admitted, tasks)
            elif submitter in fence.awaited.known:
                self._add(fence, fence.awaited, tasks)
            elif subtasks := list(filter(steering.is_subtask, tasks)):
                # A graph that a task submits from another thread does not name its submitter.
                running = filter(_runs_outside_gangs, steering.processing(self.scheduler))
                if submitter is None and any(map(fence.needs, running)):
                    self._add(fence, fence.awaited, subtasks)
                else:
                    fence.knows_subtasks = False

    def worker_changed(self, address: str) -> None:
        self._reconsider_awaited()

    def worker_lost(self, address: str, how: str) -> None:
        self._reconsider_awaited()


def _runs_outside_gangs(task: TaskState) -> bool:
    return task.state == "processing" and GANG not in (task.annotations or ())


def _members(fences: Iterable[_Fence]) -> set[str]:
    return {address for fence in fences for address in fence.members}


def _reachable(waits: dict[_Fence, set[_Fence]], start: _Fence) -> set[_Fence]:
    found, stack = set(), [start]
    while stack:
        if (fence := stack.pop()) not in found:
            found.add(fence)
            stack.extend(waits[fence])
    return found
