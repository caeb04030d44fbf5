"""Private names of Dask's task graphs: looking into fused tasks, and arrays made of futures."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, Task, _execute_subgraph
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


def functions_in(task: Any) -> Iterator[Any]:
    """Each function that a task calls or passes on."""
    for item in contents(task):
        if callable(item) and not isinstance(item, type | GraphNode | functools.partial):
            yield item


def fused_groups(task: Any) -> set[str]:
    """The groups of the tasks that Dask has fused into this one."""
    keys = (key for item in contents(task) for key in _steps(item))
    return {key[0] for key in keys if isinstance(key, tuple) and isinstance(key[0], str)}


def samples(array: Any) -> list[Any]:
    """One task of each kind from an array that is made of a dataframe and nothing more."""
    layers = _planned_layers(array.__dask_graph__())
    if len(layers) != 1 or len(_layered(array.__dask_graph__()).layers) != 1:
        return []
    pairs = ((key, task) for key, task in layers[0].items() if isinstance(key, tuple))
    tasks = {key[0]: task for key, task in pairs if isinstance(task, Task | tuple)}
    return list(tasks.values())


def has_fused_tasks(graph: Any) -> bool:
    """Whether Dask has planned a part of it already, as when it makes an array of a dataframe."""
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
    # The scheduler may know a task that is no longer needed, and would add its new dependencies to
    # its old ones. That can make a circle.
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
    """The futures' keys are those of the array's blocks."""
    import dask.array

    layer: dict[Any, Any] = {future.key: future for future in futures}
    name = next(iter(layer))[0]
    expressions = sys.modules.get("dask.array._array_expr._collection")
    if expressions and dask.array.Array is expressions.Array:  # array.query-planning is on.
        return expressions.from_graph(layer, meta, chunks, list(layer), name)
    return dask.array.Array(layer, name, chunks, meta=meta)
