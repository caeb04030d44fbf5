"""Turns the keys of a rank's partitions into ``rank.parts`` and ``rank.datasets``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask.typing import Key

from dask_gang._gangs.messages import OpenRank


def keys_of(rank: OpenRank) -> set[Key]:
    """All the keys whose values `fill` needs."""
    return {key for _, parts, _ in rank.datasets for _, keys in parts for key in keys}


def fill(rank: OpenRank, values: Mapping[Key, Any]) -> tuple[list[Any], dict[str, list[Any]]]:
    """Return ``rank.parts`` and ``rank.datasets``, given the value of each key."""
    filled = {
        name: [
            tuple(values[key] for key in keys) if zipped else values[keys[0]] for _, keys in parts
        ]
        for name, parts, zipped in rank.datasets
    }
    return filled.get(None, []), {name: own for name, own in filled.items() if name is not None}
