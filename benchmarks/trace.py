"""Replays a log in the Standard Workload Format through the allocator, beside plain EASY backfill.

A job without a run time or a size is skipped, as is one that is wider than the header's MaxProcs.
Each is cut at its requested time. Its wait is its end, less its arrival and its run time.
EASY always knows the requested times.
"""

import argparse
import csv
import gzip
import heapq
import itertools
import math
import re
import statistics
import sys
import time
from typing import NamedTuple

from dask_gang._gangs.placement import ByHost
from dask_gang._leases.allocator import Allocator, Granted, Preempted
from dask_gang._runtime import settings

HOUR = 3600
#: The seconds of work that a job has to do again for each stop.
LOSS = 60


class Job(NamedTuple):
    number: str
    arrival: float
    size: int
    seconds: float
    #: The requested time, if the log has one.
    limit: float | None


def read(path):
    """The jobs in order of arrival, and the size of the machine."""
    jobs, header = [], {}
    opener = gzip.open if str(path).endswith(".gz") else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if found := re.match(r"\s*;\s*(MaxProcs|MaxNodes)\s*:\s*(\d+)", line):
                header[found[1]] = int(found[2])
            if not (fields := line.partition(";")[0].split()):
                continue
            try:
                arrival, _, seconds, size, _, _, _, limit = map(float, fields[1:9])
            except ValueError:
                raise ValueError(f"line {number} of {path} is no job: {line.strip()!r}") from None
            if seconds > 0 and size >= 1:
                limit = limit if limit > 0 else None
                seconds = min(seconds, limit or seconds)
                jobs.append(Job(fields[0], arrival, int(size), seconds, limit))
    # A node may have several processors, so MaxNodes rules no job out.
    widest = max((job.size for job in jobs), default=0)
    workers = header.get("MaxProcs") or max(header.get("MaxNodes", 0), widest)
    if too_wide := sum(job.size > workers for job in jobs):
        print(f"Jobs wider than {workers:,} processors, skipped: {too_wide:,}", file=sys.stderr)
    if not (jobs := [job for job in jobs if job.size <= workers]):
        raise ValueError(f"{path} has no job with a run time and a size that fits")
    return sorted(jobs, key=lambda job: job.arrival), workers


class Replay:
    """`stretches` gets the job's index, the start and the end of each time that a job ran."""

    def __init__(self, jobs, workers, limits=False, preemptible=False):
        self.jobs, self.limits, self.preemptible = jobs, limits, preemptible
        self.allocator = Allocator(settings.MAX_OVERTAKES.get())
        self.allocator.set_group("workers", [f"tcp://host:{port}" for port in range(workers)])
        self.placement = ByHost("pack", {})
        self.left = [job.seconds for job in jobs]
        self.now, self.starts, self.ends, self.stretches = 0, {}, [], []

    def run(self):
        for index, job in enumerate(self.jobs):
            self.finish_until(job.arrival)
            self.set_time(job.arrival)
            self.follow(self.request(index))
        self.finish_until(math.inf)
        assert not self.allocator.requests
        return self.stretches

    def set_time(self, now):
        self.now = now
        self.allocator.set_time(now)

    def finish_until(self, when):
        while self.ends and self.ends[0][0] <= when:
            end, index = heapq.heappop(self.ends)
            if index in self.starts and self.starts[index] + self.left[index] == end:
                self.set_time(end)
                self.follow(self.stop(index))

    def request(self, index, place=None):
        job = self.jobs[index]
        limit = job.limit if self.limits else None
        return self.allocator.request(
            str(index),
            count=job.size,
            group="workers",
            lends=True,
            placement=self.placement,
            preemptible=self.preemptible,
            borrows=self.preemptible,
            limit=limit and max(limit, self.left[index]),
            place=place,
        )

    def stop(self, index):
        start = self.starts.pop(index)
        self.stretches.append((index, start, self.now))
        self.left[index] -= self.now - start
        return self.allocator.release(str(index))

    def follow(self, decisions):
        """A job that is preempted stops at once, and queues again in its old place."""
        victims = {}
        while decisions or victims:
            for decision in decisions:
                index = int(decision.id)
                if isinstance(decision, Granted):
                    self.starts[index] = self.now
                    heapq.heappush(self.ends, (self.now + self.left[index], index))
                elif isinstance(decision, Preempted):
                    victims[index] = self.allocator.place(decision.id)
                else:
                    victims.pop(index, None)
            decisions = []
            if victims:
                index, place = victims.popitem()
                has_finished = self.starts[index] + self.left[index] <= self.now
                decisions = self.stop(index)
                if not has_finished:
                    self.left[index] += LOSS
                    decisions += self.request(index, place)


def easy(jobs, workers):
    """The first waiter has a reservation. Later jobs start, in order, if they leave that alone."""
    stretches, queue, running = [], [], []
    arrivals, free = list(enumerate(jobs))[::-1], workers

    def start(index, job):
        nonlocal free
        free -= job.size
        heapq.heappush(running, (now + job.seconds, now + (job.limit or math.inf), job.size))
        stretches.append((index, now, now + job.seconds))

    while arrivals or running:
        if running and (not arrivals or running[0][0] <= arrivals[-1][1].arrival):
            now, _, size = heapq.heappop(running)
            free += size
        else:
            queue.append(arrivals.pop())
            now = queue[-1][1].arrival
        while queue and queue[0][1].size <= free:
            start(*queue.pop(0))
        if not queue or not free:
            continue
        spare, reserved = free - queue[0][1].size, now
        for due, size in sorted(entry[1:] for entry in running):
            if spare >= 0 and due > reserved:
                break
            spare, reserved = spare + size, due
        waiting = queue[:1]
        for index, job in itertools.islice(queue, 1, None):
            ends_before = now + (job.limit or math.inf) <= reserved < math.inf
            if job.size <= free and (ends_before or job.size <= spare):
                spare -= 0 if ends_before else job.size
                start(index, job)
            else:
                waiting.append((index, job))
        queue = waiting
    return stretches


def waits(jobs, stretches):
    ends = {index: end for index, _, end in stretches}
    return [ends[index] - job.arrival - job.seconds for index, job in enumerate(jobs)]


def row(name, jobs, workers, policy):
    started = time.process_time()
    stretches = policy()
    cpu = time.process_time() - started
    every = waits(jobs, stretches)
    wide = [wait for job, wait in zip(jobs, every, strict=True) if job.size > workers / 2]
    cells = (
        name,
        f"{statistics.fmean(every):,.0f} s",
        f"{statistics.fmean(wide) / HOUR:.1f} h" if wide else "",
        f"{max(every) / HOUR:.1f} h",
        f"{len(stretches) - len(jobs):,}",
        f"{cpu:.1f} s",
    )
    print(f"| {' | '.join(cells)} |")
    return stretches


def write(path, jobs, stretches):
    with open(path, "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["job", "start", "end"])
        for index, *times in sorted(stretches, key=lambda stretch: stretch[1:]):
            rows.writerow([jobs[index].number, *(f"{time:.15g}" for time in times)])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", metavar="FILE.swf")
    parser.add_argument("--limits", action="store_true", help="pass the requested times")
    parser.add_argument("--preemptible", action="store_true", help="make every job preemptible")
    parser.add_argument("--csv", metavar="OUT", help="write each stretch that a job ran")
    options = parser.parse_args(arguments)
    try:
        jobs, workers = read(options.log)
        if options.csv:
            write(options.csv, jobs, [])  # A bad path fails before the replay.
    except (EOFError, OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(jobs):,} jobs on {workers:,} workers.\n")
    print("| Policy | Mean wait | Of jobs on over half the workers | Longest wait | Stops | CPU |")
    print("|---|---|---|---|---|---|")
    replay = Replay(jobs, workers, options.limits, options.preemptible)
    stretches = row("dask-gang", jobs, workers, replay.run)
    row("EASY backfill", jobs, workers, lambda: easy(jobs, workers))
    if options.csv:
        write(options.csv, jobs, stretches)


if __name__ == "__main__":
    main()
