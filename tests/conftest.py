import logging
import os
import traceback
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from clusters import invalid_states, start_cluster
from distributed import Client
from distributed.worker_state_machine import InvalidTaskState, InvalidTransition

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Or LocalCluster closes a nanny that is between two workers 15 s after an earlier death.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
dask.config.set({"distributed.scheduler.validate": True, "distributed.worker.validate": True})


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
def client():
    """A client of a fresh cluster of four in-process workers with one thread each."""
    with start_cluster(4) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def process_client():
    """A client of a fresh cluster of two worker processes with nannies, one thread each."""
    with start_cluster(2, processes=True) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def threads():
    """A pool for calls that block. The closing of the cluster ends those that are left."""
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)
