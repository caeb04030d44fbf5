"""A value of more than 2 GiB on each path within one host."""

import os

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import start_cluster, until
from distributed import Client, get_worker
from lightgbm import DaskLGBMRegressor

from dask_gang import Pool, gather, reserve, spawn, submit_gang, task
from dask_gang.trials import TrialRunner

SIZE = 2**31 + 2**20


def huge():
    """Its pages take no memory until they are copied."""
    array = np.zeros(SIZE, "u1")
    array[[0, 2**31 - 1, 2**31, -1]] = 1, 2, 3, 4
    return array


def is_whole(array):
    return len(array) == SIZE and list(array[[0, 2**31 - 1, 2**31, -1]]) == [1, 2, 3, 4]


@pytest.fixture(scope="module")
def client():
    with start_cluster(2, processes=True) as cluster, Client(cluster) as client:
        yield client


class Echo:
    def echo(self, value):
        return value


def test_a_pool_in_processes(client):
    with Pool(Echo, size=1, isolation="process") as pool:
        assert is_whole(pool.map("echo", [huge()])[0])


def test_a_future_for_a_rank_in_a_process(client):
    with reserve(1, isolation="process") as gang:
        assert gang.run(lambda rank, x: is_whole(x), client.submit(huge, pure=False)) == [True]


@pytest.mark.parametrize("shares", [True, False])
def test_collectives(client, shares):
    def run(rank):
        with dask.config.set({"gang.shared-memory": shares}):
            assert is_whole(rank.broadcast(None if rank.index else huge()))
            return is_whole(rank.allreduce(huge(), "max"))

    with reserve(2) as gang:
        assert gang.run(run) == [True, True]


def test_a_detached_job(client):
    assert is_whole(submit_gang(lambda rank, x: x, huge(), detach=True).result()[0])


def test_a_checkpoint_for_the_next_attempt(client):
    def run(rank):
        if rank.attempt:
            return is_whole(rank.checkpoint)
        rank.report({}, checkpoint=huge())
        os._exit(1)

    assert submit_gang(run, size=1, retries=1, isolation="process").result() == [True]


def test_the_configuration_and_the_checkpoint_of_a_trial_with_ranks(client):
    def train(config, trial):
        trial.report({"whole": is_whole(config["table"])}, checkpoint=huge())
        trial.run(lambda rank: rank.report({"whole": is_whole(rank.checkpoint)}))

    runner = TrialRunner(train, metric="whole", search=[{"table": huge()}])
    runner.run()
    assert runner.trials[0].results == [{"whole": True}] * 2


def test_the_result_of_a_trainer_in_a_process(client):
    class Objective:
        has_run = False

        def __call__(self, labels, scores):
            self.has_run = True
            return scores - labels, np.ones(len(labels))

        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            """The fitted model has it, and it becomes huge on its way out of the child."""
            return (is_whole, (huge(),)) if self.has_run else (Objective, ())

    rows = da.random.default_rng(0).random((200, 3), chunks=(100, 3))
    with reserve(2, isolation="process") as gang:
        X, y = gang.distribute(rows, rows[:, 0])
        fitted = DaskLGBMRegressor(objective=Objective(), n_estimators=1, verbose=-1).fit(X, y)
    assert fitted.objective is True


def test_children_that_move_to_another_worker(client, tmp_path):
    def child(table, home):
        if get_worker().address != home and not (tmp_path / "moved").exists():
            (tmp_path / "moved").touch()
            return table
        # A wait that parks would let all the children start at home.
        until((tmp_path / "moved").exists)
        return None

    @task
    def parent():
        table, home = huge(), get_worker().address
        results = gather([spawn(child, table, home) for _ in range(3)])
        return [is_whole(one) for one in results if one is not None]

    assert client.submit(parent).result() == [True]
