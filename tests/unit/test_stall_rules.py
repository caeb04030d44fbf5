"""When the silence of ranks is a stall, on a virtual clock."""

from types import SimpleNamespace

import pytest

from dask_gang import StalledError
from dask_gang._gangs.messages import Stalled
from dask_gang._gangs.scheduler.pace import STARTING
from dask_gang._gangs.scheduler.stalls import StallWatch
from dask_gang._hosting.scheduler import HostingService

TIMEOUT = 20


class Ranks:
    """Stands in for a run of two ranks, and sends its watch what their workers would."""

    def __init__(self, cluster):
        self.hub, self.lease = cluster, cluster.reserve(2)
        self.running = {index: SimpleNamespace(moving=False) for index in range(2)}
        self.meeting, self.lacks_inputs = set(), False
        #: How many collectives each rank has entered. It is None for one that is still starting.
        self.entered = {0: 0, 1: 0}
        self.frozen, self.storing = set(), set()
        self.watch = StallWatch(self, 0, TIMEOUT)

    def waits_for_inputs(self):
        return self.lacks_inputs

    def named(self, indexes):
        return f"ranks {list(indexes)}"

    def describe(self):
        return "in a collective"

    def report(self, index):
        activity = self.watch.activity
        activity.note_report(index, activity.counts.get(index, 0) + 1, {})

    def run_for(self, seconds):
        """Return the ranks that have been found to stall."""
        for _ in range(seconds):
            for index in self.running.keys() - self.frozen:
                self.watch.pulse(index, self.entered[index], index in self.storing)
            self.hub.advance(1)
        return [index for told in self.hub.told(self.lease, Stalled) for index in told.ranks]


@pytest.fixture
def ranks(simulate, monkeypatch):
    async def stack_of(service, host):
        return "  the stack\n"

    monkeypatch.setattr(HostingService, "stack_of", stack_of)
    return Ranks(simulate(2))


@pytest.mark.parametrize("sign", ["collective", "report"])
def test_activity_is_no_stall_and_the_silence_after_it_is(ranks, sign):
    for _ in range(5):
        assert not ranks.run_for(TIMEOUT - 2)
        for index in ranks.running:
            if sign == "report":
                ranks.report(index)
            else:
                ranks.entered[index] += 1
    assert not ranks.run_for(TIMEOUT - 1)
    assert ranks.run_for(2) == [0, 1]
    with pytest.raises(StalledError, match=rf"(?s) {TIMEOUT} s .*stall_timeout.*the stack"):
        ranks.hub.raise_ending(ranks.lease)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_rank_that_waits_in_a_collective_is_silent_only_if_frozen(ranks, is_frozen):
    ranks.meeting = {0}
    ranks.run_for(1)
    ranks.frozen = {0} if is_frozen else set()
    for _ in range(TIMEOUT + 2):
        ranks.report(1)
        stalled = ranks.run_for(1)
    assert stalled == [0] * is_frozen


def test_a_slow_start_is_no_stall_even_for_the_peers(ranks):
    ranks.entered[0] = None
    assert not ranks.run_for(STARTING)
    ranks.entered[0] = 0
    assert not ranks.run_for(TIMEOUT - 1)
    assert ranks.run_for(2) == [0, 1]


@pytest.mark.parametrize("wait", ["store", "owner", "transfer", "inputs"])
def test_a_wait_for_somebody_else_is_no_stall(ranks, wait):
    def set_waiting(is_waiting):
        ranks.storing = {0} if is_waiting and wait == "store" else set()
        ranks.watch.activity.asking = (
            {0: ["a checkpoint"]} if is_waiting and wait == "owner" else {}
        )
        ranks.running[0].moving = is_waiting and wait == "transfer"
        ranks.lacks_inputs = is_waiting and wait == "inputs"

    set_waiting(True)
    assert not ranks.run_for(10 * TIMEOUT)
    set_waiting(False)
    assert not ranks.run_for(TIMEOUT - 2)
    assert ranks.run_for(4) == [0, 1]


def test_a_rank_that_checkpoints_all_the_time_hides_no_stall(ranks):
    ranks.storing = {0}
    for _ in range(TIMEOUT):
        ranks.report(0)
        stalled = ranks.run_for(2)
    assert stalled == [1]
