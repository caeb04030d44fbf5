"""dask-jobqueue's local runner, with jobs of two workers that have short lifetimes."""

import sys
import time
from contextlib import contextmanager

import dask
import pytest
from clusters import addresses, until
from dask_jobqueue.local import LocalCluster
from distributed import Client

from dask_gang import submit_gang
from dask_gang.trials import TrialRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*waits for workers to join")


@contextmanager
def batch_cluster(*arguments, jobs=1):
    loopback = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
    arguments = [*arguments, "--host", "127.0.0.1", "--no-dashboard"]
    options = {"cores": 2, "processes": 2, "memory": "4GB", "python": sys.executable}
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}),
        LocalCluster(worker_extra_args=arguments, scheduler_options=loopback, **options) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(maximum_jobs=jobs, interval="200ms", wait_count=20)
        yield client


@pytest.mark.parametrize(("isolation", "detach"), [("thread", True), ("process", False)])
def test_a_training_outlasts_its_batch_jobs(isolation, detach):
    def train(rank):
        for step in range(rank.checkpoint or 0, 100):
            time.sleep(0.2)
            rank.barrier()
            rank.report({"step": step}, checkpoint=step + 1 if rank.index == 0 else None)
        return "done"

    with batch_cluster("--lifetime", "20s"):
        job = submit_gang(train, size=2, retries=0, isolation=isolation, detach=detach)
        assert job.result(280) == ["done"] * 2
        assert len(job.attempts) > 1
        assert all("lifetime" in attempt.reason for attempt in job.attempts[:-1])


def test_a_trial_outlasts_its_batch_jobs():
    def train(config, trial):
        for step in range(trial.checkpoint or 0, 100):
            time.sleep(0.2)
            trial.report({"step": step}, checkpoint=step + 1)

    with batch_cluster("--lifetime", "20s"):
        runner = TrialRunner(train, metric="step", workers_per_trial=2)
        trial = runner.add_trial({})
        runner.run()
    assert [result["step"] for result in trial.results] == list(range(100)) and not trial.failures


def test_a_job_that_has_lost_one_worker_does_not_count_for_two():
    def count(rank):
        return rank.allreduce(1)

    with batch_cluster(jobs=2) as client:
        assert submit_gang(count, size=2).result(100) == [2, 2]
        client.retire_workers(addresses(client)[:1])
        until(lambda: len(addresses(client)) == 1)
        assert submit_gang(count, size=2).result(100) == [2, 2]
