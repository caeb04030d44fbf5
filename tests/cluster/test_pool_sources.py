"""`Pool.imap_unordered` over sources that are slow or wait, and with several consumers."""

import asyncio
import itertools
import time

import pytest
from clusters import PATIENCE, until, with_async_client

from dask_gang import Pool, task
from dask_gang._pool import batches


class Echo:
    def echo(self, value):
        return value


async def drain(queue):
    while (item := await queue.get()) is not None:
        yield item


async def count_to_five(pool):
    queue = asyncio.Queue()
    queue.put_nowait(0)
    async for n in pool.imap_unordered("echo", drain(queue)):
        queue.put_nowait(n + 1 if n < 5 else None)
    return n


@with_async_client(1)
async def test_results_may_feed_an_asynchronous_source(client):
    async with Pool(Echo) as pool:
        assert await asyncio.wait_for(count_to_five(pool), PATIENCE) == 5


def test_results_may_feed_an_asynchronous_source_in_a_task(client):
    @task
    def with_its_own_loop():
        with Pool(Echo) as pool:
            return asyncio.run(count_to_five(pool))

    @task
    async def asynchronous():
        async with Pool(Echo) as pool:
            return await count_to_five(pool)

    for function in (with_its_own_loop, asynchronous):
        assert client.submit(function).result(PATIENCE) == 5


@with_async_client(1)
async def test_a_timeout_leaves_the_source_alone_and_closing_stops_the_reading(client):
    queue, stopped = asyncio.Queue(), asyncio.Event()

    async def source():
        try:
            while True:
                yield await queue.get()
        finally:
            stopped.set()

    async with Pool(Echo) as pool:
        iterator = pool.imap_unordered("echo", source())
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.01)
        queue.put_nowait(1)
        assert await anext(iterator) == 1
        iterator.close()
        await asyncio.wait_for(stopped.wait(), PATIENCE)
        assert [n async for n in iterator] == []


@with_async_client(1)
async def test_the_error_of_an_asynchronous_source_comes_after_its_items(client):
    async def source():
        for n in (1, 2, 3, 0):
            yield 6 // n

    results = []
    async with Pool(Echo) as pool:
        with pytest.raises(ZeroDivisionError):
            async for n in pool.imap_unordered("echo", source()):
                results.append(n)
    assert results == [6, 3, 2]


@with_async_client(1)
async def test_coroutines_may_share_an_iterator(client):
    async def consume():
        return [n async for n in iterator]

    async with Pool(Echo) as pool:
        iterator = pool.imap_unordered("echo", range(20))
        shares = await asyncio.wait_for(asyncio.gather(consume(), consume()), PATIENCE)
    assert sorted(itertools.chain(*shares)) == [*range(20)]


def test_a_result_does_not_wait_for_a_slow_source_to_fill_the_buffers(client):
    def source():
        yield next(numbers)
        until(lambda: iterator._feed.outcomes)
        time.sleep(2 * batches._READING)
        yield from numbers

    numbers = itertools.count()
    with Pool(Echo) as pool:
        iterator = pool.imap_unordered("echo", source())
        assert next(iterator) == 0
        assert next(numbers) <= 2
