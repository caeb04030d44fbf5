"""How a gang's data is shared out among its ranks."""

import os
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from clusters import addresses, until
from distributed import Event, futures_of, wait

from dask_gang import reserve, submit_gang
from dask_gang._channel.bootstrap import PLUGIN_NAME


@pytest.fixture
def client(own_client):
    return own_client


def rows_of(rank):
    return [int(row) for part in rank.parts for row in part]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_any_number_of_members_shares_what_one_worker_holds(client, size):
    x = da.arange(120, chunks=10).persist(workers=addresses(client)[:1])
    shares = submit_gang(rows_of, size=size, data=x).result()
    assert [len(share) for share in shares] == [120 // size] * size
    assert sorted(row for share in shares for row in share) == list(range(120))


@pytest.mark.slow
@pytest.mark.parametrize("holders", [1, 2])
def test_a_retry_shares_the_data_out_again(process_client, holders):
    def count(rank, victim):
        from distributed import get_worker

        if rank.attempt == 0 and get_worker().address == victim:
            os._exit(1)
        rank.barrier()
        return [int(row) for part in rank.parts for row in part]

    workers = addresses(process_client)[:holders]
    x = da.arange(100, chunks=25).persist(workers=workers, allow_other_workers=True)
    wait(x)
    shares = submit_gang(count, workers[0], size=2, data=x, retries=1).result(120)
    assert [len(share) for share in shares] == [50, 50]
    assert sorted(shares[0] + shares[1]) == list(range(100))


def mixed(seed):
    def mix(block):
        return np.random.default_rng(seed).permutation(block)

    return da.arange(100, chunks=100).map_blocks(mix, dtype=int)


@pytest.mark.parametrize("seed", [0, None])
def test_a_retry_refuses_labels_that_were_drawn_anew(client, seed):
    def look(rank):
        if rank.attempt == 0:
            Event("started").set()
            Event("lost").wait()
            raise KeyError("once")
        return all((x == -y).all() for x, y in rank.parts)

    source = mixed(seed)
    x, y = dask.persist(source + 0, -source, optimize_graph=False)
    wait([x, y])
    future = submit_gang(look, size=1, data=(x, y), retries=1)
    Event("started").wait()
    lose(client, futures_of(y))
    Event("lost").set()
    if seed is None:
        with pytest.raises(ValueError, match=r"got other rows.*seed"):
            future.result()
    else:
        assert future.result() == [True]


@pytest.mark.parametrize("seed", [0, None])
def test_a_lost_partition_comes_back_with_its_rows_or_not_at_all(fresh_client, seed):
    with reserve(2) as gang:
        x = gang.distribute(mixed(seed))
    until(lambda: sum(map(bool, fresh_client.who_has().values())) == 2)  # The source is gone.
    fresh_client.sync(
        fresh_client.scheduler.unregister, address=gang.workers[1], stimulus_id="evict"
    )
    if seed is None:
        with pytest.raises(ValueError, match=r"got other rows.*seed"):
            x.compute()
    else:
        assert sorted(x.compute()) == list(range(100))


def lose(client, futures):
    keys = [future.key for future in futures]

    def forget(dask_scheduler):
        dask_scheduler.transitions(dict.fromkeys(keys, "released"), "lost")

    client.run_on_scheduler(forget)


def retried(client, data, lost, look=lambda rank: rank.attempt, **options):
    """The result of a second attempt, for which Dask has had to compute ``lost`` again."""

    def train(rank):
        if rank.attempt == 0:
            Event("started").set()
            Event("lost").wait()
            raise KeyError("once")
        return look(rank)

    future = submit_gang(train, **{"size": 1, **options}, data=data, retries=1)
    Event("started").wait()
    lose(client, lost)
    Event("lost").set()
    return future.result(60)


def with_noise(part):
    """Only one value in the middle differs from run to run, and only in its last digits."""
    part = part.copy()
    part.iloc[len(part) // 2 + 1, 1] += np.random.default_rng().random() * 1e-6
    return part


TABLE = pd.DataFrame({"id": range(1000), "y": -np.arange(1000.0)})
FORMS = {
    "frame": lambda frame: frame.persist(),
    "array": lambda frame: frame.values.persist(),
    "futures": lambda frame: futures_of(frame.persist()),
    "records": lambda frame: futures_of(frame.to_bag().persist()),
    "two that change together": lambda frame: dask.persist(frame.y, frame.y * 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_retry_compares_whole_partitions(client, form):
    data = FORMS[form](dd.from_pandas(TABLE, 2).map_partitions(with_noise, meta=TABLE))
    with pytest.raises(ValueError, match=r"partition 0 .*got other rows.*seed"):
        retried(client, data, futures_of(data))


@pytest.mark.parametrize("form", FORMS)
def test_a_retry_goes_on_with_equal_rows(client, form):
    data = FORMS[form](dd.from_pandas(TABLE, 2).map_partitions(lambda part: part * 2))
    assert retried(client, data, futures_of(data), size=4, exclusive=True) == [1] * 4


def test_a_retry_accepts_another_order_if_the_labels_go_along(client):
    def look(rank):
        return [sorted(x[x == -y]) for x, y in rank.parts]

    source = mixed(None)
    data = dask.persist(source + 0, -source, optimize_graph=False)
    assert retried(client, data, futures_of(data), look) == [[list(range(100))]]


@pytest.mark.parametrize("is_lost", [False, True])
def test_what_cannot_be_hashed_is_trusted_until_it_is_lost(client, is_lost):
    data = [client.submit(threading.Lock)]
    if is_lost:
        with pytest.raises(ValueError, match="cannot be compared"):
            retried(client, data, data)
    else:
        assert retried(client, data, []) == [1]


def test_a_retry_refuses_rows_that_a_rank_has_changed(client):
    def train(rank):
        rank.parts[0][3] += 1
        raise KeyError("again")

    with pytest.raises(ValueError, match="changed in place"):
        submit_gang(train, data=da.arange(9).persist(), retries=1).result()


def test_the_check_needs_no_thread_and_no_plugin_where_the_data_lies(fresh_client):
    holder, member, *_ = addresses(fresh_client)
    data = fresh_client.persist([da.arange(8, chunks=4), -da.arange(8, chunks=4)], workers=[holder])
    wait(data)
    reserve(workers=[member]).acquire().release()

    async def remove(dask_worker):
        await dask_worker.plugin_remove(PLUGIN_NAME)

    fresh_client.run(remove, workers=[holder])
    until(lambda: holder not in fresh_client.cluster.scheduler.plugins[PLUGIN_NAME].workers)
    busy = [
        fresh_client.submit(Event("end").wait, workers=[w], pure=False)
        for w in addresses(fresh_client)
    ]
    until(lambda: all(fresh_client.processing().values()))
    look = submit_gang(lambda rank: len(rank.parts), workers=[member], data=data, retries=1)
    assert look.result(60) == [2]
    Event("end").set()
    wait(busy)


class SlowAtFirst:
    """Its first pickling, which is for its fingerprint, waits. Workers share these attributes."""

    hashing, go_on = threading.Event(), threading.Event()

    def __reduce__(self):
        if not self.hashing.is_set():
            self.hashing.set()
            self.go_on.wait(60)
        return int, ()


def test_the_check_waits_for_pieces_whose_holder_dies_while_it_measures(fresh_client):
    holder, member, *_ = addresses(fresh_client)
    data = [fresh_client.submit(SlowAtFirst, workers=[holder], allow_other_workers=True)]
    future = submit_gang(lambda rank: rank.attempt, workers=[member], data=data, retries=1)
    assert SlowAtFirst.hashing.wait(60)
    fresh_client.sync(fresh_client.scheduler.unregister, address=holder, stimulus_id="evict")
    try:
        assert future.result(60) == [0]
    finally:
        SlowAtFirst.go_on.set()


def test_named_datasets_leave_the_parts_alone(client):
    def look(rank):
        ((x, y),) = rank.datasets["valid"]
        return rows_of(rank), x.tolist(), y.tolist(), sorted(rank.datasets)

    gang = reserve(2)
    with gang:
        gang.distribute(np.arange(4))
        gang.distribute(np.arange(2), np.arange(2) + 10, name="valid")
        gang.distribute(np.arange(2), name="test")
        assert gang.run(look) == [
            ([0, 1], [0], [10], ["test", "valid"]),
            ([2, 3], [1], [11], ["test", "valid"]),
        ]
        with pytest.raises(TypeError, match=r"name .*string"):
            gang.distribute(np.arange(2), name=1)
    with gang:
        assert gang.run(lambda rank: (rank.parts, rank.datasets)) == [([], {})] * 2


@pytest.mark.parametrize("seed", [None, 0])
def test_a_retry_compares_the_rows_among_its_arguments(client, seed):
    class Counter:
        pass

    def train(rank, rows, others):
        if not rank.attempt:
            Event("begun").set()
            Event("lost").wait()
            raise OSError
        return len(rows)

    rows = client.submit(lambda: np.random.default_rng(seed).random(50), pure=False)
    others = [client.submit(lambda: str(np.random.rand())), client.submit(Counter, actor=True)]
    job = submit_gang(train, rows, others, size=1, retries=1)
    assert Event("begun").wait(60)
    lose(client, [rows, others[0]])
    Event("lost").set()
    if seed is None:
        with pytest.raises(ValueError, match=r"their argument .* got other rows"):
            job.result(60)
    else:
        assert job.result(60) == [50]
