"""Chooses the partition of each row when rows are shuffled or come in groups.

All of this runs in tasks, so that neither rows nor ids reach the client. Each partition *deals* its
rows: it makes one *hand* for each member, in which each row has a sort key. Each member then sorts
the rows of its hands by those keys. That takes one task for each partition and member, where one
for each pair of partitions would be too many.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask_gang._data import rows

#: Some rows of every collection, and the key of each row.
Hand = tuple[Any, list[Any]]


class GroupPlan(NamedTuple):
    #: Where each partition starts, and the last one ends.
    bounds: list[int]
    #: Whether the groups are in one piece each and keep their order, so that cutting is enough.
    in_place: bool


def deal_shuffled(seed: int, start: int, members: int, *partitions: Any) -> list[Hand]:
    """Deal a partition's rows at random, but in equal shares, so the counts are known ahead."""
    import numpy as np

    random, length = np.random.default_rng([seed, start]), rows.count(partitions[0])
    places = (start + random.permutation(length)) % members
    return _deal(partitions, places, random.integers(2**63, size=length), members)


def deal_groups(targets: Any, ends: Sequence[int], *partitions: Any) -> list[Hand]:
    """Deal a partition's rows so that each group stays together.

    ``targets`` has where each row's group is going to start, and ``ends`` where each member's rows
    end.
    """
    import numpy as np

    return _deal(partitions, np.searchsorted(ends, targets, side="right"), targets, len(ends))


def _deal(partitions: Sequence[Any], places: Any, keys: Any, members: int) -> list[Hand]:
    import numpy as np

    order = np.argsort(places, kind="stable")
    edges = np.searchsorted(places[order], range(members + 1))
    chosen = (order[low:high] for low, high in itertools.pairwise(edges))
    return [(keys[some], [rows.view(part, some) for part in partitions]) for some in chosen]


def collect(bounds: Sequence[int], *hands: Hand) -> list[list[Any]]:
    """For each collection, a member's partitions. Rows beyond the last bound are dropped."""
    import numpy as np

    order = np.argsort(np.concatenate([keys for keys, _ in hands]), kind="stable")
    chosen = [order[low:high] for low, high in itertools.pairwise(bounds)]
    joined = (rows.join(*pieces) for pieces in zip(*(pieces for _, pieces in hands), strict=True))
    return [[rows.view(whole, some) for some in chosen] for whole in joined]


def pick(nest: Any, outer: int, inner: int) -> Any:
    return nest[outer][inner]


# Groups


def _ids(partition: Any) -> Any:
    import numpy as np

    ids = np.asarray(partition)
    if ids.size != len(ids):
        raise ValueError(
            f"groups needs one id for each row, but each has the shape {ids.shape[1:]}"
        )
    ids = ids.reshape(-1)
    try:
        missing = (ids != ids).any() or (ids.dtype.hasobject and any(id is None for id in ids))
    except TypeError:  # Comparing pandas.NA gives neither true nor false.
        missing = True
    if missing:
        raise ValueError("groups needs one id for each row, but some are missing")
    return ids


def runs(partition: Any) -> tuple[Any, Any]:
    """The id and the length of each stretch of equal ids."""
    import numpy as np

    ids = _ids(partition)
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))[: len(ids)]
    return ids[starts], np.diff(starts, append=len(ids))


def tally(partition: Any) -> tuple[Any, Any, Any]:
    """The distinct ids of a partition, the first and last position of each, and its row count."""
    import numpy as np

    ids, lengths = runs(partition)
    ends = np.cumsum(lengths)
    return _merge(ids, np.stack([ends - lengths, ends - 1]), lengths)[:3]


def _merge(ids: Any, spans: Any, sizes: Any) -> tuple[Any, Any, Any, Any]:
    """Add up the entries with equal ids, and also return the group of each entry."""
    import numpy as np

    try:
        distinct, first, group = np.unique(ids, return_index=True, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"the ids in groups must be of one kind: {error}") from None
    merged, totals = spans[:, first], np.zeros(len(distinct), "int64")
    np.maximum.at(merged[1], group, spans[1])
    np.add.at(totals, group, sizes)
    return distinct, merged, totals, group


def plan_groups(
    members: int, each: int, seed: int | None, drop_remainder: bool, *tallies: Any
) -> tuple[GroupPlan, list[Any]]:
    """Return the plan and, for each partition, where each of its groups is going to start.

    With a seed, groups are in a random order. Without one, they keep their order if each is in one
    piece, and are otherwise sorted by id, as XGBoost wants them.
    """
    import numpy as np

    offsets = np.cumsum([0, *(sizes.sum() for _, _, sizes in tallies)])
    _, (first, last), sizes, group = _merge(
        np.concatenate([ids for ids, _, _ in tallies]),
        np.hstack([tally[1] + offset for tally, offset in zip(tallies, offsets, strict=False)]),
        np.concatenate([sizes for _, _, sizes in tallies]),
    )
    if len(sizes) < members:
        raise ValueError(f"{len(sizes)} groups cannot be spread over {members} workers")
    in_place = seed is None and bool((last - first + 1 == sizes).all())
    order = np.argsort(first) if in_place else np.arange(len(sizes))
    if seed is not None:
        order = np.random.default_rng(seed).permutation(order)
    edges = np.concatenate([[0], np.cumsum(sizes[order])])
    starts = np.empty_like(sizes)
    starts[order] = edges[:-1]
    if drop_remainder:
        if sizes.min() != sizes.max():
            raise ValueError(
                "drop_remainder cannot give every member the same number of rows and keep groups "
                f"of {sizes.min()} to {sizes.max()} rows whole. Leave out one of the two."
            )
        edges = edges[: len(sizes) // members * members + 1]
    targets = np.split(starts[group], np.cumsum([len(ids) for ids, _, _ in tallies])[:-1])
    return GroupPlan(_bounds(edges, members, each), in_place), targets


def _bounds(edges: Any, members: int, each: int) -> list[int]:
    """The partitions' bounds. Groups are divided among members first, and then partitions."""
    each = min(each, (len(edges) - 1) // members)
    bounds = [0]
    for low, high in itertools.pairwise(_cuts(edges, members, each)):
        share = edges[low : high + 1]
        bounds += share[_cuts(share, each, 1)[1:]].tolist()
    return bounds


def _cuts(edges: Any, pieces: int, least: int) -> list[int]:
    """The indexes of the ``edges`` that give the most even pieces, of ``least`` groups or more."""
    cuts, last = [0], len(edges) - 1
    for left in range(pieces, 1, -1):
        ideal = edges[cuts[-1]] + (edges[-1] - edges[cuts[-1]]) / left
        after = int(edges.searchsorted(ideal))
        nearest = after - int(ideal - edges[after - 1] < edges[after] - ideal)
        cuts.append(min(max(nearest, cuts[-1] + least), last - (left - 1) * least))
    return [*cuts, last]


def targets_of(starts: Any, partition: Any) -> Any:
    """For each row, where its group is going to start."""
    import numpy as np

    return starts[np.unique(_ids(partition), return_inverse=True)[1]]


def check_whole(*stretches: tuple[Any, Any]) -> list[int]:
    """Count each partition's groups from its `runs`, and raise if a group is not in one piece."""
    import numpy as np

    ids = np.concatenate([ids for ids, _ in stretches if len(ids)])
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        raise ValueError(
            f"the group {distinct[counts > 1].tolist()[0]!r} is not in one piece. Take the ids "
            "from X, y, qid = gang.distribute(X, y, qid, groups=qid)."
        )
    return [len(ids) for ids, _ in stretches]
