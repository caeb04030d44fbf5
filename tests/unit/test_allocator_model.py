"""The allocator against a naive one, on seeded random sequences of events."""

import itertools
import math
import random
from collections import Counter

import pytest
from allocator_checks import validate
from cases import slow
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

from dask_gang._leases.allocator import (
    Allocator,
    Deadlocked,
    Fairness,
    Granted,
    Preempted,
    books,
    shares,
)

NAMES = "abcde"
CAPACITY = {"threads": 4, "GPU": 2}
#: What the waiters of each group use. Floats hold all sums of these amounts exactly.
USES = {
    "g": None,
    "h": None,
    "thread": {"threads": 1},
    "device": {"threads": 2, "GPU": 1},
    "fraction": {"GPU": 0.75},
}
GROUPS = ("g", "h")
WEIGHTS = {"": 1, "ann": 1, "bob": 1, "cat": 3}
names = st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True)
index = st.integers(0, 30)
priorities = st.sampled_from([0, 0, 1, 2])
#: How often the rarer rules have come into play.
SEEN = Counter()


def pick(items, index):
    return items[index % len(items)] if items else None


def plain(share):
    """A share as the naive allocator has it."""
    amounts = {
        (resource, unit): amount / shares.ONE
        for resource, units in share.items()
        for unit, amount in enumerate(units)
        if amount
    }
    return Counter(amounts) or None


class Flat(RuleBasedStateMachine):
    """Requests without parents, for which the rules fix the order of every grant."""

    ordered = True
    fair = False
    groups = GROUPS

    overtakes = (0, 1, 2)

    @initialize(index=index)
    def start(self, index):
        max_overtakes = pick(self.overtakes, index)
        fairness = Fairness(WEIGHTS.get, half_life=10) if self.fair else None
        self.real = Allocator(max_overtakes, fairness=fairness)
        capacity = plain(shares.as_stock(CAPACITY))
        self.naive = NaiveAllocator(max_overtakes, capacity, WEIGHTS if self.fair else None, 10)
        self.most_passes = 3 if max_overtakes is None else max_overtakes
        self.naive.overtakes, self.naive.per_name = books.OVERTAKES, books.OVERTAKES_PER_NAME
        self.ids = (f"r{i}" for i in itertools.count())
        self.known = {}
        self.token = self.now = 0
        # Claims come and go within an event, so those that stand at each grant are noted.
        self.claims_at, self.creditors = {}, {}
        decider, grant = self.real._decider, self.real._decider._grant

        def noting(request, entries, queued, fills=False):
            self.claims_at[request.id] = self.claims()
            if fills:
                self.creditors[request.id] = {self.known[one.id] for one in request.creditors}
                SEEN["loans" if request.creditors else "backfills"] += 1
            grant(request, entries, queued=queued, fills=fills)

        decider._grant = noting
        for name in NAMES:
            self.real.set_capacity(name, CAPACITY)
        for group in self.groups:
            self.set_group(group, list("abc"))

    def holders(self):
        return [id for id, entry in self.naive.entries.items() if entry.held is not None]

    def ask(self, names, count, **options):
        id = next(self.ids)
        options = {
            **dict.fromkeys(["group", "parent", "uses"]),
            **{"priority": 0, "lends": False, "preemptible": False, "account": ""},
            **options,
        }
        if options["group"] is not None:
            options["uses"] = USES[options["group"]]
        self.naive.add(id, names, count, **options)
        self.known[id] = self.naive.entries[id]
        self.follow(self.real.request(id, names, count, **options))

    def set_group(self, group, names):
        self.naive.groups[group] = names
        self.follow(self.real.set_group(group, names, USES[group]))

    def claims(self):
        return {
            request.id: (
                {entry.name: plain(entry.claims[request]) for entry in request.claim.entries},
                {self.known[victim.id] for victim in request.claim.victims},
            )
            for request in self.real.books.claimants
        }

    def adopt(self, claims):
        for id, entry in self.naive.entries.items():
            entry.claim, entry.victims = claims.get(id, ({}, set()))

    def follow(self, decisions):
        """Check each decision against the rules, and make it in the naive allocator too."""
        claimants = [entry for entry in self.naive.entries.values() if entry.claim]
        warned = []
        for decision in decisions:
            if not isinstance(decision, Deadlocked):
                self.naive.promise()
            entry = self.naive.entries[decision.id]
            if isinstance(decision, Granted):
                self.adopt(self.claims_at[decision.id])
                self.check_grant(entry, decision)
            elif isinstance(decision, Deadlocked):
                assert entry in self.naive.stuck()
                self.check_cycle(decision.cycle)
                self.naive.remove(decision.id)
            else:
                assert entry.warned is not isinstance(decision, Preempted)
                entry.warned = not entry.warned
                warned += [entry] * entry.warned
        self.naive.promise()
        self.adopt(self.claims())
        if warned and len(warned) == len(decisions) and not claimants and len(self.claims()) == 1:
            self.check_victims(next(e for e in self.naive.entries.values() if e.claim))

    def check_grant(self, entry, decision):
        naive = self.naive
        assert len(set(decision.names)) == entry.count
        available, fills = naive.available(entry), entry.id in self.creditors
        assert set(decision.names) <= set(naive.room(entry) if fills else available)
        assert not self.ordered or entry is (naive.grantable() or naive.fillers())[0]
        assert decision.token > self.token
        self.token = decision.token
        held = {name: plain(self.real.share(entry.id, name)) for name in decision.names}
        for name, share in held.items():
            self.check_share(entry, name, share)
        if fills:
            return self.check_backfill(entry, held, self.creditors[entry.id])
        if not any(other.claim for other in naive.entries.values()):
            begun = [name for name in available if naive.holders(naive.copy(entry, name))]
            assert len(set(begun) & set(held)) == min(len(begun), entry.count), "not packed"
        naive.grant(entry, held)

    def check_backfill(self, entry, held, creditors):
        naive = self.naive
        assert not (creditors and naive.fills_harmlessly(entry))
        lent = {name for name in held if creditors & set(naive.keepers(entry, name)[:1])}
        assert all(naive.may_borrow(entry, name) for name in lent)
        assert naive.is_harmless(entry, {name: held[name] for name in held.keys() - lent})
        first = min(naive.waiters(), key=naive.order)
        promised = naive.start(first) if first.starved and first is not entry else math.inf
        naive.grant(entry, held, True, creditors)
        if math.isfinite(promised):
            assert naive.start(first) == promised, f"{entry.id} delays {first.id}"

    def check_share(self, entry, name, share, gone=()):
        copy = self.naive.copy(entry, name)
        taken = self.naive.in_the_way(entry, copy, gone)
        if share is None:
            assert not taken
            assert entry.uses is None or not self.naive.fits_beside(entry, copy, [Counter()])
        else:
            assert share <= self.naive.left(copy, taken)
            assert {
                r: sum(v for k, v in share.items() if k[0] == r) for r, _ in share
            } == entry.uses

    def check_victims(self, claimant):
        def cost(victims):
            live = [victim for victim in victims if victim.id in self.naive.entries]
            return len(live), len(victims), sorted((v.priority for v in victims), reverse=True)

        assert cost(claimant.victims) == min(map(cost, self.naive.choices_of_victims(claimant)))

    def check_cycle(self, cycle):
        entries = self.naive.entries
        for (waiter, name, holder), after in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            assert entries[holder] in self.naive.holders(self.naive.copy(entries[waiter], name))
            assert entries[holder] in self.naive.ancestors(entries[after[0]])

    @rule(names=names, spare=st.sampled_from([0, 0, 1, 2]), priority=st.sampled_from([0, 0, 0, 1]))
    def request(self, names, spare, priority):
        self.ask(names, max(1, len(names) - spare), priority=priority)

    @rule(group=st.sampled_from(GROUPS), count=st.integers(1, 4))
    def request_from_group(self, group, count):
        self.ask([], count, group=group, lends=True)

    @rule(group=st.sampled_from(GROUPS), names=names, spare=st.sampled_from([0, 0, 1]))
    def request_names_from_group(self, group, names, spare):
        self.ask(names, max(1, len(names) - spare), group=group, lends=True)

    @rule(index=index, names=names)
    def change_group(self, index, names):
        self.set_group(pick(self.groups, index), names)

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
        names = list(entry.held)[:1]
        for name in names:
            self.naive.let_go(entry, name)
        self.follow(self.real.shrink(entry.id, names))

    @invariant()
    def books_add_up(self):
        validate(self.real)
        for id, entry in self.naive.entries.items():
            assert set(self.real.held(id)) == set(entry.held or ())
            request = self.real.requests[id]
            assert entry.held is not None or request.is_starved == entry.starved
            assert {one.id for one in request.creditors} == {one.id for one in entry.creditors}

    @invariant()
    def no_name_is_oversubscribed(self):
        for entry in self.naive.entries.values():
            for name, share in (entry.held or {}).items():
                assert share == plain(self.real.share(entry.id, name))
                copy = self.naive.copy(entry, name)
                taken = [holder.held[name] for holder in self.naive.holders(copy)]
                assert taken == [None] or sum(taken, Counter()) <= self.naive.capacity_of(copy)

    @invariant()
    def preemption_happens_exactly_when_it_helps(self):
        naive = self.naive
        victims = {victim for entry in naive.entries.values() for victim in entry.victims}
        assert all(entry.warned == (entry in victims) for entry in naive.entries.values())
        for entry in naive.waiters():
            if not entry.claim:
                gone = naive.may_preempt(entry, loans=naive.must_recall(entry))
                assert len(naive.available(entry, gone)) < entry.count
                continue
            assert len(entry.claim) == entry.count
            assert set(entry.claim) <= set(naive.available(entry, entry.victims))
            for name, share in entry.claim.items():
                self.check_share(entry, name, share, entry.victims)
            others = {n for e in naive.entries.values() for n in e.claim} - set(entry.claim)
            for victim in entry.victims:
                assert victim.preemptible
                assert victim.priority < entry.priority or naive.owes(victim, entry)
                SEEN["recalls"] += victim.priority == entry.priority
                if victim.held:
                    rest = set(naive.available(entry, entry.victims - {victim})) - others
                    assert len(rest) < entry.count, f"{victim.id} could be spared"

    @invariant()
    def nobody_waits_needlessly_or_for_ever(self):
        assert not self.naive.grantable()
        assert not self.naive.fillers()
        assert not self.naive.stuck()

    @invariant()
    def overtaking_is_bounded(self):
        assert all(e.starved or e.passes < self.most_passes for e in self.naive.waiters())

    def teardown(self):
        if not hasattr(self, "real"):
            return
        while self.real.requests:
            self.real.release(next(iter(self.real.requests)))
        for group in self.groups:
            self.real.drop_group(group)
        for name in NAMES:
            self.real.set_capacity(name, None)
        self.real.tick()
        state = {**vars(self.real.books), **vars(self.real._decider)}
        left = {name: v for name, v in state.items() if isinstance(v, dict | list | set)}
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
            self.ask([], count, group=group, parent=parent.id, priority=index % 2)

    @precondition(lambda self: self.holders())
    @rule(index=index, name=st.sampled_from(NAMES))
    def request_one_as_child(self, index, name):
        self.ask([name], 1, parent=pick(self.holders(), index))


class Shared(Flat):
    """With shares and preemption."""

    groups = tuple(USES)

    @rule(index=index, count=st.integers(1, 3), account=st.sampled_from(list(WEIGHTS)))
    def request_preemptible(self, index, count, account):
        options = {"priority": -(index % 3), "preemptible": True, "account": account}
        self.ask([], count, group=pick(self.groups, index), lends=True, **options)

    @rule(index=index, names=names, priority=priorities, account=st.sampled_from(list(WEIGHTS)))
    def request_share(self, index, names, priority, account):
        options = {"priority": priority, "preemptible": index % 3 == 0, "account": account}
        group = pick(self.groups, index)
        self.ask(names if index % 4 == 0 else [], len(names), group=group, lends=True, **options)


class Fair(Shared):
    fair = True

    @rule(seconds=st.sampled_from([0.7, 3.1, 23]))
    def pass_time(self, seconds):
        self.now += seconds
        self.naive.pass_time(seconds)
        self.real.set_time(self.now)
        self.follow(self.real.tick())


class Everything(Fair, Nested):
    ordered = False

    @precondition(lambda self: self.holders())
    @rule(index=index, names=names, priority=priorities, preemptible=st.booleans())
    def request_share_as_child(self, index, names, priority, preemptible):
        parent = self.naive.entries[pick(self.holders(), index)]
        names = (list(parent.held) or names)[: 1 + index % 2]
        options = {"priority": priority, "preemptible": preemptible, "uses": {"threads": 1}}
        self.ask(names, len(names), parent=parent.id, lends=True, **options)


@pytest.mark.parametrize("examples", [10, slow(100)])
@pytest.mark.parametrize("machine", [Flat, Nested, Shared, Fair, Everything])
def test_allocator_follows_the_rules(machine, examples):
    run_state_machine_as_test(
        seed(1)(lambda: machine()),
        settings=settings(
            max_examples=examples,
            stateful_step_count=50,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


class Timed(Everything):
    """With time limits, borrowers and the default overtakes.

    Backfill needs a full cluster and a queue, which Hypothesis seldom builds. So a seeded generator
    chooses the steps.
    """

    overtakes = (None, None, None, 0, 1)

    def __init__(self, rng, *, fair, nested):
        super().__init__()
        self.rng, self.fair, self.ordered = rng, fair, not nested
        self.start(rng.randrange(5))
        self.set_group("g", list(NAMES))
        self.sources = rng.choice([["g"], GROUPS, ["g", *USES]])
        self.limits = rng.choice([[None], [1, 5, 20, 50], [1, 5, 20, 50], [None, 1, 5, 20, 50]])
        self.borrowing, self.variety = rng.choice([0, 0.3, 0.8]), rng.choice([0, 0.1, 0.2])

    def step(self):
        rng = self.rng
        index, names = rng.randrange(31), rng.sample(NAMES, rng.randint(1, 4))
        victims = [entry for entry in self.naive.entries.values() if entry.warned]
        if victims and rng.random() < 0.4:
            self.queue_again(victims[0])
        elif rng.random() < len(self.naive.entries) / 22:
            self.release(index, holder=rng.random() < 0.9)
        elif rng.random() < 0.15:
            self.pass_time(rng.choice([0.7, 3.1]))
        elif rng.random() > self.variety:
            self.request_gang(names if rng.random() < self.variety else [])
        else:
            steps = [lambda: self.request(names, 0, 0), lambda: self.change_group(index, names)]
            if self.holders():
                steps.append(lambda: self.shrink(index))
            if self.holders() and not self.ordered:
                steps += 2 * [
                    lambda: self.request_as_child(index, names, 0, lends=index % 2 == 0),
                    lambda: self.request_from_group_as_child(index, "g", 1 + index % 3),
                ]
            rng.choice(steps)()

    def request_gang(self, names):
        rng = self.rng
        borrows = rng.random() < self.borrowing
        self.ask(
            names,
            min(rng.choice([1, 1, 1, 2, 2, 3, 4, 5]), len(names or NAMES)),
            group=rng.choice(self.sources),
            lends=True,
            priority=rng.random() < self.variety,
            account=rng.choice(["ann", "bob", "cat"]),
            limit=rng.choice(self.limits),
            is_stated=rng.random() > self.variety,
            preemptible=borrows or rng.random() < self.variety,
            borrows=borrows,
        )

    def queue_again(self, old):
        self.naive.remove(old.id)
        self.follow(self.real.release(old.id))
        if old.group is not None:
            same = ("group", "priority", "account", "lends", "preemptible", "borrows", "place")
            self.ask(old.names, old.count, **{name: getattr(old, name) for name in same})

    def check(self):
        self.books_add_up()
        self.no_name_is_oversubscribed()
        self.preemption_happens_exactly_when_it_helps()
        self.nobody_waits_needlessly_or_for_ever()
        self.overtaking_is_bounded()


@pytest.mark.parametrize(
    ("fair", "nested"), [(False, False), slow(False, True), slow(True, False), (True, True)]
)
def test_allocator_follows_the_rules_of_backfill(
    fair,
    nested,
    monkeypatch,
):
    # Or no gang would be passed often enough in so few steps.
    monkeypatch.setattr(books, "OVERTAKES", 1)
    monkeypatch.setattr(books, "OVERTAKES_PER_NAME", 0.75)
    SEEN.clear()
    for number in range(25):
        machine = Timed(random.Random(f"{number} {fair} {nested}"), fair=fair, nested=nested)
        for _ in range(60):
            machine.step()
            machine.check()
        machine.teardown()
    assert min(SEEN["backfills"], SEEN["loans"], SEEN["recalls"]) > 0, SEEN
