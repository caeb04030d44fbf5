import gc
import logging
import os
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from clusters import (
    TESTS,
    addresses,
    invalid_states,
    module_client,
    start_cluster,
    until,
)
from distributed import Client, Event
from distributed.utils import get_mp_context
from distributed.worker_state_machine import InvalidTaskState, InvalidTransition
from leases import is_empty

pytest_plugins = ["config_leaks", "simulation", "time_limit"]

# Container images often forbid bytecode. Each process of a test would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Other processes must import this checkout, whichever one is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS.parent), os.environ.get("PYTHONPATH")])
)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Or LocalCluster closes a nanny that is between two workers 15 s after an earlier death.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
dask.config.set({"distributed.scheduler.validate": True, "distributed.worker.validate": True})

# Nobody sees Dask's hundred notices for each cluster, and every server adds a handler for them.
logging.getLogger("distributed").setLevel(logging.WARNING)

SLOW = TESTS / "slow"
#: Dask's watching of itself costs up to a quarter of a test's CPU time. The programs that tests
#: start, such as the examples and the chaos run, keep it.
UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.disk": False,
}
#: What the fork server imports once, so that worker processes start without importing it.
PRELOADED = [
    *("distributed", "distributed.http.worker.prometheus", "dask_gang._plugin"),
    *("numpy", "pandas", "pytest"),
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def thrift(request):
    # Collections, which some tests force in a loop, then pass over all that earlier modules left.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # They are not this module's.
        gc.collect()
    gc.freeze()
    # Trainers read their numbers of threads as they load, so their workers must start from nothing.
    method = "spawn" if SLOW in request.path.parents else "forkserver"
    with dask.config.set({**UNWATCHED, "distributed.worker.multiprocessing-method": method}):
        get_mp_context().set_forkserver_preload(PRELOADED)  # Dask's first call sets its own list.
        yield


@pytest.fixture
def new_interpreters():
    """Worker processes of this test start with nothing imported, and with its ``os.environ``."""
    with dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}):
        yield


class Collector(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []

    def emit(self, record):
        self.records.append(self.format(record))


@pytest.fixture(autouse=True)
def logged_errors():
    """Fails a test in which dask_gang logs an error, unless the test empties this list."""
    collector = Collector()
    logging.getLogger("dask_gang").addHandler(collector)
    yield collector.records
    logging.getLogger("dask_gang").removeHandler(collector)
    assert not collector.records


def is_failed_check(record):
    """Whether the record tells of a check that failed in Dask's own code."""
    kind, _, trace = record.exc_info or (None, None, None)
    if kind in (InvalidTaskState, InvalidTransition):
        return True
    if kind is not AssertionError or trace is None:
        return False
    *_, (frame, _) = traceback.walk_tb(trace)
    return frame.f_globals["__name__"].startswith("distributed.")


@pytest.fixture(autouse=True)
def validation():
    """Fails a test in which Dask finds its own state invalid, which Dask itself only logs."""
    collector = Collector()
    collector.records = invalid_states
    collector.addFilter(is_failed_check)
    logging.getLogger("distributed").addHandler(collector)
    yield invalid_states
    logging.getLogger("distributed").removeHandler(collector)
    found = invalid_states.copy()
    invalid_states.clear()
    assert not found, "\n".join(found)


@pytest.fixture
def fresh_client():
    """A client of a fresh cluster of four in-process workers with one thread each."""
    with start_cluster(4) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def client(fresh_client):
    """A module whose tests can share a cluster replaces this with `shared_client`."""
    return fresh_client


#: What `shared_client` gives. A module may replace it with another kind of cluster.
common_client = module_client(4)


@pytest.fixture
def shared_client(common_client):
    """Like `fresh_client`, but one for a whole module. Each test must leave its workers free."""
    workers = addresses(common_client)
    yield common_client
    until(is_empty)
    assert addresses(common_client) == workers
    for name in list(common_client.cluster.scheduler.extensions["events"]._events):
        Event(name, common_client).clear()


@pytest.fixture
def own_client(shared_client):
    """A new client of that cluster. Closing it ends the leases and tasks that a test has left."""
    cluster = shared_client.cluster
    with Client(cluster) as client:
        yield client
    until(lambda: not cluster.scheduler.tasks)
    until(lambda: not any(worker.state.tasks for worker in cluster.workers.values()))


@pytest.fixture
def process_client():
    """A client of a fresh cluster of two worker processes with nannies, one thread each."""
    with (
        start_cluster(2, processes=True) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def threads():
    """A pool for calls that block. The closing of the cluster ends those that are left."""
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)
