"""``shuffle``, ``groups`` and ``drop_remainder``, and the kinds of data that distribute takes."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from cases import slow
from clusters import python, start_cluster, with_async_client
from distributed import Client, futures_of

from dask_gang import reserve


@pytest.fixture(scope="module")
def gang():
    with start_cluster(3) as cluster, Client(cluster):
        gang = reserve(3).acquire()
        yield gang
        gang.release()


def shares(gang):
    """For each rank and each of its partitions, the rows of each collection."""
    return gang.run(lambda r: [[np.asarray(piece).tolist() for piece in p] for p in r.parts])


def rows_of(share, collection=0):
    return [row for part in share for row in part[collection]]


@pytest.mark.parametrize("drop_remainder", [False, slow(True)])
def test_shuffle_mixes_all_collections_alike(gang, drop_remainder):
    x, y = da.arange(200, chunks=30), pd.Series(-np.arange(200))
    options = {"shuffle": True, "drop_remainder": drop_remainder}
    x2, y2 = gang.distribute(x, y, seed=1, **options)
    found = shares(gang)
    assert [len(rows_of(share)) for share in found] == (
        [66] * 3 if drop_remainder else [67, 67, 66]
    )
    assert x2.chunks[0] == tuple(len(part[0]) for share in found for part in share)
    for share in found:
        assert {row // 50 for row in rows_of(share)} == {0, 1, 2, 3}
        assert rows_of(share) != sorted(rows_of(share))
    mixed = x2.compute().tolist()
    assert len(set(mixed)) == len(mixed)
    assert list(-y2.compute()) == list(y2.compute().index) == mixed
    assert gang.distribute(x, seed=1, **options).compute().tolist() == mixed
    assert gang.distribute(x, seed=2, **options).compute().tolist() != mixed
    assert gang.distribute(x, **options).compute().tolist() != mixed


def test_drop_remainder_drops_the_last_rows(gang):
    gang.distribute(da.arange(20, chunks=3), np.arange(20), drop_remainder=True)
    assert [rows_of(share) for share in shares(gang)] == np.arange(18).reshape(3, 6).tolist()


IDS = {
    "sorted": np.repeat(np.arange(9), [5, 1, 9, 2, 2, 7, 3, 4, 7]),
    "in one piece": np.repeat([7, 2, 5, 1], 10),
    "scattered text": np.array(list("hbcdefga") * 5, dtype=object),
    "one large": np.array([0] * 38 + [1, 2]),
    "categories": pd.Series(list("xyz") * 13 + ["x"], dtype="category"),
}


@pytest.mark.parametrize("shuffle", [slow(False), True])
@pytest.mark.parametrize("case", IDS)
def test_groups_stay_in_one_piece(gang, case, shuffle):
    ids = IDS[case]
    x2, q2 = gang.distribute(da.arange(40, chunks=7), ids, groups=ids, shuffle=shuffle)
    parts = [part for share in shares(gang) for part in share]
    sizes = gang.group_sizes(q2)
    seen = []
    for (rows, own), block in zip(parts, sizes.blocks, strict=True):
        assert own == list(np.asarray(ids)[rows])
        groups = list(dict.fromkeys(own))
        assert rows == [row for id in groups for row in np.flatnonzero(ids == id)]
        assert block.compute().tolist() == [own.count(id) for id in groups] != []
        seen += groups
    assert sorted(x2.compute()) == list(range(40))
    assert shuffle or seen == ([7, 2, 5, 1] if case == "in one piece" else sorted(set(ids)))


def test_groups_with_drop_remainder_and_as_an_argument_of_their_own(gang):
    x2 = gang.distribute(np.arange(14), groups=da.arange(14) % 7, drop_remainder=True)
    assert x2.compute().tolist() == [0, 7, 1, 8, 2, 9, 3, 10, 4, 11, 5, 12]
    assert x2.chunks == ((4, 4, 4),)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shuffle": "no"}, TypeError, "shuffle .*True or False"),
        ({"shuffle": True, "seed": -1}, ValueError, "seed .*at least 0"),
        ({"groups": "qid"}, TypeError, "groups takes arrays"),
        ({"groups": np.arange(5)}, ValueError, "same number of rows"),
        ({"groups": np.arange(6) // 3}, ValueError, "2 groups .* 3"),
        ({"groups": np.ones((6, 2))}, ValueError, "one id for each row"),
        ({"groups": np.array([1, 2, 3, 4, 5, np.nan])}, ValueError, "missing"),
        ({"groups": pd.Series([*"abcde", None], dtype="string")}, ValueError, "missing"),
        ({"groups": np.arange(6) % 4, "drop_remainder": True}, ValueError, "1 to 2 rows whole"),
    ],
)
def test_bad_options_change_nothing(gang, options, error, message):
    gang.distribute(np.arange(3))
    with pytest.raises(error, match=message):
        gang.distribute(np.arange(6), **options)
    assert gang.run(lambda rank: rank.parts[0].tolist()) == [[0], [1], [2]]


def test_group_sizes_refuses_groups_that_were_cut(gang):
    with pytest.raises(ValueError, match=r"group 0 .*one piece.*groups=qid"):
        gang.group_sizes(gang.distribute(np.arange(6) // 3))
    with pytest.raises(TypeError, match="ids that distribute returned"):
        gang.group_sizes(np.arange(6))


@pytest.mark.parametrize("shuffle", [False, True])
def test_text_multiindex_and_no_columns(gang, shuffle):
    text = pd.Series(list("abcdef"))
    table = text.to_frame("t").set_axis(pd.MultiIndex.from_product([[2, 1], list("xyz")]))
    inputs = np.arange(6), text.to_numpy(object), text.values, np.ones((6, 0)), table
    order, objects, strings, empty, frame = (
        result.compute() for result in gang.distribute(*inputs, shuffle=shuffle)
    )
    assert objects.tolist() == strings.tolist() == list(text[order])
    assert empty.shape == (6, 0)
    pd.testing.assert_frame_equal(frame, table.iloc[order])


@pytest.mark.parametrize("kind", ["matrix", slow("array")])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse(gang, layout, kind):
    sparse = pytest.importorskip("scipy.sparse")
    dense = np.diag(np.arange(1.0, 11))
    matrix = getattr(sparse, f"{layout}_{kind}")(dense)
    lazy = da.from_array(dense, chunks=(4, 10)).map_blocks(type(matrix))
    x, order = gang.distribute(matrix, np.arange(10), shuffle=True)
    np.testing.assert_array_equal(x.compute().toarray(), dense[order.compute()])
    for source in (matrix, lazy):
        gang.distribute(source)
        parts = gang.run(lambda rank: sparse.vstack(rank.parts).toarray())
        np.testing.assert_array_equal(np.vstack(parts), dense)


@pytest.mark.parametrize("shuffle", [False, True])
def test_dask_sees_the_frames_as_aligned(gang, shuffle):
    table = pd.DataFrame({"a": np.arange(30)}, index=np.arange(30)[::-1] % 7)
    x, y = gang.distribute(
        dd.from_pandas(table, 4, sort=False), pd.Series(range(30)), shuffle=shuffle
    )
    both = x.assign(y=y).compute()
    assert list(both.a) == list(both.y) == list(x.compute().a)
    assert len(futures_of(x)) == x.npartitions == 6


def test_frames_with_indexes_of_their_own_keep_them(gang):
    tables = [pd.Series(range(6), index=list(labels)) for labels in ("abcdef", "uvwxyz")]
    for table, result in zip(tables, gang.distribute(*tables), strict=True):
        pd.testing.assert_series_equal(result.compute(), table)


@with_async_client(2)
async def test_asynchronous_client(client):
    frame = dd.from_pandas(pd.DataFrame({"q": np.arange(12) % 4}), 3).map_partitions(abs)
    async with reserve(2) as gang:
        _, ids = await gang.distribute(frame, frame.q, groups=frame.q, shuffle=True)
        assert list(await client.compute(await gang.group_sizes(ids))) == [3] * 4


@pytest.mark.slow
def test_arrays_under_query_planning():
    pytest.importorskip("dask.array._array_expr")
    source = """
        import dask
        dask.config.set({"array.query-planning": True})
        import dask.array as da, numpy as np, clusters, distributed, dask_gang
        with clusters.start_cluster(2) as cluster, distributed.Client(cluster):
            with dask_gang.reserve(2) as gang:
                x, y = gang.distribute(da.ones((9, 2), chunks=4), np.arange(9), shuffle=True)
                print(int(x.sum().compute()), int(y.sum().compute()))
    """
    with python(source) as process:
        assert process.stdout.readline().split() == ["18", "36"]
