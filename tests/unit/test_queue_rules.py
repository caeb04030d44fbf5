"""Which locks and gangs the scheduler grants, in which order, and on which workers."""

from collections import Counter

import pytest
from distributed.comm import get_address_host

from dask_gang import GangError, InfeasibleError
from dask_gang._leases.life import Effect
from dask_gang._leases.messages import SlowWait

ONE_THREAD = {"threads": 1}


def is_granted_at_once(cluster, lease):
    granted = lease.held
    cluster.release(lease)
    return granted


def test_limits_on_names_and_requests(simulate):
    cluster = simulate(0, {"max-names": 3, "max-requests": 2})
    with pytest.raises(ValueError, match=r"gang\.max-names"):
        cluster.lock(range(4))
    held = cluster.lock(range(3)), cluster.lock("b")
    with pytest.raises(GangError, match=r"gang\.max-requests"):
        cluster.lock("c")
    assert tuple(cluster.leases.leases.values()) == held
    cluster.release(*held)
    assert cluster.lock("c").held


def test_free_name_is_taken_past_a_waiter_eight_times(simulate):
    cluster = simulate(0)
    blocker, waiting = cluster.lock("b"), cluster.lock("ab")
    assert f"'b', held by {blocker.id}" in cluster.entry(waiting).reason
    passes = [is_granted_at_once(cluster, cluster.lock("a")) for _ in range(9)]
    assert passes == [True] * 8 + [False]
    assert is_granted_at_once(cluster, cluster.lock("a", priority=1))
    unrelated = cluster.lock(["unrelated"])
    assert not is_granted_at_once(cluster, cluster.lock("a", inside=unrelated))
    cluster.release(blocker)
    assert waiting.held


def test_child_passes_the_waiter_that_its_parent_blocks(simulate):
    cluster = simulate(0, {"max-overtakes": 0})
    parent, waiting = cluster.lock("a"), cluster.lock("ab")
    assert not is_granted_at_once(cluster, cluster.lock("b"))
    child = cluster.lock("b", inside=parent)
    assert child.held and child.names == ("b",)
    cluster.release(child, parent)
    assert waiting.held


def test_a_long_wait_is_told_once(simulate):
    cluster = simulate(0, {"log-after": "30s"})
    cluster.lock("a")
    waiting = cluster.lock("a")
    cluster.advance(29)
    assert not cluster.told(waiting, SlowWait)
    cluster.advance(3600)
    (told,) = cluster.told(waiting, SlowWait)
    assert "30 s" in told.text and "'a', held by" in told.text


def test_in_the_order_of_arrival_accounts_make_no_difference(simulate):
    cluster = simulate(4)
    held, *waiting = (cluster.reserve(account=name) for name in ("ann", "ann", "bob"))
    assert cluster.leases.queue() == [lease.id for lease in waiting]
    assert [cluster.entry(lease).account for lease in waiting] == ["ann", "bob"]
    assert not cluster.leases.report()["accounts"]
    for before, lease in zip([held, *waiting], waiting, strict=False):
        cluster.release(before)
        assert lease.held


def test_a_gang_prefers_workers_that_nobody_waits_for(simulate):
    cluster = simulate(4)
    *wanted, spare = cluster.workers
    cluster.lock(["other"])
    cluster.lock([*wanted, "other"])
    assert cluster.reserve(1).names == (spare,)


@pytest.fixture
def three_hosts(simulate):
    cluster = simulate(0)
    for host in (1, 2, 2, 3, 3, 3):
        cluster.add_worker(host)
    return cluster


@pytest.mark.parametrize(
    ("strategy", "size", "per_host"),
    [
        ("pack", 3, [3]),
        ("pack", 5, [2, 3]),
        ("spread", 3, [1, 1, 1]),
        ("spread", 5, [1, 2, 2]),
        ("strict_pack", 3, [3]),
        ("strict_spread", 3, [1, 1, 1]),
    ],
)
def test_strategies(three_hosts, strategy, size, per_host):
    members = three_hosts.reserve(size, strategy=strategy).names
    assert sorted(Counter(map(get_address_host, members)).values()) == per_host


def test_a_strict_strategy_refuses_or_waits(three_hosts):
    with pytest.raises(InfeasibleError, match=r"4 workers .*one host.* 3\b"):
        three_hosts.reserve(4, strategy="strict_pack", fail_fast=True)
    with pytest.raises(InfeasibleError, match=r"different hosts.* 3\b"):
        three_hosts.reserve(4, strategy="strict_spread", fail_fast=True)
    assert all(three_hosts.reserve(2, strategy="strict_pack").held for _ in range(2))
    with pytest.raises(TimeoutError):
        three_hosts.reserve(2, strategy="strict_pack", timeout=0)


def test_shares_are_packed_so_that_a_whole_worker_stays_free(simulate):
    cluster = simulate(2, threads=4)
    small = [cluster.reserve(1, uses=ONE_THREAD) for _ in range(4)]
    whole = cluster.reserve(1, timeout=0)
    assert {gang.names[0] for gang in small} == set(cluster.workers) - set(whole.names)
    assert cluster.lock(small[0].names).waiting


def test_a_stream_of_shares_does_not_starve_a_whole_gang(simulate):
    cluster = simulate(2, {"max-overtakes": 2}, threads=4)
    held, whole = cluster.reserve(2, uses=ONE_THREAD), cluster.reserve(2, name="whole")
    for _ in range(2):
        held, last = cluster.reserve(2, uses=ONE_THREAD, timeout=0), held
        cluster.release(last)
    with pytest.raises(TimeoutError, match="kept for 'whole'"):
        cluster.reserve(1, uses=ONE_THREAD, timeout=0)
    cluster.release(held)
    assert whole.held


def test_a_share_that_no_worker_has_is_named(simulate):
    cluster = simulate(2, threads=4, resources={"GPU": 2})
    with pytest.raises(InfeasibleError, match=r"1 worker .*threads=5.* 0\b"):
        cluster.reserve(1, uses={"threads": 5}, fail_fast=True)
    with pytest.raises(ValueError, match=r"resource 'gpu'.*GPU=2"):
        cluster.reserve(1, uses={"gpu": 1})


def test_an_exclusive_gang_cannot_shut_out_the_neighbours_of_a_share(simulate):
    cluster = simulate(1, threads=4)
    with pytest.raises(ValueError, match="exclusive inside"):
        cluster.reserve(1, exclusive=True, inside=cluster.reserve(1, uses=ONE_THREAD))


def fail(*args):
    raise RuntimeError("broken")


@pytest.mark.parametrize("effect", [Effect.DETACH, Effect.ANNOUNCE_END, Effect.ANNOUNCE_GRANT])
def test_an_effect_that_fails_does_not_skip_the_rest(simulate, logged_errors, monkeypatch, effect):
    cluster = simulate(0)
    with monkeypatch.context() as patch:
        patch.setitem(cluster.leases._effects, effect, fail)
        lock = cluster.lock("a")
        cluster.advance(0)
        if effect is Effect.ANNOUNCE_GRANT:
            with pytest.raises(GangError, match="broken"):
                cluster.raise_ending(lock)
        else:
            cluster.release(lock)
    assert cluster.lock("a").held
    assert "broken" in logged_errors.pop()


def test_a_timeout_ends_a_wait_that_cannot_be_explained(simulate, logged_errors, monkeypatch):
    cluster = simulate(0)
    monkeypatch.setattr(cluster.leases.explainer, "_holding", fail)
    cluster.lock("a")
    waiting = cluster.lock("a", timeout=1)
    cluster.advance(2)
    with pytest.raises(TimeoutError):
        cluster.raise_ending(waiting)
    assert not cluster.leases.queue()
    assert "broken" in logged_errors.pop()
