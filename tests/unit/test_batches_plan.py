"""The plan of batches, for any partitions and any gang."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dask_gang._data.batches.plan import Plan, Seat

quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)
lengths = st.lists(st.integers(0, 3) | st.integers(0, 90), min_size=1, max_size=14)
plans = st.builds(
    Plan,
    lengths,
    st.integers(1, 40),
    st.none() | st.integers(0, 2**63 - 1),
    st.booleans(),
    st.just(12) | st.integers(1, 20),
)


def parts(plan, seat, epoch=0, start=0):
    """The numbers of the rows that a rank gets in each step."""
    starts = np.cumsum([0, *plan.lengths])
    got = np.full(plan.place(plan.steps, seat), -1)
    for read in plan.reads(epoch, start, seat):
        order = plan.order(epoch, read.partition)
        order = np.arange(plan.lengths[read.partition]) if order is None else order
        first = min(passage.places()[0] for passage in read.passages)
        assert plan.place(read.step, seat) <= first < plan.place(read.step + 1, seat)
        for passage in read.passages:
            assert (got[passage.places()] == -1).all()
            got[passage.places()] = starts[read.partition] + order[passage.rows()]
    edges = [plan.place(step, seat) for step in range(start, plan.steps + 1)]
    assert (got[: edges[0]] == -1).all()
    return [got[low:high].tolist() for low, high in itertools.pairwise(edges)]


def whole(plan, size=1, epoch=0, start=0):
    ranks = [parts(plan, Seat(index, size), epoch, start) for index in range(size)]
    return [[row for part in step for row in part] for step in zip(*ranks, strict=True)]


@quick
@given(plans, st.integers(0, 5))
def test_every_row_comes_once(plan, epoch):
    steps, total = whole(plan, epoch=epoch), sum(plan.lengths)
    rows = [row for step in steps for row in step]
    assert len(set(rows)) == len(rows) == total - plan.drop_last * (total % plan.batch_size)
    assert set(rows) <= set(range(total))
    assert all(len(step) == plan.batch_size for step in steps[:-1])
    assert all(len(step) < plan.batch_size + max(plan.readers, 12) for step in steps)


@quick
@given(plans, st.integers(2, 12))
@example(Plan([5], 4), 4)
@example(Plan([0, 100, 1], 20, 0), 12)
def test_any_gang_gets_the_same_steps_and_no_rank_an_empty_one(plan, size):
    if size > plan.batch_size or (plan.steps and size > sum(plan.lengths)):
        with pytest.raises(ValueError, match=f"{size}"):
            plan.check(size)
        return
    plan.check(size)
    assert whole(plan, size) == whole(plan)
    for step in zip(*(parts(plan, Seat(i, size)) for i in range(size)), strict=True):
        assert 0 < min(map(len, step)) >= max(map(len, step)) - 1


@quick
@given(plans, st.integers(1, 5), st.floats(0, 1))
def test_start_skips_steps_and_the_partitions_that_only_they_need(plan, size, fraction):
    size = max(min(size, plan.batch_size, sum(plan.lengths)), 1)
    start, ends = int(plan.steps * fraction), np.cumsum(plan.lengths)
    assert whole(plan, size, 1, start) == whole(plan, 1, 1)[start:]
    for seat in (Seat(index, size) for index in range(size)):
        rows = [row for part in parts(plan, seat, 1, start) for row in part]
        needed = sorted(set(np.searchsorted(ends, rows, side="right")))
        assert sorted(read.partition for read in plan.reads(1, start, seat)) == needed


@quick
@given(lengths, st.integers(12, 40), st.none() | st.integers(0, 9), st.sampled_from([1, 2, 3, 4]))
def test_neighbours_share_one_partition_at_most(lengths, batch_size, seed, size):
    plan = Plan(lengths, batch_size, seed)
    reads = sum(len(plan.reads(0, 0, Seat(index, size))) for index in range(size))
    assert reads <= np.count_nonzero(lengths) + size - 1


def test_the_order_without_shuffle():
    plan = Plan([3, 3, 3, 3], 4, readers=2)
    assert whole(plan) == whole(plan, epoch=1) == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]
    assert whole(Plan([3, 0, 5], 4, readers=1), 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_checkpoint_keeps_its_meaning_in_later_releases():
    assert whole(Plan([3, 3, 3, 3], 4, seed=7), epoch=2) == [
        [2, 5, 6, 9],
        [1, 3, 8, 10],
        [0, 4, 7, 11],
    ]


def test_each_epoch_and_seed_has_its_own_order_and_drops_other_rows():
    epochs = [whole(Plan([50] * 9, 32, s, True), epoch=e) for s in (0, 1) for e in (0, 1)]
    assert len({frozenset(steps[0]) for steps in epochs}) == 4
    assert len({frozenset(row for step in steps for row in step) for steps in epochs}) == 4


@pytest.mark.parametrize("epoch", range(5))
def test_each_batch_of_sorted_data_has_its_labels_in_about_their_proportions(epoch):
    for step in whole(Plan([100] * 60, 120, 0), epoch=epoch):
        assert len({row // 100 for row in step}) >= 12
        assert 50 <= sum(row < 3000 for row in step) <= 70


@pytest.mark.parametrize("files", [20, 30, 50])
def test_no_batch_of_sorted_data_lacks_one_of_ten_labels(files):
    for step in whole(Plan([6000 // files] * files, 240, 0), epoch=files):
        assert len({row // 600 for row in step}) == 10


def test_a_gang_larger_than_the_last_batch_is_told_what_to_do():
    with pytest.raises(ValueError, match=r"last batch .*13 rows.*readers=16"):
        Plan([77], 64).check(16)
    Plan([77], 64, readers=16).check(16)
