"""A worker with a stuck rank is not restarted while it holds the state of other work."""

import threading
from contextlib import contextmanager

import dask
import pytest
from cases import slow
from clusters import addresses, start_cluster, until
from distributed import Client, Event
from leases import is_empty, where

from dask_gang import GangError, Pool, reserve, status, submit_gang
from dask_gang.trials import TrialRunner

ONE_THREAD = {"threads": 1}


class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def count_in_state(rank):
    return rank.state.setdefault("counter", Counter()).add()


def ignore_cancel(rank):
    Event("running").set()
    threading.Event().wait()


def wait_for_quarantine(holder):
    (row,) = until(lambda: [row for row in status().draining if row.state == "quarantined"])
    assert "a restart would also end" in row.reason and holder in row.reason


@pytest.fixture(scope="module")
def cluster():
    config = dask.config.set({"gang.drain.grace": "100ms"})
    with config, start_cluster(1, processes=True, threads_per_worker=2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        until(is_empty)
        client.wait_for_workers(1)
        Event("running").clear()
        yield client


@contextmanager
def pool_actor(client):
    with Pool(Counter) as pool:
        yield "Counter", lambda: pool.submit("add").result()


@contextmanager
def dask_actor(client):
    future = client.submit(Counter, actor=True, pure=False)
    actor = future.result()
    yield "Dask actor", lambda: actor.add().result()
    future.cancel()


@contextmanager
def rank_state(client):
    gang = reserve(1, uses=ONE_THREAD, name="idle").acquire()
    yield "'idle'", lambda: gang.run(count_in_state)[0]
    gang.release()


@pytest.mark.parametrize("other", [slow(pool_actor), dask_actor, rank_state])
def test_the_restart_waits_for_other_work(client, other):
    old = addresses(client)
    with other(client) as (holder, add):
        assert add() == 1
        stuck = submit_gang(ignore_cancel, size=1, uses=ONE_THREAD)
        Event("running").wait()
        stuck.cancel()
        wait_for_quarantine(holder)
        assert add() == 2
    assert submit_gang(where, size=1).result() != old


def test_the_quarantine_ends_with_the_stuck_code(client):
    def wait(rank):
        Event("running").set()
        Event("stop").wait()

    with pool_actor(client) as (holder, add):
        old, stuck = addresses(client), submit_gang(wait, size=1)
        assert add() == 1
        Event("running").wait()
        stuck.cancel()
        wait_for_quarantine(holder)
        Event("stop").set()
        assert submit_gang(where, size=1).result() == old
        assert add() == 2


def test_a_neighbour_within_one_gang_keeps_its_state(client):
    outer = reserve(1).acquire()
    with outer.use():
        idle = reserve(1, uses=ONE_THREAD, name="idle").acquire()
        own = reserve(1, uses=ONE_THREAD, stall_timeout="200ms").acquire()
    assert idle.run(count_in_state) == [1]
    with pytest.raises(GangError, match="rank 0"):
        own.run(ignore_cancel)
    wait_for_quarantine("'idle'")
    assert idle.run(count_in_state) == [2]
    for gang in (own, idle, outer):
        gang.release()


def test_a_trial_goes_on(client, threads):
    def objective(config, trial):
        Event("trial").set()
        Event("go on").wait()
        trial.report({"loss": 1})

    runner = TrialRunner(objective, search=[{}], metric="loss", mode="min", uses=ONE_THREAD)
    search = threads.submit(runner.run)
    Event("trial").wait()
    stuck = submit_gang(ignore_cancel, size=1, uses=ONE_THREAD)
    Event("running").wait()
    stuck.cancel()
    wait_for_quarantine("trial")
    Event("go on").set()
    search.result()
    assert (runner.best.score, runner.best.failures) == (1, 0)
