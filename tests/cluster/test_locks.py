"""MultiLock, as its users see it. Losses of owners are in test_locks_owners.py."""

import asyncio
import logging
import pickle
import threading
from datetime import timedelta

import dask
import distributed
import pytest
from clusters import addresses, until, until_async, with_async_client
from distributed import get_client, get_worker
from leases import is_empty, queue_up

from dask_gang import DeadlockError, LeaseLostError, MultiLock, force_release, status


@pytest.fixture
def client(own_client):
    return own_client


def test_acquire_and_release(client):
    lock = MultiLock(["a", "b"])
    assert (lock.locked(), lock.held, lock.token) == (False, (), None)
    assert lock.acquire() is True
    assert (lock.locked(), lock.held) == (True, ("a", "b"))
    assert repr(lock) == "<MultiLock on 'a', 'b': holds 'a', 'b'>"
    (holder,) = status().holders
    assert (holder.names, holder.token) == (("a", "b"), lock.token)
    assert client.id in holder.owner
    first = lock.token
    lock.release()
    assert is_empty()
    with lock:
        assert lock.token > first
    with pytest.raises(ValueError, match="not yet acquired"):
        lock.release()


@pytest.mark.parametrize("timeout", [0, 0.05, "50ms", timedelta(milliseconds=50)])
def test_failed_acquire_holds_nothing(client, timeout):
    assert MultiLock("b").acquire()
    lock = MultiLock(["a", "b"])
    assert lock.acquire(timeout=timeout) is False
    assert lock.acquire(blocking=False) is False
    assert not lock.locked()
    assert not status().waiters
    assert MultiLock("a").acquire(blocking=False)


@pytest.mark.parametrize(
    ("names", "held"),
    [
        (["a", "a", "b"], {"a", "b"}),
        ("table", {"table"}),
        ({"a", "b"}, {"a", "b"}),
        ((name for name in "ab"), {"a", "b"}),
        ([("t", 1), 2, b"x", "\udc80"], {("t", 1), 2, b"x", "\udc80"}),
    ],
)
def test_forms_of_names(client, names, held):
    with MultiLock(names) as lock:
        assert sorted(map(repr, lock.held)) == sorted(map(repr, held))


def test_contended_one_of_three_takes_one(client, threads):
    everything = MultiLock(["a", "b", "c"])
    everything.acquire()
    lock = MultiLock(["a", "b", "c"])
    waiting = queue_up(threads, lambda: lock.acquire(num_locks=1))
    everything.release()
    assert waiting.result()
    assert len(lock.held) == 1
    assert MultiLock({"a", "b", "c"} - set(lock.held)).acquire(blocking=False)


def test_priority_then_arrival(client, threads):
    order = []

    def take(label, priority):
        with MultiLock("a", priority=priority):
            order.append(label)

    with MultiLock("a"):
        turns = [("first", 0), ("low", -1), ("second", 0), ("high", 5)]
        futures = [queue_up(threads, lambda turn=turn: take(*turn)) for turn in turns]
    for future in futures:
        future.result()
    assert order == ["high", "first", "second", "low"]


def test_cycle_raises_in_one_member(client, threads):
    both_hold = threading.Barrier(2)

    def cross(first, second):
        with MultiLock(first):
            both_hold.wait()
            with MultiLock(second):
                return "done"

    futures = [threads.submit(cross, "a", "b"), threads.submit(cross, "b", "a")]
    (error,) = [future.exception() for future in futures if future.exception()]
    assert isinstance(error, DeadlockError)
    assert "needs 'a'" in str(error) and "needs 'b'" in str(error)
    assert [future.result() for future in futures if not future.exception()] == ["done"]
    assert is_empty()


def test_waiting_for_oneself(client):
    with MultiLock("a") as lock:
        with pytest.raises(DeadlockError, match="needs 'a'"):
            MultiLock(["a", "b"]).acquire()
        with pytest.raises(DeadlockError, match="acquired again"):
            lock.acquire()
        assert not MultiLock("a").acquire(blocking=False)
        assert MultiLock(["a", "b"]).acquire(num_locks=1)


def test_threads_share_one_object(client, threads):
    lock, inside = MultiLock("a"), []

    def enter(index):
        with lock:
            inside.append(index)
            assert lock.locked() and inside == [index]
            inside.pop()

    list(threads.map(enter, range(100)))
    assert not lock.locked() and is_empty()


def test_force_release(client, threads):
    with pytest.raises(LeaseLostError, match="force_release"), MultiLock("a") as lock:
        waiting = queue_up(threads, MultiLock("a").acquire)
        refused = queue_up(threads, MultiLock("a").acquire)
        force_release(status().waiters[1].id)
        with pytest.raises(LeaseLostError):
            refused.result()
        force_release(status().holders[0].id)
        assert waiting.result()
        assert not lock.locked()
    with pytest.raises(ValueError, match="no lease"):
        force_release("lock-0")


def test_pickle_works_in_a_task(fresh_client):
    lock = MultiLock(["a", "b"], priority=3, ttl="5s")
    copy = pickle.loads(pickle.dumps(lock))
    assert (copy.names, copy.priority, copy.ttl) == (["a", "b"], 3, 5)

    def use(lock):
        with lock:
            return status().holders[0].owner

    assert "task 'the-key' on tcp://" in fresh_client.submit(use, lock, key="the-key").result()


def test_driver_locks_its_own_worker_and_submits_to_it(process_client):
    def drive():
        here = get_worker().address
        with MultiLock(here):
            distributed.secede()  # Code written for the stock lock does this by itself.
            assert dask.delayed(abs)(-1).compute() == 1  # This would rejoin.
            with distributed.worker_client():
                return get_client().submit(lambda: 42, workers=[here]).result()

    assert process_client.submit(drive).result() == 42


def test_task_started_by_a_holder_is_not_its_child(fresh_client):
    worker = addresses(fresh_client)[0]

    def other():
        with MultiLock("a"):
            return "had it"

    def hold():
        with MultiLock("a"):
            distributed.Event("queued").wait()
            distributed.secede()
            until(lambda: status().waiters)

    status()
    holder = fresh_client.submit(hold, workers=[worker])
    until(lambda: status().holders)
    waiter = fresh_client.submit(other, workers=[worker])
    distributed.Event("queued").set()
    assert fresh_client.gather([holder, waiter]) == [None, "had it"]


class Keeper:
    def take(self):
        with MultiLock("a"):
            return status().holders[0].owner


def test_in_a_dask_actor(fresh_client):
    actor = fresh_client.submit(Keeper, actor=True).result()
    assert all(actor.take().result().startswith("actor 'Keeper") for _ in range(2))


def test_async_task_on_the_workers_loop(process_client):
    async def use():
        lock = MultiLock("a")
        assert await lock.acquire()
        return lock.held

    assert process_client.submit(use).result() == ("a",)
    assert MultiLock("a").acquire(timeout=30)


def test_async_with_on_another_loop_with_a_synchronous_client(client):
    async def main():
        async with MultiLock("a") as lock:
            return lock.held

    assert asyncio.run(main()) == ("a",)


def test_long_wait_is_logged_once(fresh_client, threads, caplog):
    with dask.config.set({"gang.log-after": "10ms"}), caplog.at_level(logging.WARNING, "dask_gang"):
        with MultiLock("a"):
            waiting = threads.submit(MultiLock("a").acquire)
            until(lambda: "held by" in caplog.text)
        assert waiting.result()
    assert caplog.text.count("needs 'a', held by") == 1


@with_async_client(0)
async def test_asynchronous_client(client):
    lock = MultiLock("a")
    with pytest.raises(TypeError, match="async with"), lock:
        pass
    async with lock:
        assert (await status()).holders[0].names == ("a",)
    assert await lock.acquire()
    assert await MultiLock("a").acquire(timeout=0.01) is False
    await lock.release()
    assert not (await status()).holders


@with_async_client(0)
async def test_cancel_at_every_stage_leaves_nothing(client):
    holder = MultiLock("a")
    for turns in range(40):
        await holder.acquire()
        lock = MultiLock("a")
        waiter = asyncio.ensure_future(lock.acquire())
        await until_async(lambda: is_queued(1))
        releasing = asyncio.ensure_future(holder.release())
        for _ in range(turns):
            await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter, releasing])
        assert lock.locked() is not waiter.cancelled()
        if lock.locked():
            await lock.release()
        now = await status()
        assert not now.holders and not now.waiters
    assert not waiter.cancelled(), "the last stages should lie beyond the grant"


async def is_queued(count):
    return len((await status()).waiters) == count


@with_async_client(0)
async def test_timeout_that_crosses_the_grant(client):
    """Fires the scheduler's timer at each turn of the loop around the release."""
    from dask_gang._leases.scheduler import LeaseService

    holder, outcomes = MultiLock("a"), set()
    for turns in range(25):
        await holder.acquire()
        lock = MultiLock("a")
        waiter = asyncio.ensure_future(lock.acquire(timeout=1000))
        await until_async(lambda: is_queued(1))
        leases = client.cluster.scheduler.plugins["dask-gang"].service(LeaseService)
        timer = next(r for r in leases.leases.values() if r.waiting).timer
        releasing = asyncio.ensure_future(holder.release())
        for _ in range(turns):
            await asyncio.sleep(0)
        if not timer.cancelled():
            timer._run()
        await releasing
        outcomes.add(await waiter)
        assert lock.locked() == await waiter == bool((await status()).holders)
        if lock.locked():
            await lock.release()
    assert outcomes == {True, False}


@pytest.mark.slow
@with_async_client(0)
async def test_ten_thousand_waiters_on_one_client(client):
    served = []

    async def take(index):
        async with MultiLock("a"):
            served.append(index)

    holder = MultiLock("a")
    await holder.acquire()
    waiters = [asyncio.ensure_future(take(index)) for index in range(10_000)]
    await until_async(lambda: is_queued(10_000))
    await holder.release()
    await asyncio.gather(*waiters)
    assert served == list(range(10_000))
