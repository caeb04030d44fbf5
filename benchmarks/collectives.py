"""`Rank.allreduce` against gloo, on the same four ranks."""

import os
import statistics
import time

import numpy as np
from common import report, scheduler_seconds, separate_client

from dask_gang import reserve

CASES = [("one number", 1, 1000, 1), ("64 MB", 16 * 10**6, 3, 1.5)]


def seconds_each(rank, call, times):
    call()
    rank.barrier()
    start = time.perf_counter()
    for _ in range(times):
        call()
    rank.barrier()
    return (time.perf_counter() - start) / times


def ours(rank, length, times):
    array = np.zeros(length, "f4")
    return seconds_each(rank, lambda: rank.allreduce(array), times)


def both(rank, length, times):
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(length)
    with rank.torch_group():
        return [
            (ours(rank, length, times), seconds_each(rank, lambda: dist.all_reduce(tensor), times))
            for _ in range(3)
        ]


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with separate_client(4) as client, reserve(4) as gang:
        for name, length, times, most in CASES:
            rounds = gang.run(both, length, times)[0]
            own, gloo = map(statistics.median, zip(*rounds, strict=True))
            cpu = scheduler_seconds(client, lambda n=length, k=times: gang.run(ours, n, k))
            report(
                f"`allreduce` of {name} on four ranks, against gloo",
                f"{own / gloo:.2f}x the time ({own * 1000:.3g} against {gloo * 1000:.3g} ms); "
                f"scheduler {cpu * 1000:.0f} ms for {times:,} of them",
                f"at most {most}x",
                own <= most * gloo,
            )


if __name__ == "__main__":
    main()
