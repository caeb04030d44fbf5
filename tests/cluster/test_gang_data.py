"""How a gang's data is shared out among its ranks."""

import os

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import addresses, until
from distributed import Event, futures_of, wait

from dask_gang import reserve, submit_gang


def rows_of(rank):
    return [int(row) for part in rank.parts for row in part]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_any_number_of_members_shares_what_one_worker_holds(client, size):
    x = da.arange(120, chunks=10).persist(workers=addresses(client)[:1])
    shares = submit_gang(rows_of, size=size, data=x).result()
    assert [len(share) for share in shares] == [120 // size] * size
    assert sorted(row for share in shares for row in share) == list(range(120))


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
    (key,) = (each.key for each in futures_of(y))

    def forget(dask_scheduler):
        dask_scheduler.transitions({key: "released"}, "lost")

    client.run_on_scheduler(forget)
    Event("lost").set()
    if seed is None:
        with pytest.raises(ValueError, match=r"got other rows.*seed"):
            future.result()
    else:
        assert future.result() == [True]


@pytest.mark.parametrize("seed", [0, None])
def test_a_lost_partition_comes_back_with_its_rows_or_not_at_all(client, seed):
    with reserve(2) as gang:
        x = gang.distribute(mixed(seed))
    until(lambda: sum(map(bool, client.who_has().values())) == 2)  # The source is gone.
    client.sync(client.scheduler.unregister, address=gang.workers[1], stimulus_id="evict")
    if seed is None:
        with pytest.raises(ValueError, match=r"got other rows.*seed"):
            x.compute()
    else:
        assert sorted(x.compute()) == list(range(100))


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
        with pytest.raises(TypeError, match="name must be a string"):
            gang.distribute(np.arange(2), name=1)
    with gang:
        assert gang.run(lambda rank: (rank.parts, rank.datasets)) == [([], {})] * 2
