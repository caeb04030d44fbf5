"""Workers that lack the package, modules that set signal handlers, and ``dask gang check``."""

import importlib
import os
import signal
import subprocess
import sys

import dask
import pytest
from clusters import TESTS, addresses, python, start_cluster, until
from distributed import Client

from dask_gang import GangError, GangPlugin, Pool, gather, reserve, spawn, status, submit_gang, task
from dask_gang._dask.shielding import functions_in

WORKER = """
    import asyncio, distributed, sys
    {damage}
    async def main():
        options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", nthreads=1)
        async with distributed.Worker(sys.argv[1], **options) as worker:
            print(worker.address)
            await worker.finished()
    asyncio.run(main())
"""
MISSING = "sys.modules['dask_gang'] = None"


@task
def by_name(value):
    return value


def worker(client, damage):
    return python(WORKER.format(damage=damage), client.scheduler.address)


def check(client):
    command = [sys.executable, "-m", "dask", "gang", "check", "--timeout", "60s"]
    done = subprocess.run(
        [*command, client.scheduler.address],
        env={**os.environ, "PYTHONPATH": str(TESTS.parent)},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    return done.returncode, [line for line in done.stdout.splitlines() if "FAULT" in line]


@pytest.mark.slow
def test_a_task_fails_on_a_worker_without_the_package_which_lives():
    with start_cluster(0) as cluster, Client(cluster) as client, worker(client, MISSING) as bare:
        address = bare.stdout.readline().strip()
        for is_registered in (False, True):
            if is_registered:
                client.register_plugin(GangPlugin())
            futures = [
                client.submit(by_name, 1, pure=False),
                client.submit(task(lambda: 1), pure=False),
                client.compute(dask.delayed(by_name)(1)),
                spawn(abs, -1),
            ]
            for future in futures:
                with pytest.raises(ImportError, match="Install dask-gang") as caught:
                    future.result(30)
                assert address in str(caught.value)
            assert client.submit(len, bytes(2**21), pure=False).result(30) == 2**21
            assert ("dask-gang" in cluster.scheduler.plugins) == is_registered
        assert addresses(client) == [address]
        code, faults = check(client)
        assert code == 1 and f"cannot be imported on worker {address}" in faults[0]


def test_a_fused_task_is_found():
    from dask._task_spec import Task, TaskRef

    fused = Task.fuse(Task("a", by_name, 1), Task("b", abs, TaskRef("a")))
    assert by_name in list(functions_in(fused))


@pytest.mark.slow
def test_a_task_on_an_unfit_worker_names_the_cause():
    damage = "import dask; dask.config.set({'gang.tasks.patience': 'soon'})"
    with start_cluster(0) as cluster, Client(cluster) as client, worker(client, damage):
        client.register_plugin(GangPlugin())
        until(lambda: status().unfit)
        with pytest.raises(GangError, match="soon"):
            client.submit(by_name, 1).result(20)


HANDLING = """
import signal
from signal import signal as set_handler

def handler(*args): ...
set_handler(signal.{name}, handler)

def is_set(*args):
    return signal.getsignal(signal.{name}) is handler

class Actor:
    is_set = is_set
"""


def test_a_module_may_set_a_signal_handler_on_import(tmp_path, monkeypatch):
    names = ["SIGUSR1", "SIGWINCH", "SIGURG"]
    for name in names:
        (tmp_path / f"sets_{name}.py").write_text(HANDLING.format(name=name))
    monkeypatch.syspath_prepend(tmp_path)
    before = {name: signal.getsignal(signal.Signals[name]) for name in names}
    ranks, actors, _ = (importlib.import_module(f"sets_{name}") for name in names)
    for name, handler in before.items():
        signal.signal(signal.Signals[name], handler)

    @task
    def parent():
        # The child's module is loaded only here and, once it has moved, on the other worker.
        module = sys.modules["sets_SIGURG"]
        return gather([spawn(slowly, module.is_set) for _ in range(20)])

    def slowly(is_set):
        import time

        time.sleep(0.05)
        return is_set() and os.getpid()

    def sets_it_later(rank):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    with start_cluster(2, processes=True) as cluster, Client(cluster) as client:
        assert submit_gang(ranks.is_set, size=2).result(30) == [True, True]
        with Pool(actors.Actor, size=1) as pool:
            assert pool.submit("is_set").result(30)
        first = addresses(client)[:1]
        client.run(lambda: bool(importlib.import_module("sets_SIGURG")), workers=first)
        until(lambda: len(set(client.submit(parent, workers=first, pure=False).result())) == 2)
        with pytest.raises(ValueError, match='needs isolation="process"'):
            submit_gang(sets_it_later, size=1).result(30)


def test_check_passes_a_sound_cluster_without_waiting_for_its_gangs(process_client):
    with reserve(exclusive=True):
        assert check(process_client) == (0, [])
    until(lambda: not status().processes)


@pytest.mark.slow
def test_check_finds_a_worker_that_cannot_start_processes():
    damage = "sys.executable = '/no/python'"
    with start_cluster(0) as cluster, Client(cluster) as client:
        assert check(client) == (1, ["FAULT  workers: there is none, so none was checked"])
        with worker(client, damage) as process:
            address = process.stdout.readline().strip()
            code, (fault,) = check(client)
    assert code == 1 and "process isolation" in fault and address in fault
