"""Dask as it is deployed: batch jobs, reapers, blocked handlers, actors and several clusters."""

import asyncio
import sys

import distributed
import pytest
from clusters import PATIENCE, addresses, start_cluster, until, until_async, with_async_client
from distributed import Client, Event, Scheduler, SpecCluster, Worker, get_client, worker_client
from distributed.deploy.spec import ProcessInterface
from leases import is_empty, where

from dask_gang import (
    GangError,
    GangPlugin,
    LeaseLostError,
    MultiLock,
    Pool,
    WorkerLostError,
    reserve,
    status,
)
from dask_gang._runtime.imports import after_import

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


async def has_waiters():
    return (await status()).waiters


class Job(ProcessInterface):
    """Two workers that start and stop together, as with dask-jobqueue's ``processes=2``."""

    arrived = "01"

    def __init__(self, scheduler, name):
        super().__init__()
        names = [f"{name}-{i}" for i in self.arrived]
        self.workers = [Worker(scheduler, name=name, nthreads=1, **LOOPBACK) for name in names]

    async def start(self):
        await asyncio.gather(*self.workers)
        await super().start()

    async def close(self):
        await asyncio.gather(*(worker.close() for worker in self.workers))
        await super().close()


class SlowJob(Job):
    """Its second worker has yet to arrive."""

    arrived = "0"


def job_cluster(cls):
    scheduler = {"cls": Scheduler, "options": {"dashboard": False, **LOOPBACK}}
    job = {"cls": cls, "options": {}, "group": ["-0", "-1"]}
    return SpecCluster(scheduler=scheduler, worker=job, asynchronous=True)


def test_adaptive_cluster_keeps_the_whole_job_of_a_member():
    async def main():
        async with job_cluster(Job) as cluster, Client(cluster, asynchronous=True) as client:
            cluster.scale(2)
            await client.wait_for_workers(4)
            adaptive = cluster.adapt(maximum=8, interval="1h", wait_count=1)
            async with reserve(workers=["0-0"]) as gang:
                hub = cluster.scheduler.plugins["dask-gang"]
                assert len(await client.scheduler.workers_to_close(n=1)) == 1
                assert {hub.scheduler.workers[a].name for a in hub.surplus} == {"1-0", "1-1"}
                await adaptive.adapt()
                assert cluster.plan == {"0-0", "0-1"}
                assert await gang.run(where) == gang.workers
            waiting = asyncio.ensure_future(reserve(3).acquire())
            await until_async(has_waiters)
            assert await adaptive.target() == 4, "half a job would be cancelled while it is queued"
            waiting.cancel()

    asyncio.run(main())


def test_adaptive_cluster_does_not_cancel_a_members_sibling_that_is_late():
    async def main():
        async with job_cluster(SlowJob) as cluster, Client(cluster, asynchronous=True) as client:
            cluster.scale(2)
            await client.wait_for_workers(2)
            adaptive = cluster.adapt(maximum=8, interval="1h", wait_count=1)
            async with reserve(workers=["0-0"]) as gang:
                await adaptive.adapt()
                assert await gang.run(where) == gang.workers and "0-0" in cluster.plan

    asyncio.run(main())


@with_async_client(4)
async def test_worker_key_says_which_workers_go_together(client):
    scheduler = client.cluster.scheduler
    adaptive = client.cluster.adapt(minimum=4, interval="1h", worker_key=pair)
    async with reserve(workers=[0]):
        assert sorted(await adaptive.workers_to_close(target=0)) == [2, 3]
        assert len(scheduler.workers_to_close(n=4)) == 3


def pair(worker):
    return worker.name // 2


@with_async_client(1)
async def test_check_idle_sees_ranks_without_an_idle_timeout(client):
    scheduler = client.cluster.scheduler
    async with reserve(1) as gang:
        await until_async(scheduler.check_idle)
        run = asyncio.ensure_future(gang.run(lambda rank: Event("in").set() or Event("out").wait()))
        await Event("in").wait()
        for _ in range(3):
            assert scheduler.check_idle() is None and await client.scheduler.check_idle() is None
        await Event("out").set()
        await run
        await until_async(scheduler.check_idle)


@with_async_client(1)
async def test_resources_that_are_declared_later_start_a_gang(client):
    (worker,) = client.cluster.workers.values()
    await client.register_plugin(GangPlugin())
    hub = client.cluster.scheduler.plugins["dask-gang"]
    await until_async(lambda: hub.workers)
    waiting = asyncio.ensure_future(reserve(1, resources={"GPU": 1}, timeout=PATIENCE).acquire())
    await until_async(has_waiters)
    await worker.set_resources(GPU=1)
    await (await waiting).release()
    await worker.set_resources(GPU=0)
    with pytest.raises(GangError, match="the cluster has 0"):
        await reserve(1, resources={"GPU": 1}, fail_fast=True).acquire()


@pytest.mark.parametrize(
    ("preload", "blocked", "refusal"),
    [
        (["dask_gang"], ["register_scheduler_plugin", "register_worker_plugin", "broadcast"], None),
        ([], ["register_scheduler_plugin"], "--preload dask_gang"),
        ([], ["gang_channel"], "gang_channel.*disallowed"),
    ],
)
def test_blocked_handlers(preload, blocked, refusal):
    async def use():
        async with reserve(1) as gang:
            assert await gang.run(where) == gang.workers

    @with_async_client(1, scheduler_kwargs={"preload": preload, "blocked_handlers": blocked})
    async def main(client):
        if refusal is None:
            return await use()
        with pytest.raises(GangError, match=refusal):
            await use()

    main()


class Audited(distributed.MultiLock):
    def __init__(self, names):
        super().__init__(names)
        self.calls = []

    def acquire(self):
        self.calls.append("acquire")
        return super().acquire(timeout=PATIENCE)

    def release(self):
        self.calls.append("release")
        assert self._locked
        return super().release()


def test_stock_lock_keeps_its_subclasses_its_id_and_its_arguments(client):
    with reserve(1) as gang:
        turn = Audited(gang.workers)
        with turn:
            assert turn.locked() and [entry.kind for entry in status().holders] == ["gang", "turn"]
            future = client.submit(int)
            future.result()
            assert "gang-turn" in client.cluster.scheduler.tasks[future.key].annotations
        assert turn.calls == ["acquire", "release"] and not turn.locked()

    lock = Audited(["a"])
    with pytest.raises(ZeroDivisionError), lock:
        assert status().holders[0].owner is not None
        raise ZeroDivisionError
    lock.acquire()
    lock.release()
    assert lock.calls == ["acquire", "release"] * 2 and is_empty()

    lock = distributed.MultiLock(["a", "b"])
    assert lock.acquire(num_locks=0) and sorted(status().holders[0].names) == ["a", "b"]
    assert not distributed.MultiLock(["a"]).acquire(timeout=0)
    client.sync(client.scheduler.multi_lock_release, id=lock.id)
    assert is_empty()
    until(lambda: not lock.locked())
    with pytest.raises(LeaseLostError, match="by its id"):
        lock.release()


@with_async_client(1)
async def test_subclass_of_the_stock_lock_with_an_asynchronous_client(client):
    async with reserve(1) as gang:
        async with (lock := Audited(gang.workers)):
            assert lock.locked()
        assert lock.calls == ["acquire", "release"] and len((await status()).holders) == 1


class Driver:
    def places(self):
        with worker_client() as client:
            return set(client.gather(client.map(where, range(12), pure=False)))

    async def places_async(self):
        client = get_client()
        return set(await asyncio.gather(*client.map(where, range(12), pure=False)))

    def gang_size(self):
        with reserve() as gang:
            return len(gang.workers)


def test_dask_actor_is_in_its_gang_for_as_long_as_that_lasts(client):
    with pytest.raises(ZeroDivisionError), reserve(3):
        with reserve(1, exclusive=True) as inner:
            driver = client.submit(Driver, actor=True).result()
            assert driver.places().result() == driver.places_async().result() == set(inner.workers)
        assert driver.gang_size().result(PATIENCE) == 3
        raise ZeroDivisionError
    assert driver.gang_size().result(PATIENCE) == 4


class Place:
    where = staticmethod(where)


def test_gangs_on_two_clusters_nest(client):
    def places(client):
        return set(client.gather(client.map(where, range(12), pure=False)))

    with start_cluster(2) as cluster, Client(cluster, set_as_default=False) as other:
        with reserve(2, client=client) as here, reserve(1, client=other) as there:
            assert places(client) <= set(here.workers) and places(other) == set(there.workers)
            with distributed.MultiLock(here.workers, client):
                assert [entry.kind for entry in status(client).holders] == ["gang", "turn"]
                assert places(other) == set(there.workers)
            with MultiLock("a", other), reserve(client=client, timeout=PATIENCE) as inner:
                assert inner.workers == here.workers == inner.run(where)
                assert there.run(where) == there.workers
            with Pool(Place, client=client) as pool:
                assert set(pool.map("where", range(8))) <= set(here.workers)
        with reserve(1, client=client), Pool(Place, client=other) as pool:
            assert pool.submit("where").result(PATIENCE) in addresses(other)
        assert not status(client).holders and not status(other).holders


def test_import_hook_runs_before_the_importer_goes_on(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    with after_import("late_module", lambda: seen.append(sys.modules["late_module"].value)):
        import late_module
    del sys.modules["late_module"]
    assert seen == [1] and sys.meta_path == finders
    assert type(late_module.__loader__).__name__ == "SourceFileLoader"


@with_async_client(2)
async def test_pinned_task_fails_if_it_is_needed_again_after_its_member_left(client):
    scheduler = client.cluster.scheduler
    first, second = scheduler.workers
    gang = await reserve(workers=[first]).acquire()
    with gang.use():
        pinned = client.submit(abs, -1, workers=[first])
    await pinned
    await client.retire_workers([first], close_workers=True)
    assert await pinned == 1, "the result has moved to the other worker"
    await scheduler.remove_worker(second, stimulus_id="evict")
    await until_async(lambda: pinned.status == "error")
    with pytest.raises(WorkerLostError, match=first):
        await pinned
