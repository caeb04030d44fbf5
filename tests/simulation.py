"""The scheduler's services for leases, on a virtual clock and without a cluster.

The services are the real ones. Only Dask's scheduler, the streams and the clock are stand-ins, so
a test can let an hour pass and check the exact second at which a rule applies. No code runs on
these workers, and they have no Dask tasks.
"""

import asyncio
import itertools
import selectors
import sys
import time
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import dask
import pytest
from distributed.core import Status

from dask_gang._channel.messages import Ended, Router, to_error
from dask_gang._channel.scheduler import Hub
from dask_gang._dask import retiring
from dask_gang._gangs.messages import Reserve
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.idleness import IdlenessService
from dask_gang._gangs.scheduler.inputs import InputService
from dask_gang._gangs.scheduler.reservations import ReservationService
from dask_gang._gangs.scheduler.resources import ResourceService
from dask_gang._hosting.processes.scheduler import IsolationService
from dask_gang._hosting.scheduler import HostingService
from dask_gang._leases.requests import RequestService
from dask_gang._leases.scheduler import LeaseService
from dask_gang._locks.messages import AcquireLock
from dask_gang._locks.scheduler import LockService
from dask_gang._reports.scheduler import ReportService
from dask_gang._runtime.future import Background
from dask_gang._spec import check_spec
from dask_gang._values.scheduler import BulkService

SERVICES = (
    *(LeaseService, RequestService, LockService, IsolationService, BulkService, HostingService),
    *(ExclusionService, ResourceService, ReservationService, IdlenessService, InputService),
    ReportService,
)
#: The modules of these packages read the virtual clock. Other threads keep the real one.
TIMED = ("dask_gang._leases", "dask_gang._gangs.scheduler", "dask_gang._reports.scheduler")


class SkippingSelector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        self.now += max(timeout, 1e-6)  # As on a real loop, each turn takes some time.
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where another loop would sleep until its next timer, this one moves its clock there."""

    def __init__(self):
        self._clock = SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class Owner:
    """Stands in for the stream to a client, and keeps what is sent to it."""

    id = label = "the client"
    problem = job = None

    def __init__(self):
        self.messages = []
        self.send = self.messages.append


class Simulation(Router):
    """Stands in for the `Hub`, and makes the requests that a client would."""

    is_usable, describe_worker = Hub.is_usable, Hub.describe_worker

    def __init__(self, loop):
        super().__init__()
        self.loop, self.background, self.teardown = loop, Background(loop), ExitStack()
        self.scheduler = SimpleNamespace(workers={}, aliases={}, tasks={}, handlers={})
        self.workers, self.unfit, self.lifetimes, self.surplus = {}, {}, {}, {}
        self.on_close, self.owner, self._ids = self.teardown, Owner(), itertools.count()
        for service in SERVICES:
            self.add(service(self))
        self.leases = self.service(LeaseService)

    def advance(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def add_worker(self, host=1, *, threads=1, resources=None, lifetime=None):
        """Return its address."""
        name = len(self.workers)
        address = f"tcp://host-{host}:{name}"
        self.scheduler.workers[address] = self.workers[address] = SimpleNamespace(
            address=address,
            name=name,
            nthreads=threads,
            resources=resources or {},
            status=Status.running,
        )
        if lifetime is not None:
            self.lifetimes[address] = lifetime, lifetime
        for service in self.services:
            service.worker_changed(address)
        return address

    def reserve(self, size=None, *, inside=None, requeues=False, **options):
        """The lease of a gang, which may be waiting. With ``requeues``, it can move like a job."""
        spec = check_spec({"size": size, **options})
        return self._request(Reserve(spec, (), requeues=requeues), inside)

    def lock(self, names, count=None, *, inside=None, **terms):
        return self._request(AcquireLock("lock", list(names), count or len(names), **terms), inside)

    def _request(self, request, outer):
        """A request that is refused at once raises its error."""
        request.id = f"lease-{next(self._ids)}"
        if outer is not None:
            request.parent, request.gang = outer.id, outer.own_gang and outer.own_gang.id
        self.route(request, self.owner)
        self.raise_ending(request)
        lease = self.leases.leases[request.id]
        lease.since = self.loop.time()  # Its default has bound the real clock.
        return lease

    def release(self, *leases):
        for lease in leases:
            self.leases.release(lease)

    def told(self, lease, kind):
        """The messages of one kind that the owner has had about a lease."""
        return [m for m in self.owner.messages if isinstance(m, kind) and m.id == lease.id]

    def raise_ending(self, lease):
        """Raise the error that the owner has been told, if the lease has been revoked."""
        for ending in self.told(lease, Ended):
            raise to_error(ending.problem)

    def entry(self, lease):
        """The lease's row of ``status()``."""
        explainer = self.leases.explainer
        row = explainer.entry(lease, self.loop.time(), explainer.expected_starts())
        return SimpleNamespace(**row)

    def close(self):
        self.background.close()
        self.advance(0)
        self.teardown.close()


@pytest.fixture
def simulate(monkeypatch):
    """``simulate(2, {"time-limit": "1h"})`` is a `Simulation` of two workers with that setting."""
    with ExitStack() as stack:
        loop = VirtualLoop()
        stack.callback(loop.close)
        clock = SimpleNamespace(monotonic=loop.time, time=time.time, time_ns=time.time_ns)
        for name, module in list(sys.modules.items()):
            if name.startswith(TIMED) and getattr(module, "time", None) is time:
                monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(retiring, "around_planned_ends", lambda *args: nullcontext())

        def start(workers, settings=None, **worker_options):
            with dask.config.set({f"gang.{key}": value for key, value in (settings or {}).items()}):
                simulation = Simulation(loop)
            stack.callback(simulation.close)
            for _ in range(workers):
                simulation.add_worker(**worker_options)
            return simulation

        yield start
