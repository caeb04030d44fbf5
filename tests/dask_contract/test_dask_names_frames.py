"""Each test fails when Dask moves a private name that ``distribute`` uses, or changes its meaning.

They cover frames.py, conversions.py and graphs.py in dask_gang/_data/_dask, and the names of the
functions by which dask_gang/_data/lineage.py knows Dask's steps.
"""

import inspect
from functools import cached_property

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from clusters import start_cluster
from dask.dataframe.dask_expr._expr import Expr
from distributed import Client, futures_of

from dask_gang._data._dask import conversions, frames, graphs
from dask_gang._data.lineage import HARMLESS, Effect, effects_of

TABLE = pd.DataFrame({"a": range(12), "b": [2, 0, 1] * 4, "c": 0.5, "y": range(12)})


@pytest.fixture(scope="module")
def client():
    with start_cluster(1) as cluster, Client(cluster) as client, frames.divisions_unlocked():
        yield client


@pytest.fixture(scope="module")
def files(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(TABLE, 4).to_parquet(folder)
    return dd.read_parquet(folder)


def effects(array):
    (base,) = graphs.bases(array)
    return {effect for task in base.samples() for effect in effects_of(task)}


def test_frames_of_futures_with_one_alignment_are_not_shuffled_together(client):
    def held(part, alignment):
        return frames.from_futures(client.scatter([part[:6], part[6:]]), part[:0], alignment)

    table = TABLE[::-1]
    x, y = held(table[["a"]], "same"), held(table["y"], "same")
    pd.testing.assert_frame_equal(x.assign(y=y).compute(), table[["a", "y"]])
    assert effects(x.assign(y=y).values) <= HARMLESS
    assert not effects(x.assign(y=held(table["y"], "other")).values) <= HARMLESS


def test_only_a_shared_step_that_may_vary_is_started_with_the_columns_in_use(client, files):
    started = []

    def start(plan):
        started.append(list(plan.columns))
        return client.get(plan.__dask_graph__(), plan.__dask_keys__(), sync=False)

    kept = files[files.a > 1]
    x, y = frames.plan_together([kept[["a"]], kept.y], start)
    assert not started and x.npartitions == y.npartitions == 4
    moved = files.sort_values("b")
    x, y = frames.plan_together([moved[["a"]], moved.y], start)
    assert started == [["a", "y"]]
    assert x.compute()["a"].tolist() == y.compute().tolist()


def test_a_persisted_frame_gets_the_number_of_its_futures(client, files):
    persisted = client.persist(files[["a"]])
    (plan,) = frames.plan_together([persisted], None)
    assert plan.npartitions == len(futures_of(persisted))


def test_origins_do_not_depend_on_the_columns(files, tmp_path):
    TABLE.to_csv(tmp_path / "table.csv")
    sources = [files, dd.read_csv(tmp_path / "table.csv"), dd.from_pandas(TABLE, 2)]
    for frame in sources:
        assert frames.origins(frame[["a"]]) == frames.origins(frame.y)
    assert len({frames.origins(frame) for frame in sources}) == 3
    assert frames.origins(files.persist()) is None


def test_divisions_are_a_cached_property():
    assert isinstance(inspect.getattr_static(Expr, "divisions"), cached_property)


@pytest.mark.parametrize(
    "select", [lambda f: f[["a", "c"]], lambda f: f.y, lambda f: f[["a", "c"]].astype("f4") / 2]
)
def test_the_frame_of_an_array_is_found_among_those_that_are_alive(files, select):
    frame = files.sort_values("b")
    (found,) = conversions.frames_of(graphs.bases(select(frame).values * 2), {}, [])
    assert found.values.name == select(frame).values.name


STEPS = [
    (Effect.SORT, lambda f: f.sort_values("b")),
    (Effect.SHUFFLE, lambda f: f.shuffle("b")),
    (Effect.MERGE, lambda f: f.merge(dd.from_pandas(TABLE, 3), on="a", how="outer")),
    (Effect.LOOKUP, lambda f: f.merge(TABLE, on="a")),
    (Effect.SAMPLE, lambda f: f.sample(frac=0.5)),
    (Effect.SAMPLE, lambda f: f.random_split([0.5, 0.5])[0]),
    (Effect.DEDUPLICATION, lambda f: f.drop_duplicates("a")),
    (Effect.NEW_INDEX, lambda f: f.reset_index(drop=True)),
]


@pytest.mark.parametrize(("effect", "step"), STEPS)
def test_steps_are_known_by_their_functions(files, effect, step):
    assert effect in effects(step(files).values) - effects(files.values)


def test_a_step_that_is_fused_into_two_arrays_runs_once():
    calls = []

    def note(part):
        calls.append(len(part))
        return part

    frame = dd.from_pandas(TABLE, 2).map_partitions(note, meta=TABLE)
    arrays = [frame[["a"]].values, frame.y.values]
    each = [array.__dask_graph__() for array in arrays]
    keys = [array.__dask_keys__() for array in arrays]
    assert all(map(graphs.has_fused_tasks, each))
    dask.get(dict(graphs.merge(each, keys)), keys)
    assert calls == [6, 6]


def test_an_array_can_be_computed_from_other_blocks():
    array = dd.from_pandas(TABLE, 2)[["a", "b"]].values
    array = (array - array.min(axis=0) + da.ones(2))[:, 0]
    (base,) = (base for base in graphs.bases(array) if base.name.startswith("values"))
    graph, (keys,) = graphs.rebase([array], dict.fromkeys(base.blocks(), (np.eye, 2)))
    assert not set(keys) & set(array.__dask_keys__())
    assert np.concatenate(dask.get(graph, keys)).tolist() == [2, 1, 2, 1]
