"""Preemption, idle gangs, fair order, and gangs that wait for their inputs, end to end.

tests/unit/test_preemption_rules.py has the rules.
"""

import getpass
import time
from contextlib import contextmanager

import dask
import pytest
from clusters import start_cluster, until
from distributed import Client, Event
from leases import is_empty, queue_up, where

from dask_gang import (
    GangPlugin,
    LeaseLostError,
    MultiLock,
    Pool,
    PreemptedError,
    force_release,
    reserve,
    status,
    submit_gang,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*that the same client")


@contextmanager
def cluster_with(workers, settings, **options):
    config = dask.config.set({f"gang.{name}": value for name, value in settings.items()})
    with config, start_cluster(workers, **options) as cluster, Client(cluster) as client:
        client.register_plugin(GangPlugin())
        yield client


@pytest.fixture
def patient():
    """A preempted gang stays until it gives way by itself."""
    with cluster_with(4, {"preemption.grace": None}) as client:
        yield client


def victim(name, size, priority=0, **options):
    return reserve(size, name=name, priority=priority, preemptible=True, **options).acquire()


# Preemption


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_ranks_are_told_and_then_the_gang_ends(isolation, threads):
    def work(rank, started, told):
        assert not rank.preempted
        started.set()
        until(lambda: rank.preempted)
        told.set()
        until(lambda: rank.cancelled)

    with cluster_with(1, {"preemption.grace": "1s"}):
        gang, started, told = victim("search", 1, isolation=isolation), Event(), Event()
        running = threads.submit(gang.run, work, started, told)
        assert started.wait(30)
        urgent = queue_up(threads, reserve(1, priority=5, name="urgent").acquire)
        assert "is preempted by 'urgent'" in status().holders[0].reason
        assert "which is giving way" in status().waiters[0].reason
        assert told.wait(30)
        assert gang.preempted
        with pytest.raises(PreemptedError, match=r"'search' .*'urgent'.* 5"):
            running.result()
        urgent.result().release()


def test_a_victim_and_its_ranks_hear_that_it_is_spared(patient):
    gang = victim("search", 4)
    job = submit_gang(where, size=1, priority=1)
    until(lambda: gang.preempted and status().holders[0].preempted)
    job.cancel()
    until(lambda: not gang.preempted and not status().waiters)
    assert not MultiLock(gang.workers, priority=1).acquire(timeout=0.05)
    until(lambda: not gang.preempted)
    assert gang.run(lambda rank: rank.preempted) == [False] * 4
    gang.release()


def test_a_victim_that_is_released_leaves_no_run_behind(patient, threads):
    def work(rank, started):
        started.set()
        until(lambda: rank.cancelled)

    gang, started = victim("search", 4), Event()
    running = threads.submit(gang.run, work, started)
    assert started.wait(30)
    urgent = queue_up(threads, reserve(1, priority=1, name="urgent").acquire)
    gang.release()
    with pytest.raises(PreemptedError, match=r"'search' .*'urgent'"):
        running.result()
    urgent.result().release()


# Idle gangs


class Sleeper:
    def wait(self, event):
        return event.wait(30)


def test_an_idle_gang_is_shown_and_ends_for_a_waiter():
    with cluster_with(2, {"idle-timeout": "50ms"}):
        oldest = reserve(1, name="lunch").acquire()
        never = reserve(1, idle_timeout=float("inf")).acquire()
        until(lambda: "IDLE" in repr(status()))
        with reserve(1, name="team") as gang:
            assert gang.workers == oldest.workers
        with pytest.raises(LeaseLostError, match=r"'lunch' .* idle .* 'team'"):
            oldest.run(where)
        assert never.run(where) == never.workers


@pytest.mark.parametrize("terms", [{"exclusive": True}, {"uses": {"GPU": 1}}])
def test_an_idle_gang_ends_for_the_tasks_that_it_keeps_out(terms):
    with cluster_with(1, {"idle-timeout": "50ms"}, resources={"GPU": 1, "disk": 1}) as client:
        bystanders = [reserve(1, uses={"disk": 1}).acquire()] if "uses" in terms else []
        gang = reserve(1, **terms).acquire()
        assert client.submit(abs, -1, resources={"GPU": 1}).result(30) == 1
        assert all(other.run(where) for other in bystanders)
        with pytest.raises(LeaseLostError, match="because other tasks waited"):
            gang.run(where)


@pytest.mark.slow
@pytest.mark.parametrize("work", ["task", "rank", "actor", "Dask actor"])
def test_a_gang_at_work_is_not_idle(client, threads, work):
    gang, go = reserve(idle_timeout="400ms").acquire(), Event()

    def stay_busy():
        with gang.use():
            if work == "task":
                return client.submit(go.wait, 30).result()
            if work == "rank":
                return all(gang.run(lambda rank: go.wait(30)))
            if work == "actor":
                with Pool(Sleeper) as pool:
                    return pool.submit("wait", go).result()
            return client.submit(Sleeper, actor=True).result().wait(go).result()

    busy = threads.submit(stay_busy)
    until(lambda: status().holders[0].idle == 0)
    waiting = queue_up(threads, reserve(1).acquire)
    time.sleep(0.8)
    assert not waiting.done()
    go.set()
    assert busy.result()
    waiting.result().release()
    until(is_empty)


# Fair order


def test_a_newcomer_goes_before_a_long_queue_and_is_not_passed():
    with cluster_with(2, {"order": "fair", "fair.weights": {"Big-Lab": 3}}):
        held = [reserve(1, account="big-lab").acquire() for _ in range(2)]
        queue = [submit_gang(where, size=1, account="big-lab") for _ in range(30)]
        until(lambda: len(status().waiters) == 30)
        go = Event()
        first = submit_gang(lambda rank: go.wait(30), size=2)
        until(lambda: len(status().waiters) == 31)
        now = status()
        assert now.waiters[0].account == getpass.getuser()
        assert [(a.weight, a.holds, a.waiters) for a in now.accounts] == [(3, 2, 30), (1, 0, 1)]
        assert "big-lab" in repr(now)
        for gang in held:
            gang.release()
        assert len(status().waiters) == 30
        go.set()
        assert all(future.result() for future in [first, *queue])


# Waiting for inputs


def test_a_gang_that_waits_for_its_inputs_is_seen_and_holds_nobody_up(client):
    go = Event()
    slow = client.submit(go.wait, 30, key="loading")
    forced = submit_gang(where, data=[slow], name="forced", priority=9)
    future = submit_gang(lambda rank, value: value, slow, size=4, name="training")
    until(lambda: len(status().waiters) == 2)
    first, second = status().waiters
    assert (second.name, second.kind, second.count) == ("training", "gang", 4)
    assert "being computed (loading)" in second.reason
    reserve(timeout=0).acquire().release()
    force_release(first.id)
    with pytest.raises(LeaseLostError, match="force_release"):
        forced.result()
    go.set()
    assert future.result() == [True] * 4
    assert is_empty()


def test_a_run_that_waits_for_its_arguments_is_seen_and_not_idle(client, threads):
    go = Event()
    slow = client.submit(go.wait, 30, key="loading")
    with reserve(1) as gang:
        running = queue_up(threads, lambda: gang.run(lambda rank, value: value, slow))
        now = status()
        assert (now.waiters[0].gang, now.holders[0].idle) == (now.holders[0].id, 0)
        assert "(loading)" in now.waiters[0].reason
        go.set()
        assert running.result() == [True]
