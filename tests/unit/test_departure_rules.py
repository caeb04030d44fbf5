"""The pure rules for workers that end: whom a gang prefers, its group, and wasted lifetimes."""

import math

import dask
import pytest

from dask_gang._errors import LifetimeError, PreemptedError
from dask_gang._gangs.placement import ByHost
from dask_gang._jobs.life import MOST_WASTED_LIFETIMES, Headway
from dask_gang._leases.allocator import Allocator
from dask_gang._runtime import settings

LEFT = {"a:1": 100, "a:2": 1000, "b:1": 990, "b:2": 950, "c:1": math.inf}


@pytest.mark.parametrize(
    ("strategy", "count", "expected"),
    [
        ("pack", 1, {"c:1"}),
        ("pack", 2, {"b:1", "b:2"}),
        ("pack", 4, {"a:2", "b:1", "b:2", "c:1"}),
        ("strict_pack", 2, {"b:1", "b:2"}),
        ("strict_spread", 3, {"a:2", "b:1", "c:1"}),
    ],
)
def test_the_longest_lived_workers_are_chosen(strategy, count, expected):
    placement = ByHost(strategy, {}, time_left=LEFT.get)
    assert set(placement.choose(list(LEFT), count, ())) == expected


def test_a_waiter_keeps_its_place_in_another_group():
    allocator = Allocator(None, 0, None)
    allocator.set_group("any", [])
    for id in ("first", "second"):
        allocator.request(id, (), 1, group="any")
    allocator.set_group("lasting", [])
    assert allocator.regroup("first", "lasting") == []
    assert allocator.waiters() == ["first", "second"]
    assert [one.id for one in allocator.set_group("any", ["brief"])] == ["second"]
    assert [one.id for one in allocator.set_group("lasting", ["long"])] == ["first"]


def test_only_lifetimes_without_a_checkpoint_add_up_to_a_failure():
    headway, wasted = Headway(), LifetimeError("it had to move")
    for checkpoints in (0, 1):
        assert not headway.is_hopeless(PreemptedError(), checkpoints)
        for _ in range(MOST_WASTED_LIFETIMES):
            assert not headway.is_hopeless(wasted, checkpoints)
        assert headway.is_hopeless(wasted, checkpoints)
    assert not any(headway.is_hopeless(wasted, checkpoints) for checkpoints in range(2, 20))


def test_the_jobs_folder_takes_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    for folder in ("$SCRATCH/jobs", "${SCRATCH}/jobs"):
        with dask.config.set({"gang.jobs.folder": folder}):
            assert settings.JOBS_FOLDER.get() == str(tmp_path / "jobs")
