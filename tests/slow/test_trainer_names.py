"""Fails when a trainer moves a name that the package relies on."""

import inspect


def test_lightgbm_trains_through_one_function():
    import lightgbm.dask

    assert "client" in inspect.signature(lightgbm.dask._train).parameters
    assert "_train" in lightgbm.dask._DaskLGBMModel._lgb_dask_fit.__code__.co_names
