"""`on_done` and `is_ready` against their counterparts on Dask's futures."""

import itertools
import statistics
import threading
import time
import timeit

from common import cluster_client, median_seconds, report
from distributed import Future, wait

from dask_gang import is_ready, on_done

CALLBACKS = 20_000


def stock(future, callback):
    future.add_done_callback(callback)


def run_callbacks(register, futures, finish=None):
    """Register a callback on each future, and return once all have run."""
    count, last = itertools.count(1), threading.Event()

    def callback(future):
        if next(count) == len(futures):
            last.set()

    for future in futures:
        register(future, callback)
    if finish is not None:
        finish()
    last.wait()


def seconds_on_pending(client, register):
    """The futures have no tasks and are ended by cancelling, so the scheduler sets no pace."""
    keys = [f"pending-{time.monotonic_ns()}-{n}" for n in range(CALLBACKS)]
    futures = [Future(key, client) for key in keys]
    start = time.perf_counter()
    run_callbacks(register, futures, lambda: client.cancel(futures))
    return time.perf_counter() - start


def report_rate(state, ours, theirs):
    report(
        f"{CALLBACKS:,} `on_done` callbacks on {state} futures, against `add_done_callback`",
        f"{theirs / ours:.1f}x ({CALLBACKS / ours:,.0f}/s against {CALLBACKS / theirs:,.0f}/s)",
        "at least 2x the rate",
        theirs / ours >= 2,
    )


def main(repeats=3):
    with cluster_client(2) as client:
        futures = client.scatter(list(range(CALLBACKS)))
        wait(futures)
        ours, theirs = median_seconds(
            lambda: run_callbacks(on_done, futures),
            lambda: run_callbacks(stock, futures),
            repeats=repeats,
        )
        report_rate("finished", ours, theirs)

        names = {"is_ready": is_ready, "future": futures[0]}
        ours, theirs = (
            min(timeit.repeat(call, globals=names, number=200_000)) / 200_000
            for call in ("is_ready(future)", "future.done()")
        )
        report(
            "`is_ready` on one future, against `future.done()`",
            f"{ours / theirs:.1f}x ({ours * 1e9:.0f} ns against {theirs * 1e9:.0f} ns)",
            "at most 5x the time",
            ours <= 5 * theirs,
        )

        rounds = [[seconds_on_pending(client, r) for r in (on_done, stock)] for _ in range(repeats)]
        report_rate("pending", *map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
