"""Runs a gang's Dask tasks on its members, for as long as its lease lasts.

A task is *pinned* if its submitter restricted it to one member, as trainers do with their ranks.
When the lease is aborted, pinned tasks fail, and their workers drain until they have stopped. Other
tasks merely get their own restrictions back.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from distributed.scheduler import TaskState

from dask_gang._channel.messages import handles, to_error
from dask_gang._channel.scheduler import Graph, Hub, Peer, Service
from dask_gang._dask import steering
from dask_gang._dask.steering import Restrictions
from dask_gang._errors import GangError, InfeasibleError, WorkerLostError
from dask_gang._gangs.messages import Drained
from dask_gang._gangs.scheduler import candidates
from dask_gang._hosting.processes.scheduler import IsolationService, in_processes
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime.annotations import EXECUTOR, GANG, HOME, PINNED, PROCESS, TURN
from dask_gang._text import amounts, listing, printable
from dask_gang._trainers import lightgbm

_NOWHERE = Restrictions({"gang://nowhere"}, None, False)


@dataclass
class _Work:
    """The tasks of one gang or turn."""

    members: set[str]
    #: For each task, the restrictions that it came with and those that it got.
    confined: WeakKeyDictionary[TaskState, tuple[Restrictions, Restrictions]] = field(
        default_factory=WeakKeyDictionary
    )
    pinned: WeakSet[TaskState] = field(default_factory=WeakSet)
    pinned_to: set[str] = field(default_factory=set)


class ConfinementService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._work: dict[Lease, _Work] = {}
        #: Each task's *home*: the member on which `Gang.distribute` put its partition, or the one
        #: home of all its dependencies.
        self._homes: WeakKeyDictionary[TaskState, str] = WeakKeyDictionary()
        #: The ranks of finished trainings, with their restrictions. Dask must not compute one again
        #: by itself, so they can run nowhere until a new graph has them.
        self._spent: WeakKeyDictionary[TaskState, Restrictions] = WeakKeyDictionary()
        #: The pinned tasks of aborted gangs. The end of a member's connection often aborts its gang
        #: before Dask learns that the results there are lost, and tries to compute them again.
        self._pinned_after_abort: WeakSet[TaskState] = WeakSet()
        self._drains: dict[tuple[str, str], tuple[asyncio.Future[None], Callable[[], None]]] = {}
        self._leases.observers.append(self)

    def graph_added(self, graph: Graph) -> None:
        keys, marks = graph.keys, graph.annotations
        if self._spent:
            for task in (self.scheduler.tasks[key] for key in keys):
                if (asked := self._spent.pop(task, None)) is not None:
                    steering.restrict(task, asked)
        if self._work:
            self._free_released(graph)
        if not isinstance(id := marks.get(GANG), str):
            return
        gang, turn = self._leases.held(id), self._leases.held(marks.get(TURN))
        abort = self._leases.aborts.get(marks.get(TURN, "")) or self._leases.aborts.get(id)
        # A stock lock on names other than the members.
        if turn is not None and turn.kind != "turn":
            turn = None
        new = graph.new.get(GANG, {})
        tasks = [self.scheduler.tasks[key] for key in keys]
        # By priority, a task comes after those that it depends on.
        for task in sorted(tasks, key=lambda task: task.priority or ()):
            if task.key not in new:
                # The task is from an earlier graph. Confine it only if it is unrestricted and has
                # to run again.
                restricted = any(steering.restrictions_of(task)) or task.resource_restrictions
                if gang is None or restricted or task.state != "released":
                    continue
                task.annotations = {**(task.annotations or {}), GANG: id}
            if abort and _pin(task, in_turn=TURN in marks):
                self._refuse(task, to_error(abort))
            elif gang is not None:
                self._confine(task, gang, turn)

    def tasks_of(self, gang: Lease) -> list[TaskState]:
        return list(self._work[gang].confined) if gang in self._work else []

    def _work_of(self, lease: Lease) -> _Work:
        return self._work.get(lease) or self._work.setdefault(lease, _Work(set(lease.names)))

    def _confine(self, task: TaskState, gang: Lease, turn: Lease | None) -> None:
        work = self._work_of(gang)
        asked = steering.restrictions_of(task)
        pin = _pin(task, in_turn=turn is not None)
        try:
            allowed = self._allowed(task, gang, work.members, strict=pin is not None)
        except GangError as error:
            self._refuse(task, error)
            return
        if pin is not None:
            self._track_pinned(task, turn or gang, pin)
        elif (home := self._home(task)) in allowed:
            assert home is not None
            self._homes[task] = home
            allowed = {home}
        given = Restrictions(allowed, None, False)
        work.confined[task] = asked, given
        steering.restrict(task, given)

    def _allowed(self, task: TaskState, gang: Lease, members: set[str], strict: bool) -> set[str]:
        workers, hosts, loose = steering.restrictions_of(task)
        allowed = members
        if workers or hosts:
            on_hosts = {m for m in members if self.scheduler.workers[m].host in (hosts or ())}
            allowed = (members & (workers or set())) | on_hosts
            if not allowed and (strict or not loose):
                raise GangError(
                    f"task {printable(task.key)} must run on {listing(workers or hosts or ())}, "
                    f"outside the gang {gang.title}. If its data was placed before the block, "
                    "as that of an earlier DaskDMatrix, bring it in with gang.distribute(X, y)."
                )
            allowed = allowed or members
        if resources := task.resource_restrictions:
            allowed = set(candidates.offering(self.scheduler, allowed, resources))
            if not allowed:
                raise InfeasibleError(
                    f"task {printable(task.key)} needs {printable(amounts(resources))}"
                    f", which none of its workers in the gang {gang.title} has"
                )
        return allowed

    def _free_released(self, graph: Graph) -> None:
        """Lift other gangs' restrictions from the released tasks that this graph will run again.

        Dask remembers a released task for as long as a result that stems from it, such as the
        loading of a gang's data. Left on that gang's members, it would wait for the training there.
        """
        own, new = graph.annotations.get(GANG), graph.new.get(GANG, {})
        for task in (self.scheduler.tasks[key] for key in graph.keys):
            marks = task.annotations
            if not marks or task.state != "released" or task.key in new or PINNED in marks:
                continue
            gang = self._leases.held(marks.get(GANG))
            if gang is None or gang.id == own or task in self._homes:
                continue
            confined = self._work_of(gang).confined
            if task in confined:
                asked, given = confined.pop(task)
                steering.unrestrict(task, given, asked)
                del marks[GANG]

    def _home(self, task: TaskState) -> str | None:
        """The task's home, if any. Keeping tasks at home leaves no member of a trainer empty."""
        home: str | None = (task.annotations or {}).get(HOME)
        homes = {self._homes.get(dependency) for dependency in task.dependencies}
        return home or (homes.pop() if len(homes) == 1 else None)

    def _track_pinned(self, task: TaskState, lease: Lease, address: str) -> None:
        work = self._work_of(lease)
        work.pinned.add(task)
        work.pinned_to.add(address)
        assert task.annotations is not None
        task.annotations[PINNED] = lease.id
        if lease.kind == "turn":
            task.retries = 0
            isolating = self.hub.service(IsolationService)
            is_rank = not task.actor and not lightgbm.takes_port(task.key)
            if is_rank and lease.gang is not None and in_processes(lease):
                index = lease.gang.names.index(address)
                label = f"rank {index} of a training in {lease.gang.title}"
                spec = isolating.for_rank("", label, lease, address, index)
                task.annotations.update({PROCESS: vars(spec), "executor": EXECUTOR})

    def _refuse(self, task: TaskState, error: Exception) -> None:
        """Fail a new task, as soon as Dask has taken it in."""
        asked = steering.restrictions_of(task)
        steering.restrict(task, _NOWHERE)
        self.hub.loop.call_soon(steering.fail, self.scheduler, task, error)
        self.hub.loop.call_soon(steering.restrict, task, asked)

    def lease_ended(self, lease: Lease) -> None:
        if (work := self._work.pop(lease, None)) is None:
            return
        for task in list(work.pinned):
            if lease.life.aborted:
                steering.fail(self.scheduler, task, to_error(self._leases.aborts[lease.id]))
                if lease.kind != "turn":
                    self._pinned_after_abort.add(task)
            if task.annotations and task.annotations.pop(PROCESS, None):
                del task.annotations["executor"]
            if lease.kind == "turn" and not steering.is_unfinished(task):
                self._spent[task] = steering.restrictions_of(task)
                steering.restrict(task, _NOWHERE)
        outer = lease.gang if lease.gang is not None and lease.gang.held else None
        tasks = list(work.confined.items())
        for task, (asked, given) in tasks:
            assert task.annotations is not None
            task.annotations.pop(GANG, None)
            if task in self._spent:
                self._spent[task] = asked
            elif steering.unrestrict(task, given, asked) and outer is not None:
                task.annotations[GANG] = outer.id
                self._confine(task, outer, None)
        # The release waits for these workers' answers, so the owner's next call finds its actors
        # moved.
        to_ask = {address for task, _ in tasks if task.actor for address in self._move_actor(task)}
        steering.reconsider(self.scheduler, (task for task, _ in tasks))
        if lease.life.aborted or lease.kind != "turn":  # A trainer returns after all of its ranks.
            to_ask |= work.pinned_to & self.hub.workers.keys()
        for address in to_ask:
            self._drain(lease, address)

    def _move_actor(self, task: TaskState) -> set[str]:
        """Tell the workers of a Dask actor that outlives its gang of its new gang. Return them."""
        gang = (task.annotations or {}).get(GANG)
        workers = filter(None, [task.processing_on, *(task.who_has or ())])
        addresses = {worker.address for worker in workers} & self.hub.workers.keys()
        for address in addresses:
            message = {"op": "gang-move-actor", "key": task.key, "gang": gang}
            self.scheduler.worker_send(address, message)
        return addresses

    def _drain(self, lease: Lease, address: str) -> None:
        """Occupy a worker until it says that the lease's cancelled tasks have stopped.

        The question goes on Dask's own stream, so that it arrives after the cancellations.
        """
        answered = self.hub.loop.create_future()
        lease.probes += (answered,)
        done = self._leases.occupy(lease, address, "a task that was pinned to it")
        self._drains[lease.id, address] = answered, done
        self.scheduler.worker_send(address, {"op": "gang-drain", "lease": lease.id})

    @handles(Drained)
    def _drained(self, message: Drained, peer: Peer) -> None:
        if (message.lease, peer.id) not in self._drains:
            return
        if message.running:
            self._drains[message.lease, peer.id][0].cancel()
        else:
            self._finish_drain(message.lease, peer.id)

    def _finish_drain(self, lease: str, address: str) -> None:
        answered, done = self._drains.pop((lease, address))
        answered.cancel()
        done()

    def worker_lost(self, address: str, how: str) -> None:
        if address not in self.hub.workers:
            for key in [key for key in self._drains if key[1] == address]:
                self._finish_drain(*key)
        for task in list(self._spent):
            error = WorkerLostError(
                f"worker {address} {how}, and a rank of a training cannot be recomputed alone"
            )
            steering.fail(self.scheduler, task, error)
        for task in list(self._pinned_after_abort):
            # A task whose member left earlier may be needed again for what is lost now.
            pin = _pin(task, in_turn=False)
            if pin is not None and (pin == address or pin not in self.scheduler.workers):
                error = WorkerLostError(
                    f"worker {pin} {how if pin == address else 'left the cluster'}, "
                    f"and task {printable(task.key)} can run nowhere else"
                )
                steering.fail(self.scheduler, task, error)


def _pin(task: TaskState, *, in_turn: bool) -> str | None:
    """The one worker that the task must run on, or None.

    In a turn even a loose restriction counts, because XGBoost means those strictly.
    """
    workers, hosts, loose = steering.restrictions_of(task)
    if workers and len(workers) == 1 and not hosts:
        return next(iter(workers)) if not loose or in_turn else None
    return None
