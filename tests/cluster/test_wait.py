"""`wait` and `as_completed` on clusters, and `schedule` when a worker dies."""

import os
import signal
import threading

import pytest
from cases import slow
from clusters import PATIENCE, addresses, start_cluster, until, with_async_client
from distributed import Client, Event, get_worker
from waitables import Echo, gated

from dask_gang import Pool, WorkerLostError, as_completed, schedule, spawn, task, wait


def test_dask_futures(client):
    slow, failed = client.submit(gated, 1), client.submit(divmod, 1, 0)
    assert wait([slow, failed], count=1) == ([failed], [slow])
    stream = as_completed([slow, failed])
    assert next(stream) is failed
    Event("gate").set()
    assert list(stream) == [slow]


@with_async_client(1)
async def test_an_asynchronous_client(client):
    futures = client.map(abs, [-1, -2])
    with pytest.raises(TypeError, match="async for"):
        next(as_completed(futures))
    assert await wait(futures) == (futures, [])
    assert {future async for future in as_completed(futures)} == set(futures)


def test_trees_wait_without_threads():
    @task
    def count(depth):
        if not depth:
            return [threading.active_count()]
        children = [spawn(count, depth - 1) for _ in range(2)]
        assert wait(children, count=1).done
        return [n for child in as_completed(children) for n in child.result()]

    @task
    async def add():
        children = [spawn(abs, -n) for n in range(5)]
        assert not (await wait(children[:2])).pending
        return sum([child.result() async for child in as_completed(children)])

    def ordinary():
        return [child.result() for child in wait([spawn(abs, -3)]).done]

    with start_cluster(1) as cluster, Client(cluster) as client:
        assert client.submit(add).result(PATIENCE) == 10
        assert client.submit(ordinary).result(PATIENCE) == [3]
        before = threading.active_count()
        threads = client.submit(count, 7).result(PATIENCE)
    assert len(threads) == 128 and max(threads) < before + 10


def stay_on(doomed, n):
    return gated(n) if get_worker().address == doomed else n


@pytest.mark.parametrize("chained", [False, slow(True)])
def test_schedule_gives_a_dead_address_no_more_items(client, chained):
    doomed, *_ = workers = addresses(client)
    given = []

    def start(address, n):
        given.append(address)
        future = client.submit(stay_on, doomed, n, workers=[address])
        return client.submit(abs, future) if chained else future

    futures = schedule([lambda address, n=n: start(address, n) for n in range(20)], workers)
    until(lambda: sum(future.done() for future in futures) == 18)
    assert "dask-gang" not in client.cluster.scheduler.plugins
    client.sync(client.cluster.scheduler.remove_worker, doomed, stimulus_id="test", close=False)
    errors = [future.exception(PATIENCE) for future in futures]
    assert [type(error) for error in errors if error] == [WorkerLostError] * 2
    assert all(doomed in str(error) for error in errors if error)

    given.clear()
    work = [lambda address, n=n: start(address, n) for n in range(20, 26)]
    *_, last = schedule(work, [doomed])
    with pytest.raises(WorkerLostError, match="none of the workers"):
        last.result(PATIENCE)
    assert given == [doomed] * 2
    Event("gate").set()


def test_schedule_gives_a_closed_pool_no_items(client):
    async def connect():
        return Echo()

    with Pool(Echo) as closed:
        pass
    with Pool(connect) as pool:
        work = [lambda pool, n=n: pool.submit("double", n) for n in range(6)]
        futures = schedule(work, [closed, pool])
        assert [future.result(PATIENCE) for future in futures] == [0, 2, 4, 6, 8, 10]


class Mortal(Echo):
    def __init__(self, doomed):
        self.doomed = doomed

    def double(self, item):
        if self.doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().double(item)


@pytest.mark.slow
def test_schedule_gives_a_dead_actor_no_more_items(process_client):
    actors = [
        process_client.submit(Mortal, not index, actor=True, workers=[address]).result()
        for index, address in enumerate(addresses(process_client))
    ]
    futures = schedule([lambda actor, n=n: actor.double(n) for n in range(200)], actors)
    assert 1 <= sum(future.exception(PATIENCE) is not None for future in futures) <= 2
