import asyncio
import concurrent.futures
import gc
import pickle
import queue
import threading
import weakref
from functools import partial

import dask
import dask.array as da
import pytest
from clusters import PATIENCE, addresses, until, until_async, with_async_client
from distributed import Client, Event, get_client, wait
from waitables import LAZY, finished, gated, lazy_frame

from dask_gang import is_ready, on_done, ready


@pytest.fixture
def client(own_client):
    return own_client


class Gated:
    def wait(self):
        return gated(7)


class Counted:
    """Counts how often it is pickled, which is how data moves."""

    moves = 0

    def __reduce__(self):
        Counted.moves += 1
        return Counted, ()


PENDING = {
    "future": lambda client: client.submit(gated),
    "actor": lambda client: client.submit(Gated, actor=True).result().wait(),
    "standard": lambda client: client.get_executor().submit(gated),
    "nest": lambda client: {"a": [1, (finished(), {client.submit(gated)})], "b": None},
    "keys": lambda client: {client.submit(gated): "what it is for"},
    "view": lambda client: {"a": client.submit(gated)}.values(),
    "delayed future": lambda client: dask.delayed(client.submit(gated)),
    **{name: (lambda client, make=make: client.persist(make())) for name, make in LAZY.items()},
}


@pytest.mark.parametrize("kind", PENDING)
def test_every_kind(client, kind):
    x = PENDING[kind](client)
    calls = []
    handle = on_done(x, lambda y: calls.append(y) or is_ready(y))

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ready(x), 0.05)
        assert not is_ready(x) and not calls
        waiting = asyncio.create_task(ready(x))
        await asyncio.sleep(0)
        Event("gate").set()
        assert await waiting is x

    asyncio.run(main())
    assert handle.result(PATIENCE) is True
    assert on_done(x, is_ready).result(PATIENCE) is True
    assert len(calls) == 1 and calls[0] is x


def test_a_collection_derived_from_a_persisted_one_is_not_persisted(client):
    for x in (da.ones(4, chunks=2), lazy_frame()):
        with pytest.raises(ValueError, match="not persisted"):
            is_ready(client.persist(x) + 1)


def test_bad_arguments(client):
    async def callback(x):
        pass

    with pytest.raises(TypeError, match="callback must be callable"):
        on_done(1, None)
    with pytest.raises(TypeError, match="none is running"):
        on_done(1, callback)
    with pytest.raises(TypeError, match="pass a list"):
        is_ready(future for future in [finished()])
    coroutine = callback(1)
    with pytest.raises(TypeError, match="create_task"):
        is_ready(coroutine)
    coroutine.close()
    with pytest.raises(ValueError, match="bind_client"):
        is_ready(pickle.loads(pickle.dumps(client.submit(abs, 1))))


def test_failed_and_cancelled_futures_are_ready(client):
    failing = client.submit(divmod, 1, 0)
    cancelled = client.submit(abs, 1, workers=["nobody"])
    standard = concurrent.futures.Future()
    handle = on_done([failing, cancelled, standard], is_ready)
    cancelled.cancel()
    standard.cancel()
    assert handle.result(PATIENCE)


def test_no_data_moves_and_no_thread_or_task_waits(client):
    Counted.moves = 0
    gate = client.submit(gated)
    futures = [client.submit(lambda _: Counted(), gate, pure=False) for _ in range(200)]
    count_tasks = partial(client.run_on_scheduler, lambda: len(asyncio.all_tasks()))
    until(lambda: any(client.processing().values()))
    threads, tasks = threading.active_count(), count_tasks()
    handles = [on_done(future, is_ready) for future in futures]
    assert count_tasks() < tasks + 100 and threading.active_count() < threads + 15
    Event("gate").set()
    assert all(handle.result(PATIENCE) for handle in handles)
    asyncio.run(ready(futures))
    assert Counted.moves == 0
    futures[0].result()
    assert Counted.moves


def test_a_callback_fires_with_every_reference_dropped(client):
    results = queue.Queue()
    on_done(client.submit(gated, 5), lambda future: results.put(future.result()))
    gc.collect()
    Event("gate").set()
    assert results.get(timeout=PATIENCE) == 5
    until(lambda: not client.futures)


@pytest.mark.parametrize("own_loop", [False, True])
def test_callbacks_fire_when_the_client_closes(client, own_loop):
    other = Client(client.scheduler.address if own_loop else client.cluster)
    with other.as_current():
        actor = other.submit(Gated, actor=True).result()
    calls, unwatched = [], actor.wait()
    xs = [actor.wait(), *other.map(abs, range(100), workers=["nobody"])]
    handles = [on_done(x, calls.append) for x in xs]
    other.close()
    try:
        assert not concurrent.futures.wait(handles, 20).not_done
        assert len(calls) == len(xs)
        assert on_done([xs, unwatched], is_ready).result(PATIENCE)
    finally:
        Event("gate", client).set()


def test_a_lost_result_is_not_ready(fresh_client):
    first = addresses(fresh_client)[0]
    Event("gate").set()
    lost = fresh_client.submit(gated, 1, workers=[first], allow_other_workers=True)
    scattered = fresh_client.scatter(2, workers=[first])
    wait(lost)
    other = concurrent.futures.Future()
    handle = on_done([lost, other], lambda x: x[0].status)
    Event("gate").clear()
    fresh_client.sync(fresh_client.cluster.scheduler.remove_worker, first, stimulus_id="test")
    until(lambda: not is_ready(lost))
    other.set_result(None)
    assert on_done(scattered, lambda f: f.status).result(PATIENCE) == "cancelled"
    assert not handle.done() and not handle.running()
    Event("gate").set()
    assert handle.result(PATIENCE) == "finished"


def test_callbacks_may_block_read_and_submit(client):
    release = threading.Event()
    for _ in range(2000):  # Earlier quick callbacks must not make threads look idle.
        last = on_done(1, id)
    last.result(PATIENCE)
    slow = [on_done(1, lambda _: release.wait(PATIENCE)) for _ in range(15)]
    quick = on_done(client.submit(abs, -1), lambda f: client.submit(abs, -f.result() - 1).result())
    assert quick.result(PATIENCE) == 2
    assert not any(handle.done() for handle in slow)
    release.set()
    assert all(handle.result(PATIENCE) for handle in slow)


def test_async_callbacks_run_on_the_loop_that_registered_them(client):
    async def callback(future):
        await asyncio.sleep(0)
        return asyncio.get_running_loop()

    async def main():
        for function in (callback, partial(callback), lambda future: callback(future)):
            future = client.submit(abs, 1, pure=False)
            assert await on_done(future, function) is asyncio.get_running_loop()

    asyncio.run(main())


def test_a_cancelled_handle_frees_what_it_held(client):
    class Callback:
        def __call__(self, x):
            raise AssertionError("it was cancelled")

    callback, standard = Callback(), concurrent.futures.Future()
    reference = weakref.ref(callback)
    handle = on_done([client.submit(abs, 1, workers=["nobody"]), standard], callback)
    del callback
    until(lambda: client.cluster.scheduler.tasks)
    assert handle.cancel() and handle.cancelled()
    until(lambda: reference() is None and not client.cluster.scheduler.tasks)
    for _ in range(100):
        on_done(standard, print).cancel()
    assert len(standard._done_callbacks) == 1 and not standard._done_callbacks[0].args[0]


@with_async_client(1)
async def test_an_asynchronous_client(client):
    future = client.submit(gated, 4)

    async def read(future):
        return await future

    handle = on_done(future, read)
    waiting = asyncio.create_task(ready(future))
    await until_async(lambda: future._state._event)
    waiting.cancel()
    await Event("gate").set()
    assert await handle == 4
    assert await (await ready(future)) == 4


def test_ready_in_an_ordinary_task_gives_up_its_slot(client):
    def parent(address):
        child = get_client().submit(abs, -2, workers=[address])
        return asyncio.run(ready(child)).result()

    address = addresses(client)[0]
    assert client.submit(parent, address, workers=[address]).result(PATIENCE) == 2
