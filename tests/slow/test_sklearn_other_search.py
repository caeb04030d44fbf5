"""A search with a path never answers with the candidates or the data of another search."""

import itertools
import random

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import ParameterSampler

from dask_gang.sklearn import GangSearchCV
from dask_gang.sklearn._identity import digest

X = np.random.default_rng(0).normal(size=(12, 12))
Y = X[:, 0]


def fit(path, search, x=X, **options):
    search = GangSearchCV(Ridge(), search=search, cv=2, refit=False, path=path, **options)
    return search.fit(x, Y).cv_results_


def alphas(results):
    return [params["alpha"] for params in results["params"]]


@pytest.mark.parametrize("now", [[7, 8], [1, 8]])
def test_a_generator_of_other_candidates_is_another_search(client, tmp_path, now):
    fit(tmp_path, ({"alpha": alpha} for alpha in [1, 2]))
    assert alphas(fit(tmp_path, ({"alpha": alpha} for alpha in now))) == now


def test_an_endless_generator_with_a_seed_goes_on(client, tmp_path):
    def search():
        chance, config = random.Random(0), {}
        while True:
            config["alpha"] = chance.random()
            yield config

    first, second = fit(tmp_path, search(), num_trials=1), fit(tmp_path, search(), num_trials=2)
    assert alphas(second) == [config["alpha"] for config in itertools.islice(search(), 2)]
    assert first["mean_fit_time"][0] == second["mean_fit_time"][0]


def test_a_sampler_without_a_seed_is_known_by_its_distributions(client, tmp_path):
    def drawn(low):
        return alphas(fit(tmp_path, ParameterSampler({"alpha": stats.uniform(low, 1)}, 2)))

    assert drawn(1) == drawn(1) and min(drawn(5)) >= 5


def test_transposed_data_is_other_data(client, tmp_path):
    scores = [fit(tmp_path, [{}], x)["mean_test_score"][0] for x in (X, X.T)]
    assert scores[0] != scores[1]


def test_arrays_with_the_same_bytes_are_told_apart():
    assert digest(X) != digest(X.T)
    assert digest(np.array(["a-b", "c"], object)) != digest(np.array(["a", "b-c"], object))
