"""`Pool` against ``client.map`` and Dask's actors, and its balance on uneven workers."""

import asyncio
import time
from functools import partial

from common import median_seconds, report, scheduler_seconds, separate_client
from distributed import get_worker

from dask_gang import Pool

WORKERS = 4
CALLS = 10_000
ITEMS, FAST, SLOW = 620, 0.02, 0.2


def nothing(item):
    pass


class Empty:
    def nothing(self, item):
        pass


class Uneven:
    def __init__(self, slow_address):
        self.seconds = SLOW if get_worker().address == slow_address else FAST

    def work(self, item):
        time.sleep(self.seconds)


async def call_actors(actors, in_flight):
    """The quickest way to drive Dask's actors: from coroutines on the client's own loop."""
    items = iter(range(CALLS))

    async def feed(actor):
        for item in items:
            await actor.nothing(item)

    await asyncio.gather(*(feed(actor) for actor in actors for _ in range(in_flight)))


def compare(client, work, pool, stock, target, repeats):
    def calls():
        pool.map("nothing", range(CALLS))

    ours, theirs = median_seconds(calls, stock, repeats=repeats)
    cpu = [scheduler_seconds(client, one) for one in (calls, stock)]
    measured = (
        f"{theirs / ours:.1f}x ({CALLS / ours:,.0f}/s against {CALLS / theirs:,.0f}/s); "
        f"scheduler {cpu[0]:.2f} s against {cpu[1]:.2f} s"
    )
    report(work, measured, f"at least {target}x the rate", theirs / ours >= target)


def main(repeats=3):
    with separate_client(WORKERS) as client:
        addresses = sorted(client.nthreads())
        with Pool(Empty, buffer=16) as pool:
            compare(
                client,
                f"`Pool.map` of {CALLS:,} empty calls, `buffer=16`, against `client.map`",
                pool,
                lambda: client.gather(client.map(nothing, range(CALLS), pure=False)),
                30,
                repeats,
            )
        hosts = [client.submit(Empty, actor=True, workers=[a], pure=False) for a in addresses]
        actors = client.gather(hosts)
        with Pool(Empty, buffer=2) as pool:
            compare(
                client,
                "The same at `buffer=2`, against Dask actor calls, two in flight each",
                pool,
                lambda: client.sync(call_actors, actors, 2),
                5,
                repeats,
            )
        with Pool(Uneven, addresses[0]) as pool:
            work = partial(pool.map, "work", range(ITEMS))
            (taken,) = median_seconds(work, repeats=repeats)
            cpu = scheduler_seconds(client, work)
        ideal = ITEMS / ((WORKERS - 1) / FAST + 1 / SLOW)
        report(
            f"{ITEMS} items of {FAST * 1000:.0f} ms on four workers, one of them 10 times slower",
            f"{taken / ideal - 1:.1%} over ({taken:.2f} s against {ideal:.2f} s); "
            f"scheduler {cpu:.2f} s",
            "within 10% of the ideal time",
            taken <= 1.1 * ideal,
        )


if __name__ == "__main__":
    main()
