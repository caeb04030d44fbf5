"""Fails when a trainer moves a name that the package relies on."""

import inspect


def test_lightgbm_trains_through_one_function():
    import lightgbm.dask

    assert "client" in inspect.signature(lightgbm.dask._train).parameters
    assert "_train" in lightgbm.dask._DaskLGBMModel._lgb_dask_fit.__code__.co_names


def test_xgboost_builds_and_trains_through_one_function_each():
    from xgboost import dask

    assert {"client", "dtrain"} <= inspect.signature(dask._train_async).parameters.keys()
    assert "_train_async" in inspect.unwrap(dask.train).__code__.co_names
    build = inspect.signature(dask.DaskDMatrix._map_local_data).parameters
    assert build["client"].kind is build["data"].kind is inspect.Parameter.KEYWORD_ONLY
