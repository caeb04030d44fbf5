"""A reported metric is that of all rows, or its name says that it is not."""

import socket
from importlib import import_module

import dask.array as da
import lightgbm
import numpy as np
import pytest
from clusters import module_client, until
from sklearn.metrics import log_loss, roc_auc_score
from trainers import TRAINERS, dataset, model, tracker
from xgboost.dask import DaskXGBClassifier

import dask_gang.lightgbm
import dask_gang.xgboost
from dask_gang import reserve, status
from dask_gang.trials import TrialRunner

REGRESSION = ["l1", "l2", "rmse", "quantile", "huber", "fair", "poisson", "mape", "gamma"]
REGRESSION += ["gamma_deviance", "tweedie"]
BINARY = ["binary_logloss", "binary_error", "cross_entropy", "cross_entropy_lambda", "kldiv"]
#: For each task, its estimator, its options, the metrics that combine and those that do not.
TASKS = {
    "regression": ("Regressor", {}, REGRESSION, ["r2"]),
    "binary": ("Classifier", {}, BINARY, ["auc", "average_precision"]),
    "classes": (
        "Classifier",
        {"multi_error_top_k": 2},
        ["multi_logloss", "multi_error"],
        ["auc_mu"],
    ),
    "ranking": ("Ranker", {}, ["ndcg", "map"], []),
}


client = module_client(3, processes=True)


def rows(task, count, seed):
    """Later rows are noisier and heavier, so that no plain mean of the workers' values is right."""
    rng, growth = np.random.default_rng(seed), np.linspace(0.1, 3, count)
    x = rng.random((count, 3))
    y = x.sum(axis=1) + rng.random(count) * growth
    cuts = {"regression": None, "binary": [2], "classes": [1.6, 2.4], "ranking": [2]}[task]
    return x, y if cuts is None else np.digitize(y, cuts), growth * rng.uniform(0.5, 1.5, count)


def chunked(array, chunks):
    return da.from_array(array, (chunks, *array.shape[1:]))


def evaluated(booster, params, x, y, **fields):
    """What LightGBM itself measures on all the rows, in one process."""
    data = lightgbm.Dataset(x, y, init_score=booster.predict(x, raw_score=True), **fields)
    local = lightgbm.Booster({**params, "verbose": -1}, data)
    return {metric: value for _, metric, value, *_ in local.eval_train()}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_every_built_in_metric_of_lightgbm(client, task, weighted):
    kind, options, exact, inexact = TASKS[task]
    (x, y, _), (xv, yv, weights) = rows(task, 600, 0), rows(task, 400, 1)
    fit, fields = {}, {}
    if weighted:
        fit["eval_sample_weight"], fields["weight"] = [chunked(weights, (300, 100))], weights
    if task == "ranking":
        fields["group"] = np.array([100, 150, 50, 100])
        fit["eval_group"], fit["eval_at"] = [chunked(fields["group"], (3, 1))], [20]
    shown = []
    callback = dask_gang.lightgbm.ReportCallback(on_report=lambda _: shown.extend(status().runs))
    options = {**options, "metric": exact + inexact}
    estimator = getattr(lightgbm, f"DaskLGBM{kind}")(n_estimators=3, verbose=-1, **options)
    with reserve(3) as gang:  # One of the three has no rows to evaluate.
        if task == "ranking":
            fit["group"] = gang.distribute(np.full(30, 20), name="groups")
        valid = chunked(xv, (300, 100)), chunked(yv, (300, 100))
        estimator.fit(*gang.distribute(x, y), eval_set=[valid], callbacks=[callback], **fit)
    params = {**options, "objective": estimator.objective_, "eval_at": [20]}
    params["num_class"] = 3 if task == "classes" else 1
    expected = evaluated(estimator.booster_, params, xv, yv, **fields)
    assert len(expected) == len(exact + inexact)
    report = dict(callback.reports[-1])
    assert shown[-1].metrics == report
    for metric in inexact:
        assert report.pop(f"valid_0-{metric}-worker-mean") != pytest.approx(expected.pop(metric))
    expected = {f"valid_0-{metric}": value for metric, value in expected.items()}
    assert report == pytest.approx({"round": 3, **expected}, rel=1e-5)


def test_custom_metrics_and_sets_that_a_worker_lacks(client):
    x, y, _ = rows("regression", 600, 0)
    small, large = rows("regression", 50, 1)[:2], rows("regression", 300, 2)[:2]
    sets = [tuple(chunked(one, 100) for one in both) for both in (small, large)]

    def worst(y, prediction):
        return [(name, abs(y - prediction).max(), False) for name in ("l2", "l1")]

    callback = dask_gang.lightgbm.ReportCallback()
    estimator = lightgbm.DaskLGBMRegressor(n_estimators=3, verbose=-1)
    with reserve(3) as gang:
        estimator.fit(
            *gang.distribute(x, y), eval_set=sets, eval_metric=worst, callbacks=[callback]
        )
    errors = [abs(estimator.booster_.predict(x) - y) for x, y in (small, large)]
    report, mean = callback.reports[-1], errors[1].reshape(3, 100).max(axis=1).mean()
    assert "valid_1-l1" not in report
    assert report["valid_0-l1"] == pytest.approx(errors[0].max())  # One worker has all its rows.
    assert report["valid_1-l2"] == pytest.approx((errors[1] ** 2).mean())
    assert report["valid_1-l1-worker-mean"] == report["valid_1-l2-worker-mean"]
    assert report["valid_1-l1-worker-mean"] == pytest.approx(mean)


def test_lightgbm_on_the_network_of_ranks(client):
    x, y, _ = rows("regression", 600, 0)

    def fit(rank):
        with socket.socket() as own:  # It must not listen, or a quicker peer would connect to it.
            own.bind(("127.0.0.1", 0))
            ports = rank.allgather(own.getsockname()[1])
        params = {"machines": [f"127.0.0.1:{port}" for port in ports], "tree_learner": "data"}
        params |= {"local_listen_port": ports[rank.index], "metric": "rmse", "verbose": -1}
        data = lightgbm.Dataset(*(np.split(one, [400])[rank.index] for one in (x, y)))
        callbacks = [dask_gang.lightgbm.ReportCallback(to) for to in (rank, None)]
        booster = lightgbm.train(params, data, 3, [data], callbacks=callbacks).free_network()
        return booster.predict(x), callbacks[1].reports[-1]

    with reserve(2) as gang:
        prediction, own = gang.run(fit)[0]
    squares = (prediction - y) ** 2
    assert gang.reports[-1] == pytest.approx({"round": 3, "training-rmse": squares.mean() ** 0.5})
    expected = {"round": 3, "training-rmse-this-worker": squares[:400].mean() ** 0.5}
    assert own == pytest.approx(expected)


@pytest.mark.parametrize("size", [1, 2])
def test_xgboost_says_which_metrics_are_means_of_its_workers(client, size):
    x, y, _ = rows("binary", 600, 0)

    def worst(y, prediction):
        return abs(y - prediction).max()

    callback = dask_gang.xgboost.ReportCallback()
    options = {"eval_metric": ["logloss", "auc", worst], "coll_cfg": tracker()}
    estimator = DaskXGBClassifier(n_estimators=3, max_depth=2, callbacks=[callback], **options)
    with reserve(size) as gang:
        data = gang.distribute(x, y)
        estimator.fit(*data, eval_set=[data], verbose=False)
    prediction, report = estimator.get_booster().inplace_predict(x), callback.reports[-1]
    auc, name = pytest.approx(roc_auc_score(y, prediction), abs=1e-5), "validation_0-{}"
    assert report[name.format("logloss")] == pytest.approx(log_loss(y, prediction), abs=1e-5)
    if size == 1:
        assert report[name.format("auc")] == auc and name.format("worst") in report
    else:
        assert report[name.format("auc-worker-mean")] != auc
        assert name.format("worst-worker-mean") in report and len(report) == 4


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trial_that_is_ended_gets_no_half_trained_model(client, trainer, tmp_path):
    def objective(config, trial):
        callbacks = [import_module(f"dask_gang.{trainer}").ReportCallback(trial)]
        estimator, data = model(trainer, rounds=100), trial.gang.distribute(*dataset())
        try:
            if trainer == "xgboost":
                estimator.set_params(callbacks=callbacks).fit(*data)
            else:
                estimator.fit(*data, callbacks=callbacks)
            (tmp_path / "returned").touch()
        finally:
            (tmp_path / "ended").touch()

    options = {"metric": "round", "mode": "max", "max_steps": 3, "workers_per_trial": 2}
    runner = TrialRunner(objective, search=[{}], **options)
    runner.run()
    until((tmp_path / "ended").exists)
    assert runner.best.score == 3 and not (tmp_path / "returned").exists()
