"""A gang's share of one worker, as the code that runs in the gang sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_gang._leases.allocator.shares import Stock, has_units
from dask_gang._spec import THREADS


class Share(NamedTuple):
    #: The number of threads, which is 1 if the gang's ``uses`` names none.
    threads: int
    #: For each resource with numbered units, such as GPUs, the numbers of those in the share.
    units: Mapping[str, Sequence[int]]


#: A `Share` as it comes out of a message.
SentShare = tuple[int, Mapping[str, Sequence[int]]]


def received(share: SentShare | None) -> Share | None:
    return None if share is None else Share(*share)


def as_share(stock: Stock, uses: Mapping[str, float], declared: Mapping[str, float]) -> Share:
    units = {
        resource: [index for index, amount in enumerate(amounts) if amount]
        for resource, amounts in stock.items()
        if has_units(resource, declared.get(resource, 0))
    }
    return Share(int(uses.get(THREADS, 1)), units)


def all_units(declared: Mapping[str, float]) -> dict[str, list[int]]:
    return {name: list(range(int(n))) for name, n in declared.items() if has_units(name, n)}
