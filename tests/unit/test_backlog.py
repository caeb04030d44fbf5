"""What is held back for a peer that takes nothing in."""

import pickle

from dask_gang._channel.backlog import OUTPUT_BYTES, Backlog
from dask_gang._gangs.messages import Left, Pulse, Waiting
from dask_gang._hosting.messages import HostStopped
from dask_gang._hosting.processes.messages import Printed
from dask_gang._reports.messages import Reports


def through(backlog, messages):
    for message in messages:
        backlog.add(pickle.dumps(message), message)
    size, drained = backlog.size, list(backlog.drain())
    assert (size, backlog.size) == (sum(map(len, drained)), 0)
    return list(map(pickle.loads, drained))


def test_only_the_latest_state_of_each_subject_stays_and_keeps_its_place():
    sent = [Pulse("a", 1), Pulse("b", 1), HostStopped("c"), HostStopped("c"), Pulse("a", 2)]
    assert through(Backlog(pickle.dumps), sent) == sent[1:]


def test_a_rank_that_goes_on_leaves_its_last_state_and_what_has_broken():
    sent = [one for n in range(1, 100) for one in (Waiting("a", n, "barrier"), Left("a", n))]
    sent.insert(0, broken := Left("a", 0, broken=True))
    assert through(Backlog(pickle.dumps), sent) == [broken, *sent[-2:]]


def test_reports_with_rows_all_stay():
    rows = [Reports("id", "lease", 0, [b"row"], count, {}) for count in range(3)]
    bare = [Reports("id", "lease", 1, [], count, {}) for count in range(3)]
    assert through(Backlog(pickle.dumps), rows + bare) == [*rows, bare[-1]]


def test_output_beyond_the_budget_is_counted_for_each_printer():
    backlog = Backlog(pickle.dumps)
    filling = Printed("id", "rank 0", ["x" * OUTPUT_BYTES], False)
    more = [Printed("id", f"rank {n % 2}", ["a", "b"], False) for n in range(1000)]
    dropped_earlier = Printed("id", "rank 1", (), True, dropped=7)
    for _ in range(2):
        assert through(backlog, [filling, *more, dropped_earlier, HostStopped("id")]) == [
            filling,
            Printed("id", "rank 0", (), True, dropped=1000),
            Printed("id", "rank 1", (), True, dropped=1007),
            HostStopped("id"),
        ]
