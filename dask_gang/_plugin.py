"""Puts the features' services together into the plugin."""

from __future__ import annotations

from distributed import Scheduler, SchedulerPlugin, Worker
from distributed.protocol.pickle import dumps

from dask_gang._channel.bootstrap import PLUGIN_NAME, Recipe
from dask_gang._channel.scheduler import Hub
from dask_gang._channel.worker import Agent
from dask_gang._data.scheduler import DataService
from dask_gang._data.worker import MeasuringService
from dask_gang._gangs.scheduler.confinement import ConfinementService
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.idleness import IdlenessService
from dask_gang._gangs.scheduler.inputs import InputService
from dask_gang._gangs.scheduler.reservations import ReservationService
from dask_gang._gangs.scheduler.resources import ResourceService
from dask_gang._gangs.scheduler.runs import RunService
from dask_gang._gangs.scheduler.stacks import StackService
from dask_gang._gangs.worker.dask_actors import DaskActorService
from dask_gang._gangs.worker.host import RankService
from dask_gang._gangs.worker.pinned import PinnedTaskService
from dask_gang._gangs.worker.resources import WithholdingService
from dask_gang._gangs.worker.trainer import TrainerService
from dask_gang._gangs.worker.wiring import WiringService
from dask_gang._hosting.links import LinkService
from dask_gang._hosting.mixed import ShieldService, SignalService
from dask_gang._hosting.processes.pieces import PieceRelay
from dask_gang._hosting.processes.scheduler import IsolationService
from dask_gang._hosting.processes.worker import ProcessService
from dask_gang._hosting.scheduler import HostingService
from dask_gang._hosting.worker import HostService
from dask_gang._jobs.clerk import ClerkService
from dask_gang._jobs.drivers import DriverService
from dask_gang._jobs.requests import JobRequestService
from dask_gang._jobs.scheduler import JobService
from dask_gang._leases.requests import RequestService
from dask_gang._leases.scheduler import LeaseService
from dask_gang._locks.scheduler import LockService, StockService
from dask_gang._pool.scheduler import PoolService
from dask_gang._reports.scheduler import ReportService
from dask_gang._runtime import settings
from dask_gang._tasks.census import CensusService
from dask_gang._tasks.scheduler import TaskService
from dask_gang._tasks.worker import TaskRuntime
from dask_gang._trainers.ports import PortService, ProbeService
from dask_gang._trainers.stopping import FitService, RoundGateService
from dask_gang._values.scheduler import BulkService
from dask_gang._values.worker import PieceService
from dask_gang._views.scheduler.service import InspectionService
from dask_gang._views.scheduler.waits import WaitService

#: Hooks are called in this order, and a service can look up those before it when it is made.
_SERVICES = (
    LeaseService,
    RequestService,
    DriverService,
    LockService,
    StockService,
    IsolationService,
    BulkService,
    HostingService,
    ConfinementService,
    FitService,
    ExclusionService,
    ResourceService,
    ReservationService,
    IdlenessService,
    InputService,
    ReportService,
    RunService,
    StackService,
    DataService,
    JobService,
    JobRequestService,
    CensusService,
    TaskService,
    PoolService,
    ShieldService,
    ProbeService,
    WaitService,
    InspectionService,
)
_WORKER_SERVICES = (
    PieceService,
    PieceRelay,
    SignalService,
    PortService,
    HostService,
    LinkService,
    TrainerService,
    PinnedTaskService,
    RoundGateService,
    WithholdingService,
    DaskActorService,
    MeasuringService,
    WiringService,
    RankService,
    ClerkService,
    ProcessService,
    TaskRuntime,
)


class GangPlugin(SchedulerPlugin):
    """Sets dask-gang up on the scheduler and on all present and future workers.

    ``client.register_plugin(GangPlugin())`` may be repeated from any client and keeps the state.
    The first use of a feature does it for you.
    """

    name = PLUGIN_NAME
    idempotent = True

    def __init__(self) -> None:
        settings.check()

    async def start(self, scheduler: Scheduler) -> None:
        hub = scheduler.plugins.get(PLUGIN_NAME)
        if not isinstance(hub, Hub):
            settings.check("on the scheduler", for_workers=False)
            # No await comes before this, so racing registrations find the same hub.
            hub = Hub(scheduler, _SERVICES, dumps(Recipe("worker_plugin")))
            scheduler.plugins[PLUGIN_NAME] = hub
        await hub.rolled_out()

    def __reduce__(self) -> tuple[object, ...]:
        return Recipe("scheduler_plugin").__reduce__()


async def dask_setup(scheduler: Scheduler) -> None:
    """The hook of ``dask scheduler --preload dask_gang``. On a worker it does nothing."""
    if isinstance(scheduler, Scheduler):
        await GangPlugin().start(scheduler)


async def start_agent(worker: Worker) -> Agent:
    settings.check("there")
    agent = Agent(worker)
    await agent.start(_WORKER_SERVICES)
    return agent
