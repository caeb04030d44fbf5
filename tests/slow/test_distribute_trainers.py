"""Classifiers and rankers after ``distribute``, against a fit on one machine."""

import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xgboost
from clusters import start_cluster
from distributed import Client
from sklearn.datasets import load_iris
from trainers import tracker
from xgboost.dask import DaskXGBRanker

from dask_gang import reserve


@pytest.fixture(scope="module")
def client():
    with start_cluster(2, processes=True) as cluster, Client(cluster) as client:
        yield client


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
