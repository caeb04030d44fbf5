"""The arguments and settings for sharing a cluster."""

import dask
import pytest

from dask_gang import GangPlugin, reserve
from dask_gang._runtime import settings


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"uses": 2}, TypeError, "uses .*names to amounts"),
        ({"uses": {}}, ValueError, "uses asks for nothing"),
        ({"uses": {"GPU": 0}}, ValueError, "uses asks for nothing"),
        ({"uses": {"threads": 0.5}}, ValueError, "whole number above zero"),
        ({"uses": {"nthreads": 1}}, ValueError, "are called 'threads'"),
        ({"uses": {"GPU": -1}}, ValueError, "zero or more"),
        ({"uses": {"GPU": float("nan")}}, ValueError, "finite"),
        ({"uses": {"GPU": 1e308}}, ValueError, "too large"),
        ({"uses": {"GPU": True}}, TypeError, "must be a number"),
        ({"uses": {"threads": 1}, "exclusive": True}, ValueError, "exclusive"),
        ({"preemptible": "no"}, TypeError, "preemptible .*True or False"),
        ({"idle_timeout": "soon"}, ValueError, "idle_timeout must be seconds"),
        ({"account": 7}, TypeError, "account .*string"),
        ({"account": " "}, ValueError, "account must have 1 to"),
    ],
)
def test_a_bad_argument_is_named(options, error, text):
    with pytest.raises(error, match=text):
        reserve(1, **options)


def test_weights_are_found_however_dask_has_spelled_the_account():
    from_variable = dask.config.collect_env({"DASK_GANG__FAIR__WEIGHTS__BIG_LAB": "2.5"})
    with dask.config.set({"gang.fair.weights": from_variable["gang"]["fair"]["weights"]}):
        with dask.config.set({"gang.fair.weights.ada.lovelace": "3"}):
            weights = settings.FAIR_WEIGHTS.get()
            GangPlugin()
    assert weights == {settings.as_key("Big-Lab"): 2.5, "ada.lovelace": 3}


@pytest.mark.parametrize(
    ("name", "value"),
    [("weights", {"ann": 0}), ("weights", {"ann": "many"}), ("weights", [1]), ("half-life", 0)],
)
def test_a_bad_setting_is_named(name, value):
    with dask.config.set({f"gang.fair.{name}": value}), pytest.raises(ValueError, match=name):
        GangPlugin()
