"""The best trial's checkpoint is its last booster, at whichever round the trial ends."""

from importlib import import_module

import lightgbm
import numpy as np
import pytest
import xgboost
from clusters import module_client, until
from leases import is_empty
from lightgbm.dask import DaskLGBMRegressor
from trainers import TRAINERS, dataset, tracker
from xgboost.dask import DaskXGBRegressor

from dask_gang.trials import Decision, Policy, TrialRunner

METRIC = {"xgboost": "validation_0-rmse", "lightgbm": "valid_0-l2"}

client = module_client(2, processes=True)


class StopAt(Policy):
    def __init__(self, round):
        self.round = round

    def on_result(self, trial, result):
        return Decision.STOP if result["round"] == self.round else Decision.CONTINUE


def boost(config, trial):
    trainer, on_dask = config["trainer"], config["on_dask"]
    callback = import_module(f"dask_gang.{trainer}").ReportCallback(trial, **config["callback"])
    x, y = trial.gang.distribute(*dataset()) if on_dask else map(np.asarray, dataset())
    options = {"n_estimators": config["rounds"] - callback.rounds, "learning_rate": config["rate"]}
    if trainer == "xgboost":
        options |= {"coll_cfg": tracker()} if on_dask else {}
        kind = DaskXGBRegressor if on_dask else xgboost.XGBRegressor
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
        (13, None, {"time_budget": "1h"}, 13),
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
