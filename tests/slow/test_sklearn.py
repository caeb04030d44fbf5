"""GangSearchCV, against scikit-learn's own search."""

import asyncio
import inspect
import os
import pickle
import warnings

import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from clusters import PATIENCE, TESTS, module_client, start_cluster, until
from distributed import Client
from scipy import sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    StratifiedKFold,
    cross_val_score,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from trainables import is_free
from trainers import tracker

import dask_gang
from dask_gang.sklearn import GangSearchCV, _data
from dask_gang.trials import ASHA, OptunaSearch

chance = np.random.default_rng(0)
X = chance.random((240, 4))
X = X[np.argsort(X @ [4, 3, 2, 1])]  # So the rows are sorted by label.
Y = X @ [4, 3, 2, 1] + chance.normal(0, 0.1, 240)
CLASSES = np.repeat([0, 1, 2], [120, 80, 40])
NAMES = np.array(["low", "middle", "high"])[CLASSES]
WEIGHTS, GROUPS = chance.random(240) + 0.5, chance.integers(0, 12, 240)
FRAME = pd.DataFrame(X, columns=list("abcd"), index=chance.permutation(240))
ALPHAS = {"alpha": [10, 0.01, 1]}


client = module_client(4, processes=True)


def assert_same(ours, theirs, tolerance=1e-9):
    assert ours.cv_results_.keys() == theirs.cv_results_.keys()
    for key, expected in theirs.cv_results_.items():
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(ours.cv_results_[key], expected, atol=tolerance, err_msg=key)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    assert (ours.best_params_, ours.best_index_) == (theirs.best_params_, theirs.best_index_)


SEVERAL = {"scoring": ["r2", "neg_mean_absolute_error"], "refit": "r2", "return_train_score": True}
ORDINARY = {
    "weights and groups": (
        (Ridge(), ALPHAS, {"cv": GroupKFold(3)}),
        (X, Y, {"sample_weight": WEIGHTS, "groups": GROUPS}),
    ),
    "stratified names": (
        (LogisticRegression(), {"C": [0.1, 10]}, {"scoring": "neg_log_loss"}),
        (FRAME, pd.Series(NAMES, index=FRAME.index), {}),
    ),
    "sparse, several scores": ((Ridge(), ALPHAS, SEVERAL), (sparse.coo_matrix(X), Y, {})),
    "lists": (
        (Ridge(), ALPHAS, {"cv": ShuffleSplit(2, random_state=0)}),
        (X.tolist(), Y.tolist(), {}),
    ),
    "writes to its input": (
        (make_pipeline(StandardScaler(copy=False), Ridge()), {"ridge__alpha": [1, 9]}, {}),
        (X.copy(), Y, {"ridge__sample_weight": WEIGHTS}),
    ),
    "kernel": ((SVC(kernel="precomputed"), {"C": [0.1, 9]}, {}), (X @ X.T, CLASSES, {})),
    "kernel in the grid": (
        (SVC(), {"kernel": ["precomputed"], "C": [0.1, 9]}, {"return_train_score": True}),
        (X @ X.T, CLASSES, {}),
    ),
    "no labels": ((KMeans(random_state=0), {"n_clusters": [2, 3]}, {"cv": 2}), (X, None, {})),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_estimator_scores_as_in_grid_search(client, case):
    (estimator, grid, options), (x, y, params) = ORDINARY[case]
    ours = GangSearchCV(estimator, grid, **options).fit(x, y, **params)
    theirs = GridSearchCV(estimator, grid, **options).fit(x, y, **params)
    assert_same(ours, theirs)
    assert ours.score(*pickle.loads(pickle.dumps((x, y)))) == pytest.approx(
        theirs.score(*pickle.loads(pickle.dumps((x, y))))
    )
    assert hasattr(ours, "predict_proba") == hasattr(theirs, "predict_proba")
    assert is_classifier(ours) == is_classifier(theirs) and is_free(client)


@pytest.mark.parametrize("given_as", ["array", "parquet", "scattered"])
def test_an_ordinary_estimator_takes_collections_and_large_data(
    client, given_as, tmp_path, monkeypatch
):
    x, y, weights = X, Y, WEIGHTS
    if given_as == "array":
        x, y, weights = da.from_array(X, (70, 2)), da.from_array(Y, 50), da.from_array(WEIGHTS, 99)
    elif given_as == "parquet":
        dd.from_pandas(FRAME.assign(y=Y), 3, sort=False).to_parquet(tmp_path)
        table = dd.read_parquet(tmp_path)
        x, y = table[list("abcd")], table["y"]
    else:
        monkeypatch.setattr(_data, "_SMALL", 0)
    ours = GangSearchCV(Ridge(), ALPHAS).fit(x, y, sample_weight=weights)
    assert_same(ours, GridSearchCV(Ridge(), ALPHAS).fit(X, Y, sample_weight=WEIGHTS))


def test_rows_that_come_in_no_fixed_order_stay_with_their_labels(client):
    table = dd.from_pandas(FRAME.assign(y=Y), 3, sort=False)
    table = table.map_partitions(lambda part: part.sample(frac=1))
    search = GangSearchCV(Ridge(), {"alpha": [0.01]}, cv=ShuffleSplit(2))
    assert search.fit(table[list("abcd")], table["y"]).best_score_ > 0.95
    assert search.score(table[list("abcd")], table["y"]) > 0.95


def test_arrays_that_are_cut_from_one_sorted_frame_stay_paired(client):
    table = dd.from_pandas(FRAME.assign(y=Y, key=GROUPS), 3, sort=False).sort_values("key")
    x = table[[*"abcd", "key"]].to_dask_array()[:, :4]
    search = GangSearchCV(Ridge(), {"alpha": [0.01]}, cv=2)
    assert search.fit(x, table["y"]).best_score_ > 0.95


def test_rows_that_may_not_belong_together_are_refused(client):
    table = dd.from_pandas(FRAME.assign(y=Y), 3, sort=False)
    x, y = table.sort_values("a")[list("abcd")], table["y"]
    search = GangSearchCV(Ridge(), {"alpha": [1]}, cv=2)
    with pytest.raises(ValueError, match="belong together"):
        search.fit(x, y)
    with pytest.raises(ValueError, match="belong together"):
        search.fit(FRAME, Y).score(x, y)


def test_a_pipeline_predicts_from_the_collection_that_it_was_fitted_on(client):
    frame = FRAME.assign(name=NAMES)
    table = dd.from_pandas(frame, 3, sort=False)
    encoder = OneHotEncoder(handle_unknown="ignore")
    model = make_pipeline(make_column_transformer((encoder, ["name"])), Ridge())
    search = GangSearchCV(model, {"ridge__alpha": [1]}, cv=2).fit(table, Y)
    expected = model.fit(frame, Y)
    assert search.predict(table) == pytest.approx(expected.predict(frame))
    assert search.score(table, Y) == pytest.approx(expected.score(frame, Y))


def pair(trainer, classifier):
    """A distributed estimator, and the ordinary one that gives the same model on one worker."""
    if trainer == "xgboost":
        import xgboost
        import xgboost.dask

        kind, options = "XGBClassifier" if classifier else "XGBRegressor", {"n_estimators": 3}
        distributed = getattr(xgboost.dask, f"Dask{kind}")(coll_cfg=tracker(), **options)
        return distributed, getattr(xgboost, kind)(n_jobs=1, **options)
    import lightgbm

    kind = "LGBMClassifier" if classifier else "LGBMRegressor"
    options = {"n_estimators": 3, "verbose": -1, "min_child_samples": 5}
    return getattr(lightgbm, f"Dask{kind}")(**options), getattr(lightgbm, kind)(n_jobs=1, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("trainer", "y", "scoring", "given_as"),
    [
        ("xgboost", Y, None, "array"),
        ("xgboost", CLASSES, "neg_log_loss", "frame"),
        ("xgboost", Y, "neg_mean_squared_error", "sparse"),
        ("lightgbm", NAMES, "roc_auc_ovr", "pandas"),
        ("lightgbm", CLASSES.clip(0, 1), None, "frame"),
        ("lightgbm", Y, None, "sparse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_distributed_estimator_scores_as_its_local_twin(client, trainer, y, scoring, given_as):
    distributed, local = pair(trainer, classifier=y is not Y)
    x, plain = {
        "array": (da.from_array(X, (70, 2)), X),
        "frame": (dd.from_pandas(FRAME, 3, sort=False), FRAME),
        "pandas": (FRAME, FRAME),
        "sparse": (sparse.csr_array(X), sparse.csr_matrix(X)),
    }[given_as]
    if trainer == "lightgbm":
        distributed.set_params(client=client)
    grid, options = {"learning_rate": [0.01, 0.5]}, {"cv": 2, "scoring": scoring}
    ours = GangSearchCV(distributed, grid, **options).fit(x, y, sample_weight=WEIGHTS)
    theirs = GridSearchCV(local, grid, **options).fit(plain, y, sample_weight=WEIGHTS)
    assert_same(ours, theirs, tolerance=1e-4)
    assert type(ours.best_estimator_) is type(distributed)
    expected = theirs.predict(plain)
    for predicted in (ours.predict(plain), np.asarray(ours.predict(x))):
        assert (
            predicted == pytest.approx(expected, abs=1e-4)
            if y is Y
            else (predicted == expected).all()
        )
    assert ours.score(x, y) == pytest.approx(theirs.score(plain, y), abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("trainer", ["xgboost", "lightgbm"])
def test_gangs_fit_side_by_side_and_place_each_fold_once(client, trainer, tmp_path):
    log = tmp_path / "log"

    def scorer(model, x, y):
        from distributed import get_worker

        with open(log, "a") as file:
            file.write(f"{get_worker().address} {x.name}\n")
        # It goes on only once the other gang has got this far too.
        until(lambda: len({line.split()[0] for line in log.read_text().splitlines()}) == 2)
        return -float(np.mean((model.predict(x) - y) ** 2))

    grid = {"learning_rate": [0.01, 0.02, 0.03, 0.04, 0.05, 0.5]}
    search = GangSearchCV(
        pair(trainer, False)[0],
        grid,
        cv=ShuffleSplit(2, random_state=0),
        scoring=scorer,
        workers_per_fit=2,
    )
    search.fit(da.from_array(X, (60, 4)), da.from_array(Y, 60))
    lines = log.read_text().splitlines()
    assert (len(lines), len(set(lines)), search.best_index_) == (12, 4, 5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_member_gets_every_class_of_rows_that_are_sorted_by_label(client):
    names = NAMES[1:].copy()
    names[-6:] = "rare"  # A fold has just one of these for each member.
    table = dd.from_pandas(FRAME[1:].assign(sum=Y[1:], name=names), 3, sort=False)
    options = {"cv": StratifiedKFold(2, shuffle=True, random_state=0), "error_score": "raise"}
    search = GangSearchCV(
        pair("lightgbm", True)[0], {"learning_rate": [0.5]}, workers_per_fit=3, **options
    )
    assert search.fit(table[["sum"]], table["name"]).best_score_ > 0.85
    assert set(search.classes_) == set(names)


def test_failed_fits_score_nan_or_raise(client):
    grid = {"alpha": [-1, 1]}
    with pytest.warns(FitFailedWarning, match=r"(?s)2 fits failed.*alpha"):
        search = GangSearchCV(Ridge(), grid, cv=2).fit(X, Y)
    assert list(search.cv_results_["rank_test_score"]) == [2, 1]
    with pytest.raises(ValueError, match="'alpha' parameter of Ridge"):
        GangSearchCV(Ridge(), grid, error_score="raise").fit(X, Y)
    with pytest.raises(ValueError, match="All the 5 fits failed"):
        GangSearchCV(Ridge(), {"alpha": [-1]}).fit(X, Y)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, Y, "either param_grid or search"),
        ({"param_grid": {"alfa": [1]}}, Y, "Invalid parameter 'alfa'"),
        ({"param_grid": ALPHAS, "n_jobs": 2}, Y, "'n_jobs'"),
        ({"param_grid": ALPHAS, "mode": "min"}, Y, "takes no 'mode'"),
        ({"param_grid": ALPHAS, "isolation": "box"}, Y, "isolation"),
        ({"param_grid": ALPHAS, "error_score": "rise"}, Y, "error_score"),
        ({"param_grid": ALPHAS, "workers_per_fit": 0}, Y, "workers_per_fit"),
        ({"param_grid": ALPHAS, "scoring": "best"}, Y, "scoring"),
        ({"param_grid": ALPHAS}, Y[1:], "X .*240.* y .*239"),
        ({"param_grid": ALPHAS, "time_budget": 0}, Y, "no candidate got through"),
    ],
)
def test_bad_arguments_are_named(client, options, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GangSearchCV(Ridge(), **options).fit(X, y)


def test_it_is_an_estimator_like_any_other(client):
    search = GangSearchCV(Ridge(), ALPHAS, cv=2, client=client, max_concurrent=1)
    copy = clone(search).set_params(max_concurrent=2, estimator__tol=0.5)
    assert (copy.get_params()["max_concurrent"], search.get_params()["max_concurrent"]) == (2, 1)
    expected = cross_val_score(GridSearchCV(Ridge(), ALPHAS, cv=2), X, Y, cv=2)
    assert cross_val_score(search, X, Y, cv=2) == pytest.approx(expected)
    loaded = pickle.loads(pickle.dumps(search.fit(X, Y)))
    assert (loaded.predict(X) == search.predict(X)).all() and "Ridge" in loaded._repr_html_()


def test_optuna_and_a_policy_that_stops_between_folds(client):
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study(direction="maximize")
    for alpha in (0.01, 1000):
        study.enqueue_trial({"alpha": alpha})
    space = {"alpha": optuna.distributions.FloatDistribution(0.01, 1000)}
    options = {"num_trials": 2, "policy": ASHA(), "max_concurrent": 1}
    search = GangSearchCV(Ridge(), search=OptunaSearch(study, space), **options).fit(X, Y)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert search.best_score_ == pytest.approx(study.best_value)
    assert np.isnan(search.cv_results_["split1_test_score"]).tolist() == [False, True]


def test_a_path_spares_the_fits_of_the_same_search_only(client, tmp_path):
    search = GangSearchCV(Ridge(), ALPHAS, path=tmp_path)
    first, again, other = (search.fit(X, y).cv_results_ for y in (Y, Y, Y**2))
    assert (first["mean_fit_time"] == again["mean_fit_time"]).all()
    assert (first["mean_test_score"] != other["mean_test_score"]).all()
    for alpha in (1, 2):
        search = GangSearchCV(Ridge(), search=[{"alpha": alpha}], cv=2, path=tmp_path)
        assert search.fit(X, Y).best_params_ == {"alpha": alpha}


def best_alpha():
    return GangSearchCV(Ridge(), ALPHAS).fit(da.from_array(X, 60), Y).best_params_["alpha"]


def test_in_a_task_in_a_gang_in_processes_and_from_an_asynchronous_client(client):
    async def asynchronously():
        async with Client(
            client.scheduler.address, asynchronous=True, set_as_default=False
        ) as other:
            search = GangSearchCV(Ridge(), ALPHAS, client=other)
            return await search.fit(da.from_array(X, 60), da.from_array(Y, 60))

    assert client.submit(best_alpha).result(PATIENCE) == 0.01
    with dask_gang.reserve(2):
        assert best_alpha() == 0.01
    assert asyncio.run(asynchronously()).best_params_ == {"alpha": 0.01}
    search = GangSearchCV(Ridge(), ALPHAS, isolation="process", max_concurrent=1)
    assert search.fit(da.from_array(X, 60), Y).best_params_ == {"alpha": 0.01}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend", ["dask", "threading"])
def test_grid_search_itself_ends_in_a_gang(client, backend):
    search = GridSearchCV(pair("xgboost", False)[0], {"learning_rate": [0.01, 0.5]}, n_jobs=2)
    search.set_params(cv=KFold(2, shuffle=True, random_state=0), error_score="raise")
    with dask_gang.reserve(2) as gang, joblib.parallel_config(backend):
        search.fit(*gang.distribute(X, Y))
    assert search.best_params_ == {"learning_rate": 0.5}


def test_a_lost_worker_costs_one_fold_and_never_the_pairing_of_rows(tmp_path):
    def dying_once(mark):
        def scorer(model, x, y):
            if not mark.exists():
                mark.touch()
                os._exit(1)
            return model.score(x, y)

        return scorer

    table = dd.from_pandas(FRAME.assign(y=Y), 3, sort=False)
    with start_cluster(1, processes=True) as cluster, Client(cluster, set_as_default=False) as own:
        options = {"cv": 2, "error_score": "raise", "client": own}
        search = GangSearchCV(Ridge(), ALPHAS, scoring=dying_once(tmp_path / "first"), **options)
        search.fit(table[list("abcd")], table["y"])
        assert_same(search, GridSearchCV(Ridge(), ALPHAS, cv=2).fit(X, Y))

        table = table.map_partitions(lambda part: part.sample(frac=1))
        search.set_params(scoring=dying_once(tmp_path / "second"))
        with pytest.raises(ValueError, match="other rows"):
            search.fit(table[list("abcd")], table["y"])
        assert (tmp_path / "first").exists() and (tmp_path / "second").exists()


def fitting(before):
    """A Ridge that calls ``before(self)`` in each fit."""

    class Hooked(Ridge):
        def fit(self, X, y):
            before(self)
            return super().fit(X, y)

    return Hooked()


def test_lost_workers_never_change_the_winner(tmp_path, monkeypatch):
    monkeypatch.setattr(_data, "_SMALL", 0)  # So the first worker takes the data with it.
    log = tmp_path / "log"

    def die_in(*fits):
        def before(model):
            with open(log, "a") as file:
                file.write(f"{model.alpha} ")
            if model.alpha == 0.01 and log.read_text().split().count("0.01") in fits:
                os._exit(1)

        log.write_text("")
        return fitting(before)

    with start_cluster(1, processes=True) as cluster, Client(cluster, set_as_default=False) as own:
        # The second fold dies, and then the refit.
        search = GangSearchCV(die_in(2, 4), ALPHAS, cv=2, client=own).fit(X, Y)
        assert_same(search, GridSearchCV(Ridge(), ALPHAS, cv=2).fit(X, Y))
        assert log.read_text().split().count("0.01") == 5

        search = GangSearchCV(die_in(1, 2), ALPHAS, cv=2, client=own, max_failures=1)
        with pytest.raises(dask_gang.WorkerLostError) as caught:
            search.fit(X, Y)
        assert "{'alpha': 0.01} was interrupted 2 times" in caught.value.__notes__[-1]
        assert not hasattr(search, "best_params_")


@pytest.mark.parametrize("error_score", [0, "raise"])
def test_an_error_that_comes_of_a_lost_member_is_not_the_candidates(tmp_path, error_score):
    mark = tmp_path / "killed"

    def before(model):
        """Like a library whose socket breaks before Dask has noticed anything."""
        from distributed import get_client

        if model.alpha == 0.01 and not mark.exists():
            mark.touch()
            (other,) = set(get_client().run(os.getpid).values()) - {os.getpid()}
            os.kill(other, 9)
            raise ConnectionResetError

    with start_cluster(2, processes=True) as cluster, Client(cluster, set_as_default=False) as own:
        options = {"cv": 2, "workers_per_fit": 2, "error_score": error_score, "client": own}
        search = GangSearchCV(fitting(before), ALPHAS, **options).fit(X, Y)
    assert_same(search, GridSearchCV(Ridge(), ALPHAS, cv=2).fit(X, Y))
    assert mark.exists()


def test_a_candidates_own_error_is_repeated_only_by_another_call(client, tmp_path):
    log, mended = tmp_path / "log", tmp_path / "mended"

    def before(model):
        with open(log, "a") as file:
            file.write(f"{model.alpha} ")
        if model.alpha == 10 and not mended.exists():
            raise KeyError("broken")

    def fits():
        words = log.read_text().split()
        log.write_text("")
        return words.count("10"), words.count("1")

    model = fitting(before)
    with pytest.warns(FitFailedWarning), pytest.warns(UserWarning, match="non-finite"):
        results = GangSearchCV(model, ALPHAS, cv=2).fit(X, Y).cv_results_
    assert fits() == (2, 2)
    assert results["mean_fit_time"][0] > 0 and results["mean_score_time"][0] == 0

    search = GangSearchCV(model, ALPHAS, cv=2, error_score="raise", path=tmp_path / "journal")
    for expected in [(1, 2), (1, 0)]:
        with pytest.raises(KeyError, match="broken"):
            search.fit(X, Y)
        assert fits() == expected
    mended.touch()
    assert_same(search.fit(X, Y), GridSearchCV(Ridge(), ALPHAS, cv=2).fit(X, Y))
    assert fits() == (2, 0)

    mended.unlink()
    with pytest.raises(KeyError, match="broken"), pytest.warns(FitFailedWarning):
        GangSearchCV(model, ALPHAS, cv=2, error_score=99).fit(X, Y)
    assert fits() == (3, 2)  # It won, and its refit raised once.


@pytest.mark.parametrize("kind", ["one", "several", "all"])
def test_a_scorers_error_is_scored_and_warned_of_as_in_grid_search(client, kind):
    def picky(model, x, y):
        if model.alpha == 1 or kind == "all":
            raise KeyError("picky")
        return model.score(x, y)

    options = {"scoring": {"a": picky, "b": "r2"}, "refit": "a"} if kind == "several" else {}
    searches, warned = [], []
    for kind_of_search in (GangSearchCV, GridSearchCV):
        search = kind_of_search(Ridge(), ALPHAS, **{"scoring": picky, **options}, cv=2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            searches.append(search.set_params(return_train_score=True).fit(X, Y))
        warned.append(sorted((w.category.__name__, str(w.message)[:40]) for w in caught))
    assert_same(*searches)
    assert warned[0] == warned[1] and len(warned[0]) >= 6


def test_a_score_that_is_no_number_raises(client):
    with pytest.raises(ValueError, match=r"scoring .*number"):
        GangSearchCV(Ridge(), ALPHAS, scoring=lambda *_: "good").fit(X, Y)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_fits_have_the_callers_settings_and_routed_metadata(client, asynchronous):
    async def fit_async(search, **params):
        address = client.scheduler.address
        async with Client(address, asynchronous=True, set_as_default=False) as other:
            return await search.set_params(client=other).fit(X, Y, **params)

    with sklearn.config_context(enable_metadata_routing=True):
        model = Ridge().set_fit_request(sample_weight="for_fit")
        scoring = {
            "weighted": get_scorer("r2").set_score_request(sample_weight="for_score"),
            "plain": get_scorer("r2").set_score_request(sample_weight=False),
        }
        options = {"scoring": scoring, "refit": "plain", "cv": GroupKFold(2)}
        params = {"for_fit": WEIGHTS, "for_score": WEIGHTS**9, "groups": GROUPS}
        ours = GangSearchCV(model, ALPHAS, **options)
        if asynchronous:
            asyncio.run(fit_async(ours, **params))
        else:
            ours.fit(X, Y, **params)
        assert_same(ours, GridSearchCV(model, ALPHAS, **options).fit(X, Y, **params))


def test_settings_reach_the_refit_and_tell_searches_apart(client, tmp_path):
    model = make_pipeline(StandardScaler(), Ridge())
    search = GangSearchCV(model, {"ridge__alpha": [1]}, cv=2, path=tmp_path)
    with sklearn.config_context(transform_output="pandas"):
        assert hasattr(search.fit(X, Y).best_estimator_[-1], "feature_names_in_")
    assert not hasattr(search.fit(X, Y).best_estimator_[-1], "feature_names_in_")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("trainer", "params"),
    [
        ("xgboost", {"eval_set": [(X[::3], Y[::3])], "sample_weight_eval_set": [WEIGHTS[::3]]}),
        ("xgboost", {"eval_set": [(da.from_array(X, 60), da.from_array(Y, 60)), (X, list(Y))]}),
        ("lightgbm", {"eval_set": [(X[::3], Y[::3])], "eval_sample_weight": [WEIGHTS[::3]]}),
        ("lightgbm", {"eval_X": X, "eval_y": Y}),
    ],
)
def test_validation_sets_may_be_in_memory(client, trainer, params):
    model = pair(trainer, False)[0]
    if "eval_X" in params and "eval_X" not in inspect.signature(model.fit).parameters:
        pytest.skip("this release of LightGBM has no eval_X")
    options = {"cv": 2, "error_score": "raise", "workers_per_fit": 1 + (trainer == "xgboost")}
    search = GangSearchCV(model, {"learning_rate": [0.5]}, **options).fit(X, Y, **params)
    x, y = params.get("eval_set", [(X, Y)])[-1]
    weights = WEIGHTS[::3] if len(x) < len(X) else None
    error = np.average((search.predict(x) - y) ** 2, weights=weights)
    *_, last = search.best_estimator_.evals_result_.values()
    reported = last["rmse"][-1] ** 2 if trainer == "xgboost" else last["l2"][-1]
    assert reported == pytest.approx(error, rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_grid_may_mix_distributed_and_ordinary_estimators(client):
    distributed, local = pair("xgboost", False)
    model, options = Pipeline([("last", Ridge())]), {"cv": 2, "error_score": "raise"}
    ours = GangSearchCV(model, {"last": [distributed, Ridge()]}, **options).fit(X, Y)
    theirs = GridSearchCV(model, {"last": [local, Ridge()]}, **options).fit(X, Y)
    scores = [search.cv_results_["mean_test_score"] for search in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


class Recorder:
    def __init__(self):
        self.calls = []

    def setup(self, estimator, context):
        self.calls.append("setup")

    def teardown(self, estimator, context):
        self.calls.append("teardown")

    def on_fit_task_begin(self, estimator, context, *, X=None, y=None, metadata=None):
        sums = [np.sum(v) for v in (X, y, (metadata or {}).get("sample_weight")) if v is not None]
        self.calls.append(f"begin {context.task_name} {context.task_id} {sums}")

    def on_fit_task_end(self, estimator, context):
        self.calls.append(f"end {context.task_name} {context.task_id}")


def test_callbacks_see_the_tasks_of_grid_search_on_the_client(client):
    pytest.importorskip("sklearn.callback")
    calls = []
    for kind in (GangSearchCV, GridSearchCV):
        search = kind(Ridge(), ALPHAS, cv=2).set_callbacks(recorder := Recorder())
        clone(search).fit(X, Y, sample_weight=WEIGHTS)
        calls.append(recorder.calls)
    assert sorted(calls[0]) == sorted(calls[1]) and len(calls[0]) == 20

    search = GangSearchCV(Ridge(), {"alpha": [-1]}, error_score="raise")
    with pytest.raises(ValueError, match="alpha"):
        search.set_callbacks(recorder := Recorder()).fit(X, Y)
    assert recorder.calls[-1] == "teardown"


def test_a_propagated_callback_can_stop_the_estimators_fit(client):
    callback = pytest.importorskip("sklearn.callback")

    class Stop:
        max_propagation_depth = None

        def setup(self, estimator, context): ...
        def teardown(self, estimator, context): ...
        def on_fit_task_begin(self, estimator, context): ...
        def on_fit_task_end(self, estimator, context):
            return True

    class Rounds(callback.CallbackSupportMixin, BaseEstimator):
        def __init__(self, most=1):
            self.most = most

        @callback.with_callbacks
        def fit(self, X, y):
            context, self.rounds_ = self._init_callback_context(max_subtasks=self.most), 0
            while self.rounds_ < self.most:
                self.rounds_ += 1
                if context.subcontext().call_on_fit_task_end(estimator=self):
                    break
            return self

        def score(self, X, y):
            return self.rounds_

    search = GangSearchCV(Rounds(), {"most": [3, 9]}, cv=2).set_callbacks(Stop()).fit(X, Y)
    assert list(search.cv_results_["mean_test_score"]) == [1, 1]
    assert search.best_estimator_.rounds_ == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_search_that_an_earlier_release_fitted_opens_and_fits_again(client):
    search = pickle.loads((TESTS / "samples" / "search-0.2.0.pickle").read_bytes())
    x = np.arange(24.0).reshape(12, 2) ** 0.5
    assert search.best_params_ == {"alpha": 0.01} and search.get_params()["max_concurrent"] == 1
    assert search.predict(x[:2]) == pytest.approx([1.98530439, 4.88752437])
    assert clone(search).fit(x, x @ [1, 2]).best_score_ == pytest.approx(search.best_score_)
