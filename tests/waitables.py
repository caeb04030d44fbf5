"""Futures, collections and workers for the tests of readiness and of `schedule`."""

import concurrent.futures

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import pandas as pd
from clusters import PATIENCE
from distributed import Event


def gated(value=None, name="gate"):
    Event(name).wait()
    return value


def finished(value=None):
    future = concurrent.futures.Future()
    future.set_result(value)
    return future


def lazy_frame():
    return dd.from_pandas(pd.DataFrame({"a": range(4)}), npartitions=2)


LAZY = {
    "array": lambda: da.ones(4, chunks=2).map_blocks(gated, dtype=float, meta=da.ones(0)._meta),
    "bag": lambda: db.range(4, 2).map(gated),
    "delayed": lambda: dask.delayed(gated)(1),
    "frame": lambda: lazy_frame().map_partitions(gated, meta={"a": int}),
    "scalar": lambda: lazy_frame().map_partitions(gated, meta={"a": int}).a.sum(),
}


def results(futures):
    return [future.result(PATIENCE) for future in futures]


class Echo:
    def take(self, item):
        return finished(item)

    def double(self, item):
        return 2 * item
