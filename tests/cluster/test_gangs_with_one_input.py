"""A lazy input that a busy gang has loaded, and that somebody else loads again."""

from contextlib import nullcontext

import dask.array as da
import pytest
from clusters import PATIENCE
from distributed import Event, wait

from dask_gang import reserve


def train(started, finish):
    started.set()
    finish.wait()


@pytest.mark.parametrize("in_gang", [True, False])
def test_it_does_not_wait_for_that_gangs_training(client, in_gang):
    x = da.random.default_rng(0).random(8, chunks=4)
    first = reserve(1).acquire()
    started, finish = Event(), Event()
    try:
        with first.use():
            loaded = client.persist(x + 1, optimize_graph=False)
            wait(loaded)
            training = client.submit(train, started, finish)
        assert started.wait(PATIENCE)
        with reserve(1) if in_gang else nullcontext() as second:
            again = client.persist(x, optimize_graph=False)
            wait(again, timeout=10)
            places = {worker for some in client.who_has(again).values() for worker in some}
        assert not places & set(first.workers)
        assert not in_gang or places == set(second.workers)
    finally:
        finish.set()
    training.result()
    first.release()
