"""Workers that end as planned: by a retirement, a restart, their lifetime or a drain.

tests/unit/test_time_limit_rules.py has the rules for lifetimes.
"""

import sys
import time

import dask
import numpy as np
import pytest
from cases import slow
from click.testing import CliRunner
from clusters import PATIENCE, addresses, start_cluster, until
from distributed import Client, Event, Worker, get_worker

import dask_gang
from dask_gang import WorkerLostError, reserve, status, submit_driver, submit_gang
from dask_gang._cli import gang as cli
from dask_gang._jobs import life
from dask_gang._leases.scheduler import LeaseService
from dask_gang.trials import Trainable, TrialRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*waits for workers to join")


def where(rank):
    return get_worker().address


def until_moved(rank):
    """It checkpoints only on notice, so its result shows that it has had one."""
    if rank.checkpoint is not None:
        return rank.checkpoint
    Event("running").set()
    # A first checkpoint is dropped if a rank that gives none has yet to hear of the notice.
    while not rank.allreduce(int(rank.preempted), "min"):
        time.sleep(0.01)
    rank.report({}, checkpoint="saved" if rank.index == 0 else None)
    rank.barrier()


def holding(rank):
    Event("running").set()
    Event("finish").wait()
    return rank.attempt


def deaf_at_first(rank):
    Event("running").set()
    while rank.attempt == 0:
        rank.report({})
        time.sleep(0.01)
    return "done"


def add_worker(client, name, lifetime=None):
    cluster = client.cluster
    options = {"nthreads": 1, "host": "127.0.0.1", "memory_limit": 0, "dashboard_address": None}
    cluster.worker_spec[name] = {"cls": Worker, "options": {**options, "lifetime": lifetime}}
    cluster.sync(cluster._correct_state)
    address = cluster.workers[name].address
    client.register_plugin(dask_gang.GangPlugin())
    until(lambda: address in cluster.scheduler.plugins["dask-gang"].workers)
    return address


@pytest.fixture
def empty():
    with start_cluster(0) as cluster, Client(cluster) as client:
        yield client


def member():
    assert Event("running").wait(PATIENCE)
    return status().holders[0].names[0]


def drain(client, worker, *flags):
    return CliRunner().invoke(cli, ["drain", client.scheduler.address, worker, *flags])


@pytest.mark.parametrize(
    ("detach", "isolation"),
    [(False, "thread"), (True, "thread"), (False, "process"), slow(True, "process")],
)
def test_a_job_checkpoints_and_leaves_a_retired_worker(client, detach, isolation):
    job = submit_gang(until_moved, size=2, detach=detach, isolation=isolation)
    assert list(client.retire_workers([old := member()])) == [old]
    assert job.result(PATIENCE) == ["saved"] * 2
    first, second = job.attempts
    assert "is being retired" in first.reason and old not in second.workers


def test_a_rolling_restart_costs_no_retry(process_client):
    def train(rank):
        step = rank.checkpoint or 0
        while not rank.allreduce(int(Event("finish").is_set())):
            step += 1
            rank.report({"step": step}, checkpoint=step if rank.index == 0 else None)
        return step

    job = submit_gang(train, size=2)
    for attempts, address in enumerate(addresses(process_client), 1):
        until(lambda: len(job.attempts) == attempts)  # noqa: B023
        process_client.restart_workers([address])
    Event("finish").set()
    assert job.result(PATIENCE)[0] > 0
    assert ["is restarting" in (one.reason or "") for one in job.attempts] == [True, True, False]


def test_a_program_hears_of_a_retirement(client, tmp_path):
    source = f"""if True:
        import pathlib, signal, sys, time
        saved = pathlib.Path({str(tmp_path / "saved")!r})
        signal.signal(signal.SIGTERM, lambda *_: (saved.touch(), sys.exit(1)))
        if not saved.exists():
            saved.with_name("running").touch()
            time.sleep(60)
    """
    job = submit_gang([sys.executable, "-c", source], size=1)
    until((tmp_path / "running").exists)
    client.retire_workers(job.attempts[0].workers)
    job.result(PATIENCE)
    assert len(job.attempts) == 2


@pytest.mark.parametrize("processes", [False, True])
def test_scaling_down_gives_notice(processes):
    with start_cluster(2, processes=processes) as cluster, Client(cluster) as client:
        job = submit_gang(until_moved, size=2)
        member()
        cluster.scale(1)
        until(lambda: len(client.nthreads()) == 1)
        add_worker(client, "new")
        assert job.result(PATIENCE) == ["saved"] * 2


@pytest.mark.slow
def test_what_ignores_its_notice_moves_when_that_is_over(client, tmp_path):
    def drive(folder):
        if not (folder / "running").exists():
            (folder / "running").touch()
            time.sleep(60)
        return "driven"

    with dask.config.set({"gang.preemption.grace": "50ms"}):
        job = submit_gang(deaf_at_first, size=1)
        client.retire_workers([member()])
    assert job.result(PATIENCE) == ["done"]
    driver = submit_driver(drive, tmp_path)
    until((tmp_path / "running").exists)
    client.retire_workers(driver.attempts[0].workers)
    assert driver.result(PATIENCE) == "driven"


def test_a_waiting_job_for_all_workers_does_without_a_retired_one(client):
    busy, idle, *_ = addresses(client)
    gang = reserve(workers=[busy]).acquire()
    job = submit_gang(where)
    until(lambda: status().waiters)
    client.retire_workers([idle])
    gang.release()
    assert job.result(PATIENCE) == addresses(client)


def test_a_worker_whose_retirement_is_called_off_is_granted_again(empty):
    only = add_worker(empty, "only")
    kept = empty.scatter(1)
    job = submit_gang(until_moved, size=1)
    assert empty.retire_workers([member()]) == {}
    assert job.result(PATIENCE) == ["saved"] and kept.result() == 1
    assert job.attempts[1].workers == [only]


def test_a_worker_that_closes_gracefully_is_not_granted_again(empty):
    add_worker(empty, "only")
    kept = empty.scatter(1)  # No other worker can take it, so Dask calls the retirement off.
    job = submit_gang(until_moved, size=1)
    member()
    worker = empty.cluster.workers["only"]
    close, leases = worker.close, empty.cluster.scheduler.plugins["dask-gang"].service(LeaseService)
    leaving = []

    async def closing(**options):
        leaving.extend(leases.departures.leaving)
        return await close(**options)

    worker.close = closing
    empty.cluster.sync(worker.close_gracefully)
    assert worker.address in leaving
    del kept
    new = add_worker(empty, "new")
    assert job.result(PATIENCE) == ["saved"] and job.attempts[1].workers == [new]


class Counting(Trainable):
    def setup(self, config):
        self.steps = 0

    def step(self):
        self.steps += 1
        Event("running").set()
        time.sleep(0.01)
        return {"steps": self.steps, "done": Event("finish").is_set()}

    def save(self):
        return self.steps

    def load(self, state):
        self.steps = state
        Event("finish").set()


def counting(config, trial):
    steps = trial.checkpoint or 0
    Event("running").set()
    while trial.checkpoint is None:
        time.sleep(0.01)
        steps += 1
        trial.report({"steps": steps}, checkpoint=steps if trial.preempted else None)


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
@pytest.mark.parametrize("trainable", [Counting, counting])
def test_a_trial_moves_without_a_failure(client, threads, trainable, isolation):
    runner = TrialRunner(trainable, metric="steps", isolation=isolation, client=client)
    trial = runner.add_trial({})
    running = threads.submit(runner.run)
    client.retire_workers([member()])
    running.result(PATIENCE)
    steps = [result["steps"] for result in trial.results]
    assert trial.status == "TERMINATED" and not trial.failures
    assert steps == list(range(1, len(steps) + 1))


def test_a_trial_that_ignores_its_notice_has_no_failure_either(client, threads):
    def deaf(config, trial):
        if not Event("running").is_set():
            Event("running").set()
            Event("never").wait()
        trial.report(1)

    with dask.config.set({"gang.preemption.grace": "50ms"}):
        runner = TrialRunner(deaf, metric="score", client=client)
        trial = runner.add_trial({})
        running = threads.submit(runner.run)
        client.retire_workers([member()])
    running.result(PATIENCE)
    assert trial.status == "TERMINATED" and not trial.failures


def test_notice_comes_before_the_end_of_a_lifetime(empty):
    add_worker(empty, "brief", lifetime=2)
    job = submit_gang(until_moved, size=1)
    member()
    lasting = add_worker(empty, "lasting")
    assert job.result(PATIENCE) == ["saved"]
    assert "lifetime" in job.attempts[0].reason and job.attempts[1].workers == [lasting]


@pytest.mark.slow
def test_a_trial_whose_steps_outlast_the_notice_saves_in_time(empty):
    class Slow(Counting):
        def step(self):
            time.sleep(0.3)
            return super().step()

    with dask.config.set({"gang.preemption.grace": "1ms"}):
        add_worker(empty, "brief", lifetime=4)
    runner = TrialRunner(Slow, metric="steps")
    trial = runner.add_trial({})
    while not trial.results:
        runner.step()
    add_worker(empty, "lasting")
    runner.run()
    assert Event("finish").is_set() and not trial.failures


@pytest.mark.slow
def test_the_next_trial_gets_workers_that_cover_its_limit(empty):
    def located(config, trial):
        trial.report({"score": 0, "worker": trial.gang.workers[0]})

    aging = add_worker(empty, "aging", lifetime=603)
    runner = TrialRunner(located, metric="score", time_limit=600, max_concurrent=1)
    first, second = runner.add_trial({}), runner.add_trial({})
    while not first.results:
        runner.step()
    fresh = add_worker(empty, "fresh", lifetime="1h")
    leases = empty.cluster.scheduler.plugins["dask-gang"].service(LeaseService)
    until(lambda: leases.departures.time_left(aging) < 600)
    runner.run()
    assert [one.results[0]["worker"] for one in (first, second)] == [aging, fresh]
    assert not second.failures


@pytest.mark.slow
def test_a_job_that_never_checkpoints_fails_in_the_end(empty, monkeypatch):
    def endless(rank):
        while True:
            rank.report({})
            time.sleep(0.01)

    monkeypatch.setattr(life, "MOST_WASTED_LIFETIMES", 0)
    job = submit_gang(endless, size=1)
    add_worker(empty, "brief", lifetime=2)
    with pytest.raises(WorkerLostError, match=r"end of its lifetime.*no checkpoint"):
        job.result(PATIENCE)


def test_a_gang_waits_for_a_worker_that_lasts(empty):
    early = submit_gang(where, size=1, time_limit="1h")
    until(lambda: status().waiters)
    add_worker(empty, "brief", lifetime="10m")
    assert "time_limit of 3600 s" in status().waiters[0].reason
    assert empty.cluster.scheduler.adaptive_target() == 1, "a new one would be no better"
    long = add_worker(empty, "long", lifetime="2h")
    assert early.result(PATIENCE) == [long]


def test_a_drained_worker_serves_its_gangs_and_is_then_retired(client):
    job = submit_gang(holding, size=1)
    result = drain(client, old := member())
    assert result.exit_code == 0 and job.id in result.output
    assert "is being drained" in status().holders[0].reason
    assert set(submit_gang(where).result(PATIENCE)) == set(addresses(client)) - {old}
    Event("finish").set()
    assert job.result(PATIENCE) == [0]
    until(lambda: old not in addresses(client))


def test_a_gang_goes_on_using_its_drained_member(client):
    with reserve(2) as gang:
        assert drain(client, gang.workers[0]).exit_code == 0
        assert gang.run(where) == submit_gang(where).result(PATIENCE) == gang.workers
    until(lambda: len(addresses(client)) == 3)


def test_a_large_result_gets_off_a_drained_worker(client):
    job = submit_gang(lambda rank: bytes(50_000_000 + holding(rank)), size=1)
    drain(client, member())
    Event("finish").set()
    assert len(job.result(PATIENCE)[0]) == 50_000_000


def test_trials_give_a_drained_worker_back(client, threads):
    def located(config, trial):
        Event("running").set()
        Event("finish").wait()
        trial.report({"score": 0, "worker": trial.gang.workers[0]})

    runner = TrialRunner(located, metric="score", max_concurrent=1, client=client)
    first, second = runner.add_trial({}), runner.add_trial({})
    running = threads.submit(runner.run)
    drain(client, old := member())
    Event("finish").set()
    running.result(PATIENCE)
    assert first.results[0]["worker"] == old != second.results[0]["worker"]


def test_drain_takes_a_name_and_refuses_an_unknown_one(client):
    result = drain(client, "nobody")
    assert result.exit_code == 1 and "there is no worker 'nobody'" in result.output
    assert drain(client, "0", "--wait").exit_code == 0
    assert len(addresses(client)) == 3


def test_the_jobs_folder_needs_its_variables(empty):
    with (
        dask.config.set({"gang.jobs.folder": "$NOT_SET_ANYWHERE/jobs"}),
        pytest.raises(ValueError, match=r"\$NOT_SET_ANYWHERE.* not set"),
    ):
        empty.register_plugin(dask_gang.GangPlugin())


@pytest.mark.slow
@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_job_without_retries_resumes_only_on_the_same_rows(process_client, is_seeded):
    def rows():
        return np.random.default_rng(0 if is_seeded else None).random(10)

    def train(rank):
        Event("running").set()
        while rank.checkpoint is None:
            rank.report({}, checkpoint=rank.parts[0].sum())
        return rank.checkpoint - rank.parts[0].sum()

    data = process_client.submit(rows)
    job = submit_gang(train, size=2, data=[data, data])
    member()
    process_client.restart_workers(addresses(process_client))
    if is_seeded:
        assert job.result(PATIENCE) == [0, 0]
    else:
        with pytest.raises(ValueError, match="other rows"):
            job.result(PATIENCE)
