"""Ranks, their collectives, and submit_gang."""

import asyncio
import concurrent.futures
import threading

import numpy as np
import pytest
from clusters import addresses, until
from distributed import Event, get_worker
from leases import is_empty, where

from dask_gang import MultiLock, reserve, status, submit_gang


@pytest.fixture
def client(own_client):
    return own_client


def test_results_come_in_rank_order(client):
    def describe(rank, a, *, fn):
        return rank.index, rank.size, rank.attempt, rank.cancelled, rank.parts, where(), a, fn

    with reserve(3) as gang:
        expected = [(i, 3, 0, False, [], w, 1, 2) for i, w in enumerate(gang.workers)]
        assert gang.run(describe, 1, fn=2) == expected
        assert gang.run(async_rank) == [0, 1, 2]
    assert is_empty()


async def async_rank(rank):
    await asyncio.sleep(0)
    return rank.index


def test_ranks_start_while_tasks_fill_every_thread(client):
    blockers = [
        client.submit(lambda w: Event("go").wait(), w, workers=[w]) for w in addresses(client)
    ]
    until(lambda: all(w.state.executing for w in client.cluster.workers.values()))
    assert submit_gang(lambda rank: rank.allreduce(1)).result() == [4] * 4
    assert not any(blocker.done() for blocker in blockers)
    Event("go").set()


def test_futures_among_the_arguments_are_resolved(client):
    late = client.submit(lambda: Event("go").wait() and 7)
    scattered = client.scatter(np.arange(3))
    future = submit_gang(
        lambda rank, a, *, b: a[0] + int(b["x"].sum()), [late], kwargs={"b": {"x": scattered}}
    )
    assert not until(lambda: (now := status()).waiters and now).holders, "its arguments come first"
    Event("go").set()
    assert future.result() == [10] * 4
    with reserve(1) as gang, pytest.raises(ZeroDivisionError):
        gang.run(where, client.submit(lambda: 1 / 0))


def test_bad_calls(client):
    with reserve(2) as gang:
        with pytest.raises(TypeError, match="callable"):
            gang.run(3)
        with pytest.raises(TypeError, match="arguments cannot be pickled"):
            gang.run(where, threading.Lock())
        with pytest.raises(TypeError, match=r"result of rank \d .* pickled"):
            gang.run(lambda rank: threading.Lock())
        with pytest.raises(ValueError, match="ranks are 0 to 1"):
            gang.run(lambda rank: rank.broadcast(1, root=2))
        with pytest.raises(ValueError, match="'sum', 'mean'"):
            gang.run(lambda rank: rank.allreduce(1, op="plus"))
        assert gang.run(where) == gang.workers
    with pytest.raises(TypeError, match=r"kwargs=\{"):
        submit_gang(where, epochs=3)
    with pytest.raises(ValueError, match="retries"):
        submit_gang(where, retries=-1)


def test_collectives_on_python_values(client):
    def talk(rank):
        rank.barrier()
        return (
            rank.broadcast({"from": rank.index}, root=2),
            rank.allgather("x" * (rank.index * 100_000))[rank.index].count("x"),
            rank.allgather(rank.index),
            [rank.allreduce(rank.index + 1, op) for op in ("sum", "prod", "min", "max", "mean")],
            rank.allreduce({rank.index}, op=set.union),
            rank.broadcast(None),
        )

    for index, result in enumerate(submit_gang(talk, size=3).result()):
        assert result == ({"from": 2}, index * 100_000, [0, 1, 2], [6, 6, 1, 3, 2], {0, 1, 2}, None)


@pytest.mark.parametrize("shape", [(0,), (), (5,), (301, 67)])
def test_collectives_on_arrays(client, shape):
    def array(index):
        return np.asfortranarray(np.random.default_rng(index).random(shape)).reshape(shape)

    def talk(rank):
        own = array(rank.index)
        results = [
            rank.allreduce(own),
            rank.allreduce(own, "max"),
            rank.allreduce(own if rank.index else 0),
            rank.broadcast(own, root=1),
            *rank.allgather(own),
        ]
        copies = [np.array(result) for result in results]
        for result in results:
            result *= 0  # Each is writable, and nobody else's.
        rank.barrier()
        return [*copies, own]

    a, b, c = map(array, range(3))
    for index, results in enumerate(submit_gang(talk, size=3).result()):
        expected = [a + b + c, np.max([a, b, c], axis=0), b + c, b, a, b, c, array(index)]
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


def test_mean_does_not_overflow(client):
    values = [np.uint8(200), np.array([True]), np.full(20_000, 40_000, "float16")]
    means = submit_gang(lambda rank: [rank.allreduce(v, "mean").max() for v in values]).result()
    assert means[0] == [200, 1, 40_000]


def test_large_values_do_not_pass_through_the_scheduler(process_client, monkeypatch):
    from distributed.comm.tcp import TCP

    received, read = [], TCP.read

    async def counting_read(self, *args, **kwargs):
        message = await read(self, *args, **kwargs)
        received.append(len(message) if isinstance(message, bytes) else len(repr(message)))
        return message

    def talk(rank):
        big = np.ones(1_000_000)
        values = [rank.allreduce(big), rank.broadcast(big), *rank.allgather(big)]
        return sum(value.sum() for value in values) + len(rank.broadcast(b"x" * 1_000_000))

    monkeypatch.setattr(TCP, "read", counting_read)  # The scheduler is in this process.
    assert submit_gang(talk).result() == [6_000_000] * 2
    assert 0 < sum(received) < 500_000


def test_ranks_wait_is_visible(client):
    def lag(rank):
        if rank.index:
            Event("go").wait()
        rank.barrier()

    future = submit_gang(lag, size=2)
    wait = "in barrier(), waiting for rank 1 on tcp://"  # The job first waits for other things.
    assert until(lambda: [entry for entry in status().holders if wait in (entry.reason or "")])
    Event("go").set()
    assert future.result() == [None, None]


def test_rank_gives_back_its_locks_and_does_not_wait_for_its_own_run(client):
    def lock(rank):
        return MultiLock([get_worker().address, rank.index]).acquire()

    assert submit_gang(lock).result() == [True] * 4
    until(is_empty)


def test_future_of_submit_gang_is_a_standard_one(client):
    blocker = reserve().acquire()
    futures = [submit_gang(lambda rank, i: i, i, size=2) for i in range(5)]
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    until(lambda: len(status().waiters) == 5)
    with pytest.raises(concurrent.futures.TimeoutError):
        futures[0].result(timeout=0.01)
    assert futures[0].cancel()
    blocker.release()
    assert not concurrent.futures.wait(futures).not_done

    async def main():
        return await futures[1]

    assert asyncio.run(main()) == [1, 1]
    assert is_empty()


def test_task_that_waits_for_submit_gang_gives_up_its_slot(process_client):
    def pinned(rank):
        return get_worker().client.submit(where, rank.index, workers=[where()]).result()

    found = process_client.submit(lambda: submit_gang(pinned).result()).result()
    assert found == addresses(process_client)


def test_an_async_rank_awaits_a_lock(client):
    async def rank_function(rank):
        lock = MultiLock("shared")
        assert await lock.acquire()
        token = lock.token
        await lock.release()
        return token

    with reserve(2) as gang:
        assert len(set(gang.run(rank_function))) == 2
