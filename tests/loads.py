"""Seeded loads of a table, as users write them. A row's label is a known function of its id."""

import random

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

ROWS = 240
FEATURES = ["id", "a"]


def label_of(ids):
    return ids * 7 + 3


def table(seed=0):
    draw = np.random.default_rng(seed)
    ids = np.arange(ROWS)
    unused = {name: draw.random(ROWS) for name in "uvwx"}
    days, keys = draw.integers(0, 9, ROWS), draw.integers(0, 12, ROWS)
    columns = {"id": ids, "a": draw.random(ROWS), "day": days, "key": keys, "y": label_of(ids)}
    return pd.DataFrame({**columns, **unused})


def _csv(rows, pieces, folder):
    dd.from_pandas(rows, npartitions=pieces).to_csv(f"{folder}/*.csv", index=False)
    return dd.read_csv(f"{folder}/*.csv")


def _parquet(rows, pieces, folder, index=True):
    dd.from_pandas(rows, npartitions=pieces).to_parquet(folder, write_index=index)
    return dd.read_parquet(folder)


def _numpy(rows, pieces, folder):
    array = da.from_array(rows.to_numpy(), chunks=(-(-ROWS // pieces), -1))
    frame = dd.from_dask_array(array, columns=list(rows))
    return frame.assign(**{name: frame[name].astype("int64") for name in ("id", "day", "key", "y")})


SOURCES = {
    "pandas": lambda rows, pieces, folder: dd.from_pandas(rows, npartitions=pieces),
    "numpy": _numpy,
    "csv": _csv,
    "parquet": _parquet,
    "parquet without an index": lambda *args: _parquet(*args, index=False),
}


def _merge(frame, pieces, how):
    name = f"extra{len(frame.columns)}"
    other = pd.DataFrame({"key": range(10), name: range(10)})
    if isinstance(frame, dd.DataFrame) and pieces:
        return frame.merge(dd.from_pandas(other, pieces), on="key", how=how, broadcast=False)
    return frame.merge(other, on="key", how=how)


def _partitions(frame, function):
    return frame.map_partitions(function) if isinstance(frame, dd.DataFrame) else function(frame)


def _only_dask(function):
    return lambda frame: function(frame) if isinstance(frame, dd.DataFrame) else frame


#: Each works on pandas too, which tells which rows to expect.
IN_ORDER = {
    "select": lambda frame: frame.drop(columns="x", errors="ignore"),
    "filter": lambda frame: frame[frame.a > 0.2],
    "filter by a mean": lambda frame: frame[frame.a > frame.a.mean() / 4],
    "assign": lambda frame: frame.assign(b=frame.a * 2),
    "dropna": lambda frame: frame.dropna(),
    "reset_index": lambda frame: frame.reset_index(drop=True),
    "repartition": _only_dask(lambda frame: frame.repartition(npartitions=3)),
    "clean": lambda frame: _partitions(frame, lambda part: part[part.id % 10 > 0]),
    "persist": _only_dask(lambda frame: frame.persist()),
}
REORDERING = {
    "sort": lambda frame: frame.sort_values("day"),
    "set_index": lambda frame: frame.assign(i=frame.key).set_index("i").rename_axis(index=None),
    "shuffle": _only_dask(lambda frame: frame.shuffle("key")),
    "shuffle in tasks": _only_dask(lambda frame: frame.shuffle("day", shuffle_method="tasks")),
    "lookup": lambda frame: _merge(frame, 0, "inner"),
    "merge": lambda frame: _merge(frame, 3, "left"),
    "drop_duplicates": lambda frame: frame.drop_duplicates("id"),
    "scramble": lambda frame: _partitions(frame, lambda part: part.sample(frac=1)),
    "sample": lambda frame: frame.sample(frac=1.0),
}
STEPS = {**IN_ORDER, **REORDERING}

KINDS = {
    "frame": lambda selection: selection,
    "array": lambda selection: selection.to_dask_array(),
    "array with lengths": lambda selection: selection.values.compute_chunk_sizes(),
    "computed array": lambda selection: (selection + 0).values.astype("float64"),
    "persisted frame": lambda selection: selection.persist(),
    "persisted array": lambda selection: selection.values.persist(),
}


def draw_load(seed, folder):
    """Return the names of what was drawn, the Dask frame, and the same steps' result in pandas."""
    draw = random.Random(seed)
    source, steps = draw.choice(list(SOURCES)), draw.sample(list(STEPS), draw.randint(0, 3))
    expected = table(seed)
    frame = SOURCES[source](expected, draw.randint(1, 7), folder)
    for step in steps:
        frame, expected = STEPS[step](frame), STEPS[step](expected)
    kinds = draw.choices(list(KINDS), [6, 3, 1, 1, 1, 1], k=draw.randint(2, 3))
    return (source, steps, kinds), frame, expected
