"""Ranks and actors in child processes: what works there, and what lasts."""

import os
import sys

import numpy as np
import pytest
from clusters import addresses, start_cluster, until
from distributed import Client, get_worker
from processes import is_gone

from dask_gang import GangError, RankExitError, reserve, submit_gang
from dask_gang._hosting.actor import Actor
from dask_gang._hosting.call import pack


@pytest.fixture(scope="module")
def client():
    with start_cluster(2) as cluster, Client(cluster) as client:
        yield client


def count_runs(rank):
    rank.state["runs"] = rank.state.get("runs", 0) + 1
    return rank.state["runs"]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_state_lasts_as_long_as_the_gang(client, isolation):
    for _ in range(2):
        with reserve(2, isolation=isolation) as gang:
            assert [gang.run(count_runs) for _ in range(2)] == [[1, 1], [2, 2]]


def test_a_gang_keeps_its_processes_and_the_next_gets_clean_ones(client):
    def look(rank):
        seen = os.getpid(), os.environ.get("COLOUR"), getattr(sys, "mark", None)
        sys.mark = "left"
        return seen

    with reserve(2, isolation="process", env={"COLOUR": 7}) as gang:
        first, second = gang.run(look), gang.run(look)
    pids = [pid for pid, *_ in first]
    assert len({os.getpid(), *pids}) == 3
    assert first == [(pid, "7", None) for pid in pids]
    assert second == [(pid, "7", "left") for pid in pids]
    until(lambda: all(map(is_gone, pids)))
    later = submit_gang(look, size=2, isolation="process").result()
    assert [rest for _, *rest in later] == [[None, None]] * 2


def test_collectives_and_parts_with_several_ranks_on_a_worker(client):
    def work(rank):
        total = rank.allreduce(np.full(100_000, rank.index + 1.0))
        told = rank.broadcast(np.arange(50_000) if rank.index == 3 else None, root=3)
        return rank.local_index, get_worker().address, total.sum(), told.sum(), rank.parts

    workers = addresses(client)
    parts = [client.submit(int, i, workers=[workers[i // 3]], pure=False) for i in range(6)]
    with reserve(data=parts, isolation="process", ranks_per_worker=2) as gang:
        local, where, totals, told, own = zip(*gang.run(work), strict=True)
    assert local == (0, 1, 2, 3)
    assert where == (workers[0], workers[0], workers[1], workers[1])
    assert set(totals) == {1e6}
    assert set(told) == {sum(range(50_000))}
    assert own == ([0, 1], [2], [3, 4], [5])


def test_a_rank_that_exits_is_named_with_its_last_output(client, capsys):
    def work(rank):
        if rank.index == 1:
            print("about to \x1b[2Jgo")
            os._exit(3)
        rank.barrier()

    with reserve(2, isolation="process") as gang:
        gang.run(count_runs)
        with pytest.raises(RankExitError, match=r"(?s)rank 1 .* code 3.*about to") as caught:
            gang.run(work)
        assert (caught.value.rank, caught.value.returncode) == (1, 3)
        assert gang.run(count_runs) == [1, 1]
    assert capsys.readouterr().out == "[rank 1] about to \\x1b[2Jgo\n"


def test_closing_an_actor_kills_it_and_its_death_is_reported(client):
    class Model:
        def pid(self):
            return os.getpid()

        def spin(self):
            sum(range(10**15))

        def die(self):
            os._exit(5)

    async def create():
        return await Actor.create(client, address, Model, label="a model", isolation="process")

    async def stop(actor):
        actor.send(pack("spin", (), None, "nothing"), lambda *_: None)
        await actor.close()

    address = addresses(client)[0]
    actor = client.sync(create)
    pid = client.sync(actor.call, "pid")
    assert pid != os.getpid()
    client.sync(stop, actor)
    until(lambda: is_gone(pid))
    with pytest.raises(RankExitError, match=r"a model .* exited with code 5") as caught:
        client.sync(client.sync(create).call, "die")
    assert caught.value.returncode == 5


def test_a_result_that_cannot_be_unpickled_names_its_rank(client):
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    with reserve(2) as gang, pytest.raises(GangError, match=r"result of rank 1 on .* cannot"):
        gang.run(lambda rank: Broken() if rank.index else None)
