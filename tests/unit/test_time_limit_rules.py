"""Time limits, lifetimes and the ttl of a lock, on a virtual clock."""

import math

import pytest

from dask_gang import InfeasibleError, LeaseLostError, PreemptedError, TimeLimitError, reserve
from dask_gang._errors import LifetimeError
from dask_gang._gangs.scheduler.reservations import ReservationService
from dask_gang._leases.messages import Renew, RestartLimit
from dask_gang._spec import check_spec


@pytest.mark.parametrize(
    "limit", [0, -1, "0s", "-5m", "soon", "", "h", "1:30", float("nan"), True, [1]]
)
def test_a_bad_limit_is_refused_without_a_cluster(limit):
    with pytest.raises((TypeError, ValueError), match="time_limit"):
        reserve(1, time_limit=limit)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90m", 5400), (" 1.5 H", 5400), ("inf", float("inf"))]
)
def test_a_limit_as_the_command_line_gives_it(text, seconds):
    assert check_spec({"time_limit": text})["time_limit"] == seconds


def until_it_ends(cluster, lease):
    """The whole seconds until a lease has notice, and until it is no longer held."""
    notice = None
    cluster.advance(0.5)
    for second in range(10_000):
        if not lease.held:
            return notice, second
        if notice is None and lease.preempted:
            notice = second
        cluster.advance(1)
    pytest.fail("the lease never ended")


@pytest.mark.parametrize(("limit", "notice"), [(600, 570), (40, 30)])
def test_notice_is_the_grace_or_a_quarter_of_the_limit(simulate, limit, notice):
    cluster = simulate(1, {"preemption.grace": "30s"})
    holder, gang = cluster.reserve(1), cluster.reserve(1, time_limit=limit, name="short")
    cluster.advance(1000)  # The wait does not count.
    cluster.release(holder)
    assert until_it_ends(cluster, gang) == (notice, limit)
    with pytest.raises(TimeLimitError, match=rf"'short'.* {limit} s"):
        cluster.raise_ending(gang)


@pytest.mark.parametrize("is_waiting", [False, True])
def test_what_outlasts_its_gang_keeps_the_limit(simulate, is_waiting):
    cluster = simulate(1)
    gang = cluster.reserve(1, time_limit=200)
    first, second = (cluster.reserve(1, inside=gang) for _ in range(2))
    cluster.advance(50)
    cluster.release(gang)
    cluster.advance(50)
    if is_waiting:
        cluster.release(first)
    inner = second if is_waiting else first
    assert until_it_ends(cluster, inner)[1] == 100
    with pytest.raises(TimeLimitError, match=r" 200 s.*around it"):
        cluster.raise_ending(inner)


def test_each_trial_on_a_gang_has_the_whole_limit(simulate):
    cluster = simulate(1)
    gang = cluster.reserve(1, time_limit=100, requeues=True)
    for seconds in (60, 60, 90):
        cluster.advance(seconds)
        assert gang.held and gang.preempted == (seconds == 90)
        cluster.route(RestartLimit(gang.id), cluster.owner)
    assert until_it_ends(cluster, gang) == (75, 100)


def test_an_operator_sets_a_default_and_a_maximum(simulate):
    cluster = simulate(1, {"time-limit": "5m", "max-time-limit": "1h"})
    gang = cluster.reserve(1)
    assert until_it_ends(cluster, gang)[1] == 300
    with pytest.raises(TimeLimitError, match="cluster's settings"):
        cluster.raise_ending(gang)
    for limit in ("61m", math.inf):
        with pytest.raises(ValueError, match=r"3600 s.*gang\.max-time-limit"):
            cluster.reserve(1, time_limit=limit)
    outer = cluster.reserve(1, time_limit="1h")
    inner = cluster.reserve(1, inside=outer)
    assert [cluster.entry(lease).time_limit for lease in (outer, inner)] == [3600, None]


@pytest.mark.parametrize(("start", "error"), [(0, LifetimeError), (400, PreemptedError)])
def test_notice_comes_before_the_end_of_a_lifetime(simulate, start, error):
    """Only a job that has had most of a lifetime has wasted it."""
    cluster = simulate(1, {"preemption.grace": "30s"}, lifetime=600)
    cluster.advance(start)
    job = cluster.reserve(1, requeues=True)
    assert until_it_ends(cluster, job) == (570 - start, 600 - start)
    with pytest.raises(PreemptedError, match="lifetime") as caught:
        cluster.raise_ending(job)
    assert caught.type is error


def test_the_next_trial_gets_workers_that_cover_its_limit(simulate):
    cluster = simulate(1, lifetime=700)
    gang = cluster.reserve(1, time_limit=600, requeues=True)
    fresh = cluster.add_worker(lifetime=3600)
    for is_long_enough in (True, False):
        cluster.advance(60)
        cluster.route(RestartLimit(gang.id), cluster.owner)
        assert gang.held == is_long_enough
    with pytest.raises(PreemptedError, match="time limit"):
        cluster.raise_ending(gang)
    assert cluster.reserve(1, time_limit=600).names == (fresh,)


def test_gangs_get_the_workers_that_last(simulate):
    def members(size=None, **options):
        cluster.release(gang := cluster.reserve(size, **options))
        return set(gang.names)

    cluster = simulate(0)
    brief, long, middle = (cluster.add_worker(lifetime=seconds) for seconds in (600, 7200, 1800))
    assert members(1) == {long}
    assert members(2) == members(time_limit="20m") == {long, middle}
    with pytest.raises(InfeasibleError, match="lifetime"):
        members(workers=[brief], time_limit="20m")


def test_a_worker_grows_too_old_for_a_waiter(simulate):
    cluster = simulate(1, lifetime=700)
    gang, job = cluster.reserve(1), cluster.reserve(1, time_limit=600)
    cluster.advance(99)
    assert "held by" in cluster.entry(job).reason
    cluster.advance(2)
    assert "the cluster has 0" in cluster.entry(job).reason
    cluster.release(gang)
    assert job.waiting and cluster.service(ReservationService).demand() == 2
    fresh = cluster.add_worker(lifetime=3600)
    assert job.held and job.names == (fresh,)


def test_only_a_lock_with_a_ttl_needs_renewals(simulate):
    cluster = simulate(0)
    lasting, renewed, waiting = cluster.lock("a"), cluster.lock("b", ttl=10), cluster.lock("b")
    for _ in range(5):
        cluster.advance(9)
        cluster.route(Renew(renewed.id), cluster.owner)
    assert until_it_ends(cluster, renewed) == (None, 10)
    with pytest.raises(LeaseLostError, match=r"not renewed.* 10 s"):
        cluster.raise_ending(renewed)
    assert lasting.held and waiting.held and waiting.token > renewed.token
