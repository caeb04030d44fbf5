"""The allocator's rules, written for clarity alone: lists, and a full search after each event."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Entry:
    id: str
    names: list
    count: int
    order: tuple
    parent: "Entry | None"
    lends: bool
    group: object
    held: list | None = None
    passes: int = 0


@dataclass
class NaiveAllocator:
    max_overtakes: int
    entries: dict = field(default_factory=dict)
    groups: dict = field(default_factory=dict)
    arrivals: int = 0

    def add(self, id, names, count, group, priority, parent, lends):
        self.arrivals += 1
        order = (-priority, self.arrivals)
        self.entries[id] = Entry(id, names, count, order, self.entries.get(parent), lends, group)
        return self.entries[id]

    def remove(self, id):
        gone = self.entries.pop(id)
        for entry in self.entries.values():
            if entry.parent is gone:
                entry.parent = gone.parent

    def grant(self, entry, names):
        taken = {self.copy(entry, name) for name in names}
        for other in self.waiters():
            counts = entry.parent is None or entry.parent is other.parent
            if counts and other.order < entry.order and taken & set(self.wants(other)):
                other.passes += 1
        entry.held = list(names)

    def ancestors(self, entry):
        return [entry.parent, *self.ancestors(entry.parent)] if entry.parent else []

    def copy(self, entry, name):
        """The name as ``entry`` sees it: its nearest lender's copy, or the name itself."""
        return next((a for a in self.ancestors(entry) if a.lends and name in a.held), None), name

    def wants(self, entry):
        names = entry.names if entry.group is None else self.groups[entry.group]
        return [self.copy(entry, name) for name in names]

    def holders(self, copy):
        return [e for e in self.entries.values() for n in e.held or () if self.copy(e, n) == copy]

    def waiters(self):
        """In order, without those that their group cannot meet."""
        waiting = [e for e in self.entries.values() if e.held is None]
        return sorted((e for e in waiting if len(self.wants(e)) >= e.count), key=lambda e: e.order)

    def starved_for(self, entry, copy):
        return [
            other
            for other in self.waiters()
            if other.order < entry.order
            and other.passes >= self.max_overtakes
            and copy in self.wants(other)
        ]

    def awaited_by(self, entry):
        found, todo = set(), [entry]
        while todo:
            entry = todo.pop()
            if entry in found:
                continue
            found.add(entry)
            if entry.held is None:
                for copy in self.wants(entry):
                    todo += self.holders(copy) + self.starved_for(entry, copy)
            else:
                todo += [w for w in self.waiters() if entry in self.ancestors(w)]
        return found

    def respects(self, entry, starved):
        if entry.parent is starved.parent:
            return True
        return self.awaited_by(starved).isdisjoint(self.ancestors(entry))

    def available(self, entry):
        return [
            copy[1]
            for copy in self.wants(entry)
            if not self.holders(copy)
            and not any(self.respects(entry, starved) for starved in self.starved_for(entry, copy))
        ]

    def grantable(self):
        return [entry for entry in self.waiters() if len(self.available(entry)) >= entry.count]

    def stuck(self):
        """Who would wait for ever if each holder let go once none of its descendants waits."""
        waiting = self.waiters()
        while True:
            busy = {holder for waiter in waiting for holder in self.ancestors(waiter)}
            left = [
                waiter
                for waiter in waiting
                if sum(busy.isdisjoint(self.holders(c)) for c in self.wants(waiter)) < waiter.count
            ]
            if left == waiting:
                return left
            waiting = left
