"""Makes sure that every rank of LightGBM has rows of every common category.

LightGBM has one rank find the bins of a feature, from that rank's rows alone. The categories that
it lacks all fall into one bin, and the model cannot tell them apart.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

import dask
from distributed import Client, Future, wait

from dask_gang._runtime.annotations import HOME

#: The items of one of LightGBM's parts that have a value for each row.
_BY_ROW = ("data", "label", "weight", "init_score")
#: A category with fewer rows than this for each rank may be missing from one by chance.
_COMMON = 10


def mix_if_needed(client: Client, parts: list[Future[Any]]) -> list[Future[Any]]:
    """Return ``parts``, or as many mixed ones on the same workers if a rank lacks a category."""
    wait(parts)
    if any(part.status != "finished" for part in parts):
        return parts  # LightGBM reports the error.
    holders = client.who_has(parts)
    homes = [next(iter(holders[part.key])) for part in parts]
    if not client.submit(_lacks_categories, homes, *client.map(_tally, parts)).result():
        return parts

    # A worker's n-th part gives rows to the n-th part of every worker, or to its last.
    shares = [[i for i, at in enumerate(homes) if at == home] for home in dict.fromkeys(homes)]
    token = uuid.uuid4().hex
    graph: dict[Any, Any] = {}
    hands: list[list[Any]] = [[] for _ in parts]
    for share in shares:
        for turn, giver in enumerate(share):
            for rank, takers in enumerate(shares):
                key = f"deal_rows-{token}", giver, rank
                graph[key] = (_deal, parts[giver], giver, rank, len(shares))
                hands[takers[min(turn, len(takers) - 1)]].append(key)
    places = {(f"join_rows-{token}", index): home for index, home in enumerate(homes)}
    for place, part, hand in zip(places, parts, hands, strict=True):
        graph[place] = (_join, part, *hand)
    with dask.annotate(**{HOME: places.get}):
        return list(client.get(graph, list(places), sync=False))


def _tally(part: dict[str, Any]) -> dict[Any, Any]:
    """For each categorical column, the number of rows of each category."""
    data = part["data"]
    if "group" in part or not hasattr(data, "iloc") or not len(data):
        return {}  # A ranker's groups have to stay whole.
    columns = data.select_dtypes("category").items()
    return {name: column.value_counts(sort=False) for name, column in columns}


def _lacks_categories(homes: Sequence[str], *tallies: dict[Any, Any]) -> bool:
    lacks = False
    for name in {name for tally in tallies for name in tally}:
        found = [(home, t[name]) for home, t in zip(homes, tallies, strict=True) if name in t]
        counts = dict.fromkeys(homes, found[0][1].to_numpy() * 0)
        for home, tally in found:
            if not tally.index.categories.equals(found[0][1].index.categories):
                raise ValueError(
                    f"the partitions have different categories in {name!r}, which gives LightGBM "
                    "a wrong model. Fit it on the results of gang.distribute(X, y)."
                )
            counts[home] = counts[home] + tally.to_numpy()
        common = sum(counts.values()) >= _COMMON * len(counts)
        lacks |= not all(own[common].all() for own in counts.values())
    return lacks


def _deal(part: dict[str, Any], seed: int, rank: int, ranks: int) -> dict[str, Any]:
    import numpy as np

    rows = np.random.default_rng(seed).permutation(len(part["data"]))[rank::ranks]
    return {key: getattr(part[key], "iloc", part[key])[rows] for key in _BY_ROW if key in part}


def _join(part: dict[str, Any], *hands: dict[str, Any]) -> dict[str, Any]:
    """Replace the training rows of ``part`` by those dealt to it. Its evaluation sets stay."""
    import numpy as np
    import pandas as pd

    joined = dict(part)
    for key, first in hands[0].items():
        concat: Any = pd.concat if hasattr(first, "iloc") else np.concatenate
        joined[key] = concat([hand[key] for hand in hands])
    return joined
