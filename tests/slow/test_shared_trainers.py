"""Trainings in gangs that share their workers."""

import json

import dask.array as da
import lightgbm
import numpy as np
import pytest
import xgboost
from clusters import start_cluster
from distributed import Client, Event, get_client
from xgboost import dask as dxgb
from xgboost.collective import Config

from dask_gang import reserve

HALF = {"threads": 2}
#: The workers have more threads than a small machine has cores, and OpenMP would spin on them.
ENV = {"OMP_WAIT_POLICY": "passive"}


@pytest.fixture(scope="module")
def client():
    with (
        start_cluster(2, processes=True, threads_per_worker=4, env=ENV) as cluster,
        Client(cluster) as client,
    ):
        yield client


def data(sign):
    features = np.random.default_rng(0).normal(size=(2000, 4))
    return features, sign * features[:, 0]


class Meet(xgboost.callback.TrainingCallback):
    """No training gets past its second round before the other has reached its own."""

    def __init__(self, own, other):
        self.names = own, other

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 1:
            own, other = (Event(name, get_client()) for name in self.names)
            own.set()
            assert other.wait(60)
            model.set_attr(
                threads=json.loads(model.save_config())["learner"]["generic_param"]["nthread"]
            )
        return False


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_two_xgboost_trainings_run_at_once_on_the_same_workers(client, threads, isolation):
    def train(sign):
        features, labels = data(sign)
        with reserve(2, uses=HALF, isolation=isolation, client=client) as gang:
            X, y = gang.distribute(da.from_array(features, 500), da.from_array(labels, 500))
            booster = dxgb.train(
                client,
                {"max_depth": 4},
                dxgb.DaskDMatrix(client, X, y),
                num_boost_round=30,
                callbacks=[Meet(f"{isolation}{sign}", f"{isolation}{-sign}")],
                coll_cfg=Config(tracker_host_ip="127.0.0.1"),
            )["booster"]
        return np.abs(booster.inplace_predict(features) - labels).mean(), booster.attr("threads")

    for error, used in threads.map(train, [1, -1]):
        assert error < 0.05
        assert used == "2"


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_two_lightgbm_trainings_keep_to_their_threads(client, threads, isolation):
    def train(sign):
        features, labels = data(sign)
        with reserve(2, uses=HALF, isolation=isolation, client=client) as gang:
            X, y = gang.distribute(da.from_array(features, 500), da.from_array(labels, 500))
            model = lightgbm.DaskLGBMRegressor(client=client, n_estimators=60, verbose=-1).fit(X, y)
        error = np.abs(model.to_local().predict(features) - labels).mean()
        return error, model.booster_.params["num_threads"]

    for error, used in threads.map(train, [1, -1]):
        assert error < 0.05
        assert used == 2
