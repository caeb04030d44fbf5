"""Large arguments and results, on both routes."""

import asyncio
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from clusters import PATIENCE, other_client, start_cluster, until
from distributed import Client, Event
from waitables import results

from dask_gang import GangError, Pool, reserve, status, submit_gang
from dask_gang._bulk import client as bulk_client
from dask_gang._bulk.worker import PieceService

SIZE = 5 * 2**20 + 5


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(3) as cluster:
        yield cluster


@pytest.fixture(params=[True, False], ids=["direct", "relayed"])
def client(cluster, request):
    with Client(cluster, direct_to_workers=request.param) as client:
        yield client
        until(lambda: not kept(cluster))


def kept(cluster):
    agents = filter(None, (w.extensions.get("dask-gang") for w in cluster.workers.values()))
    return sum(len(agent.service(PieceService).entries) for agent in agents)


@pytest.fixture
def traffic(client, monkeypatch):
    """The bytes that the client has sent to workers, on each route."""
    counts = Counter()

    def count(handler):
        def counting(frames=(), chunk=None, **request):
            counts["relayed" if chunk else "direct"] += sum(map(len, frames))
            return handler(frames=frames, chunk=chunk, **request)

        return counting

    with reserve(3):
        for worker in client.cluster.workers.values():
            monkeypatch.setitem(worker.handlers, "gang_bulk", count(worker.handlers["gang_bulk"]))
    return counts


def noise(seed=0):
    return np.random.default_rng(seed).integers(0, 100, SIZE, dtype="u1")


class Actor:
    def __init__(self, table=None):
        self.table = table
        self.buffer = np.zeros(SIZE, "u1")

    def echo(self, value):
        return value

    def spoil(self, pair):
        array = getattr(pair[0], "array", pair[0])
        first = int(array[0])
        array[0] = 255
        return first + pair[1]

    def fill(self, n):
        self.buffer[:] = n
        return self.buffer

    async def fill_async(self, n):
        await asyncio.sleep(0)
        return self.fill(n)

    def total(self, _):
        return int(self.table.sum())


def same(a, b):
    if isinstance(a, pd.DataFrame):
        return a.equals(b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b) and a.flags.writeable == b.flags.writeable
    return type(a) is type(b) and a == b


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_values_of_every_shape_come_back_equal(client, isolation):
    frozen = noise()
    frozen.flags.writeable = False
    values = [
        noise(),
        frozen,
        noise()[:30_000],
        noise()[::2],
        np.asfortranarray(np.arange(2**18).reshape(2**9, -1)),
        noise().tobytes(),
        bytearray(noise()),
        "é" * 10**6,
        list(range(500_000)),
        pd.DataFrame({"a": np.arange(100_000), "b": ["x"] * 100_000}),
    ]
    with Pool(Actor, size=2, isolation=isolation) as pool:
        assert all(map(same, values, pool.map("echo", values)))
        array = np.zeros(SIZE)
        a, b, c, d = pool.submit(
            "echo", (array, array, array.copy(), client.submit(abs, -1))
        ).result()
        assert a is b and not np.shares_memory(a, c) and d == 1


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_ranks_get_their_own_copy_which_is_relayed_once(client, traffic, isolation):
    def add(rank, array):
        array += rank.index
        rank.barrier()
        return array

    array = noise()
    with reserve(3, isolation=isolation) as gang:
        added = gang.run(add, array)
    assert all(np.array_equal(one, noise() + index) for index, one in enumerate(added))
    assert np.array_equal(array, noise())
    assert traffic["relayed"] // SIZE == (0 if client.direct_to_workers else 1)


def test_a_call_that_returns_at_once_takes_a_snapshot(client):
    array = noise()
    with reserve(3):
        future = submit_gang(lambda rank, x: int(x[-1]), array, size=3)
    array[-1] = 200
    assert future.result(PATIENCE) == [noise()[-1]] * 3

    def refilled():
        for n in range(6):
            array[SIZE // 2 + 1] = n
            yield array

    with Pool(Actor, size=1) as pool:
        futures = [pool.submit("echo", one) for one in refilled()]
        for echoed in (results(futures), pool.map("echo", refilled())):
            assert [one[SIZE // 2 + 1] for one in echoed] == list(range(6))


@pytest.mark.parametrize(("method", "concurrency"), [("fill", 1), ("fill", 3), ("fill_async", 3)])
def test_a_result_is_not_changed_by_the_next_call(client, method, concurrency):
    with Pool(Actor, size=1, concurrency=concurrency) as pool:
        assert [set(one[::1000]) for one in pool.map(method, range(6))] == [{n} for n in range(6)]


class Counted:
    pickled = 0

    def __init__(self):
        self.array = noise()

    def __getstate__(self):
        Counted.pickled += 1
        return vars(self)


def test_one_object_for_many_items_is_pickled_once_and_sent_once_to_each(client, traffic):
    shared, Counted.pickled = Counted(), 0
    first = int(shared.array[0])
    with Pool(Actor, per_worker=2) as pool:
        assert pool.map("spoil", [(shared, n) for n in range(30)]) == [first + n for n in range(30)]
        assert Counted.pickled == 1 and traffic.total() // SIZE == (
            3 if client.direct_to_workers else 1
        )
        until(lambda: not kept(client.cluster))


def test_submitting_one_array_again_and_again_sends_it_once(client, traffic):
    array, gate = noise(), client.submit(lambda: Event("open").wait() and 0, pure=False)
    Event("open").clear()
    with Pool(Actor, size=1, buffer=1) as pool:
        futures = [pool.submit("echo", gate)] + [pool.submit("spoil", (array, n)) for n in range(9)]
        Event("open").set()
        assert results(futures)[1:] == [int(array[0]) + n for n in range(9)]
    assert traffic.total() // SIZE == 1


def test_a_constructor_is_relayed_once(client, traffic):
    with Pool(Actor, noise()) as pool:
        assert pool.broadcast("total", None).result(PATIENCE) == [noise().sum()] * 3
    assert traffic["relayed"] // SIZE == (0 if client.direct_to_workers else 1)


def test_a_transfer_is_seen_and_can_be_cancelled(client, monkeypatch):
    async def stall(self, message):
        await asyncio.Event().wait()

    for step, what in (("_supply", "its arguments"), ("_collect", "its result")):
        with monkeypatch.context() as patch:
            patch.setattr(bulk_client.Transfers, step, stall)
            future = submit_gang(lambda rank, x: x, noise(), size=2)
            until(lambda what=what: f"the transfer of {what}" in str(status()))
            assert future.cancel()
            with reserve(3, timeout=PATIENCE):
                until(lambda: not kept(client.cluster))


def test_a_result_that_cannot_be_unpickled_names_its_rank(client):
    class Unreadable:
        def __reduce__(self):
            return divmod, (noise(), None)

    with reserve(1) as gang, pytest.raises(GangError, match="cannot be unpickled") as caught:
        gang.run(lambda rank: Unreadable())
    assert "rank 0" in "".join([str(caught.value), *caught.value.__notes__])


def test_a_killed_client_leaves_no_pieces(client):
    source = """
        import time, dask_gang
        class Sleeper:
            def take(self, item):
                time.sleep(0.2)
        shared = bytes(2**20)
        dask_gang.Pool(Sleeper).map("take", [(shared, n) for n in range(1000)])
    """
    with other_client(client, source):
        until(lambda: kept(client.cluster) == 3)
    until(lambda: not kept(client.cluster))
