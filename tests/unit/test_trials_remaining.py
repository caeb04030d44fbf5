"""Which configurations of a search are still to run after a restore."""

import itertools
import json
import pickle
import random

import cloudpickle
import numpy as np
import pytest

from dask_gang.trials._remaining import remaining


class Model:
    def __init__(self, depth):
        self.depth = depth


class Sampler:
    """Like a ``ParameterSampler`` without a seed."""

    def __len__(self):
        return 20

    def __iter__(self):
        return ({"x": random.randrange(30)} for _ in range(20))


def configs(*values):
    return [{"x": value} for value in values]


def rest(search, earlier, most=None):
    said = []
    draws, _ = remaining(search, earlier, said.append)
    return [config["x"] for config in itertools.islice(draws, most)], len(said)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ((1, 2, 2, 3, 1), [3, 1]),
        ((0, 1, 2, 2, 3), [0, 3]),
        ((5, 6, 7, 8, 2, 1), [8, 5, 6, 7]),
        ((2, 1), []),
        ((2, 2, 2), [2]),
        ((9,), [9]),
        ((1.0, True, 2), [1.0, True]),
    ],
)
def test_each_new_configuration_comes_once(kind, now, expected):
    assert sorted(rest(kind(configs(*now)), configs(1, 2, 2))[0]) == sorted(expected)


def test_only_a_changed_list_is_worth_a_notice():
    assert rest(configs(1, 2, 3), configs(1, 2)) == ([3], 0)
    assert rest(configs(3, 4), configs(1, 2)) == ([3, 4], 1)


def test_values_are_known_again_without_being_equal():
    values = [Model(1), np.arange(3), float("nan"), {"a": 1, "b": (2,)}, np.float64(0.5)]
    earlier = pickle.loads(pickle.dumps(configs(*values)))
    new, values[3:] = Model(2), [{"b": (2,), "a": 1}, 0.5]
    assert rest(configs(new, *values), earlier)[0] == [new]


def test_an_endless_search_with_a_seed_goes_on_where_it_was():
    def search():
        chance = random.Random(0)
        while True:
            yield {"x": chance.randrange(3)}

    whole = list(itertools.islice(search(), 12))
    assert rest(search(), whole[:7], 5) == ([config["x"] for config in whole[7:]], 0)


def test_a_random_search_gives_as_many_as_it_had_left():
    def search():
        return ({"x": random.random()} for _ in range(20))

    values, notices = rest(search(), list(search())[:15])
    assert (len(values), notices) == (5, 1)
    assert len(rest(Sampler(), list(Sampler())[:15])[0]) == 5


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    "values",
    [
        [lambda x: x + 1, lambda x: x + 2, lambda x: x * 2],
        [times(1), times(2), times(3)],
        [lambda x, power=power: x**power for power in range(3)],
        [pickle.dumps, cloudpickle.dumps, json.dumps],
    ],
)
def test_functions_of_one_name_are_told_apart(values):
    earlier = pickle.loads(cloudpickle.dumps(configs(*values[1:])))
    assert rest(configs(*values), earlier) == (values[:1], 1)
