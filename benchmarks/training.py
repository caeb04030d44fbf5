"""What reports and checkpoints cost a rank and the scheduler."""

import asyncio
import os
import pickle
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import common
import numpy as np
import psutil
from common import report, seconds, separate_client

from dask_gang import submit_gang

REPORTS = 1_000_000

cloudpickle.register_pickle_by_value(common)  # The workers cannot import it.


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


def store_and_compare(rank, folder):
    """For 400 MB, the medians of: a checkpoint, a plain file, `wait=False`, and a copy."""
    state = {"weights": np.random.default_rng(0).random(50_000_000)}

    def plain():
        with open(f"{folder}/plain", "wb") as file:
            pickle.dump(state, file, protocol=5)
            file.flush()
            os.fsync(file.fileno())

    def in_background():
        took = seconds(lambda: rank.report({}, checkpoint=state, wait=False))
        rank.report({}, checkpoint="the last one has been stored")
        return took

    def round():
        stored = seconds(lambda: rank.report({}, checkpoint=state))
        rank.report({}, checkpoint="the last one has been deleted")
        written = seconds(plain)
        os.remove(f"{folder}/plain")
        return stored, written, in_background(), seconds(state["weights"].copy)

    return [statistics.median(times) for times in zip(*(round() for _ in range(5)), strict=True)]


def direct(client):
    with tempfile.TemporaryDirectory() as folder:
        process = psutil.Process()
        before = most = process.memory_info().rss

        def work():
            nonlocal most
            job = submit_gang(store_and_compare, folder, path=f"file://{folder}/run")
            while not job.done():
                most = max(most, process.memory_info().rss)
                time.sleep(0.02)
            return job.result()[0]

        (stored, written, stalled, copied), added, _, _ = watched(client, work)
    for what, ours, plain in [
        ("Storing 400 MB to `file://`, against a plain pickle, write and fsync", stored, written),
        ("The stall of `wait=False` for it, against one copy in memory", stalled, copied),
    ]:
        measured = f"{ours / plain:.2f}x ({ours:.2f} s against {plain:.2f} s)"
        report(what, measured, "at most 2x", ours <= 2 * plain)
    own = (most - before) / 1e6
    measured = f"{own:.0f} MB and {added:.0f} MB"
    report("What the caller and the scheduler add", measured, "under 50 MB", max(own, added) < 50)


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
        direct(client)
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
