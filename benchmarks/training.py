"""What reports and checkpoints cost a rank and the scheduler."""

import asyncio
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from common import report, seconds, separate_client

from dask_gang import submit_gang

REPORTS = 1_000_000


def flood(rank, count):
    start = time.perf_counter()
    for step in range(count):
        rank.report({"step": step, "loss": 0.5})
    return (time.perf_counter() - start) / count


def trickle(rank):
    times = []
    for step in range(100):
        time.sleep(0.025)
        start = time.perf_counter()
        rank.report({"step": step, "loss": 0.5})
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def save_and_load(rank):
    if rank.attempt == 0:
        rank.report({}, checkpoint=np.ones(500_000_000, "u1"))
        raise RuntimeError("to start again from the checkpoint")
    return len(rank.checkpoint)


async def watch(dask_scheduler):
    """Note the longest pause of the loop and the most memory, until ``watching`` is false."""
    process, pause = psutil.Process(), 0
    before = most = process.memory_info().rss
    dask_scheduler.watching, cpu = True, time.process_time()
    while dask_scheduler.watching:
        start = time.perf_counter()
        await asyncio.sleep(0.005)
        pause = max(pause, time.perf_counter() - start - 0.005)
        most = max(most, process.memory_info().rss)
    return (most - before) / 1e6, pause * 1000, time.process_time() - cpu


def watched(client, work):
    """The result of ``work``, and the scheduler's added MB, longest pause in ms and CPU seconds."""
    watching = ThreadPoolExecutor(1).submit(client.run_on_scheduler, watch)
    while not client.run_on_scheduler(lambda dask_scheduler: vars(dask_scheduler).get("watching")):
        time.sleep(0.01)
    result = work()
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "watching", False))
    return result, *watching.result()


def main():
    with separate_client(1) as client, tempfile.TemporaryDirectory() as path:
        submit_gang(flood, 1000).result()
        (each,), added, _, cpu = watched(client, lambda: submit_gang(flood, REPORTS).result())
        report("A report, in a tight loop", f"{each * 1e6:.0f} µs", "under 100 µs", each < 1e-4)
        (each,) = submit_gang(trickle).result()
        report("A report, every 25 ms", f"{each * 1e6:.0f} µs", "under 100 µs", each < 1e-4)
        measured = f"{added:.0f} MB more, {cpu:.1f} s of CPU"
        report(f"The scheduler, during {REPORTS:,} reports", measured, "bounded", added < 20)

        def move():
            assert submit_gang(save_and_load, retries=1, path=path).result() == [500_000_000]

        took, added, pause, cpu = watched(client, lambda: seconds(move))
        report(
            "A 500 MB checkpoint, to the owner's disk and back to a rank",
            f"{took:.1f} s; the scheduler takes {added:.0f} MB more and {cpu:.1f} s of CPU, "
            f"and pauses for at most {pause:.0f} ms",
            "under 100 MB and 50 ms",
            added < 100 and pause < 50,
        )


if __name__ == "__main__":
    main()
