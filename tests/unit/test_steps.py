"""Which checkpoints make a step, for the ways in which ranks report and in any order of arrival."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gang import CheckpointError
from dask_gang._reports.steps import Position, Steps

#: What rank `r` does in epoch `e`: "c" is a collective, "r" a report and "g" one with a checkpoint.
#: "h" is a collective of another library, which is hidden. Beside each are the ranks that give.
LOOPS = {
    "all report, one gives": (lambda r, e: "cr" if r else "cg", {0}),
    "the last gives": (lambda r, e: "cg" if r == 2 else "cr", {2}),
    "only one reports": (lambda r, e: "c" if r else "cg", {0}),
    "all give": (lambda r, e: "cg", {0, 1, 2}),
    "all give, without collectives": (lambda r, e: "g", {0, 1, 2}),
    "all give, and one reports each batch": (lambda r, e: "cccg" if r else "crcrcg", {0, 1, 2}),
    "all give, and report in between": (lambda r, e: "crrg", {0, 1, 2}),
    "all give, and one reports before that": (lambda r, e: "cg" if r else "crg", {0, 1, 2}),
    "all give, and the last reports before that": (
        lambda r, e: "crg" if r == 2 else "cg",
        {0, 1, 2},
    ),
    "all give, and one reports before one": (
        lambda r, e: "crrg" if (r, e) == (0, 1) else "cg",
        {0, 1, 2},
    ),
    "all give, and one reports each hidden batch": (
        lambda r, e: "hhg" if r else "hrhrg",
        {0, 1, 2},
    ),
    "two give": (lambda r, e: "cr" if r == 1 else "cg", {0, 2}),
}


class Rank:
    def __init__(self, index, loop):
        self.todo = [(act, epoch) for epoch in range(3) for act in loop(index, epoch)]
        self.at = Position(0, 0, 0)
        self.entered = 0

    def act(self):
        act, epoch = self.todo.pop(0)
        self.entered += act in "ch"
        if act == "h":
            return None
        reports, collectives, earlier = self.at
        after = (reports, collectives + 1, reports), (reports + 1, collectives, earlier)
        self.at = Position(*after[act != "c"])
        return epoch if act == "g" else None


@pytest.mark.parametrize("name", LOOPS)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(random=st.randoms(use_true_random=False))
def test_every_step_is_committed_whole_and_in_order(name, random):
    loop, givers = LOOPS[name]
    ranks, steps, committed = {i: Rank(i, loop) for i in range(3)}, Steps(3), []
    everyone = list(ranks.values())
    while ranks:
        # A rank leaves a collective only when all have entered it.
        slowest = min(rank.entered for rank in everyone)
        index = random.choice([i for i, rank in ranks.items() if rank.entered == slowest])
        if not (rank := ranks[index]).todo:
            steps.returned(index, ranks.pop(index).at.reports)
        elif (epoch := rank.act()) is not None:
            steps.give(index, rank.at, epoch)
        for index in [index for index in ranks if random.random() < 0.5]:
            steps.see(index, ranks[index].at)
        committed += [step.pieces for step in steps.take_closed() if not step.is_dropped]
        assert not steps.must_retract
    assert committed == [dict.fromkeys(givers, epoch) for epoch in range(3)]


def whole(steps):
    return [step for step in steps.take_closed() if not step.is_dropped]


def test_the_first_step_waits_for_a_rank_that_has_shown_nothing():
    steps = Steps(2)
    steps.give(0, Position(1, 0, 0), "first")
    steps.see(1, Position(0, 0, 0))
    steps.presume()
    assert not whole(steps)


def test_a_rank_that_stays_silent_is_presumed_to_give_nothing_until_it_does():
    steps = Steps(2)
    for n in (1, 2):
        steps.give(0, Position(n, 0, 0), n)
        steps.presume()
    assert [(step.pieces, step.presumed) for step in whole(steps)] == [
        ({0: n}, True) for n in (1, 2)
    ]
    for n in (1, 2):
        assert steps.give(1, Position(n, 0, 0), n).is_dropped
    assert steps.must_retract
    steps.give(0, Position(3, 0, 0), 3)
    assert not whole(steps)
    steps.give(1, Position(3, 0, 0), 3)
    assert [(step.pieces, step.presumed) for step in whole(steps)] == [({0: 3, 1: 3}, False)]


def test_nothing_is_presumed_of_ranks_that_have_resumed_from_their_own():
    steps = Steps(2, is_sharded=True)
    for n in (1, 2):
        steps.give(0, Position(n, 0, 0), n)
        steps.presume()
    steps.see(1, Position(0, 5, 0))
    assert not whole(steps)


def test_ranks_that_give_in_turns_are_found_out():
    steps = Steps(2)
    steps.give(0, Position(1, 0, 0), "a")
    steps.see(1, Position(0, 1, 0))
    assert whole(steps)
    steps.give(1, Position(1, 1, 0), "b")
    assert steps.must_retract
    steps.give(0, Position(2, 2, 1), "c")
    steps.see(1, Position(1, 3, 1))
    steps.give(1, Position(2, 3, 1), "d")
    assert [step.pieces for step in whole(steps)] == [{0: "c", 1: "d"}]


def test_a_step_that_a_giver_has_left_out_is_dropped():
    steps = Steps(2)
    for rank in (0, 1):
        steps.give(rank, Position(1, 0, 0), rank)
    steps.returned(1, 1)
    steps.give(0, Position(2, 0, 0), "alone")
    assert [step.pieces for step in whole(steps)] == [{0: 0, 1: 1}]


def test_checkpoints_that_cannot_be_matched_are_refused():
    steps = Steps(2)
    steps.give(0, Position(100, 0, 0), "a")
    with pytest.raises(CheckpointError, match="report equally often"):
        steps.give(1, Position(10, 0, 0), "b")


def play(steps, *givers):
    """In each epoch both ranks pass a collective and report, and these give a checkpoint."""
    committed = []
    for n, ranks in enumerate(givers, 1):
        for rank in ranks:
            steps.give(rank, Position(n, n, n - 1), n)
        for rank in (0, 1):
            steps.see(rank, Position(n, n + 1, n))
        committed += [step.pieces for step in whole(steps)]
    return committed


@pytest.mark.parametrize("early", [0, 1])
def test_one_shard_is_not_taken_for_the_state_of_all(early):
    """As when one rank hears of a preemption a step before the other."""
    assert play(Steps(2), [0, 1], [early], [0, 1]) == [{0: 1, 1: 1}, {0: 3, 1: 3}]
    assert play(Steps(2, is_sharded=True), [early], [0, 1]) == [{0: 2, 1: 2}]


def test_a_rank_that_has_reported_holds_the_first_step_up_for_one_wait_only():
    steps = Steps(2)
    steps.give(0, Position(1, 1, 0), "a")
    steps.see(1, Position(1, 1, 0))
    assert not whole(steps)
    steps.presume()
    assert [(step.pieces, step.presumed) for step in whole(steps)] == [({0: "a"}, False)]


def test_all_may_give_right_after_the_one_that_usually_does():
    steps = Steps(2)
    play(steps, [1])
    steps.give(1, Position(2, 2, 1), "usual")
    for rank in (0, 1):
        steps.give(rank, Position(3, 2, 1), rank)
    assert [step.pieces for step in whole(steps)] == [{1: "usual"}, {0: 0, 1: 1}]


def test_one_rank_may_take_over_the_checkpoints():
    assert play(Steps(2), [0, 1], [0], [0], [0]) == [{0: 1, 1: 1}, {0: 2}, {0: 3}, {0: 4}]


def test_one_rank_may_give_the_last_checkpoint():
    steps = Steps(2)
    assert play(steps, [0, 1], [0]) == [{0: 1, 1: 1}]
    steps.returned(1, 2)
    assert [step.pieces for step in whole(steps)] == [{0: 2}]
