"""The arguments that gangs refuse."""

import dask.array as da
import pytest

from dask_gang import (
    reserve,
)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"size": 0}, ValueError, "at least 1"),
        ({"size": ["a"]}, TypeError, r"reserve\(workers="),
        ({"workers": 2}, TypeError, r"reserve\(size\)"),
        ({"workers": []}, ValueError, "empty"),
        ({"size": 2, "workers": ["a", "a"]}, ValueError, "only 1 distinct"),
        ({"strategy": "tight"}, ValueError, "pack, spread, strict_pack, strict_spread"),
        ({"resources": "GPU"}, TypeError, "'GPU': 1"),
        ({"resources": {"GPU": -1}}, ValueError, "above zero"),
        ({"timeout": -1}, ValueError, "zero or more"),
        ({"name": 3}, TypeError, "name"),
        ({"exclusive": "no"}, TypeError, "True or False"),
        ({"data": da.ones(4)}, ValueError, "persist"),
        ({"data": []}, ValueError, "empty"),
        ({"data": [1, 2]}, TypeError, "persisted collection"),
    ],
)
def test_bad_arguments_need_no_cluster(options, error, text):
    with pytest.raises(error, match=text):
        reserve(**options)
