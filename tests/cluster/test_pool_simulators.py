"""What simulators need of a pool: broadcasts, indexes, placement, concurrency and timeouts."""

import asyncio
import ctypes
import os
import re
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
from cases import slow
from clusters import PATIENCE, addresses, module_client, until, with_async_client
from distributed import Event, Worker, get_worker
from waitables import gated, results

from dask_gang import (
    GangError,
    InfeasibleError,
    Pool,
    RankExitError,
    WaitTimeoutError,
    WorkerLostError,
    actor_index,
    reserve,
    status,
)


class Simulator:
    def __init__(self, folder=None):
        self.index = actor_index()
        self.log = []
        self.folder = folder

    def load(self, weights):
        if weights == "bad":
            raise ValueError("bad weights")
        self.log.append(weights)
        return self.index

    def tune(self, rate):
        self.log.append(rate)

    def load_except(self, index, weights):
        return self.load("bad" if self.index == index else weights)

    def load_file(self, path):
        self.log.append(path.read_text())

    def history(self, _=None):
        return list(self.log)

    def where(self, _=None):
        return get_worker().address

    def pid(self, _=None):
        return os.getpid()

    def hold(self, name):
        Event(f"{name} started").set()
        return gated(self.index, name)

    def die_if(self, index):
        if self.index == index:
            os.kill(os.getpid(), signal.SIGKILL)

    def freeze(self, frozen):
        if frozen:
            ctypes.PyDLL(None).sleep(1000)  # A PyDLL keeps the GIL.
        return frozen

    def close(self):
        if self.folder is None:
            raise KeyError("no folder")
        with open(self.folder / str(self.index), "a") as file:
            file.write("closed")


shared = module_client(2)


def test_a_broadcast_precedes_later_items_and_is_replayed(client):
    with Pool(Simulator, size=2) as pool:
        for version in range(20):
            pool.broadcast("load", version)
            assert {log[-1] for log in pool.map("history", range(6))} == {version}
        pool.broadcast("tune", "slow")
        assert pool.broadcast("load", client.submit(abs, -20)).result(PATIENCE) == [0, 1]
        pool.broadcast("tune", "once", replay=False)
        with pytest.raises(ValueError, match="bad weights"):
            pool.broadcast("load", "bad").result(PATIENCE)

        def workers():
            return pool.broadcast("where", replay=False).result(PATIENCE)

        first, second = workers()
        client.retire_workers([first])
        until(lambda: first not in status().pools[0].actors)
        assert workers()[1] == second
        rebuilt, kept = pool.broadcast("history", replay=False).result(PATIENCE)
    assert rebuilt == ["slow", 20] and kept == [*range(20), "slow", 20, "once"]


@with_async_client(2)
async def test_a_broadcast_before_the_start_reaches_the_first_actors(client):
    pool = Pool(Simulator)
    loaded, item = pool.broadcast("load", 1), pool.submit("history")
    assert await loaded == [0, 1] and await item == [1]
    await pool.close()
    with pytest.raises(GangError, match="closed"):
        pool.broadcast("load", 2)


def test_several_actors_on_chosen_workers(shared):
    first, second = addresses(shared)
    with Pool(Simulator, workers=[second]) as pool:
        assert pool.broadcast("where").result(PATIENCE) == [second]
    with Pool(Simulator, per_worker=3, size=4) as pool:
        assert Counter(pool.broadcast("where").result(PATIENCE)) == {first: 2, second: 2}
        assert pool.broadcast("load", 0).result(PATIENCE) == [0, 1, 2, 3]
    with reserve(workers=[first]):
        with Pool(Simulator, per_worker=2, size=2) as pool:
            assert pool.broadcast("where").result(PATIENCE) == [first, first]
        with pytest.raises(InfeasibleError, match="0 members"):
            Pool(Simulator, workers=[second])
        with pytest.raises(ValueError, match='timeout needs isolation="process"'):
            Pool(Simulator, timeout=1)
    with pytest.raises(ValueError, match="no worker 'nobody'"):
        Pool(Simulator, workers="nobody")
    with pytest.raises(GangError, match=r"only in .*constructor"):
        actor_index()


@with_async_client(1)
async def test_resources_choose_workers(client):
    options = {"host": "127.0.0.1", "resources": {"GPU": 1}, "dashboard_address": "127.0.0.1:0"}
    async with Worker(client.scheduler.address, **options) as worker:
        async with Pool(Simulator, resources={"GPU": 1}, per_worker=2) as pool:
            assert await pool.broadcast("where") == [worker.address] * 2
        with pytest.raises(ValueError, match=r"no worker .*'gpu'"):
            await Pool(Simulator, resources={"gpu": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_worker": 0}, "per_worker .*at least 1"),
        ({"per_worker": 10**6}, "per_worker .*at most"),
        ({"concurrency": 1.5}, "concurrency .*integer"),
        ({"timeout": "1 s"}, 'timeout needs isolation="process"'),
        ({"timeout": 0, "isolation": "process"}, "above zero"),
        ({"isolation": "fork"}, "isolation must be"),
        ({"workers": 2}, "workers .*a list"),
        ({"resources": ["GPU"]}, "resources must map"),
        ({"close_actors": "no"}, "close_actors .*True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Pool(Simulator, **options)


class Server:
    def __init__(self):
        self.gates = {name: asyncio.Event() for name in "abc"}
        self.running = self.most = self.version = 0

    async def wait_for(self, name):
        self.running += 1
        self.most = max(self.most, self.running)
        await self.gates[name].wait()
        self.running -= 1
        return name

    async def load(self, version):
        await asyncio.sleep(0.05)
        self.version = version

    async def fail(self):
        raise GeneratorExit

    def open(self, name):
        self.gates[name].set()

    async def get(self, name):
        return getattr(self, name)


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_concurrent_calls(shared, isolation):
    with Pool(Server, size=1, concurrency=3, buffer=4, isolation=isolation) as pool:
        a, b = pool.submit("wait_for", "a"), pool.submit("wait_for", "b")
        pool.broadcast("load", 7)
        assert pool.submit("get", "version").result(PATIENCE) == 7
        pool.submit("open", "b")
        # The running calls go on while a later one waits for its argument.
        late = pool.submit("open", shared.submit(gated, "a", isolation))
        assert b.result(PATIENCE) == "b" and not a.done()
        Event(isolation).set()
        assert results([late, a]) == [None, "a"]
        with pytest.raises(GangError, match="GeneratorExit"):
            pool.submit("fail").result(PATIENCE)
        assert pool.map("wait_for", "ab" * 10) == list("ab" * 10)
        assert pool.submit("get", "most").result(PATIENCE) == 2
        stuck = [pool.submit("wait_for", "c") for _ in range(3)]
        with pytest.raises(TimeoutError):
            pool.submit("open", "c").result(0.1)
        pool.close(wait=False)
    assert all(isinstance(future.exception(PATIENCE), GangError) for future in stuck)
    until(lambda: not any("Pool(Server)" in thread.name for thread in threading.enumerate()))


@pytest.mark.slow
def test_a_timeout_kills_and_rebuilds_only_the_stuck_actor(shared):
    with Pool(Simulator, size=1, buffer=4, retries=0, timeout="2s", isolation="process") as pool:
        pool.broadcast("load", "weights")
        before = pool.submit("pid").result(PATIENCE)
        # Some of the later items are in the actor's buffer, and the others in the backlog.
        quick, stuck, *later = pool.map("freeze", [0, 1, *[0] * 6], return_exceptions=True)
        assert [quick, *later] == [0] * 7 and isinstance(stuck, WaitTimeoutError)
        assert "freeze() of an actor" in str(stuck) and "in freeze" in str(stuck)
        assert pool.submit("history").result(PATIENCE) == ["weights"]
        assert pool.submit("pid").result(PATIENCE) != before
        assert not Path(f"/proc/{before}").exists()


@pytest.mark.slow
def test_without_retries_a_call_beside_one_that_times_out_does_not_run_again(shared):
    options = {"size": 1, "concurrency": 2, "retries": 0, "timeout": 1, "isolation": "process"}
    with Pool(Server, **options) as pool:
        errors = pool.map("wait_for", "ab", return_exceptions=True)
    assert Counter(map(type, errors)) == {WaitTimeoutError: 1, WorkerLostError: 1}
    assert all("timed out" in str(error) for error in errors)


@pytest.mark.slow
def test_a_broadcast_that_kills_fails_its_items_until_it_is_mended(shared, caplog):
    with Pool(Simulator, size=1, isolation="process") as pool:
        pool.broadcast("load", 1)
        fatal, later = pool.broadcast("die_if", 0), pool.broadcast("tune", 2)
        assert isinstance(fatal.exception(PATIENCE), RankExitError)
        assert later.result(PATIENCE) == [None]
        assert pool.submit("history").exception(PATIENCE) is fatal.exception()
        pool.broadcast("die_if", None)
        assert pool.submit("history").result(PATIENCE) == [1, 2]
    assert re.search(r"broadcast .*die_if\(\).*Pool\(Simulator\).* failed", caplog.text)


@pytest.mark.slow
def test_a_broadcast_that_times_out_is_not_sent_to_the_successors(shared):
    with Pool(Simulator, size=2, timeout=2, isolation="process") as pool:
        assert isinstance(pool.broadcast("freeze", True).exception(PATIENCE), WaitTimeoutError)
        assert pool.broadcast("history", replay=False).result(PATIENCE) == [[], []]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_items_fail_after_a_failed_broadcast_until_its_method_succeeds(shared, concurrency):
    with Pool(Simulator, concurrency=concurrency) as pool:
        pool.broadcast("load", 1)
        before = pool.submit("history")
        pool.broadcast("load", "bad")
        behind = pool.submit("history")
        assert before.result(PATIENCE) == [1]
        assert "until another broadcast of load()" in behind.exception(PATIENCE).__notes__[-1]
        pool.broadcast("tune", "other method").result(PATIENCE)
        errors = pool.map("history", range(20), return_exceptions=True)
        assert {str(error) for error in errors} == {"bad weights"}
        with pytest.raises(ValueError, match="bad weights"):
            next(pool.imap_unordered("history", range(3)))
        pool.broadcast("load", 2)
        assert {log[-1] for log in pool.map("history", range(6))} == {2}


def test_an_item_between_a_failed_broadcast_and_its_mending_fails(shared):
    with Pool(Simulator, size=1, buffer=4) as pool:
        pool.submit("hold", "between")
        pool.broadcast("load", "bad")
        between = pool.submit("history")
        pool.broadcast("load", 2)
        after = pool.submit("history")
        Event("between").set()
        assert isinstance(between.exception(PATIENCE), ValueError)
        assert after.result(PATIENCE) == [2]


def test_a_failure_on_one_actor_fails_the_items_and_a_failed_question_does_not(shared):
    with Pool(Simulator) as pool:
        assert pool.broadcast("load", "bad", replay=False).exception(PATIENCE)
        assert pool.submit("history").result(PATIENCE) == []
        assert pool.broadcast("load_except", 1, "new").exception(PATIENCE)
        errors = pool.map("history", range(6), return_exceptions=True)
        assert {type(error) for error in errors} == {ValueError}


def lose_first_actor(client, pool):
    first = pool.broadcast("where", replay=False).result(PATIENCE)[0]
    client.retire_workers([first])
    until(lambda: first not in status().pools[0].actors)


def test_a_broadcast_is_not_replayed_where_it_has_failed(client):
    with Pool(Simulator, size=2) as pool:
        pool.broadcast("load_except", None, "old")
        with pytest.raises(ValueError, match="bad weights"):
            pool.broadcast("load_except", 0, "new").result(PATIENCE)
        lose_first_actor(client, pool)
        until(lambda: len(status().pools[0].actors) == 2)
        histories = pool.broadcast("history", replay=False).result(PATIENCE)
        assert histories == [["old"], ["old", "new"]]


def test_a_replay_that_raises_is_named_and_the_next_broadcast_mends_it(client, tmp_path):
    with Pool(Simulator, size=1) as pool:
        (old := tmp_path / "old").write_text("old")
        pool.broadcast("load_file", old).result(PATIENCE)
        new = old.rename(tmp_path / "new")
        lose_first_actor(client, pool)
        error = pool.submit("history").exception(PATIENCE)
        assert re.search(r"replay .*load_file\(\).*Pool\(Simulator\)", error.__notes__[0])
        pool.broadcast("load_file", new)
        assert pool.submit("history").result(PATIENCE) == ["old"]


def test_a_broadcast_whose_only_actor_is_lost_reaches_the_next(client):
    with Pool(Simulator, size=1, workers=addresses(client)[:1]) as pool:
        (address,) = pool.broadcast("where", replay=False).result(PATIENCE)
        held = pool.submit("hold", "lost")
        assert Event("lost started").wait(PATIENCE)
        loaded = pool.broadcast("load", 1)
        (worker,) = (w for w in client.cluster.workers.values() if w.address == address)
        client.retire_workers([address], close_workers=False)
        assert loaded.result(PATIENCE) == []
        Event("lost").set()
        client.cluster.sync(worker.close)

        async def replace():
            return await Worker(client.scheduler.address, name=worker.name, host="127.0.0.1")

        successor = client.cluster.sync(replace)
        try:
            assert held.result(PATIENCE) == 0
            assert pool.submit("history").result(PATIENCE) == [1]
        finally:
            client.cluster.sync(successor.close)


@pytest.mark.slow
def test_a_crash_costs_the_process_and_not_the_gang(shared):
    with reserve(2, isolation="process"), Pool(Simulator, retries=1) as pool:
        assert pool.broadcast("load", 1).result(PATIENCE) == [0, 1]
        with pytest.raises(RankExitError, match="SIGKILL"):
            pool.broadcast("die_if", 1, replay=False).result(PATIENCE)
        assert pool.broadcast("history", replay=False).result(PATIENCE) == [[1], [1]]
    with Pool(Simulator, size=1, retries=1, isolation="process") as pool:
        with pytest.raises(RankExitError, match="2 lost actors") as caught:
            pool.submit("die_if", 0).result(PATIENCE)
        assert caught.value.returncode == -signal.SIGKILL


def test_close_is_called_once_and_only_on_request(shared, tmp_path):
    def closed():
        return sorted(file.read_text() for file in tmp_path.iterdir())

    with Pool(Simulator, tmp_path):
        pass
    assert closed() == []
    with Pool(Simulator, tmp_path, close_actors=True):
        pass
    assert closed() == ["closed"] * 2
    Pool(Simulator, tmp_path, close_actors=True).close(wait=False)
    until(lambda: closed() == ["closed" * 2] * 2)
    with pytest.raises(KeyError, match="no folder"), Pool(Simulator, close_actors=True):
        pass


def count_relayed_calls(client, monkeypatch):
    hub = client.cluster.scheduler.plugins["dask-gang"]
    kinds, route = Counter(), hub.route

    def counting(message, *args):
        kinds[type(message).__name__] += 1
        return route(message, *args)

    monkeypatch.setattr(hub, "route", counting)
    return kinds


@pytest.mark.parametrize("direct", [None, False])
def test_calls_pass_the_scheduler_only_if_they_must(shared, monkeypatch, direct):
    monkeypatch.setattr(shared, "direct_to_workers", direct)
    with Pool(Simulator) as pool:
        kinds = count_relayed_calls(shared, monkeypatch)
        assert len(pool.map("where", range(500))) == 500
        assert kinds["RunCall"] == (500 if direct is False else 0)
        # A call of an earlier pool may still be answered.
        assert (kinds["Replies"] > 10) == (direct is False)


def test_a_direct_call_keeps_its_worker_from_the_next_gang(shared):
    first, _ = addresses(shared)
    with reserve(workers=[first]):
        pool = Pool(Simulator)
        held = pool.submit("hold", "drain")
        assert Event("drain started").wait(PATIENCE)
    with pytest.raises(WaitTimeoutError, match="a call of an actor"):
        reserve(workers=[first], timeout=0.3).acquire()
    Event("drain").set()
    with reserve(workers=[first], timeout=PATIENCE):
        assert isinstance(held.exception(PATIENCE), GangError)


def test_a_broken_link_loses_the_actor_by_name_and_another_is_built(shared):
    with Pool(Simulator, size=1, retries=0) as pool:
        held = pool.submit("hold", "link")
        assert Event("link started").wait(PATIENCE)
        for worker in shared.cluster.workers.values():
            for link in list(worker.extensions["dask-gang"].links.values()):
                worker.loop.add_callback(link.close, ("GangError", "cut"))
        with pytest.raises(WorkerLostError, match=r"the connection to worker .* broke"):
            held.result(PATIENCE)
        assert pool.submit("load", 1).result(PATIENCE) == 0
        Event("link").set()
