"""The best trial's checkpoint is its last booster, at whichever round the trial ends."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock
from uuid import uuid4

import dask
import lightgbm
import numpy as np
import pytest
import xgboost
from clusters import PATIENCE, addresses, module_client, until
from distributed import Event, Queue, get_worker
from leases import is_empty, kill
from lightgbm.dask import DaskLGBMRegressor
from trainers import METRIC, TRAINERS, callback_of, dataset, tracker
from xgboost import XGBRegressor
from xgboost.dask import DaskXGBRegressor

from dask_gang._reports.rounds import Relay
from dask_gang.trials import PBT, Decision, Policy, SuccessiveHalving, TrialRunner

client = module_client(2, processes=True)


class StopAt(Policy):
    def __init__(self, round):
        self.round = round

    def on_result(self, trial, result):
        return Decision.STOP if result["round"] == self.round else Decision.CONTINUE


def boost(config, trial):
    trainer, on_dask = config["trainer"], config["on_dask"]
    callback = callback_of(trainer, trial, **config["callback"])
    x, y = trial.gang.distribute(*dataset()) if on_dask else map(np.asarray, dataset())
    options = {"n_estimators": config["rounds"] - callback.rounds, "learning_rate": config["rate"]}
    if trainer == "xgboost":
        options |= {"coll_cfg": tracker()} if on_dask else {}
        kind = DaskXGBRegressor if on_dask else XGBRegressor
        model = kind(**options, n_jobs=1, callbacks=[callback])
        model.fit(x, y, eval_set=[(x, y)], xgb_model=callback.checkpoint, verbose=False)
    else:
        kind = DaskLGBMRegressor if on_dask else lightgbm.LGBMRegressor
        more = {"eval_names": ["valid_0"], "init_model": callback.checkpoint}
        model = kind(**options, n_jobs=1, verbose=-1)
        model.fit(x, y, eval_set=[(x, y)], callbacks=[callback], **more)
    if config["then"] == "report":
        trial.report({**callback.reports[-1], "done": True})
    return callback.reports[-1] if config["then"] == "return" else None


def configs(trainer, on_dask, rounds, rates=(0.1,), then=None, **callback):
    common = {"trainer": trainer, "on_dask": on_dask, "rounds": rounds, "then": then}
    return [{**common, "rate": rate, "callback": callback} for rate in rates]


def search(configs, **options):
    trainer, size = configs[0]["trainer"], 1 + configs[0]["on_dask"]
    options |= {"metric": METRIC[trainer], "workers_per_trial": size}
    with TrialRunner(boost, search=configs, **options) as runner:
        runner.run()
    assert [trial.error for trial in runner.trials] == [None] * len(configs)
    return runner


def assert_has_last_booster(trial, rounds):
    booster, (x, y) = trial.checkpoint, map(np.asarray, dataset())
    if isinstance(booster, xgboost.Booster):
        count, score = booster.num_boosted_rounds(), np.mean((booster.inplace_predict(x) - y) ** 2)
        score **= 0.5
    else:
        count, score = booster.current_iteration(), np.mean((booster.predict(x) - y) ** 2)
    assert count == trial.results[-1]["round"] == rounds
    assert score == pytest.approx(trial.score, rel=1e-4)


@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("rounds", "then", "options", "last"),
    [
        (4, None, {}, 4),
        (13, None, {}, 13),
        (13, "return", {}, 13),
        (13, "report", {}, 13),
        (13, None, {"max_steps": 13}, 13),
        (50, None, {"max_steps": 13, "isolation": "process"}, 13),
        (50, None, {"policy": StopAt(7)}, 7),
    ],
)
def test_the_best_checkpoint_has_the_best_score(
    client, trainer, on_dask, rounds, then, options, last
):
    runner = search(configs(trainer, on_dask, rounds, (0.01, 0.2, 0.05), then), **options)
    assert runner.best.id == 1
    assert_has_last_booster(runner.best, last)
    assert runner.trials[0].checkpoint is runner.trials[2].checkpoint is None
    until(is_empty)


@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_extended_search_goes_on_from_the_last_round(client, trainer, on_dask, tmp_path):
    grid = configs(trainer, on_dask, 50)
    search(grid, max_steps=7, path=tmp_path)
    with TrialRunner.restore(tmp_path, boost, search=grid, max_steps=9) as runner:
        assert_has_last_booster(runner.best, 7)
        runner.run()
    assert [result["round"] for result in runner.best.results] == list(range(1, 10))
    assert_has_last_booster(runner.best, 9)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_callback_without_checkpoints_gives_none_at_the_end(client, trainer):
    assert search(configs(trainer, False, 4, checkpoint_every=None)).best.checkpoint is None


def test_a_checkpoint_of_the_function_comes_before_an_earlier_booster(client):
    def wrap_up(config, trial):
        boost(config, trial)
        trial.report(0, checkpoint="mine")

    runner = TrialRunner(wrap_up, metric=METRIC["xgboost"], search=configs("xgboost", False, 4))
    runner.run()
    assert runner.best.checkpoint == "mine"


@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_paused_trial_keeps_the_booster_of_its_round(client, trainer, on_dask):
    grid = configs(trainer, on_dask, 50, (0.01, 0.2))
    policy = SuccessiveHalving(min_steps=3, reduction_factor=2)
    stopped, finished = search(grid, policy=policy, max_steps=5, keep_best=2).trials
    assert_has_last_booster(stopped, 3)
    assert_has_last_booster(finished, 5)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_pbt_works_at_any_interval(client, trainer):
    policy = PBT(interval=4, mutations={"rate": (0.01, 0.5)}, seed=0)
    runner = search(configs(trainer, False, 50, (0.01, 0.2)), policy=policy, max_steps=7)
    assert runner.trials[0].lineage[0][:2] == (4, 1)
    assert_has_last_booster(runner.best, 7)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_time_budget_takes_the_booster_only_near_its_end(client, trainer):
    grid = configs(trainer, False, 50)
    with TrialRunner(boost, metric=METRIC[trainer], search=grid, time_budget="2h") as runner:
        while not runner.trials or len(runner.trials[0].results) < 3:
            runner.step()
        trial, experiment = runner.trials[0], runner._engine.experiment
        assert trial.checkpoint is None
        assert experiment.deadline == pytest.approx(time.monotonic() + 7200, abs=600)
        while len(trial.results) < 6:
            experiment.deadline = time.monotonic()
            runner.step()
        assert_has_last_booster(trial, 6)


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_checkpoint_is_the_model_that_early_stopping_returns(client, trainer, on_dask, every):
    def fit(config, trial):
        callback = callback_of(trainer, trial, **config)
        x, y = dataset()
        x, y, wrong = trial.gang.distribute(x, y, y / 2) if on_dask else dask.compute(x, y, y / 2)
        if trainer == "xgboost":
            kind = partial(DaskXGBRegressor, coll_cfg=tracker()) if on_dask else XGBRegressor
            stopper = xgboost.callback.EarlyStopping(rounds=3, save_best=True)
            model = kind(callbacks=[callback, stopper], learning_rate=0.1, n_jobs=1)
            booster = model.fit(x, y, eval_set=[(x, wrong)], verbose=False).get_booster()
            rounds = booster.num_boosted_rounds()
            booster.__del__()  # Users do this to free a GPU's memory.
        else:
            kind = DaskLGBMRegressor if on_dask else lightgbm.LGBMRegressor
            model = kind(early_stopping_round=3, n_jobs=1, verbose=-1)
            booster = model.fit(x, y, eval_set=[(x, wrong)], callbacks=[callback]).booster_
            rounds = booster.current_iteration()
        booster.lock = threading.Lock()
        return rounds

    grid = [{"checkpoint_every": every}]
    runner = TrialRunner(fit, metric="rounds", search=grid, workers_per_trial=1 + on_dask)
    runner.run()
    booster = runner.best.checkpoint
    rounds = booster.num_boosted_rounds() if trainer == "xgboost" else booster.current_iteration()
    assert rounds == runner.best.score == runner.best.results[-2]["round"] - 3


def test_a_later_fit_without_checkpoints_does_not_get_an_earlier_booster(client):
    def twice(config, trial):
        boost(config, trial)
        boost({**config, "callback": {"checkpoint_every": None}}, trial)

    runner = TrialRunner(twice, metric=METRIC["xgboost"], search=configs("xgboost", False, 4))
    runner.run()
    assert len(runner.best.results) == 8 and runner.best.checkpoint is None


def test_a_failed_dask_fit_that_is_caught_says_that_its_booster_is_lost(client, caplog):
    def fail(report):
        if report["round"] == 4:
            raise ValueError

    def catch(config, trial):
        with pytest.raises(ValueError):
            boost({**config, "callback": {"on_report": fail}}, trial)

    grid = configs("lightgbm", True, 9)
    runner = TrialRunner(catch, metric=METRIC["lightgbm"], search=grid, workers_per_trial=2)
    runner.run()
    assert len(runner.best.results) == 3 and runner.best.checkpoint is None
    assert "no longer have the booster" in caplog.text


def boost_and_hold_the_fetch(config, trial):
    """`boost`, but a fetch of the booster from the workers waits for the test."""
    fetch, worker = Relay._fetch, get_worker()
    go, fetching = Event(config["name"]), Queue(config["name"])

    def held_fetch(relay):
        if not go.is_set():
            worker.held_relay = relay
            fetching.put(worker.address)
            assert go.wait(PATIENCE)
        return fetch(relay)

    with mock.patch.object(Relay, "_fetch", held_fetch):
        boost(config, trial)


@contextmanager
def held_at_its_fetch(trainer, **options):
    """A runner whose trial is about to fetch its last booster, its worker, and what lets it go."""
    name = uuid4().hex
    grid = [{**config, "name": name} for config in configs(trainer, True, 50)]
    options |= {"metric": METRIC[trainer], "workers_per_trial": 2, "max_steps": 13}
    with TrialRunner(boost_and_hold_the_fetch, search=grid, **options) as runner:
        while not any(run.unsaved for run in runner._engine._executor.runs.values()):
            assert not runner.finished, runner.trials[0].error
            runner.step()
        yield runner, Queue(name).get(PATIENCE), Event(name)


def state_of_relay(dask_worker):
    relay = dask_worker.held_relay
    if relay._again is not None:
        return "has asked" if relay._again.done() else "asks"
    return "open" if relay._id in relay._channel.listeners else "closed"


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_worker_that_dies_as_the_booster_is_fetched_costs_one_failure(client, trainer, is_asked):
    def until_relay(state):
        until(lambda: client.run(state_of_relay, workers=[host])[host] == state)

    with held_at_its_fetch(trainer, max_failures=1) as (runner, host, go):
        (peer,) = set(addresses(client)) - {host}
        try:
            if is_asked:
                os.kill(client.cluster.scheduler.workers[peer].pid, signal.SIGSTOP)
                go.set()
                until_relay("asks")
        finally:
            kill(client, peer)
        until_relay("has asked" if is_asked else "closed")
        go.set()
        runner.run()
    assert runner.best.failures == 1
    assert [result["round"] for result in runner.best.results] == list(range(1, 14))
    assert_has_last_booster(runner.best, 13)
    until(is_empty)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trial_that_is_stopped_as_its_booster_is_fetched_frees_its_workers(client, trainer):
    with held_at_its_fetch(trainer) as (runner, _, go):
        workers = addresses(client)
        runner.stop_trial(trial := runner.trials[0])
        go.set()
        runner.run()
    assert (trial.error, len(trial.results)) == (None, 12)
    until(is_empty)
    assert addresses(client) == workers
