"""Large arguments and results: their rate, and what they cost the scheduler, on both routes."""

import asyncio
import statistics
import threading
import time
from contextlib import contextmanager

import dask
import numpy as np
import psutil
from common import median_seconds, report, scheduler_seconds, separate_client
from distributed import Client

from dask_gang import Pool, reserve

MB = 10**6
ITEMS = 40


class Mover:
    def __init__(self):
        self.array = np.ones(10 * MB, "u1")

    def take(self, array):
        pass

    def give(self, _):
        return self.array

    def echo(self, array):
        return array


def start_timing_the_loop(dask_scheduler):
    async def tick():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.002)
            dask_scheduler.pause = max(dask_scheduler.pause, time.perf_counter() - start)

    dask_scheduler.pause = 0
    dask_scheduler.ticking = asyncio.ensure_future(tick())


def longest_pause(dask_scheduler):
    dask_scheduler.ticking.cancel()
    return dask_scheduler.pause


@contextmanager
def growth_of(process):
    """Yields a list, whose one number ends as the most bytes that the process has gained."""
    before, most, done = process.memory_info().rss, [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            most[0] = max(most[0], process.memory_info().rss - before)

    (thread := threading.Thread(target=watch)).start()
    yield most
    done.set()
    thread.join()


def cpu_seconds(work):
    """The CPU time of this process, the scheduler and the workers together."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    start = sum(sum(process.cpu_times()[:2]) for process in processes)
    work()
    return sum(sum(process.cpu_times()[:2]) for process in processes) - start


def load_on_the_scheduler(client, route):
    scheduler = psutil.Process(client.run_on_scheduler(lambda: psutil.Process().pid))
    array = np.ones(1000 * MB, "u1")
    with reserve(2) as gang:
        gang.run(lambda rank: None)
        client.run_on_scheduler(start_timing_the_loop)
        with growth_of(scheduler) as grown:
            cpu = scheduler_seconds(client, lambda: gang.run(lambda rank, x: x, array))
        pause = client.run_on_scheduler(longest_pause)
    report(
        f"1 GB to two ranks and back, {route}",
        f"scheduler: +{grown[0] / MB:.0f} MB, longest pause {pause * 1000:.0f} ms, {cpu:.2f} s CPU",
        "under 100 MB and 50 ms",
        grown[0] < 100 * MB and pause < 0.05,
    )


def echo(client, pool, route):
    array = np.ones(100 * MB, "u1")

    def ours():
        for _ in range(5):
            pool.submit("echo", array).result()

    def stock():
        for _ in range(5):
            client.gather(client.scatter(array, hash=False))

    ours(), stock()
    ratios = [cpu_seconds(ours) / cpu_seconds(stock) for _ in range(5)]
    ratio = statistics.median(ratios)
    cpu = scheduler_seconds(client, ours) / 5
    report(
        f"CPU of a pool's echo of 100 MB, {route}, against `scatter` and `gather`",
        f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); scheduler {cpu * 1000:.0f} ms",
        "at most 1.5x",
        ratio <= 1.5,
    )


def rates(client, pool, route):
    # They all differ, since equal arguments would be sent once.
    arrays = [np.full(10 * MB, n, "u1") for n in range(ITEMS)]
    futures = client.scatter(arrays, hash=False)
    for what, ours, stock, name in (
        (
            "arguments",
            lambda: pool.map("take", arrays),
            lambda: client.scatter(arrays, hash=False),
            "scatter",
        ),
        (
            "submitted arguments",
            lambda: [one.result() for one in [pool.submit("take", array) for array in arrays]],
            lambda: client.scatter(arrays, hash=False),
            "scatter",
        ),
        (
            "results",
            lambda: pool.map("give", range(ITEMS)),
            lambda: client.gather(futures),
            "gather",
        ),
    ):
        rate, theirs = (10 * ITEMS / taken for taken in median_seconds(ours, stock, repeats=3))
        cpu = scheduler_seconds(client, ours)
        report(
            f"A pool with {ITEMS} {what} of 10 MB, {route}, against `{name}`",
            f"{rate / theirs:.1f}x ({rate:,.0f} against {theirs:,.0f} MB/s); "
            f"scheduler {cpu * 1000:.0f} ms",
            "800 MB/s",
            rate >= 800,
        )


def results_against_a_socket(pool):
    def read():
        """It reads from every page, since a mapping alone has moved nothing."""
        return [one[::4096].sum() for one in pool.map("give", range(ITEMS))]

    def through_a_socket():
        with dask.config.set({"gang.shared-memory": False}):
            read()

    rate, theirs = (10 * ITEMS / s for s in median_seconds(read, through_a_socket, repeats=15))
    report(
        f"A pool with {ITEMS} results of 10 MB that are read, against the same through a socket",
        f"{rate / theirs:.2f}x ({rate:,.0f} against {theirs:,.0f} MB/s)",
        "1.8x",
        rate >= 1.8 * theirs,
    )


def shared_memory():
    """The bytes of this machine that are in files without a name, among others."""
    return psutil.virtual_memory().shared


def to_process_ranks(client):
    array = np.ones(200 * MB, "u1")

    def read(rank, array):
        """It reads from every page, since a mapping alone has moved nothing."""
        total = int(array[::4096].sum())
        rank.barrier()
        return total

    def measure(rank, array):
        read(rank, array)
        used = psutil.Process().memory_full_info().uss, shared_memory()
        rank.barrier()
        return used

    with reserve(4, isolation="process") as gang:
        ours, stock = median_seconds(
            lambda: gang.run(read, array),
            lambda: client.scatter(array, workers=gang.workers[:1], direct=True, hash=False),
        )
        (own, shared), (own_before, shared_before) = (
            zip(*gang.run(measure, one), strict=True) for one in (array, array[:1])
        )
    copies = (sum(own) - sum(own_before) + max(shared) - min(shared_before)) / len(array)
    report(
        "200 MB to four process ranks on one host, against a direct `scatter` to one worker",
        f"{ours / stock:.2f}x the time ({ours * 1000:.0f} against {stock * 1000:.0f} ms); "
        f"{copies:.1f} copies in memory",
        "at most 1.5x, and one copy",
        ours <= 1.5 * stock and copies < 1.5,
    )


def main():
    with separate_client(4) as first:
        to_process_ranks(first)
        # A client that says nothing tries to go direct, while Dask's own calls then do not.
        for route, direct in (("on one host", None), ("relayed", False)):
            with Client(first.scheduler.address, direct_to_workers=direct) as client:
                load_on_the_scheduler(client, route)
                with Pool(Mover) as pool:
                    echo(client, pool, route)
                    if direct is None:
                        rates(client, pool, route)
                        results_against_a_socket(pool)


if __name__ == "__main__":
    main()
