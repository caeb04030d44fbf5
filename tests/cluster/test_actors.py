import asyncio
import os
import signal
import threading
import traceback
import weakref

import dask.array as da
import pytest
from clusters import other_client, until, until_async, with_async_client
from distributed import Event, get_client, get_worker
from distributed.security import Security

from dask_gang import GangError, LeaseLostError, WorkerLostError
from dask_gang._hosting.actor import Actor
from dask_gang._hosting.scheduler import HostingService
from dask_gang._hosting.worker import HostService
from dask_gang._runtime import clients

alive = weakref.WeakSet()
seen = []


class Thing:
    def __init__(self, total=0):
        self.total = total + 0
        alive.add(self)

    def add(self, amount):
        seen.append(amount)
        self.total += amount
        return self.total

    def run(self, function, *args):
        return function(*args)

    def hold(self):
        Event("entered").set()
        Event("leave").wait()

    async def later(self, value):
        await asyncio.sleep(0)
        return value


@pytest.fixture(autouse=True)
def forget_earlier_actors():
    alive.clear()


def explode(error):
    raise error


def first_worker(client):
    return min(client.cluster.scheduler.workers)


def service(client):
    return client.cluster.scheduler.plugins["dask-gang"].service(HostingService)


def create(client, *args):
    return Actor.create(client, first_worker(client), Thing, args, label="the thing")


async def held(actor):
    call = asyncio.ensure_future(actor.call("hold"))
    await Event("entered").wait()
    return call


@with_async_client(2)
async def test_calls_run_in_order_on_a_thread_of_the_worker(client):
    actor = await create(client, 10)
    assert await asyncio.gather(*(actor.call("add", 1) for _ in range(50))) == list(range(11, 61))
    assert await actor.call("run", lambda: get_worker().address) == actor.address
    assert "the thing" in await actor.call("run", lambda: threading.current_thread().name)
    assert await actor.call("run", lambda: get_client().submit(abs, -3).result()) == 3
    assert await actor.call("later", value=5) == 5
    assert len(alive) == 1
    await actor.close()
    assert not alive and not service(client).hosts
    with pytest.raises(GangError, match="the thing was closed"):
        await actor.call("add", 1)


@with_async_client(1)
async def test_errors_come_back_and_the_actor_lives_on(client):
    actor = await create(client)
    with pytest.raises(KeyError) as caught:
        await actor.call("run", explode, KeyError("k"))
    assert "explode" in "".join(traceback.format_tb(caught.value.__traceback__))
    for error in (SystemExit(3), StopIteration(), asyncio.CancelledError()):
        with pytest.raises(GangError, match=type(error).__name__):
            await actor.call("run", explode, error)
    with pytest.raises(TypeError, match=r"result.* pickled"):
        await actor.call("run", lambda: threading.Lock())
    with pytest.raises(TypeError, match=r"argument .*add\(\).* pickled"):
        await actor.call("add", threading.Lock())
    assert await actor.call("add", 2) == 2


@with_async_client(1)
async def test_a_failed_creation_leaves_nothing(client):
    with pytest.raises(TypeError, match="concatenate"):
        await create(client, "text")
    with pytest.raises(WorkerLostError, match=r"nowhere.* not in the cluster"):
        await Actor.create(client, "nowhere", Thing, label="it")
    await until_async(lambda: not service(client).hosts)


@with_async_client(1)
async def test_cancelled_calls_are_skipped(client):
    actor = await create(client)
    running = await held(actor)
    skipped = asyncio.ensure_future(actor.call("add", 100))
    await asyncio.sleep(0)
    skipped.cancel()
    (worker,) = client.cluster.workers.values()
    host = worker.extensions["dask-gang"].service(HostService)
    await until_async(lambda: host.hosts[actor.id]._skipped)
    await Event("leave").set()
    await running
    assert await actor.call("add", 1) == 1


@with_async_client(2)
async def test_closing_under_a_running_call(client):
    actor = await create(client)
    assert not service(client).busy()
    running = await held(actor)
    seen.clear()
    queued = asyncio.ensure_future(actor.call("add", 1))
    await asyncio.sleep(0)
    await actor.close()
    for call in (running, queued):
        with pytest.raises(GangError, match="closed"):
            await call
    await until_async(lambda: service(client).hosts[actor.id].stopping)
    await client.run(lambda: None)
    scheduler = client.cluster.scheduler
    assert service(client).busy() and scheduler.adaptive_target() == 1
    assert actor.address not in scheduler.workers_to_close(n=2)
    await Event("leave").set()
    await until_async(lambda: not service(client).hosts)
    assert not seen


@with_async_client(2)
async def test_futures_arrive_as_values_and_collections_as_they_are(client):
    other = max(client.cluster.scheduler.workers)
    actor = await create(client, client.submit(abs, -5, workers=[other]))
    assert await actor.call("run", sum, [client.submit(abs, -1), await client.scatter(2)]) == 3
    assert await actor.call("add", 0) == 5
    array = client.persist(da.ones(4, chunks=2))
    assert await actor.call("run", lambda x: x.sum().compute(scheduler=get_client()), array) == 4
    with pytest.raises(ZeroDivisionError):
        await actor.call("add", client.submit(divmod, 1, 0))
    cancelled = client.submit(abs, 1, workers=["nobody"])
    await cancelled.cancel()
    with pytest.raises(GangError, match="was cancelled"):
        await actor.call("add", cancelled)


@with_async_client(1)
async def test_restart_ends_actors(client):
    actor = await create(client)
    lost = asyncio.get_running_loop().create_future()
    actor.on_lost(lost.set_result)
    await client.restart(wait_for_workers=False)
    assert isinstance(await lost, (LeaseLostError, WorkerLostError))
    await until_async(lambda: not alive and not service(client).hosts)


def test_a_killed_worker_is_named(process_client):
    client = process_client

    async def main():
        actor = await create(client)
        lost = []
        actor.on_lost(lost.append)
        with pytest.raises(WorkerLostError, match=actor.address):
            await actor.call("run", lambda: os.kill(os.getpid(), signal.SIGKILL))
        actor.on_lost(lost.append)
        assert lost == [actor.error] * 2 and actor.delivered == 1

    clients.call_sync(client, main)


def test_actors_end_with_their_client(client):
    source = """
        from dask_gang._hosting.actor import Actor
        address = min(client.nthreads())
        client.sync(Actor.create, client, address, dict, label="it")
        print("made")
        sys.stdin.read()
    """
    with other_client(client, source) as process:
        assert process.stdout.readline() == "made\n"
        assert len(service(client).hosts) == 1
    until(lambda: not service(client).hosts)


@with_async_client(1, protocol="tls://", security=Security.temporary())
async def test_tls(client):
    actor = await create(client)
    assert actor.address.startswith("tls://")
    assert await actor.call("add", 1) == 1


@with_async_client(1)
async def test_a_reply_does_not_wait_for_a_slow_call_behind_it(client):
    actor = await create(client)
    quick = [asyncio.ensure_future(actor.call("add", 1)) for _ in range(5)]
    slow = await held(actor)
    assert await asyncio.gather(*quick) == [1, 2, 3, 4, 5]
    assert not slow.done()
    await Event("leave").set()
    await slow
