"""Random trees that fail, cancel, time out and move at once, with very frequent thread switches."""

import asyncio
import random
import sys
import threading

import dask
import pytest
from cases import slow
from clusters import start_cluster, until
from distributed import Client, get_client, get_worker

from dask_gang import GangPlugin, gather, spawn, task
from dask_gang._channel.worker import agent_of
from dask_gang._tasks.worker import TaskRuntime


def plan(seed, depth):
    """What a node does with each child, and the child's seed."""
    rng = random.Random(seed)
    actions = ["join"] * 8 + ["cancel", "drop", "fail", "timeout", "pin", "chain", "resource"]
    return [(rng.choice(actions), rng.random()) for _ in range(rng.randint(1, 4) if depth else 0)]


def expected(seed, depth):
    counted = [s for action, s in plan(seed, depth) if action not in ("cancel", "drop", "fail")]
    return 1 + sum(expected(s, depth - 1) for s in counted)


def fail_above(seed, depth):
    return gather([spawn(node, seed, depth), spawn(int, "not a number")])


def start_children(seed, depth):
    handles = []
    for action, s in plan(seed, depth):
        function = node if s < 0.5 else async_node
        if action == "fail":
            assert isinstance(spawn(fail_above, s, depth - 1).exception(), ValueError)
        elif action == "pin":
            handles.append(spawn(function, s, depth - 1, threading.Lock()))
        elif action == "resource" and depth < 3:
            handles.append(spawn.options(resources={"R": 1})(function, s, depth - 1))
        else:
            child = spawn(function, s, depth - 1)
            if action in ("cancel", "timeout"):
                try:
                    child.result(s / 200)
                except TimeoutError:
                    assert action == "timeout" or child.cancel() or child.done()
            if action not in ("cancel", "drop"):
                handles.append(spawn(int, child) if action == "chain" else child)
    if seed < 0.02:
        handles.append(get_client().submit(int, pure=False))
    return handles


@task
def node(seed, depth, unpicklable=None):
    worker = get_worker()
    total = 1 + sum(gather(start_children(seed, depth)))
    assert get_worker() is worker
    return total


@task
async def async_node(seed, depth, unpicklable=None):
    await asyncio.sleep(seed / 1000)
    return 1 + sum(await asyncio.gather(*start_children(seed, depth)))


@pytest.mark.parametrize("trees", [2, slow(12)])
@pytest.mark.parametrize("nthreads", [1, 3])
def test_answers_are_right_and_nothing_is_left(nthreads, trees):
    interval = sys.getswitchinterval()
    with (
        dask.config.set({"distributed.worker.profile.enabled": True}),  # It samples their frames.
        start_cluster(3, threads_per_worker=nthreads, resources={"R": 1}) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(GangPlugin())
        sys.setswitchinterval(1e-5)
        try:
            roots = {random.Random(seed).random(): None for seed in range(trees)}
            futures = client.map(node, list(roots), depth=5)
            doomed = client.map(async_node, list(roots), depth=6)
            for root, future, other in zip(roots, futures, doomed, strict=True):
                assert future.result() == expected(root, 5)
                other.cancel()
        finally:
            sys.setswitchinterval(interval)
        client.cancel(futures)
        until(lambda: not cluster.scheduler.tasks)
        for worker in cluster.workers.values():
            engine = agent_of(worker).service(TaskRuntime).engine
            until(lambda: not engine.is_active() and not worker.state.tasks)  # noqa: B023
            assert engine.running == engine.backlog.size == 0
            assert worker.state.available_resources == {"R": 1}
        client.run(lambda dask_worker: dask_worker.validate_state())  # On the loop that changes it.
