"""Code that has imported a function of a global generator draws its own numbers everywhere."""

import random
import time

import numpy as np
import pytest
from clusters import PATIENCE, module_client
from distributed import get_worker

from dask_gang import Pool, gather, reserve, spawn, task
from dask_gang.trials import TrialRunner

shared = module_client(2)


@pytest.fixture(params=[random.random, np.random.rand], ids=["python", "numpy"])
def draw(request):
    """Closures have it as a script's functions do after ``from random import random``."""
    return request.param


both = pytest.mark.parametrize("isolation", ["thread", "process"])


@both
def test_ranks_and_actors(shared, draw, isolation):
    class Sampler:
        def sample(self):
            return draw()

    with reserve(2, isolation=isolation) as gang:
        drawn = gang.run(lambda rank: draw()) + gang.run(lambda rank: draw())
        drawn += gang.run(lambda rank: rank.broadcast(draw)())
        with Pool(Sampler) as pool:
            drawn += pool.broadcast("sample").result(PATIENCE)
    assert len(set(drawn)) == 8


@both
def test_trials(shared, draw, isolation):
    def trainable(config, trial):
        trial.report({"drawn": draw()})

    runner = TrialRunner(trainable, metric="drawn", search=[{}, {}, {}], isolation=isolation)
    runner.run()
    assert len({trial.results[-1]["drawn"] for trial in runner.trials}) == 3


@pytest.mark.parametrize("start", ["submit", "spawn"])
def test_children_wherever_they_run(shared, draw, start):
    def child():
        time.sleep(0.002)
        return draw(), get_worker().address

    def root():
        results = []
        while len({place for _, place in results}) < 2:
            results += gather([spawn(child) for _ in range(40)])
        return [draw()] + [number for number, _ in results]

    def once():
        return spawn(root) if start == "spawn" else shared.submit(task(root), pure=False)

    drawn = once().result(PATIENCE) + once().result(PATIENCE)
    assert len(set(drawn)) == len(drawn)


def test_an_argument_of_spawn_on_a_client(shared, draw):
    drawn = shared.gather([spawn(lambda sample: sample(), draw) for _ in range(3)])
    assert len(set(drawn)) == 3


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState])
def test_a_generator_of_the_users_own_travels_with_its_state(shared, make):
    own = make(5).random
    with reserve(2) as gang:
        assert gang.run(lambda rank: own()) == [make(5).random()] * 2
