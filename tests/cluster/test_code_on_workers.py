"""Locks and gangs whose callers are tasks and ranks."""

import asyncio
import threading

import distributed
import pytest
from cases import slow
from clusters import module_client, start_cluster, until
from distributed import Client, get_client
from leases import is_empty, where

from dask_gang import LeaseLostError, MultiLock, Pool, gather, on_done, reserve, status, submit_gang

#: The workers are in this process, so their code shares these with the tests.
shared = {}


client = module_client(2)


async def for_a_lock(future):
    await MultiLock("taken").acquire()


async def for_two_locks(future):
    await asyncio.gather(MultiLock("taken").acquire(), MultiLock("taken").acquire())


async def for_gather(future):
    await gather([future])


async def for_a_result(future):
    future.result()


async def wait_or_fail(rank, wait):
    if rank.index:
        assert shared["waits"].wait(20)
        raise ArithmeticError
    future = get_client().get_dataset("never")
    shared["waits"].set()
    try:
        await wait(future)
    except Exception as error:
        shared["woken by"] = error
    # Cleaning up may still wait.
    async with MultiLock("free"):
        shared["cleaned up"].set()


@pytest.mark.parametrize("wait", [for_a_lock, for_two_locks, for_gather, for_a_result])
def test_an_async_rank_wakes_from_its_wait_when_its_run_fails(client, wait):
    shared.update({"waits": threading.Event(), "cleaned up": threading.Event(), "woken by": None})
    client.publish_dataset(never=client.submit(int, resources={"nobody has it": 1}), override=True)
    (lock := MultiLock("taken")).acquire()
    try:
        with pytest.raises(ArithmeticError):
            submit_gang(wait_or_fail, wait, size=2, timeout=5).result()
        assert shared["cleaned up"].wait(8)
        assert "ArithmeticError" in str(shared["woken by"])
        until(lambda: len(status().holders) == 1 and not status().waiters)
    finally:
        lock.release()


def run_until_cancelled(rank):
    shared["runs"].set()
    until(lambda: rank.cancelled)


def start_and_return(path):
    shared["future"] = submit_gang(run_until_cancelled, size=1, path=path, retries=2)
    assert shared["runs"].wait(20)


def test_a_run_ends_with_the_task_that_started_it(client, tmp_path):
    shared["runs"] = threading.Event()
    client.submit(start_and_return, tmp_path, key="starter").result()
    with pytest.raises(LeaseLostError, match="task 'starter', has ended"):
        shared["future"].result(8)
    until(is_empty)
    assert submit_gang(lambda rank: 1, size=1, path=tmp_path).result() == [1]


def use_cluster(address):
    with Client(address, set_as_default=False) as other:
        with MultiLock("a", other), distributed.MultiLock(["b"], other):
            with reserve(1, client=other) as gang:
                return gang.run(where), other.submit(where).result()


def test_code_on_a_worker_can_use_another_cluster(client):
    with start_cluster(1) as cluster:
        address, (worker,) = cluster.scheduler_address, cluster.scheduler.workers
        assert client.submit(use_cluster, address).result() == ([worker], worker)
        ranks = submit_gang(lambda rank: use_cluster(address), size=1)
        assert ranks.result() == [([worker], worker)]


class Place:
    def where(self):
        return where()


def use_pool(address):
    with Client(address, set_as_default=False) as other, Pool(Place, client=other) as pool:
        return pool.submit("where").result()


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_a_gang_does_not_count_on_another_cluster(client, isolation):
    with start_cluster(1) as cluster, reserve(1, isolation=isolation) as gang:
        address, (worker,) = cluster.scheduler_address, cluster.scheduler.workers
        assert client.submit(use_pool, address).result() == worker
        assert gang.run(lambda rank: use_pool(address)) == [worker]
        assert on_done(address, use_pool).result() == worker
        # Its own cluster is known however the address is spelled.
        own = client.scheduler.address.replace("127.0.0.1", "localhost")
        assert client.submit(pool_size, own).result() == 1


def pool_size(address):
    with Client(address, set_as_default=False) as own, Pool(Place, client=own) as pool:
        return len(pool.broadcast("where", replay=False).result())
