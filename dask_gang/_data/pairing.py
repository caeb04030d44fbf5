"""Decides whether the rows of collections still belong together, position by position.

They do if every step that could reorder them was run once for all of them. Where a step was run for
one alone, only equal indexes can show that it did no harm. Without such proof they are refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from dask_gang._data.lineage import REORDERING, Effect, Lineage
from dask_gang._data.rows import Labels, Measure, RowsError

SELECT_TOGETHER = (
    "Select them from one dataframe, and convert them afterwards:\n"
    "    X, y = gang.distribute(frame[features], frame[label])\n"
    "    X, y = X.to_dask_array(), y.to_dask_array()\n"
    "or call frame = frame.persist() before you select, convert or persist them."
)
_FILTER_TOGETHER = (
    "Filter the dataframe before you select from it:\n"
    "    frame = frame[[*features, label]].dropna()\n"
    "    X, y = gang.distribute(frame[features], frame[label])"
)
_FUNCTIONS = (Effect.FUNCTION, Effect.SHUFFLING)


@dataclass(frozen=True)
class History:
    """What is known of one collection."""

    title: str
    lineage: Lineage
    #: What it is read from, if that is known.
    origins: frozenset[str] | None
    lengths: Sequence[int]
    index: Labels | None


def index_of(measures: Sequence[Measure]) -> Labels | None:
    """The summary of a whole index. It is the same wherever the partitions are cut."""
    members = order = offset = 0
    counting, tied = True, False
    for length, labels, _ in measures:
        if labels is None:
            return None
        members += labels.members
        order += labels.order + offset * labels.members
        counting &= not length or labels.counts_from in (0, offset)
        tied |= labels.tied
        offset += length
    return Labels(members % 2**64, order % 2**64, 0 if counting else None, tied)


def same_index(one: Labels | None, other: Labels | None) -> bool:
    return one is not None and other is not None and one[:2] == other[:2]


def check(histories: Sequence[History], functions: tuple[str, ...] = _FUNCTIONS) -> None:
    """``functions`` are the kinds of a user's functions that must not have run twice."""
    for one, other in itertools.combinations(histories, 2):
        surely_related = bool(
            one.lineage.keys() & other.lineage.keys()
            or (one.origins or set()) & (other.origins or set())
        )
        hidden = one.origins is None or other.origins is None
        if not surely_related and not (hidden and _from_frames(one) and _from_frames(other)):
            continue
        if doubt := _doubt(one, other, surely_related, functions):
            raise refusal(one, other, doubt, SELECT_TOGETHER)
        if _filtered_apart(one, other, surely_related):
            raise refusal(one, other, "they were filtered differently", _FILTER_TOGETHER)


def refusal(one: History, other: History, cause: str, remedy: str) -> RowsError:
    return RowsError(
        f"the rows of {one.title} and {other.title} may no longer belong together: "
        f"{cause}. {remedy}"
    )


def _filtered_apart(one: History, other: History, surely_related: bool) -> bool:
    """Dask often runs one filter for each of them, so it takes a difference in the results."""
    own, others = own_effects(one.lineage, other.lineage), own_effects(other.lineage, one.lineage)
    either = own | others
    if Effect.FILTER not in own & others or sum(one.lengths) != sum(other.lengths):
        return False
    if one.index is not None and other.index is not None and surely_related:
        relabelled = (Effect.NEW_INDEX, Effect.RELABEL, *_FUNCTIONS)
        if not any(effect.startswith(relabelled) for effect in either):
            return one.index.members != other.index.members
    same_cuts = len(one.lengths) == len(other.lengths) and Effect.RECUT not in either
    return same_cuts and either.isdisjoint(REORDERING) and one.lengths != other.lengths


def _doubt(
    one: History, other: History, surely_related: bool, functions: tuple[str, ...]
) -> str | None:
    own, others = own_effects(one.lineage, other.lineage), own_effects(other.lineage, one.lineage)
    moves = [effect for effect in REORDERING if effect in own | others]
    twice = sorted(effect for effect in own & others if effect.startswith(functions))
    if moves == [Effect.LOOKUP] and Effect.LOOKUP in own & others and one.lengths == other.lengths:
        moves = []  # It gives the same order for the same partitions.

    if one.index is not None and other.index is not None:
        if same_index(one.index, other.index):
            shuffles = any(effect.startswith(Effect.SHUFFLING) for effect in twice)
            shuffles |= moves == [Effect.SHUFFLE]
            renumbered = shuffles and one.index.counts_from is not None
            blurred = moves and (Effect.NEW_INDEX in own | others or one.index.tied)
            if not renumbered and not blurred:
                return None
        elif one.index.members == other.index.members and surely_related and not moves:
            return "they have the same index, in different orders"
    if moves:
        whom = "each of them apart" if moves[0] in own & others else "only one of them"
        return f"Dask runs {moves[0]} for {whom}"
    return f"Dask runs {twice[0]} for each of them apart" if twice else None


def _from_frames(history: History) -> bool:
    effects = history.lineage.values()
    return history.index is not None or any(Effect.FRAME in each for each in effects)


def own_effects(one: Lineage, other: Lineage) -> set[str]:
    return {effect for group in one.keys() - other.keys() for effect in one[group]}
