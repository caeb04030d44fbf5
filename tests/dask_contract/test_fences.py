"""An exclusive gang beside Dask's shuffles and timeouts, its own waits, and other such gangs."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from clusters import PATIENCE, addresses, until, until_async, with_async_client
from distributed import Event, secede, wait
from distributed.scheduler import NoValidWorkerError
from leases import where

from dask_gang import reserve, status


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
