"""Packs the items of a ``map`` so that a large object in several of them is pickled once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from dask_gang._hosting.call import Prefix, pack_prefix

#: Looking into a longer item would cost about as much as pickling it.
_FEW = 32
_NEVER_LARGE = frozenset({int, float, bool, type(None)})


class Repeats:
    """It looks only at a list or tuple, whose objects cannot change between one item and the next.

    A generator may fill the same array anew for each item.
    """

    def __init__(self, items: Iterable[object]) -> None:
        self._counts: Counter[int] = Counter()
        if isinstance(items, list | tuple) and not _NEVER_LARGE.issuperset(map(type, items)):
            self._counts.update(id(part) for item in items for part in _parts(item))
        self._prefixes: dict[tuple[int, ...], Prefix | None] = {}

    def prefix_for(self, item: object) -> Prefix | None:
        if not self._counts:
            return None
        repeated = [part for part in _parts(item) if self._counts[id(part)] > 1]
        if (key := tuple(map(id, repeated))) not in self._prefixes:
            self._prefixes[key] = pack_prefix(repeated) if repeated else None
        return self._prefixes[key]


def _parts(item: object) -> Sequence[object]:
    parts: Iterable[object] = (item,)
    if isinstance(item, list | tuple | dict) and len(item) <= _FEW:
        parts = item.values() if isinstance(item, dict) else item
    # Short strings are left out, or each of their combinations would get a prefix of its own.
    return [
        part
        for part in parts
        if type(part) not in _NEVER_LARGE and not (type(part) is str and len(part) < 1000)
    ]
