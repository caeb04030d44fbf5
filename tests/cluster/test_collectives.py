"""Collectives from rank to rank: their values, their connections and their failures."""

import errno
import importlib
import itertools
import os
import re
import signal
import socket
import threading
from collections import Counter
from functools import partial
from operator import attrgetter

import dask
import numpy as np
import psutil
import pytest
from cases import slow
from clusters import PATIENCE, start_cluster, until
from distributed import Client, Event

from dask_gang import GangError, WorkerLostError, reserve, status, submit_gang
from dask_gang._gangs.worker import collectives
from dask_gang._values import memory

#: The host that the rank on a thread pretends to be on.
PLACE = threading.local()


@pytest.fixture(scope="module")
def shared():
    with start_cluster(3) as cluster, Client(cluster) as client:
        yield client


def value_of(index):
    random = np.random.default_rng(index)
    return {
        "large": random.random(1_000_003, dtype="f4"),
        "list": [random.integers(0, 255, (300, 201), "u1").T, index, random.random(50_001) < 0.5],
        "pair": (random.random(3), np.full(5_000, np.nan if index == 1 else 1.0)),
    }


def flat(value):
    return [value["large"], *value["list"], *value["pair"]]


def check_every_collective(rank):
    own, everyones = value_of(rank.index), [value_of(index) for index in range(rank.size)]
    for op in ("sum", "mean", "max"):
        columns = zip(*map(flat, everyones), strict=True)
        for got, column in zip(flat(rank.allreduce(own, op)), columns, strict=True):
            np.testing.assert_array_equal(got, getattr(np, op)(column, axis=0), strict=True)
    np.testing.assert_equal(rank.allgather(own), everyones)
    for root in range(rank.size):
        np.testing.assert_equal(got := rank.broadcast(own, root), everyones[root])
        got["large"][:] = 0
    np.testing.assert_equal(own, everyones[rank.index])
    # Only some ranks have a large value, or the keys are in another order.
    ones = np.ones(20_000)
    assert rank.allreduce(ones if rank.index else 0).sum() == 20_000 * (rank.size - 1)
    pairs = [("a", ones), ("b", 2 * ones)][:: -1 if rank.index else 1]
    assert rank.allreduce(dict(pairs))["a"][0] == rank.size
    assert [len(x) for x in rank.allgather(bytes(10**6 * rank.index))][1] == 10**6
    with pytest.raises(ValueError, match="same shape"):
        rank.allreduce(np.ones(20_000 + rank.index))
    return rank.allreduce(1)


@pytest.mark.parametrize(
    "options", [{}, slow({"isolation": "process", "size": 2, "ranks_per_worker": 2})], ids=str
)
def test_values_equal_those_of_numpy(shared, options):
    with reserve(**options) as gang:
        sizes = gang.run(check_every_collective)
    assert sizes == [len(sizes)] * (4 if options else 3)


@pytest.mark.parametrize("hosts", ["abc", "aba", "abb", [None, "a", "a"]], ids=str)
def test_values_are_the_same_wherever_the_ranks_are(shared, monkeypatch, hosts):
    monkeypatch.setattr(memory, "host", lambda: getattr(PLACE, "host", None))

    def run(rank):
        vars(importlib.import_module(__name__).PLACE)["host"] = hosts[rank.index]
        return check_every_collective(rank), rank._link.peers._neighbours.firsts

    with reserve(3) as gang:
        assert gang.run(run) == [(3, [hosts.index(host) for host in hosts])] * 3


@pytest.mark.parametrize("broken", ["borrow", "shared_copies", "Segment.open", "Segment.create"])
def test_ranks_that_cannot_share_memory_use_their_sockets(shared, monkeypatch, broken):
    original, calls = attrgetter(broken)(memory), itertools.count()

    def fail_now_and_then(*args):
        if next(calls) % 2:
            raise OSError(errno.EMFILE, "Too many open files")
        return original(*args)

    monkeypatch.setattr(f"dask_gang._values.memory.{broken}", fail_now_and_then)
    with reserve(3) as gang:
        assert gang.run(check_every_collective) == [3] * 3
    assert next(calls) > 1


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_collectives_and_large_values_over_tls(isolation):
    options = {"protocol": "tls://", "security": True}

    def run(rank, array):
        return rank.allreduce(array), rank.allgather(rank.index)

    with (
        dask.config.set({"gang.shared-memory": False}),
        start_cluster(2, **options) as cluster,
        Client(cluster),
        reserve(isolation=isolation) as gang,
    ):
        for _ in range(2):
            for total, indexes in gang.run(run, np.arange(10**6)):
                assert np.array_equal(total, 2 * np.arange(10**6)) and indexes == [0, 1]


def test_one_rank_and_slices_that_are_uneven_or_empty(shared, monkeypatch):
    monkeypatch.setattr(collectives, "SLOT", 2**9)
    array = np.arange(3 * 2**10 * 4 + 1.0)
    for size in (1, 3):
        with reserve(size) as gang:
            for total, copy in gang.run(lambda r, x: (r.allreduce(x), r.broadcast(x)), array):
                assert np.array_equal(total, size * array) and np.array_equal(copy, array)


def sockets_of(rank):
    rank.barrier()
    return sorted(one.getsockname() for one in rank._link.peers.mesh._sockets.values())


def test_connections_last_as_long_as_the_gang_and_spare_the_scheduler(shared, monkeypatch):
    def fail_midway(rank):
        if rank.index == 1:
            raise KeyError
        rank.allgather("left in the sockets")

    with reserve(3) as gang:
        first = gang.run(sockets_of)
        hub, kinds = shared.cluster.scheduler.plugins["dask-gang"], Counter()
        route = hub.route
        monkeypatch.setattr(hub, "route", lambda m, *a: kinds.update([type(m)]) or route(m, *a))
        assert gang.run(lambda rank: sum(rank.allreduce(1) for _ in range(500))) == [1500] * 3
        assert kinds.total() < 100
        assert gang.run(sockets_of) == first
        with pytest.raises(KeyError):
            gang.run(fail_midway)
        assert gang.run(lambda rank: rank.allgather(rank.index)) == [[0, 1, 2]] * 3
        ours = {tuple(name) for name in first[2] + gang.run(sockets_of)[2]}
    until(lambda: not ours & {tuple(one.laddr) for one in psutil.Process().net_connections()})


def test_a_rank_may_return_while_its_peers_still_read(shared):
    def run(rank):
        rank.barrier()
        if rank.index:
            advance = rank._link.peers.exchange

            def slowly(*args):
                rank._link.peers._waiting()
                assert Event("returned").wait(PATIENCE)
                advance(*args)

            rank._link.peers.exchange = slowly
        return len(rank.broadcast(bytes(140_000)))

    future = submit_gang(run, size=2)
    until(lambda: "in broadcast(root=0)" in (text := str(status())) and "waiting for" not in text)
    Event("returned").set()
    assert future.result(PATIENCE) == [140_000] * 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda rank: rank.barrier(), r"different collectives.*rank 1 on \S+ in barrier"),
        (lambda rank: None, r"rank 1 .* left peers waiting"),
    ],
    ids=["mismatch", "return"],
)
def test_a_later_collective_that_cannot_end_names_the_ranks(shared, second, message):
    def run(rank):
        rank.barrier()
        second(rank) if rank.index == 1 else rank.allreduce(np.ones(10**6))

    with reserve(3) as gang, pytest.raises(GangError, match=message):
        gang.run(run)


def barrier_that_rank_2_never_leaves(rank):
    if rank.index == 2:
        rank._link.peers.tell_count = lambda: until(lambda: rank.cancelled)
    rank.barrier()


@pytest.mark.parametrize("second", [lambda rank: rank.barrier(), lambda rank: None])
def test_a_rank_that_is_slow_to_leave_the_collective_before_is_not_blamed(shared, second):
    def run(rank):
        barrier_that_rank_2_never_leaves(rank)
        second(rank) if rank.index == 1 else rank.allreduce(1)

    with (
        reserve(3) as gang,
        pytest.raises(GangError, match=r"rank 0 on \S+ in allreduce") as caught,
    ):
        gang.run(run)
    assert "rank 1" in str(caught.value) and "rank 2" not in str(caught.value)


def test_a_rank_that_is_still_in_the_collective_before_is_the_one_waited_for(shared):
    def run(rank):
        barrier_that_rank_2_never_leaves(rank)
        rank.barrier()

    text = r"rank 0 on \S+ rank 1 on \S+ in barrier\(\), waiting for rank 2"
    future = submit_gang(run, size=3)
    try:
        until(lambda: any(re.search(text, entry.reason or "") for entry in status().holders))
    finally:
        future.cancel()


def test_a_cut_connection_names_the_peer(shared, monkeypatch):
    def run(rank):
        rank.barrier()
        if rank.index == 0:
            rank._link.peers.mesh._sockets[1].shutdown(socket.SHUT_RDWR)
        rank.barrier()

    monkeypatch.setattr("dask_gang._gangs.worker.peers._CAUSE_PATIENCE", 0.1)
    with reserve(2) as gang, pytest.raises(WorkerLostError, match=r"lost .*connection.* rank"):
        gang.run(run)


def test_a_process_that_dies_between_runs_is_connected_anew(shared):
    with reserve(2, isolation="process") as gang:
        victim = gang.run(lambda rank: rank.allgather(os.getpid()))[0][1]
        os.kill(victim, signal.SIGKILL)
        until(partial(lambda pid: not psutil.pid_exists(pid), victim))
        until(lambda: victim not in [one.pid for one in status().processes])
        assert gang.run(lambda rank: rank.allreduce(1)) == [2, 2]
