"""The rules of ``dask gang check``, and the refusal of another Python's bytecode."""

import itertools
import pickle

import pytest

from dask_gang import GangError
from dask_gang._cli.check import compare_versions
from dask_gang._runtime import pythons
from dask_gang._trainers.ports import routes_among
from dask_gang._values import payload


@pytest.mark.parametrize("count", [0, 1, 2, 3, 9])
def test_few_workers_try_every_route(count):
    workers = [f"w{n}" for n in range(count)]
    assert sorted(routes_among(workers, 8)) == sorted(itertools.permutations(workers, 2))


def test_many_workers_each_call_and_are_called_a_few_times():
    workers = [f"w{n}" for n in range(100)]
    routes = routes_among(workers, 4)
    assert len(set(routes)) == 400 and all(source != target for source, target in routes)
    assert sorted(target for _, target in routes) == sorted(workers * 4)


def test_only_the_minor_version_of_python_counts():
    one = {"python": "3.12.1.final.0", "dask": "2025.1.0", "distributed": "2025.1.0"}
    assert not compare_versions({"a": one, "b": {**one, "python": "3.12.9.final.0"}}).faults
    other = {**one, "python": "3.13.0.final.0", "dask": "2025.2.0"}
    python, dask = compare_versions({"a": one, "b": other}).faults
    assert "3.12 on a; 3.13 on b" in python and "2025.2.0 on b" in dask


def test_only_bytecode_is_bound_to_its_python(monkeypatch):
    own = pythons.VERSION
    with monkeypatch.context() as patch:
        patch.setattr(pythons, "VERSION", "3.99")
        by_value, by_name = payload.dump(lambda: 1, "it"), payload.dump(itertools.chain, "it")
        assert pickle.loads(by_value)() == 1
    assert pickle.loads(by_name) is itertools.chain
    with pytest.raises(GangError, match=rf"Python 3.99 .*Python {own}"):
        pickle.loads(by_value)
