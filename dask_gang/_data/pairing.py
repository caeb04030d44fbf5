"""The verdict on whether the rows of collections belong together. All of it is pure.

Rows pair as they would if the same code ran in pandas or NumPy. Dask can break that in two ways: it
may run one step twice, once for each collection, and its sorts, merges and shuffles do not give
pandas' order. After either, only an index that tells the rows apart can show that no harm was done.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from dask_gang._data.lineage import REORDERING, Effect, Lineage
from dask_gang._data.measures import Labels, Measure, index_of
from dask_gang._errors import RowsError

SELECT_TOGETHER = (
    "Select them from one dataframe, and convert them afterwards:\n"
    "    X, y = gang.distribute(frame[features], frame[label])\n"
    "    X, y = X.to_dask_array(), y.to_dask_array()\n"
    "or call frame = frame.persist() before you select, convert or persist them."
)


@dataclass(frozen=True)
class Evidence:
    """What is known of one collection."""

    title: str
    lineage: Lineage
    measures: Sequence[Measure]
    #: Tokens of the files or other inputs that the collection is read from, if those are known.
    origins: frozenset[str] | None = None
    #: The steps that were planned with the other collections in view, so that none runs twice.
    planned: Collection[str] = ()

    @cached_property
    def lengths(self) -> list[int]:
        return [measure.length for measure in self.measures]

    @cached_property
    def index(self) -> Labels | None:
        return index_of(self.measures)


def check(collections: Sequence[Evidence]) -> None:
    """Raise `RowsError` unless the collections can be paired by cutting them at the same rows."""
    for one, other in itertools.combinations(collections, 2):
        if cause := doubt(one, other):
            raise _refusal(one, other, cause)


def check_partitions(collections: Sequence[Evidence]) -> None:
    """Raise `RowsError` unless the collections' partitions can go to the ranks as they are."""
    for one, other in itertools.combinations(collections, 2):
        # Collections of different lengths, such as two splits, are not meant to be paired.
        if sum(one.lengths) == sum(other.lengths):
            check([one, other])
            if one.lengths != other.lengths:
                raise _refusal(one, other, "their partitions have different lengths")
    for each in collections:
        if len({measure.categories for measure in each.measures if measure.length}) > 1:
            raise RowsError(
                f"the partitions of {each.title} have different categories, so a code would mean "
                "something else on each member. Reserve by size and call gang.distribute(X, y), "
                "or call frame = frame.categorize() before you persist."
            )


def doubt(one: Evidence, other: Evidence) -> str | None:
    """Why the rows of two collections may not belong together, or None if they do."""
    related = bool(
        one.lineage.keys() & other.lineage.keys()
        or (one.origins or set()) & (other.origins or set())
    )
    # Two frames of unknown origin may be related although they share no step, because Dask gives
    # the reading of each selection of columns another name.
    hidden = one.origins is None or other.origins is None
    if not related and not (hidden and _is_from_frame(one) and _is_from_frame(other)):
        return None

    own, others = _own_effects(one, other), _own_effects(other, one)
    moves = [effect for effect in REORDERING if effect in own | others]
    if moves == [Effect.LOOKUP] and Effect.LOOKUP in own & others and one.lengths == other.lengths:
        moves = []  # Such a merge gives the same order for the same partitions.
    # A function that is only in planned steps was applied to each by the user, as in pandas.
    unplanned = _own_effects(one, other, one.planned) | _own_effects(other, one, other.planned)
    twice = sorted(e for e in own & others & unplanned if e.startswith(Effect.FUNCTION))

    if (a := one.index) is not None and (b := other.index) is not None and a.members == b.members:
        if a.order != b.order and related and not moves and not twice:
            return "they have the same index, in different orders"
        # A named index that counts is a column of ids, unless a user's function may have made it.
        is_ids = (
            a.named and b.named and not any(e.startswith(Effect.FUNCTION) for e in own | others)
        )
        counts = (a.counts_from is not None or b.counts_from is not None) and not is_ids
        blurred = counts or a.tied or b.tied or Effect.NEW_INDEX in own | others
        if a.order == b.order and not blurred:
            return None
    if moves:
        whom = "each of them apart" if moves[0] in own & others else "only one of them"
        return f"Dask runs {moves[0]} for {whom}"
    return f"Dask runs {twice[0]} for each of them apart" if twice else None


def _own_effects(one: Evidence, other: Evidence, without: Collection[str] = ()) -> set[str]:
    steps = one.lineage.keys() - other.lineage.keys()
    return {effect for step in steps if step[0] not in without for effect in one.lineage[step]}


def _is_from_frame(one: Evidence) -> bool:
    return one.index is not None or any(Effect.FRAME in each for each in one.lineage.values())


def _refusal(one: Evidence, other: Evidence, cause: str) -> RowsError:
    return RowsError(
        f"the rows of {one.title} and {other.title} may no longer belong together: "
        f"{cause}. {SELECT_TOGETHER}"
    )
