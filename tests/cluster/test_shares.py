"""Gangs that take only a part of each worker."""

import os
import threading

import dask
import pytest
from clusters import addresses, start_cluster, until
from distributed import Client, Event, get_client, get_worker, wait
from distributed.core import Status
from leases import is_empty, queue_up, where

from dask_gang import (
    DeadlockError,
    GangError,
    InfeasibleError,
    WorkerLostError,
    reserve,
    status,
    submit_gang,
    task,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*that the same client")

ONE_THREAD, ONE_GPU = {"threads": 1}, {"GPU": 1}


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(2, threads_per_worker=4, resources={"GPU": 2}) as cluster:
        with Client(cluster), reserve(1):
            pass
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client
        until(is_empty)


def units(rank):
    return rank.units


def blocked(started, go):
    started.set()
    assert go.wait(30)
    return where()


def occupy(client, **options):
    """Start a task that runs until its event is set."""
    started, go = Event(), Event()
    future = client.submit(blocked, started, go, **options)
    assert started.wait(30)
    return future, go


EVERYBODY = threading.Barrier(8)


def meet(rank):
    return EVERYBODY.wait(30)


def test_shares_run_at_once_and_no_more_than_fit(client):
    futures = [submit_gang(meet, size=1, uses=ONE_THREAD) for _ in range(8)]
    assert sorted(future.result()[0] for future in futures) == list(range(8))
    big = reserve(2, uses={"threads": 3}, name="big").acquire()
    small = reserve(2, uses=ONE_THREAD).acquire()
    with pytest.raises(TimeoutError, match=r"threads=1: .*held by 'big' .* with threads=3"):
        reserve(1, uses=ONE_THREAD, timeout=0).acquire()
    assert [entry.uses for entry in status().holders] == [{"threads": 3}, ONE_THREAD]
    assert "threads=3" in repr(status())
    big.release()
    small.release()


def test_each_gang_has_units_of_its_own(client):
    first, second = (reserve(2, uses={"threads": 2, "GPU": 1}).acquire() for _ in range(2))
    assert first.run(units) == [{"GPU": [0]}] * 2
    assert second.run(units) == [{"GPU": [1]}] * 2
    first.release()
    halves = [reserve(2, uses={"GPU": 0.5}, timeout=0).acquire() for _ in range(2)]
    assert [gang.run(units)[0] for gang in halves] == [{"GPU": [0]}] * 2
    for gang in [second, *halves]:
        gang.release()
    with reserve(1) as whole:
        assert whole.run(units) == [{"GPU": [0, 1]}]


def test_a_gang_inside_a_share_stays_within_it(client):
    other = reserve(2, uses=ONE_GPU).acquire()
    with reserve(2, uses={"threads": 2, "GPU": 1}):
        with reserve(1) as inner:
            assert inner.run(units) == [{"GPU": [1]}]
        parts = [reserve(2, uses=ONE_THREAD, timeout=0).acquire() for _ in range(2)]
        with pytest.raises(InfeasibleError, match=r"threads=3.* enclosing gang .* 0"):
            reserve(1, uses={"threads": 3}).acquire()
        for gang in parts:
            gang.release()
    other.release()


def test_tasks_cannot_take_what_a_gang_uses_but_its_own_can(client):
    gang = reserve(2, uses={"GPU": 2}).acquire()
    outsiders = client.map(where, range(4), resources=ONE_GPU, pure=False, priority=10)
    until(lambda: "4 tasks cannot start" in (status().holders[0].reason or ""))
    with gang.use():
        assert client.submit(where, resources={"GPU": 2}, pure=False).result() in gang.workers
    assert client.submit(where, pure=False).result() in gang.workers
    assert not any(future.done() for future in outsiders)
    gang.release()
    wait(outsiders)


def test_tasks_go_and_move_to_where_the_resources_are_free(client):
    first, second = (reserve(1, uses={"GPU": 2}).acquire() for _ in range(2))
    waiting = client.map(where, range(6), resources=ONE_GPU, pure=False)
    until(lambda: all("cannot start" in (entry.reason or "") for entry in status().holders))
    second.release()
    later = client.map(where, range(6), resources=ONE_GPU, pure=False)
    assert set(client.gather(waiting + later)) == set(second.workers)
    first.release()


def test_a_gang_waits_for_the_tasks_that_have_its_resources(client, threads):
    busy, free = addresses(client)
    running, go = occupy(client, key="hog", resources={"GPU": 2}, workers=[busy])
    for _ in range(2):
        with reserve(1, uses=ONE_GPU, timeout=0) as gang:
            assert gang.workers == [free]
    with pytest.raises(TimeoutError, match=r"GPU=1 .* task hog"):
        reserve(2, uses=ONE_GPU, timeout=0).acquire()
    behind = client.submit(where, resources={"GPU": 2}, workers=[busy], pure=False)
    waiting = queue_up(threads, reserve(2, uses=ONE_GPU).acquire)
    until(lambda: "task hog" in status().waiters[0].reason)
    assert not status().holders
    go.set()
    gang = waiting.result()
    until(lambda: "1 task cannot start" in (status().holders[0].reason or ""))
    gang.release()
    assert behind.result() == running.result() == busy


@task
def parent(started, go):
    blocked(started, go)
    return get_client().submit(where, resources=ONE_GPU, workers=[where()], pure=False).result()


def test_a_gang_lets_the_task_that_it_waits_for_have_its_children(client, threads):
    started, go, options = Event(), Event(), {"workers": addresses(client)[:1]}
    future = client.submit(parent, started, go, resources={"GPU": 2}, **options)
    assert started.wait(30)
    waiting = queue_up(threads, reserve(uses={"GPU": 2}, **options).acquire)
    go.set()
    gang = waiting.result()
    assert [future.result()] == gang.workers
    gang.release()


def test_a_gang_does_not_wait_for_the_task_that_asked_for_it(client):
    def owner(gpus):
        with reserve(2, uses={"GPU": gpus}) as gang:
            return len(gang.workers)

    assert client.submit(owner, 1, resources=ONE_GPU).result() == 2
    with pytest.raises(DeadlockError, match=r"needs GPU=2 .* holds GPU=1"):
        client.submit(owner, 2, resources=ONE_GPU).result()


def test_a_gang_that_outlives_the_share_around_it_keeps_tasks_off_too(client, threads):
    outer = reserve(2, uses={"GPU": 2}).acquire()

    def inner():
        with outer.use():
            return reserve(2, uses={"GPU": 2}).acquire()

    first, waiting = inner(), queue_up(threads, inner)
    outer.release()
    first.release()
    second = waiting.result()
    outsider = client.submit(where, resources=ONE_GPU, pure=False)
    until(lambda: "1 task cannot start" in (status().holders[0].reason or ""))
    second.release()
    outsider.result()


def test_a_task_between_a_share_and_an_exclusive_gang_waits_at_the_share(client, cluster):
    share, exclusive = reserve(1, uses={"GPU": 2}).acquire(), reserve(1, exclusive=True).acquire()
    scheduler, (address,) = cluster.scheduler, share.workers
    worker = next(one for one in cluster.workers.values() if one.address == address)
    worker.loop.add_callback(setattr, worker, "status", Status.paused)
    until(lambda: len(scheduler.running) == 1)
    future = client.submit(where, resources=ONE_GPU, pure=False)
    until(lambda: scheduler.unrunnable)
    worker.loop.add_callback(setattr, worker, "status", Status.running)
    until(lambda: "1 task cannot start" in (status().holders[0].reason or ""))
    assert ("processing", "released") not in [step[1:3] for step in scheduler.story(future.key)]
    share.release()
    assert future.result() == address
    exclusive.release()


def test_resources_stay_withheld_while_a_rank_drains(client):
    started, go = Event(), Event()
    options = {"workers": addresses(client)[:1]}
    future = submit_gang(lambda rank: blocked(started, go), uses={"GPU": 2}, **options)
    assert started.wait(30)
    future.cancel()
    until(lambda: status().draining)
    other = client.submit(where, resources=ONE_GPU, pure=False, **options)
    with pytest.raises(TimeoutError):
        other.result(timeout=0.3)
    go.set()
    other.result()


def test_torch_group_says_that_it_needs_a_process(client):
    needs = pytest.raises(GangError, match='uses= needs isolation="process"')
    with reserve(1, uses=ONE_THREAD) as gang, needs:
        gang.run(lambda rank: rank.torch_group())


def test_a_child_gets_its_share_of_devices_and_threads(monkeypatch):
    def seen(rank):
        names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        return *map(os.environ.get, names), get_worker().state.nthreads

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-8f,7")
    cluster = start_cluster(1, threads_per_worker=8, resources={"GPU": 3})
    with cluster, Client(cluster):
        gangs = [
            reserve(1, isolation="process", **options).acquire()
            for options in [
                {"uses": {"threads": 2, "GPU": 1}},
                {"uses": {"threads": 4, "GPU": 2}, "ranks_per_worker": 2},
                {"uses": {"threads": 1}, "env": {"OMP_NUM_THREADS": 5}},
            ]
        ]
        assert [gang.run(seen) for gang in gangs] == [
            [("4", "2", "2", 2)],
            [("GPU-8f,7", "2", "2", 2)] * 2,
            [("", "5", "1", 1)],
        ]


@pytest.mark.slow
def test_a_stuck_rank_does_not_take_its_neighbours_with_it():
    config = dask.config.set({"gang.drain.grace": "100ms"})
    with config, start_cluster(1, processes=True, threads_per_worker=2) as cluster, Client(cluster):
        neighbour = reserve(1, uses=ONE_THREAD, name="neighbour").acquire()
        own = reserve(1, uses=ONE_THREAD, stall_timeout="200ms").acquire()
        with pytest.raises(GangError, match="rank 0"):
            own.run(lambda rank: threading.Event().wait())
        until(lambda: any("would also end 'neighbour'" in row.reason for row in status().draining))
        before = neighbour.run(where)
        neighbour.release()
        with pytest.raises(WorkerLostError, match="restarted"):
            own.run(where)
        with reserve(1, timeout=60) as gang:
            assert gang.run(where) != before
