"""Private names of Dask's task graphs: looking into fused tasks, and arrays made of futures."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dask._task_spec import Alias, DataNode, Task, _execute_subgraph
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.typing import Key
from distributed import Future


def calls_in(task: Any) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Each function that a task calls or passes on, with its keyword arguments if they show."""
    stack = [task]
    while stack:
        item = stack.pop()
        if isinstance(item, Task | functools.partial):
            options = item.kwargs if isinstance(item, Task) else item.keywords
            yield item.func, options
            stack += [*item.args, *options.values()]
            if isinstance(item.func, functools.partial):
                stack.append(item.func)
        elif isinstance(item, DataNode):
            stack.append(item.value)
        elif isinstance(item, dict):
            yield None, item
            stack += item.values()
        elif isinstance(item, list | tuple):
            stack += item
        elif callable(item) and not isinstance(item, type | Alias):
            yield item, {}


def has_fused_tasks(graph: Any) -> bool:
    """Whether Dask has planned a part of it already, as when it makes an array of a dataframe."""
    return any(_steps(task) for layer in _planned_layers(graph) for task in layer.values())


def merge(graphs: Sequence[Any]) -> HighLevelGraph:
    """One graph, in which a step that Dask has fused into several tasks is computed only once."""
    merged = HighLevelGraph.merge(*map(_layered, graphs))
    hosts = defaultdict(set)
    for layer in _planned_layers(merged):
        for key, task in layer.items():
            for step in _steps(task) or [key]:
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
    return HighLevelGraph(layers, merged.dependencies)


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
