"""What ranks in child processes cost, against ranks on threads in the same run."""

import statistics
from functools import partial

import numpy as np
from common import cluster_client, median_seconds, report, seconds
from distributed import wait

from dask_gang import reserve

RUNS = 200
BYTES = 2**28


def nothing(rank):
    pass


def use_torch(rank):
    import torch

    return torch.ones(3).sum().item()


def warm_runs():
    def runs(isolation):
        with reserve(2, isolation=isolation) as gang:
            gang.run(nothing)
            return seconds(lambda: [gang.run(nothing) for _ in range(RUNS)]) / RUNS

    rounds = [(runs("process"), runs("thread")) for _ in range(8)][1:]
    ours, threads = map(statistics.median, zip(*rounds, strict=True))
    measured = f"{ours / threads:.2f}x ({ours * 1e3:.2f} against {threads * 1e3:.2f} ms)"
    report("A further empty run in a gang", measured, "at most 2x", ours <= 2 * threads)


def gang(function, isolation="process", **options):
    with reserve(2, isolation=isolation, **options) as gang:
        gang.run(function)


def new_gangs():
    for name, function in [("an empty run", nothing), ("a run that imports torch", use_torch)]:
        first = seconds(partial(gang, function))
        [later] = median_seconds(partial(gang, function), repeats=15)
        measured = f"{later * 1e3:.0f} ms (the first took {first:.1f} s)"
        report(f"A new gang and {name}", measured, "under 100 ms", later < 0.1)


def partitions(client):
    def total(rank):
        return sum(part.sum() for part in rank.parts)

    data = [client.submit(np.ones, BYTES // 8, workers=[w], pure=False) for w in client.nthreads()]
    wait(data)
    ours, threads = median_seconds(
        *(partial(gang, total, isolation, data=data) for isolation in ("process", "thread"))
    )
    print(f"| A new gang sums 256 MiB on each member | {ours:.2f} s against {threads:.2f} s | | |")


def main():
    with cluster_client(2) as client:
        new_gangs()
        warm_runs()
        partitions(client)


if __name__ == "__main__":
    main()
