"""What ten times the queue costs for each request, for each kind of request."""

import argparse
import asyncio
import gc
import random
import statistics
import time
import warnings
from contextlib import asynccontextmanager

import dask
from common import report
from distributed import Client, LocalCluster

from dask_gang import MultiLock, reserve

WORKERS, THREADS = 16, 4
SHORT, LONG = 400, 4000
NAMES = [f"name-{index}" for index in range(WORKERS)]

#: The settings, and how to make one request.
KINDS = {
    "gangs that name 4 of 16 workers": ({}, lambda rng: reserve(workers=rng.sample(range(16), 4))),
    "locks on 2 of 4 names": ({}, lambda rng: Some(rng.sample(NAMES, 4), 2)),
    "gangs of sizes 1 to 16": ({}, lambda rng: reserve(rng.randint(1, 16))),
    "shares": ({}, lambda rng: reserve(rng.randint(1, 4), uses={"threads": rng.randint(1, 4)})),
    "preemptible gangs of 3 priorities": (
        {},
        lambda rng: reserve(rng.randint(1, 8), priority=rng.randrange(3), preemptible=True),
    ),
    "gangs with time limits": (
        {},
        lambda rng: reserve(rng.randint(1, 16), time_limit=rng.uniform(60, 600)),
    ),
    "gangs of 3 accounts in fair order": (
        {"gang.order": "fair"},
        lambda rng: reserve(rng.randint(1, 8), account=rng.choice("abc")),
    ),
}


class Some:
    def __init__(self, names, count):
        self.lock, self.count = MultiLock(names), count

    def acquire(self):
        return self.lock.acquire(num_locks=self.count)

    def release(self):
        return self.lock.release()


@asynccontextmanager
async def cluster_with(settings):
    """The workers share this process, so that its CPU time has the scheduler's in it."""
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set({"gang.log-after": None, **settings}):
        async with (
            LocalCluster(
                n_workers=WORKERS,
                threads_per_worker=THREADS,
                processes=False,
                asynchronous=True,
                **options,
            ) as cluster,
            Client(cluster, asynchronous=True),
        ):
            yield


async def cost(make, count):
    async def cycle(request):
        await request.acquire()
        await request.release()

    blockers = [reserve(WORKERS), Some(NAMES, len(NAMES))]
    for blocker in blockers:
        await blocker.acquire()
    gc.collect()
    rng, start = random.Random(0), time.process_time()
    queue = [asyncio.create_task(cycle(make(rng))) for _ in range(count)]
    await asyncio.sleep(0)
    await cycle(Some(["behind all those"], 1))
    for blocker in blockers:
        await blocker.release()
    await asyncio.gather(*queue)
    return (time.process_time() - start) / count


async def main(words):
    for kind, (settings, make) in KINDS.items():
        if words in kind:
            async with cluster_with(settings):
                short = statistics.median([await cost(make, SHORT) for _ in range(3)])
                long = await cost(make, LONG)
            measured = f"{long / short:.2f}x ({long * 1e3:.2f} against {short * 1e3:.2f} ms)"
            work = f"CPU for each of {LONG:,} queued {kind}, against {SHORT}"
            report(work, measured, "at most 2x", long / short <= 2)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*that the same client")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the kinds with these words")
    asyncio.run(main(parser.parse_args().words))
