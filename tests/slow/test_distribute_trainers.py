"""Classifiers and rankers after ``distribute``, against a fit on one machine."""

import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xgboost
from clusters import module_client
from sklearn.datasets import load_iris
from trainers import tracker
from xgboost.dask import DaskXGBRanker, DaskXGBRegressor

from dask_gang import reserve

client = module_client(2, processes=True)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array, torch.tensor])
def test_lightgbm_refuses_a_member_without_a_class(client, form):
    x, y = load_iris(return_X_y=True)
    y = np.array(["setosa", "versicolor", "virginica"], dtype=object)[y]
    model = lightgbm.DaskLGBMClassifier(n_estimators=20, verbose=-1)
    with reserve(2) as gang:
        with pytest.raises(ValueError, match=r"have no 'virginica'.*shuffle=True"):
            model.fit(*gang.distribute(form(x), y))
        model.fit(*gang.distribute(form(x), y, shuffle=True, seed=0))
    assert model.to_local().score(x, y) > 0.95


def priced(folder, *files):
    """CSV files, each with its own kinds. The kind alone decides the label."""
    draw = np.random.default_rng(0)
    folder.mkdir()
    for number, kinds in enumerate(files):
        table = pd.DataFrame({"kind": draw.choice(list(kinds), 300), "other": draw.random(300)})
        table["y"] = table.kind.map({"a": 0, "b": 10, "c": -10, "d": 20, "e": 5})
        table.to_csv(folder / f"{number}.csv", index=False)
    frame = dd.read_csv(f"{folder}/*.csv", dtype={"kind": "category"})
    return frame[["kind", "other"]], frame.y


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("files", [("abc", "bcd"), ("ab", "a", "cd", "de")])
def test_lightgbm_learns_categories_that_some_files_lack(client, tmp_path, files, isolation):
    (x, y), valid = priced(tmp_path / "train", *files), priced(tmp_path / "valid", "db", "d")
    model = lightgbm.DaskLGBMRegressor(n_estimators=60, min_data_per_group=5, verbose=-1)
    with reserve(2, isolation=isolation) as gang:
        x2, y2, weights = gang.distribute(x, y, y * 0 + 1)
        model.fit(x2, y2, sample_weight=weights, eval_set=[gang.distribute(*valid)])
    assert model.to_local().score(x.compute(), y.compute()) > 0.999
    assert model.evals_result_["valid_0"]["l2"][-1] < 0.01


def test_lightgbm_refuses_partitions_with_different_categories(client, tmp_path):
    with reserve(2), pytest.raises(ValueError, match=r"categories in 'kind'.*distribute"):
        lightgbm.DaskLGBMRegressor().fit(*priced(tmp_path / "train", "ab", "bc"))


def test_xgboost_learns_categories_that_some_files_lack(client, tmp_path):
    train, valid = priced(tmp_path / "train", "ab", "cd"), priced(tmp_path / "valid", "db", "d")
    model = DaskXGBRegressor(n_estimators=30, enable_categorical=True, coll_cfg=tracker())
    with reserve(2) as gang:
        model.fit(*gang.distribute(*train), eval_set=[gang.distribute(*valid, name="valid")])
    assert model.evals_result()["validation_0"]["rmse"][-1] < 0.01


def queries(groups):
    """The rows of a group lie apart, and there are too few values for the bins to differ."""
    draw = np.random.default_rng(0)
    x = pd.DataFrame(draw.integers(0, 8, (1200, 3)).astype(float), columns=list("abc"))
    return x.assign(y=((x.a + x.b) // 4).astype(int), qid=draw.integers(0, groups, 1200) * 3)


def ranked(table):
    table = table.sort_values("qid", kind="stable")
    return table[list("abc")], table.y, table.qid


@pytest.mark.parametrize("shuffle", [False, True])
def test_lightgbm_ranker_matches_one_machine(client, shuffle):
    table = queries(40)
    x, y, qid = ranked(table)
    options = {"n_estimators": 5, "num_leaves": 6, "min_child_samples": 1, "verbose": -1}
    local = lightgbm.LGBMRanker(**options).fit(x, y, group=qid.groupby(qid).size())
    frame = dd.from_pandas(table, npartitions=5)
    with reserve(2) as gang:
        ids = frame.qid
        x2, y2, q2 = gang.distribute(frame[list("abc")], frame.y, ids, groups=ids, shuffle=shuffle)
        model = lightgbm.DaskLGBMRanker(**options).fit(x2, y2, group=gang.group_sizes(q2))
    np.testing.assert_allclose(model.to_local().predict(x), local.predict(x), atol=1e-4)


@pytest.mark.parametrize(("groups", "split"), [(40, True), (5, False)])
def test_xgboost_ranker_matches_one_machine(client, groups, split):
    table = queries(groups)
    x, y, qid = ranked(table)
    options = {"n_estimators": 4, "max_depth": 3, "base_score": 0.5}
    local = xgboost.XGBRanker(**options).fit(x, y, qid=qid)
    frame = dd.from_pandas(table, npartitions=8)
    with reserve(2) as gang:
        x2, y2, q2 = gang.distribute(frame[list("abc")], frame.y, frame.qid, groups=frame.qid)
        model = DaskXGBRanker(allow_group_split=split, coll_cfg=tracker(), **options)
        model.fit(x2, y2, qid=q2)
    predicted = model.get_booster().inplace_predict(x)
    if split:
        np.testing.assert_allclose(predicted, local.predict(x), atol=1e-4)
    else:  # XGBoost sorts the rows anew, and the order within a group breaks its ties.
        assert np.corrcoef(predicted, local.predict(x))[0, 1] > 0.9


def test_ranks_get_tensors_and_equal_shares(client):
    def look(rank):
        return [(x.dtype, x.untyped_storage().nbytes() // x.element_size()) for x in rank.parts]

    values = torch.arange(11.0, requires_grad=True).bfloat16()
    with reserve(2, isolation="process", ranks_per_worker=2) as gang:
        spread = gang.distribute(values, drop_remainder=True)
        assert gang.run(look) == [[(torch.float32, 2)]] * 4
    assert spread.compute().tolist() == list(range(8))
