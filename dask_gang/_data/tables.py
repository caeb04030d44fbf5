"""Collections on the cluster that have been measured, and whose rows are known to be paired."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Client, Future

from dask_gang._channel.client import ask_scheduler
from dask_gang._data import categories, further, pairing
from dask_gang._data.categories import Categories
from dask_gang._data.measures import GIVE_A_SEED, Measure, measure
from dask_gang._data.messages import TraceRows
from dask_gang._data.parts import fetch
from dask_gang._data.sources import Source
from dask_gang._errors import RowsError


@dataclass(frozen=True)
class Table:
    source: Source
    measures: Sequence[Measure]
    #: The tasks that took the measures.
    measuring: Sequence[Future[Any]]
    #: The categories of all partitions together, and whether some partition needs recoding to them.
    categories: Categories
    recodes: bool

    @property
    def lengths(self) -> list[int]:
        return [each.length for each in self.measures]

    @property
    def meta(self) -> Any:
        """A partition without rows."""
        return categories.recode(self.source.meta, self.categories)

    def reader(self, index: int) -> Callable[..., Any]:
        """The function through which tasks read a partition. See `_read`."""
        first = None if self.source.local else self.measures[index]
        return partial(_read, first, self.categories if self.recodes else {})


def _read(
    first: Measure | None, wanted: Categories, partition: Any, now: Measure | None = None
) -> Any:
    """Raise if a partition differs from its ``first`` measure, and else recode it to ``wanted``.

    If Dask computes a lost partition again, its rows must fit those that were not lost. Passing the
    present measure as ``now`` saves hashing them here. It comes from a task that Dask then runs
    again as well.
    """
    if first is not None:
        now = now or measure(partition, with_rows=True)
        if (now.length, now.fingerprint) != (first.length, first.fingerprint):
            raise RowsError(
                "Dask has computed a lost partition again, and got other rows than the first "
                f"time, or another order. {GIVE_A_SEED}"
            )
    return categories.recode(partition, wanted)


async def measure_paired(
    client: Client, loaded: Sequence[Source], titles: Sequence[str], earlier: Categories
) -> list[Table]:
    """Measure the collections, and raise `RowsError` if their rows may not belong together.

    Categories that Dask has to find in the rows continue the ``earlier`` ones.
    """
    loaded = await further.complete(client, loaded)
    # An array's own chunks will not do: they may have been counted in an earlier computation.
    several = sum(source.shape is None for source in loaded) > 1
    measuring = [
        client.map(measure, each.futures, with_index=several, with_rows=not each.local, pure=False)
        for each in loaded
    ]
    measures = await fetch(client, measuring)
    remote = [i for i, source in enumerate(loaded) if not source.local]
    if len(remote) > 1:
        question = TraceRows([[future.key for future in loaded[i].futures] for i in remote])
        lineages = dict(zip(remote, await ask_scheduler(client, question), strict=True))
        pairing.check(
            [loaded[i].evidence(titles[i], each, measures[i]) for i, each in lineages.items()]
        )
    return [
        Table(source, own, tasks, *await _categories(client, source, own, earlier))
        for source, own, tasks in zip(loaded, measures, measuring, strict=True)
    ]


async def _categories(
    client: Client, source: Source, measures: Sequence[Measure], earlier: Categories
) -> tuple[Categories, bool]:
    # One partition stands for all those that have the same categories.
    kinds: dict[int | None, Future[Any]] = {}
    for each, future in zip(measures, source.futures, strict=True):
        kinds.setdefault(each.categories, future)
    if not kinds.keys() - {None}:
        return {}, False
    found = client.map(categories.of, list(kinds.values()), pure=False)
    united = await fetch(client, client.submit(categories.unite, *found, pure=False))
    continued = categories.continuing(earlier, united, categories.of(source.meta))
    return {**united, **continued}, len(kinds) > 1 or bool(continued)
