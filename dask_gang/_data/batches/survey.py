"""Plans the collections of a `Batches`, and computes each partition once to count and hash it.

Every later reading is compared with these hashes. So rows that were paired here stay paired.
"""

from __future__ import annotations

import math
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.threaded
from dask.core import flatten
from dask.typing import Key
from distributed import Client, Future

from dask_gang._channel.client import ask_scheduler
from dask_gang._dask.client import runs_on
from dask_gang._data import categories, further, lineage, pairing, rows, sources
from dask_gang._data._dask import graphs, recipes
from dask_gang._data._dask.recipes import Graph, Planned
from dask_gang._data.categories import Categories
from dask_gang._data.measures import Measure, common_length, index_donors, measure
from dask_gang._data.messages import TraceRows
from dask_gang._data.sources import Source
from dask_gang._runtime import clients
from dask_gang._runtime.loops import running_loop

#: Ranks compute a task themselves, again for each partition, if at most this many partitions need
#: it, as with ``map_overlap``. Workers hold the result of a task that more partitions need.
_REPEATS = 3


class Recipe(NamedTuple):
    """How a rank gets the partitions."""

    graph: Graph
    #: The key of each partition of each collection.
    columns: Sequence[Sequence[Key]]
    #: The keys that workers hold and several partitions of one collection need, such as a mean.
    reused: frozenset[Key]


@dataclass(frozen=True)
class Column:
    """What the survey has found out about one collection."""

    lengths: Sequence[int]
    #: The hash of each partition. None if it cannot be hashed, or is local and so cannot change.
    fingerprints: Sequence[int | None]
    categories: Categories
    recodes: bool
    #: For `rows.with_types`, the common type of each column whose partitions differ in it.
    types: Mapping[int, Any]
    #: The position of the collection whose index this one takes: see `measures.index_donors`.
    donor: int | None
    #: How many values a row has.
    width: int
    local: bool


Survey = Sequence[Column]


class _Look(NamedTuple):
    """What the survey has found out about one partition."""

    measure: Measure
    categories: Categories
    types: tuple[Any, ...]


class _Graphs:
    """A `sources.Starter` that computes nothing, and only gathers the tasks."""

    is_lazy = True

    def __init__(self) -> None:
        self.graph: Graph = {}

    def start(self, collections: Sequence[Any]) -> list[list[Any]]:
        if not collections:
            return []
        keys = [list(flatten(collection.__dask_keys__())) for collection in collections]
        merged = graphs.merge([collection.__dask_graph__() for collection in collections], keys)
        self.graph.update(recipes.as_tasks(merged))
        return [[Planned(key, self.graph) for key in each] for each in keys]

    def map(self, function: Any, partitions: Sequence[Any]) -> list[Any]:
        name = f"{function.__name__}-{uuid.uuid4().hex}"
        for index, partition in enumerate(partitions):
            self.graph[name, index] = recipes.task((name, index), function, [partition.key])
        return [Planned((name, index), self.graph) for index in range(len(partitions))]

    def send(self, data: Any) -> Source:
        key = (f"batches_input-{uuid.uuid4().hex}", 0)
        self.graph[key] = recipes.constant(key, data)
        return sources.local([Planned(key, self.graph)], data)


def start(
    client: Client | None, inputs: Sequence[Any], earlier: Any
) -> tuple[Recipe, list[Future[Any]], Any]:
    """Start the survey of checked inputs.

    Returns the recipe, the futures that the recipe needs, and the survey or its future. ``earlier``
    is the survey of the `Batches` whose categories these continue, or its future, or None.
    """
    graph, loaded = _load(client, inputs)
    columns = [[partition.key for partition in source.futures] for source in loaded]
    everything = [key for keys in columns for key in keys]
    graph, theirs = recipes.cull(graph, everything)
    held = _left_to_dask(graph, columns)
    streamed, needed = recipes.cull(graph, everything, held)
    remote = [keys for keys, source in zip(columns, loaded, strict=True) if not source.local]
    if client is None and theirs:
        raise ValueError("these collections are on a cluster, so Batches needs its client")

    # Only the scheduler knows how persisted partitions came about.
    lineages = None
    if len(remote) > 1 and not theirs:
        lineages = lineage.trace(recipes.task_states(graph), remote)
    tasks, last = _surveying(graph, loaded, columns, lineages, earlier)
    wanted = [last, *(needed - theirs)]
    tasks, _ = recipes.cull({**graph, **tasks}, wanted)
    if client is None or not (remote or isinstance(earlier, Future)):
        survey, *values = dask.threaded.get(recipes.unspent(tasks), wanted)
        streamed |= {k: recipes.constant(k, v) for k, v in zip(wanted[1:], values, strict=True)}
        return Recipe(streamed, columns, frozenset()), [], survey
    futures = {key: Future[Any](key, client) for key in theirs}
    survey, *made = client.get({**futures, **tasks}, wanted, sync=False)
    return Recipe(streamed, columns, _reused(streamed, columns)), [*futures.values(), *made], survey


def _reused(graph: Graph, columns: Sequence[Sequence[Key]]) -> frozenset[Key]:
    uses = (Counter(k for key in keys for k in recipes.cull(graph, [key])[1]) for keys in columns)
    return frozenset(key for each in uses for key, count in each.items() if count > 1)


def _load(client: Client | None, inputs: Sequence[Any]) -> tuple[Graph, list[Source]]:
    can_wait = client is not None and not runs_on(client, running_loop())
    loaded = sources.load_with(starter := _Graphs(), inputs, with_further=can_wait)
    if client is not None and any(source.further for source in loaded):
        # Arrays with further steps are cut at rows that have to be counted first, so the workers
        # compute and hold all the collections that are not local.
        lazy = [index for index, source in enumerate(loaded) if not source.local]
        held = sources.load(client, (), [inputs[index] for index in lazy])
        held = clients.call_sync(client, partial(further.complete, client, held))
        for index, source in zip(lazy, held, strict=True):
            loaded[index] = source
        return {k: n for k, n in starter.graph.items() if recipes.is_constant(n)}, loaded
    return starter.graph, loaded


def _left_to_dask(graph: Graph, columns: Sequence[Sequence[Key]]) -> set[Key]:
    """The tasks whose results workers hold, because a rank would have to read too much for them.

    Those are the tasks that many partitions share, and the partitions that come out of a shuffle.
    """
    shared = recipes.shared(graph, columns, _REPEATS)
    kinds = {graphs.group_of(key): node for key, node in graph.items() if isinstance(key, tuple)}
    shuffles = {
        name for name, n in kinds.items() if lineage.Effect.SHUFFLE in lineage.effects_of(n)
    }
    gathered = set()
    for key in (key for keys in columns for key in keys):
        tasks, inputs = recipes.cull(graph, [key], shared)
        inputs &= shared
        if (
            len(inputs) > _REPEATS
            or any(recipes.is_barrier(graph[each]) for each in inputs)
            or not shuffles.isdisjoint(map(graphs.group_of, tasks))
        ):
            gathered.add(key)
    return shared | gathered


def _surveying(
    graph: Graph,
    loaded: Sequence[Source],
    columns: Sequence[Sequence[Key]],
    lineages: Sequence[lineage.Lineage] | None,
    earlier: Any,
) -> tuple[Graph, Key]:
    """The tasks of the survey, and the key of the last. Local data is measured here and now."""
    token, tasks = uuid.uuid4().hex, {}
    with_index = sum(source.shape is None for source in loaded) > 1
    for position, (source, keys) in enumerate(zip(loaded, columns, strict=True)):
        for index, partition in enumerate(keys):
            key = (f"batches_measure-{token}", position, index)
            if source.local:
                tasks[key] = recipes.constant(key, _look(with_index, False, graph[partition]()))
            else:
                tasks[key] = recipes.task(key, _look, [partition], with_index, True)
    outlines = [replace(source, futures=(), further=None) for source in loaded]
    last, before = f"batches_survey-{token}", f"batches_earlier-{token}"
    if isinstance(earlier, Future):
        inputs = [earlier.key, *tasks]
    else:
        inputs = [before, *tasks]
        tasks[before] = recipes.constant(before, earlier or ())  # type: ignore[index]
    conclude = recipes.task(last, _conclude, inputs, outlines, columns, lineages)
    return {**tasks, last: conclude}, last  # type: ignore[dict-item]


def _look(with_index: bool, with_rows: bool, partition: Any) -> _Look:
    found = measure(partition, with_index, with_rows)
    return _Look(found, categories.of(partition), rows.types_of(partition))


def _conclude(
    loaded: Sequence[Source],
    columns: Sequence[Sequence[Key]],
    lineages: Sequence[lineage.Lineage] | None,
    earlier: Survey,
    *looks: _Look,
) -> Survey:
    """Check that the rows are paired, and put the survey together from the ``looks``.

    This runs as a task, so that an asynchronous client can pass a `Batches` on without waiting.
    """
    rest = iter(looks)
    found = [[next(rest) for _ in keys] for keys in columns]
    measures = [[look.measure for look in column] for column in found]
    remote = [index for index, source in enumerate(loaded) if not source.local]
    if len(remote) > 1:
        if lineages is None:
            client, question = clients.find_client(None), TraceRows([columns[i] for i in remote])
            lineages = clients.call_sync(client, partial(ask_scheduler, client, question))
        pairing.check(
            [
                loaded[index].evidence(f"argument {index + 1}", own, measures[index])
                for index, own in zip(remote, lineages, strict=True)
            ]
        )
    common_length(measures)
    known = categories.longest([column.categories for column in earlier])
    donors, survey = index_donors(measures), []
    for index, source in enumerate(loaded):
        kinds = {look.measure.categories: look.categories for look in found[index]}
        united = categories.unite(*kinds.values())
        continued = categories.continuing(known, united, categories.of(source.meta))
        column = Column(
            lengths=[each.length for each in measures[index]],
            fingerprints=[each.fingerprint for each in measures[index]],
            categories={**united, **continued},
            recodes=len(kinds) > 1 or bool(continued),
            types=_common_types(found[index], of_pandas=source.shape is None),
            donor=donors.get(index),
            width=_width(source),
            local=source.local,
        )
        survey.append(column)
    return survey


def _common_types(looks: Sequence[_Look], of_pandas: bool) -> dict[int, Any]:
    """The common type of each column whose partitions differ in type, by the column's position.

    Parquet's integers, for example, come as floats from just those files that lack a value. The
    type of a batch must not depend on which partitions its rank happens to read.
    """
    columns = zip(*(look.types for look in looks if look.measure.length), strict=False)
    distinct = ([*dict.fromkeys(types)] for types in columns)
    return {
        position: rows.common_type(types, of_pandas)
        for position, types in enumerate(distinct)
        if len(types) > 1 and all(each is not None for each in types)
    }


def _width(source: Source) -> int:
    if rows.is_sparse(source.meta) and source.shape:
        # A guess: the shape does not tell how many values a sparse row has.
        return min(source.shape[0], 100)
    cells = math.prod(source.meta.shape[1:] if source.shape is None else source.shape)
    return 1 if math.isnan(cells) else max(int(cells), 1)
