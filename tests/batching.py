"""What the tests of `Batches` share."""

from pathlib import Path
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd


def table(rows=300):
    ids = np.arange(rows)
    return pd.DataFrame({"id": ids, "a": ids / 2, "tie": ids % 3, "y": ids * 10})


def parquet(folder, rows=300, files=6):
    for index, ids in enumerate(np.array_split(np.arange(rows), files)):
        table(rows).iloc[ids].to_parquet(Path(folder, f"{index:03}.parquet"), index=False)
    return dd.read_parquet(folder)


def first_column(batch):
    batch = batch.toarray() if hasattr(batch, "toarray") else np.asarray(batch)
    return batch.reshape(len(batch), -1)[:, 0].astype(int).tolist()


def ids(rank, batches, epoch=0, start=0):
    """The ids in each of a rank's batches. It checks that each label is that of its row."""
    steps = []
    for X, y in batches.of(rank, epoch, start):
        steps.append(first_column(X))
        assert first_column(y) == [10 * id for id in steps[-1]]
    return steps


def joined(ranks):
    return [[id for part in step for id in part] for step in zip(*ranks, strict=True)]


def seats(size):
    return [SimpleNamespace(index=index, size=size) for index in range(size)]


def has_each_once(steps, rows=300):
    expected = range(rows) if isinstance(rows, int) else rows
    return sorted(id for step in steps for id in step) == list(expected)


def noted(part, folder):
    """Leaves a line for each reading of a partition."""
    with open(Path(folder, "reads"), "a") as file:
        file.write(f"{len(part)}\n")
    return part


def reads(folder):
    """How many rows were read since the last call."""
    path = Path(folder, "reads")
    count = sum(map(int, path.read_text().split())) if path.exists() else 0
    path.write_text("")
    return count
