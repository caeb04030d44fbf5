"""Locks, gangs and the allocator against stock Dask."""

import asyncio
import gc
import random
import statistics
import time
import tracemalloc
from collections import deque

import distributed
from common import cluster_client, median_seconds, report, scheduler_seconds, separate_client

import dask_gang
from dask_gang._leases.allocator import Allocator


def cycles(client, kind, users, each, names_of):
    """``users`` coroutines each take and release a lock ``each`` times."""

    async def user(index):
        rng = random.Random(index)
        for _ in range(each):
            lock = kind(names_of(index, rng), client)
            await lock.acquire()
            await lock.release()

    async def everybody():
        await asyncio.gather(*map(user, range(users)))

    return lambda: client.sync(everybody)


def uncontended(client, kind, count):
    def work():
        lock = kind(["a", "b"], client)
        for _ in range(count):
            lock.acquire()
            lock.release()

    return work


def compare(work, clients, works, count, target, unit="cycles"):
    """``clients`` and ``works`` are pairs: stock Dask's, and then ours."""
    theirs, mine = median_seconds(*works, repeats=9)
    cpu = [scheduler_seconds(*pair) / count * 1e6 for pair in zip(clients, works, strict=True)]
    measured = (
        f"{theirs / mine:.2f}x ({count / mine:,.0f} against {count / theirs:,.0f} {unit}/s; "
        f"scheduler CPU {cpu[1]:,.0f} against {cpu[0]:,.0f} µs each)"
    )
    report(work, measured, f"at least {target}x", theirs / mine >= target)


def locks(stock, ours):
    clients, pairs = (stock, ours), [(stock, distributed.MultiLock), (ours, dask_gang.MultiLock)]
    works = [uncontended(*pair, 500) for pair in pairs]
    compare("Uncontended acquire and release", clients, works, 500, 1.3)
    names = [f"name-{i}" for i in range(16)]
    compare(
        "64 contenders, each taking 3 of 16 names",
        clients,
        [cycles(*p, 64, 10, lambda index, rng: rng.sample(names, 3)) for p in pairs],
        640,
        2,
    )
    compare(
        "256 concurrent users of disjoint names",
        clients,
        [cycles(*p, 256, 8, lambda index, rng: [f"own-{index}"]) for p in pairs],
        2048,
        5,
    )


def nothing(*args):
    return None


def gangs(stock, ours):
    workers = list(stock.nthreads())

    def theirs():
        for _ in range(30):
            with distributed.MultiLock(workers, stock):
                stock.gather([stock.submit(nothing, workers=[w], pure=False) for w in workers])

    def mine():
        for _ in range(30):
            with dask_gang.reserve(4, client=ours) as gang:
                gang.run(nothing)

    compare("`reserve` plus `run` of 4 empty ranks", (stock, ours), (theirs, mine), 30, 2, "gangs")


def unused_plugin():
    """One cluster, with the plugin registered and unregistered in turns."""

    def tasks(client):
        gc.collect()
        start = time.perf_counter()
        futures = client.map(nothing, range(3000), pure=False)
        client.gather(futures)
        taken = time.perf_counter() - start
        del futures
        while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            time.sleep(0.05)
        return taken

    times = {False: [], True: []}
    with cluster_client(2) as client:
        tasks(client)
        for registered in [False, True, True, False] * 5:
            if registered:
                client.register_plugin(dask_gang.GangPlugin())
            times[registered].append(tasks(client))
            if registered:
                client.unregister_scheduler_plugin("dask-gang")
    stock, ours = statistics.median(times[False]), statistics.median(times[True])
    measured = f"{ours / stock - 1:+.1%} ({ours:.2f} against {stock:.2f} s)"
    work = "3,000 ordinary tasks with the plugin registered and unused"
    report(work, measured, "within 5%", ours / stock <= 1.05)


class Queue:
    """An allocator with a steady number of waiters, each for 3 random names."""

    def __init__(self, waiters, names):
        self.allocator = Allocator(max_overtakes=8)
        self.names = [f"name-{i}" for i in range(names)]
        self.rng = random.Random(0)
        self.holders = deque()
        self.serial = 0
        while len(self.allocator.requests) - len(self.holders) < waiters:
            self.request()

    def request(self):
        self.serial += 1
        self.take(self.allocator.request(f"lock-{self.serial}", self.rng.sample(self.names, 3)))

    def take(self, grants):
        self.holders.extend(grant.id for grant in grants)

    def churn(self, pairs=5000):
        for _ in range(pairs):
            self.take(self.allocator.release(self.holders.popleft()))
            self.request()


def allocator():
    small, large = Queue(10_000, 1_000), Queue(100_000, 10_000)
    # To the steady state: until every waiter of the start has been served.
    small.churn(10_000)
    large.churn(100_000)
    few, many = (time / 10_000 * 1e6 for time in median_seconds(small.churn, large.churn))
    report(
        "Allocator, cost per event at 100,000 waiters on 10,000 names, against a tenth of both",
        f"{many / few:.2f}x ({many:.0f} against {few:.0f} µs)",
        "at most 2x",
        many / few <= 2,
    )
    tracemalloc.start()
    queue = Queue(100_000, 10_000)
    each = tracemalloc.get_traced_memory()[0] / len(queue.allocator.requests)
    tracemalloc.stop()
    report(
        "Allocator, memory for each of those waiters", f"{each:.0f} B", "under 2 kB", each < 2000
    )


def main():
    # The stock lock is measured on a cluster and a client that dask-gang has not touched.
    with separate_client(4) as stock, separate_client(4) as ours:
        locks(stock, ours)
        gangs(stock, ours)
    unused_plugin()
    allocator()


if __name__ == "__main__":
    main()
