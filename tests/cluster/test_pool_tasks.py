"""Readiness, `schedule` and `Pool` together with waiting tasks and gangs."""

import asyncio

import pytest
from clusters import PATIENCE, start_cluster, until
from distributed import Client, Event, get_client, get_worker

from dask_gang import Pool, gather, is_ready, on_done, ready, reserve, schedule, spawn, task


@pytest.fixture
def lone_client():
    """One thread, so that a task which kept its slot while it waits would hang."""
    with start_cluster(1) as cluster, Client(cluster) as client:
        yield client


class Runner:
    def run(self, function):
        return function()

    def negate(self, n):
        return -n


def where(_=None):
    return get_worker().address


def test_await_ready_in_a_task(lone_client):
    @task
    async def parent():
        children = [spawn(abs, -1), get_client().submit(abs, -2)]
        await ready(children)
        assert is_ready(children)
        never = get_client().submit(abs, 3, workers=["nobody"])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ready(never), 0.05)
        failed = await asyncio.wait_for(ready(spawn(divmod, 1, 0)), PATIENCE)
        return await gather(children), type(failed.exception())

    assert lone_client.submit(parent).result(PATIENCE) == ([1, 2], ZeroDivisionError)


def test_a_loop_of_its_own_in_a_task(lone_client):
    @task
    def parent():
        return asyncio.run(ready(spawn(abs, -1))).result()

    assert lone_client.submit(parent).result(PATIENCE) == 1


def test_callbacks_on_spawn_handles(lone_client):
    @task
    def parent():
        def read_and_submit(child):
            return get_client().submit(abs, -child.result() - 1).result()

        return on_done(spawn(abs, -1), read_and_submit).result()

    @task
    async def asynchronous_parent():
        async def read(child):
            return await child

        return await on_done(spawn(abs, -3), read), await on_done(spawn(abs, -4), is_ready)

    assert lone_client.submit(parent).result(PATIENCE) == 2
    assert lone_client.submit(asynchronous_parent).result(PATIENCE) == (3, True)


def test_schedule_in_a_task(lone_client):
    work = [lambda worker, n=n: spawn(abs, -n) for n in range(10)]

    @task
    def parent():
        handles = [spawn(abs, -n) for n in range(10)]
        futures = schedule(work, ["w"]) + schedule([lambda w, h=h: h for h in handles], ["w"])
        return [future.result() for future in futures]

    @task
    async def asynchronous_parent():
        return [await future for future in schedule(work, ["w"])]

    assert lone_client.submit(parent).result(PATIENCE) == [*range(10)] * 2
    assert lone_client.submit(asynchronous_parent).result(PATIENCE) == [*range(10)]


def test_a_pool_in_a_task(lone_client):
    def needs_the_slot():
        return gather([spawn(abs, -1), spawn(abs, -2)])

    @task
    def parent():
        with Pool(Runner) as pool:
            (first,) = pool.imap_unordered("run", [needs_the_slot])
            return first, pool.map("negate", range(3), progress=lambda *_: None)

    @task
    async def asynchronous_parent():
        async with Pool(Runner) as pool:
            first = await pool.submit("run", needs_the_slot)
            return first, await pool.map("negate", range(3), progress=lambda *_: None)

    for function in (parent, asynchronous_parent):
        assert lone_client.submit(function).result(PATIENCE) == ([1, 2], [0, -1, -2])


def test_callbacks_and_scheduled_work_stay_in_the_gang(client):
    def everywhere(_):
        return set(client.gather(client.map(where, range(20), pure=False)))

    with reserve(1) as gang:
        assert on_done(None, everywhere).result(PATIENCE) == set(gang.workers)
        futures = schedule([lambda c: c.submit(where, pure=False)] * 20, [client], buffer=20)
        assert {future.result(PATIENCE) for future in futures} == set(gang.workers)
        with Pool(Runner) as pool:
            children = pool.submit("run", lambda: gather([spawn(where, n) for n in range(20)]))
            assert set(children.result(PATIENCE)) == set(gang.workers)


def test_an_exclusive_gang_lets_the_arguments_of_its_pool_in(lone_client):
    gang = reserve(exclusive=True).acquire()
    outside = lone_client.submit(lambda: Event("go").wait() and 5)
    until(lambda: outside.key in lone_client.cluster.scheduler.tasks)
    Event("go").set()
    with gang.use(), Pool(Runner) as pool:
        assert pool.submit("negate", outside).result(PATIENCE) == -5
    gang.release()
