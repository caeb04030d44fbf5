"""Gangs of mixed sizes from several client processes, while workers and clients are maltreated.

Some take a share of each worker, some are preemptible and some are urgent, in fair order.
The verdict rests on the log that the ranks and the clients write themselves. The seed fixes the
jobs and the sequence of faults, but not how they interleave.
"""

import argparse
import fcntl
import gc
import itertools
import json
import logging
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import chaos_detached
import dask
import psutil
from common import cluster_client
from distributed import Client, get_worker, wait

import dask_gang
from dask_gang import reserve, submit_gang  # Here, so that no Ctrl-C falls into their import.
from dask_gang._leases.allocator import Allocator, Granted
from dask_gang._leases.recovery import Recovery

#: The variable by which the processes of one run are told from all others.
MARK = "CHAOS_LOG"
WORKERS, THREADS, GPUS = 6, 2, 2
CLIENTS = 3
FAULTS = ["interrupt"] * 4 + ["kill worker", "kill client", "freeze worker", "freeze client"]
EXPECTED = {
    "ok",
    "cancelled",
    "interrupted",
    "client killed",
    "WorkerLostError",
    "rank raised",
    "preempted",
}


def note(log, event, **fields):
    """One write, so that the log's order is the order in which things happened."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(
        descriptor, f"{json.dumps({'event': event, 'time': time.time(), **fields})}\n".encode()
    )
    os.close(descriptor)


class Reader:
    """Keeps the entries of a log that is still being written."""

    def __init__(self, log):
        self.log, self.offset, self.entries = log, 0, []
        self.by_event = defaultdict(list)

    def catch_up(self):
        with open(self.log, "rb") as file:
            file.seek(self.offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self.offset += len(line) + 1
            self.entries.append(json.loads(line))
            self.by_event[self.entries[-1]["event"]].append(self.entries[-1])
        return self


# On the workers


def work(rank, log, job, uses, seconds, manner):
    """It takes no notice of a cancellation until its sleep is over, as native code does."""
    # A rank that is killed cannot note its stop, but the system lets go of its locks on files.
    held = ExitStack()

    def take(thing):
        file = held.enter_context(open(f"{log}.{get_worker().id}.{thing}", "w"))  # noqa: SIM115
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    wanted = uses["threads"] if uses else THREADS
    threads = list(itertools.islice(filter(take, range(THREADS)), wanted))
    gpus = [] if rank is None else rank.units.get("GPU", [])
    fits = len(threads) == wanted and all(take(f"GPU {gpu}") for gpu in gpus)
    if rank is not None and rank.attempt and not rank.index:
        note(log, "resumed", job=job)
    note(log, "start", job=job, worker=get_worker().address, fits=fits, beside=0 not in threads)
    try:
        if manner == "sticks" and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(3600 if manner == "sticks" and rank.index == 0 else seconds)
        if manner == "raises" and rank.index == rank.size - 1:
            raise ArithmeticError("on purpose")
        return 1 if rank is None else rank.allreduce(1)
    finally:
        note(log, "stop", job=job, worker=get_worker().address)
        held.close()


# In the client processes


class Customer:
    def __init__(self, address, log, seed, jobs, isolation):
        dask.config.set({"gang.isolation": isolation})
        self.client = Client(address)
        self.log, self.seed, self.jobs = log, seed, jobs
        self.tickets = os.open(f"{log}.tickets", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.ticket_lock = threading.Lock()
        self.interruptible = False
        # These are imported on first use. If that is interrupted, Python gives the half-imported
        # module to the other thread.
        for name in ("reserve", "submit_gang"):
            getattr(dask_gang, name)
        signal.signal(signal.SIGINT, self.interrupt)

    def interrupt(self, *args):
        if self.interruptible:
            self.interruptible = False
            raise KeyboardInterrupt

    def run(self):
        note(self.log, "ready", client=os.getpid())
        thread = threading.Thread(target=self.serve, args=[self.submit])
        thread.start()
        self.serve(self.block)
        thread.join()
        gc.collect()  # Tracebacks hold Dask futures in cycles.
        note(self.log, "finished", client=os.getpid())
        sys.stdin.read()  # Stay: leaving would release whatever this client has leaked.

    def serve(self, how):
        while True:
            with self.ticket_lock:
                os.write(self.tickets, b".")
                job = os.lseek(self.tickets, 0, os.SEEK_CUR)
            if job > self.jobs:
                return
            note(self.log, "begin", job=job, client=os.getpid())
            rng = random.Random(f"{self.seed}-{job}")
            size = rng.choice([1, 1, 2, 2, 2, 3, 3, 4, 6])
            terms = {
                "uses": rng.choice([None, None, None, {"threads": 1}, {"threads": 1, "GPU": 1}]),
                "preemptible": rng.random() < 0.3,
                "priority": rng.choices([0, 1, 2], [7, 2, 1])[0],
                "account": rng.choice(["ann", "bob", "cat"]),
            }
            text = ""
            try:
                outcome = "ok" if how(job, size, terms, rng) else "wrong result"
            except dask_gang.PreemptedError:
                # submit_gang queues again by itself.
                may_be = terms["preemptible"] and how == self.block
                outcome = "preempted" if may_be else "wrongly preempted"
            except CancelledError:
                outcome = "cancelled"
            except KeyboardInterrupt:
                outcome = "interrupted"
            except ArithmeticError:
                outcome = "rank raised"
            except Exception as error:
                outcome, text = type(error).__name__, str(error)
            note(self.log, "end", job=job, outcome=outcome, text=text)

    def submit(self, job, size, terms, rng):
        manner = rng.choices(["works", "raises", "is cancelled", "sticks"], [80, 6, 13, 1])[0]
        args = (self.log, job, terms["uses"], rng.uniform(0, 0.1), manner)
        future = submit_gang(work, *args, size=size, **terms)
        if manner in ("is cancelled", "sticks"):
            threading.Timer(rng.uniform(0, 0.5), future.cancel).start()
        return future.result() == [size] * size

    def block(self, job, size, terms, rng):
        args = (self.log, job, terms["uses"], rng.uniform(0, 0.1), "works")
        exclusive = rng.random() < 0.3 and not terms["uses"]
        try:
            self.interruptible = True
            with reserve(size, exclusive=exclusive, **terms) as gang:
                if rng.random() < 0.7:
                    return gang.run(work, *args) == [size] * size
                # As the trainers do it: one Dask task pinned to each member.
                # Dask's own submit and gather do not survive every Ctrl-C.
                self.interruptible = False
                submit = self.client.submit
                tasks = [submit(work, None, *args, workers=[w], pure=False) for w in gang.workers]
                self.interruptible = True
                wait(tasks)
                self.interruptible = False
                try:
                    return self.client.gather(tasks) == [1] * size
                finally:
                    # Dask keeps the error that it raised, whose traceback holds these for good.
                    for task in tasks:
                        task.release()
        finally:
            self.interruptible = False


# In the controller


class NoExclusion(Allocator):
    """Grants everything at once, to show that the checker notices."""

    def request(self, id, names=(), count=None, *, group=None, **options):
        super().request(id, [id])
        return [
            Granted(id, tuple(random.sample(names or list(self.groups[group].entries), count)), 0)
        ]

    def share(self, id, name):
        return {}

    def shrink(self, id, names):
        return []


class Controller:
    def __init__(self, client, log, seed, jobs):
        self.client, self.log, self.seed, self.jobs = client, log, seed, jobs
        self.rng = random.Random(seed)
        self.faults = Counter()
        self.reader = Reader(log)
        self.customers = [self.start_customer() for _ in range(CLIENTS)]

    def start_customer(self):
        address, isolation = self.client.scheduler.address, dask.config.get("gang.isolation")
        arguments = json.dumps([address, self.log, self.seed, self.jobs, isolation])
        command = [sys.executable, __file__, "--customer", arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE)

    def close(self):
        for customer in self.customers:
            with customer:
                customer.kill()

    def pids(self, event):
        return {entry["client"] for entry in self.reader.catch_up().by_event[event]}

    def run(self, jobs_per_fault):
        ended, progress, due = 0, time.monotonic(), jobs_per_fault
        while not self.pids("finished") >= {customer.pid for customer in self.customers}:
            time.sleep(0.1)
            now = len(self.reader.by_event["end"])
            if now > ended:
                ended, progress = now, time.monotonic()
            elif time.monotonic() > progress + 90:
                print(dask_gang.status(self.client))
                return
            if ended >= due:
                due += jobs_per_fault
                self.inject(FAULTS[(self.seed + 3 * self.faults.total()) % len(FAULTS)])

    def inject(self, fault):
        ready = self.pids("ready")
        customers = [customer for customer in self.customers if customer.pid in ready]
        # A nanny gives up on a worker that dies while it starts.
        nannies = [nanny for nanny in list(self.client.cluster.workers.values()) if nanny.process]
        started = {n.worker_address for n in nannies if n.process.status.name == "running"}
        workers = list(self.client.cluster.scheduler.workers.values())
        workers = [worker for worker in workers if worker.address in started]
        if not customers or not workers:
            return
        customer, worker = self.rng.choice(customers), self.rng.choice(workers)
        self.faults[fault] += 1
        pid = worker.pid if fault.endswith("worker") else customer.pid
        note(self.log, fault, worker=worker.address, client=customer.pid)
        with suppress(ProcessLookupError):  # A stuck worker may just have been restarted.
            if fault == "interrupt":
                os.kill(pid, signal.SIGINT)
            elif fault.startswith("kill"):
                os.kill(pid, signal.SIGKILL)
            else:
                os.kill(pid, signal.SIGSTOP)
                time.sleep(self.rng.uniform(0.1, 0.8))
                os.kill(pid, signal.SIGCONT)
        if fault == "kill client":
            customer.communicate()
            self.customers[self.customers.index(customer)] = self.start_customer()

    def strays(self):
        """What this cluster's workers have started, apart from the templates of live ones."""
        workers = {worker.pid for worker in list(self.client.cluster.scheduler.workers.values())}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_child = "dask_gang._hosting" in " ".join(process.cmdline())
                is_ours = is_child and process.environ().get(MARK) == self.log
                if is_ours and process.ppid() not in workers:
                    yield process

    def leftovers(self):
        def ranks():
            return [t.name for t in threading.enumerate() if t.name.startswith("dask-gang: rank")]

        deadline = time.monotonic() + 60
        while True:
            now = dask_gang.status(self.client)
            threads = self.client.run(ranks, on_error="ignore").values()
            left = [
                *(f"lease {entry.id}" for entry in [*now.holders, *now.waiters]),
                *(f"thread {name}" for names in threads for name in names),
                *(f"process {process.pid}" for process in [*now.processes, *self.strays()]),
                *(repr(task) for task in list(self.client.cluster.scheduler.tasks.values())),
            ]
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(0.2)


def judge(entries):
    """Return the outcomes, the violations, and the delays from a worker's kill to an error."""
    running, outcomes, owners, kills, violations, delays = {}, {}, {}, {}, [], []
    for entry in entries:
        event, job, worker = entry["event"], entry.get("job"), entry.get("worker")
        if event == "start":
            others = running.setdefault(worker, set())
            if not entry["fits"]:
                violations.append(f"{worker} ran job {job} during {sorted(others)}")
            others.add(job)
        elif event == "stop":
            running[worker].discard(job)
        elif event == "restart":
            violations.append(f"{worker} was restarted or quarantined for a rank")
        elif event == "begin":
            owners[job] = entry["client"]
        elif event == "kill worker":
            kills[worker] = entry["time"]
        elif event == "end":
            outcomes[job] = entry["outcome"]
            delays += [
                entry["time"] - at for address, at in kills.items() if address in entry["text"]
            ]
            if entry["outcome"] not in EXPECTED:
                violations.append(f"job {job} ended with {entry['outcome']}: {entry['text']}")
    killed = {entry["client"] for entry in entries if entry["event"] == "kill client"}
    for job in owners.keys() - outcomes.keys():
        if owners[job] in killed:
            outcomes[job] = "client killed"
        else:
            violations.append(f"job {job} has no outcome")
    return Counter(outcomes.values()), violations, delays


def noting_restarts(log):
    recover = Recovery.recover

    def note_and_recover(self, lease):
        for address in lease.life.occupants:
            note(log, "restart", worker=address)
        recover(self, lease)

    return mock.patch.object(Recovery, "recover", note_and_recover)


def chaos(jobs=1000, seed=0, jobs_per_fault=10, exclusion=True, isolation="thread"):
    """Print a summary, and return the violations."""
    with ExitStack() as stack:
        log = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        Path(log).touch()
        settings = {"drain.grace": "2s", "preemption.grace": "20ms", "order": "fair"}
        settings["isolation"] = isolation
        stack.enter_context(dask.config.set({f"gang.{k}": v for k, v in settings.items()}))
        stack.enter_context(mock.patch.dict(os.environ, {MARK: log}))
        if isolation == "process":
            stack.enter_context(noting_restarts(log))
        # Or LocalCluster closes a nanny that is between two workers 15 s after an earlier death.
        stack.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}))
        if not exclusion:
            stack.enter_context(mock.patch("dask_gang._leases.scheduler.Allocator", NoExclusion))
        client = stack.enter_context(cluster_client(WORKERS, THREADS, resources={"GPU": GPUS}))
        client.register_plugin(dask_gang.GangPlugin())
        controller = Controller(client, log, seed, jobs)
        stack.callback(controller.close)
        start = time.monotonic()
        controller.run(jobs_per_fault if exclusion else jobs + 1)
        leftovers = controller.leftovers()
        entries = controller.reader.catch_up().entries
        elapsed = time.monotonic() - start
    outcomes, violations, delays = judge(entries)
    violations += [f"{item} was left over" for item in leftovers]
    ranks = sum(entry["event"] == "start" for entry in entries)
    print(f"{outcomes.total()} gangs, {ranks} ranks, seed {seed}, {elapsed:.0f} s")
    print(f"{sum(entry.get('beside', 0) for entry in entries)} ranks began beside others")
    print(f"{len(controller.reader.by_event['resumed'])} preempted gangs started again")
    print(f"faults: {dict(controller.faults)}\noutcomes: {dict(outcomes)}")
    if delays:
        print(
            f"from a kill to the caller's error: median {statistics.median(delays):.3f} s, "
            f"longest {max(delays):.3f} s, of {len(delays)}"
        )
    print(f"violations: {len(violations)}", *violations[:5], sep="\n  ")
    return violations


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs-per-fault", type=int, default=10)
    parser.add_argument("--isolation", choices=["thread", "process"], default="thread")
    parser.add_argument("--no-exclusion", action="store_true", help="show that the checker fails")
    parser.add_argument("--detached", action="store_true", help="and kill the scheduler too")
    parser.add_argument("--customer", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", ".*waits for (workers to join|a gang that the same client)")
    logging.getLogger("dask_gang").setLevel(logging.ERROR)
    if options.customer:
        return Customer(*json.loads(options.customer)).run()
    sizes = options.jobs, options.seed, options.jobs_per_fault
    if options.detached:
        return bool(chaos_detached.chaos(*sizes))
    return bool(chaos(*sizes, not options.no_exclusion, options.isolation))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
