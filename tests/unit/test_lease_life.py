"""Checks the rules of a lease's life in every state that it can reach on two workers."""

import copy
from dataclasses import dataclass, field, replace

import pytest

from dask_gang._leases.life import TABLE, Effect, Event, Life, State
from dask_gang._leases.scheduler import LeaseService

WORKERS = ("a", "b")
PLAIN = [event for event in Event if event not in (Event.OCCUPY, Event.VACATE)]
STEPS = [(event, None) for event in PLAIN]
STEPS += [(event, worker) for event in (Event.OCCUPY, Event.VACATE) for worker in WORKERS]
ENDINGS = {Event.RELEASE, Event.ABORT, Event.REVOKE}
#: These may happen any number of times. Every other effect may happen once.
REPEATABLE = {Effect.START_TTL, Effect.FREE_IDLE_NAMES, Effect.GIVE_NOTICE, Effect.WITHDRAW_NOTICE}


@dataclass
class World:
    """A lease, and what somebody who knows only its events and effects can tell about it."""

    life: Life = field(default_factory=Life)
    events: frozenset = frozenset()
    effects: frozenset = frozenset()
    names: frozenset = frozenset()
    busy: frozenset = frozenset()
    #: Whether it has been preempted and not spared since, and whether its owner thinks so.
    preempted: bool = False
    told: bool = False

    def key(self):
        life = self.life.state, self.life.aborted, frozenset(self.life.occupants)
        return life, self.events, self.effects, self.names, self.busy, self.preempted, self.told

    def copy(self):
        """Only the life can change in place, and `copy.deepcopy` would take most of the time."""
        life = copy.copy(self.life)
        life.occupants = {worker: dict(tickets) for worker, tickets in life.occupants.items()}
        return replace(self, life=life)

    def step(self, event, worker):
        if event is Event.OCCUPY:
            effects = self.life.occupy(worker, "ticket", "a rank")
            self.busy |= {worker}
        elif event is Event.VACATE:
            effects = self.life.vacate(worker)
            self.busy -= {worker}
        else:
            effects = self.life.handle(event)
        assert not (event in ENDINGS and self.events & ENDINGS), "it ended twice"
        self.events |= {event}
        if event is Event.GRANT:
            self.names = frozenset(WORKERS)
        if event in (Event.PREEMPT, Event.SPARE):
            self.preempted = event is Event.PREEMPT
        for effect in effects:
            assert Effect.FREE not in self.effects, "something happened after it was freed"
            assert effect in REPEATABLE or effect not in self.effects, f"{effect} came twice"
            self.effects |= {effect}
            if effect is Effect.FREE_IDLE_NAMES:
                self.names &= self.busy
            elif effect in (Effect.GIVE_NOTICE, Effect.WITHDRAW_NOTICE):
                self.told = effect is Effect.GIVE_NOTICE
            elif effect is Effect.FREE:
                self.names = frozenset()

    def check(self):
        did, state = self.effects.__contains__, self.life.state
        ended, granted = bool(self.events & ENDINGS), Event.GRANT in self.events
        aborted = bool(self.events & {Event.ABORT, Event.REVOKE})
        settled = Event.SETTLE in self.events
        assert self.busy <= self.names, "a worker was handed on while code ran on it"
        assert not settled or self.names == self.busy, "an idle worker is held"
        assert self.life.aborted == aborted
        assert did(Effect.ANNOUNCE_ASSIGNMENT) == (Event.ASSIGN in self.events)
        assert did(Effect.ANNOUNCE_GRANT) == granted
        assert self.told == self.preempted
        assert (state is State.YIELDING) == (self.preempted and not ended)
        assert did(Effect.DETACH) == did(Effect.ANNOUNCE_END) == ended
        assert did(Effect.TELL_OWNER) == (Event.REVOKE in self.events)
        assert did(Effect.ABORT_INNER) == (granted and aborted)
        assert did(Effect.SETTLE) == (granted and ended)
        assert did(Effect.FREE) == (state is State.FREED)
        assert did(Effect.FREE) == (ended and not self.busy and (settled or not granted))
        assert aborted or not did(Effect.START_GRACE)
        assert did(Effect.START_GRACE) or not (aborted and settled and self.busy)
        assert did(Effect.RECOVER) == (Event.GRACE_OVER in self.events)
        assert did(Effect.START_GRACE) or not did(Effect.RECOVER)


def explore():
    """Try every step in every world. Return the worlds, their successors and the rows used."""
    worlds, successors, used = {World().key(): World()}, {}, set()
    queue = list(worlds.values())
    for world in queue:
        world.check()
        successors[world.key()] = set()
        for event, worker in STEPS:
            after = world.copy()
            try:
                after.step(event, worker)
            except ValueError:
                assert after.key() == world.key(), "an illegal event changed something"
                continue
            used.add((world.life.state, event))
            successors[world.key()].add(after.key())
            if worlds.setdefault(after.key(), after) is after:
                queue.append(after)
    return worlds, successors, used


def test_the_rules_hold_in_every_reachable_state():
    worlds, _, used = explore()
    assert used == set(TABLE)
    assert {world.life.state for world in worlds.values()} == set(State)


def test_every_lease_can_be_freed():
    worlds, successors, _ = explore()
    free = {key for key, world in worlds.items() if world.life.state is State.FREED}
    while more := {key for key in worlds if successors[key] & free} - free:
        free |= more
    assert free == set(worlds)


@pytest.mark.parametrize(
    "row", [row for row, (_, does) in TABLE.items() if set(does) - {Effect.START_TTL}], ids=str
)
def test_the_check_notices_a_missing_effect(row, monkeypatch):
    state, effects = TABLE[row]
    for dropped in set(effects) - {Effect.START_TTL}:
        monkeypatch.setitem(TABLE, row, (state, tuple(e for e in effects if e is not dropped)))
        with pytest.raises(AssertionError):
            explore()


def test_a_grant_and_each_renewal_start_the_ttl():
    life = Life()
    assert Effect.START_TTL in life.handle(Event.GRANT)
    assert life.handle(Event.RENEW) == (Effect.START_TTL,)


def test_an_illegal_event_is_named():
    with pytest.raises(ValueError, match="WAITING cannot take RENEW"):
        Life().handle(Event.RENEW)


def test_the_service_has_a_method_for_each_effect():
    assert all(hasattr(LeaseService, f"_{effect.name.lower()}") for effect in Effect)
