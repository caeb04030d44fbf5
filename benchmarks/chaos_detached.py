"""The part of the chaos run in which jobs are detached, and the scheduler is killed too.

Each job adds up its steps, with a checkpoint for each. Whatever befalls it, it must end with
one outcome: the first that any client sees is the one that every later scheduler tells.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import cloudpickle
from distributed import Client

import dask_gang

WORKERS, STEPS = 3, 6
FAULTS = ["kill scheduler", "kill worker", "cancel"]
REPORTS = [{"step": step} for step in range(STEPS)]
PATIENCE = 120


def add_up(rank, manner):
    step, total = rank.checkpoint or (0, 0)
    for step in range(step, STEPS):  # noqa: B020
        total += step * rank.allreduce(1)
        time.sleep(0.03)
        rank.report({"step": step}, checkpoint=None if rank.index else (step + 1, total))
    if manner == "raises":
        raise ArithmeticError("on purpose")
    return total


def drive(size):
    return dask_gang.submit_gang(add_up, "works", size=size, retries=100).result()


class Cluster:
    """A scheduler and its workers, as processes that can be killed."""

    def __init__(self, folder):
        self.file = Path(folder, "scheduler.json")
        self.env = {**os.environ, "DASK_GANG__JOBS__FOLDER": f"{folder}/jobs"}
        self.env["DASK_TEMPORARY_DIRECTORY"] = folder
        self.processes = []
        self.start()

    def start(self):
        self.file.unlink(missing_ok=True)
        self.processes = [self.run("scheduler", "--port", "0", "--preload", "dask_gang")]
        self.processes += [self.run_worker() for _ in range(WORKERS)]
        until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.client = Client(json.loads(self.file.read_text())["address"])

    def run_worker(self):
        return self.run("worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0")

    def run(self, *words):
        command = [sys.executable, "-m", "dask", *words, "--scheduler-file", self.file]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return subprocess.Popen(command, env=self.env, stderr=subprocess.DEVNULL)

    def kill_worker(self, index):
        with self.processes[index] as process:
            process.kill()
        self.processes[index] = self.run_worker()

    def kill(self):
        """The scheduler goes first, so that it hears of nothing else."""
        self.processes[0].kill()
        self.client.close(timeout=5)
        for process in self.processes:
            with process:
                process.kill()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def chaos(count, seed, jobs_per_fault):
    """Return the violations."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    rng, faults, violations = random.Random(seed), Counter(), []
    wanted, first_outcomes, cancelled = {}, {}, set()

    def look():
        """Note each job's first outcome, and return the jobs that have none."""
        jobs = [job for job in dask_gang.jobs() if job.detached]
        if [job.id for job in jobs] != list(wanted):
            violations.append("a job was lost, doubled or moved")
        for job in jobs:
            if job.done():
                first_outcomes.setdefault(job.id, job.state)
            if first_outcomes.get(job.id, job.state) != job.state:
                violations.append(f"{job.id} was {first_outcomes[job.id]}, and is {job.state}")
        return [job for job in jobs if job.id not in first_outcomes]

    with ExitStack() as stack:
        cluster = Cluster(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(cluster.kill)
        for number in range(1, count + 1):
            size = rng.randint(1, WORKERS)
            manner = rng.choices(["works", "raises", "drives"], [7, 2, 1])[0]
            if manner == "drives":
                job = dask_gang.submit_driver(drive, size, retries=100)
            else:
                retries = 100 if manner == "works" else 0
                job = dask_gang.submit_gang(add_up, manner, size=size, retries=retries, detach=True)
            wanted[job.id] = manner, size
            if number % jobs_per_fault:
                continue
            until(lambda: len(look()) < jobs_per_fault)
            time.sleep(rng.uniform(0, 0.3))
            fault = FAULTS[(seed + faults.total()) % len(FAULTS)]
            faults[fault] += 1
            if fault == "kill scheduler":
                cluster.kill()
                cluster.start()
            elif fault == "kill worker":
                cluster.kill_worker(rng.randint(1, WORKERS))
            elif (left := look()) and (job := rng.choice(left)).cancel():
                cancelled.add(job.id)
        until(lambda: not look())
        if not until(lambda: not (now := dask_gang.status()).holders and not now.waiters):
            violations.append(f"leases were left over: {dask_gang.status()}")
        cluster.kill()
        cluster.start()
        violations += [f"{job.id} has no outcome" for job in look()]
        for id, (manner, size) in wanted.items():
            job, total = dask_gang.get_job(id), sum(range(STEPS)) * size
            state = "cancelled" if id in cancelled else "failed" if manner == "raises" else "done"
            if job.state != state:
                violations.append(f"{id} is {job.state}, not {state}: {job.attempts[-1:]}")
            elif state == "done" and job.result() != [total] * size:
                violations.append(f"{id} has the wrong result {job.result()}")
            elif (state, manner) == ("done", "works") and job.reports != REPORTS:
                violations.append(f"{id} has the wrong reports {job.reports}")
    print(f"{count} detached jobs, seed {seed}\nfaults: {dict(faults)}")
    print(f"outcomes: {dict(Counter(first_outcomes.values()))}")
    print(f"violations: {len(violations)}", *violations[:5], sep="\n  ")
    return violations
