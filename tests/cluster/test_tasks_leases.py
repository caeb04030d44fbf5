"""Waiting tasks with locks and gangs."""

import asyncio
import threading
import time

import distributed
import pytest
from clusters import addresses, single_slot, until
from distributed import Event, get_client
from leases import is_empty, where

from dask_gang import MultiLock, gather, reserve, spawn, status, submit_gang, task

# In-process workers import this module, so its globals are shared with the tasks.
flags = {}


def flag(name):
    return flags.setdefault(name, threading.Event())


@pytest.fixture(autouse=True)
def _fresh_state():
    flags.clear()


@pytest.fixture
def single():
    with single_slot() as client:
        yield client


@task
def locked(i):
    with MultiLock("x"):
        return spawn(int, i).result()


@task
async def async_locked(i):
    async with MultiLock("x"):
        return await spawn(int, i)


@task
def stock_locked(i):
    with distributed.MultiLock(["x"]):
        return i


@task
def reserving(i):
    with reserve(1) as gang:
        return gang.run(lambda rank: i)[0] + spawn(int).result()


@task
async def async_reserving(i):
    async with reserve(1) as gang:
        return (await gang.run(lambda rank: i))[0] + await spawn(int)


@task
def submitting(i):
    return submit_gang(lambda rank: i, size=1).result()[0]


@task
async def async_submitting(i):
    return (await submit_gang(lambda rank: i, size=1))[0]


@pytest.mark.parametrize(
    "function",
    [locked, async_locked, stock_locked, reserving, async_reserving, submitting, async_submitting],
)
def test_waiting_for_a_lease_holds_no_thread(single, function):
    with MultiLock(["x", *addresses(single)]):
        before = threading.active_count()
        futures = single.map(function, range(30))
        until(lambda: len(status().waiters) == 30)
        assert threading.active_count() <= before + 10
        assert single.submit(int, "1").result() == 1
    assert single.gather(futures) == list(range(30))
    until(is_empty)


@pytest.mark.parametrize("function", [locked, async_locked, reserving, async_reserving])
def test_cancelling_withdraws_the_request(single, function):
    with MultiLock(["x", *addresses(single)]):
        future = single.submit(function, 1)
        until(lambda: status().waiters)
        future.cancel()
        until(lambda: not status().waiters)


def test_a_child_gives_back_what_it_still_holds(single):
    @task
    def parent():
        assert spawn(lambda: MultiLock("x").acquire()).result()
        return MultiLock("x").acquire(timeout=30)

    assert single.submit(parent).result()
    until(is_empty)


def test_a_driver_takes_no_slot_until_it_lets_go(single):
    def hog():
        flag("hogging").set()
        assert flag("stop").wait(60)

    @task
    def driver():
        with MultiLock("x"):
            future = get_client().submit(hog)
            assert flag("hogging").wait(60)
        flag("went on").set()
        return future.result()

    future = single.submit(driver)
    assert flag("hogging").wait(60)
    until(is_empty)
    assert not flag("went on").wait(0.3)
    flag("stop").set()
    future.result()


def test_a_trainer_that_blocks_does_not_strand_parked_tasks(single):
    @task
    def waiter():
        Event("go").wait()
        return spawn(int, "1").result()

    @task
    def trainer():
        with reserve(1):
            flag("training").set()
            assert flag("trained").wait(60)

    earlier = single.submit(waiter, pure=False)
    until(lambda: single.cluster.workers[0].state.long_running)
    training = single.submit(trainer)
    assert flag("training").wait(60)
    later = [single.submit(waiter, pure=False) for _ in range(5)]
    Event("go").set()
    assert single.gather([earlier, *later]) == [1] * 6
    flag("trained").set()
    training.result()


def places(depth):
    if depth == 0:
        time.sleep(0.01)
        return {where()}
    return set.union(*gather([spawn(places, depth - 1), spawn(places, depth - 1)]))


def test_children_stay_in_the_gang_and_spread_over_it(client):
    with reserve(2) as gang:
        assert spawn(places, 7).result() == set(gang.workers)
        assert set.union(*gang.run(lambda rank: spawn(places, 5).result())) == set(gang.workers)


def test_children_of_a_driver_go_to_its_gang(client):
    @task
    def driver():
        others = [address for address in addresses(get_client()) if address != where()][:2]
        with reserve(workers=others):
            return spawn(places, 7).result(), set(others)

    used, members = client.submit(driver).result()
    assert used == members


def test_children_keep_off_an_exclusive_gang_and_stay_in_place(client):
    first, *others = addresses(client)
    gang = reserve(workers=others, exclusive=True).acquire()
    before = client.cluster.scheduler.n_tasks
    assert spawn(places, 5).result() == {first}
    assert client.cluster.scheduler.n_tasks == before + 1
    gang.release()


def test_a_cancelled_child_leaves_its_block(single):
    async def holder():
        async with MultiLock("x"):
            await asyncio.sleep(1000)

    @task
    def parent():
        child = spawn(holder)
        Event("cancel").wait()
        child.cancel()
        return MultiLock("x").acquire(timeout=30)

    future = single.submit(parent)
    until(lambda: status().holders)
    Event("cancel").set()
    assert future.result()


def test_children_of_a_direct_call_are_in_the_blocks_around_it(client):
    def child():
        return set(client.gather(client.map(lambda _: where(), range(20), pure=False)))

    with reserve(1) as gang:
        assert task(lambda: spawn(child).result())() == set(gang.workers)


def test_children_of_a_direct_call_take_turns_at_a_lock(single):
    def child(i):
        with MultiLock("x", single):
            return single.submit(int, i).result()

    assert task(lambda: gather([spawn(child, i) for i in range(5)]))() == list(range(5))
