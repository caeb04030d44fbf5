"""Rows keep their labels in ``distribute``, or it refuses. tests/slow has the random loads."""

import gc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from clusters import module_client
from distributed import wait
from loads import FEATURES, REORDERING, ROWS, SOURCES, label_of, table

from dask_gang import reserve, status, submit_gang

REMEDY = r"belong together(.|\n)*frame\.persist\(\)"


client = module_client(2)


@pytest.fixture
def gang(client):
    with reserve(2) as gang:
        yield gang


@pytest.fixture(scope="module")
def frame(client, tmp_path_factory):
    return SOURCES["parquet"](table(), 7, tmp_path_factory.mktemp("parquet"))


def paired_ids(x, y):
    ids = np.asarray(x.compute())[:, 0].astype(int)
    np.testing.assert_array_equal(y.compute(), label_of(ids))
    return list(ids)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["sort", "merge", "scramble", "drop_duplicates"])
def test_a_shared_step_runs_once_for_frames_and_arrays(gang, frame, step):
    frame = REORDERING[step](frame)
    x, y, ids = gang.distribute(frame[FEATURES].to_dask_array(), frame.y.values, frame[["id"]])
    assert isinstance(x.compute(), np.ndarray)
    assert paired_ids(x, y) == paired_ids(ids, y)
    assert sorted(paired_ids(x, y)) == list(range(ROWS))


@pytest.mark.parametrize("step", ["scramble", "sample"])
def test_a_random_step_runs_once_for_arrays_that_were_computed_further(gang, frame, step):
    frame = REORDERING[step](frame)
    paired_ids(*gang.distribute(frame[FEATURES].values * 1, (frame.y + 0).values))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["sort", "shuffle", "merge", "sample", "drop_duplicates"])
def test_what_was_planned_apart_is_refused(gang, frame, step):
    """This fails if Dask renames the functions by which we know these steps."""
    frame = REORDERING[step](frame)
    with pytest.raises(ValueError, match=REMEDY):
        gang.distribute(frame[FEATURES].values.persist(), frame.y.values.persist())
    frame = frame.persist()
    paired_ids(*gang.distribute(frame[FEATURES].values * 1, frame.y.values * 1))


@pytest.mark.parametrize("step", ["sort", "scramble"])
def test_frames_that_were_persisted_apart_or_reordered_alone_are_refused(gang, frame, step):
    moved = REORDERING[step](frame)
    x, y = moved[FEATURES].persist(), moved.y.persist()
    if x.compute().index.equals(y.compute().index):  # Two sorts can order their ties alike.
        paired_ids(*gang.distribute(x, y))
    else:
        with pytest.raises(ValueError, match=REMEDY):
            gang.distribute(x, y)
    with pytest.raises(ValueError, match=REMEDY):
        gang.distribute(moved[FEATURES], frame.y)


@pytest.mark.parametrize("fused", [False, True])
def test_arrays_that_were_persisted_from_two_runs_of_one_step_are_refused(client, gang, fused):
    def mix(block):
        return np.random.default_rng().permutation(block)

    def scramble(block):  # Its own code does not show that it is random.
        return mix(block)

    ids = np.arange(ROWS)
    whole = da.from_array(np.stack([ids, label_of(ids)], axis=1), (ROWS // 2, 2), name=False)
    whole = whole.map_blocks(scramble, dtype=whole.dtype)
    x = client.persist(whole[:, :1], optimize_graph=fused)
    wait(x)
    y = client.persist(whole[:, 1], optimize_graph=fused)
    with pytest.raises(ValueError, match=REMEDY):
        gang.distribute(x, y)
    whole.sum().compute(optimize_graph=False)  # Now neither comes from the latest run.
    with pytest.raises(ValueError, match=REMEDY):
        gang.distribute(x, y)

    # These come from one run, although it is no longer the latest.
    whole = whole.map_blocks(scramble, dtype=whole.dtype)
    x, y = dask.persist(whole[:, :1], whole[:, 1], optimize_graph=False)
    wait([x, y])
    whole.sum().compute(optimize_graph=False)
    paired_ids(*gang.distribute(x, y))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["sort", "merge"])
def test_arrays_of_columns_in_the_order_of_the_files(gang, frame, step):
    """Dask then reads just these columns, and no task selects them."""
    if step == "sort":
        frame = frame.sort_values("day")
        features = [column for column in frame.columns if column in ("id", "day")]
    else:
        days = dd.from_pandas(pd.DataFrame({"day": table().day.unique(), "w": 1}), 2)
        frame = frame[["id", "day", "y"]].merge(days, on="day", broadcast=False)
        features = ["id", "day", "w"]
    x, y = gang.distribute(frame[features].values, frame.y.values)
    assert sorted(paired_ids(x, y)) == list(range(ROWS))


@pytest.mark.slow
def test_an_index_gives_the_groups(gang, frame):
    frame = frame.set_index("day")
    paired_ids(*gang.distribute(frame[["id"]], frame.y, groups=frame.index))
    days = gang.run(lambda rank: [day for x, _ in rank.parts for day in x.index.unique()])
    assert sorted(days[0] + days[1]) == sorted(table().day.unique())


def test_an_equal_index_proves_the_order(gang, frame):
    moved = frame.assign(i=-frame.id).set_index("i")
    x, y = gang.distribute(moved[FEATURES].persist(), moved.y.persist())
    assert paired_ids(x, y) == list(range(ROWS))[::-1]


def test_other_sources_are_paired_as_they_come(gang):
    x = dd.from_pandas(table()[FEATURES][::-1], 3, sort=False).sort_values("id")
    y = dd.from_pandas(pd.Series(label_of(np.arange(ROWS)), index=np.arange(ROWS) + 5), 2)
    assert paired_ids(*gang.distribute(x, y)) == list(range(ROWS))


def test_few_columns_of_parquet_files(client, gang, frame):
    lazy = [frame[FEATURES], frame.y]
    for x, y in (lazy, client.persist(lazy)):
        assert paired_ids(*gang.distribute(x, y)) == list(range(ROWS))
    with reserve(2, data=x) as inner:
        assert sum(inner.run(lambda rank: sum(map(len, rank.parts)))) == ROWS


def test_looking_for_an_arrays_frame_reads_no_other(gang, frame, tmp_path):
    def read(part):
        (tmp_path / "read").touch()
        return part

    def arrays():
        gone = frame.sort_values("key")
        return gone[FEATURES].values, gone.y.values

    other = frame.map_partitions(read, meta=frame).sort_values("day")
    x, y = arrays()
    gc.collect()
    with pytest.raises(ValueError, match=REMEDY):
        gang.distribute(x, y)
    assert not (tmp_path / "read").exists()
    assert len(other.compute()) == ROWS
    assert (tmp_path / "read").exists()


def persisted_apart(*collections):
    results = []
    for collection in collections:
        results.append(collection.persist())
        wait(results[-1])
    return tuple(results)


FURTHER = {
    "astype": lambda x, y: (x.values.astype("float32"), y),
    "columns": lambda x, y: (x.values[:, :1] * 1, y.values),
    "astype of frames": lambda x, y: ((x.fillna(0) * 1).values, y.astype("int32").values),
    "random split": lambda *both: [
        each.values.compute_chunk_sizes()[np.random.default_rng(0).permutation(ROWS)][:200]
        for each in both
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", FURTHER)
def test_arrays_of_a_sorted_frame_may_have_further_steps(gang, frame, steps):
    frame = frame.sort_values("day")
    ids = paired_ids(*gang.distribute(*FURTHER[steps](frame[FEATURES], frame.y)))
    assert len(set(ids)) == len(ids) == (200 if steps == "random split" else ROWS)


def test_a_function_may_apply_one_mask_to_each_array(gang):
    def take(block, mask):
        return block[mask]

    whole = da.from_array(table()[["id", "y"]].to_numpy(), (ROWS // 2, 2))
    mask = da.random.default_rng(0).random(ROWS, chunks=ROWS // 2) < 0.8

    x = da.blockwise(take, "ij", whole[:, :1], "ij", mask, "i", meta=np.empty((0, 0)))
    y = da.blockwise(take, "i", whole[:, 1], "i", mask, "i", meta=np.empty(0))
    for both in ((x, y), dask.persist(x, y)):
        assert len(paired_ids(*gang.distribute(*both))) == mask.sum().compute()


@pytest.mark.parametrize("persisted", [False, True])
def test_what_is_done_to_each_collection_pairs_as_in_pandas(gang, persisted):
    def double(part):
        return part * 2

    def lagged(frame, apply):
        return apply(frame[frame.id < 200][FEATURES]), apply(frame[frame.id >= 40].y)

    frame = dd.from_pandas(table(), 4)
    frame = frame.persist() if persisted else frame
    results = gang.distribute(*lagged(frame, lambda each: each.map_partitions(double)))
    for result, expected in zip(results, lagged(table(), double), strict=True):
        np.testing.assert_array_equal(result.compute(), expected)


def test_filters_and_new_partitions_keep_the_pairs(gang):
    held = dd.from_pandas(table(), 4)
    held = held[held.a > 0.5]
    paired_ids(*gang.distribute(held.assign(i=held.y).set_index("i", sorted=True), held.y))
    paired_ids(*gang.distribute(held[FEATURES].repartition(npartitions=2).values, held.y))


def drawn(part):
    return np.random.default_rng().random(len(part))


RENUMBERING = {
    "sample": lambda part: part.sample(frac=1, ignore_index=True),
    "sort": lambda part: part.assign(a=drawn(part)).sort_values("a").reset_index(drop=True),
    "old index": lambda part: part.iloc[drawn(part).argsort()].set_axis(part.index),
    "named": lambda part: part.sample(frac=1, ignore_index=True).rename_axis("row"),
    "every other": lambda part: part.sample(frac=1, ignore_index=True)[::2],
}


@pytest.mark.parametrize("step", RENUMBERING)
def test_an_index_that_counts_rows_proves_nothing(client, step):
    moved = dd.from_pandas(table(), 2).map_partitions(RENUMBERING[step])
    with reserve(2) as gang:
        paired_ids(*gang.distribute(moved[FEATURES], moved.y))
        apart = persisted_apart(moved[FEATURES], moved.y)
        for both in (apart, (moved[FEATURES], apart[1]), (moved[FEATURES].optimize(), moved.y)):
            with pytest.raises(ValueError, match=REMEDY):
                gang.distribute(*both)
    with pytest.raises(ValueError, match=REMEDY):
        reserve(data=apart).acquire()


def test_a_delayed_loader_that_has_run_twice_is_refused(gang):
    @dask.delayed
    def load(start):
        return table()[start : start + ROWS // 2].sample(frac=1, ignore_index=True)

    frame = dd.from_delayed([load(0), load(ROWS // 2)], meta=table()[:0])
    paired_ids(*gang.distribute(frame[FEATURES], frame.y))
    with pytest.raises(ValueError, match=REMEDY):
        gang.distribute(*persisted_apart(frame[FEATURES], frame.y))


@pytest.mark.parametrize("step", ["sort", "scramble"])
def test_data_that_was_persisted_apart_is_refused(client, frame, step):
    frame = REORDERING[step](frame)
    data = persisted_apart(frame[FEATURES].values, frame.y.values)
    with pytest.raises(ValueError, match=REMEDY), reserve(data=data):
        pass
    with pytest.raises(ValueError, match=r"data\[0\] and data\[1\]"):
        submit_gang(lambda rank: None, data=data, retries=1).result()
    assert not status().holders
    frame = frame.persist()
    with reserve(data=persisted_apart(frame[FEATURES].values, frame.y.values)):
        pass


def test_the_index_of_data_shows_whether_it_is_paired(client, frame):
    moved = REORDERING["scramble"](frame)
    with pytest.raises(ValueError, match=REMEDY):
        reserve(data=persisted_apart(moved[FEATURES], moved.y)).acquire()
    moved = dd.from_pandas(table(), 2).sort_values("a")
    with reserve(data=persisted_apart(moved[FEATURES], moved.y)) as gang:
        shares = gang.run(lambda rank: [(label_of(x.id) == y).all() for x, y in rank.parts])
    assert all(map(all, shares))


def test_data_whose_partitions_are_cut_differently_is_refused(client):
    x, y = dask.persist(da.arange(10, chunks=((3, 7),)), da.arange(10, chunks=5))
    with pytest.raises(ValueError, match="partitions have different lengths"):
        reserve(data=(x, y)).acquire()


def test_ordinary_data_is_accepted(client):
    frame = dd.from_pandas(table(), 2)
    kept = frame[frame.a > 0.2]
    cleaned = kept.map_partitions(lambda part: part.fillna(0))
    with reserve(2) as gang:
        # Only the lazy frames show that these have different sources.
        other = dd.from_pandas(table(1)[::-1], 2, sort=False).sort_values("id")
        spread = gang.distribute(other[FEATURES], frame.y.rename(lambda i: i + 5))
    for data in [
        persisted_apart(kept[FEATURES].values, kept.y.values),
        persisted_apart(cleaned[FEATURES], cleaned.y),
        persisted_apart(*frame.random_split([0.8, 0.2], random_state=0)),
        persisted_apart(*(each.values for each in spread)),
    ]:
        assert sum(submit_gang(lambda rank: len(rank.parts), data=data).result()) == 2
