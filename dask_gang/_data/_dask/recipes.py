"""Private names of Dask's tasks: graphs that are computed in a rank, a partition at a time."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import dask
from dask._task_spec import DataNode, Task, TaskRef, convert_legacy_graph
from dask.core import toposort
from dask.local import get_sync
from dask.typing import Key
from distributed import Client, Future, futures_of
from distributed.shuffle._core import P2PBarrierTask

from dask_gang._data._dask import graphs
from dask_gang._data.rows import is_a

#: Tasks by their keys. What a task needs and the graph lacks is held by workers.
Graph = dict[Key, Any]


class Planned:
    """A partition that is yet to be computed. While frames are planned, it stands for a future."""

    def __init__(self, key: Key, graph: Graph) -> None:
        self.key, self.graph = key, graph

    def __dask_tokenize__(self) -> Key:
        return self.key


def as_tasks(graph: Mapping[Any, Any]) -> Graph:
    """Convert a graph to Dask's `Task` objects, and leave out the futures that are in it."""

    def is_future(key: Key, node: Any) -> bool:
        return isinstance(node, Future) and node.key == key

    nodes = {k: n.value if _wraps_future(n) else n for k, n in dict(graph).items()}
    tasks = {key: node for key, node in nodes.items() if not is_future(key, node)}
    return dict(convert_legacy_graph(tasks, set(nodes)))


def _wraps_future(node: Any) -> bool:
    return isinstance(node, DataNode) and isinstance(node.value, Future)


def client_behind(collections: Iterable[Any]) -> Client | None:
    """The client that has persisted a part of one of the collections, or None.

    Use that client: a graph from another one might reach the scheduler before the persisted one.
    """
    for collection in filter(dask.is_dask_collection, collections):
        if is_a(collection, "dask.array", "Array"):
            found = futures_of(collection)
        else:  # Building the graph of a lazy dataframe may compute.
            found = graphs.contents([node.operands for node in collection.expr.walk()])
        for item in found:
            if isinstance(item, Future) and item.client is not None:
                client: Client = item.client
                return client
    return None


def task(key: Key, function: Any, inputs: Sequence[Key], *constants: Any) -> Any:
    """A task that calls ``function(*constants, *values of the inputs)``."""
    return Task(key, function, *(DataNode(None, c) for c in constants), *map(TaskRef, inputs))


def constant(key: Key, value: Any) -> Any:
    return DataNode(key, value)


def is_constant(node: Any) -> bool:
    return isinstance(node, DataNode)


def is_barrier(node: Any) -> bool:
    """Whether the tasks after ``node`` read from a P2P shuffle or rechunk, as only workers can."""
    return isinstance(node, P2PBarrierTask)


def cull(graph: Graph, keys: Iterable[Key], given: Collection[Key] = ()) -> tuple[Graph, set[Key]]:
    """The tasks that ``keys`` need, and their inputs: what is ``given``, or not in the graph."""
    tasks: Graph = {}
    inputs, stack = set(), list(keys)
    while stack:
        if (key := stack.pop()) in given or key not in graph:
            inputs.add(key)
        elif key not in tasks:
            tasks[key] = graph[key]
            stack += graph[key].dependencies
    return tasks, inputs


def compute(tasks: Graph, inputs: Mapping[Key, Any], keys: Sequence[Key]) -> list[Any]:
    """Compute ``keys`` on this thread. ``tasks`` and the keys of ``inputs`` come from `cull`."""
    given = {key: DataNode(key, value) for key, value in inputs.items()}
    return list(get_sync({**unspent(tasks), **given}, list(keys)))


def unspent(tasks: Graph) -> Graph:
    """The same tasks, but with a copy of each that holds a random generator.

    Running such a task, as in Dask's seeded ``choice``, advances its generator. A worker unpickles
    a new copy each time, so it would get other numbers than a second run here.
    """

    def has_generator(node: Any) -> bool:
        kinds = "BitGenerator", "Generator", "RandomState"
        items = graphs.contents(node) if isinstance(node, Task) else ()
        return any(is_a(item, "numpy.random", *kinds) for item in items)

    return {key: copy.deepcopy(n) if has_generator(n) else n for key, n in tasks.items()}


def shared(graph: Graph, columns: Sequence[Sequence[Key]], most: int) -> set[Key]:
    """The last tasks that more than ``most`` partitions of one collection need, such as a mean."""
    users: dict[Key, set[tuple[int, int]]] = defaultdict(set)
    for column, keys in enumerate(columns):
        for index, key in enumerate(keys):
            users[key].add((column, index))
    needs = {key: node.dependencies & graph.keys() for key, node in graph.items()}
    found = set()
    for key in reversed(toposort(graph, dependencies=needs)):
        own = users.pop(key, set())
        counts = [0] * len(columns)
        for column, _ in own:
            counts[column] += 1
        if is_barrier(graph[key]) or (max(counts) > most and not is_constant(graph[key])):
            found.add(key)
        else:
            for needed in needs[key]:
                users[needed] |= own
    return found


class _TaskState:
    """A stand-in for the scheduler's `TaskState`, with what `lineage.trace` reads of one."""

    run_id = None

    def __init__(self, key: Key, node: Any) -> None:
        self.key, self.run_spec = key, node
        self.group = SimpleNamespace(name=graphs.group_of(key))
        self.dependencies: set[_TaskState] = set()


def task_states(graph: Graph) -> dict[Key, Any]:
    states = {key: _TaskState(key, node) for key, node in graph.items()}
    for state in states.values():
        state.dependencies = {states[key] for key in state.run_spec.dependencies}
    return states
