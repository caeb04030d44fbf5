"""Private names of Dask's task graphs: looking into fused tasks, and arrays made of futures."""

from __future__ import annotations

import functools
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dask._task_spec import (
    Alias,
    DataNode,
    GraphNode,
    Task,
    _execute_subgraph,
    convert_legacy_graph,
)
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.typing import Key
from distributed import Future


def contents(task: Any) -> Iterator[Any]:
    """The task, and all the tasks and values within it."""
    stack = [task]
    while stack:
        yield (item := stack.pop())
        if isinstance(item, Task):
            stack += [item.func, *item.args, item.kwargs]
        elif isinstance(item, functools.partial):
            stack += [item.func, *item.args, item.keywords]
        elif isinstance(item, DataNode):
            stack.append(item.value)
        elif isinstance(item, dict | list | tuple):
            stack += item.values() if isinstance(item, dict) else item


def functions_in(task: Any) -> Iterator[tuple[str, Any]]:
    """Each function that a task calls or passes on, with the name of its step before fusion."""
    for key, step in _steps(task).items():
        for name, function in functions_in(step):
            yield name if _steps(step) else group_of(key), function
    for item in contents(task.args[1:] if _steps(task) else task):
        if callable(item) and not isinstance(item, type | GraphNode | functools.partial):
            yield group_of(getattr(task, "key", "")), item


def group_of(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def fused_groups(task: Any) -> set[str]:
    """The groups of the tasks that Dask has fused into this one."""
    keys = (key for item in contents(task) for key in _steps(item))
    return {key[0] for key in keys if isinstance(key, tuple) and isinstance(key[0], str)}


class Base(NamedTuple):
    """The tasks with which an array starts, such as those that convert a dataframe."""

    name: str
    tasks: Mapping[Key, Any]

    def blocks(self) -> list[Any]:
        """The keys of the base's blocks, in order.

        The frame's partitions may have the same name, but shorter keys.
        """
        keys = [key for key in self.tasks if isinstance(key, tuple) and key[0] == self.name]
        longest = max(map(len, keys), default=0)
        return sorted(key for key in keys if len(key) == longest)

    def samples(self) -> list[Any]:
        """One task of each kind."""
        pairs = ((key, task) for key, task in self.tasks.items() if isinstance(key, tuple))
        return list({key[0]: t for key, t in pairs if isinstance(t, Task | tuple)}.values())

    def last_steps(self) -> Iterator[Task]:
        """The steps that lead to the first block, last first, as long as each has one input."""
        graph = dict(self.tasks)
        task = graph.get((self.name, 0))
        while isinstance(task, GraphNode):
            if isinstance(task, Task) and (steps := _steps(task)):
                graph.update(steps)
                task = steps[task.args[1]]
            elif len(task.dependencies) == 1:
                if isinstance(task, Task):
                    yield task
                task = graph.pop(next(iter(task.dependencies)), None)
            else:
                return


def bases(array: Any) -> list[Base]:
    graph = _layered(array.__dask_graph__())
    return [
        Base(name if len(graph.layers) > 1 else array.name, layer)
        for name, layer in graph.layers.items()
        if isinstance(layer, MaterializedLayer) and not graph.dependencies[name]
    ]


def can_rebase(array: Any) -> bool:
    """Whether `rebase` may rename the array's tasks. A P2P rechunk relies on their names."""
    return not any("p2p" in name for name in _layered(array.__dask_graph__()).layers)


def rebase(arrays: Sequence[Any], blocks: Mapping[Any, Any]) -> tuple[dict[Key, Any], list[Any]]:
    """A graph in which some bases' ``blocks`` have other tasks, and each array's keys in it.

    All that depends on them gets new keys, since the scheduler may have results for the old ones.
    """
    merged = HighLevelGraph.merge(*(_layered(array.__dask_graph__()) for array in arrays))
    replaced, token = {key[0] for key in blocks}, uuid.uuid4().hex
    changed = set(replaced)
    while more := {n for n, inputs in merged.dependencies.items() if inputs & changed} - changed:
        changed |= more
    later = {key: t for name in changed - replaced for key, t in merged.layers[name].items()}
    keys: dict[Any, Any] = {
        key: (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"
        for key in (*blocks, *later)
    }
    graph = {key: t for n in merged.layers.keys() - changed for key, t in merged.layers[n].items()}
    for key, task in convert_legacy_graph(later, {*graph, *keys}).items():
        inputs = {old: keys[old] for old in task.dependencies if old in keys}
        graph[keys[key]] = task.substitute(inputs, key=keys[key])
    graph.update({keys[key]: task for key, task in blocks.items()})
    return graph, [[keys[key] for key in flatten(array.__dask_keys__())] for array in arrays]


def has_fused_tasks(graph: Any) -> bool:
    """Whether a part of the graph is fused already, as that of an array made from a dataframe."""
    return any(_steps(task) for layer in _planned_layers(graph) for task in layer.values())


def merge(graphs: Sequence[Any], keys: Sequence[Any]) -> HighLevelGraph:
    """One graph, in which a step that Dask has fused into several tasks is computed only once."""
    merged = HighLevelGraph.merge(*map(_layered, graphs))
    hosts = defaultdict(set)
    for layer in _planned_layers(merged):
        for key, task in layer.items():
            for step in () if isinstance(task, Alias) else _steps(task) or [key]:
                hosts[step].add(key)
    layers = dict(merged.layers)
    for name, layer in merged.layers.items():
        if isinstance(layer, MaterializedLayer):
            opened: dict[Key, Any] = {}
            for key, task in layer.items():
                if any(len(hosts[step]) > 1 for step in _steps(task)):
                    opened.update({**_steps(task), key: Alias(key, task.args[1])})
            if opened:
                layers[name] = MaterializedLayer({**layer, **opened}, layer.annotations)
    # Cull the tasks that are no longer needed. The scheduler may know one of them, and would add
    # its new dependencies to its old ones, which can make a cycle.
    return HighLevelGraph(layers, merged.dependencies).cull(set(flatten(keys)))


def _layered(graph: Any) -> HighLevelGraph:
    if isinstance(graph, HighLevelGraph):
        return graph
    return HighLevelGraph.from_collections(f"graph-{id(graph)}", graph)


def _planned_layers(graph: Any) -> list[Any]:
    layers = _layered(graph).layers.values()
    return [layer for layer in layers if isinstance(layer, MaterializedLayer)]


def _steps(task: Any) -> Mapping[Key, Any]:
    return task.args[0] if isinstance(task, Task) and task.func is _execute_subgraph else {}


def array_from_futures(futures: Sequence[Future[Any]], chunks: Any, meta: Any) -> Any:
    """A Dask array of futures, whose keys must already have the form of an array's block keys."""
    import dask.array

    layer: dict[Any, Any] = {future.key: future for future in futures}
    name = next(iter(layer))[0]
    expressions = sys.modules.get("dask.array._array_expr._collection")
    if expressions and dask.array.Array is expressions.Array:  # array.query-planning is on.
        return expressions.from_graph(layer, meta, chunks, list(layer), name)
    return dask.array.Array(layer, name, chunks, meta=meta)
