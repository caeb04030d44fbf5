"""Tasks that wait on tasks: speed, memory, spreading and threads.

``python benchmarks/tasks.py`` runs every part; name some to run only those.
"""

import sys
import threading
import time

import psutil
from common import cluster_client, median_seconds, report, seconds
from distributed import Event, worker_client

import dask_gang
from dask_gang import gather, spawn, task

LEAF = 0.02


def halves(size):
    """The sizes of the two subtrees of a tree of ``size`` tasks."""
    return [part for part in (size // 2, (size - 1) // 2) if part]


def stock_tree(size):
    if size == 1:
        return 1
    with worker_client() as client:
        return 1 + sum(client.gather(client.map(stock_tree, halves(size), pure=False)))


@task
def tree(size):
    return 1 if size == 1 else 1 + sum(gather([spawn(tree, part) for part in halves(size)]))


@task
async def async_tree(size):
    if size == 1:
        return 1
    return 1 + sum(await gather([spawn(async_tree, part) for part in halves(size)]))


@task
def sleepers(leaves, share):
    """A tree in which each first child has ``share`` of its parent's leaves, and at least one."""
    if leaves == 1:
        time.sleep(LEAF)
        return 1
    first = min(max(round(leaves * share), 1), leaves - 1)
    return sum(gather([spawn(sleepers, first, share), spawn(sleepers, leaves - first, share)]))


@task
def wait_for_event(name):
    return Event(name).wait()


@task
def park_many(count, name):
    gate = spawn(wait_for_event, name)
    return len(gather([spawn(lambda: gate.result()) for _ in range(count)]))


def runner(client, function, size, *args):
    def run():
        result = client.submit(function, size, *args, pure=False).result()
        assert result == size, result

    return run


class Peaks:
    """Samples the threads and memory of the workers from outside, and keeps each one's peak."""

    def __init__(self, client):
        self.processes = [psutil.Process(w.pid) for w in client.cluster.workers.values()]
        self.threads = self.memory = [0] * len(self.processes)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def _sample(self):
        while not self._stop.wait(0.05):
            self.threads = list(map(max, self.threads, (p.num_threads() for p in self.processes)))
            self.memory = list(map(max, self.memory, (p.memory_info().rss for p in self.processes)))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()


def speed():
    with cluster_client(2) as client:
        stock = seconds(runner(client, stock_tree, 2047))
    with cluster_client(2) as client:
        times = median_seconds(runner(client, tree, 2047), runner(client, async_tree, 2047))
    for kind, ours in zip(("def", "async def"), times, strict=True):
        report(
            f"Tree of 2,047 empty tasks, `{kind}`",
            f"{stock / ours:.0f}x ({ours:.2f} s against {stock:.1f} s)",
            "50x `worker_client()`",
            stock / ours >= 50,
        )


def scale():
    with cluster_client(2) as client:
        runner(client, tree, 20_000)()
        with Peaks(client) as small:
            short = seconds(runner(client, tree, 100_000))
        with Peaks(client) as large:
            long = seconds(runner(client, tree, 1_000_000))
    work = "A million tasks against 100,000"
    ratio = long / short
    report(f"{work}, time", f"{ratio:.1f}x ({long:.1f} s, {short:.1f} s)", "under 15x", ratio < 15)
    same = large.threads == small.threads
    report(f"{work}, threads", f"{large.threads} and {small.threads}", "the same", same)
    more = max(a - b for a, b in zip(large.memory, small.memory, strict=True)) / 1e6
    report(f"{work}, memory", f"{more:.0f} MB more per worker", "under 100 MB", more < 100)


def spread():
    shapes = {
        "balanced": 0.5,
        "split 1:9": 0.1,
        "split 9:1": 0.9,
        "one leaf, then the rest": 0,
        "the rest, then one leaf": 1,
    }
    with cluster_client(4) as client:
        runner(client, sleepers, 64, 0.5)()
        for name, share in shapes.items():
            times = sorted(seconds(runner(client, sleepers, 512, share)) for _ in range(3))
            efficiency = 512 * LEAF / 4 / times[1]
            report(
                f"512 leaves of 20 ms on four workers, {name}",
                f"{efficiency:.0%} ({times[1]:.2f} s)",
                "85% of the ideal speed-up",
                efficiency >= 0.85,
            )


def parked():
    def count_parked(dask_scheduler):
        return sum(dask_scheduler.plugins["dask-gang"].report()["parked"].values())

    threads = []
    with cluster_client(1) as client:
        client.register_plugin(dask_gang.GangPlugin())
        for count in (10, 10_000):
            future = client.submit(park_many, count, f"go-{count}")
            while client.run_on_scheduler(count_parked) < count + 2:
                time.sleep(0.05)
            threads += client.run(threading.active_count).values()
            Event(f"go-{count}").set()
            assert future.result() == count
    report(
        "10,000 tasks parked on one worker",
        f"{threads[1]} threads, and {threads[0]} with 10",
        "no more than with 10",
        threads[1] <= threads[0],
    )


def main(*names):
    for part in (speed, scale, spread, parked):
        if not names or part.__name__ in names:
            part()


if __name__ == "__main__":
    main(*sys.argv[1:])
