"""The gate at which a fit's ranks stop, and the rules that combine their metrics."""

import math

import pytest

from dask_gang._reports.scores import combine
from dask_gang._trainers.stopping import RoundGate


def test_a_rank_that_is_behind_catches_up_and_then_stops(threads):
    ahead, behind = RoundGate(), RoundGate()
    assert ahead.begin_round() and ahead.begin_round() and behind.begin_round()
    rounds = max(ahead.hold(), behind.hold())
    waits = [threads.submit(gate.begin_round) for gate in (ahead, behind)]
    assert (ahead.hold(), behind.hold()) == (2, 1)
    for gate in (ahead, behind):
        gate.end_after(rounds)
    assert [wait.result() for wait in waits] == [False, True]
    assert not behind.begin_round()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("mean", {"m": 2.5}),
        ("root of mean", {"m": math.sqrt(7)}),
        ("sum", {"m": 4}),
        ("unknown", {"m-worker-mean": 2}),
    ],
)
def test_workers_without_rows_or_weight_do_not_count(rule, expected):
    workers = [[("m", rule, 1, 10)], [], [("m", rule, math.nan, 0)], [("m", rule, 3, 30)]]
    assert combine(workers) == pytest.approx(expected)
    assert combine(workers[1:]) == {"m": 3}
