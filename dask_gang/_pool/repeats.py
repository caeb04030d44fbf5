"""Packs the items of a ``map`` so that a large object in several of them is pickled once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from dask_gang._hosting.call import Call, Prefix, pack, pack_prefix
from dask_gang._values.pieces import Known

#: Only an item of at most this many parts is searched for repeated objects. Searching a longer one
#: would cost about as much as pickling it.
_FEW = 32
_NEVER_LARGE = frozenset({int, float, bool, type(None)})


class Repeats:
    """Packs each item, with the large objects that it shares with other items as a `Prefix`.

    Repeats are found only if ``items`` is a list or tuple, whose objects cannot change between one
    item and the next. A generator may fill the same array anew for each item. ``blocks`` says that
    the caller does nothing else until the items have ended, so that the arrays in a list need no
    snapshot.
    """

    def __init__(self, method: str, items: Iterable[object], blocks: bool) -> None:
        snapshot, known = not (blocks and isinstance(items, list | tuple)), Known()
        self._pack_prefix = partial(pack_prefix, snapshot=snapshot, known=known)
        what = f"an argument of {method}()"
        self._pack = partial(pack, method, kwargs=None, what=what, snapshot=snapshot, known=known)
        self._counts: Counter[int] = Counter()
        if isinstance(items, list | tuple) and not _NEVER_LARGE.issuperset(map(type, items)):
            self._counts.update(id(part) for item in items for part in _parts(item))
        self._prefixes: dict[tuple[int, ...], Prefix | None] = {}

    def pack(self, item: object) -> Call:
        return self._pack((item,), prefix=self._prefix_for(item))

    def _prefix_for(self, item: object) -> Prefix | None:
        if not self._counts:
            return None
        repeated = [part for part in _parts(item) if self._counts[id(part)] > 1]
        if (key := tuple(map(id, repeated))) not in self._prefixes:
            self._prefixes[key] = self._pack_prefix(repeated) if repeated else None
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
