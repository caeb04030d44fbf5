"""What the benchmarks share: clusters, timing and the table of results."""

import logging
import statistics
import time
from contextlib import contextmanager

from distributed import Client, LocalCluster, SubprocessCluster


@contextmanager
def cluster_client(n_workers, threads_per_worker=1, **options):
    """A client of a cluster of worker processes on loopback."""
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def separate_client(n_workers, threads_per_worker=1):
    """Like `cluster_client`, with the scheduler in a process of its own too."""
    with (
        SubprocessCluster(
            host="127.0.0.1",
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            worker_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        if n_workers:
            client.wait_for_workers(n_workers)
        yield client


def scheduler_seconds(client, work):
    """The CPU time that the scheduler's process takes during ``work``."""
    start = client.run_on_scheduler(lambda: time.process_time())
    work()
    return client.run_on_scheduler(lambda: time.process_time()) - start


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(*works, repeats=5):
    """The median time of each of ``works``, run in turns after one warm-up each."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def report(work, measured, target, met):
    """Print one row of a Markdown table."""
    print(f"| {work} | {measured} | {target} | {'met' if met else 'MISSED'} |", flush=True)
