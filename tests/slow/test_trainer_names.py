"""Fails when a trainer moves a name that the package relies on."""

import inspect
from importlib import import_module

import pytest
from trainers import dataset, error_of, model

from dask_gang import GangError, reserve


def test_lightgbm_trains_through_one_function():
    import lightgbm.dask

    assert "client" in inspect.signature(lightgbm.dask._train).parameters
    rank = inspect.signature(lightgbm.dask._train_part).parameters
    assert {"num_machines", "list_of_parts"} <= rank.keys()
    assert "_train_part," in inspect.getsource(lightgbm.dask._train)
    assert "_train" in lightgbm.dask._DaskLGBMModel._lgb_dask_fit.__code__.co_names


def test_xgboost_builds_and_trains_through_one_function_each():
    from xgboost import dask

    assert "map_worker_partitions" in inspect.unwrap(dask._train_async).__code__.co_names
    assert {"client", "dtrain", "callbacks"} <= inspect.signature(
        dask._train_async
    ).parameters.keys()
    assert "_train_async" in inspect.unwrap(dask.train).__code__.co_names
    build = inspect.signature(dask.DaskDMatrix._map_local_data).parameters
    assert build["client"].kind is build["data"].kind is inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        ("lightgbm", "_train"),
        ("lightgbm", "_train_part"),
        ("lightgbm", "_acquire_port"),
        ("lightgbm", "_RemoteSocket"),
        ("xgboost", "_train_async"),
        ("xgboost", "map_worker_partitions"),
        ("xgboost", "DaskDMatrix._map_local_data"),
    ],
)
def test_without_a_name_only_a_fit_in_a_gang_refuses(monkeypatch, client, trainer, name):
    version = import_module(trainer).__version__
    monkeypatch.delattr(f"{trainer}.dask.{name}")
    gang = reserve(1).acquire()
    x, y = gang.distribute(*dataset())
    refusal = f"{version}, which has no {trainer}.dask.{name}. Upgrade"
    with pytest.raises(GangError, match=refusal), gang.use():
        model(trainer).fit(*dataset())
    with pytest.raises(GangError, match=refusal):
        model(trainer).fit(x, y)
    if trainer == "lightgbm":
        # The refusal is still in force, and the name is back for LightGBM's own use.
        monkeypatch.undo()
        x, y = dataset(chunks=400)
        x, y = x + 1, y + 1
        assert error_of(model(trainer).fit(x, y), x, y) < 1
    gang.release()
