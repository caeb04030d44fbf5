"""Requests that wait for a gang of their own client."""

import asyncio
import re
import warnings

import distributed
import pytest
from clusters import until, until_async, with_async_client
from distributed import Client, Event
from leases import queue_up, where

from dask_gang import MultiLock, force_release, reserve, status, submit_gang

WAITS = {
    "gang": lambda workers: reserve(workers=workers).acquire().release(),
    "size": lambda workers: reserve(3).acquire().release(),
    "submit_gang": lambda workers: submit_gang(where, workers=workers).result(),
    "lock": lambda workers: MultiLock(workers).acquire(),
    "stock lock": lambda workers: distributed.MultiLock(workers).acquire(),
}


@pytest.fixture
def client(own_client):
    return own_client


@pytest.fixture
def advice(recwarn):
    return lambda: [str(w.message) for w in recwarn if "gang.use()" in str(w.message)]


@pytest.mark.parametrize("kind", WAITS)
def test_a_thread_that_waits_for_its_block_is_warned(client, threads, advice, kind):
    with reserve(2, name="search") as gang:
        waiter = threads.submit(WAITS[kind], gang.workers)
        (text,) = until(advice)
        assert "'search'" in text and "thread" in text
    waiter.result()


@with_async_client(1)
async def test_a_cell_that_is_run_twice_says_how_to_release_the_first(client):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        await reserve(1).acquire()
        second = asyncio.ensure_future(reserve(1).acquire())
        text = str((await until_async(lambda: caught))[0].message)
    assert "gang.use()" in text and "gang.release()" in text
    await force_release(re.search(r"force_release\('(.*)'\)", text)[1])
    await (await second).release()


def test_a_queue_gets_one_warning_which_is_never_an_error(client, caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*gang.use")
        gang = reserve().acquire()
        futures = [submit_gang(where, size=1) for _ in range(20)]
        until(lambda: len(status().waiters) == 20 and "gang.use()" in caplog.text)
        gang.release()
        assert all(future.result() for future in futures)
    assert caplog.text.count("gang.use()") == 1


def test_other_waits_are_not_warned(client, threads, advice):
    own = reserve(1).acquire()
    assert not MultiLock(own.workers).acquire(blocking=False)
    with Client(client.scheduler.address, set_as_default=False) as other:
        waiters = [queue_up(threads, reserve(workers=own.workers, client=other).acquire)]
        theirs = reserve(1, client=other).acquire()
        waiters.append(queue_up(threads, reserve(workers=theirs.workers).acquire))
        running = submit_gang(lambda rank: Event("go").wait(), size=2)
        busy = until(lambda: running.attempts)[0].workers
        waiters.append(queue_up(threads, reserve(workers=busy).acquire))
        status()
        assert not advice()
        Event("go").set()
        running.result()
        own.release(), theirs.release()
        for waiter in waiters:
            waiter.result().release()
