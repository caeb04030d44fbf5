"""Chooses whom to preempt: as few as will do, and then those of the lowest priority.

This is a set cover problem. Among a few holders, every choice is tried. Among more, a heuristic
finds a choice in which no victim could be spared. That choice is also the smallest if the holders
have whole names that all suit the waiter equally.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable

from dask_gang._leases.allocator.model import Claim, NameEntry, NameRequest

_TRY_EVERY_CHOICE = 8


def eligible(request: NameRequest, entries: Iterable[NameEntry]) -> set[NameRequest]:
    """The holders of these entries that ``request`` may preempt."""
    priority = request.priority
    sources = {hold.source for entry in entries for hold in entry.holders.values()}
    for ancestor in request.ancestors():
        sources -= {entry.holders[ancestor].source for entry in (ancestor.held or {}).values()}
    return {s for s in sources if s.preemptible and (s.priority < priority or s.owes(request))}


def plan(
    request: NameRequest, entries: Iterable[NameEntry], victims: Collection[NameRequest]
) -> Claim | None:
    """What ``request`` should claim of the entries, if it can start without some of the victims."""
    within_reach = [entry for entry in entries if entry.share_for(request, victims) is not None]
    if not request.fits(within_reach):
        return None
    return _Choice(request, within_reach, victims).best()


class _Choice:
    def __init__(
        self, request: NameRequest, entries: list[NameEntry], victims: Collection[NameRequest]
    ) -> None:
        self.request = request
        self.entries = entries
        #: The entries that the request can have now, and for each victim the others that it blocks.
        self.ready: list[NameEntry] = []
        self.blocks: dict[NameRequest, list[NameEntry]] = {}
        #: Roughly how many entries the end of each victim frees, in thousandths.
        self.gains: Counter[NameRequest] = Counter()
        for entry in entries:
            if entry.share_for(request) is not None:
                self.ready.append(entry)
                continue
            sources = dict.fromkeys(h.source for h in entry.holders.values() if h.source in victims)
            for source in sources:
                self.blocks.setdefault(source, []).append(entry)
                alone = len(sources) == 1 or entry.share_for(request, (source,)) is not None
                self.gains[source] += 1000 if alone else 1000 // len(sources)

    def best(self) -> Claim:
        victims = min(self._choices(), key=self._cost)
        entries = self._opened(victims)
        # Prefer names that are held: free ones can serve somebody else until the victims have gone.
        entries.sort(key=lambda entry: (bool(entry.claims), not entry.holders))
        return Claim(self.request.choose(entries, self.request.count), victims)

    def _choices(self) -> Iterable[set[NameRequest]]:
        if len(self.blocks) <= _TRY_EVERY_CHOICE:
            return self._every_choice()
        fewest = self._fewest_with(set())
        # Try to replace each of these victims with a cheaper one.
        for victim in (
            sorted(fewest, key=self._worth)[:_TRY_EVERY_CHOICE] if len(fewest) > 1 else ()
        ):
            fewest = min(fewest, self._fewest_with(fewest - {victim}), key=self._cost)
        return [fewest, self._spare(sorted(self.blocks, key=self._worth))]

    def _every_choice(self) -> list[set[NameRequest]]:
        """Each set of victims that will do, and of which none could be spared."""
        found: list[set[NameRequest]] = []
        sizes = {victim: len(entries) for victim, entries in self.blocks.items()}
        missing = self.request.count - len(self.ready)
        for size in range(1, len(sizes) + 1):
            for some in itertools.combinations(sizes, size):
                if sum(map(sizes.__getitem__, some)) >= missing:
                    victims = set(some)
                    is_least = not any(map(victims.issuperset, found))
                    if is_least and self.request.fits(self._opened(victims)):
                        found.append(victims)
        return found

    def _fewest_with(self, chosen: set[NameRequest]) -> set[NameRequest]:
        missing = 1000 * max(self.request.count - len(self._opened(chosen)), 1)

        def key(victim: NameRequest) -> tuple[float, ...]:
            gain = min(self.gains[victim], missing)
            return victim in chosen, -_harm(victim), gain, *self._worth(victim)

        return self._spare(sorted(self.blocks, key=key))

    def _worth(self, victim: NameRequest) -> tuple[float, ...]:
        """A sort key that puts first the victims that are most worth sparing."""
        return -_harm(victim), -victim.priority, -self.gains[victim], victim.place

    def _spare(self, order: list[NameRequest]) -> set[NameRequest]:
        """Begin with all as victims, and spare each in turn if the rest will do."""
        victims, opened = set(order), dict.fromkeys(self.entries)
        for victim in order:
            victims.remove(victim)
            lost = [
                entry
                for entry in self.blocks[victim]
                if entry in opened and entry.share_for(self.request, victims) is None
            ]
            for entry in lost:
                del opened[entry]
            if not self.request.fits(opened):
                victims.add(victim)
                opened.update(dict.fromkeys(lost))
        return victims

    def _opened(self, victims: Collection[NameRequest]) -> list[NameEntry]:
        touched = dict.fromkeys(e for v, on in self.blocks.items() if v in victims for e in on)
        return self.ready + [e for e in touched if e.share_for(self.request, victims) is not None]

    def _cost(self, victims: Collection[NameRequest]) -> tuple[object, ...]:
        """The sort key of choices. Its last parts prefer small gangs, then young ones.

        Those lose the least work.
        """
        harms = Counter(map(_harm, victims))
        return (
            harms[2],
            harms[1],
            harms[0],
            sorted((victim.priority for victim in victims), reverse=True),
            sum(len(victim.held or ()) for victim in victims),
            -sum(victim.place for victim in victims),
        )


def _harm(victim: NameRequest) -> int:
    """The cost of a victim: less if it has ended, or is already the victim of another claim."""
    return 0 if victim.ended else 1 if victim.warned else 2
