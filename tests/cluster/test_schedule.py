import asyncio
import gc
from concurrent.futures import CancelledError

import dask.array as da
from clusters import PATIENCE, addresses, until, until_async, with_async_client
from distributed import Client, get_worker
from waitables import Echo, finished, results

from dask_gang import is_ready, ready, schedule


class Unreadable:
    def __reduce__(self):
        return divmod, (1, 0)


def test_dask_futures_actors_collections_and_nests(client):
    def where(address):
        return client.submit(lambda: get_worker().address, workers=[address], pure=False)

    workers = addresses(client)
    assert set(results(schedule([where] * 20, workers))) == set(workers)
    actors = client.gather([client.submit(Echo, actor=True, pure=False) for _ in range(2)])
    work = [lambda actor, n=n: actor.double(n) for n in range(9)]
    assert results(schedule(work, actors)) == [2 * n for n in range(9)]
    nest, array, failed, exited = schedule(
        [
            lambda c: {"a": [c.submit(abs, -1), finished(2)], "b": 3},
            lambda c: c.persist(da.ones(4, chunks=2)),
            lambda c: c.submit(divmod, 1, 0),
            lambda c: (future := c.submit(abs, 5, workers=["nobody"]), future.cancel()),
        ],
        [client],
    )
    assert nest.result(PATIENCE) == {"a": [1, 2], "b": 3}
    assert isinstance(array.result(PATIENCE), da.Array) and is_ready(array.result())
    assert isinstance(failed.exception(PATIENCE), ZeroDivisionError)
    assert isinstance(exited.exception(PATIENCE), CancelledError)


@with_async_client(1)
async def test_a_result_that_cannot_be_unpickled_fails_only_its_item(client):
    done = await ready([client.submit(Unreadable), *client.map(abs, range(-3, 0))])
    futures = schedule([lambda w, f=f: f for f in done], ["w"], buffer=4)
    bad, *good = await asyncio.gather(*futures, return_exceptions=True)
    assert isinstance(bad, ZeroDivisionError) and good == [3, 2, 1]


def test_the_cluster_forgets_results_without_a_garbage_collection(client):
    gc.disable()
    try:
        futures = schedule([lambda c, n=n: c.submit(abs, -n) for n in range(10)], [client])
        assert results(futures) == list(range(10))
        until(lambda: not client.futures)
    finally:
        gc.enable()


def test_closing_the_client_ends_every_item(client):
    other = Client(client.scheduler.address)
    work = [lambda c, n=n: c.submit(abs, n, workers=["nobody"]) for n in range(10)]
    futures = schedule(work, [other])
    until(lambda: len(other.futures) == 2)
    other.close()
    assert all(future.exception(PATIENCE) for future in futures)


def test_an_item_that_is_submitted_while_the_client_closes(client):
    other = Client(client.scheduler.address)
    close_pool, futures = other.rpc.close, []

    async def submit_and_close():  # By now Dask has cancelled the futures that it knows.
        futures.extend(schedule([lambda c: c.submit(abs, 1)], [other]))
        await until_async(lambda: other.futures or futures[0].done())
        await close_pool()

    other.rpc.close = submit_and_close
    other.close()
    assert futures[0].exception(PATIENCE)


def test_a_notebook_cell_may_block_its_loop(client):
    async def cell():
        work = [lambda c, n=n: c.submit(abs, -n) for n in range(10)]
        return results(schedule(work, [client]))

    assert asyncio.run(cell()) == list(range(10))


@with_async_client(2)
async def test_an_asynchronous_client(client):
    work = [lambda c, n=n: c.submit(abs, -n) for n in range(10)]
    work.append(lambda c: asyncio.create_task(asyncio.sleep(0, 10)))
    assert await asyncio.gather(*schedule(work, [client])) == list(range(11))
