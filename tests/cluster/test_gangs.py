"""Reserving, and the work inside a gang's block."""

import asyncio
import pickle

import dask
import dask.array as da
import distributed
import pytest
from clusters import addresses, start_cluster, until, with_async_client
from distributed import Client, Event, get_client, wait
from leases import is_empty, queue_up, where

from dask_gang import (
    DeadlockError,
    GangError,
    InfeasibleError,
    LeaseLostError,
    MultiLock,
    force_release,
    reserve,
    status,
    submit_gang,
)


@pytest.fixture
def client(own_client):
    return own_client


def places(client, count=24):
    return set(client.gather(client.map(where, range(count), pure=False)))


def test_size_workers_and_both(client):
    everyone = addresses(client)
    assert reserve().acquire().release() is None
    with reserve() as gang:
        assert gang.workers == everyone
    with reserve(3, name="three") as gang:
        assert len(set(gang.workers)) == 3
        assert status().holders[0].name == "three"
        assert repr(gang).startswith("<Gang 'three' on 3 workers: tcp://")
    with reserve(workers=everyone[::-1]) as gang:
        assert gang.workers == everyone[::-1]
    with reserve(workers=[0, "1"]) as gang:
        assert gang.workers == [client.cluster.workers[name].address for name in (0, 1)]
    MultiLock(everyone[0]).acquire()
    with reserve(1, workers=everyone[:2]) as gang:
        assert gang.workers == [everyone[1]]


def test_more_than_five_workers():
    with start_cluster(7) as cluster, Client(cluster), reserve() as gang:
        assert len(set(gang.run(where))) == 7


def test_unknown_worker_lists_the_valid_ones(client):
    with pytest.raises(ValueError, match=rf"no worker 'w9'.*{addresses(client)[0]}"):
        reserve(workers=["w9"]).acquire()
    assert is_empty()


def test_timeout_says_what_it_waited_for(client):
    reserve(3, name="search-3").acquire()
    with pytest.raises(GangError, match=r"needs 2 .*held by 'search-3'") as caught:
        reserve(2, timeout="50ms").acquire()
    assert isinstance(caught.value, TimeoutError)
    assert isinstance(caught.value, asyncio.TimeoutError)
    assert not status().waiters


def test_gangs_and_both_locks_exclude_each_other(fresh_client, threads):
    worker = addresses(fresh_client)[0]
    gang = reserve(workers=[worker]).acquire()
    assert not MultiLock(worker).acquire(blocking=False)
    assert not distributed.MultiLock([worker]).acquire(blocking=False)
    gang.release()
    with distributed.MultiLock([worker]):
        waiting = queue_up(threads, reserve().acquire)
    assert worker in waiting.result().workers


def test_work_runs_on_the_members_while_the_lease_lasts(client):
    with reserve(2) as gang:
        assert places(client) == set(gang.workers)
        assert set(dask.compute(*(dask.delayed(where)(i) for i in range(20)))) <= set(gang.workers)
        assert gang.run(lambda rank: places(get_client()))[0] <= set(gang.workers)
    assert places(client, 100) == set(addresses(client))


def test_tasks_that_the_scheduler_knows_already_are_confined_too(client):
    inputs = [dask.delayed(where)(i) for i in range(12)]
    kept = client.compute(dask.delayed(len)(inputs))
    tasks = client.cluster.scheduler.tasks
    wait(kept)
    assert {tasks[item.key].state for item in inputs} == {"released"}
    with reserve(1) as gang:
        assert dask.delayed(set)(inputs).compute() == set(gang.workers)


def test_task_of_the_gang_submits_into_the_gang(client):
    def spread():
        with distributed.worker_client() as client:
            return places(client)

    with reserve(2) as gang:
        assert client.submit(spread).result() <= set(gang.workers)


def test_waiting_tasks_are_let_go_with_the_lease(fresh_client):
    member, other = addresses(fresh_client)[:2]
    gate = fresh_client.submit(lambda: Event("go").wait(), workers=[other])
    with reserve(workers=[member]):
        lazy = da.ones(10, chunks=2) + 1
        late = fresh_client.submit(where, gate)
        until(lambda: late.key in fresh_client.cluster.scheduler.tasks)
    fresh_client.retire_workers([member])
    Event("go").set()
    assert late.result() != member
    assert lazy.sum().compute() == 20


def test_task_pinned_outside_the_gang_fails(client):
    member, other = addresses(client)[:2]
    with reserve(workers=[member]):
        with pytest.raises(GangError, match=r"outside the gang.*gang\.distribute"):
            client.submit(where, 1, workers=[other]).result()
        with pytest.raises(InfeasibleError, match="GPU=1"):
            client.submit(where, 2, resources={"GPU": 1}).result()
        assert client.submit(where, 3, workers=[other], allow_other_workers=True).result() == member


def test_acquire_use_release_from_threads(client, threads):
    gang = reserve(1).acquire()

    def use():
        with gang.use():
            return places(client)

    assert use() == threads.submit(use).result() == set(gang.workers)
    assert len(places(client, 100)) > 1
    with pytest.raises(GangError, match="acquired already"):
        gang.acquire()
    gang.release()
    gang.release()
    assert is_empty()
    for call in (use, lambda: gang.run(where), lambda: gang.distribute(da.ones(4))):
        with pytest.raises(GangError, match="holds no workers"):
            call()


def test_sub_leases_skip_the_gang_but_siblings_take_turns(client, threads):
    with reserve(2) as gang:
        outsider = queue_up(threads, reserve(workers=gang.workers).acquire)
        first = MultiLock(gang.workers[0])
        assert first.acquire(blocking=False)
        running = queue_up(threads, lambda: gang.run(where))
        with reserve(1) as inner:
            assert inner.workers == gang.workers[1:]
            assert places(client) == set(inner.workers)
        first.release()
        assert running.result() == gang.workers
        assert not outsider.done()
    assert outsider.result().workers == gang.workers


def test_nested_reserve_that_cannot_fit(client):
    everyone = addresses(client)
    with reserve(workers=everyone[:2], name="outer") as outer:
        with pytest.raises(InfeasibleError, match=r"needs 3 workers.*'outer' has 2"):
            reserve(3).acquire()
        with pytest.raises(InfeasibleError, match="not members"):
            reserve(workers=everyone[1:3]).acquire()
        with reserve() as inner:
            assert inner.workers == outer.workers
            assert outer.run(where) == outer.workers


def test_sub_lease_that_outlives_its_gang_keeps_its_worker(client):
    with reserve(2) as gang:
        lock = MultiLock(gang.workers[0])
        lock.acquire()
    assert not MultiLock(gang.workers[0]).acquire(blocking=False)
    assert MultiLock(gang.workers[1]).acquire(blocking=False)
    lock.release()
    assert MultiLock(gang.workers[0]).acquire(blocking=False)


def test_reserving_what_the_enclosing_lock_holds(client):
    with MultiLock(addresses(client)), pytest.raises(DeadlockError, match=r"reserve\(workers"):
        reserve(1).acquire()


def test_force_release_of_a_gang(client):
    with pytest.raises(LeaseLostError, match="force_release"), reserve(1) as gang:
        force_release(status().holders[0].id)
        with pytest.raises(LeaseLostError):
            client.submit(where)
        with pytest.raises(LeaseLostError):
            gang.run(where)
    assert is_empty()


def test_copy_of_a_gang(client):
    with reserve(2) as gang:
        copy = pickle.loads(pickle.dumps(gang))
        with pytest.raises(ValueError, match="copy"):
            copy.release()
        assert client.submit(lambda gang: gang.run(where), gang).result() == gang.workers
    with pytest.raises(LeaseLostError, match="ended"):
        copy.run(where)


def test_rank_and_task_use_their_own_gang(client):
    def in_task(gang):
        with gang.use():
            return get_client().submit(where, pure=False).result()

    with reserve(1) as gang:
        assert gang.run(lambda rank, copy: copy.run(where), gang) == [gang.workers]
        assert client.submit(in_task, gang).result() == gang.workers[0]


def test_blocks_that_nest_or_end_out_of_order(client):
    outer = MultiLock("a").__enter__()
    with reserve(1) as gang:
        with gang:
            outer.__exit__(None, None, None)
        assert places(client) == set(gang.workers)
    assert is_empty()


def test_refused_task_can_be_retried_after_the_block(client):
    member, other = addresses(client)[:2]
    with reserve(workers=[member]):
        future = client.submit(where, workers=[other])
        assert isinstance(future.exception(), GangError)
    future.retry()
    assert future.result() == other


def test_data_chooses_the_workers_and_gives_the_parts(client):
    a, b = addresses(client)[:2]
    futures = [client.submit(lambda i: i, i, workers=[w]) for i, w in enumerate([a, b, a])]
    with reserve(data=futures) as gang:
        assert gang.workers == [a, b]
        assert gang.run(lambda rank: rank.parts) == [[0, 2], [1]]
    with reserve(1, data=futures) as gang:
        assert gang.workers == [a]
        assert gang.run(lambda rank: rank.parts) == [[0, 1, 2]]
    x = da.arange(8, chunks=2).persist(workers=[b])
    y = (x * 10).persist(workers=[b])
    assert submit_gang(lambda r: [(p[0], q[0]) for p, q in r.parts], data=(x, y)).result() == [
        [(0, 0), (2, 20), (4, 40), (6, 60)]
    ]


def test_data_that_fails_or_takes_too_long(fresh_client, caplog):
    with dask.config.set({"gang.log-after": 0}):
        status()
    broken = fresh_client.submit(lambda: 1 / 0)
    wait(broken)
    with pytest.raises(ZeroDivisionError):
        reserve(data=[broken]).acquire()
    slow = fresh_client.submit(lambda: Event("go").wait())
    with pytest.raises(TimeoutError, match="still being computed"):
        reserve(data=slow, timeout=0.05).acquire()
    caplog.clear()
    with pytest.raises(TimeoutError, match="computed"):
        submit_gang(where, slow, timeout=0.05).result()
    assert caplog.text.count(f"still being computed ({slow.key})") == 1
    Event("go").set()
    assert is_empty()


def test_reserve_in_a_task_gives_up_its_slot_and_ends_with_it(process_client):
    def drive():
        with reserve(2) as gang:
            pinned = [get_client().submit(where, w, workers=[w]) for w in gang.workers]
            found = get_client().gather(pinned)
        reserve(2).acquire()
        return found

    assert process_client.submit(drive).result() == addresses(process_client)
    until(is_empty)


@with_async_client(6)
async def test_asynchronous_client(client):
    async with reserve() as gang:
        x = await gang.distribute(da.arange(12, chunks=12))
        assert x.chunks == ((2,) * 6,)
        assert await gang.run(lambda rank: int(rank.allreduce(rank.parts[0].sum()))) == [66] * 6
    gang = await reserve(2).acquire()
    async with gang.use():
        assert set(await client.gather(client.map(where, range(20)))) <= set(gang.workers)
    await gang.release()
    assert await submit_gang(lambda rank: rank.index, size=3) == [0, 1, 2]
    assert not (await status()).holders
