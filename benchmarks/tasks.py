"""Tasks that wait on tasks: speed, memory, spreading and threads.

``python benchmarks/tasks.py`` runs every part; name some to run only those. The scheduler has a
process of its own, and its CPU time stands beside each figure.
"""

import asyncio
import multiprocessing
import os
import statistics
import sys
import threading
import time
from contextlib import contextmanager

import dask
import numpy as np
import psutil
from common import report, scheduler_seconds, seconds, separate_client
from distributed import Event, Worker, worker_client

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


def compute(duration):
    """Keep a core and the GIL busy for this much CPU time."""
    end = time.thread_time() + duration
    while time.thread_time() < end:
        sum(range(200))
    return 1


def sleep(duration):
    time.sleep(duration)
    return 1


@task
def fan_out(count, leaf, duration, rounds=1):
    each = range(count // rounds)
    return sum(sum(gather([spawn(leaf, duration) for _ in each])) for _ in range(rounds))


class Counted:
    """An array that counts, in its own process, how often it has been pickled and unpickled."""

    def __init__(self, array):
        self.array = array

    def __getstate__(self):
        os.environ["PICKLED"] = str(int(os.environ.get("PICKLED", 0)) + 1)
        return self.array

    def __setstate__(self, array):
        os.environ["COPIED"] = str(int(os.environ.get("COPIED", 0)) + 1)
        self.array = array


@task
def with_argument(leaves, data=None):
    data = data or Counted(np.ones(190_000_000 // 8))
    if leaves == 1:
        return sleep(LEAF)
    return sum(gather([spawn(with_argument, leaves // 2, data) for _ in range(2)]))


@task
def time_spawns(length):
    """The median time of a spawn, and the time for each child until all have finished."""
    values, children = [(i, i) for i in range(length)], []
    start = time.perf_counter()
    times = []
    for _ in range(1000):
        before = time.perf_counter()
        children.append(spawn(len, values))
        times.append(time.perf_counter() - before)
    gather(children)
    return statistics.median(times), (time.perf_counter() - start) / 1000


def load(i):
    time.sleep(LEAF)
    return np.full(20_000_000 // 8, float(i))


@task
def load_and_reduce(count):
    return len(gather([spawn(np.sum, spawn(load, i)) for i in range(count)]))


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


def measure(client, work, repeats=1):
    """The median time of ``work``, and a note of the scheduler's CPU time for one run."""
    times = []
    cpu = scheduler_seconds(client, lambda: times.extend(seconds(work) for _ in range(repeats)))
    return statistics.median(times), f"scheduler {cpu / repeats:.3f} s"


def warm_up(client):
    """Register the plugin, and let every worker import what it needs."""
    runner(client, fan_out, 20 * len(client.nthreads()), sleep, 0.02)()


def report_efficiency(work, ideal, measured, target):
    took, cpu = measured
    text = f"{ideal / took:.0%} ({took:.2f} s; {cpu})"
    report(work, text, f"{target:.0%} of the ideal speed-up", ideal / took >= target)


class Peaks:
    """Samples the threads and memory of the workers from outside, and keeps each one's peak."""

    def __init__(self, client):
        self.processes = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        self.before = [process.memory_info().rss for process in self.processes]
        self.threads = self.memory = [0] * len(self.processes)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def _sample(self):
        while not self._stop.wait(0.01):
            self.threads = list(map(max, self.threads, (p.num_threads() for p in self.processes)))
            self.memory = list(map(max, self.memory, (p.memory_info().rss for p in self.processes)))

    def growth(self):
        """In MB, over all workers."""
        return (sum(self.memory) - sum(self.before)) / 1e6

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()


def speed():
    with separate_client(2) as client:
        stock, stock_cpu = measure(client, runner(client, stock_tree, 2047))
    with separate_client(2) as client:
        for kind, function, target in (("def", tree, 200), ("async def", async_tree, 100)):
            runner(client, function, 2047)()
            ours, cpu = measure(client, runner(client, function, 2047), 9)
            report(
                f"Tree of 2,047 empty tasks, `{kind}`",
                f"{stock / ours:.0f}x ({ours:.3f} s; {cpu}, against {stock:.1f} s; {stock_cpu})",
                f"{target}x `worker_client()`",
                stock / ours >= target,
            )


def flat():
    cores = len(os.sched_getaffinity(0))
    with separate_client(cores) as client:
        warm_up(client)
        took, cpu = measure(client, runner(client, fan_out, 100_000, compute, 0.001))
        # Dask's processes use some of the cores even when they have nothing to decide.
        tasks = (client.submit(compute, 5, workers=[x], pure=False) for x in client.nthreads())
        ceiling = 5 / seconds(lambda: client.gather(list(tasks)))
    measured = took, f"{cpu}; one long Dask task on each worker gets {ceiling:.0%}"
    report_efficiency(f"100,000 children of 1 ms on {cores} cores", 100 / cores, measured, 0.85)


def rounds():
    for leaf, workers in ((compute, len(os.sched_getaffinity(0))), (sleep, 4)):
        with separate_client(workers) as client:
            warm_up(client)
            measured = measure(client, runner(client, fan_out, 40 * 36, leaf, 0.005, 40), 3)
        work = f"40 rounds of 36 children that {leaf.__name__} 5 ms, on {workers} workers"
        report_efficiency(work, 40 * 36 * 0.005 / workers, measured, 0.75)


def serve(address):
    async def run():
        options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        async with Worker(address, nthreads=1, silence_logs="CRITICAL", **options) as worker:
            await worker.finished()

    # With Dask's profiler and its check of the loop, 32 idle workers would fill more than a core.
    quiet = {"worker.profile.enabled": False, "admin.tick.interval": "1s"}
    with dask.config.set({f"distributed.{name}": value for name, value in quiet.items()}):
        asyncio.run(run())


@contextmanager
def forked_client(count):
    """Its workers have no nannies and are forked, since each new process imports for seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "distributed.http.routes", "dask_gang._plugin"])
    with separate_client(0) as client:
        address = client.scheduler.address
        processes = [context.Process(target=serve, args=[address]) for _ in range(count)]
        try:
            for process in processes:
                process.start()
            client.wait_for_workers(count)
            yield client
        finally:
            for process in [x for x in processes if x.is_alive()]:
                process.kill()
                process.join()


def workers():
    before = 0
    for count in (2, 8, 32):
        with forked_client(count) as client:
            warm_up(client)
            took, cpu = measure(client, runner(client, fan_out, 500 * count, sleep, 0.01))
        rate = 500 * count / took
        text = f"{rate:,.0f}/s, {5 / took:.0%} of the ideal ({cpu})"
        report(f"Children that sleep 10 ms, on {count} workers", text, "grows", rate > before)
        before = rate


def arguments():
    def total(name):
        return sum(client.run(lambda: int(os.environ.get(name, 0))).values())

    with separate_client(4) as client:
        warm_up(client)
        took, cpu = measure(client, runner(client, with_argument, 256))
        copies = total("COPIED")
        text = f"{copies} copies, pickled {total('PICKLED')} times ({took:.2f} s; {cpu})"
        report("A tree with a 190 MB argument on four workers", text, "3 copies", copies <= 3)
        short, long = (client.submit(time_spawns, n).result() for n in (1000, 1_000_000))
    report(
        "`spawn` with a list of 1,000,000 pairs, against 1,000",
        f"{long[0] * 1e6:.0f} against {short[0] * 1e6:.0f} µs "
        f"({long[1] * 1e6:.0f} against {short[1] * 1e6:.0f} µs for each finished child)",
        "under 2x",
        long[0] < 2 * short[0],
    )


def copies():
    @task
    def time_children(value):
        start = time.process_time()
        gather([spawn(id, value) for _ in range(2000)])
        return (time.process_time() - start) / 2000

    values = {"a number": 1, "a dict": {"depth": 1}, "an object": Counted(np.ones(10))}
    costs = {name: min(time_children(value) for _ in range(5)) for name, value in values.items()}
    text = ", ".join(f"{cost * 1e6:.0f} µs with {name}" for name, cost in costs.items())
    within = costs["a dict"] < 2 * costs["a number"]
    report("A child in place, whose argument is copied", text, "a dict under 2x", within)


def memory():
    def stock():
        dask.compute([dask.delayed(np.sum)(dask.delayed(load)(i)) for i in range(64)])

    figures = []
    for is_ours in (True, False):
        with separate_client(2) as client:
            warm_up(client)
            with Peaks(client) as peaks:
                _, cpu = measure(client, runner(client, load_and_reduce, 64) if is_ours else stock)
        figures.append((peaks.growth(), cpu))
    text = " against Dask's ".join(f"{growth:.0f} MB ({cpu})" for growth, cpu in figures)
    work = "64 parts of 20 MB, loaded and reduced on two workers"
    report(work, text, "at most 107 MB", figures[0][0] <= 107)


def scale():
    with separate_client(2) as client:
        runner(client, tree, 20_000)()
        with Peaks(client) as small:
            short, _ = measure(client, runner(client, tree, 100_000))
        with Peaks(client) as large:
            long, cpu = measure(client, runner(client, tree, 1_000_000))
    work = "A million tasks against 100,000"
    ratio = long / short
    report(f"{work}, time", f"{ratio:.1f}x ({long:.1f} s; {cpu})", "under 15x", ratio < 15)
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
    with separate_client(4) as client:
        warm_up(client)
        for name, share in shapes.items():
            measured = measure(client, runner(client, sleepers, 512, share), 3)
            work = f"512 leaves of 20 ms on four workers, {name}"
            report_efficiency(work, 512 * LEAF / 4, measured, 0.85)


def parked():
    def count_parked(dask_scheduler):
        return sum(dask_scheduler.plugins["dask-gang"].report()["parked"].values())

    threads = []
    with separate_client(1) as client:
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
    for part in (speed, flat, rounds, spread, workers, arguments, copies, memory, scale, parked):
        if not names or part.__name__ in names:
            part()


if __name__ == "__main__":
    main(*sys.argv[1:])
