"""`gather` resolves every kind of future that dask-gang returns, for every kind of caller."""

import concurrent.futures

import pytest
from clusters import with_async_client
from distributed import Client, Event, get_client

from dask_gang import Pool, gather, on_done, schedule, spawn, submit_gang, task


class Parser:
    def parse(self, text):
        return int(text)

    def wait(self, name):
        return Event(name).wait()


def every_kind(pool):
    client = get_client()
    return {
        "pool": [pool.submit("parse", "1")],
        "gang": submit_gang(lambda rank: 2, size=1),
        "on_done": on_done(client.submit(int, "0"), lambda future: 3),
        "schedule": schedule([lambda x: client.submit(int, x)], ["4"]),
        "spawn": (spawn(int, "5"), client.submit(int, "6")),
    }


RESULTS = {"pool": [1], "gang": [2], "on_done": 3, "schedule": [4], "spawn": (5, 6)}


def plain():
    with Pool(Parser, size=1) as pool:
        return gather(every_kind(pool))


async def awaiting():
    async with Pool(Parser, size=1) as pool:
        return await gather(every_kind(pool))


def test_on_a_client(client):
    assert plain() == RESULTS


@pytest.mark.parametrize(
    "function", [plain, task(plain), task(awaiting)], ids=["undecorated", "def", "async"]
)
def test_in_a_task(client, function):
    assert client.submit(function).result() == RESULTS


@with_async_client(2)
async def test_on_an_asynchronous_client(client):
    assert await awaiting() == RESULTS


@with_async_client(1)
async def test_on_an_asynchronous_client_that_is_not_the_default(client):
    address = client.scheduler.address
    await client.close()
    async with Client(address, asynchronous=True, set_as_default=False) as other:
        async with Pool(Parser, size=1, client=other) as pool:
            assert await gather([pool.submit("parse", "1")]) == [1]


def test_a_failure_is_raised_at_once_and_leaves_the_others_running(client):
    with Pool(Parser, size=1) as slow, Pool(Parser, size=1) as quick:
        waiting = slow.submit("wait", "go")
        with pytest.raises(ValueError, match="invalid literal"):
            gather([waiting, quick.submit("parse", "x")])
        cancelled = on_done(waiting, bool)
        assert cancelled.cancel()
        with pytest.raises(concurrent.futures.CancelledError):
            gather([waiting, cancelled])
        Event("go").set()
        assert gather(waiting) is True
