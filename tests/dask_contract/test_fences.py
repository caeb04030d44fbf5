"""An exclusive gang beside Dask's shuffles and timeouts, its own waits, and other such gangs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from clusters import PATIENCE, addresses, until, until_async, with_async_client
from distributed import Event, as_completed, get_client, secede, wait, worker_client
from distributed.scheduler import NoValidWorkerError
from leases import where

import dask_gang
from dask_gang import reserve, status
from dask_gang._hosting.awaited import KeptOut


def after(event, value):
    return Event(event).wait() and value


def pass_on(part):
    """Only the first partition goes on at once, and so starts the shuffle."""
    if part.index[0]:
        secede()
        Event("go").wait()
    return part


def frame():
    return dd.from_pandas(pd.DataFrame({"a": range(60)}), npartitions=6)


@with_async_client(3)
async def test_shuffles_run_beside_an_exclusive_gang(client):
    array = da.from_array(np.arange(36).reshape(6, 6), chunks=(2, 6))
    gang = await reserve(1, exclusive=True).acquire()
    collections = [
        array.rechunk((6, 1), method="p2p"),
        frame().shuffle("a", shuffle_method="p2p"),
        frame().merge(frame() + 1, on="a", shuffle_method="p2p", broadcast=False),
    ]
    shuffled = [client.persist(collection) for collection in collections]
    await wait(shuffled, timeout=PATIENCE)
    assert not client.cluster.scheduler.workers[gang.workers[0]].has_what


@with_async_client(3)
async def test_shuffle_that_began_before_an_exclusive_gang_finishes(client):
    shuffles = client.cluster.scheduler.plugins["shuffle"].active_shuffles
    held_up = frame().map_partitions(pass_on, meta={"a": int}).shuffle("a", shuffle_method="p2p")
    rows = client.compute(held_up)
    (shuffle,) = await until_async(shuffles.values)
    await reserve(workers=[shuffle.run_spec.worker_for[0]], exclusive=True).acquire()
    await Event("go").set()
    assert len(await rows.result(PATIENCE)) == 60


@with_async_client(1)
async def test_waiting_for_an_exclusive_gang_is_no_lack_of_workers(client):
    scheduler = client.cluster.scheduler
    gang = await reserve(exclusive=True).acquire()
    patient = [client.submit(abs, -1), client.submit(abs, -2, workers=gang.workers)]
    await until_async(lambda: len(scheduler.unrunnable) == 2)
    scheduler.no_workers_timeout = 0.01
    with pytest.raises(NoValidWorkerError):
        await client.submit(abs, -3, resources={"none": 1})
    await gang.release()
    assert await client.gather(patient) == [1, 2]


def test_exclusive_gangs_that_need_each_others_workers_both_finish(client, threads):
    workers = addresses(client)[:3]
    gangs = [
        reserve(workers=w, exclusive=True, name=f"g{i}").acquire() for i, w in enumerate(workers)
    ]
    inputs = [client.submit(abs, -1, workers=[w], pure=False) for w in workers]
    inputs = [client.submit(where, x, workers=[w]) for x, w in zip(inputs, workers, strict=True)]
    unrelated = client.submit(abs, -5, workers=workers)

    def run(index):
        return threads.submit(gangs[index].run, lambda rank, x: x, inputs[(index + 1) % 3])

    runs = [run(0), run(1)]
    for name in ("g1", "g2"):
        reason = f"which waits for the exclusive gang '{name}'"
        until(lambda reason=reason: any(reason in (one.reason or "") for one in status().holders))
    assert not any(future.done() for future in inputs), "without a cycle, the fences hold"
    runs.append(run(2))
    assert [future.result(PATIENCE) for future in runs] == [[w] for w in workers[1:] + workers[:1]]
    assert not unrelated.done()


def test_exclusive_gang_lets_in_what_its_block_waits_for(client):
    def parent():
        with worker_client() as client:
            return client.submit(abs, client.submit(after, "child", -7)).result()

    def in_task(key):
        return get_client().get_dataset(key).result()

    nested = client.submit(parent)
    until(lambda: len(client.cluster.scheduler.tasks) == 3)
    gang = reserve(exclusive=True).acquire()
    Event("child").set()
    chain = client.compute(dask.delayed(abs)(dask.delayed(abs)(-1)))
    many = client.map(abs, range(-40, -10))
    waited, completed, watched, shared, unrelated = (client.submit(abs, -i) for i in range(2, 7))
    client.publish_dataset(shared=shared)
    with gang.use():
        assert chain.result(PATIENCE) == 1 and nested.result(PATIENCE) == 7
        assert client.gather(many) == list(range(40, 10, -1))
        wait(waited, timeout=PATIENCE)
        assert list(as_completed([completed], timeout=PATIENCE)) == [completed]
        assert dask_gang.on_done(watched, lambda _: "done").result(PATIENCE) == "done"
        assert client.submit(in_task, "shared").result(PATIENCE) == 5
    assert not unrelated.done()


@pytest.mark.parametrize("count", [1, 40], ids=["without a worker", "in the queue"])
def test_owner_that_waits_outside_the_block_is_warned(client, threads, recwarn, count):
    def advice():
        return [str(w.message) for w in recwarn if "gang.use()" in str(w.message)]

    with reserve(exclusive=True, name="mine"):
        outside = threads.submit(lambda: client.submit(sum, client.map(abs, range(count))).result())
        (text,) = until(advice)
        assert "task that this client needs waits for the gang 'mine'" in text
    assert outside.result(PATIENCE) == sum(range(count))


@with_async_client(2)
async def test_only_what_a_fence_shuts_out_counts_as_kept_out(client):
    member, outsider = client.cluster.scheduler.workers
    gang = await reserve(workers=[member], exclusive=True).acquire()
    running = client.submit(after, "go", 1)
    impossible = client.submit(abs, -1, resources={"none": 1})
    shut_out = client.submit(abs, client.submit(abs, -2, workers=[member]), workers=[outsider])
    await until_async(lambda: len(client.cluster.scheduler.unrunnable) == 2)
    await until_async(lambda: shut_out.key in client.cluster.scheduler.tasks)
    ask = gang._lease.channel.ask
    assert not await ask(KeptOut(gang._id, [running.key, impossible.key, "unknown"]))
    assert await ask(KeptOut(gang._id, [shut_out.key]))
    await Event("go").set()


def test_awaited_task_may_submit_from_a_thread(process_client):
    def parent():
        Event("started").set()
        Event("go").wait()
        client = get_client()
        with ThreadPoolExecutor(1) as pool:
            child = pool.submit(client.submit, abs, -9).result()
        secede()
        return child.result()

    earlier = process_client.submit(parent)
    Event("started").wait()
    with reserve(exclusive=True):
        with pytest.raises(distributed.TimeoutError):
            earlier.result(0.1)
        status()  # Its answer comes after the scheduler has heard of that wait.
        Event("go").set()
        assert earlier.result(PATIENCE) == 9


@with_async_client(2)
async def test_awaited_tasks_get_onto_members_only_as_a_last_resort(client):
    scheduler = client.cluster.scheduler
    member, outsider = scheduler.workers
    gang = await reserve(workers=[member], exclusive=True).acquire()
    first = client.map(where, range(12))
    with gang.use():
        assert set(await client.gather(first)) == {outsider}
    second = client.map(lambda _: after("b", where()), range(12))
    with gang.use():
        waiting = asyncio.ensure_future(client.gather(second))
        await until_async(lambda: scheduler.workers[outsider].processing)
        await scheduler.remove_worker(outsider, stimulus_id="evict", close=False, expected=True)
        await Event("b").set()
        assert set(await waiting) == {member}
