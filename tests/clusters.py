"""Clusters on loopback, and waiting for a state of them."""

import asyncio
import contextvars
import functools
import os
import subprocess
import sys
import textwrap
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import dask
from distributed import Client, LocalCluster, Worker
from distributed.core import Status

from dask_gang import GangPlugin

TESTS = Path(__file__).parent
PATIENCE = 60

#: What Dask's validation has found in the clusters of the present test. It fails that test.
invalid_states = []
#: A worker whose state is invalid closes, and reports under these topics if it is still connected.
INVALID_WORKER = ("invalid-worker-transition", "invalid-worker-task-state", "worker-fail-hard")


class ValidatedCluster(LocalCluster):
    """Checks the whole state of its scheduler and of its in-process workers before it closes."""

    def __init__(self, **options):
        self._was_scheduler_set = "scheduler" in dask.config.config
        super().__init__(**options)

    async def _close(self):
        was_running = self.status == Status.running
        if was_running:
            self._validate()
            if self.scheduler.status == Status.closed:
                self.scheduler_comm.timeout = 0.01  # Or Dask tries to reach it for 30 s.
        await super()._close()
        # Dask leaves the workers' own clients to the last worker of the process. If that is of
        # another cluster, their loop has closed by then, and that worker fails to close.
        for client in [one for one in Worker._initialized_clients if one.loop is self.loop]:
            Worker._initialized_clients.discard(client)
            await client._close(fast=True)
        # Dask leaves `scheduler: dask.distributed` set for good if a client is closed inside its
        # own `with` block, or before a client that an in-process worker has made.
        if was_running and not self._was_scheduler_set:
            dask.config.config.pop("scheduler", None)

    def _update_worker_status(self, op, msg):
        # `wait_for_workers` replaces the list of workers, so news of a death may come after it is
        # known. Dask then raises KeyError, when the cluster closes.
        if op != "remove" or msg in self.scheduler_info["workers"]:
            super()._update_worker_status(op, msg)

    def _validate(self):
        for topic in INVALID_WORKER:
            invalid_states.extend(f"{topic}: {e}" for _, e in self.scheduler.get_events(topic))
        workers = [worker for worker in self.workers.values() if isinstance(worker, Worker)]
        for server in (self.scheduler, *workers):
            if server.status == Status.running:
                try:
                    server.validate_state()
                except Exception:
                    invalid_states.append(traceback.format_exc())


def start_cluster(n_workers, *, processes=False, threads_per_worker=1, **options):
    options.setdefault("protocol", "tcp://")
    options.setdefault("dashboard_address", "127.0.0.1:0")
    options.setdefault("memory_limit", 0)
    options["scheduler_kwargs"] = {"dashboard": False, **options.get("scheduler_kwargs", {})}
    # A nanny turns its worker's validation off unless it gets this, whatever the settings say.
    options.setdefault("validate", True)
    # In-process workers would hand the caller's current client, of another cluster, to their tasks.
    return contextvars.Context().run(
        ValidatedCluster,
        n_workers=n_workers,
        processes=processes,
        threads_per_worker=threads_per_worker,
        host="127.0.0.1",
        **options,
    )


def module_client(n_workers, **options):
    """A fixture: the client of one cluster that all tests of a module share."""
    import pytest  # The scripts that tests start import this module too, and need no pytest.

    @pytest.fixture(scope="module")
    def client():
        with start_cluster(n_workers, **options) as cluster, Client(cluster) as client:
            yield client

    return client


@contextmanager
def single_slot():
    """A client of one thread with no limit on patience: a wait that keeps its slot never ends."""
    with (
        dask.config.set({"gang.tasks.patience": None}),
        start_cluster(1) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(GangPlugin())
        yield client


def with_async_client(n_workers, **options):
    """Run an ``async def test(client)`` with an asynchronous client of in-process workers."""

    def decorate(test):
        async def main():
            async with (
                start_cluster(n_workers, asynchronous=True, **options) as cluster,
                Client(cluster, asynchronous=True) as client,
            ):
                await test(client)

        @functools.wraps(test)
        def run():
            asyncio.run(main())

        del run.__wrapped__
        return run

    return decorate


def addresses(client):
    return sorted(client.nthreads())


def until(condition):
    """Wait for a state that no event announces, and return the condition's value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


async def until_async(condition):
    """`until` on a loop. The condition may be a coroutine function."""
    deadline = time.monotonic() + PATIENCE
    while True:
        value = condition()
        if asyncio.iscoroutine(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


@contextmanager
def python(source, *args, **options):
    """Run ``source`` in another process, with pipes to it. It is killed afterwards."""
    path = os.pathsep.join(map(str, [TESTS.parent, TESTS, TESTS / "cluster"]))
    with subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(source), *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def other_client(client, source):
    """Run ``source`` in another process, in which ``client`` is connected to the same cluster."""
    prelude = (
        "import signal, sys, distributed\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "client = distributed.Client(sys.argv[1])\n"
    )
    return python(prelude + textwrap.dedent(source), client.scheduler.address)


def add_worker(client, name):
    cluster = client.cluster
    options = {"nthreads": 1, "host": "127.0.0.1", "memory_limit": 0, "dashboard_address": None}
    cluster.worker_spec[name] = {"cls": Worker, "options": {**options, "name": name}}
    cluster.sync(cluster._correct_state)


def remove_worker(client, name):
    cluster = client.cluster
    cluster.worker_spec.pop(name)
    cluster.sync(cluster.workers.pop(name).close)
