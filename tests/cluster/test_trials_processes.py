"""Trials in child processes of the workers."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from cases import slow
from clusters import until
from trainables import Mortal, is_free, walk

from dask_gang import RankExitError
from dask_gang.trials import TrialRunner


def mortal(config, trial):
    model = Mortal()
    model.config = config
    model.setup(config)
    if trial.checkpoint is not None:
        model.load(trial.checkpoint)
    while True:
        trial.report(model.step(), checkpoint=model.save())


@pytest.mark.parametrize("trainable", [slow(Mortal), mortal])
def test_a_killed_trial_resumes_and_its_worker_lives(client, tmp_path, trainable):
    """The workers are in this very process, so a kill on a thread would end the tests."""
    options = {"max_steps": 5, "checkpoint_every": 2, "max_failures": 1, "isolation": "process"}
    runner = TrialRunner(trainable, metric="loss", **options)
    trial = runner.add_trial({"seed": 0, "die_at": 4, "mark": str(tmp_path / "mark")})
    runner.run()
    assert (trial.results, trial.failures, trial.checkpoint[1]) == (walk(0, 5), 1, 5)


@pytest.mark.slow
def test_env_and_isolation_reach_ranks_and_last_through_a_restore(client, tmp_path):
    def objective(config, trial):
        if config.get("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        seen = trial.gang.run(lambda rank: (os.getpid(), os.environ["TRIAL_COLOUR"]))
        return {"loss": 0, "seen": [(os.getpid(), os.environ["TRIAL_COLOUR"]), *seen]}

    options = {"isolation": "process", "env": {"TRIAL_COLOUR": "red"}, "workers_per_trial": 2}
    TrialRunner(objective, metric="loss", path=tmp_path, **options).close()
    runner = TrialRunner.restore(tmp_path, objective, search=[{}, {"crash": True}])
    runner.run()
    pids, colours = zip(*runner.best.results[0]["seen"], strict=True)
    assert os.getpid() not in pids and colours == ("red",) * 3
    assert isinstance(runner.trials[1].error, RankExitError)


@pytest.mark.slow
def test_a_stop_kills_a_step_that_never_ends(client, tmp_path):
    def stuck(config, trial):
        trial.report({"loss": 1, "pid": os.getpid()}, checkpoint="early")
        Path(config["mark"]).touch()
        time.sleep(600)

    with TrialRunner(stuck, metric="loss", isolation="process") as runner:
        trial = runner.add_trial({"mark": str(tmp_path / "mark")})
        while not trial.results:
            runner.step()
        until((tmp_path / "mark").exists)
    until(lambda: not psutil.pid_exists(trial.results[0]["pid"]) and is_free(client))
    assert trial.checkpoint == "early"
