"""Copies of configurations."""

import threading
from collections import OrderedDict
from types import SimpleNamespace

import dask
import numpy as np
import pytest

from dask_gang.trials._snapshots import snapshot


class Plain:
    pass


def test_values_are_copied_at_any_depth():
    inner = [1]
    config = {"a": (OrderedDict(b=SimpleNamespace(c=inner)),), "set": {1}, "array": np.ones(2)}
    copy = snapshot(config)
    inner.append(2), config["set"].add(2), config["array"].fill(2)
    assert (copy["a"][0]["b"].c, copy["set"], list(copy["array"])) == ([1], {1}, [1, 1])


def test_code_collections_and_what_cannot_be_pickled_are_shared():
    values = [lambda: 1, Plain, np, dask.delayed(1)]
    copy = snapshot(SimpleNamespace(values=values), objects=True, large=True)
    assert copy.values is not values
    assert all(a is b for a, b in zip(copy.values, values, strict=True))
    assert snapshot([lock := threading.Lock()], objects=True) == [lock]


def test_objects_and_large_arrays_are_copied_only_on_request():
    config = SimpleNamespace(plain=Plain(), large=np.zeros(2**18))
    assert snapshot(config).plain is config.plain and snapshot(config).large is config.large
    assert snapshot(config, objects=True).plain is not config.plain
    assert snapshot(config, objects=True, keep=[config.plain]).plain is config.plain
    assert not np.shares_memory(snapshot(config, large=True).large, config.large)


def test_a_configuration_that_contains_itself_is_refused():
    config = {}
    config["self"] = config
    with pytest.raises(ValueError, match="contains itself"):
        snapshot(config)
