"""Which workers a gang gets, and what else runs on them."""

import asyncio
import re
import warnings
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import dask
import pytest
from clusters import addresses, start_cluster, until, until_async, with_async_client
from distributed import Client, Event, Scheduler, Security, Worker, wait
from distributed.comm import get_address_host
from distributed.core import Status
from leases import is_empty, where

from dask_gang import InfeasibleError, MultiLock, reserve, status, submit_gang

LOCAL = {"dashboard_address": "127.0.0.1:0"}


@asynccontextmanager
async def hosts(*workers, **options):
    """A cluster from (last byte of the loopback address, resources) of each worker."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        scheduler = await enter(Scheduler(host="127.0.0.1", port=0, **LOCAL, **options))

        async def add(host, resources=None):
            options = {"host": f"127.0.0.{host}", "nthreads": 1, "resources": resources}
            return await enter(Worker(scheduler.address, **options, **LOCAL))

        for worker in workers:
            await add(*worker)
        async with Client(scheduler.address, asynchronous=True):
            yield scheduler, add


async def hosts_of(size, **options):
    async with reserve(size, fail_fast=True, **options) as gang:
        counts = Counter(get_address_host(worker)[-1] for worker in await gang.run(where))
    return sorted(counts.values())


def test_a_strategy_goes_by_the_workers_hosts():
    async def main():
        async with hosts((1,), (2,), (2,)):
            assert await hosts_of(2, strategy="pack") == [2]
            assert await hosts_of(2, strategy="spread") == [1, 1]
            with pytest.raises(InfeasibleError, match="different hosts"):
                await hosts_of(3, strategy="strict_spread")

    asyncio.run(main())


def test_resources_and_a_request_that_waits_for_workers():
    async def main():
        async with hosts((1, {"GPU": 1}), (1,), (1, {"GPU": 2})) as (scheduler, add):
            gpus = {a for a, worker in scheduler.workers.items() if worker.resources}
            assert set(await submit_gang(where, resources={"GPU": 1})) == gpus
            with pytest.raises(ValueError, match=r"'gpu'.*offer: GPU=1, GPU=2"):
                await reserve(1, resources={"gpu": 1}).acquire()
            with pytest.raises(InfeasibleError, match="chosen workers have 2"):
                await reserve(workers=scheduler.workers, resources={"GPU": 1}).acquire()

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                large = submit_gang(where, size=4, resources={"GPU": 1})
                await until_async(lambda: caught)
                reason = (await status()).waiters[0].reason
                assert re.search(r"4 workers .*GPU=1.* 2$", reason)
                for _ in range(12):  # More than it could be passed, if it counted.
                    await submit_gang(where, size=3)
                gpus |= {(await add(1, {"GPU": 1})).address for _ in range(2)}
                assert set(await large) == gpus
            assert [reason in str(w.message) for w in caught if w.category is UserWarning] == [True]

    asyncio.run(main())


@with_async_client(2)
async def test_paused_worker_is_not_granted(client):
    paused, running = client.cluster.workers.values()
    paused.status = Status.paused
    await until_async(lambda: len(client.cluster.scheduler.running) == 1)
    for _ in range(3):
        assert await submit_gang(where, size=1) == [running.address]
    both = submit_gang(where, size=2, fail_fast=True)

    async def waiters():
        return (await status()).waiters

    assert "is paused" in (await until_async(waiters))[0].reason
    paused.status = Status.running
    assert len(await both) == 2


@pytest.mark.parametrize("saturation", [1.1, "inf"])
def test_exclusive_keeps_ordinary_tasks_off(saturation):
    def slow(i):
        return Event("go").wait() and where()

    with (
        dask.config.set({"distributed.scheduler.worker-saturation": saturation}),
        start_cluster(3) as cluster,
        Client(cluster) as client,
    ):
        member = addresses(client)[0]
        near = client.scatter(0, workers=[member])
        gang = reserve(workers=[member], exclusive=True).acquire()
        tasks = client.map(slow, range(60))
        tasks += [client.submit(where, near), client.submit(where, "alone")]
        tasks += [client.submit(where, "loose", workers=[member], allow_other_workers=True)]
        pinned = client.submit(where, "pinned", workers=[member])
        until(lambda: pinned.key in cluster.scheduler.tasks)
        for _ in range(3):
            client.run_on_scheduler(lambda dask_scheduler: steal(dask_scheduler))
        with gang.use():
            assert client.submit(where, "own").result() == member
        Event("go").set()
        assert member not in client.gather(tasks)
        assert not pinned.done()
        gang.release()
        assert pinned.result() == member
        assert member in client.gather(client.map(where, range(100)))
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.validate_state())


def steal(scheduler):
    scheduler.extensions["stealing"].balance()


def test_exclusive_gang_of_all_workers_runs_what_it_depends_on(client):
    gang = reserve(exclusive=True).acquire()
    inputs = client.map(abs, range(-50, 0))
    argument, unrelated = client.submit(abs, -100), client.submit(abs, -200)
    lazy = dask.delayed(abs)(-300)
    known = client.compute(lazy)
    parent = client.submit(lambda: dask.delayed(abs)(-400).compute())
    with gang.use():
        assert client.submit(sum, inputs).result() == 1275
        assert gang.run(lambda rank, x: x, argument) == [100] * 4
        assert lazy.compute() == 300, "its key was known already"
        assert gang.run(lambda rank, x: x, parent) == [400] * 4
    assert not unrelated.done() and known.result()
    assert "1 other task cannot start" in status().holders[0].reason
    gang.release()
    assert unrelated.result() == 200
    wait(inputs)


def test_exclusive_gang_recomputes_a_lost_partition(client):
    outsider, *members = addresses(client)
    part = client.submit(abs, -5, workers=[outsider], allow_other_workers=True)
    with reserve(workers=members, data=[part], exclusive=True) as gang:
        client.sync(client.scheduler.unregister, address=outsider, stimulus_id="evict")
        assert gang.run(lambda rank: rank.allreduce(sum(rank.parts))) == [5] * 3


def test_adaptive_cluster_grows_keeps_members_and_shrinks():
    with start_cluster(0) as cluster, Client(cluster) as client:
        adaptive = cluster.adapt(minimum=0, maximum=4, interval="20ms", wait_count=2)
        with reserve(3) as gang:
            assert client.sync(client.scheduler.workers_to_close, n=3) == ()
            assert client.sync(adaptive.target) == 3
            for _ in range(5):
                client.sync(adaptive.adapt)
            assert gang.run(where) == gang.workers
            locked = MultiLock(gang.workers[0])
            locked.acquire()
        assert len(submit_gang(where, size=3).result()) == 3, "it grows past the locked one"
        locked.release()
        until(lambda: not cluster.scheduler.workers)


@with_async_client(2)
async def test_worker_that_is_named_for_scaling_down_is_not_granted(client):
    await submit_gang(where)
    hub = client.cluster.scheduler.plugins["dask-gang"]
    (doomed,) = hub.scheduler.handlers["workers_to_close"](n=1)
    assert not hub.is_usable(doomed)
    assert doomed in await submit_gang(where, size=2), "it is back if nobody retires it"


@pytest.mark.slow
def test_running_ranks_are_activity_for_the_idle_timeout():
    async def main():
        async with hosts((1,), idle_timeout="1000s") as (scheduler, _):
            running = submit_gang(lambda rank: Event("running").set() or Event("stop").wait())
            await Event("running").wait()
            scheduler.idle_timeout = 1
            checks = []
            check = scheduler.periodic_callbacks["idle-timeout"]
            check.callback = lambda: checks.append(scheduler.check_idle())
            await until_async(lambda: len(checks) > 10 or scheduler.status != Status.running)
            assert scheduler.status == Status.running
            await Event("stop").set()
            await running
            await scheduler.finished()

    asyncio.run(main())


@pytest.mark.slow
def test_tls_and_no_new_ports():
    import numpy as np
    import psutil

    def ports(rank=None):
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return sorted(c.laddr.port for c in listening)

    def work(rank):
        return float(rank.allreduce(np.ones(100_000)).sum()), ports()

    options = {"protocol": "tls://", "security": Security.temporary(), "processes": True}
    with start_cluster(2, **options) as cluster, Client(cluster) as client:
        before, own = client.run(ports), ports()
        with reserve(2) as gang, MultiLock("a"):
            assert all(worker.startswith("tls://") for worker in gang.workers)
            assert gang.run(work) == [(200_000, before[worker]) for worker in gang.workers]
        assert ports() == own and is_empty()
