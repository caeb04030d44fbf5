"""Small trainings with the real XGBoost and LightGBM."""

from importlib import import_module

import dask.array as da
import numpy as np
from distributed import get_worker

TRAINERS = ["xgboost", "lightgbm"]
METRIC = {"xgboost": "validation_0-rmse", "lightgbm": "valid_0-l2"}


def callback_of(trainer, *args, **options):
    return import_module(f"dask_gang.{trainer}").ReportCallback(*args, **options)


def dataset(rows=400, chunks=100):
    x = np.random.default_rng(0).random((rows, 4))
    return da.from_array(x, chunks=(chunks, 4)), da.from_array(x @ [4, 3, 2, 1], chunks=chunks)


def tracker():
    from xgboost.collective import Config

    return Config(tracker_host_ip="127.0.0.1")


def model(trainer, each_round=None, rounds=5):
    """``each_round()`` is called on every rank in every round, inside the training."""

    def objective(y, prediction):
        if each_round is not None:
            each_round()
        return prediction - y, np.ones_like(y)

    if trainer == "xgboost":
        from xgboost.dask import DaskXGBRegressor

        return DaskXGBRegressor(n_estimators=rounds, objective=objective, coll_cfg=tracker())
    from lightgbm.dask import DaskLGBMRegressor

    return DaskLGBMRegressor(
        n_estimators=rounds, objective=objective, learning_rate=0.5, verbose=-1
    )


def record(path, label="fit"):
    """An ``each_round`` that appends the label and the worker to a file."""

    def each_round():
        with open(path, "a") as file:
            file.write(f"{label} {get_worker().address}\n")

    return each_round


def recorded(path):
    return [tuple(line.split()) for line in path.read_text().splitlines()]


def error_of(fitted, x, y):
    return float(abs(fitted.predict(x) - y).mean().compute())
