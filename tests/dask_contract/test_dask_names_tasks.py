"""Fails when Dask moves a private name that `_dask/parking*.py` use."""

import asyncio
import contextvars
import functools
import inspect
import threading

import dask
import distributed.actor
import distributed.utils
import pytest
from clusters import start_cluster, until, until_async, with_async_client
from distributed import Client, Event, as_completed, get_worker, rejoin, threadpoolexecutor, wait
from distributed.utils import SyncMethodMixin, thread_state

from dask_gang._dask import parking
from dask_gang._dask.client import fetch_when_done, loop_of
from dask_gang._dask.patches import Name, patched
from dask_gang._dask.worker import free_slot


@pytest.fixture
def client():
    with start_cluster(1, resources={"GPU": 1}) as cluster, Client(cluster) as client:
        yield client


def on_loop(worker, function, *args):
    async def call():
        return function(*args)

    return asyncio.run_coroutine_threadsafe(call(), loop_of(worker)).result()


def own_function(x=None):
    task = parking.task_of(get_worker(), thread_state.key)
    return parking.function_of(task) is own_function


def test_the_function_of_a_task(client):
    assert client.submit(own_function).result()
    assert client.submit(functools.partial(own_function, 1)).result()
    assert client.gather(client.map(own_function, [1])) == [True]
    assert dask.delayed(own_function)(x=1).compute()
    with dask.annotate(executor="offload"):
        assert not client.submit(own_function, 2).result()


def test_diverting_a_task_from_the_executor(client):
    worker = client.cluster.workers[0]

    async def run(spec, data):
        return "diverted", spec(data)

    async def execute(original, key, **kwargs):
        with parking.Diversion(parking.task_of(worker, key), run):
            return await original(key, **kwargs)

    with patched(None, {Name.EXECUTE: execute}, on=worker):
        assert client.submit(int, "1").result() == ("diverted", 1)
    assert not worker.executor._threads


def test_rescheduling(client):
    runs = []

    async def execute(original, key, **kwargs):
        runs.append(await original(key, **kwargs))
        return parking.rescheduling(key) if len(runs) == 1 else runs[-1]

    with patched(None, {Name.EXECUTE: execute}, on=client.cluster.workers[0]):
        assert client.submit(int).result() == 0
    assert len(runs) == 2


async def wait_without_a_thread():
    await Event("go").wait()


def test_slots_resources_and_cancellation(client):
    worker = client.cluster.workers[0]
    on_scheduler = client.cluster.scheduler.workers[worker.address]
    future = client.submit(wait_without_a_thread, resources={"GPU": 1})
    (task,) = until(lambda: list(parking.tasks_with_slots(worker)))
    assert parking.slots_of(worker) == parking.unseceded_tasks(on_scheduler) == 1
    on_loop(worker, free_slot, worker, task.key)
    until(lambda: parking.unseceded_tasks(on_scheduler) == 0)

    borrower = client.submit(int, resources={"GPU": 1})
    until(lambda: worker.state.constrained)
    assert parking.has_resources(task)
    amounts = on_loop(worker, parking.release_resources, worker, task)
    on_loop(worker, parking.start_tasks, worker)
    borrower.result()
    assert on_loop(worker, parking.acquire_resources, worker, task, amounts)
    assert not on_loop(worker, parking.acquire_resources, worker, task, amounts)

    freed = []
    with parking.after_free_keys(worker, freed.extend):
        future.cancel()
        until(lambda: task.key in freed)
    assert parking.is_cancelled(task)
    Event("go").set()
    until(lambda: worker.state.available_resources == {"GPU": 1})


def thread_names():
    return set(vars(thread_state))


def test_the_state_of_a_tasks_thread(client):
    worker = client.cluster.workers[0]
    stock = client.submit(thread_names).result()
    seen = []

    def carrier():
        with parking.task_thread(worker, "key", "shown", 0, lambda seceded: None):
            threadpoolexecutor.secede()
            rejoin()
            seen.extend([set(vars(thread_state)), worker.get_current_task()])

    thread = threading.Thread(target=contextvars.Context().run, args=(carrier,), daemon=True)
    thread.start()
    thread.join(30)
    assert seen == [stock, "shown"]
    assert not worker.active_threads


def test_a_future_for_another_clients_key(client):
    future = client.submit(int, "7")
    future.result()
    with Client(client.cluster, set_as_default=False) as other:
        assert parking.future_for(other, future.key).result(30) == 7


@with_async_client(1)
async def test_cancelling_safely_spares_a_fetch_that_others_share(client):
    ours, theirs = client.map(int, "12")
    await wait([ours, theirs])
    client._gather_semaphore = asyncio.Semaphore(0)
    cancelled = asyncio.create_task(fetch_when_done([ours], ours.result))
    spared = asyncio.create_task(theirs.result())
    await until_async(lambda: len(client._gather_keys or ()) == 2)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    client._gather_semaphore.release()
    assert await spared == 2


@with_async_client(1)
async def test_cancelling_safely_leaves_no_waiter(client):
    def waiters():
        return [task for task in asyncio.all_tasks() if "_until_done" in repr(task)]

    never = [client.submit(int, n, resources={"none": 1}) for n in "12"]
    cancelled = asyncio.create_task(fetch_when_done(never, lambda: client.gather(never)))
    await until_async(waiters)
    cancelled.cancel()
    await until_async(lambda: not waiters())


@with_async_client(1)
async def test_a_fetch_fails_without_waiting_for_the_other_futures(client):
    futures = [client.submit(int, resources={"none": 1}), client.submit(int, "x")]
    for _ in ("while it waits", "already"):
        with pytest.raises(ValueError, match="invalid literal"):
            await fetch_when_done(futures, lambda: client.gather(futures))


def test_where_dask_blocks(client):
    assert Client.sync is SyncMethodMixin.sync
    assert {"asynchronous", "callback_timeout"} <= set(inspect.signature(Client.sync).parameters)
    assert inspect.unwrap(distributed.actor.sync) is distributed.utils.sync
    actor_future = distributed.actor.ActorFuture(client.loop)
    assert actor_future._io_loop is client.loop
    assert inspect.iscoroutinefunction(actor_future._result)
    completed = as_completed([], timeout=100)
    assert 0 < completed._deadline.remaining <= 100
    assert isinstance(completed.condition, asyncio.Condition)
    assert not completed.futures


def test_where_asyncio_wakes_its_loop():
    for name in ("_make_self_pipe", "_close_self_pipe", "_write_to_self"):
        assert callable(getattr(asyncio.SelectorEventLoop, name))
