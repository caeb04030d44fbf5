"""Which member gets which partition of a gang's data."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from dask_gang._gangs.scheduler.sharing import Partition, evenly


@given(st.lists(st.tuples(st.integers(0, 99), st.sets(st.sampled_from("abc"))), max_size=12))
def test_counts_differ_by_one_at_most(drawn):
    counts = Counter(evenly([Partition(*partition) for partition in drawn], "abcd"))
    assert sum(counts[member] for member in "abcd") == len(drawn)
    assert max(counts[m] for m in "abcd") - min(counts[m] for m in "abcd") <= 1


def test_what_is_fair_already_does_not_move():
    partitions = [Partition(*pair) for pair in zip([105, 96, 104, 95], "abab", strict=True)]
    assert evenly(partitions, "ab") == list("abab")


def test_nobody_gets_only_the_empty_partitions():
    partitions = [Partition(*pair) for pair in zip([1, 1, 900, 900], "aabb", strict=True)]
    assert set(evenly(partitions, "ab")[2:]) == {"a", "b"}
