"""Pools on workers that die, join, fail to build, retire and belong to gangs."""

import asyncio
import itertools
import os
import signal
import threading
import time

import dask
import pytest
from clusters import PATIENCE, addresses, start_cluster, until, until_async, with_async_client
from distributed import Client, Event, get_client, get_worker

from dask_gang import GangError, InfeasibleError, LeaseLostError, Pool, WorkerLostError, reserve
from dask_gang._hosting.scheduler import HostingService

refusing = threading.Event()


@pytest.fixture(autouse=True)
def patient():
    refusing.clear()
    with dask.config.set({"gang.pool.worker-timeout": PATIENCE}):
        yield


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Mortal:
    def __init__(self):
        if refusing.is_set():
            raise KeyError("no device")

    def where(self, _=None):
        return get_worker().address

    def hold(self, _=None):
        Event("entered").set()
        Event("leave").wait()
        return self.where()

    def run(self, function):
        return function()

    def attempt(self, item):
        """Item 0 kills its worker. All leave a mark for each attempt."""
        n, folder = item
        (folder / f"{n}-{time.monotonic_ns()}").touch()
        if n == 0:
            die()
        return n


def report(client):
    return client.cluster.scheduler.plugins["dask-gang"].report()["pools"]


def test_a_killed_actor_is_rebuilt_and_its_items_are_retried(process_client):
    client = process_client
    pids = client.run(os.getpid)
    victim = min(pids)
    with Pool(Mortal) as pool:
        futures = [pool.submit("hold") for _ in range(20)]
        until(lambda: report(client)[0]["in_flight"] == 4)
        os.kill(pids[victim], signal.SIGKILL)
        until(lambda: victim not in report(client)[0]["actors"] and "2 actors" in repr(pool))
        Event("leave").set()
        assert victim not in {future.result(PATIENCE) for future in futures}
        assert sorted(set(pool.map("where", range(4)))) == addresses(client)


@pytest.mark.slow
def test_an_item_that_kills_workers_uses_up_only_its_own_retries(tmp_path):
    with (
        start_cluster(1, processes=True) as cluster,
        Client(cluster),
        Pool(Mortal, buffer=4, retries=1) as pool,
    ):
        items = [(n, tmp_path) for n in range(6)]
        poison, *others = pool.map("attempt", items, return_exceptions=True)
    assert others == [1, 2, 3, 4, 5]
    assert isinstance(poison, WorkerLostError) and "tcp://127.0.0.1" in str(poison)
    assert "2 lost actors, and retries=1" in str(poison)
    assert len(list(tmp_path.glob("0-*"))) == 2


def test_a_failing_constructor_is_an_error(client):
    refusing.set()
    with pytest.raises(KeyError, match="no device") as caught:
        Pool(Mortal)
    assert "constructor of Pool(Mortal) on worker tcp://" in caught.value.__notes__[0]
    until(lambda: not report(client))


@pytest.mark.slow
def test_a_constructor_that_kills_its_worker_is_an_error(process_client):
    with pytest.raises(WorkerLostError, match="while the constructor ran"):
        Pool(die)


@with_async_client(1)
async def test_a_constructor_that_fails_later_costs_only_that_worker(client):
    (first,) = client.cluster.workers.values()
    async with Pool(Mortal) as pool:
        refusing.set()
        client.cluster.scale(2)
        await client.cluster
        await until_async(lambda: pool._supervisor.last_failure)
        assert set(await pool.map("where", range(10))) == {first.address}
        await first.close()
        with pytest.raises(KeyError, match="no device"):
            await pool.submit("where")


@with_async_client(1)
async def test_a_pool_with_nobody_left_fails_its_items_and_can_recover(client):
    with dask.config.set({"gang.pool.worker-timeout": "100ms"}):
        pool = await Pool(Mortal)
    (address,) = client.cluster.scheduler.workers
    futures = [pool.submit("hold") for _ in range(5)]
    await Event("entered").wait()
    await client.cluster.scheduler.remove_worker(address, stimulus_id="test")
    for future in futures:
        with pytest.raises(WorkerLostError, match=rf"has no actors.*worker-timeout.*{address}"):
            await future
    await Event("leave").set()
    client.cluster.scale(2)
    await client.cluster
    await until_async(lambda: "0 actors" not in repr(pool))
    assert await pool.submit("where") != address
    await pool.close()


@with_async_client(0)
async def test_workers_that_join_are_taken_in_up_to_the_size(client):
    async with Pool(Mortal) as every, Pool(Mortal, size=2) as two:
        early = every.submit("where")
        await until_async(lambda: "waits for a worker to join" in str(report(client)))
        client.cluster.scale(3)
        await client.cluster
        await early
        await until_async(lambda: "3 actors" in repr(every) and "2 actors" in repr(two))
        assert len(set(await every.map("where", range(9)))) == 3
        assert len(set(await two.map("where", range(9)))) == 2


@with_async_client(1)
async def test_a_waiting_iterator_feeds_workers_that_join(client):
    async with Pool(Mortal, buffer=1) as pool:
        waiting = asyncio.ensure_future(anext(pool.imap_unordered("hold", itertools.count())))
        client.cluster.scale(4)
        await client.cluster
        await until_async(lambda: "4 in flight" in repr(pool))
        await Event("leave").set()
        await waiting


@with_async_client(0)
async def test_the_backlog_scales_an_adaptive_cluster_up_and_idleness_down(client):
    scheduler = client.cluster.scheduler
    client.cluster.adapt(minimum=0, maximum=3, interval="20ms", wait_count=2)
    await until_async(lambda: client.cluster._adaptive.periodic_callback.is_running())
    async with Pool(Mortal, retries=0) as pool:
        futures = [pool.submit("hold") for _ in range(20)]
        await until_async(lambda: "3 actors" in repr(pool))
        await Event("leave").set()
        assert len(set(await asyncio.gather(*futures))) == 3
        await until_async(lambda: not scheduler.workers)
        assert await pool.submit("where")


@with_async_client(0)
async def test_an_adaptive_cluster_gets_longer_to_find_a_worker(client):
    settings = {"gang.pool.worker-timeout": "10ms", "gang.pool.adaptive-timeout": "200ms"}
    with dask.config.set(settings):
        pool = await Pool(Mortal)
    await client.scheduler.adaptive_target()
    with pytest.raises(WorkerLostError, match=r"0\.2 s \(gang\.pool\.adaptive-timeout\)"):
        await pool.submit("where")


@with_async_client(2)
async def test_a_pool_of_a_size_keeps_its_workers(client):
    scheduler = client.cluster.scheduler
    async with Pool(Mortal, size=1) as pool:
        (address,) = await until_async(lambda: report(client)[0]["actors"])
        assert scheduler.adaptive_target() == 1
        assert address not in scheduler.workers_to_close(n=2)
        await client.retire_workers([address])
        assert await pool.submit("where") != address


@pytest.mark.parametrize("retired", [False, True])
def test_no_item_starts_on_a_worker_that_is_about_to_be_retired(retired):
    @with_async_client(1)
    async def run(client):
        cluster = client.cluster
        async with Pool(Mortal, retries=0) as pool:
            hub = cluster.scheduler.plugins["dask-gang"]
            (address,) = cluster.scheduler.workers
            hub._set_aside(address)
            hub.surplus[address].cancel()  # So that the moment lasts.
            future = pool.submit("hold")
            await until_async(hub.service(HostingService).needed_workers)
            if retired:
                await client.retire_workers([address])
                cluster.scale(2)
                await cluster
            else:
                hub._set_aside(address)
            await Event("leave").set()
            assert (await asyncio.wait_for(future, PATIENCE) != address) == retired

    run()


@with_async_client(1, scheduler_kwargs={"idle_timeout": "1h"})
async def test_running_calls_count_as_activity(client):
    scheduler = client.cluster.scheduler
    async with Pool(Mortal) as pool:
        held = pool.submit("hold")
        await Event("entered").wait()
        for _ in range(3):
            scheduler.idle_since = 1e18
            await until_async(lambda: scheduler.idle_since is None)
        await Event("leave").set()
        await held
        await until_async(lambda: time.time() - (scheduler.idle_since or time.time()) > 0.5)


@pytest.mark.slow
def test_a_restart_ends_the_pool(process_client):
    with Pool(Mortal) as pool:
        future = pool.submit("run", lambda: time.sleep(PATIENCE))
        process_client.restart()
        assert "restarted" in str(future.exception(PATIENCE))
        with pytest.raises(GangError, match="restarted"):
            pool.submit("where")


def test_inside_reserve_it_uses_the_members(client):
    def submit_from_the_actor():
        futures = get_client().map(lambda _: get_worker().address, range(20))
        return set(get_client().gather(futures))

    with reserve(2) as gang:
        pool = Pool(Mortal)
        assert set(pool.map("where", range(20))) == set(gang.workers)
        assert pool.submit("run", submit_from_the_actor).result() <= set(gang.workers)
        ranks = pool.submit("run", lambda: gang.run(lambda rank: rank.index))
        assert ranks.result(PATIENCE) == [0, 1]
        with pytest.raises(InfeasibleError, match=r"size=3.* 2 members"):
            Pool(Mortal, size=3)
    until(lambda: not report(client))
    with pytest.raises(LeaseLostError, match="was released"):
        pool.submit("where").result(PATIENCE)


def test_a_running_call_keeps_its_worker_from_the_next_gang(client):
    with reserve(1) as gang:
        pool = Pool(Mortal)
        future = pool.submit("hold")
        Event("entered").wait()
    assert isinstance(future.exception(PATIENCE), LeaseLostError)
    with pytest.raises(TimeoutError, match=r"call .*actor of Pool"):
        reserve(workers=gang.workers, timeout="100ms").acquire()
    Event("leave").set()
    reserve(workers=gang.workers, timeout=PATIENCE).acquire().release()


def test_a_gangs_pool_fails_with_a_member(client):
    with pytest.raises(GangError), reserve(2) as gang, Pool(Mortal) as pool:
        futures = [pool.submit("hold") for _ in range(10)]
        client.sync(client.cluster.scheduler.remove_worker, gang.workers[0], stimulus_id="test")
        errors = [future.exception(PATIENCE) for future in futures]
        Event("leave").set()
    assert all(isinstance(error, WorkerLostError) for error in errors)


def test_a_pool_keeps_off_the_members_of_an_exclusive_gang(client):
    everyone = set(addresses(client))
    with Pool(Mortal) as earlier:
        gang = reserve(3, exclusive=True).acquire()
        with Pool(Mortal) as later:
            assert "1 actor," in repr(later)
            for pool in (earlier, later):
                assert set(pool.map("where", range(20))) == everyone - set(gang.workers)
            gang.release()
            for pool in (earlier, later):
                until(lambda pool=pool: set(pool.map("where", range(8))) == everyone)


def test_items_wait_for_an_exclusive_gang_unless_they_are_submitted_in_its_block(client):
    with Pool(Mortal) as earlier:
        gang = reserve(exclusive=True).acquire()
        with dask.config.set({"gang.pool.worker-timeout": 0}), Pool(Mortal) as later:
            futures = [earlier.submit("where"), later.submit("where")]
            reasons = ["waits for an exclusive gang to end"] * 2
            until(lambda: [pool["reason"] for pool in report(client)] == reasons)
            with gang.use():
                assert earlier.submit("where").result(PATIENCE) in gang.workers
            assert not futures[1].done()
            gang.release()
            assert all(future.result(PATIENCE) for future in futures)
