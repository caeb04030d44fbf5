"""Registering and unregistering, and clusters on which the package is missing."""

import asyncio
import threading

import distributed
import pytest
from cases import slow
from clusters import addresses, other_client, python, start_cluster, until
from distributed import Client
from leases import where

import dask_gang
from dask_gang import GangError, GangPlugin, LeaseLostError, MultiLock, _plugin, reserve, status
from dask_gang._channel import scheduler as hub

MISSING = "sys.modules['dask_gang'] = None"
OTHER_VERSION = "import dask_gang._channel.stream as stream; stream.PROTOCOL = 0"
SERVER = """
    import asyncio, distributed, sys
    {damage}
    async def main():
        async with distributed.{server}, host="127.0.0.1", dashboard_address="127.0.0.1:0") as s:
            print(s.address)
            await s.finished()
    asyncio.run(main())
"""


def wrappable():
    return [
        Client._graph_to_futures,
        Client.sync,
        distributed.MultiLock.acquire,
        distributed.worker.tpe_secede,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False])
def test_a_first_call_waits_for_a_worker_that_sets_the_plugin_up(
    client, threads, monkeypatch, is_first
):
    start, begun = _plugin.start_agent, threading.Event()

    async def slowly(worker):
        if worker.name == 0:
            begun.set()
            await asyncio.sleep(1.5)
        return await start(worker)

    monkeypatch.setattr(_plugin, "start_agent", slowly)
    monkeypatch.setattr(hub, "_ANSWERING", 1)
    if not is_first:
        threads.submit(client.register_plugin, GangPlugin())
        begun.wait()
    with reserve(min_size=1) as gang:
        assert gang.workers == addresses(client)


def test_registering_again_keeps_the_state(client):
    client.register_plugin(GangPlugin())
    with MultiLock("a"):
        client.register_plugin(GangPlugin())
        client.register_plugin(GangPlugin(), name="another")
        source = "import dask_gang; client.register_plugin(dask_gang.GangPlugin()); print('ok')"
        with other_client(client, source) as other:
            assert other.stdout.readline() == "ok\n"
        assert len(status().holders) == 1


def test_later_workers_are_covered(client):
    client.register_plugin(GangPlugin())
    client.cluster.scale(5)
    client.wait_for_workers(5)
    with reserve() as gang:
        assert gang.run(where) == addresses(client)


def test_plugin_given_to_the_scheduler():
    options = {"scheduler_kwargs": {"plugins": [GangPlugin()]}}
    with start_cluster(1, **options) as cluster, Client(cluster), reserve() as gang:
        assert gang.run(where) == gang.workers


def test_unregistering_undoes_everything(client):
    scheduler, worker = client.cluster.scheduler, client.cluster.workers[0]

    def snapshot():
        servers = [(dict(s.handlers), dict(s.stream_handlers)) for s in (scheduler, worker)]
        own = [
            {k for k, v in vars(s).items() if hasattr(v, "__wrapped__")}
            for s in (scheduler, worker)
        ]
        return wrappable(), servers, own, set(worker.plugins), set(scheduler.worker_plugins)

    before = snapshot()
    with pytest.raises(LeaseLostError, match="unregistered"), reserve(exclusive=True):
        assert snapshot() != before
        client.unregister_scheduler_plugin("dask-gang")
    until(lambda: snapshot() == before)
    assert client.submit(int).result() == 0
    with reserve() as gang:
        assert gang.run(where) == gang.workers


def test_import_wraps_nothing_and_every_export_exists():
    # The threads of an earlier test's hosts may still be ending.
    until(lambda: not any("dask_gang" in one.__code__.co_filename for one in wrappable()))
    before = wrappable()
    assert all(getattr(dask_gang, name) for name in dask_gang.__all__)
    assert wrappable() == before


@pytest.mark.parametrize(
    ("damage", "text"), [(MISSING, "cannot be imported on"), slow(OTHER_VERSION, "protocol 0")]
)
def test_scheduler_without_the_package(damage, text):
    with python(SERVER.format(damage=damage, server="Scheduler(port=0")) as scheduler:
        with Client(scheduler.stdout.readline().strip()) as client:
            for call in (MultiLock("a").acquire, lambda: client.register_plugin(GangPlugin())):
                with pytest.raises((GangError, ImportError), match=text) as caught:
                    call()
                assert "the scheduler" in str(caught.value)
                assert f"Install dask-gang {dask_gang.__version__}" in str(caught.value)


@pytest.mark.parametrize("registered", [slow(True), False])
@pytest.mark.parametrize(
    ("damage", "text"), [(MISSING, "cannot be imported on"), (OTHER_VERSION, "protocol 0")]
)
def test_worker_without_the_package(client, damage, text, registered):
    if registered:
        client.register_plugin(GangPlugin())
    server = f"Worker({client.scheduler.address!r}"
    with python(SERVER.format(damage=damage, server=server)) as worker:
        address = worker.stdout.readline().strip()
        for options in ({}, {"workers": [address]}, {"size": 5}):
            with pytest.raises(GangError, match=text) as caught:
                reserve(**options).acquire()
            assert address in str(caught.value) and "Install dask-gang" in str(caught.value)
        with reserve(4) as gang:
            assert address not in gang.workers
        assert client.submit(abs, -1, workers=[address]).result() == 1
