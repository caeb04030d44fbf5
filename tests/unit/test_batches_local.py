"""`Batches` without a cluster, read by stand-ins for ranks."""

import gc
import threading

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from batching import has_each_once, ids, joined, noted, parquet, reads, seats, table
from clusters import until
from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

from dask_gang import Batches
from dask_gang._jobs import identity

ROWS = table()
X, Y = ROWS[["id", "a"]], ROWS.y


def columns(frame):
    return frame[["id", "a"]], frame.y


def lazy(count=7):
    return dd.from_pandas(ROWS, npartitions=count)


KINDS = {
    "frames": lambda: columns(lazy()),
    "one partition": lambda: columns(lazy(1)),
    "split": lambda: columns(lazy(1).repartition(npartitions=9)),
    "sorted": lambda: columns(lazy().sort_values("tie")),
    "sampled": lambda: columns(lazy().sample(frac=1, random_state=0)),
    "arrays of a frame": lambda: [each.values for each in columns(lazy())],
    "other chunks": lambda: (da.from_array(X.values, (40, 1)), da.from_array(Y.values, 130)),
    "uneven": lambda: (da.from_array(X.values, ((0, 1, 290, 0, 9), 2)), Y.values),
    "local": lambda: (X, Y.tolist()),
    "local sparse": lambda: (scipy.sparse.coo_array(X.values), Y),
    "lazy sparse": lambda: (
        da.from_array(X.values, 70).map_blocks(scipy.sparse.csr_matrix),
        lazy().y,
    ),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_paired_batches_at_any_size(kind, shuffle):
    batches = Batches(*KINDS[kind](), batch_size=37, shuffle=shuffle)
    steps = ids(None, batches, 1)
    assert has_each_once(steps) and len(steps) == len(batches) == 8
    assert joined(ids(rank, batches, 1, 3) for rank in seats(5)) == steps[3:]


def test_unknown_lengths_and_empty_partitions(tmp_path):
    frame = parquet(tmp_path)
    batches = Batches(*columns(frame[(frame.id < 7) | (frame.id > 248)]), batch_size=4)
    ranks = [ids(rank, batches) for rank in seats(4)]
    assert has_each_once(joined(ranks), [*range(7), *range(249, 300)])
    assert all(part for steps in ranks for part in steps)
    nothing = Batches(frame[frame.id < 0], shuffle=True)
    assert len(nothing) == 0 and not list(nothing.of(None))


def test_arrays_from_parquet_whose_files_dask_joins_apart(tmp_path):
    frame = parquet(tmp_path, files=12)
    batches = Batches(frame[["id", "a", "tie"]].values, frame.y.values, batch_size=32, shuffle=True)
    assert has_each_once(ids(None, batches))


def test_what_collections_share_is_computed_once_and_only_when_it_is_needed(tmp_path):
    frame = lazy(60).map_partitions(noted, tmp_path, meta=ROWS[:0])
    batches = Batches(*columns(frame), batch_size=12, shuffle=True)
    assert reads(tmp_path) == 300
    assert has_each_once(joined(ids(rank, batches) for rank in seats(3)))
    assert reads(tmp_path) == 300
    assert len(ids(None, batches, start=20)) == 5
    assert reads(tmp_path) == 60


def test_a_mean_is_computed_once(tmp_path):
    frame = lazy(20).map_partitions(noted, tmp_path, meta=ROWS[:0])
    batches = Batches(frame.a - frame.a.mean(), readers=1)
    reads(tmp_path)
    assert pd.concat(batches.of(None)).equals(ROWS.a - ROWS.a.mean())
    assert reads(tmp_path) == 300


def test_a_loop_that_is_left_has_not_read_far_and_ends_its_threads(tmp_path):
    batches = Batches(lazy(100).map_partitions(noted, tmp_path, meta=ROWS[:0]), batch_size=12)
    reads(tmp_path)
    assert len(next(iter(batches.of(None)))) == 12
    gc.collect()
    until(lambda: not any("batches" in thread.name for thread in threading.enumerate()))
    assert reads(tmp_path) <= 20 * 3


@pytest.mark.parametrize(
    ("rows", "change"), [(table(49), "49 rows instead of 50"), (table(50), "other values")]
)
def test_a_file_that_has_changed_is_named(tmp_path, rows, change):
    batches = Batches(*columns(parquet(tmp_path)))
    rows.to_parquet(tmp_path / "004.parquet", index=False)
    with pytest.raises(ValueError, match=rf"partition 4 of argument 1 .*{change}"):
        ids(None, batches)


def test_a_random_step_without_a_seed_is_an_error():
    batches = Batches(*columns(lazy().map_partitions(lambda part: part.sample(frac=1))))
    with pytest.raises(ValueError, match=r"partition \d .*other rows.*seed"):
        ids(None, batches)


def test_a_random_step_with_a_seed_gives_its_rows_in_every_epoch():
    batches = Batches(da.random.default_rng(0).choice(1000, 60, chunks=10))
    first, second = (np.concatenate(list(batches.of(None, epoch))) for epoch in (0, 1))
    assert (first == second).all()


def test_dropping_the_label_reads_each_file_once(tmp_path, monkeypatch):
    frame, opened = parquet(tmp_path), []
    batches = Batches(frame.drop(columns="y"), frame.y)
    read = ArrowDatasetEngine.read_partition
    monkeypatch.setattr(
        ArrowDatasetEngine, "read_partition", lambda *a, **k: opened.append(1) or read(*a, **k)
    )
    assert has_each_once(ids(None, batches)) and len(opened) == 6


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("index", ["a", "word", "day", ["tie", "id"]], ids=str)
def test_types_and_indexes_are_kept(index, shuffle):
    rows = ROWS.assign(word=ROWS.id.astype(str), day=pd.to_datetime(ROWS.id, unit="D"))
    rows = rows.set_index(index, drop=False)
    batches = Batches(rows, rows[["id", "y"]], rows.a, batch_size=30, shuffle=shuffle)
    for mixed, numbers, series in batches.of(seats(5)[2]):
        expected = rows.iloc[mixed.id.to_numpy()]
        pd.testing.assert_frame_equal(mixed, expected)
        pd.testing.assert_frame_equal(numbers, expected[["id", "y"]])
        pd.testing.assert_series_equal(series, expected.a)


@pytest.mark.parametrize("select", [lambda f: f, lambda f: f.n, lambda f: f[["n"]].values])
def test_a_missing_value_in_one_file_gives_all_batches_its_type(tmp_path, select):
    for index, (n, flag) in enumerate([(1, True), (None, None), (2, False)]):
        file = pa.table({"n": [0, n] * 10, "flag": [True, flag] * 10})
        pq.write_table(file, tmp_path / f"{index}.parquet")
    frame = dd.read_parquet(tmp_path)
    expected, batches = select(frame.compute()), Batches(select(frame), batch_size=6, readers=3)
    for batch in (batch for rank in seats(3) for batch in batches.of(rank)):
        assert pd.DataFrame(batch).dtypes.equals(pd.DataFrame(expected).dtypes)


def test_rows_that_may_not_belong_together_are_refused():
    frame = lazy()
    with pytest.raises(ValueError, match="belong together"):
        Batches(frame.sample(frac=1, random_state=0)[["id"]], frame.y)
    with pytest.raises(ValueError, match=r"same number of rows.*\[300, 299\]"):
        Batches(frame, Y[1:])


def test_a_code_means_the_same_in_every_batch_and_in_other_batches():
    def words(*each):
        frame = dd.from_pandas(pd.DataFrame({"word": np.repeat(each, 20)}), npartitions=len(each))
        return frame.astype("category")

    train = Batches(words("b", "c", "a"), batch_size=5, readers=1)
    assert {tuple(X.word.cat.categories) for X in train.of(None)} == {("b", "c", "a")}
    assert "".join(X.word.iloc[0] for X in train.of(None)) == "bbbbccccaaaa"
    (valid,) = Batches(words("a", "d"), categories=train, readers=1).of(None)
    assert valid.word.cat.codes.tolist() == [2] * 20 + [3] * 20


def test_frames_of_one_batch_have_one_index(tmp_path):
    for X, y in Batches(parquet(tmp_path), Y, batch_size=64, shuffle=True).of(None):
        assert (X.y == y).all()


def test_a_change_to_a_batch_does_not_reach_the_next_epoch():
    batches = Batches(np.ones(30), batch_size=10, readers=1)
    for batch in batches.of(None):
        batch *= 0
    assert sum(batch.sum() for batch in batches.of(None)) == 30


def test_the_weights_give_the_mean_over_all_rows():
    batches = Batches(ROWS.a, batch_size=20, shuffle=True)
    parts = [next(batches.of(rank)) for rank in seats(3)]
    losses = [part.mean() * batches.weight(r, 0) for part, r in zip(parts, seats(3), strict=True)]
    assert np.mean(losses) == pytest.approx(pd.concat(parts).mean())


def test_a_run_with_other_batches_is_another_run():
    one, other = (identity.describe(ids, [Batches(X, batch_size=n)], {}) for n in (4, 8))
    assert identity.differences(one, other) == ["the argument batches.batch_size was 4 and is 8"]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Batches(), TypeError, "at least one"),
        (lambda: Batches("rows"), TypeError, "Batches takes arrays"),
        (lambda: Batches([X, Y]), TypeError, r"Batches\(X, y\)"),
        (lambda: Batches(X, batch_size=0), ValueError, "batch_size"),
        (lambda: Batches(X, shuffle="yes"), TypeError, "shuffle"),
        (lambda: Batches(X, seed=None), TypeError, "seed"),
        (lambda: Batches(X, categories="a"), TypeError, "categories"),
        (lambda: Batches(X, batch_size=2).of(seats(3)[0]), ValueError, "batch_size is 2.*of 3"),
        (lambda: Batches(X[:2]).of(seats(3)[0]), ValueError, "2 rows"),
        (lambda: Batches(X).of(0), TypeError, "rank"),
        (lambda: Batches(X).of(None, epoch=-1), ValueError, "epoch"),
        (lambda: Batches(X).of(None, start=3), ValueError, "only 2 steps"),
        (lambda: Batches(X).weight(None, 2), ValueError, "only 2 steps"),
        (lambda: list(Batches(X)), TypeError, r"batches\.of\(rank"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
