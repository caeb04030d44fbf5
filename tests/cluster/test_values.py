"""Large arguments and results, on each route."""

import asyncio
import errno
import gc
import inspect
import os
import stat
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import pytest
from cases import slow
from clusters import PATIENCE, addresses, other_client, start_cluster, until, until_async
from distributed import Client, Event
from waitables import results

from dask_gang import GangError, Pool, reserve, status, submit_gang
from dask_gang._channel.stream import Ping
from dask_gang._hosting.scheduler import HostingService
from dask_gang._hosting.worker import HostService
from dask_gang._values import client as bulk_client
from dask_gang._values import segments, transport
from dask_gang._values.pieces import by_id
from dask_gang._values.scheduler import BulkService
from dask_gang._values.worker import PieceService

SIZE = 9 * 2**20 + 5


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(3) as cluster:
        yield cluster


@pytest.fixture(params=["shared", "direct", "relayed"])
def client(cluster, request):
    """Without shared memory, the workers and the client are like so many hosts."""
    with (
        dask.config.set({"gang.shared-memory": request.param.startswith("shared")}),
        Client(cluster, direct_to_workers=not request.param.endswith("relayed")) as client,
    ):
        client.route = request.param
        yield client
        until(lambda: not kept(cluster))


def only(*routes):
    return pytest.mark.parametrize("client", routes, indirect=True)


def agents(cluster):
    return filter(None, (w.extensions.get("dask-gang") for w in cluster.workers.values()))


def host_of(client, actor):
    (agent,) = (one for one in agents(client.cluster) if one.worker.address == actor.address)
    return agent.service(HostService).hosts[actor.id]


def kept(cluster):
    return sum(len(agent.service(PieceService).entries) for agent in agents(cluster))


@pytest.fixture
def traffic(client, monkeypatch):
    """The bytes that the client has sent to workers, on each route."""
    counts = Counter()

    def count(handler):
        def counting(frames=(), chunk=None, **request):
            counts["relayed" if chunk else "direct"] += sum(map(len, frames))
            counts["chunks"] += bool(chunk)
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

    def wait(self, name):
        return Event(name).wait(PATIENCE)

    def total(self, _):
        return int(self.table.sum())


def same(a, b):
    if isinstance(a, pd.DataFrame):
        return a.equals(b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b) and a.flags.writeable == b.flags.writeable and b.flags.aligned
    return type(a) is type(b) and a == b


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_values_of_every_shape_come_back_equal(client, isolation):
    frozen = noise()
    frozen.flags.writeable = False
    values = [
        noise(),
        frozen,
        noise()[:30_000],
        noise()[::2],
        np.arange(2**17, dtype=float),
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


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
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


@only("shared", "direct")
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


@only("shared", "direct")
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
        assert Counted.pickled == 1
        assert traffic.total() // SIZE == {"shared": 0, "direct": 3, "relayed": 1}[client.route]
        until(lambda: not kept(client.cluster))


def test_submitting_one_array_again_and_again_sends_it_once(client, traffic):
    array, gate = noise(), client.submit(lambda: Event("open").wait() and 0, pure=False)
    Event("open").clear()
    with Pool(Actor, size=1, buffer=1) as pool:
        futures = [pool.submit("echo", gate)] + [pool.submit("spoil", (array, n)) for n in range(9)]
        Event("open").set()
        assert results(futures)[1:] == [int(array[0]) + n for n in range(9)]
    assert traffic.total() // SIZE == (client.route != "shared")


def test_a_constructor_is_relayed_once(client, traffic):
    with Pool(Actor, noise()) as pool:
        assert pool.broadcast("total", None).result(PATIENCE) == [noise().sum()] * 3
    assert traffic["relayed"] // SIZE == (0 if client.direct_to_workers else 1)


@only("shared")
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


def test_many_small_arrays_share_their_chunks(client, traffic):
    arrays = [np.full(2500 + n, n) for n in range(300)]
    with reserve(3) as gang:
        for echoed in gang.run(lambda rank, x: x, arrays):
            assert len(echoed) == len(arrays) and all(map(same, arrays, echoed))
    assert traffic["chunks"] <= 8


def test_a_blocking_map_sends_a_list_from_its_own_memory(client, traffic, monkeypatch):
    array, own = noise(), []
    supply = bulk_client.Transfers._supply

    def looking(self, message):
        own.extend(np.shares_memory(by_id[id].block.view(), array) for id, _ in message.labels)
        return supply(self, message)

    monkeypatch.setattr(bulk_client.Transfers, "_supply", looking)
    with Pool(Actor, size=1) as pool:
        for first in (1, 2):
            array[0] = first
            items = [(SimpleNamespace(array=array), n) for n in range(4)]
            assert pool.map("spoil", items) == [first + n for n in range(4)]
    assert own == [True, True]


@only("relayed")
def test_a_worker_does_not_pass_on_a_piece_that_it_has_in_part(client, monkeypatch):
    relayed, answers, has_read = bulk_client.Transfers._relayed, [], asyncio.Event()

    async def reading_early(self, address, chunk, frames):
        ((piece, start, _),) = chunk
        if start:
            await has_read.wait()
        else:
            for _ in range(2):  # What comes twice must not count twice.
                await relayed(self, address, chunk=chunk, frames=frames)
            reading = self._direct(address)(read=[piece])
            answers.extend(await asyncio.gather(reading, return_exceptions=True))
            has_read.set()
        return await relayed(self, address, chunk=chunk, frames=frames)

    monkeypatch.setattr(bulk_client.Transfers, "_relayed", reading_early)
    # An equal array that an earlier test still has would make this one a piece for many.
    array = noise(seed=1)
    with Pool(Actor, size=1) as pool:
        assert pool.submit("spoil", (array, 0)).result(PATIENCE) == array[0]
    assert isinstance(answers[0], GangError)


def hold_up_arguments(monkeypatch):
    """Returns the event that a transfer has begun, and the one for which it waits."""
    reached, may_go = threading.Event(), threading.Event()
    original = bulk_client.Transfers._supply

    async def waiting(self, message):
        reached.set()
        await until_async(may_go.is_set)
        return await original(self, message)

    monkeypatch.setattr(bulk_client.Transfers, "_supply", waiting)
    return reached, may_go


@only("shared")
def test_a_result_that_is_cancelled_on_its_way_is_not_kept(client, monkeypatch):
    collect, futures = bulk_client.Transfers._collect, []

    async def cancelling(self, message):
        await collect(self, message)
        await until_async(lambda: futures)
        futures[0].cancel()
        await until_async(lambda: host._skipped or 1 not in actor._waiting)
        return True

    monkeypatch.setattr(bulk_client.Transfers, "_collect", cancelling)
    with Pool(Actor, size=1) as pool:
        (actor,) = pool._supervisor._actors
        host = host_of(client, actor)
        futures.append(pool.submit("fill", 1))
        assert pool.submit("echo", 2).result(PATIENCE) == 2
        assert futures[0].cancelled() and not actor.transfers._collected


@only("shared")
def test_a_closed_actor_lets_go_of_the_arguments_that_it_has_not_used(client):
    Event("unused").clear()
    pool = Pool(Actor, size=1)
    host = host_of(client, *pool._supervisor._actors)
    pool.submit("wait", "unused"), pool.submit("echo", noise())
    until(lambda: host._arrivals and host._arrivals[0].done())
    pool.close(wait=False)
    Event("unused").set()
    host.thread.join(PATIENCE)
    assert not host._arrivals


@only("direct")
def test_an_item_is_retried_if_its_link_breaks_during_a_transfer(client, monkeypatch):
    reached, may_go = hold_up_arguments(monkeypatch)
    Event("cut").clear()
    with Pool(Actor, size=1) as pool:
        first, second = pool.submit("wait", "cut"), pool.submit("echo", noise())
        assert reached.wait(PATIENCE)
        (actor,) = pool._supervisor._actors
        # Only the worker notices, so that it replies before the actor is known to be lost.
        client.sync(stop_reading, actor._link)
        for agent in agents(client.cluster):
            for link in list(agent.links.values()):
                agent.loop.call_soon_threadsafe(link.close, ("GangError", "cut"))
        until(lambda: not any(agent.links for agent in agents(client.cluster)))
        may_go.set()
        Event("cut").set()
        assert first.result(PATIENCE) and same(noise(), second.result(PATIENCE))


async def stop_reading(link):
    link._wire._transport.pause_reading()


@only("direct")
def test_an_item_is_retried_if_its_actor_is_stopped_before_the_pool_hears(client, monkeypatch):
    reached, may_go = hold_up_arguments(monkeypatch)
    with Pool(Actor, size=1) as pool:
        future = pool.submit("echo", noise())
        assert reached.wait(PATIENCE)
        (actor,) = pool._supervisor._actors
        news = []
        actor._channel.listeners[actor.id] = news.append

        def lose(dask_scheduler):
            hosting = dask_scheduler.plugins["dask-gang"].service(HostingService)
            hosting.hosts[actor.id].lose(("WorkerLostError", "its worker retires"))

        client.loop.add_callback(lose, client.cluster.scheduler)
        until(lambda: len(news) == 2)  # These are its loss, and the end of its thread.
        client.sync(lambda: actor._link.ask(Ping()))
        client.loop.add_callback(actor.receive, news[0])
        until(lambda: actor.error)
        may_go.set()
        assert same(noise(), future.result(PATIENCE))


@only("shared")
def test_a_result_that_cannot_be_unpickled_names_its_rank(client):
    class Unreadable:
        def __reduce__(self):
            return divmod, (noise(), None)

    with reserve(1) as gang, pytest.raises(GangError, match="cannot be unpickled") as caught:
        gang.run(lambda rank: Unreadable())
    assert "rank 0" in "".join([str(caught.value), *caught.value.__notes__])


@only("shared")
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


@only("direct")
def test_a_piece_is_not_kept_for_a_client_that_has_left_before_its_answer(client, monkeypatch):
    fetch = PieceService._fetch

    def late(self, sources, sizes):
        return fetch(self, sources._replace(keeper="a client that has left"), sizes)

    monkeypatch.setattr(PieceService, "_fetch", late)
    with Pool(Actor, noise(), size=1) as pool:
        assert pool.submit("total", None).result(PATIENCE) == noise().sum()
        until(lambda: not kept(client.cluster))


def file_behind(array):
    """The name and the inode of the file that is mapped at the array's address."""
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *name in map(str.split, maps):
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= array.ctypes.data < end:
                return " ".join(name), inode


def open_segments():
    gc.collect()
    with open("/proc/self/maps") as maps:
        return len(segments._descriptors) + maps.read().count("memfd:dask-gang")


@pytest.mark.slow
@only("shared", "shared, relayed")
@pytest.mark.parametrize("detach", [False, True])
def test_a_host_has_one_copy_which_ends_with_the_job(client, traffic, detach):
    def look(rank, array):
        first = int(array[0])
        rank.barrier()
        array[0] = 100 + rank.index
        rank.barrier()
        given = rank.broadcast(array)
        return first, int(array[0]), file_behind(array), file_behind(given)

    before = open_segments()
    job = submit_gang(look, noise(), size=3, isolation="process", detach=detach)
    firsts, own, files, broadcasts = zip(*job.result(PATIENCE), strict=True)
    assert firsts == (noise()[0],) * 3 and own == (100, 101, 102)
    for ((name, _),) in (set(files), set(broadcasts)):
        assert name.startswith("/memfd:dask-gang")
    assert traffic.total() // SIZE == (detach or client.route != "shared")
    del job
    until(lambda: open_segments() <= before)


@pytest.mark.slow
@only("shared")
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_small_part_of_a_result_does_not_keep_the_rest(client, isolation):
    with Pool(Actor, size=1, isolation=isolation) as pool:
        large, *small = pool.submit(
            "echo", [noise(), *(np.full(2**18 + n, n, "u1") for n in range(20))]
        ).result(PATIENCE)
    files = Counter(file for file in map(file_behind, [large, *small]) if "memfd" in file[0])
    assert file_behind(large) in files and set(files.values()) == {1}


@only("shared")
@pytest.mark.parametrize("broken", ["Segment.open", "Segment.create", "segments.has_room"])
def test_values_travel_without_memory_in_common(client, monkeypatch, broken):
    def fail(*args):
        if args:
            raise OSError(errno.EACCES, "Permission denied")
        return 0

    monkeypatch.setattr(f"dask_gang._values.memory.{broken}", fail)
    with reserve(3) as gang:
        added = gang.run(lambda rank, x: np.add(x, rank.index, out=x), noise())
    assert all(np.array_equal(one, noise() + index) for index, one in enumerate(added))


@only("shared")
def test_a_client_that_has_borrowed_a_result_is_told_where_the_next_ones_lie(client, monkeypatch):
    with Pool(Actor, size=1) as pool:
        first = pool.submit("fill", 1).result(PATIENCE)
        with monkeypatch.context() as patch:
            patch.delattr(bulk_client.Transfers, "_read")
            second = pool.submit("fill", 2).result(PATIENCE)
        with dask.config.set({"gang.shared-memory": False}):
            third = pool.submit("fill", 3).result(PATIENCE)
    assert [set(one[::1000]) for one in (first, second, third)] == [{1}, {2}, {3}]
    assert ["memfd" in file_behind(one)[0] for one in (second, third)] == [True, False]


@only("shared")
def test_only_its_user_may_open_a_segment(client):
    with Pool(Actor, noise(), size=1):
        modes = {stat.S_IMODE(os.fstat(descriptor).st_mode) for descriptor in segments._descriptors}
    assert modes == {0o600}


@pytest.mark.slow
@pytest.mark.parametrize("direct", [True, False])
def test_a_client_may_have_only_pickle(cluster, direct):
    options = {"serializers": ["pickle"], "deserializers": ["pickle"], "direct_to_workers": direct}
    with dask.config.set({"gang.shared-memory": False}), Client(cluster, **options):
        with reserve(2) as gang:
            assert all(same(noise(), one) for one in gang.run(lambda rank, x: x, noise()))
        with Pool(Actor, size=1) as pool:
            assert same(noise(), pool.submit("echo", noise()).result(PATIENCE))


@pytest.fixture
def frozen(client, monkeypatch):
    """The addresses in this set take no pieces and answer no ping, until they are removed."""
    addresses, ping = set(), BulkService._ping

    async def thawed(address, work):
        await until_async(lambda: address not in addresses)
        return await answer if inspect.isawaitable(answer := work()) else answer

    async def no_answer(self, message, peer):
        return message.address not in addresses and await ping(self, message, peer)

    def slowly(address, handler):
        return lambda **request: thawed(address, partial(handler, **request))

    monkeypatch.setattr(transport, "_SUSPICION", 0.05)
    monkeypatch.setattr(BulkService, "_ping", no_answer)
    with reserve(3):
        for worker in client.cluster.workers.values():
            handler = slowly(worker.address, worker.handlers["gang_bulk"])
            monkeypatch.setitem(worker.handlers, "gang_bulk", handler)
    yield addresses
    addresses.clear()


@pytest.mark.slow
@only("relayed", "shared, relayed")
def test_frozen_workers_hold_up_neither_the_relay_nor_a_value_that_they_were_to_pass_on(
    client, frozen
):
    *sick, healthy = addresses(client)
    frozen.update(sick)
    array, total = np.tile(noise(), 3), 3 * noise().sum()
    stuck = [submit_gang(lambda rank, x: x.sum(), array, workers=[one]) for one in sick]
    stuck.append(submit_gang(lambda rank, x: x.sum(), array, workers=sick, size=2))
    until(lambda: kept(client.cluster) == 2)
    assert submit_gang(lambda rank, x: x.sum(), array, workers=[healthy]).result(PATIENCE) == [
        total
    ]
    assert not any(job.done() for job in stuck)
    frozen.clear()
    assert results(stuck) == [[total], [total], [total] * 2]
