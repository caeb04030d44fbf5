"""`task` and `spawn` in direct calls, without a cluster."""

import asyncio
import threading

import dask
import pytest
from clusters import until
from trees import async_tree, tree

from dask_gang import spawn, task


def test_direct_calls_need_no_cluster_and_leave_no_thread():
    before = set(threading.enumerate())
    assert tree(6) == 64
    assert asyncio.run(async_tree(6)) == 64
    assert dask.delayed(tree)(3).compute(scheduler="sync") == 8

    async def as_in_a_notebook():
        return tree(3)

    assert asyncio.run(as_in_a_notebook()) == 8
    until(lambda: not any("carrier" in t.name for t in set(threading.enumerate()) - before))


def test_methods():
    class Counter:
        @task
        def count(self, n):
            return 0 if n == 0 else 1 + spawn(self.count, n - 1).result()

    assert Counter().count(3) == 3


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: task(3), TypeError, "callable"),
        (lambda: task(lambda: (yield)), TypeError, "generator"),
        (lambda: task(keep_resources="yes"), TypeError, "keep_resources"),
        (lambda: spawn(3), TypeError, "callable"),
        (lambda: spawn.options(resources={"GPU": 0}), ValueError, "above zero"),
        (lambda: spawn.options(priority="high"), TypeError, "priority"),
        (lambda: spawn.options(workers=[]), ValueError, "at least one"),
        (lambda: spawn.options(workers=1.5), TypeError, "workers"),
        (lambda: spawn.options(allow_other_workers=True), ValueError, "needs workers"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
