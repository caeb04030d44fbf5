import asyncio
import concurrent.futures
import gc
import itertools
import pickle
import signal
import threading
import traceback
import weakref

import dask
import pytest
from clusters import PATIENCE, addresses, other_client, until, until_async, with_async_client
from distributed import Client, Event, get_worker

from dask_gang import GangError, Pool, on_done, ready
from dask_gang._hosting.scheduler import HostingService
from dask_gang._hosting.worker import HostService
from dask_gang._pool.scheduler import PoolService

alive = weakref.WeakSet()
seen = []


@pytest.fixture
def client(own_client):
    return own_client


class Worker:
    def __init__(self, base=0, *, scale=1):
        self.base, self.scale, self.calls = base + 0, scale, 0
        alive.add(self)

    def compute(self, n, extra=0):
        seen.append(n)
        return self.base + self.scale * 60 // n + extra

    def echo(self, value):
        return value

    def count(self, _):
        self.calls += 1
        return get_worker().address, self.calls

    def hold(self, value=None):
        Event("entered").set()
        Event("leave").wait()
        return value

    def hold_on(self, address):
        if get_worker().address == address:
            self.hold()
        return get_worker().address


@pytest.fixture(autouse=True)
def forget_calls():
    seen.clear()
    alive.clear()  # An earlier test's actor may still be in its last call.


def service(client, kind=PoolService):
    return client.cluster.scheduler.plugins["dask-gang"].service(kind)


def is_clean(client):
    return not service(client, HostingService).hosts and not service(client).pools


def test_one_stateful_actor_per_worker(client):
    with Pool(Worker) as pool:
        assert repr(pool) == "<Pool(Worker): 4 actors, 0 in flight, 0 waiting>"
        counts = {}
        for address, calls in pool.map("count", range(200)):
            counts.setdefault(address, []).append(calls)
    assert sorted(counts) == addresses(client)
    assert all(calls == list(range(1, len(calls) + 1)) for calls in counts.values())
    assert not alive and repr(pool) == "<Pool(Worker): closed>"
    until(lambda: is_clean(client))
    with pytest.raises(GangError, match=r"Pool\(Worker\) was closed"):
        pool.submit("echo", 1)
    pool.close()


def test_arguments_reach_the_actors(client):
    with Pool(Worker, client.scatter(100), init_kwargs={"scale": 2}, size=2) as pool:
        assert len(alive) == 2
        assert pool.submit("compute", 60, extra=client.submit(abs, -5)).result() == 107
        assert pool.map("echo", iter(range(1000))) == list(range(1000))
        assert pool.map("echo", []) == list(pool.imap_unordered("echo", [])) == []
        future = pool.submit("echo", value=3)
        assert isinstance(future, concurrent.futures.Future)
        assert asyncio.run(ready(future)).result() == on_done(future, lambda f: 3).result() == 3


def test_pools_of_a_size_spread_out(client):
    with Pool(Worker, size=2) as one, Pool(Worker, size=2) as two:
        used = {address for pool in (one, two) for address, _ in pool.map("count", range(4))}
    assert len(used) == 4


def test_a_stalled_actor_holds_exactly_its_buffer(client):
    with Pool(Worker, buffer=3) as pool:
        address = client.submit(lambda a: Event("go").wait() and a, addresses(client)[0])
        futures = [pool.submit("hold_on", address) for _ in range(100)]
        until(lambda: "12 in flight, 88 waiting" in repr(pool))
        Event("go").set()
        until(lambda: sum(future.done() for future in futures) == 97)
        assert "3 in flight, 0 waiting" in repr(pool)
        Event("leave").set()
    assert sum(future.result(0) == addresses(client)[0] for future in futures) == 3


def test_an_exception_fails_only_its_own_item(client):
    with Pool(Worker) as pool:
        bad, good = pool.submit("compute", 0), pool.submit("compute", 1)
        assert good.result() == 60 and isinstance(bad.exception(), ZeroDivisionError)
        assert "compute" in "".join(traceback.format_tb(bad.exception().__traceback__))
        assert seen.count(0) == 1
        assert isinstance(pool.submit("missing").exception(), AttributeError)
        with pytest.raises(ZeroDivisionError):
            pool.map("compute", [1, 0, 2])
        items = [1, 0, threading.Lock(), 2]
        kinds = [int, ZeroDivisionError, TypeError, int]
        assert [type(x) for x in pool.map("compute", items, return_exceptions=True)] == kinds
        assert {*map(type, pool.imap_unordered("compute", items, return_exceptions=True))} == {
            *kinds
        }
        iterator = pool.imap_unordered("compute", [0])
        with pytest.raises(ZeroDivisionError):
            next(iterator)
        assert list(iterator) == []


def test_a_failed_map_withdraws_its_other_items(client):
    with Pool(Worker, size=1, buffer=1) as pool, pytest.raises(ZeroDivisionError):
        pool.map("compute", [0, *range(1, 1000)])
    assert seen == [0]


def test_imap_unordered_reads_an_endless_source_lazily(client):
    source = itertools.count()
    with Pool(Worker) as pool:
        iterator = pool.imap_unordered("echo", source)
        results = list(itertools.islice(iterator, 500))
        assert len(set(results)) == 500 and next(source) <= 500 + 4 * 3
    with pytest.raises(GangError, match="closed"):
        next(iterator)


def test_imap_unordered_does_not_wait_for_a_slow_item(client):
    with Pool(Worker) as pool:
        iterator = pool.imap_unordered("hold_on", [addresses(client)[0]] * 50)
        assert addresses(client)[0] not in itertools.islice(iterator, 48)
        Event("leave").set()
        rest = list(iterator)
        assert len(rest) == 2 and addresses(client)[0] in rest


def test_the_error_of_a_source_comes_after_its_items(client):
    results = []
    with Pool(Worker) as pool, pytest.raises(ZeroDivisionError):
        results.extend(pool.imap_unordered("echo", (6 // n for n in (1, 2, 3, 0))))
    assert sorted(results) == [2, 3, 6]


def test_dropping_an_iterator_withdraws_its_items(client, monkeypatch):
    monkeypatch.setattr("dask_gang._pool.batches._READING", PATIENCE)
    with Pool(Worker, size=1) as pool:
        address, _ = pool.submit("count", None).result()
        iterator = pool.imap_unordered("hold_on", itertools.chain("x", itertools.repeat(address)))
        next(iterator)
        until(lambda: "2 in flight" in repr(pool))
        del iterator
        until(lambda: "0 in flight, 0 waiting" in repr(pool))
        Event("leave").set()


def test_progress(client, capsys):
    reports = []

    def note(done, total):
        reports.append((done, total, threading.current_thread()))
        if done == 8:
            Event("leave").set()

    with Pool(Worker) as pool:
        pool.map("hold_on", [addresses(client)[0]] * 10, progress=note)
        pool.map("echo", range(1234), progress=True)
    assert reports[-1] == (10, 10, threading.current_thread()) and reports[0][0] <= 8
    assert "echo [####################] 1,234/1,234" in capsys.readouterr().err.split("\r")[-1]


def test_cancelled_items_do_not_run_and_lose_no_slot(client):
    with Pool(Worker, size=1) as pool:
        running, buffered, waiting = (
            pool.submit("hold"),
            *(pool.submit("compute", n) for n in (1, 2)),
        )
        Event("entered").wait()
        assert running.cancel() and buffered.cancel() and waiting.cancel()
        last = pool.submit("compute", 3)
        (actor,) = service(client, HostingService).actors()
        (worker,) = (w for w in client.cluster.workers.values() if w.address == actor.worker.id)
        hosts = worker.extensions["dask-gang"].service(HostService).hosts
        until(lambda: 2 in hosts[actor.id]._skipped)
        Event("leave").set()
        assert last.result(PATIENCE) == 20 and seen == [3]
        assert not concurrent.futures.wait([running, buffered, waiting], 0).not_done


def test_an_item_that_waits_for_a_future_can_be_cancelled(client):
    with Pool(Worker, size=1) as pool:
        stuck = pool.submit("echo", client.submit(abs, 1, workers=["nobody"]))
        until(service(client, HostingService).busy)
        stuck.cancel()
        assert pool.submit("echo", 2).result(PATIENCE) == 2
    until(lambda: not client.futures)


def test_a_finished_future_does_not_keep_its_arguments(client):
    with Pool(Worker) as pool:
        future = pool.submit("echo", client.submit(abs, -1))
        assert future.result() == 1
        until(lambda: not client.futures)


def test_leaving_the_block_waits_unless_by_an_exception(client):
    with Pool(Worker) as pool:
        futures = [pool.submit("echo", n) for n in range(100)]
    assert [future.result(0) for future in futures] == list(range(100))
    with pytest.raises(KeyError), Pool(Worker, size=1) as pool:
        futures = [pool.submit("hold") for _ in range(5)]
        raise KeyError
    assert all("was closed" in str(future.exception(0)) for future in futures)
    Event("leave").set()
    until(lambda: is_clean(client))


def test_a_dropped_pool_finishes_its_items_and_ends(client):
    future = Pool(Worker).submit("hold", 4)
    gc.collect()
    Event("leave").set()
    assert future.result(PATIENCE) == 4
    until(lambda: is_clean(client) and not alive)


def test_closing_the_client_fails_the_items(client):
    other = Client(client.scheduler.address)
    with Pool(Worker, client=other) as pool:
        futures = [pool.submit("hold") for _ in range(20)]
        other.close()
        assert all("client was closed" in str(future.exception(PATIENCE)) for future in futures)
        with pytest.raises(GangError, match="client was closed"):
            pool.map("echo", [1])
    Event("leave", client).set()
    until(lambda: is_clean(client))


def test_ctrl_c_and_death_of_the_owner(client):
    source = """
        from dask_gang import Pool
        from test_pool import Worker
        pool = Pool(Worker, size=1)
        try:
            pool.map("hold", range(100))
        except KeyboardInterrupt:
            print("interrupted")
        print(pool.submit("echo", "usable").result())
        sys.stdin.read()
    """
    with other_client(client, source) as process:
        Event("entered").wait(PATIENCE)
        until(lambda: service(client).report()["pools"][0]["backlog"] == 98)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        until(lambda: service(client).report()["pools"][0]["backlog"] <= 1)
        Event("leave").set()
        assert process.stdout.readline() == "usable\n"
    until(lambda: is_clean(client))


def test_the_report_shows_what_a_pool_waits_for(client):
    with Pool(Worker, size=1) as pool:
        for _ in range(5):
            pool.submit("hold")
        until(lambda: service(client).report()["pools"][0]["backlog"] == 3)
        (entry,) = service(client).report()["pools"]
        Event("leave").set()
    assert entry["name"] == "Pool(Worker)" and client.id in entry["owner"]
    assert (len(entry["actors"]), entry["in_flight"]) == (1, 2)
    assert "free actor" in entry["reason"]


def test_bad_arguments(client):
    for options in ({"size": 0}, {"buffer": 0}, {"retries": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Pool(Worker, **options)
    for options in ({"size": 1.5}, {"init_kwargs": [1]}, {"client": "address"}):
        with pytest.raises(TypeError, match=next(iter(options))):
            Pool(Worker, **options)
    with pytest.raises(TypeError, match="cls must be callable"):
        Pool(3)
    with pytest.raises(TypeError, match="cannot be pickled"):
        Pool(Worker, threading.Lock())
    with dask.config.set({"gang.pool.worker-timeout": "soon"}), pytest.raises(ValueError):
        Pool(Worker)
    with Pool(Worker) as pool:
        for call, message in [
            (lambda: pool.submit(Worker.echo, 1), "name of a method"),
            (lambda: pool.map("compute", 3), "items must be iterable"),
            (lambda: pool.imap_unordered("compute", 3), "items must be iterable"),
            (lambda: pool.map("compute", [1], progress=3), "progress must be callable"),
            (lambda: pool.map("compute", [1, threading.Lock()]), "cannot be pickled"),
            (lambda: pickle.dumps(pool), "cannot be sent"),
        ]:
            with pytest.raises(TypeError, match=message):
                call()
    assert not seen


def test_many_threads_share_a_pool(client):
    with Pool(Worker) as pool, concurrent.futures.ThreadPoolExecutor(8) as threads:
        ranges = [range(n, n + 200) for n in range(16)]
        assert list(threads.map(lambda r: pool.map("echo", r), ranges)) == [*map(list, ranges)]


def test_a_pool_in_a_task_ends_with_it(client):
    def task():
        pool = Pool(Worker)
        seen.append(pool)  # Kept alive, and never closed.
        return pool.map("echo", range(10))

    assert client.submit(task).result() == list(range(10))
    until(lambda: is_clean(client))


@with_async_client(2)
async def test_an_asynchronous_client(client):
    async def source():
        for n in range(20):
            yield n

    reports = []
    async with Pool(Worker) as pool:
        assert await pool.submit("echo", 1) == 1
        assert await pool.map("echo", range(50), progress=lambda *r: reports.append(r)) == [
            *range(50)
        ]
        for items in (range(20), source()):
            assert sorted([n async for n in pool.imap_unordered("echo", items)]) == [*range(20)]
        with pytest.raises(TypeError, match="async for"):
            next(pool.imap_unordered("echo", [1]))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pool.map("hold", range(100)), 0.2)
        await Event("leave").set()
    assert reports[-1] == (50, 50)
    pool = await Pool(Worker)
    await pool.close()
    with pytest.raises(TypeError, match="async with"), Pool(Worker):
        pass
    with pytest.raises(TypeError, match="concatenate"):
        await Pool(Worker, "text")
    await until_async(lambda: is_clean(client))


def test_a_coroutine_with_a_synchronous_client(client):
    async def main():
        async with Pool(Worker) as pool:
            return await pool.submit("echo", 1), [n async for n in pool.imap_unordered("echo", [2])]

    assert asyncio.run(main()) == (1, [2])
