"""Faults that must end in an error with their cause, and leave nothing held."""

import asyncio
import os
import pickle
import signal
import threading
from functools import reduce
from unittest import mock

import dask
import pytest
from clusters import addresses, other_client, start_cluster, until, with_async_client
from distributed import Client, WorkerPlugin
from distributed.protocol.pickle import dumps
from leases import is_empty, queue_up, where

from dask_gang import (
    GangError,
    GangPlugin,
    LeaseLostError,
    MultiLock,
    reserve,
    status,
)
from dask_gang._channel.bootstrap import Recipe
from dask_gang._channel.worker import Agent
from dask_gang._leases.lease import LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._tasks.worker import TaskRuntime


def leases_of(client):
    client.register_plugin(GangPlugin())
    return client.cluster.scheduler.plugins["dask-gang"].service(LeaseService)


def fail(*args, **kwargs):
    raise RuntimeError("broken")


def test_a_bad_setting_is_named_with_its_worker():
    with start_cluster(1) as cluster, Client(cluster) as client:
        with dask.config.set({"gang.tasks.patience": "soon"}):
            with pytest.raises(GangError, match=r"gang.tasks.patience.*'soon'") as caught:
                reserve(1).acquire()
        (address,) = addresses(client)
        assert address in str(caught.value)
        assert "soon" in status().unfit[address]
        assert "Unfit workers" in repr(status())
        assert client.submit(abs, -1).result() == 1


def test_an_unknown_key_is_named_before_anything_is_held(client):
    with dask.config.set({"gang.max-name": 3}), pytest.raises(GangError, match=r"gang.max-name "):
        MultiLock("a").acquire()
    assert is_empty()


def test_a_worker_that_fails_to_set_up_is_unfit(client, monkeypatch):
    monkeypatch.setattr(TaskRuntime, "__init__", fail)
    with pytest.raises(GangError, match="RuntimeError: broken"):
        reserve(1).acquire()
    until(lambda: sorted(status().unfit) == addresses(client))
    assert "gang-drain" not in client.cluster.workers[0].stream_handlers


def test_unregistering_from_the_workers_unregisters_all_of_it(client):
    with pytest.raises(LeaseLostError, match="unregistered"), reserve(2):
        client.unregister_worker_plugin("dask-gang")
    with reserve() as gang:
        assert gang.run(where) == addresses(client)


@with_async_client(1)
async def test_a_plugin_that_is_removed_while_it_connects_leaves_nothing(client):
    connecting = asyncio.Event()

    async def connect(agent):
        connecting.set()
        await asyncio.Event().wait()

    (worker,) = client.cluster.workers.values()
    before, plugin = set(worker.handlers), dumps(Recipe("worker_plugin"))
    with mock.patch.object(Agent, "_connect", connect):
        adding = asyncio.ensure_future(worker.plugin_add(plugin, "dask-gang"))
        await connecting.wait()
    assert set(worker.handlers) > before
    await worker.plugin_remove("dask-gang")
    assert set(worker.handlers) == before and await adding == {"status": "OK"}


def test_a_worker_whose_plugin_is_replaced_is_unfit(client):
    client.register_plugin(GangPlugin())
    client.register_plugin(WorkerPlugin(), name="dask-gang")
    until(lambda: sorted(status().unfit) == addresses(client))
    with pytest.raises(GangError, match="plugin removed"):
        reserve(1).acquire()


class Unloadable:
    def __reduce__(self):
        return fail, ()


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda: threading.Lock(), "serialize"), (lambda: Unloadable(), "broken")]
)
def test_an_input_that_cannot_be_fetched(client, make, cause):
    with reserve(2) as gang:
        good, bad = (client.submit(f, workers=gang.workers[:1]) for f in (int, make))
        with pytest.raises(GangError, match=f"{bad.key}.*{cause}"):
            gang.run(lambda rank, *values: None, good, bad)
    until(is_empty)


@pytest.mark.slow
def test_a_forked_child_does_not_keep_its_parent_in_the_cluster(client):
    source = """
        import os, time, dask_gang
        gang = dask_gang.reserve(1).acquire()
        dask_gang.MultiLock("a").acquire()
        if os.fork() == 0:
            print(os.getpid())
        time.sleep(600)
    """
    clients = set(client.cluster.scheduler.clients)
    with other_client(client, source) as owner:
        child = int(owner.stdout.readline())
        try:
            assert len(status().holders) == 2
            owner.kill()
            until(is_empty)
            until(lambda: set(client.cluster.scheduler.clients) == clients)
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_forked_child_is_told_to_make_a_client_of_its_own(client):
    source = """
        import os
        from dask_gang import GangError, MultiLock
        MultiLock("a").acquire()
        if os.fork() == 0:
            signal.alarm(20)
            try:
                MultiLock("b").acquire(timeout=1)
            except GangError as error:
                print(error)
            own = distributed.Client(sys.argv[1])
            print([MultiLock(name).acquire(blocking=False) for name in "ab"])
            os._exit(0)
        os.wait()
    """
    with other_client(client, source) as owner:
        assert "forked" in owner.stdout.readline()
        assert owner.stdout.readline() == "[False, True]\n"


@pytest.mark.parametrize("hook", ["lease_ended", "lease_freed", "describe_lease"])
def test_an_observer_that_raises_frees_the_names(client, threads, logged_errors, hook):
    observers = leases_of(client).observers
    observers.insert(0, type("Broken", (LeaseObserver,), {hook: fail})())
    with reserve(exclusive=True):
        waiter = queue_up(threads, MultiLock(addresses(client)).acquire)
    assert waiter.result()
    assert client.submit(abs, -1).result() == 1
    assert "broken" in logged_errors[0]
    del observers[0]
    logged_errors.clear()


def test_the_deepest_and_the_longest_name_work(client, threads):
    names = [reduce(lambda name, _: (name,), range(100), 1), "x" * 2**20]
    with MultiLock(names) as lock:
        assert lock.held == tuple(names)
        assert not threads.submit(MultiLock(names).acquire, timeout=0.01).result()
        assert "x" * 10 in repr(status())
    assert is_empty()


def test_a_copy_of_a_released_gang_refuses_its_block(client):
    with reserve(1) as gang:
        copy = pickle.loads(pickle.dumps(gang))
        with copy.use():
            assert client.submit(where).result() == gang.workers[0]
    for block in (copy.use(), copy):
        with pytest.raises(LeaseLostError, match="released"), block:
            pass


@with_async_client(1)
async def test_a_copy_of_a_released_gang_on_an_asynchronous_client(client):
    async with reserve(1) as gang:
        copy = pickle.loads(pickle.dumps(gang))
    for block in (copy.use(), copy):
        with pytest.raises(LeaseLostError, match="released"):
            async with block:
                pass
    with pytest.warns(UserWarning, match="unreserved"), copy.use():
        await status()
        await status()
