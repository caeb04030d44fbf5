"""The categories of all partitions, from those of each."""

import pandas as pd
import pytest

from dask_gang._data.categories import recode, unite


def united(*partitions, ordered=False):
    each = [{"kind": pd.CategoricalDtype(list(part), ordered)} for part in partitions]
    return "".join(unite(*each)["kind"].categories)


def test_unordered_ones_come_as_they_appear():
    assert united("", "bd", "ab", "c") == "bdac"
    assert united("", "") == ""


def test_ordered_ones_keep_the_order_of_every_partition():
    assert united("bd", "ac", ordered=True) == "abcd"
    assert united("lh", "lmh", "m", ordered=True) == "lmh"
    for partitions in (("lh", "mh"), ("ab", "ba")):
        with pytest.raises(ValueError, match=r"order .*categories .*'kind'"):
            united(*partitions, ordered=True)


def test_numbers_and_text_do_not_mix():
    with pytest.raises(TypeError, match="numbers in some partitions"):
        united([1, 2], ["1", "x"])


def test_recoding_changes_the_codes_of_a_copy():
    frame = pd.DataFrame({"kind": pd.Categorical(["a", "b"]), "other": 1}, index=[4, 4])
    recoded = recode(frame, {"kind": pd.CategoricalDtype(["b", "a"])})
    assert list(recoded.kind) == ["a", "b"]
    assert (list(recoded.kind.cat.codes), list(frame.kind.cat.codes)) == ([1, 0], [0, 1])
