"""The private names that the channel, the locks and the gangs rely on are where we expect them."""

import asyncio
import inspect

import dask.array as da
import dask.dataframe as dd
import distributed
import pandas as pd
import pytest
from clusters import until_async, with_async_client
from distributed import Client, Event, Scheduler, Worker, get_worker, wait
from distributed.multi_lock import MultiLockExtension

from dask_gang._dask import client as client_names
from dask_gang._dask import retiring, steering
from dask_gang._dask import worker as worker_names
from dask_gang._dask.futures import persisted_futures
from dask_gang._dask.patches import _wrapped as wrapped


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (Client, "_close", []),
        (Client, "_graph_to_futures", []),
        (Worker, "execute", ["key", "stimulus_id"]),
        (distributed.worker, "tpe_secede", []),
        (distributed.client, "rejoin", []),
        (Scheduler, "_create_taskstate_from_graph", ["submitting_task", "global_annotations"]),
        (Scheduler, "adaptive_target", []),
        (Scheduler, "remove_plugin", ["name"]),
        (Scheduler, "check_idle_saturated", ["ws"]),
        (Scheduler, "decide_worker_non_rootish", ["ts"]),
        (Scheduler, "decide_worker_rootish_queuing_disabled", ["ts"]),
        (Scheduler, "is_rootish", ["ts"]),
        (Scheduler, "_check_unrunnable_task_timeouts", ["timestamp"]),
        (Scheduler, "add_resources", ["worker"]),
        (Scheduler, "workers_to_close", ["key"]),
        (Worker, "actor_execute", ["actor"]),
        (Scheduler, "stimulus_queue_slots_maybe_opened", ["stimulus_id"]),
        (Scheduler, "restart_workers", ["workers", "on_error", "stimulus_id"]),
        (Scheduler, "retire_workers", ["close_workers", "remove"]),
        (MultiLockExtension, "acquire", ["locks", "id", "timeout", "num_locks"]),
        (MultiLockExtension, "_request_locks", ["locks", "id", "num_locks"]),
    ],
)
def test_method(owner, name, parameters):
    assert set(parameters) <= set(inspect.signature(getattr(owner, name)).parameters)


@with_async_client(1)
async def test_attributes(client):
    scheduler = client.cluster.scheduler
    assert client_names.loop_of(client) is asyncio.get_running_loop()
    assert client_names.scheduler_of(client).address == scheduler.address
    assert {"idle_since", "idle_timeout", "worker_plugins"} <= set(vars(scheduler))
    assert {"idle", "idle_task_count", "running", "unrunnable"} <= set(dir(scheduler))
    assert {"adaptive_target", "multi_lock_acquire", "multi_lock_release"} <= set(
        scheduler.handlers
    )
    stock = scheduler.extensions["multi_locks"]
    assert {"locks", "requests", "requests_left", "events"} <= set(vars(stock))
    assert {"_retain_locks", "_refain_locks"} & set(dir(stock))
    (worker,) = client.cluster.workers.values()
    assert {"plugin-add", "plugin-remove"} <= set(worker.handlers)
    assert {"free-keys", "worker-status-change"} <= set(worker.stream_handlers)


@with_async_client(1)
async def test_running_task(client):
    def in_thread():
        worker_names.leave_thread_pool("thread")
        get_worker().loop.add_callback(worker_names.free_slot, get_worker(), "thread")
        Event("go").wait()
        return worker_names.current_key(get_worker()), worker_names.current_worker() is get_worker()

    async def on_loop():
        return worker_names.current_key(get_worker())

    (worker,) = client.cluster.workers.values()
    future = client.submit(in_thread, key="thread", retries=2)
    await until_async(lambda: worker.state.long_running)
    assert await client.submit(on_loop, key="loop") == "loop"
    assert await client.submit(int) == 0, "the pool has a new thread"
    assert worker_names.cancelled_tasks(worker) == []
    assert worker_names.annotations_of(worker, "thread")["retries"] == 2
    execution = worker_names.execution(worker, "thread")
    assert not execution.done()
    await Event("go").set()
    assert await future == ("thread", True)
    assert execution.done()
    assert await worker_names.fetch(worker, {"thread": [worker.address]}) == {
        "thread": await future
    }


@with_async_client(1)
async def test_failing_a_task_in_each_state(client):
    tasks = client.cluster.scheduler.tasks
    running = client.submit(lambda: Event("go").wait())
    futures = {
        "waiting": client.submit(abs, running),
        "no-worker": client.submit(int, resources={"none": 1}),
        "processing": running,
    }
    for state, future in futures.items():
        await until_async(lambda f=future, s=state: f.key in tasks and tasks[f.key].state == s)
        steering.fail(client.cluster.scheduler, tasks[future.key], KeyError(state))
        with pytest.raises(KeyError, match=state):
            await client_names.settled(future)
    await Event("go").set()
    client.cluster.scheduler.validate_state()


@with_async_client(1)
async def test_futures_of_partitions_and_unique_data(client):
    frame = dd.from_pandas(pd.DataFrame({"a": range(6)}), npartitions=3)
    for lazy in (da.arange(6, chunks=2), frame["a"] + 0):
        assert persisted_futures(lazy) is None
        persisted = client.persist(lazy)
        await wait(persisted)
        parts = await client.gather(persisted_futures(persisted))
        assert [list(part) for part in parts] == [[0, 1], [2, 3], [4, 5]]
    scattered = await client.scatter(b"x" * 1000)
    (address,) = (await client.who_has(scattered))[scattered.key]
    data = retiring.unique_data(client.cluster.scheduler, address)
    assert data.irreplaceable == 1 and data.results > 1 and data.nbytes > 1000


def test_wrapper_under_another_is_switched_off_in_place():
    class Target:
        def method(self):
            return "original"

    ours = wrapped(Target, "method", lambda original, self: f"ours({original(self)})")
    ours.__enter__()
    with wrapped(Target, "method", lambda original, self: f"theirs({original(self)})"):
        assert Target().method() == "theirs(ours(original))"
        ours.__exit__(None, None, None)
        assert Target().method() == "theirs(original)"
    assert Target().method() == "original"
