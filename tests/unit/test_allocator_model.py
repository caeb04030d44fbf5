"""The allocator against a naive one, on seeded random sequences of events."""

import itertools

import pytest
from allocator_checks import validate
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from naive_allocator import NaiveAllocator

from dask_gang._leases.allocator import Allocator, Granted

NAMES = "abcde"
GROUPS = ("g", "h")
names = st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True)
index = st.integers(0, 30)


def pick(items, index):
    return items[index % len(items)] if items else None


class Flat(RuleBasedStateMachine):
    """Requests without parents, for which the rules fix the order of every grant."""

    ordered = True

    @initialize(max_overtakes=st.sampled_from([0, 1, 2]))
    def start(self, max_overtakes):
        self.real = Allocator(max_overtakes)
        self.naive = NaiveAllocator(max_overtakes)
        self.ids = (f"r{i}" for i in itertools.count())
        self.token = 0
        for group in GROUPS:
            self.change_group(group, list("abc"))

    def holders(self):
        return [id for id, entry in self.naive.entries.items() if entry.held is not None]

    def ask(self, names, count, group=None, priority=0, parent=None, lends=False):
        id = next(self.ids)
        self.naive.add(id, names, count, group, priority, parent, lends)
        self.follow(
            self.real.request(
                id, names, count, group=group, priority=priority, parent=parent, lends=lends
            )
        )

    def follow(self, decisions):
        """Check each decision against the rules, and make it in the naive allocator too."""
        for decision in decisions:
            entry = self.naive.entries[decision.id]
            if isinstance(decision, Granted):
                assert len(set(decision.names)) == entry.count
                assert set(decision.names) <= set(self.naive.available(entry))
                assert not self.ordered or entry is self.naive.grantable()[0]
                assert decision.token > self.token
                self.token = decision.token
                self.naive.grant(entry, decision.names)
            else:
                assert entry in self.naive.stuck()
                self.check_cycle(decision.cycle)
                self.naive.remove(decision.id)

    def check_cycle(self, cycle):
        entries = self.naive.entries
        for (waiter, name, holder), after in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            assert self.naive.holders(self.naive.copy(entries[waiter], name)) == [entries[holder]]
            assert entries[holder] in self.naive.ancestors(entries[after[0]])

    @rule(names=names, spare=st.sampled_from([0, 0, 1, 2]), priority=st.sampled_from([0, 0, 0, 1]))
    def request(self, names, spare, priority):
        self.ask(names, max(1, len(names) - spare), priority=priority)

    @rule(group=st.sampled_from(GROUPS), count=st.integers(1, 4))
    def request_from_group(self, group, count):
        self.ask([], count, group, lends=True)

    @rule(group=st.sampled_from(GROUPS), names=names)
    def change_group(self, group, names):
        self.naive.groups[group] = names
        self.follow(self.real.set_group(group, names))

    @precondition(lambda self: self.naive.entries)
    @rule(index=index, holder=st.booleans())
    def release(self, index, holder):
        id = pick((holder and self.holders()) or list(self.naive.entries), index)
        self.naive.remove(id)
        self.follow(self.real.release(id))

    @precondition(lambda self: self.holders())
    @rule(index=index)
    def shrink(self, index):
        entry = self.naive.entries[pick(self.holders(), index)]
        names, entry.held = entry.held[:1], entry.held[1:]
        self.follow(self.real.shrink(entry.id, names))

    @invariant()
    def books_add_up(self):
        validate(self.real)
        for id, entry in self.naive.entries.items():
            assert set(self.real.held(id)) == set(entry.held or ())

    @invariant()
    def no_name_has_two_holders(self):
        for entry in self.naive.entries.values():
            for name in entry.held or ():
                assert self.naive.holders(self.naive.copy(entry, name)) == [entry]

    @invariant()
    def nobody_waits_needlessly_or_for_ever(self):
        assert not self.naive.grantable()
        assert not self.naive.stuck()

    @invariant()
    def overtaking_is_bounded(self):
        assert all(e.passes <= self.naive.max_overtakes for e in self.naive.entries.values())

    def teardown(self):
        if not hasattr(self, "real"):
            return
        while self.real.requests:
            self.real.release(next(iter(self.real.requests)))
        for group in GROUPS:
            self.real.drop_group(group)
        left = {name: v for name, v in vars(self.real).items() if isinstance(v, dict | list | set)}
        assert not any(left.values()), left


class Nested(Flat):
    """With children and lenders. A child's right to pass can arise halfway through an event."""

    ordered = False

    @precondition(lambda self: self.holders())
    @rule(index=index, names=names, spare=st.sampled_from([0, 0, 1, 3]), lends=st.booleans())
    def request_as_child(self, index, names, spare, lends):
        names = names[: 1 + index % 3]
        self.ask(names, max(1, len(names) - spare), parent=pick(self.holders(), index), lends=lends)

    @precondition(lambda self: self.holders())
    @rule(index=index, group=st.sampled_from(GROUPS), count=st.integers(1, 3))
    def request_from_group_as_child(self, index, group, count):
        parent = self.naive.entries[pick(self.holders(), index)]
        if not any(entry.lends for entry in [parent, *self.naive.ancestors(parent)]):
            self.ask([], count, group, parent=parent.id)

    @precondition(lambda self: self.holders())
    @rule(index=index, name=st.sampled_from(NAMES))
    def request_one_as_child(self, index, name):
        self.ask([name], 1, parent=pick(self.holders(), index))


@pytest.mark.parametrize("machine", [Flat, Nested])
@pytest.mark.parametrize("number", [1, 2])
def test_allocator_follows_the_rules(machine, number):
    run_state_machine_as_test(
        seed(number)(lambda: machine()),
        settings=settings(
            max_examples=150,
            stateful_step_count=50,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
