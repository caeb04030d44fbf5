"""The scheduler's end of all channels: a hub that passes messages and events on to services."""

from __future__ import annotations

import asyncio
import logging
from asyncio import FIRST_COMPLETED
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeVar

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import WorkerState

from dask_gang._channel.bootstrap import PLUGIN_NAME
from dask_gang._channel.messages import (
    ClusterId,
    Message,
    PagePath,
    Problem,
    Question,
    Receiver,
    Router,
    to_problem,
)
from dask_gang._channel.stream import PLUGIN_REMOVED, Stream, welcome
from dask_gang._channel.wire import Wire
from dask_gang._dask import scheduler as internals
from dask_gang._dask.adaptive import BatchJobs
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError, LeaseLostError
from dask_gang._runtime.future import Background
from dask_gang._runtime.loops import run_logged
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: Workers that cannot set the plugin up report it under this event topic.
UNFIT_TOPIC = "gang-unfit"
#: While the plugin is rolled out: the seconds that a worker gets to answer, and then to set it up.
_ANSWERING, _SETTING_UP = 5, 12


class Party(Protocol):
    """The owner of a lease: a `Peer`, or the stand-in for the client of a detached job."""

    id: str
    label: str
    problem: Problem | None
    job: str | None

    def send(self, message: Message) -> None: ...
    def ask(self, question: Question[T]) -> asyncio.Future[T]: ...


class Peer(Stream):
    """The stream to one client or worker. ``id`` is the client's id or the worker's address."""

    def __init__(self, hub: Hub, wire: Wire, id: str, label: str) -> None:
        super().__init__(wire, lambda message: hub.route(message, self))
        self.id = id
        self.label = label
        #: The job in whose process this client runs, if any.
        self.job: str | None = None


class Graph(NamedTuple):
    """A graph that has arrived. Its tasks are not yet assigned to workers."""

    keys: list[Key]
    #: For each annotation, its value on each task that is new to the scheduler.
    new: Mapping[str, Mapping[Key, object]]
    #: The key of the task that submitted it, and the annotations of the whole graph.
    submitter: Key | None
    annotations: Mapping[str, Any]


class Service(Receiver):
    """One feature's part on the scheduler. Its handlers and hooks run on the scheduler's loop.

    A handler is called with the message and the `Peer` that sent it.
    """

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.scheduler = hub.scheduler

    def client_left(self, peer: Peer) -> None:
        """A client closed or died, or its channel did."""

    def worker_changed(self, address: str) -> None:
        """A worker joined, connected its agent, proved unfit, paused, resumed or got resources."""

    def worker_lost(self, address: str, how: str) -> None:
        """A worker, or its agent, is gone or retiring. May be called more than once.

        ``how`` completes the sentence "worker X ...".
        """

    def graph_added(self, graph: Graph) -> None:
        """A client or a task submitted a graph."""

    def reset(self, problem: Problem) -> None:
        """End everything: the cluster restarts or closes, or the plugin is unregistered."""

    def busy(self) -> bool:
        """Whether work runs outside Dask's tasks, so that the scheduler is not idle."""
        return False

    def demand(self) -> int:
        """How many workers an adaptive cluster should have for this service."""
        return 0

    def needed_workers(self) -> Iterable[str]:
        """Addresses that an adaptive cluster must not retire."""
        return ()

    def report(self) -> dict[str, Any]:
        """This service's keys of the status report, as plain data."""
        return {}


class Hub(Router[Service], SchedulerPlugin):
    """The plugin as it is installed on a scheduler."""

    name = PLUGIN_NAME
    idempotent = True

    def __init__(
        self, scheduler: Scheduler, services: Iterable[type[Service]], worker_plugin: bytes
    ) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.loop = asyncio.get_running_loop()
        self.clients: dict[str, Peer] = {}
        #: The workers whose agent is connected.
        self.workers: dict[str, Peer] = {}
        #: What is wrong with each worker that cannot set the plugin up, or has lost it.
        self.unfit: dict[str, str] = {}
        #: For each worker with a lifetime: its length, and the seconds left when the worker
        #: connected.
        self.lifetimes: dict[str, tuple[float, float]] = {}
        #: The workers that an adaptive cluster may be retiring at this moment.
        self.surplus: dict[str, asyncio.TimerHandle] = {}
        #: The path of the live page on the scheduler's HTTP server, if it has one.
        self.page: str | None = None
        #: Whether leases are ending now because the cluster restarts or closes.
        self.is_resetting = False
        self.background = Background(self.loop)
        #: Cleanups that run when the plugin is unregistered or the scheduler closes.
        self.teardown = ExitStack()
        #: Cleanups that run after `teardown`, when all leases have ended.
        self.on_close = ExitStack()
        self._batch_jobs = BatchJobs(scheduler)
        self._submission: tuple[Key | None, Mapping[str, Any]] = None, {}
        try:
            for service in services:
                self.add(service(self))
        except BaseException:
            self.teardown.close()
            self.background.close()
            self.on_close.close()
            raise
        for patch in (
            handling(scheduler.handlers, "gang_channel", self._serve),
            self._batch_jobs.adapting(self._demand, self._needed_workers, self._set_aside),
            internals.staying_awake(scheduler, self._busy),
            internals.on_resources(scheduler, self._resources_changed),
            internals.on_submission(scheduler, lambda *both: setattr(self, "_submission", both)),
            internals.on_unregister(scheduler, PLUGIN_NAME, self._unregistered),
            internals.on_unregister_from_workers(scheduler, PLUGIN_NAME, self._unregister),
        ):
            self.teardown.enter_context(patch)
        self._rollout = self.background.start(self._roll_out(worker_plugin))

    def report(self) -> dict[str, Any]:
        report = {key: value for s in self.services for key, value in s.report().items()}
        return {**report, "unfit": dict(self.unfit)}

    def is_usable(self, address: str) -> bool:
        """Whether a worker can be given new work: it is connected, and not paused or retiring."""
        worker = self.scheduler.workers.get(address)
        running = worker is not None and worker.status == Status.running
        return running and address in self.workers and address not in self.surplus

    def describe_worker(self, address: str) -> str:
        worker = self.scheduler.workers.get(address)
        if worker is None or worker.name == address:
            return address
        return f"{printable(worker.name)} ({address})"

    def drop_client(self, peer: Peer, how: str) -> None:
        """Disconnect a client, ending all it owns. ``how`` completes "this client ..."."""
        if self.clients.get(peer.id) is peer:
            self._drop("client", peer.id, how)

    def touch(self) -> None:
        """Count this moment as activity for the scheduler's ``idle-timeout``."""
        internals.reset_idle_clock(self.scheduler)

    async def rolled_out(self) -> None:
        """Wait until the present workers have the plugin, but not for a frozen one."""
        await asyncio.wait([self._rollout])

    def _roll_out(self, plugin: bytes) -> Coroutine[None, None, None]:
        """Offer the plugin to future workers, and return a coroutine for the present ones."""
        message = internals.offer_worker_plugin(self.scheduler, PLUGIN_NAME, plugin)
        workers = list(self.scheduler.workers)

        async def send(address: str, msg: dict[str, Any]) -> None:
            await self.scheduler.broadcast(msg=msg, workers=[address], on_error="raise")

        async def give(address: str, answered: asyncio.Future[None]) -> None:
            try:
                # A worker that is importing the package looks frozen, so check first that it
                # answers.
                await send(address, {"op": "echo"})
                answered.set_result(None)
                await send(address, message)
            except Exception as error:
                # A worker that has just died is unreachable too, and Dask is about to remove it.
                await asyncio.sleep(1 if isinstance(error, OSError) else 0)
                if address not in self.workers:
                    worker = self.describe_worker(address)
                    self._mark_unfit(address, f"worker {worker} did not take dask-gang: {error!r}")

        async def wait_for(address: str) -> None:
            answered = self.loop.create_future()
            giving = self.background.start(give(address, answered))
            await asyncio.wait([answered, giving], timeout=_ANSWERING, return_when=FIRST_COMPLETED)
            if answered.done():
                await asyncio.wait([giving], timeout=_SETTING_UP)

        async def give_all() -> None:
            await asyncio.gather(*map(wait_for, workers))

        return give_all()

    def _mark_unfit(self, address: str, problem: str) -> None:
        if address in self.scheduler.workers:
            logger.warning("%s", printable(problem))
            self.unfit[address] = problem
            self._notify("worker_changed", address)

    def _take_from_workers(self) -> Coroutine[None, None, object]:
        message = internals.offer_worker_plugin(self.scheduler, PLUGIN_NAME, None)
        workers = list(self.scheduler.workers)
        return self.scheduler.broadcast(msg=message, workers=workers, on_error="ignore")

    def _notify(self, hook: str, *args: object) -> None:
        for service in self.services:
            try:
                getattr(service, hook)(*args)
            except Exception:
                logger.exception("%s.%s failed", type(service).__name__, hook)

    def _demand(self) -> int:
        return max(service.demand() for service in self.services)

    def _needed_workers(self) -> set[str]:
        return {address for service in self.services for address in service.needed_workers()}

    def _busy(self) -> bool:
        return any(service.busy() for service in self.services)

    def _resources_changed(self, address: str) -> None:
        if address in self.workers:
            self._notify("worker_changed", address)

    async def _serve(
        self,
        comm: Comm,
        role: str,
        id: str,
        label: str,
        plain_tcp: bool,
        lifetime: tuple[float, float] | None = None,
    ) -> Status:
        if role == "client" and not self._rollout.done():
            # A client that did not register the plugin has not yet waited for the rollout.
            await self.rolled_out()
            if self._rollout.cancelled():
                raise GangError("the plugin was unregistered, or the scheduler has closed")
        peers = self.workers if role == "worker" else self.clients
        members = self.scheduler.workers if role == "worker" else self.scheduler.clients
        peer = Peer(self, await welcome(comm, plain_tcp), id, label)
        broken = to_problem(GangError("the channel to the scheduler broke"))
        self._drop(role, id, "lost its channel to the scheduler")
        if id in members:
            peers[id] = peer
            if role == "worker":
                peer.send(ClusterId(str(self.scheduler.id)))
                self.unfit.pop(id, None)
                if lifetime is not None:
                    self.lifetimes[id] = lifetime
                self._notify("worker_changed", id)
            elif self.page is not None:
                peer.send(PagePath(self.page))
        else:
            peer.close(to_problem(GangError(f"the scheduler does not know the {role} {id}")))
        try:
            await peer.serve(broken)
        finally:
            if peers.get(id) is peer and peer.problem == PLUGIN_REMOVED:
                how = "had its dask-gang plugin removed"
                self._drop(role, id, how)
                self._mark_unfit(id, f"worker {self.describe_worker(id)} {how}. Restart it.")
            elif peers.get(id) is peer:
                self._drop(role, id, "died, closed or lost its connection to the scheduler")
        return Status.dont_reply

    def _drop(self, role: str, id: str, how: str) -> None:
        peer = (self.workers if role == "worker" else self.clients).pop(id, None)
        if peer is not None:
            peer.close(to_problem(LeaseLostError(f"this {role} {how}")))
            if role == "worker":
                self._notify("worker_lost", id, how)
            else:
                self._notify("client_left", peer)

    def _reset(self, problem: Problem) -> None:
        self.is_resetting = True
        self._notify("reset", problem)
        self.is_resetting = False

    def _shut_down(self, why: str) -> None:
        problem = to_problem(LeaseLostError(why))
        run_logged(self.teardown.close)
        self._reset(problem)
        for peers in (self.clients, self.workers):
            while peers:
                peers.popitem()[1].close(problem)
        self.background.close()
        run_logged(self.on_close.close)

    def _unregistered(self) -> None:
        self._shut_down("the dask-gang plugin was unregistered")
        self.background.start(self._take_from_workers())

    def _unregister(self) -> None:
        """Remove the plugin from the scheduler too, as it is useless without its worker part."""
        self._shut_down("the dask-gang plugin was unregistered from the workers")
        self.scheduler.remove_plugin(PLUGIN_NAME)

    def _set_aside(self, address: str) -> None:
        """Give a worker no work for a moment, as an adaptive cluster may now retire it unasked."""

        def put_back() -> None:
            del self.surplus[address]
            self._notify("worker_changed", address)

        if address in self.surplus:
            self.surplus[address].cancel()
        self.surplus[address] = self.loop.call_later(0.5, put_back)
        self._notify("worker_changed", address)

    def _status_changed(self, address: str) -> None:
        worker = self.scheduler.workers.get(address)
        if worker is not None and worker.status == Status.closing_gracefully:
            self._notify("worker_lost", address, "was retired")
        self._notify("worker_changed", address)

    # Dask's hooks

    async def before_close(self) -> None:
        self._shut_down("the scheduler closed")

    def restart(self, scheduler: Scheduler) -> None:
        self._reset(to_problem(LeaseLostError("the cluster was restarted")))

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._batch_jobs.worker_added(worker)
        self._notify("worker_changed", worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: object) -> None:
        self.unfit.pop(worker, None)
        self.lifetimes.pop(worker, None)
        self._batch_jobs.worker_removed(worker)
        if worker in self.workers:
            self._drop("worker", worker, "left the cluster")
        else:
            self._notify("worker_lost", worker, "left the cluster")

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._drop("client", client, "is no longer a member of the cluster")

    def update_graph(self, scheduler: Scheduler, **graph: Any) -> None:
        self._notify("graph_added", Graph(graph["tasks"], graph["annotations"], *self._submission))

    def log_event(self, topic: str, msg: object) -> None:
        if not isinstance(msg, dict):
            return
        if msg.get("action") == "worker-status-change":
            # Dask logs this halfway through the change, so we look when it has finished.
            self.loop.call_soon(self._status_changed, topic)
        elif topic == UNFIT_TOPIC:
            self._mark_unfit(msg["worker"], msg["problem"])

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        needed = self._batch_jobs.with_siblings(self._needed_workers())
        return [worker for worker in workers if worker.address not in needed]
