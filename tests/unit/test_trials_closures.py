"""Closures in a changed grid are told apart by the arrays and tuples that they hold."""

import pickle

import cloudpickle
import numpy as np
import pytest

from dask_gang.trials._remaining import remaining


def scaled(weights):
    return lambda x: x * weights


@pytest.mark.parametrize("kind", [np.array, tuple])
def test_only_the_new_closure_runs(kind):
    grid = [{"scale": scaled(kind([1, n]))} for n in range(3)]
    earlier = pickle.loads(cloudpickle.dumps(grid[1:]))
    assert list(remaining(grid, earlier, print)[0]) == grid[:1]
