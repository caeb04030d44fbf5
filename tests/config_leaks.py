"""A pytest plugin that fails the test, or the module, that leaves Dask's configuration changed.

A leak of ``scheduler: dask.distributed`` comes from a default client that is still open. An
in-process worker makes one when its code needs a client and its cluster has no default one.
"""

import copy
from contextlib import contextmanager

import dask
import pytest


def flatten(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differences(before, after):
    """The settings that differ, apart from the defaults that a newly imported library has added."""
    defaults = {key: value for config in dask.config.defaults for key, value in flatten(config)}
    before, after = ({**defaults, **dict(flatten(config))} for config in (before, after))
    return [
        f"{key}: {after.get(key, 'unset')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key, ...) != after.get(key, ...)
    ]


@contextmanager
def unchanged_config():
    before = copy.deepcopy(dask.config.config)
    yield
    if dask.config.config != before and (leaks := differences(before, dask.config.config)):
        # Later tests must not fail, or pass, because of this one.
        dask.config.config.clear()
        dask.config.config.update(dask.config.merge(*dask.config.defaults, before))
        pytest.fail(f"Dask's configuration was left with {', '.join(leaks)}", pytrace=False)


@pytest.fixture(autouse=True)
def config_of_the_test():
    with unchanged_config():
        yield


@pytest.fixture(autouse=True, scope="module")
def config_of_the_module():
    with unchanged_config():
        yield
