"""A fit that goes on from the callback's checkpoints equals an undisturbed one."""

import pickle

import lightgbm
import numpy as np
import pytest
import xgboost

import dask_gang.lightgbm
import dask_gang.xgboost

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(700, 8))
Y = X.sum(axis=1) + 2 * RANDOM.normal(size=700)


class Paused(BaseException):
    pass


class PausingTrial:
    """Ends the fit at every so many rounds. As in a real trial, its checkpoint is a pickle."""

    def __init__(self, every):
        self.every, self.checkpoint, self.reports = every, None, []

    def report(self, metrics, checkpoint=None):
        self.reports.append(metrics)
        self.checkpoint = pickle.loads(pickle.dumps(checkpoint))
        if self.every and metrics["round"] % self.every == 0:
            raise Paused


def finish(fit, every, *args, **options):
    trial = PausingTrial(every)
    while True:
        try:
            return fit(trial, *args, **options), trial.reports
        except Paused:
            pass


def fit_xgboost(trial, params, rounds=200, patience=5, more=()):
    callback = dask_gang.xgboost.ReportCallback(trial, checkpoint_every=1)
    return xgboost.train(
        {"nthread": 1, "max_depth": 3, "eta": 0.5, **params},
        xgboost.DMatrix(X[:400], Y[:400]),
        rounds - callback.rounds,
        evals=[(xgboost.DMatrix(X[400:], Y[400:]), "valid")],
        early_stopping_rounds=patience,
        verbose_eval=False,
        xgb_model=callback.checkpoint,
        callbacks=[callback, *more],
    )


def fit_lightgbm(trial, params, rounds=200, patience=5, more=()):
    callback = dask_gang.lightgbm.ReportCallback(trial, checkpoint_every=1)
    common = {"num_threads": 1, "num_leaves": 6, "eta": 0.5, "verbose": -1, "metric": "l2"}
    return lightgbm.train(
        {**common, "early_stopping_round": patience, **params},
        lightgbm.Dataset(X[:400], Y[:400]),
        rounds - callback.rounds,
        valid_sets=[lightgbm.Dataset(X[400:], Y[400:])],
        init_model=callback.checkpoint,
        callbacks=[callback, *more],
    )


def predict(booster):
    return booster.predict(xgboost.DMatrix(X) if isinstance(booster, xgboost.Booster) else X)


def squared_error(predictions, rows):
    return predictions - rows.get_label(), np.ones(len(predictions))


EXACT = [
    (fit_xgboost, {}),
    (fit_xgboost, {"subsample": 0.5, "seed": 3}),
    (fit_xgboost, {"subsample": 0.5, "seed_per_iteration": True}),
    (fit_xgboost, {"colsample_bytree": 0.3}),
    (fit_xgboost, {"colsample_bynode": 0.5, "tree_method": "approx"}),
    (fit_xgboost, {"colsample_bylevel": 0.5, "tree_method": "exact"}),
    (fit_xgboost, {"booster": "dart", "rate_drop": 0.2, "colsample_bytree": 0.5}),
    (fit_lightgbm, {}),
    (fit_lightgbm, {"subsample": 0.4, "subsample_freq": 1, "seed": 3}),
    (fit_lightgbm, {"bagging_fraction": 0.7, "bagging_freq": 4}),
    (fit_lightgbm, {"colsample_bytree": 0.3}),
    (fit_lightgbm, {"feature_fraction_bynode": 0.5, "extra_trees": True}),
    (fit_lightgbm, {"feature_fraction": 0.5, "objective": squared_error}),
]


@pytest.mark.parametrize("every", [2, 5])
@pytest.mark.parametrize(("fit", "params"), EXACT)
def test_resumed_fits_sample_and_stop_as_an_undisturbed_one(fit, params, every):
    (expected, reports), (got, resumed) = finish(fit, 0, params), finish(fit, every, params)
    assert 3 < expected.best_iteration == got.best_iteration < 190
    np.testing.assert_allclose(predict(got), predict(expected), atol=1e-4)
    # LightGBM cannot stop before a round, so a checkpoint of the last one is followed by another.
    assert len(resumed) - len(reports) <= (fit is fit_lightgbm)


@pytest.mark.parametrize("fit", [fit_xgboost, fit_lightgbm])
def test_samples_differ_between_rounds_and_seeds(fit):
    one, other = (finish(fit, 2, {"colsample_bytree": 0.25, "seed": s})[0] for s in (1, 2))
    used = one.get_score() if fit is fit_xgboost else one.feature_importance().nonzero()[0]
    assert len(used) > 5
    assert not np.allclose(predict(one), predict(other))


@pytest.mark.parametrize("params", [{"boosting": "dart"}, {"data_sample_strategy": "goss"}])
def test_lightgbm_with_dart_or_goss_resumes_as_well(params, caplog):
    params = {**params, "feature_fraction": 0.25, "eta": 0.2}
    losses = [
        finish(fit_lightgbm, every, params, 59, 0)[1][-1]["valid_0-l2"] for every in (0, 3, 30)
    ]
    assert max(losses[1:]) < 1.15 * losses[0]
    assert ("cannot drop the trees" in caplog.text) == ("boosting" in params)


def test_lightgbm_with_a_schedule_and_bags_that_last():
    params = {"bagging_fraction": 0.7, "bagging_freq": 4}
    schedule = lightgbm.reset_parameter(lambda_l2=lambda round: round + 1)
    booster, reports = finish(fit_lightgbm, 0, params, 10, 0, [schedule])
    assert reports[-1]["valid_0-l2"] == pytest.approx(np.mean((predict(booster) - Y)[400:] ** 2))
    assert reports[-1]["valid_0-l2"] < reports[0]["valid_0-l2"]


@pytest.mark.parametrize("fit", [fit_xgboost, fit_lightgbm])
def test_an_heir_with_other_parameters_keeps_the_best_round(fit):
    trial = PausingTrial(0)
    best = fit(trial, {}).best_iteration
    rounds = len(trial.reports)
    assert fit(trial, {"eta": 1.9, "colsample_bytree": 0.5}, patience=8).best_iteration == best
    assert len(trial.reports) == rounds + 3


@pytest.mark.parametrize(("fit", "name"), [(fit_xgboost, "eval_metric"), (fit_lightgbm, "metric")])
def test_a_best_score_of_another_metric_is_forgotten(fit, name):
    trial = PausingTrial(0)
    fit(trial, {}, rounds=4)
    assert fit(trial, {name: "mape"}).best_iteration >= 4


def test_an_estimator_of_xgboost_with_its_own_early_stopping():
    stopper = xgboost.callback.EarlyStopping(rounds=4, min_delta=0.01, save_best=True)

    def fit(trial):
        callback = dask_gang.xgboost.ReportCallback(trial, checkpoint_every=1)
        options = {"max_depth": 2, "subsample": 0.6, "n_jobs": 1, "callbacks": [stopper, callback]}
        model = xgboost.XGBRegressor(n_estimators=200 - callback.rounds, **options)
        rows = {"eval_set": [(X[400:], Y[400:])], "verbose": False}
        return model.fit(X[:400], Y[:400], xgb_model=callback.checkpoint, **rows)

    expected, got = finish(fit, 0)[0], finish(fit, 3)[0]
    assert 3 < got.best_iteration == expected.best_iteration
    np.testing.assert_allclose(got.predict(X), expected.predict(X), atol=1e-4)


def test_an_estimator_of_lightgbm_with_its_own_early_stopping():
    def fit(trial):
        callback = dask_gang.lightgbm.ReportCallback(trial, checkpoint_every=1)
        options = {"learning_rate": 0.4, "colsample_bytree": 0.5, "n_jobs": 1, "verbose": -1}
        model = lightgbm.LGBMClassifier(n_estimators=200 - callback.rounds, **options)
        classes = np.digitize(Y, [-2, 2])
        return model.fit(
            X[:400],
            classes[:400],
            eval_set=[(X[400:], classes[400:])],
            init_model=callback.checkpoint,
            callbacks=[lightgbm.early_stopping(4, verbose=False), callback],
        )

    expected, got = finish(fit, 0)[0], finish(fit, 2)[0]
    assert 2 < got.best_iteration_ == expected.best_iteration_
    np.testing.assert_allclose(got.predict_proba(X), expected.predict_proba(X), atol=1e-4)


def test_a_checkpoint_of_xgboost_knows_its_own_round():
    trial = PausingTrial(0)
    booster = fit_xgboost(trial, {}, rounds=3)
    assert trial.checkpoint.best_iteration == booster.best_iteration == 2
    assert set(booster.attributes()) == {"best_iteration", "best_score"}


def test_without_sampling_the_callback_changes_no_model():
    params = {"nthread": 1, "max_depth": 3, "eta": 0.5}
    plain = xgboost.train(params, xgboost.DMatrix(X[:400], Y[:400]), 5)
    np.testing.assert_array_equal(predict(plain), predict(fit_xgboost(None, {}, 5)))
