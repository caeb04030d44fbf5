"""A seeded day of mixed jobs on 1,000 simulated workers, through the allocator alone.

Every policy gets the same jobs, and goes on past the day until all are done, so that no wait is cut
short. Utilisation is the useful work within the day: threads that a job holds but has no use for,
and work that is lost to preemption, do not count.
"""

import argparse
import heapq
import itertools
import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

from dask_gang._leases.allocator import Allocator, Fairness, Granted, Preempted

THREADS = 8
MINUTE, HOUR, DAY = 60, 3600, 86400
GRACE, CHECKPOINT_EVERY = 30, 5 * MINUTE
SIZES = {"1": 1, "2-16": 16, "17-64": 64, "65+": float("inf")}
ACCOUNTS = ("search", "training", "production")


@dataclass(frozen=True)
class Job:
    arrival: float
    account: str
    size: int
    threads: int
    seconds: float
    priority: int = 0
    preemptible: bool = False


@dataclass(frozen=True)
class Policy:
    name: str
    max_overtakes: int | None = None
    priorities: bool = True
    shares: bool = False
    preemption: bool = False
    fair: bool = False


POLICIES = [
    Policy("Strict arrival order, whole workers", max_overtakes=0, priorities=False),
    Policy("The defaults: priorities, and overtakes by width"),
    Policy("With shares", shares=True),
    Policy("With shares and preemption", shares=True, preemption=True),
    Policy("With shares, preemption and fair order", shares=True, preemption=True, fair=True),
]


def make_jobs(seed, workers):
    """Searches come as bursts of small trials, trainings are large, and production is urgent."""
    rng, scale = random.Random(seed), workers / 1000

    def arrivals(count):
        return [rng.uniform(0, DAY) for _ in range(round(count * scale))]

    def length(median, longest):
        return min(median * rng.lognormvariate(0, 0.7), longest)

    jobs = []
    for start in arrivals(30):
        threads, median = rng.choice([1, 2, 2, 4]), rng.uniform(30 * MINUTE, 2 * HOUR)
        jobs += [
            Job(start + trial, "search", 1, threads, length(median, 6 * HOUR), preemptible=True)
            for trial in range(rng.randint(100, 800))
        ]
    for start in arrivals(260):
        size = min(
            rng.choices([2, 4, 8, 16, 32, 64, 128, 256], [4, 5, 6, 6, 5, 3, 2, 1])[0], workers
        )
        seconds = length(HOUR, 8 * HOUR)
        jobs.append(Job(start, "training", size, THREADS, seconds, preemptible=rng.random() < 0.5))
    for start in arrivals(700):
        size = min(rng.choice([1, 2, 4, 8, 16, 32, 64]), workers)
        jobs.append(Job(start, "production", size, THREADS, length(13 * MINUTE, HOUR), priority=1))
    return sorted(jobs, key=lambda job: job.arrival)


class Simulation:
    def __init__(self, policy, jobs, workers):
        self.policy, self.jobs = policy, jobs
        fairness = Fairness(lambda account: 1, 6 * HOUR) if policy.fair else None
        self.allocator = Allocator(policy.max_overtakes, fairness=fairness)
        names = [f"worker-{index}" for index in range(workers)]
        for name in names:
            self.allocator.set_capacity(name, {"threads": THREADS})
        for threads in {job.threads for job in jobs} | {THREADS}:
            uses = {"threads": threads} if threads < THREADS else None
            self.allocator.set_group(threads, names, uses)
        self.now = self.useful = self.preemptions = self.events = 0
        self.waits, self.left = [0] * len(jobs), [job.seconds for job in jobs]
        #: When each job last began to wait or to run, and the times that it is due to end at.
        self.since, self.ends, self.notices = {}, {}, {}
        self.agenda, self.serials = [], itertools.count()

    def at(self, when, action, index):
        heapq.heappush(self.agenda, (when, next(self.serials), action, index))

    def run(self):
        for index, job in enumerate(self.jobs):
            self.at(job.arrival, self.request, index)
        while self.agenda:
            self.now, _, action, index = heapq.heappop(self.agenda)
            self.allocator.set_time(self.now)
            action(index)
        assert not self.allocator.requests
        return self

    def request(self, index):
        job, policy = self.jobs[index], self.policy
        self.since[index] = self.now
        decisions = self.allocator.request(
            str(index),
            count=job.size,
            group=job.threads if policy.shares else THREADS,
            priority=job.priority if policy.priorities else 0,
            preemptible=job.preemptible and policy.preemption,
            account=job.account,
        )
        self.follow(decisions)

    def follow(self, decisions):
        self.events += 1
        for decision in decisions:
            index = int(decision.id)
            if isinstance(decision, Granted):
                self.waits[index] += self.now - self.since[index]
                self.since[index], self.ends[index] = self.now, self.now + self.left[index]
                self.at(self.ends[index], self.finish, index)
            elif isinstance(decision, Preempted):
                self.notices[index] = self.now + GRACE
                self.at(self.notices[index], self.preempt, index)
            else:
                del self.notices[index]

    def finish(self, index):
        if self.ends.get(index) == self.now:
            self.end(index, self.left[index])

    def preempt(self, index):
        """The job takes no notice, and so loses all that it has done since its last checkpoint."""
        if self.notices.get(index) == self.now:
            self.preemptions += 1
            self.end(index, (self.now - self.since[index]) // CHECKPOINT_EVERY * CHECKPOINT_EVERY)
            self.request(index)

    def end(self, index, done):
        job = self.jobs[index]
        self.left[index] -= done
        self.useful += job.size * job.threads * max(min(done, DAY - self.since[index]), 0)
        del self.ends[index]
        self.notices.pop(index, None)
        self.follow(self.allocator.release(str(index)))

    def waits_by(self, key):
        groups = defaultdict(list)
        for job, wait in zip(self.jobs, self.waits, strict=True):
            groups[key(job)].append(wait)
        return groups


def size_class(job):
    return next(name for name, most in SIZES.items() if job.size <= most)


def minutes(waits):
    if not waits:
        return ""
    slow = sorted(waits)[int(0.95 * (len(waits) - 1))]
    return f"{statistics.mean(waits) / MINUTE:.1f} ({slow / MINUTE:.0f})"


def table(titles, rows):
    for row in [titles, ["---"] * len(titles), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1000)
    options = parser.parse_args(arguments)
    jobs = make_jobs(options.seed, options.workers)
    capacity = options.workers * THREADS * DAY
    wanted = sum(job.size * job.threads * job.seconds for job in jobs) / capacity
    print(f"{len(jobs):,} jobs want {wanted:.0%} of the day.\n")
    results, overall = {}, []
    for policy in POLICIES:
        start = time.process_time()
        result = results[policy.name] = Simulation(policy, jobs, options.workers).run()
        each = (time.process_time() - start) / result.events
        figures = (
            f"{result.useful / capacity:.1%}",
            f"{result.preemptions:,}",
            f"{each * 1e3:.2f} ms",
        )
        overall.append([policy.name, *figures])
    table(["Policy", "Utilisation", "Preemptions", "CPU for each event"], overall)
    print("Minutes of waiting, by size and by account: the mean, and the 95th percentile.\n")
    for columns, key in [(SIZES, size_class), (ACCOUNTS, lambda job: job.account)]:
        waits = {name: result.waits_by(key) for name, result in results.items()}
        rows = [[name, *(minutes(by[column]) for column in columns)] for name, by in waits.items()]
        table(["Policy", *columns], rows)
    return results


if __name__ == "__main__":
    main()
