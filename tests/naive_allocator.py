"""The allocator's rules, written for clarity alone: lists, and a full search after each event.

The rules leave some choices open: which names, which of their units and which victims. The test
checks the real allocator's choices against this one, and then copies them here. A share is a
Counter of amounts by (resource, unit), or None for the whole name.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class NaiveRequest:
    id: str
    names: list
    count: int
    arrival: int
    priority: float
    parent: "NaiveRequest | None"
    lends: bool
    group: object
    uses: dict | None
    preemptible: bool
    account: str
    place: int
    limit: float
    is_stated: bool
    borrows: bool
    starved: bool
    passes: int = 0
    ends: float = math.inf
    creditors: set = field(default_factory=set)
    #: For each name that it holds: its share, who pays for it, and whose preemption ends it.
    held: dict | None = None
    payers: dict = field(default_factory=dict)
    sources: dict = field(default_factory=dict)
    #: The share of each name that it claims, and its victims.
    claim: dict = field(default_factory=dict)
    victims: set = field(default_factory=set)
    warned: bool = False


def fits(free, uses):
    for resource, amount in uses.items():
        units = [left for (kind, _), left in free.items() if kind == resource]
        if resource == "threads":
            enough = sum(units) >= amount
        elif amount < 1:
            enough = any(left >= amount for left in units)
        else:
            enough = sum(left == 1 for left in units) >= amount
        if not enough:
            return False
    return True


def carve(free, uses):
    """Some share that fits, of amounts that lie within one unit."""
    return Counter(
        {
            next(
                unit for unit, left in free.items() if unit[0] == resource and left >= amount
            ): amount
            for resource, amount in uses.items()
        }
    )


@dataclass
class NaiveAllocator:
    max_overtakes: int | None
    #: The capacity of every name.
    capacity: Counter
    #: None for the order of arrival.
    weights: dict | None = None
    half_life: float = math.inf
    entries: dict = field(default_factory=dict)
    groups: dict = field(default_factory=dict)
    usage: Counter = field(default_factory=Counter)
    arrivals: int = 0
    now: float = 0
    #: Without `max_overtakes`: the passes of a lock, and those of a gang for each further name.
    overtakes: float = 8
    per_name: float = 2.5

    # Events

    def add(
        self,
        id,
        names,
        count,
        *,
        group,
        priority,
        parent,
        lends,
        uses,
        preemptible,
        account,
        limit=None,
        is_stated=True,
        borrows=False,
        place=None,
    ):
        account = account if self.weights is not None and group is not None else ""
        first = account and all(other.account != account for other in self.entries.values())
        self.entries[id] = NaiveRequest(
            *(id, names, count, self.arrivals, priority, self.entries.get(parent)),
            *(lends, group, uses, preemptible, account),
            place=self.arrivals if place is None else place,
            limit=limit or math.inf,
            is_stated=is_stated,
            borrows=borrows,
            starved=bool(first) or self.max_overtakes == 0,
        )
        self.arrivals += 1

    def remove(self, id):
        gone = self.entries[id]
        for name in list(gone.held or ()):
            self.let_go(gone, name)
        del self.entries[id]
        for entry in self.entries.values():
            if entry.parent is gone:
                entry.parent = gone.parent

    def let_go(self, entry, name):
        heirs = self.holders((entry, name))
        share = entry.held.pop(name)
        for heir in heirs:
            heir.held[name] = heir.held[name] or share
            heir.payers[name] = entry.payers[name]
            if entry.sources[name].warned:
                heir.sources[name] = entry.sources[name]
        del entry.sources[name]

    def grant(self, entry, held, fills=False, creditors=()):
        owes_all = self.max_overtakes is None and (creditors if fills else entry.borrows)
        entry.creditors = set(creditors)
        for other in self.passed(entry, held, only_firsts=fills or owes_all):
            if owes_all and other.group is not None:
                entry.creditors.add(other)
            elif not other.starved and (entry.parent is None or entry.parent is other.parent):
                other.passes += 1
                other.starved = other.passes >= self.patience(other, entry)
        entry.ends = self.now + entry.limit
        entry.held, entry.claim, entry.victims = held, {}, set()
        entry.payers = dict.fromkeys(held, entry.account)
        entry.sources = dict.fromkeys(held, entry)

    def promise(self):
        """It is done whenever anything has changed."""
        for first in self.firsts() if self.max_overtakes is None else ():
            first.starved |= math.isfinite(self.start(first, stated_only=True))

    def pass_time(self, seconds):
        self.now += seconds
        left = 0.5 ** (seconds / self.half_life)
        for account in self.weights or ():
            gained = self.holding(account) * self.half_life / math.log(2) * (1 - left)
            self.usage[account] = self.usage[account] * left + gained

    # Order

    def holding(self, account):
        return sum(
            max(self.fractions(share), default=1)
            for entry in self.entries.values()
            for name, share in (entry.held or {}).items()
            if entry.payers[name] == account and self.copy(entry, name)[0] is None
        )

    def fractions(self, share):
        for resource in {resource for resource, _ in share or ()}:
            own, all = (
                sum(v for k, v in s.items() if k[0] == resource) for s in (share, self.capacity)
            )
            yield own / all

    def order(self, entry):
        standing = 0
        if self.weights is not None:
            usage = self.usage[entry.account] + 0.001 * self.holding(entry.account)
            standing = round(usage / self.weights[entry.account], 9)
        return -entry.priority, standing, entry.place, entry.arrival

    def precedes(self, one, other):
        if one.priority != other.priority or one.account == other.account:
            return (-one.priority, one.place, one.arrival) < (
                -other.priority,
                other.place,
                other.arrival,
            )
        return self.order(one) < self.order(other)

    def patience(self, entry, passer):
        if self.max_overtakes is not None:
            return self.max_overtakes
        most = self.per_name * (len(self.names(entry)) - 1)
        most *= entry.group is not None and passer.priority == entry.priority
        return max(self.overtakes, min(self.overtakes * entry.count, most))

    def queues(self):
        """The gangs of each queue in order, with the queue's names and whether it is a group's."""
        gangs = sorted((one for one in self.waiters() if one.group), key=self.order)
        for group, names in self.groups.items():
            yield [one for one in gangs if one.group == group and not one.names], names, True
        for name in {name for one in gangs for name in one.names}:
            yield [one for one in gangs if one.names and name in self.names(one)], [name], False

    def firsts(self):
        return {gangs[0] for gangs, _, _ in self.queues() if gangs}

    def passed(self, entry, names, only_firsts):
        taken = {self.copy(entry, name) for name in names}
        found = {w for w in self.waiters() if w.group is None and taken & set(self.wants(w))}
        for gangs, among, is_group in self.queues():
            if any((None, name) in taken for name in among):
                is_short = is_group and len(set(gangs) - {entry}) <= len(among)
                is_every = not only_firsts and (is_short or self.max_overtakes is not None)
                found.update(gangs if is_every else gangs[:1])
        return [other for other in found if self.precedes(other, entry)]

    # Names

    def ancestors(self, entry):
        return [entry.parent, *self.ancestors(entry.parent)] if entry.parent else []

    def copy(self, entry, name):
        """The name as ``entry`` sees it: its nearest lender's copy, or the name itself."""
        lender = entry.parent
        while lender and not (lender.lends and name in lender.held):
            lender = lender.parent
        return lender, name

    def capacity_of(self, copy):
        lender, name = copy
        if lender is None:
            return self.capacity
        return lender.held[name] or self.capacity_of(self.copy(lender, name))

    def names(self, entry):
        if entry.group is None:
            return entry.names
        group = self.groups[entry.group]
        return [name for name in group if name in entry.names] if entry.names else group

    def wants(self, entry):
        return [self.copy(entry, name) for name in self.names(entry)]

    def holders(self, copy):
        held = (e for e in self.entries.values() if e.held and copy[1] in e.held)
        return [e for e in held if self.copy(e, copy[1]) == copy]

    def left(self, copy, taken):
        return self.capacity_of(copy) - sum(taken, Counter())

    def fits_beside(self, entry, copy, taken):
        if not taken or entry.uses is None or None in taken:
            return not taken
        return fits(self.left(copy, taken), entry.uses)

    def in_the_way(self, entry, copy, gone=()):
        name = copy[1]
        taken = [h.held[name] for h in self.holders(copy) if h.sources[name] not in gone]
        return taken + [
            other.claim[name]
            for other in self.entries.values()
            if name in other.claim
            and self.copy(other, name) == copy
            and self.precedes(other, entry)
        ]

    # Waiters

    def waiters(self):
        """Without those that their group cannot meet."""
        return [
            e for e in self.entries.values() if e.held is None and len(self.names(e)) >= e.count
        ]

    def starved_for(self, entry, copies):
        """The starved waiters before it that want one of these."""
        return (
            other
            for other in self.waiters()
            if other.starved
            and self.precedes(other, entry)
            and any(copy in copies for copy in self.wants(other))
        )

    def awaited_by(self, entry):
        found, todo = set(), [entry]
        while todo:
            entry = todo.pop()
            if entry in found:
                continue
            found.add(entry)
            if entry.held is None:
                for copy in self.wants(entry):
                    todo += self.holders(copy)
                todo += self.starved_for(entry, self.wants(entry))
            else:
                todo += [w for w in self.waiters() if entry in self.ancestors(w)]
        return found

    def respects(self, entry, starved):
        if entry.parent is None or entry.parent is starved.parent:
            return True
        return self.awaited_by(starved).isdisjoint(self.ancestors(entry))

    def available(self, entry, gone=()):
        wanted = self.wants(entry)
        left = [c for c in wanted if self.fits_beside(entry, c, self.in_the_way(entry, c, gone))]
        for starved in self.starved_for(entry, left) if left else ():
            if self.respects(entry, starved):
                kept = self.wants(starved)
                left[:] = [copy for copy in left if copy not in kept]
        return [name for _, name in left]

    def grantable(self):
        ready = [entry for entry in self.waiters() if len(self.available(entry)) >= entry.count]
        return sorted(ready, key=self.order)

    def owes(self, holder, entry):
        if not holder.creditors or entry.group is None or entry.priority < holder.priority:
            return False
        return entry in holder.creditors or entry.place < holder.place

    def must_recall(self, entry):
        holders = {s for other in self.entries.values() for s in other.sources.values()}
        return entry in self.firsts() or any(entry in holder.creditors for holder in holders)

    def may_preempt(self, entry, loans=True):
        own = {a.sources[name] for a in self.ancestors(entry) for name in a.held}
        sources = {h.sources[copy[1]] for copy in self.wants(entry) for h in self.holders(copy)}
        return {
            s
            for s in sources - own
            if s.preemptible and (s.priority < entry.priority or (loans and self.owes(s, entry)))
        }

    def choices_of_victims(self, entry):
        """Every set of holders whose end would let it start."""
        holders = self.may_preempt(entry)
        sizes = range(1, len(holders) + 1)
        every = (set(some) for size in sizes for some in itertools.combinations(holders, size))
        return [some for some in every if len(self.available(entry, some)) >= entry.count]

    # Backfill

    def start(self, entry, stated_only=False, more=None, until=math.inf):
        """When limits leave it room, if ``more`` shares of names were held ``until`` a time."""
        gone = self.may_preempt(entry)
        stays = {
            copy: [
                (h.ends if h.is_stated or not stated_only else math.inf, h.held[copy[1]])
                for h in self.holders(copy)
                if h.sources[copy[1]] not in gone
            ]
            for copy in self.wants(entry)
        }
        for name, share in (more or {}).items():
            stays[None, name].append((until, share))
        for time in sorted({-math.inf, *(ends for some in stays.values() for ends, _ in some)}):
            left = {copy: [s for ends, s in some if ends > time] for copy, some in stays.items()}
            if sum(self.fits_beside(entry, *item) for item in left.items()) >= entry.count:
                return time
        return math.inf

    def keepers(self, entry, name):
        return sorted(self.starved_for(entry, [(None, name)]), key=self.order)

    def is_harmless(self, entry, held):
        """Whether it may have these shares of names without borrowing."""
        ends, kept = self.now + entry.limit, {}
        for name, share in held.items():
            if keepers := self.keepers(entry, name):
                start = self.start(keepers[0])
                if keepers[0].group is None or not math.isfinite(start):
                    return False
                if ends > start and len(keepers) > 1:
                    return False
                kept.setdefault(keepers[0], {})[name] = share
        return all(
            self.start(w, more=more, until=ends) == self.start(w) for w, more in kept.items()
        )

    def room(self, entry):
        """A share that it could have of each name, whomever that is kept for."""
        room = {}
        for copy in self.wants(entry):
            if self.fits_beside(entry, copy, taken := self.in_the_way(entry, copy)):
                room[copy[1]] = entry.uses and carve(self.left(copy, taken), entry.uses)
        return room

    def fills_harmlessly(self, entry):
        choices = itertools.combinations(self.room(entry).items(), entry.count)
        return any(self.is_harmless(entry, dict(held)) for held in choices)

    def may_borrow(self, entry, name):
        return entry.borrows and all(w.group is not None for w in self.keepers(entry, name)[:1])

    def fillers(self):
        """Those that could backfill, the one whose turn it is first."""

        def turn(entry):
            priority, standing, *arrival = self.order(entry)
            return priority, standing, entry.limit, arrival

        shortest = {}
        for e in sorted((w for w in self.waiters() if w.group), key=turn):
            parent = e.parent and (e.parent if e.parent.lends else "any")
            sort = (e.group, tuple(e.names), e.count, e.priority, e.account, e.borrows, parent)
            shortest.setdefault(sort, e)
        return [
            entry
            for entry in shortest.values()
            if self.fills_harmlessly(entry)
            or sum(self.may_borrow(entry, name) for name in self.room(entry)) >= entry.count
        ]

    # Deadlock

    def stuck(self):
        """Who would wait for ever if each holder let go once none of its descendants waits."""
        waiting = self.waiters()
        while True:
            busy = {holder for waiter in waiting for holder in self.ancestors(waiter)}
            left = [waiter for waiter in waiting if len(self.ever(waiter, busy)) < waiter.count]
            if left == waiting:
                return left
            waiting = left

    def ever(self, entry, busy):
        return [
            copy
            for copy in self.wants(entry)
            if self.fits_beside(
                entry, copy, [h.held[copy[1]] for h in self.holders(copy) if h in busy]
            )
        ]
