"""A fingerprint sees every value, and nothing of the process or of the layout in memory."""

import decimal
import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from cases import slow

from dask_gang._data.fingerprints import fingerprint


def arrow(values):
    return pd.Series(pd.arrays.ArrowExtensionArray(pytest.importorskip("pyarrow").array(values)))


def objects(function):
    return lambda values: pd.Series([function(int(value)) for value in values], dtype=object)


TABLES = {
    "floats": lambda v: v / 7,
    "wide": lambda v: np.tile(v[:, None], 501).astype("uint8"),
    "three axes": lambda v: np.asfortranarray(np.stack([v] * 6, 1).reshape(-1, 2, 3)),
    "text": lambda v: v.astype(str),
    "dates": lambda v: v.astype("datetime64[s]"),
    "complex": lambda v: v * 1j,
    "records": lambda v: np.rec.fromarrays([v, v.astype("f4")]),
    "masked": lambda v: np.ma.masked_equal(v, 3),
    "frame": lambda v: pd.DataFrame({"a": 1, "b": v, "c": "x"}),
    "only the index": lambda v: pd.DataFrame(index=pd.Index(v, name="id")),
    "multiindex": lambda v: pd.Series(0, index=pd.MultiIndex.from_arrays([v, v.astype(str)])),
    "strings": lambda v: pd.Series(v).astype("string"),
    "categories": lambda v: pd.Series(v).astype(str).astype("category"),
    "nullable": lambda v: pd.Series(v, dtype="Int64").mask(v == 3),
    "zoned": lambda v: pd.Series(pd.to_datetime(v, utc=True)),
    "periods": lambda v: pd.Series(pd.to_datetime(v, unit="D")).dt.to_period("D"),
    "intervals": lambda v: pd.Series(pd.IntervalIndex.from_arrays(v, v + 1)),
    "arrow lists": lambda v: arrow([[int(each)] for each in v]),
    "lists": objects(lambda value: [value, None, str(value)]),
    "decimals": objects(decimal.Decimal),
    "instances": objects(lambda value: SimpleNamespace(words={str(value), "a"}, row=np.ones(2))),
    "sparse": lambda v: pytest.importorskip("scipy.sparse").coo_array(np.stack([v, v * 0], 1)),
    "tensor": lambda v: pytest.importorskip("torch").tensor(v.copy()).bfloat16(),
}


@pytest.mark.parametrize("any_order", [False, True])
@pytest.mark.parametrize("kind", [slow(kind) if kind == "tensor" else kind for kind in TABLES])
def test_one_value_changes_it_and_a_copy_does_not(kind, any_order):
    def of(values):
        return fingerprint([TABLES[kind](values)], any_order)

    values = np.arange(100)
    first = of(values)
    assert first is not None
    assert first == fingerprint([pickle.loads(pickle.dumps(TABLES[kind](values)))], any_order)
    assert first != of(np.where(values == 41, 42, values))
    assert (first == of(values[::-1])) is any_order


def test_rows_may_change_places_only_together():
    x, y, other = np.arange(12).reshape(6, 2), pd.Series(range(6)), np.arange(4)
    first = fingerprint([x, y, other], True)
    assert first == fingerprint([x[::-1], y[::-1].reset_index(drop=True), other], True)
    assert first != fingerprint([x[::-1], y, other], True)
    assert first != fingerprint([x[:, ::-1], y, other], True)


def test_the_columns_of_a_frame_are_told_apart():
    one, other = pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"a": [2], "b": [1]})
    assert fingerprint([one]) != fingerprint([other])


def test_objects_may_have_circles_and_need_not_be_picklable():
    circle = [np.zeros((0, 3)), np.zeros((3, 0)), np.array(1), lambda: None]
    circle.append(circle)
    assert fingerprint([circle]) is not None
    assert fingerprint([threading.Lock()]) is None


def test_other_processes_agree():
    source = """if True:
        from dask_gang._data.fingerprints import fingerprint
        print(fingerprint([{"words": set("abcdefgh")}]))
    """
    for seed in "12":
        env = {**os.environ, "PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", source], env=env)
        assert int(printed) == fingerprint([{"words": set("hgfedcba")}])
