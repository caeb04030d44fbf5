import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from cases import slow
from clusters import addresses
from distributed import wait

from dask_gang import reserve

X = np.arange(303.0).reshape(101, 3)
Y = np.arange(101)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(kind=pd.Categorical(["u", "v"] * 50 + ["u"]))

CASES = {
    "one chunk": lambda: (da.from_array(X, chunks=-1), da.from_array(Y, chunks=-1)),
    "misaligned": lambda: (da.from_array(X, chunks=(7, 2)), da.from_array(Y, chunks=40)),
    "unknown chunks": lambda: (
        dd.from_pandas(pd.DataFrame(X), npartitions=4).to_dask_array(),
        da.from_array(Y, chunks=9),
    ),
    "frames": lambda: (
        dd.from_pandas(FRAME, npartitions=5),
        dd.from_pandas(pd.Series(Y), npartitions=2),
    ),
    "empty partitions": lambda: (
        dd.from_pandas(pd.concat([FRAME, -FRAME[["a"]] - 1], ignore_index=True), 6).query("a >= 0"),
        da.from_array(Y, chunks=((0, 50, 0, 51, 0),)),
    ),
    "sorted": lambda: (
        dd.from_pandas(FRAME[::-1], 4, sort=False).sort_values("a"),
        da.from_array(Y),
    ),
    "local": lambda: (FRAME, Y),
}


@pytest.fixture
def client(own_client):
    return own_client


@pytest.mark.parametrize("persisted", [False, slow(True)])
@pytest.mark.parametrize("case", CASES)
def test_partitions_are_even_aligned_and_on_the_members(client, case, persisted):
    outsider, *members = addresses(client)
    x, y = CASES[case]()
    if persisted and case != "local":
        x, y = client.persist([x, y], workers=[outsider])
        wait([x, y])

    def look(rank):
        from distributed import get_worker

        local = [id(value) for value in get_worker().data.values()]
        assert all(id(part) in local for pair in rank.parts for part in pair)
        return [(np.asarray(x)[:, 0].tolist(), np.asarray(y).tolist()) for x, y in rank.parts]

    with reserve(workers=members) as gang:
        x2, y2 = gang.distribute(x, y)
        shares = gang.run(look)
    assert len({len(share) for share in shares}) == 1
    rows = [len(labels) for share in shares for _, labels in share]
    assert max(rows) - min(rows) <= 1
    assert all(first == [3 * v for v in labels] for share in shares for first, labels in share)
    assert [v for share in shares for _, labels in share for v in labels] == list(Y)
    expected = x.compute() if hasattr(x, "compute") else x
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(x2.compute(), expected, check_column_type=False)
    else:
        np.testing.assert_array_equal(x2.compute(), expected)
    with reserve(data=(x2, y2)) as again:
        assert again.workers == members


def test_what_cannot_be_distributed(client):
    with reserve(3) as gang:
        with pytest.raises(ValueError, match=r"same number of rows.*\[4, 5\]"):
            gang.distribute(da.ones(4), da.ones(5))
        with pytest.raises(ValueError, match=r"\b2 rows .* 3\b"):
            gang.distribute(da.ones(2))
        with pytest.raises(TypeError, match="not dict"):
            gang.distribute({"a": 1})
        for together in ([da.ones(4), da.ones(4)], (X, Y), [X, Y]):
            with pytest.raises((TypeError, ValueError), match="each collection by itself"):
                gang.distribute(together)
        with pytest.raises(TypeError, match="at least one"):
            gang.distribute()
        with pytest.raises(ZeroDivisionError):
            gang.distribute(da.ones(6, chunks=2).map_blocks(lambda x: 1 / 0, dtype=float))


def test_distributed_data_is_recomputed_after_the_members_are_gone(fresh_client):
    with reserve(2) as gang:
        x = gang.distribute(da.arange(10, chunks=3))
    for address in gang.workers:
        fresh_client.sync(fresh_client.scheduler.unregister, address=address, stimulus_id="evict")
    assert x.sum().compute() == 45


def test_rows_from_one_random_source_stay_aligned(client):
    source = da.ones((40, 2), chunks=(10, 2)).map_blocks(
        lambda block: block * np.random.default_rng().random((10, 1)), dtype=float
    )
    with reserve(2) as gang:
        x, y = gang.distribute(source[:, :1], source[:, 1])
    np.testing.assert_array_equal(x[:, 0].compute(), y.compute())


def test_lists_become_arrays(client):
    lists = [[1, 2], [3, 4], [5, 6]], [0.5, 1, 2], ["cat", 1, "dog"], ("a", "b", "c")
    with reserve(2) as gang:
        arrays = gang.distribute(*lists, groups=[7, 7, 8])
    assert [array.compute().tolist() for array in arrays] == list(map(list, lists))
    assert arrays[0].chunks == ((2, 1), (2,))


def test_objects_stay_objects(client):
    with reserve(2) as gang:
        frame = gang.distribute(pd.DataFrame({"a": [[1, 2], None, b"x", 2.5]}))
    assert frame.compute()["a"].tolist() == [[1, 2], None, b"x", 2.5]


def test_parts_stay_put_when_the_data_is_copied(client):
    with reserve(2) as gang:
        x = gang.distribute(da.arange(4, chunks=1))
        client.replicate(x)
        assert gang.run(lambda rank: [part[0] for part in rank.parts]) == [[0, 1], [2, 3]]


def test_shuffle_from_the_block_is_recomputed_after_the_members_are_gone(fresh_client):
    with reserve(2) as gang:
        shuffled = dd.from_pandas(FRAME, 4).shuffle("a").persist()
        wait(shuffled)
    for address in gang.workers:
        fresh_client.sync(fresh_client.scheduler.unregister, address=address, stimulus_id="evict")
    assert len(shuffled.compute()) == len(FRAME)
