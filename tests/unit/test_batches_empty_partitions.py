"""Rows that appear in a partition which `Batches` has counted as empty."""

import itertools

import dask.dataframe as dd
import pytest
from batching import has_each_once, ids, joined, noted, parquet, reads, seats, table

from dask_gang import Batches


def filtered(folder, empty):
    """Six files of 50 rows. A filter drops all rows of the files in ``empty``."""
    parquet(folder)
    for index in empty:
        table(50).assign(a=-1.0).to_parquet(folder / f"{index:03}.parquet", index=False)
    frame = dd.read_parquet(folder).map_partitions(lambda part: part[part.a >= 0])
    return frame[["id", "a"]], frame.y


def fill(folder, index):
    table(50).to_parquet(folder / f"{index:03}.parquet", index=False)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("index", [0, 2, 5])
def test_rows_in_a_partition_that_was_empty_are_an_error_before_the_last_step(
    tmp_path, index, size
):
    batches = Batches(*filtered(tmp_path, [0, 2, 5]), batch_size=12, shuffle=size > 1)
    kept = [*range(50, 100), *range(150, 250)]
    assert has_each_once(joined(ids(rank, batches) for rank in seats(size)), kept)
    fill(tmp_path, index)
    for start in (0, len(batches) - 1):
        with pytest.raises(ValueError, match=f"partition {index} of .*50 rows instead of 0"):
            for rank in seats(size):  # A loop that counts its steps never asks for one more.
                list(itertools.islice(batches.of(rank, 1, start), len(batches) - start))


def test_data_that_had_no_rows_at_all(tmp_path):
    batches = Batches(*filtered(tmp_path, range(6)))
    assert ids(None, batches) == []
    fill(tmp_path, 3)
    with pytest.raises(ValueError, match=r"partition 3 of .*50 rows instead of 0"):
        ids(None, batches)


def test_a_collection_that_is_cut_at_other_rows_than_the_first(tmp_path):
    _, y = filtered(tmp_path, [5])
    X = dd.from_pandas(table(250)[["id", "a"]], npartitions=2)
    batches = Batches(X, y)
    assert has_each_once(ids(None, batches), 250)
    fill(tmp_path, 5)
    with pytest.raises(ValueError, match=r"partition 5 of argument 2 .*50 rows instead of 0"):
        ids(None, batches)


def test_a_gang_computes_each_empty_partition_once_in_an_epoch(tmp_path):
    frame = dd.from_pandas(table(), npartitions=60).map_partitions(noted, tmp_path, meta=table(0))
    frame = frame.map_partitions(lambda part: part[part.id < 60], meta=table(0))
    batches = Batches(frame[["id", "a"]], frame.y, batch_size=12)
    reads(tmp_path)
    assert has_each_once(joined(ids(rank, batches) for rank in seats(3)), 60)
    assert reads(tmp_path) == 300
