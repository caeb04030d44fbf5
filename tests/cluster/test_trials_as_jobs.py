"""Trials take the options, the reports and the rules for restarts of jobs."""

import os
import time

import dask
import numpy as np
import pytest
import trainables
from cases import slow
from clusters import addresses, start_cluster, until
from distributed import Client, Event
from trainables import Walk, seeds

from dask_gang import InfeasibleError, StalledError, reserve, status, submit_gang
from dask_gang.trials import SuccessiveHalving, Trainable, TrialRunner

lab = trainables.lab


@pytest.mark.slow
def test_a_trial_has_the_options_of_a_gang_also_after_a_restore(client, tmp_path):
    def look(config, trial):
        return {"loss": 0, "ranks": len(trial.gang.run(id)), "workers": trial.gang.workers}

    chosen = addresses(client)[1:3]
    options = {"isolation": "process", "ranks_per_worker": 2, "strategy": "strict_pack"}
    TrialRunner(
        look, metric="loss", workers_per_trial=2, workers=chosen, path=tmp_path, **options
    ).close()
    runner = TrialRunner.restore(tmp_path, look, search=[{}])
    runner.run()
    assert runner.best.results == [{"loss": 0, "ranks": 4, "workers": chosen}]


def test_a_runner_that_cannot_get_workers_gives_up_if_told_to(client, lab):
    options = {"metric": "loss", "max_steps": 1}
    with pytest.raises(InfeasibleError):
        TrialRunner(Walk, search=seeds(1), workers_per_trial=5, fail_fast=True, **options).run()
    blocker = reserve().acquire()
    with pytest.warns(UserWarning, match="gang.use"), pytest.raises(TimeoutError):
        TrialRunner(Walk, search=seeds(1), timeout=0.5, **options).run()
    blocker.release()


def test_a_trial_reports_as_a_rank_does(client, threads):
    metrics = {"loss": np.float32(0.5), "count": np.array(3), "shape": np.ones(1)}

    def train(config, trial):
        trial.report(metrics, checkpoint=np.arange(10**5))
        Event("go").wait()
        return {"loss": 0, "last": int(trial.checkpoint[-1]), "large": bytes(2**24 + 1)}

    job = submit_gang(lambda rank: rank.report(metrics), size=1)
    job.result()
    runner = TrialRunner(train, metric="loss", search=[{}])
    running = threads.submit(runner.run)
    (run,) = until(lambda: [run for run in status().runs if run.checkpoint_age is not None])
    assert run.metrics["loss"] == 0.5
    Event("go").set()
    running.result()
    first, last = runner.best.results
    assert list(map(type, first.values())) == list(map(type, job.reports[0].values()))
    assert (last["last"], len(last["large"])) == (10**5 - 1, 2**24 + 1)
    assert len(runner.best.checkpoint) == 10**5


@pytest.mark.slow
def test_a_silent_trial_stalls_and_one_whose_ranks_work_does_not(client):
    def hang_here(config, trial):
        if config["hangs"]:
            trial.report(1)
            Event("go").wait()
        trial.gang.run(lambda rank: [(time.sleep(0.1), rank.report({})) for _ in range(25)])
        return 0

    search = [{"hangs": True}, {"hangs": False}]
    runner = TrialRunner(hang_here, metric="loss", search=search, stall_timeout=1.5)
    runner.run()
    Event("go").set()
    silent, busy = runner.trials
    assert isinstance(silent.error, StalledError) and "hang_here" in str(silent.error)
    assert (busy.error, busy.score) == (None, 0)


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_without_reuse_a_trial_inherits_nothing(isolation):
    def visit(rank):
        rank.state["visits"] = rank.state.get("visits", 0) + 1
        return rank.state["visits"], os.getpid()

    def look(config, trial):
        ((visits, pid),) = trial.gang.run(visit)
        return {"loss": visits, "pids": {pid, os.getpid()}}

    options = {"isolation": isolation, "reuse_actors": False}
    with start_cluster(1) as cluster, Client(cluster):
        runner = TrialRunner(look, metric="loss", search=[{}] * 3, **options)
        runner.run()
    assert [trial.score for trial in runner.trials] == [1] * 3
    pids = set().union(*(trial.results[0]["pids"] for trial in runner.trials))
    assert len(pids) == (6 if isolation == "process" else 1)


class SlowToSave(Trainable):
    def step(self):
        return {"loss": self.config["loss"]}

    def save(self):
        if self.config["loss"] == 9 and not Event("saving").is_set():
            Event("saving").set()
            Event("go").wait()

    def load(self, state):
        pass


def test_a_preemption_during_the_save_of_a_pause_skips_no_rung(threads, tmp_path):
    with (
        dask.config.set({"gang.preemption.grace": "10ms", "gang.drain.grace": "1h"}),
        start_cluster(1) as cluster,
        Client(cluster),
    ):
        options = {"max_steps": 3, "checkpoint_every": 10, "preemptible": True, "path": tmp_path}
        search = [{"loss": loss} for loss in (1, 2, 9)]
        runner = TrialRunner(
            SlowToSave, metric="loss", policy=SuccessiveHalving(), search=search, **options
        )
        running = threads.submit(runner.run)
        assert Event("saving").wait(60)
        urgent = submit_gang(id, size=1, priority=1)
        until(lambda: runner.trials[2].status == "SCHEDULED")
        Event("go").set()
        urgent.result(), running.result()
    assert [len(trial.results) for trial in runner.trials] == [3, 1, 1]
    restored = TrialRunner.restore(tmp_path, SlowToSave)
    assert [trial.status for trial in restored.trials] == ["TERMINATED"] * 3


def test_status_shows_a_save_that_follows_its_step_at_once(client, lab):
    with TrialRunner(Walk, metric="loss", checkpoint_every=1, search=seeds(1)) as runner:
        trainables.step_until(runner, lambda: runner.best and runner.best.checkpoint)
        until(lambda: [run for run in status().runs if run.checkpoint_age is not None])
