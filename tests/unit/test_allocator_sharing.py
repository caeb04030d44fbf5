"""Fair order over time, many victims, and the work that a long queue causes."""

import cProfile
import heapq
import random
from collections import Counter, deque

import pytest

from dask_gang._leases.allocator import Allocator, Fairness, Granted, Preempted


def cluster(workers, max_overtakes=8, **options):
    allocator = Allocator(max_overtakes, **options)
    for name in range(workers):
        allocator.set_capacity(name, {"threads": 4})
    allocator.set_group("whole", range(workers))
    allocator.set_group("thread", range(workers), {"threads": 1})
    return allocator


@pytest.mark.parametrize("weight", [1, 3])
def test_two_busy_accounts_get_worker_time_by_their_weights(weight):
    allocator = cluster(8, fairness=Fairness({"long": weight, "wide": 1}.get, half_life=3600))
    ends, used = [], Counter()
    shapes = {"long": (1, 90), "wide": (3, 7)}

    def start(decisions, now):
        for decision in decisions:
            size, seconds = shapes[account := decision.id.split()[0]]
            heapq.heappush(ends, (now + seconds, decision.id))
            used[account] += size * seconds

    for account, (size, _) in shapes.items():
        for job in range(1000):
            start(
                allocator.request(f"{account} {job}", count=size, group="whole", account=account), 0
            )
    while ends[0][0] < 3600:
        now, id = heapq.heappop(ends)
        allocator.set_time(now)
        start(allocator.release(id), now)
    assert used["long"] / used.total() == pytest.approx(weight / (weight + 1), abs=0.05)


def test_usage_halves_in_each_half_life():
    allocator = cluster(1, fairness=Fairness(lambda account: 1, half_life=100))
    allocator.request("job", count=1, group="thread", account="ann")
    allocator.set_time(1)
    allocator.release("job")
    allocator.set_time(201)
    assert allocator.accounts() == [("ann", 1, pytest.approx(0.25 / 4, rel=0.01), 0, 0)]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1, ["one 19"]),
        (3, ["four"]),
        (6, ["eight"]),
        (9, ["eight", "one 19"]),
        (11, ["four", "eight"]),
    ],
)
def test_among_many_holders_the_fewest_and_lowest_are_preempted(size, expected):
    allocator = cluster(32)
    holders = [("four", 4, 1), ("eight", 8, 2), *((f"one {index}", 1, 0) for index in range(20))]
    for id, count, priority in holders:
        allocator.request(id, count=count, group="whole", priority=priority, preemptible=True)
    decisions = allocator.request("urgent", count=size, group="whole", priority=5)
    assert decisions == list(map(Preempted, expected))


def test_amounts_that_floats_do_not_hold_exactly_still_add_up():
    allocator = Allocator(8)
    allocator.set_capacity("worker", {"memory": 4.1})
    for id, amount in [("large", 4), ("small", 0.1)]:
        assert allocator.request(id, ["worker"], uses={"memory": amount})


def test_urgent_shares_make_do_with_one_victim():
    allocator = cluster(4)
    for index in range(4):
        allocator.request(f"whole {index}", count=1, group="whole", preemptible=True)
    decisions = [allocator.request(str(i), count=1, group="thread", priority=1) for i in range(4)]
    assert decisions == [[Preempted("whole 3")], [], [], []]
    assert [decision.id for decision in allocator.release("whole 3")] == list("0123")


REQUESTS = {
    "named": lambda rng: {"names": rng.sample(range(16), 4), "group": "whole"},
    "some names": lambda rng: {"names": rng.sample(range(16), 8), "count": 4},
    "sizes": lambda rng: {"count": rng.randint(2, 16), "group": "whole"},
    "shares": lambda rng: {"count": rng.randint(1, 4), "group": rng.choice(["whole", "thread"])},
    "urgent": lambda rng: {"count": 3, "group": "whole", "priority": rng.random()},
    "accounts": lambda rng: {"count": 3, "group": "whole", "account": rng.choice("abc")},
    "limits": lambda rng: {"count": rng.randint(1, 16), "group": "whole", "limit": rng.random()},
    "named limits": lambda rng: {**REQUESTS["named"](rng), "limit": rng.random()},
    "borrowers": lambda rng: {"count": rng.randint(1, 16), "group": "whole", "borrows": True},
}


def calls_for_each(kind, waiters):
    """Calls of functions stand in for time, which no test can rely on."""
    fairness = Fairness(lambda account: 1, 10) if kind == "accounts" else None
    allocator = cluster(16, None, fairness=fairness)
    allocator.request("all", range(16))
    rng, holders = random.Random(0), deque(["all"])
    with cProfile.Profile() as profile:
        for index in range(waiters):
            allocator.request(
                str(index), preemptible=kind in ("urgent", "borrowers"), **REQUESTS[kind](rng)
            )
        while holders:
            allocator.set_time(waiters - len(allocator.requests) + 1)
            decisions = allocator.release(holders.popleft())
            holders.extend(one.id for one in decisions if isinstance(one, Granted))
    assert not allocator.requests
    return sum(entry.callcount for entry in profile.getstats()) / waiters


@pytest.mark.slow
@pytest.mark.parametrize("kind", REQUESTS)
def test_ten_times_the_queue_is_at_most_twice_the_work_for_each(kind):
    assert calls_for_each(kind, 1500) <= 2 * calls_for_each(kind, 150)
