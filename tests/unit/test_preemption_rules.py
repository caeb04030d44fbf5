"""Preemption and idle gangs, on a virtual clock."""

import math

import pytest

from dask_gang import LeaseLostError, PreemptedError
from dask_gang._leases.messages import Preempting

PATIENT = {"preemption.grace": None}


def victim(cluster, name, size, priority=0):
    return cluster.reserve(size, name=name, priority=priority, preemptible=True)


def preempted(cluster):
    return {lease.name for lease in cluster.leases.leases.values() if lease.preempted}


def test_a_victim_has_notice_at_once_and_ends_after_its_grace(simulate):
    cluster = simulate(1, {"preemption.grace": "30s"})
    gang, urgent = victim(cluster, "search", 1), cluster.reserve(1, priority=5, name="urgent")
    assert [notice.preempted for notice in cluster.told(gang, Preempting)] == [True]
    cluster.advance(29.9)
    assert gang.held and urgent.waiting
    cluster.advance(0.2)
    assert urgent.held
    with pytest.raises(PreemptedError, match=r"'search'.*'urgent'.* 5$"):
        cluster.raise_ending(gang)


def test_nobody_is_preempted_in_vain(simulate):
    cluster = simulate(4, PATIENT)
    firm, low = cluster.reserve(2), victim(cluster, "low", 2, priority=1)
    for size, priority in [(3, 9), (1, 1)]:
        request = cluster.reserve(size, priority=priority, timeout=10)
        cluster.advance(11)
        with pytest.raises(TimeoutError):
            cluster.raise_ending(request)
        assert not cluster.told(low, Preempting)
    waiting = cluster.reserve(3, priority=9)
    assert not preempted(cluster)
    cluster.release(firm)
    assert preempted(cluster) == {"low"}
    cluster.release(low)
    assert waiting.held


@pytest.mark.parametrize(("size", "expected"), [(1, {"low"}), (2, {"pair"}), (3, {"pair", "low"})])
def test_the_fewest_go_and_then_the_lowest(simulate, size, expected):
    cluster = simulate(4, PATIENT)
    for name, workers, priority in [("pair", 2, 2), ("low", 1, 0), ("middle", 1, 1)]:
        victim(cluster, name, workers, priority)
    urgent = cluster.reserve(size, priority=5)
    assert preempted(cluster) == expected
    cluster.release(urgent)
    assert not preempted(cluster) and not cluster.leases.queue()


def test_the_freed_workers_go_to_the_request_that_caused_it(simulate):
    cluster = simulate(4, PATIENT)
    first, second = victim(cluster, "first", 2), victim(cluster, "second", 2)
    older, urgent = cluster.reserve(1), cluster.reserve(4, priority=1, name="urgent")
    cluster.release(first)
    assert "kept for 'urgent'" in cluster.entry(older).reason
    cluster.release(second)
    assert urgent.held and older.waiting
    cluster.release(urgent)
    assert older.held


def test_a_withdrawn_request_preempts_nobody(simulate):
    cluster = simulate(1, {"preemption.grace": "30s"})
    gang, request = victim(cluster, "search", 1), cluster.reserve(1, priority=1, timeout=5)
    cluster.advance(3600)
    with pytest.raises(TimeoutError, match="giving way"):
        cluster.raise_ending(request)
    assert gang.held
    assert [notice.preempted for notice in cluster.told(gang, Preempting)] == [True, False]


def test_a_victim_is_spared_when_other_workers_come_free(simulate):
    cluster = simulate(4, PATIENT)
    firm, gang = cluster.reserve(2), victim(cluster, "search", 2)
    lock = cluster.lock(gang.names, priority=1, timeout=5)
    assert preempted(cluster) == {"search"}
    cluster.advance(6)
    with pytest.raises(TimeoutError):
        cluster.raise_ending(lock)
    urgent = cluster.reserve(2, priority=1)
    assert preempted(cluster) == {"search"}
    cluster.release(firm)
    assert urgent.held and urgent.names == firm.names
    assert not preempted(cluster)


def test_an_idle_gang_ends_only_when_somebody_waits(simulate):
    cluster = simulate(3, {"idle-timeout": "10s"})
    oldest = cluster.reserve(1, name="lunch")
    cluster.advance(1)
    other, never = cluster.reserve(1), cluster.reserve(1, name="never", idle_timeout=math.inf)
    cluster.advance(40)
    assert oldest.held and cluster.entry(oldest).idle == pytest.approx(41)
    request = cluster.reserve(workers=never.names, timeout=5)
    cluster.advance(6)
    with pytest.raises(TimeoutError, match=r"'never'.* idle for 45"):
        cluster.raise_ending(request)
    team = cluster.reserve(1, name="team")
    cluster.advance(1)
    assert team.held and team.names == oldest.names and other.held
    with pytest.raises(LeaseLostError, match=r"'lunch' .* idle .* 'team' .*idle_timeout"):
        cluster.raise_ending(oldest)


@pytest.mark.parametrize("work", ["code on a member", "lease", "question to the owner"])
def test_idleness_counts_from_the_end_of_the_last_work(simulate, work):
    cluster = simulate(1)
    gang, waiting = cluster.reserve(idle_timeout=10), cluster.reserve(1)
    if work == "code on a member":
        finish = cluster.leases.occupy(gang, gang.names[0], "a rank")
    elif work == "lease":
        inner = cluster.reserve(1, inside=gang)
    else:
        gang.wait_for_owner(answer := cluster.loop.create_future())
        finish = answer.cancel
    cluster.advance(60)
    assert cluster.entry(gang).idle == 0
    cluster.release(inner) if work == "lease" else finish()
    cluster.advance(9.8)
    assert waiting.waiting
    cluster.advance(0.4)
    assert waiting.held
