"""Checks the rules of a job's life in every state that it can reach, without a cluster."""

import copy
from dataclasses import dataclass

import pytest

from dask_gang import (
    InfeasibleError,
    LeaseLostError,
    PreemptedError,
    StalledError,
    WaitTimeoutError,
    WorkerLostError,
)
from dask_gang._jobs.life import (
    ENDED,
    MOST_FALSE_STARTS,
    TABLE,
    JobEffect,
    JobEvent,
    JobLife,
    JobState,
    Room,
    at_checkpoint,
    event_for,
)
from dask_gang._jobs.scheduled import ScheduledJob

E, DO = JobEvent, JobEffect
#: The scheduler may hand the job its next event in the middle of these.
MAY_REENTER = {DO.REQUEST_LEASE}


@dataclass
class World:
    """A job, and what somebody who knows only its events and effects can tell about it."""

    life: JobLife
    #: What its lease is doing: None, "deferred", "queued", "held", "checking" or "running".
    lease: str | None = None
    will_submit: bool = True
    charged: int = 0
    #: How many workers it has lost since its code last began, each before it could.
    false_starts: int = 0
    outcome: JobState | None = None

    def key(self):
        life = self.life.state, self.life.failures, self.life.false_starts
        return life, self.lease, self.will_submit, self.charged, self.false_starts, self.outcome

    def step(self, event):
        before, effects = self.lease, self.life.handle(event)
        assert self.outcome is None, "something happened after its end"
        assert not MAY_REENTER & set(effects[:-1])
        if event is E.SUBMIT:
            assert self.will_submit
            self.will_submit = False
        elif event in (E.READY, E.GRANT):
            assert before == {E.READY: "deferred", E.GRANT: "queued"}[event]
            self.lease = {E.READY: "queued", E.GRANT: "held"}[event]
        elif event is E.BEGIN:
            self.false_starts = 0
        is_false_start = event is E.LOSE and before == "checking"
        self.false_starts += is_false_start
        is_free = is_false_start and self.false_starts <= MOST_FALSE_STARTS
        is_failure = event in (E.ERROR, E.STALL, E.LOSE) and not is_free
        assert (DO.CHARGE in effects) == is_failure
        for effect in effects:
            self.carry_out(effect)
        if is_failure:
            expected = JobState.FAILED if self.charged > self.life.retries else None
        else:
            ends = {E.FINISH: "DONE", E.REFUSE: "FAILED", E.CANCEL: "CANCELLED"}
            expected = JobState[ends[event]] if event in ends else None
        assert self.outcome is expected
        assert event not in (E.FINISH, E.GROW, E.STALL) or before == "running"

    def carry_out(self, effect):
        steps = {
            DO.REQUEST_LEASE: (None, "deferred"),
            DO.CHECK_DATA: ("held", "checking"),
            DO.START_RANKS: ("checking", "running"),
        }
        if effect in steps:
            assert self.lease == steps[effect][0]
            self.lease = steps[effect][1]
        elif effect is DO.END_LEASE:
            assert self.lease is not None
            self.lease = None
        elif effect is DO.CHARGE:
            self.charged += 1
        elif effect is DO.AWAIT_DRAIN:
            self.will_submit = True
        else:
            self.outcome, self.will_submit = self.life.state, False

    def check(self):
        state = self.life.state
        assert (state in ENDED) == (self.outcome is not None)
        assert self.outcome is None or self.lease is None, "it holds workers after its end"
        assert self.outcome or (self.lease is None) == self.will_submit, "it is stuck, or doubled"
        assert self.lease != "held", "it has its workers and does nothing"
        assert (state is JobState.RUNNING) == (self.lease == "running")
        assert self.charged == self.life.failures <= self.life.retries + 1


def explore(retries):
    """Try every event in every world. Return the worlds, their successors and the rows used."""
    first = World(JobLife(retries))
    worlds, successors, used = {first.key(): first}, {}, set()
    queue = [first]
    for world in queue:
        world.check()
        successors[world.key()] = set()
        for event in JobEvent:
            after = copy.deepcopy(world)
            try:
                after.step(event)
            except ValueError:
                assert after.key() == world.key(), "an illegal event changed something"
                assert event is not E.CANCEL or world.outcome or world is first
                continue
            used.add((world.life.state, event))
            successors[world.key()].add(after.key())
            if worlds.setdefault(after.key(), after) is after:
                queue.append(after)
    return worlds, successors, used


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_the_rules_hold_in_every_reachable_state(retries):
    worlds, successors, used = explore(retries)
    assert used == set(TABLE)
    assert {world.life.state for world in worlds.values()} == set(JobState)
    can_succeed = {key for key, world in worlds.items() if world.outcome is JobState.DONE}
    while more := {key for key in worlds if successors[key] & can_succeed} - can_succeed:
        can_succeed |= more
    assert can_succeed >= {key for key, world in worlds.items() if world.outcome is None}


@pytest.mark.parametrize("row", [row for row, (_, does) in TABLE.items() if does], ids=str)
def test_the_check_notices_a_missing_effect(row, monkeypatch):
    state, effects = TABLE[row]
    for dropped in effects:
        monkeypatch.setitem(TABLE, row, (state, tuple(e for e in effects if e is not dropped)))
        with pytest.raises(AssertionError):
            explore(1)


def after(life, *ends):
    """Start the job once for each of the events that end its attempts."""
    for end in ends:
        for event in (E.SUBMIT, E.READY, E.GRANT, E.BEGIN, end):
            life.handle(event)
    return life.state


def test_only_failures_use_retries():
    life = JobLife(retries=2)
    assert after(life, E.PREEMPT, E.ERROR, E.GROW, E.LOSE, *[E.PREEMPT] * 9) is JobState.RESTARTING
    assert after(life, E.STALL) is JobState.FAILED
    assert after(JobLife(retries=0), E.GROW, E.PREEMPT, E.FINISH) is JobState.DONE


@pytest.mark.parametrize(
    ("error", "event"),
    [
        (PreemptedError, E.PREEMPT),
        (StalledError, E.STALL),
        (WorkerLostError, E.LOSE),
        (LeaseLostError, E.REFUSE),
        (WaitTimeoutError, E.REFUSE),
        (InfeasibleError, E.REFUSE),
    ],
)
def test_what_the_end_of_a_lease_means(error, event):
    assert event_for(error("why")) is event


def test_giving_way_comes_before_growing():
    assert at_checkpoint(preempted=True, may_grow=True) is E.PREEMPT
    assert at_checkpoint(preempted=False, may_grow=True) is E.GROW
    assert at_checkpoint(preempted=False) is None


def test_a_job_grows_only_into_room_that_has_lasted():
    room = Room(patience=10)
    looks = [(0, 1), (9, 2), (9.5, 0), (12, 1), (21, 1), (22, 3), (23, 0)]
    assert [now for now, spare in looks if room.look(now, spare)] == [22]


def test_the_scheduler_has_a_method_for_each_effect():
    assert all(hasattr(ScheduledJob, f"_{effect.name.lower()}") for effect in JobEffect)
