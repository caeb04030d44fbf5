"""A driver is a client in a process on a worker."""

import logging
import os
import sys

import dask
import dask.array as da
import pytest
from clusters import start_cluster, until
from distributed import Client, Event, get_client, get_worker
from leases import is_empty, kill, where

from dask_gang import GangError, RankExitError, WaitTimeoutError, reserve, status, submit_driver
from dask_gang.trials import TrialRunner


@pytest.mark.slow
def test_it_is_an_ordinary_client_that_may_reserve_every_worker(client):
    def drive(array, number, *, factor):
        with pytest.raises(ValueError):
            get_worker()
        with Client() as other:
            assert other.scheduler.address == get_client().scheduler.address
        with reserve(4, isolation="process") as gang:
            gang.run(lambda rank: [print("line", n) for n in range(3000)] and None)
        runner = TrialRunner(
            lambda config: print("a trial") or {"loss": config["x"]}, metric="loss"
        )
        runner.add_trial({"x": 3})
        runner.run()
        return int(array.sum().compute()) * factor + number, runner.best.config

    array = da.ones(10, chunks=5).persist()
    job = submit_driver(drive, array, client.submit(abs, -1), kwargs={"factor": 2})
    del array
    assert job.result() == (21, {"x": 3})
    assert job.logs().count("[rank 3] line") == 3000 and "] a trial\n" in job.logs()
    until(lambda: is_empty() and not client.cluster.scheduler.tasks)


@pytest.mark.slow
def test_it_starts_again_elsewhere_and_its_gangs_end_with_it(process_client):
    def drive():
        with reserve(1, name="inner"):
            Event("go").wait()
        return "finished"

    job = submit_driver(drive, retries=1)
    until(lambda: len(status().holders) == 2)
    (first,) = job.attempts[0].workers
    kill(process_client, first)
    until(lambda: len(job.attempts) == 2 and len(status().holders) == 2)
    assert job.attempts[1].workers != [first] and first in job.attempts[0].reason
    assert job.cancel()
    until(is_empty)


def test_a_script_reaches_the_cluster_and_gives_its_exit_code(client, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, distributed\n"
        "print(len(distributed.get_client().nthreads()), len(distributed.Client().nthreads()))\n"
        "sys.exit(7)\n"
    )
    job = submit_driver(["python", "script.py"], working_dir=tmp_path)
    error = job.exception()
    assert isinstance(error, RankExitError) and error.returncode == 7
    assert "[driver] 4 4\n" in job.logs()


def test_drivers_beyond_the_limit_wait_and_say_why():
    with (
        dask.config.set({"gang.jobs.drivers-per-worker": 1}),
        start_cluster(1) as cluster,
        Client(cluster),
    ):
        first = submit_driver(lambda: Event("go").wait())
        second, third = submit_driver(os.getpid), submit_driver(os.getpid, timeout=0)
        assert "drivers-per-worker" in status().waiters[0].reason
        assert isinstance(third.exception(), WaitTimeoutError)
        with reserve(1, timeout=0) as gang:
            assert gang.run(where) == gang.workers
        Event("go").set()
        assert first.result() is True and second.result() != os.getpid()


def test_an_adaptive_cluster_grows_for_it_and_keeps_its_worker():
    with start_cluster(0) as cluster, Client(cluster):
        adaptive = cluster.adapt(minimum=0, maximum=2, interval="20ms", wait_count=1)
        job = submit_driver(lambda: Event("go").wait() and sys.platform)
        until(lambda: job.state == "running")
        assert cluster.sync(adaptive.target) == 1 and not cluster.scheduler.workers_to_close(n=1)
        Event("go").set()
        assert job.result() == sys.platform
        until(lambda: not cluster.scheduler.workers)


@pytest.mark.slow
def test_a_cluster_within_one_process_is_named():
    with Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0"):
        with pytest.raises(GangError, match="inproc://"):
            submit_driver(os.getpid).result()


@pytest.mark.slow
def test_a_driver_and_its_ranks_log_at_the_callers_levels(client, caplog):
    def search():
        logging.getLogger("search").info("driver info")
        with reserve(1, isolation="process") as gang:
            gang.run(lambda rank: logging.getLogger("search").info("rank info"))

    caplog.set_level(logging.INFO, "search")
    job = submit_driver(search)
    job.result()
    assert "driver info" in job.logs()
    assert "rank info" in job.logs()
