"""What `Batches` needs of Dask's tasks to tell those that a rank can run from the others."""

import dask.array as da
import dask.dataframe as dd
import pandas as pd

from dask_gang._data._dask import frames, recipes


def test_a_p2p_step_has_a_barrier():
    array = da.ones((4, 4), chunks=(4, 1)).rechunk((1, 4), method="p2p")
    assert any(map(recipes.is_barrier, recipes.as_tasks(array.__dask_graph__()).values()))


def test_a_block_is_computed_from_the_tasks_that_it_needs():
    array = da.arange(6, chunks=2) + 1
    tasks, inputs = recipes.cull(recipes.as_tasks(array.__dask_graph__()), [(array.name, 1)])
    assert len(tasks) == 2 and not inputs
    assert recipes.compute(tasks, {}, [(array.name, 1)])[0].tolist() == [3, 4]


def test_dropping_columns_is_a_step_of_its_own():
    frame = dd.from_pandas(pd.DataFrame({"a": [1], "b": [2]})).drop(columns="a")
    assert isinstance(frame.expr, frames.Drop) and frame.expr.columns == ["b"]
