"""Waiting tasks with libraries that keep settings for each thread, or wait in their own way."""

import asyncio
from contextlib import nullcontext

import joblib
import pytest
import sklearn
import torch
from clusters import single_slot

from dask_gang import gather, spawn, task


@pytest.fixture(scope="module")
def single():
    with single_slot() as client:
        yield client


def observe():
    product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
    return (
        product.requires_grad,
        product.is_inference(),
        product.dtype,
        sklearn.get_config()["assume_finite"],
        joblib.effective_n_jobs(None),
    )


BLOCKS = [
    nullcontext,
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    lambda: torch.autocast("cpu", dtype=torch.float16),
    lambda: sklearn.config_context(assume_finite=True),
    lambda: joblib.parallel_config("threading", n_jobs=3),
]


async def inside(outer, inner):
    with BLOCKS[outer](), BLOCKS[inner]():
        before = observe()
        await asyncio.sleep(0.01)
        child = await spawn(observe)
        after = observe()
    await asyncio.sleep(0.001)
    return before, after, child, observe()


def test_each_task_keeps_its_own_settings(single):
    pairs = [(outer, inner) for outer in range(len(BLOCKS)) for inner in range(len(BLOCKS))]
    seen = single.submit(task(lambda: gather([spawn(inside, *pair) for pair in pairs]))).result()
    default = observe()
    for (outer, inner), values in zip(pairs, seen, strict=True):
        with BLOCKS[outer](), BLOCKS[inner]():
            assert values == (observe(), observe(), default, default)


def test_joblib_on_the_dask_backend_gives_up_the_slot(single):
    @task
    def body():
        with joblib.parallel_config("dask", n_jobs=2):
            return joblib.Parallel()(joblib.delayed(abs)(-i) for i in range(20))

    both = single.submit(task(lambda: [body(), spawn(body).result()]))
    assert both.result(60) == [list(range(20))] * 2
