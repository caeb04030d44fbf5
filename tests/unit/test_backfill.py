"""Backfill, borrowing and the default overtakes over time, and the replay of a log."""

import csv
import gzip
import heapq
import itertools
import math
import random
import statistics

import pytest

from benchmarks import trace
from dask_gang._leases.allocator import Allocator, Granted, Preempted


def cluster(workers, max_overtakes=None):
    allocator = Allocator(max_overtakes)
    for name in range(workers):
        allocator.set_capacity(name, {"threads": 4})
    allocator.set_group("whole", range(workers))
    allocator.set_group("half", range(workers), {"threads": 2})
    return allocator


def ask(allocator, id, count, names=(), group="whole", **options):
    """The ids that are granted."""
    decisions = allocator.request(id, names, count, group=group, **options)
    return [decision.id for decision in decisions if isinstance(decision, Granted)]


BORROWS = {"preemptible": True, "borrows": True}


@pytest.mark.parametrize("max_overtakes", [None, 0])
def test_a_gang_gets_kept_workers_if_it_ends_in_time_or_they_are_not_needed(max_overtakes):
    allocator = cluster(6, max_overtakes)
    ask(allocator, "holder", 3, limit=100)
    assert not ask(allocator, "wide", 5, limit=50)
    assert ask(allocator, "beside it", 1)
    assert not ask(allocator, "too long", 1, limit=101)
    assert not ask(allocator, "unknown", 1)
    assert ask(allocator, "short", 1, most=6, limit=100)
    assert len(allocator.held("short")) == 2
    assert allocator.expected_starts() == {"wide": 100, "too long": 150, "unknown": 150}


def test_the_shortest_backfills_first_within_a_priority():
    allocator = cluster(2)
    ask(allocator, "holder", 1, limit=100)
    ask(allocator, "last", 1, limit=100)
    ask(allocator, "wide", 2, priority=2)
    for id, limit, priority in [("long", 30, 0), ("short", 10, 0), ("urgent", 50, 1)]:
        ask(allocator, id, 1, limit=limit, priority=priority)
    for ending, starting in itertools.pairwise(["last", "urgent", "short", "long"]):
        assert [decision.id for decision in allocator.release(ending)] == [starting]


def test_a_start_is_unknown_behind_a_gang_without_a_limit():
    allocator = cluster(2)
    ask(allocator, "holder", 2, limit=10)
    for id in ("first", "second"):
        ask(allocator, id, 2)
    assert allocator.expected_starts() == {"first": 10}


def passes_before_the_start(allocator, wide, **options):
    """A stream of small gangs, of which one ends and one comes in each turn."""
    running = [f"old {index}" for index in range(len(allocator.groups["whole"].entries))]
    for id in running:
        ask(allocator, id, 1, **options)
    wide()
    for turn in itertools.count():
        allocator.set_time(turn)
        allocator.release(running.pop(0))
        if not ask(allocator, str(turn), 1, **options):
            return turn
        running.append(str(turn))


@pytest.mark.parametrize(
    ("workers", "size", "max_overtakes", "passes"),
    [(4, 4, None, 8), (100, 100, None, 248), (100, 2, None, 16), (100, 100, 8, 8), (4, 4, 20, 20)],
)
def test_how_often_a_gang_is_passed(workers, size, max_overtakes, passes):
    allocator = cluster(workers, max_overtakes)
    assert passes_before_the_start(allocator, lambda: ask(allocator, "wide", size)) == passes


def test_a_lower_priority_still_passes_8_times():
    allocator = cluster(100)
    assert passes_before_the_start(allocator, lambda: ask(allocator, "wide", 100), priority=-1) == 8


def test_a_lock_on_many_workers_is_still_passed_8_times():
    allocator = cluster(100)
    assert passes_before_the_start(allocator, lambda: allocator.request("lock", range(100))) == 8


def test_one_default_limit_for_all_does_not_make_the_order_strict():
    allocator = cluster(4)
    default = {"limit": 1000, "is_stated": False}
    assert passes_before_the_start(allocator, lambda: ask(allocator, "wide", 4), **default) == 8


@pytest.mark.parametrize("max_overtakes", [None, 0])
def test_a_borrower_gives_back_only_when_the_waiter_can_start(max_overtakes):
    allocator = cluster(3, max_overtakes)
    for id in ("one", "two"):
        ask(allocator, id, 1)
    ask(allocator, "wide", 3)
    assert ask(allocator, "borrower", 1, **BORROWS)
    ask(allocator, "later", 3)
    assert allocator.release("one") == []
    assert allocator.release("two") == [Preempted("borrower")]
    place = allocator.place("borrower")
    assert [decision.id for decision in allocator.release("borrower")] == ["wide"]
    ask(allocator, "again", 1, place=place, **BORROWS)
    assert [decision.id for decision in allocator.release("wide")] == ["again"]


class Day:
    """Gangs of all sorts arrive faster than they can be served. None of them has a checkpoint."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.allocator = cluster(8, rng.choice([None, None, 0, 3]))
        self.limits, self.borrowing = rng.choice([(1, 0), (1, 0.3), (0.5, 0.3), (0, 0), (0, 1)])
        self.now, self.ends, self.serials = 0, [], itertools.count()
        self.gangs, self.promised, self.done, self.kept = {}, {}, set(), 0

    def arrive(self, number):
        rng, seconds = self.rng, self.rng.choice([1, 3, 10, 30])
        count = rng.choice([1, 1, 1, 2, 3, 5, 8])
        options = {"count": count, "group": rng.choice(["whole", "whole", "half"])}
        if rng.random() < 0.2:
            options["names"] = rng.sample(range(8), rng.randint(count, 8))
        if rng.random() < 0.2:
            options["most"] = 8
        if rng.random() < self.limits:
            options["limit"] = seconds * rng.choice([1, 1, 4])
        self.ask(number, seconds, {**options, **(BORROWS if rng.random() < self.borrowing else {})})

    def ask(self, number, seconds, options):
        self.gangs[id := str(next(self.serials))] = number, seconds, options
        self.follow(self.allocator.request(id, **options))

    def follow(self, decisions):
        allocator = self.allocator
        for decision in decisions:
            if isinstance(decision, Granted):
                assert self.now <= self.promised.get(decision.id, math.inf)
                self.kept += decision.id in self.promised
                heapq.heappush(self.ends, (self.now + self.gangs[decision.id][1], decision.id))
        for id in [decision.id for decision in decisions if isinstance(decision, Preempted)]:
            if id in allocator.requests and allocator.requests[id].warned:
                number, seconds, options = self.gangs[id]
                options = {**options, "place": allocator.place(id)}
                self.follow(allocator.release(id))
                self.ask(number, seconds, options)

    def note_promise(self):
        for first in self.allocator.waiters()[:1]:
            if self.allocator.requests[first].is_starved:
                start = self.allocator.expected_starts().get(first, math.inf)
                self.promised[first] = min(start, self.promised.get(first, math.inf))
                if start == math.inf:
                    del self.promised[first]

    def step(self):
        self.now += 1
        self.allocator.set_time(self.now)
        while self.ends and self.ends[0][0] <= self.now:
            if (id := heapq.heappop(self.ends)[1]) in self.allocator.requests:
                self.done.add(self.gangs[id][0])
                self.follow(self.allocator.release(id))
        self.arrive(self.now)
        self.note_promise()


@pytest.mark.slow
def test_promises_are_kept_and_nobody_starves_in_an_endless_stream():
    kept = 0
    for seed in range(10):
        day = Day(seed)
        while not day.done.issuperset(range(1, 31)):
            day.step()
            assert day.now < 2000, f"with the seed {seed}, one of the first 30 gangs starves"
        kept += day.kept
    assert kept > 20


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    rng, lines, now = random.Random(0), ["; MaxProcs: 32"], 0
    for number in range(1, 801):
        now += int(rng.expovariate(1 / 900))
        seconds, size = int(rng.lognormvariate(7, 1.5)) + 1, rng.choice([1, 1, 2, 4, 4, 8, 16, 30])
        limit = int(seconds * rng.choice([0.9, 1.2, 2, 4])) + 1
        lines.append(f"{number} {now} 0 {seconds} {size} -1 -1 {size} {limit}" + " -1" * 9)
    lines += [f"801 {now} 0 -1 4 -1 -1 4 60 -1", f"802 {now} 0 60 -1 -1 -1 4 60 -1", ""]
    path = tmp_path_factory.mktemp("trace") / "log.swf"
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(("flags", "times"), [([], 2), (["--limits"], 1), (["--preemptible"], 1.2)])
def test_a_replay_is_a_valid_schedule_that_compares_with_easy(log, flags, times, tmp_path):
    trace.main([str(log), *flags, "--csv", str(tmp_path / "out.csv")])
    with open(tmp_path / "out.csv") as file:
        rows = [(r["job"], float(r["start"]), float(r["end"])) for r in csv.DictReader(file)]
    jobs, workers = trace.read(log)
    assert (len(jobs), workers) == (800, 32)
    changes, waits = [], []
    for job in jobs:
        own = [(start, end) for number, start, end in rows if number == job.number]
        assert own[0][0] >= job.arrival
        assert sum(end - start for start, end in own) == job.seconds + 60 * (len(own) - 1)
        changes += [change for s, e in own for change in ((s, job.size), (e, -job.size))]
        waits.append(own[-1][1] - job.arrival - job.seconds)
    assert max(itertools.accumulate(size for _, size in sorted(changes))) <= workers
    assert (len(rows) > len(jobs)) == ("--preemptible" in flags)
    easy = trace.waits(jobs, trace.easy(jobs, workers))
    assert statistics.fmean(waits) <= times * statistics.fmean(easy)


@pytest.mark.parametrize("name", ["log.swf", "log.swf.gz"])
@pytest.mark.parametrize(
    ("header", "numbers", "workers"),
    [("; MaxProcs: 8", "14", 8), ("; MaxNodes: 8", "134", 16), ("; MaxProcs: -1", "134", 16)],
)
def test_a_log_as_it_comes(header, numbers, workers, name, tmp_path):
    lines = [
        header,
        ";",
        "  1  0 -1 50  4 -1 -1  4 -1 -1",
        "  2  5 -1 -1  4 -1 -1  4 60 -1",
        "",
        "  3  6 -1 50 16 -1 -1 16 60 -1",
        "4\t7\t-1\t90.0\t2\t-1\t-1\t2\t60\t-1 ; cut",
    ]
    data = "\r\n".join(lines).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    jobs, size = trace.read(tmp_path / name)
    assert ("".join(job.number for job in jobs), size) == (numbers, workers)
    assert (jobs[0], jobs[-1]) == (("1", 0, 4, 50, None), ("4", 7, 2, 60, 60))
