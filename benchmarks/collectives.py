"""`Rank.allreduce` against gloo, on the same four ranks: of one host, and of four."""

import os
import statistics
import subprocess
import sys
import time

import hosts
import numpy as np
from common import report, scheduler_seconds, separate_client
from distributed import Client

from dask_gang import reserve

#: Each has its name, the length of its array, how often it is timed, and its targets.
NUMBER, LARGE = ("one number", 1, 1000, 1, 1), ("64 MB", 16 * 10**6, 3, 1, 1.25)
GANGS = 3


def seconds_each(rank, call, times):
    call()
    rank.barrier()
    start = time.perf_counter()
    for _ in range(times):
        call()
    rank.barrier()
    return (time.perf_counter() - start) / times


def ours(rank, length, times):
    array = np.ones(length, "f4")
    return seconds_each(rank, lambda: rank.allreduce(array), times)


def both(rank, length, times):
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(length)
    with rank.torch_group():
        own = ours(rank, length, times)
        return own, seconds_each(rank, lambda: dist.all_reduce(tensor), times)


def compare(client, where, name, length, times, most):
    """Each round has a gang of its own, whose connections are new."""
    rounds = []
    for _ in range(GANGS):
        with reserve(4) as gang:
            rounds.append(gang.run(both, length, times)[0])
            cpu = scheduler_seconds(client, lambda: gang.run(ours, length, times))
    own, gloo = map(statistics.median, zip(*rounds, strict=True))
    ratios = [one / other for one, other in rounds]
    report(
        f"`allreduce` of {name} on four ranks, {where}, against gloo",
        f"{own / gloo:.2f}x the time ({min(ratios):.2f} to {max(ratios):.2f}; {own * 1000:.3g} "
        f"against {gloo * 1000:.3g} ms); scheduler {cpu * 1000:.0f} ms for {times:,} of them",
        f"at most {most}x",
        own <= most * gloo,
    )


def main():
    if sys.argv[1:] == ["client"]:
        with Client(hosts.SCHEDULER) as client:
            client.wait_for_workers(4)
            return compare(client, "four hosts", *LARGE[:3], LARGE[4])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with separate_client(4) as client:
        for case in (NUMBER, LARGE):
            compare(client, "one host", *case[:4])
    if hosts.are_possible():
        # These are the limits that a nanny would set.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        env = {**os.environ, **threads, "GLOO_SOCKET_IFNAME": "cable"}
        with hosts.cluster([1] * 4, env=env) as on_client:
            subprocess.run([*on_client, sys.executable, __file__, "client"], check=True)
    return None


if __name__ == "__main__":
    main()
