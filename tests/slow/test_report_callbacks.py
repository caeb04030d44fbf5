"""The callbacks of XGBoost and LightGBM."""

import pickle
from importlib import import_module

import numpy as np
import pytest
from clusters import module_client, until
from distributed import Event
from leases import is_empty, kill
from trainers import METRIC, TRAINERS, callback_of, dataset, tracker

from dask_gang import GangError, WorkerLostError, reserve, status, submit_gang
from dask_gang.trials import TrialRunner

shared = module_client(3, processes=True)


@pytest.fixture
def client(shared):
    until(is_empty)
    shared.wait_for_workers(3)
    return shared


def coarse():
    """With few distinct values, LightGBM's bins do not depend on which worker makes them."""
    x, y = dataset()
    return (x * 4).round(), y


def dask_fit(trainer, gang, callback, rounds, rate=0.3):
    x, y = gang.distribute(*coarse())
    options = {"n_estimators": rounds - callback.rounds, "learning_rate": rate}
    if trainer == "xgboost":
        from xgboost.dask import DaskXGBRegressor

        model = DaskXGBRegressor(**options, callbacks=[callback], coll_cfg=tracker())
        model.fit(x, y, eval_set=[(x, y)], xgb_model=callback.checkpoint, verbose=False)
        return model.get_booster()
    from lightgbm.dask import DaskLGBMRegressor

    model = DaskLGBMRegressor(**options, verbose=-1)
    more = {"eval_names": ["valid_0"], "init_model": callback.checkpoint, "callbacks": [callback]}
    return model.fit(x, y, eval_set=[(x, y)], **more).booster_


def predict(booster):
    x = coarse()[0].compute()
    return getattr(booster, "inplace_predict", booster.predict)(x)


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_dask_fit_resumes_after_a_lost_worker(client, trainer, isolation):
    shown = []

    def on_report(report):
        if report["round"] == 7 and not shown:
            shown.extend(status(client).runs)
            kill(client, gang.workers[1])

    callback = callback_of(trainer, checkpoint_every=5, on_report=on_report)
    with pytest.raises(WorkerLostError), reserve(2, isolation=isolation) as gang:
        dask_fit(trainer, gang, callback, 20)
    assert (callback.rounds, shown[0].metrics["round"]) == (5, 7)
    with reserve(2, isolation=isolation) as gang:
        resumed = dask_fit(trainer, gang, callback, 20)
    assert [report["round"] for report in callback.reports] == list(range(1, 21))
    losses = [report[METRIC[trainer]] for report in callback.reports]
    assert losses == sorted(losses, reverse=True)
    assert callback.rounds == 20
    np.testing.assert_allclose(predict(resumed), predict(callback.checkpoint), atol=1e-6)


def boost(rank, fault):
    import xgboost

    from dask_gang.xgboost import ReportCallback, communicator

    x, y = (np.concatenate(pieces) for pieces in zip(*rank.parts, strict=True))

    def on_report(report):
        if (rank.attempt, rank.index, report["round"]) == (0, 1, 7):
            fault()

    callback = ReportCallback(rank, checkpoint_every=5, on_report=on_report)
    with communicator(rank):
        data = xgboost.DMatrix(x, y)
        options = {"xgb_model": callback.checkpoint, "callbacks": [callback], "verbose_eval": False}
        booster = xgboost.train({}, data, 20 - callback.rounds, evals=[(data, "train")], **options)
    return booster, rank.allreduce(len(x)), rank.size


def test_xgboost_on_ranks_goes_on_without_a_lost_worker(client):
    def wait_for_the_kill():
        Event("round 7").set()
        Event("never").wait()

    data = client.persist(dataset())
    future = submit_gang(
        boost, wait_for_the_kill, data=data, size=3, min_size=2, retries=1, name="b"
    )
    assert Event("round 7").wait(60)
    kill(client, status().holders[0].names[1])
    booster, rows, _ = future.result()[0]
    assert (booster.num_boosted_rounds(), rows) == (20, 400)
    assert [report["round"] for report in future.reports] == list(range(1, 21))
    assert future.reports[-1]["train-rmse"] < 0.2
    np.testing.assert_array_equal(predict(future.checkpoint), predict(booster))


def test_xgboost_on_ranks_raises_the_first_error(client):
    with reserve(3) as gang:
        gang.distribute(*dataset())
        with pytest.raises(ZeroDivisionError):
            gang.run(boost, lambda: 1 / 0)
        assert gang.run(boost, lambda: None)[2][0].num_boosted_rounds() == 20


@pytest.mark.parametrize("on_gang", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_round_is_a_step_of_a_trial(client, trainer, on_gang):
    def objective(config, trial):
        callback = callback_of(trainer, trial, checkpoint_every=1)
        if on_gang:
            dask_fit(trainer, trial.gang, callback, 1000, config["rate"])
            return
        # Workers inherit this process's settings. If another test's client has left itself as the
        # scheduler there, Dask refuses a bare compute() on a worker that has no client yet.
        x, y = (array.compute(scheduler="sync") for array in dataset())
        module = import_module(trainer)
        if trainer == "xgboost":
            model = module.XGBRegressor(learning_rate=config["rate"], callbacks=[callback])
            model.fit(x, y, eval_set=[(x, y)], verbose=False)
        else:
            model = module.LGBMRegressor(learning_rate=config["rate"], verbose=-1)
            model.fit(x, y, eval_set=[(x.copy(), y)], callbacks=[callback])

    options = {"metric": METRIC[trainer], "mode": "min", "max_steps": 6}
    runner = TrialRunner(
        objective, search=[{"rate": 0.3}, {"rate": 0.01}], workers_per_trial=1 + on_gang, **options
    )
    runner.run()
    assert runner.best.config == {"rate": 0.3}
    booster = runner.best.checkpoint
    assert (booster.num_trees() if trainer == "lightgbm" else booster.num_boosted_rounds()) == 6
    until(is_empty)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_fit_that_is_resumed_equals_an_undisturbed_one(client, trainer):
    errors = [KeyError("from on_report")]

    def on_report(report):
        if report["round"] == 7 and errors:
            raise errors.pop()

    callback = callback_of(trainer, checkpoint_every=5, on_report=on_report)
    with reserve(2) as gang:
        with pytest.raises(KeyError, match="from on_report"):
            dask_fit(trainer, gang, callback, 12)
        resumed = dask_fit(trainer, gang, callback, 12)
        undisturbed = dask_fit(trainer, gang, callback_of(trainer), 12)
    np.testing.assert_allclose(predict(resumed), predict(undisturbed), atol=1e-4)


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_large_booster(client, isolation):
    from xgboost.dask import DaskXGBRegressor

    callback = callback_of("xgboost", checkpoint_every=3)
    options = {"max_depth": 14, "reg_lambda": 0, "coll_cfg": tracker()}
    model = DaskXGBRegressor(n_estimators=3, callbacks=[callback], **options)
    with reserve(2, isolation=isolation) as gang:
        model.fit(*gang.distribute(*dataset(8000, 4000)))
    assert len(callback.checkpoint.save_raw()) > 2**18
    np.testing.assert_array_equal(predict(callback.checkpoint), predict(model.get_booster()))


def test_a_copy_that_cannot_report_says_so():
    import xgboost

    copy = pickle.loads(pickle.dumps(callback_of("xgboost")))
    with pytest.raises(GangError, match="inside 'with reserve"):
        xgboost.XGBRegressor(callbacks=[copy]).fit([[0], [1]], [0, 1])
    with pytest.raises(TypeError, match=r"\bto .*rank.*trial"):
        callback_of("lightgbm", 5)
    with pytest.raises(ValueError, match=r"checkpoint_every .*at least 1"):
        callback_of("xgboost", checkpoint_every=0)


def sampled_fit(trainer, gang, callback):
    x, y = coarse()
    x, y, noisy = gang.distribute(x, y, y + 3 * (x[:, 0] * 7 + x[:, 1] * 3) % 2)
    options = {"n_estimators": 60 - callback.rounds, "learning_rate": 0.3, "subsample": 0.7}
    options |= {"colsample_bytree": 0.6, "early_stopping_rounds": 4, "random_state": 1}
    if trainer == "xgboost":
        from xgboost.dask import DaskXGBRegressor

        model = DaskXGBRegressor(**options, callbacks=[callback], coll_cfg=tracker())
        model.fit(x, noisy, eval_set=[(x, y)], xgb_model=callback.checkpoint, verbose=False)
        return model.get_booster()
    from lightgbm.dask import DaskLGBMRegressor

    model = DaskLGBMRegressor(**options, subsample_freq=1, verbose=-1)
    more = {"init_model": callback.checkpoint, "callbacks": [callback]}
    return model.fit(x, noisy, eval_set=[(x, y)], **more).booster_


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_resumed_dask_fit_samples_and_stops_as_an_undisturbed_one(client, trainer):
    plain = callback_of(trainer)
    with reserve(2) as gang:
        undisturbed = sampled_fit(trainer, gang, plain)
        last = len(plain.reports)
        faults = [last - 1, 2]

        def on_report(report):
            if faults and report["round"] == faults[-1]:
                raise KeyError(faults.pop())

        callback = callback_of(trainer, checkpoint_every=1, on_report=on_report)
        while faults:
            with pytest.raises(KeyError):
                sampled_fit(trainer, gang, callback)
        resumed = sampled_fit(trainer, gang, callback)
    assert 5 < len(callback.reports) == last < 60
    assert resumed.best_iteration == undisturbed.best_iteration
    np.testing.assert_allclose(predict(resumed), predict(undisturbed), atol=1e-4)


@pytest.mark.parametrize("reporting", [1, 2])
def test_ranks_sample_and_stop_alike_whichever_of_them_report(client, reporting):
    def fit(rank, fails):
        import xgboost

        from dask_gang.xgboost import ReportCallback, communicator

        def on_report(report):
            if fails and (rank.attempt, report["round"]) == (0, 5):
                raise KeyError

        random = np.random.default_rng(rank.index)
        x = random.normal(size=(400, 6))
        y = x.sum(axis=1) + 2 * random.normal(size=400)
        callback = ReportCallback(rank, checkpoint_every=1, on_report=on_report)
        with communicator(rank):
            booster = xgboost.train(
                {"colsample_bytree": 0.5, "subsample": 0.7, "max_depth": 2, "nthread": 1},
                xgboost.DMatrix(x[:200], y[:200]),
                200 - callback.rounds,
                evals=[(xgboost.DMatrix(x[200:], y[200:]), "valid")],
                early_stopping_rounds=4,
                xgb_model=callback.checkpoint,
                callbacks=[callback] if rank.index < reporting else [],
                verbose_eval=False,
            )
        return booster.best_iteration, booster.num_boosted_rounds(), round(booster.best_score, 4)

    expected = submit_gang(fit, False, size=2).result()
    assert 5 < expected[0][1] < 200
    assert submit_gang(fit, True, size=2, retries=1).result() == expected
