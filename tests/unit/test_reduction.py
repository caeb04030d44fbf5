"""What allreduce makes of the ranks' values."""

import itertools
from array import array
from collections import Counter, deque, namedtuple

import numpy as np
import pandas as pd
import pytest

from dask_gang._gangs.worker.reduction import OPS, combine

COLUMNS = [
    [1.0, float("nan"), 3.0],
    [True, True, False],
    [True, 2, 0.5],
    [np.True_, np.True_, True],
    [np.float32("nan"), 1.0, 2],
    [np.uint8(200)] * 3,
    [np.array([True, False]), np.array([True, True]), np.array([True, False])],
    [np.array([1.0, np.nan]), np.array([2, 3]), np.array([True, False])],
]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("column", COLUMNS, ids=str)
def test_agrees_with_numpy_whichever_rank_has_which_value(op, column):
    expected = getattr(np, op)(column, axis=0)
    for values in itertools.permutations(column):
        np.testing.assert_allclose(combine(values, op), expected)
        nested = combine([{"a": [value, (value,)]} for value in values], op)
        np.testing.assert_allclose([nested["a"][0], nested["a"][1][0]], [expected] * 2)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["Int32", "UInt8", "int8[pyarrow]"])
def test_a_missing_integer_stays_missing(op, dtype):
    values = [pd.Series([100, None, 1], dtype=dtype), pd.Series([100, 1, None], dtype=dtype)]
    frames = [value.to_frame("a") for value in values]
    for result in (combine(values, op), combine(frames, op)["a"]):
        assert result[0] == getattr(np, op)([100, 100])
        assert result.isna().tolist() == [False, True, True]
    assert combine([1, pd.NA], op) is pd.NA


def test_other_sequences_are_not_joined():
    assert combine([deque([1, 2]), deque([3, 4])], "sum") == [4, 6]
    assert combine([array("d", [1, 4]), array("d", [2, 3])], "max") == [2, 4]


def test_nests_keep_their_types():
    Pair = namedtuple("Pair", "loss count")
    assert combine([[1.0, 10], [2.0, 10]], "sum") == [3.0, 20]
    assert combine([(1, 2), (3, 4)], "mean") == (2, 3)
    assert combine([Pair(1, 2), Pair(3, 4)], "max").count == 4
    assert combine([{"a": 1, "b": 2}, {"b": 3, "a": 4}], "sum") == {"a": 5, "b": 5}
    assert combine([Counter("aab"), Counter("bc")], "sum") == Counter("aabbc")
    assert combine([[1, 2], np.array([3, 4])], "sum").tolist() == [4, 6]
    flags = pd.DataFrame({"a": [True, False]})
    assert combine([flags, flags], "sum")["a"].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([np.ones(3), np.ones(1)], r"rank 0 .*\(3,\).* rank 1 .*\(1,\)"),
        ([0, np.ones((2, 1)), np.ones((1, 2))], "rank 1 has .* rank 2 has"),
        ([[1, 2], [1]], "length 2 .*rank 1 .*length 1"),
        ([1, 1, [1]], "one int .*rank 2 .*list"),
        ([[1], np.ones(2)], "same shape"),
        ([1, 1, {"a": 1}], "rank 2 has a dict"),
        ([{"a": [[1]]}, {"a": [[1, 2]]}], r"at \['a'\]\[0\]"),
        ([{"a": 1}, {"a": 1, "b": 2}], "same keys.*'b'"),
        ([pd.Series({"a": 1}), pd.Series({"b": 1})], "same labels"),
    ],
)
def test_shapes_that_differ_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        combine(values, "sum")
