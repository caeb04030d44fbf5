"""A search with a path reuses only the scores of this data and this code."""

import gc
import importlib
import subprocess
import sys
import textwrap
from contextlib import suppress

import dask.dataframe as dd
import numpy as np
import optuna
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dask_gang.sklearn import GangSearchCV
from dask_gang.sklearn._identity import digest
from dask_gang.trials import ASHA, OptunaSearch

X = np.random.default_rng(0).normal(size=(60, 3))
Y = X @ [1, 2, 3]


def read(file):
    return pd.DataFrame(np.load(file))


def outcome(search, *data, **params):
    results = search.fit(*data, **params).cv_results_
    return results["mean_test_score"][0], results["mean_fit_time"][0]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_one_changed_number_in_a_file_is_other_data(client, tmp_path, scheme, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # The partitions of one fit must not wait for the collector, to serve the next.
    search = GangSearchCV(Ridge(), {"alpha": [1]}, cv=2, path=f"{scheme}{tmp_path}/search")
    file, changed = str(tmp_path / "rows.npy"), X.copy()
    changed[31, 1] += 9
    outcomes = []
    for rows in (X, X, changed):
        np.save(file, rows)
        outcomes.append(outcome(search, dd.from_map(read, [file]), Y))
    assert outcomes[0] == outcomes[1] and outcomes[2][0] < outcomes[0][0]


@pytest.mark.parametrize("place", ["transformer", "scorer", "generator"])
def test_a_module_that_the_code_imports_is_other_code(client, tmp_path, monkeypatch, place):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = """
        def shrink(x):
            from factors import FACTOR
            return x * FACTOR
        def score(model, x, y):
            return model.score(shrink(x), y)
    """
    (tmp_path / "steps.py").write_text(textwrap.dedent(source))
    outcomes = []
    for text in ("FACTOR = 1", "FACTOR = 1  # as before", "FACTOR = 0"):
        (tmp_path / "factors.py").write_text(text)
        importlib.invalidate_caches()
        steps = importlib.import_module("steps")
        model = make_pipeline(
            FunctionTransformer(steps.shrink if place == "transformer" else None), Ridge()
        )
        options = {"param_grid": {}, "scoring": steps.score if place == "scorer" else None}
        if place == "generator":
            options = {"search": iter([{"functiontransformer__func": steps.shrink}])}
        outcomes.append(
            outcome(GangSearchCV(model, cv=2, path=tmp_path / "search", **options), X, Y)
        )
        del sys.modules["steps"]
        sys.modules.pop("factors", None)
    assert outcomes[0] == outcomes[1] and outcomes[2][0] < 0.1 < 0.9 < outcomes[0][0]


@pytest.mark.parametrize("line", ["import own.factors", "from own import factors"])
def test_a_module_that_a_script_imports_inside_a_function_is_code_too(tmp_path, monkeypatch, line):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own").mkdir()
    exec(f"def shrink(x):\n    {line}", names := {"__name__": "__main__"})
    digests = []
    for text in ("FACTOR = 1", "FACTOR = 1  # as before", "FACTOR = 0"):
        (tmp_path / "own" / "factors.py").write_text(text)
        importlib.invalidate_caches()
        digests.append(digest(names["shrink"]))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"policy": ASHA()}, {}),
        ({"policy": ASHA()}, {"policy": ASHA(min_steps=3)}),
        ({"num_trials": 1}, {}),
        ({}, {"num_trials": 1}),
        ({"time_budget": 0}, {}),
    ],
)
def test_the_limits_and_policy_of_an_earlier_search_do_not_linger(client, tmp_path, before, now):
    def scores(**options):
        search = GangSearchCV(Ridge(), {"alpha": [1, 50, 99]}, cv=3, refit=False, **options)
        return list(search.set_params(max_concurrent=1).fit(X, Y).cv_results_["mean_test_score"])

    with suppress(ValueError):  # No candidate gets through in no time.
        assert scores(path=tmp_path, **before) != scores(**now)
    assert scores(path=tmp_path, **now) == scores(**now) and len(list(tmp_path.iterdir())) == 1


def test_the_same_policy_repeats_no_candidate(client, tmp_path):
    options = {"cv": 3, "refit": False, "path": tmp_path, "max_concurrent": 1, "policy": ASHA()}
    search = GangSearchCV(Ridge(), {"alpha": [1, 50]}, **options)
    sizes = [search.fit(X, Y) and next(tmp_path.rglob("journal*")).stat().st_size for _ in "12"]
    assert sizes[0] == sizes[1] and np.isnan(search.cv_results_["mean_test_score"][1])


def test_a_collection_among_the_parameters_is_known_by_its_rows(client, tmp_path):
    class Peeking(DummyRegressor):
        def fit(self, x, y, eval_set):
            return super().fit(x, y)

    search = GangSearchCV(Peeking(), {}, cv=2, refit=False, path=tmp_path / "search")
    for rows in (X, X, X + 1):
        np.save(tmp_path / "valid.npy", rows)
        search.fit(X, Y, eval_set=[(dd.from_map(read, [str(tmp_path / "valid.npy")]), Y)])
    assert len(list((tmp_path / "search").iterdir())) == 2


def test_an_optuna_space_is_known_by_its_source_and_values(client, tmp_path):
    def best(alpha):
        study = optuna.create_study(direction="maximize")
        space = OptunaSearch(study, lambda trial: study and {"alpha": alpha})
        search = GangSearchCV(Ridge(), search=space, num_trials=1, cv=2, path=tmp_path)
        return search.fit(X, Y).best_params_["alpha"]

    assert [best(1), best(1), best(2)] == [1, 1, 2] and len(list(tmp_path.iterdir())) == 2


SCRIPT = """
import enum, sys, numpy as np
from sklearn.base import BaseEstimator
from dask_gang.sklearn._identity import digest
Kind = enum.Enum("Kind", "A B")
def make(weights, source):
    exec(source, names := {"__name__": "__main__", "BaseEstimator": BaseEstimator, "np": np})
    return digest([names["Own"](Kind.A), lambda model, x, y: weights @ y])
source = '''
class Own(BaseEstimator):
    def __init__(self, kind): self.kind = kind
    @property
    def size(self): return 1
    def fit(self, X, y, weight=None): return super().fit(np.log(X)) in {"a", "b", "c"}
'''
print(make(np.ones(9), source), make(np.ones(9), "\\n" + source))
print(make(np.arange(9.0), source), make(np.ones(9), source.replace("log", "exp")))
"""


def test_a_scripts_own_classes_are_the_same_in_each_process_until_they_change():
    first, second = (subprocess.check_output([sys.executable, "-c", SCRIPT]).split() for _ in "12")
    assert first == second and first[0] == first[1] and len(set(first)) == 3
