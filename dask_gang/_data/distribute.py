"""Cuts collections into aligned partitions, and spreads them over a gang's members."""

from __future__ import annotations

import itertools
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, cast

import dask
from dask.typing import Key
from distributed import Client, Future

from dask_gang import _arguments
from dask_gang._data import categories, mixing, rows, sources
from dask_gang._data._dask.graphs import array_from_futures
from dask_gang._data.categories import Categories
from dask_gang._data.lineage import PAIRED
from dask_gang._data.measures import common_length, index_donors, index_of
from dask_gang._data.parts import Parts, fetch, parts_of
from dask_gang._data.sources import Source
from dask_gang._data.tables import Table, measure_paired
from dask_gang._hosting.call import wait_for_inputs
from dask_gang._runtime.annotations import HOME
from dask_gang._runtime.future import Work
from dask_gang._runtime.scope import current_block

#: One collection's partitions.
Column = Sequence["Future[Any]"]


@dataclass(frozen=True)
class _Options:
    """The arguments of ``distribute``, checked."""

    #: How many collections the user gets back. If the ids of the groups are not among them, the ids
    #: are one more input, after those.
    wanted: int
    #: None if the rows keep their order.
    seed: int | None
    #: The position of the groups' ids among the inputs.
    groups: int | None
    drop_remainder: bool


def start_distribute(
    client: Client,
    members: Sequence[str],
    datasets: Mapping[str | None, Parts],
    collections: Sequence[Any],
    *,
    shuffle: object,
    seed: object,
    groups: Any,
    drop_remainder: object,
    name: object,
) -> Work[tuple[Any, Parts]]:
    """Check the arguments of `Gang.distribute`, and start computing them.

    Call this in the gang's block, on the caller's thread. Run the returned coroutine function in
    that block too, on the client's event loop: it gives the user's result, and the partitions for
    the ranks. A worker is among the ``members`` once for each of its ranks, and ``datasets`` has
    what was distributed to them before.
    """
    if not collections:
        raise TypeError("distribute needs at least one array or dataframe")
    _arguments.flag(shuffle, "shuffle")
    _arguments.flag(drop_remainder, "drop_remainder")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    number = (
        secrets.randbits(63) if seed is None else _arguments.whole_number(seed, "seed", minimum=0)
    )
    inputs = [sources.check(collection) for collection in collections]
    position = None
    if groups is not None:
        position = next((i for i, c in enumerate(collections) if c is groups), len(inputs))
        if position == len(inputs):
            inputs.append(sources.check(groups, "groups"))
    options = _Options(
        len(collections), number if shuffle else None, position, bool(drop_remainder)
    )
    beside = [parts.categories for other, parts in datasets.items() if other != name]
    loaded = sources.load(client, members, inputs)
    return partial(_distribute, client, members, options, loaded, categories.longest(beside))


def start_group_sizes(client: Client, members: Sequence[str], ids: Any) -> Work[Any]:
    """The same as `start_distribute`, for `Gang.group_sizes`."""
    if not dask.is_dask_collection(ids):
        raise TypeError(
            f"group_sizes takes the ids that distribute returned, not a {type(ids).__name__}: "
            "X, y, qid = gang.distribute(X, y, qid, groups=qid)"
        )
    (loaded,) = sources.load(client, members, [sources.check(ids, "group_sizes")])
    return partial(_group_sizes, client, loaded)


async def _distribute(
    client: Client,
    members: Sequence[str],
    options: _Options,
    loaded: Sequence[Source],
    earlier: Categories,
) -> tuple[Any, Parts]:
    titles = [*(f"argument {index + 1}" for index in range(options.wanted)), "groups"]
    tables = await measure_paired(client, loaded, titles, earlier)
    lengths = [table.lengths for table in tables]
    if (total := common_length([table.measures for table in tables])) < len(members):
        raise ValueError(f"{total} rows cannot be spread over {len(members)} workers")
    # As many partitions as before, rounded up to the same number for each member.
    each = min(-(-max(map(len, lengths)) // len(members)), total // len(members))
    count = each * len(members)
    kept = total - total % len(members) if options.drop_remainder else total
    tasks = _Tasks(client, members)

    bounds, even = _even(kept, count), _even(total, count)
    in_place = options.seed is None
    if options.groups is not None:
        ids = tasks.recut(tables[options.groups], even)
        planned = tasks.plan_groups(ids, each, options)
        bounds, in_place = await fetch(client, client.submit(getitem, planned, 0))
    tables = tables[: options.wanted]
    columns = [tasks.recut(table, bounds if in_place else even) for table in tables]
    alignments = tasks.align(columns, tables)
    if not in_place and options.groups is not None:
        columns = tasks.group(columns, ids, planned, bounds)
    elif not in_place:
        columns, bounds = tasks.shuffle(columns, even, kept, options.seed)

    sizes = tuple(high - low for low, high in itertools.pairwise(bounds))
    results = [
        tasks.assemble(*arguments, sizes)
        for arguments in zip(tables, columns, alignments, strict=True)
    ]
    futures = tuple(future for column in columns for future in column)
    await wait_for_inputs(client, [*futures, *parts_of(results).futures], current_block.get().gang)
    keys = tuple(tuple(future.key for future in part) for part in zip(*columns, strict=True))
    known = categories.longest([table.categories for table in tables])
    parts = Parts(keys, options.wanted > 1, tasks.homes(len(sizes)), futures, categories=known)
    return tuple(results) if parts.zipped else results[0], parts


async def _group_sizes(client: Client, ids: Source) -> Any:
    import numpy as np

    stretches = client.map(mixing.runs, ids.futures, pure=False)
    counts = await fetch(client, client.submit(mixing.check_whole, *stretches))
    name = f"group_sizes-{uuid.uuid4().hex}"
    graph = {(name, index): (getitem, runs, 1) for index, runs in enumerate(stretches)}
    futures = client.get(graph, list(graph), sync=False)
    await wait_for_inputs(client, futures, current_block.get().gang)
    return array_from_futures(futures, (tuple(counts),), np.empty(0, "int64"))


def _even(total: int, count: int) -> list[int]:
    return [total * index // count for index in range(count + 1)]


def _name(step: str) -> str:
    return f"{step}-{uuid.uuid4().hex}"


class _Tasks:
    """Submits the tasks of one ``distribute``. A task with no member runs where its input is."""

    def __init__(self, client: Client, members: Sequence[str]) -> None:
        self._client = client
        self._members = members
        self._results = f"{PAIRED}-{uuid.uuid4().hex}"
        self._numbers = itertools.count()

    def homes(self, count: int) -> tuple[str, ...]:
        """The member of each of ``count`` partitions."""
        each = count // len(self._members)
        return tuple(member for member in self._members for _ in range(each))

    def _submit(
        self, tasks: Sequence[Any], step: str, inner: dict[Key, Any] | None = None, axes: int = 1
    ) -> Column:
        """Run the same number of ``tasks`` on each member, after the ``inner`` ones.

        The keys of ``tasks`` have the form of the block keys of an array with ``axes`` dimensions.
        """
        name = f"{self._results}-{next(self._numbers)}" if step == PAIRED else _name(step)
        zeros = [0] * (axes - 1)
        graph: dict[Key, Any] = {(name, index, *zeros): task for index, task in enumerate(tasks)}
        homes = dict(zip(graph, self.homes(len(graph)), strict=True))
        with dask.annotate(**{HOME: homes.get}):
            return list(self._client.get({**graph, **(inner or {})}, list(graph), sync=False))

    def recut(self, table: Table, bounds: Sequence[int]) -> Column:
        """Cut a collection at ``bounds``. Slices are cut at the source, so only they travel."""
        sizes, source = table.lengths, table.source
        pairs = enumerate(zip(source.futures, table.measuring, strict=True))
        partitions = [(table.reader(index), *pair) for index, pair in pairs]
        name, starts = _name("distribute_slice"), [0, *itertools.accumulate(sizes)]
        slices: dict[Key, Any] = {}
        joins = []
        for index, (low, high) in enumerate(itertools.pairwise(bounds)):
            pieces: list[Any] = []
            for old, start, stop in rows.overlaps(starts, low, high):
                if stop - start == sizes[old]:
                    pieces.append(partitions[old])
                else:
                    pieces.append((name, index, old))
                    slices[name, index, old] = (rows.cut, partitions[old], start, stop)
            joins.append((rows.join, *pieces))
        return self._submit(joins, PAIRED, slices, 1 + len(source.shape or ()))

    def align(self, columns: list[Column], tables: Sequence[Table]) -> list[str]:
        """Give frames their donors' indexes, by replacing entries of ``columns``.

        Returns a name for each column. Frames that have the same index get the same name.
        """
        donors, token = index_donors([table.measures for table in tables]), uuid.uuid4().hex
        for position, donor in donors.items():
            pairs = zip(columns[position], columns[donor], strict=True)
            tasks = [(rows.with_index_of, *pair) for pair in pairs]
            columns[position] = self._submit(tasks, PAIRED)
        indexes = [index_of(tables[donors.get(i, i)].measures) for i in range(len(tables))]
        return [
            f"{token}-{index.members}-{index.order}" if index else f"{token}-{position}"
            for position, index in enumerate(indexes)
        ]

    def shuffle(
        self, columns: list[Column], even: list[int], kept: int, seed: int | None
    ) -> tuple[list[Column], list[int]]:
        size, each = len(self._members), (len(even) - 1) // len(self._members)
        deals = [
            (mixing.deal_shuffled, seed, start, size, *partitions)
            for start, *partitions in zip(even[:-1], *columns, strict=True)
        ]
        bounds = [0]
        for member in range(size):
            start = bounds[-1]
            bounds += [start + cut for cut in _even(len(range(member, kept, size)), each)[1:]]
        return self._exchange(deals, columns, bounds), bounds

    def plan_groups(self, ids: Column, each: int, options: _Options) -> Future[Any]:
        tallies = self._submit([(mixing.tally, part) for part in ids], "distribute_tally")
        terms = len(self._members), each, options.seed, options.drop_remainder
        planned: Future[Any] = self._client.submit(mixing.plan_groups, *terms, *tallies)
        return planned

    def group(
        self, columns: list[Column], ids: Column, planned: Future[Any], bounds: list[int]
    ) -> list[Column]:
        each = (len(bounds) - 1) // len(self._members)
        name = _name("distribute_starts")
        starts: dict[Key, Any] = {
            (name, index): (mixing.pick, planned, 1, index) for index in range(len(ids))
        }
        deals = [
            (mixing.deal_groups, (mixing.targets_of, key, part), bounds[each::each], *partitions)
            for key, part, *partitions in zip(starts, ids, *columns, strict=True)
        ]
        return self._exchange(deals, columns, bounds, starts)

    def _exchange(
        self,
        deals: list[Any],
        columns: list[Column],
        bounds: list[int],
        inner: dict[Key, Any] | None = None,
    ) -> list[Column]:
        dealt, name = self._submit(deals, "distribute_deal", inner), _name("distribute_hand")
        each = (len(bounds) - 1) // len(self._members)
        hands: dict[Key, Any] = {}
        collects = []
        for member in range(len(self._members)):
            own = {(name, member, i): (getitem, deal, member) for i, deal in enumerate(dealt)}
            cuts = bounds[member * each : (member + 1) * each + 1]
            collects.append((mixing.collect, [cut - cuts[0] for cut in cuts], *own))
            hands.update(own.items())
        shares = self._submit(collects, "distribute_collect", hands)
        return [
            self._submit(
                [(mixing.pick, share, position, i) for share in shares for i in range(each)],
                PAIRED,
                axes=len(cast("tuple[Key, ...]", column[0].key)) - 1,
            )
            for position, column in enumerate(columns)
        ]

    def assemble(self, table: Table, column: Column, alignment: str, sizes: tuple[int, ...]) -> Any:
        source, meta = table.source, table.meta
        if source.shape is None:
            from dask_gang._data._dask import frames

            return frames.from_futures(column, meta, alignment)
        if source.local and type(meta := rows.for_dask(meta)) is not type(source.meta):
            # Ranks get the caller's own type, and the collection a view of the same memory.
            tasks = [(rows.for_dask, partition) for partition in column]
            column = self._submit(tasks, PAIRED, axes=1 + len(source.shape))
        return array_from_futures(column, (sizes, *((size,) for size in source.shape)), meta)
