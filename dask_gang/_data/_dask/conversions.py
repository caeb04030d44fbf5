"""Finds the dataframe that an array was made from. Importing this module imports pandas.

``to_dask_array`` plans the frame at once and keeps only the tasks, which no longer show what two
arrays have in common. But the array's name is a hash of that plan, and Dask has a table of the
expressions that are still alive. So this module tries selections of columns from those expressions.
If converting one gives an array of the same name, it is the same computation.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dask._task_spec import List, Task
from dask.dataframe import methods
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Expr
from dask.dataframe.io.parquet.core import ParquetFunctionWrapper
from dask.dataframe.utils import is_dataframe_like

from dask_gang._dask.patches import Name, patched
from dask_gang._data._dask import graphs
from dask_gang._data._dask.frames import divisions_unlocked, has_rows, may_vary

#: How many selections are planned for one array, at some hundredths of a second each.
_TRIES = 100
#: Steps that do to a lazy frame what they do to a partition, and compute nothing.
_OPERATORS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_METHODS = ("abs", "astype", "fillna", "round")


def frames_of(
    bases: Sequence[graphs.Base], shapes: Mapping[str, tuple[int, ...]], known: Sequence[Any]
) -> list[Any] | None:
    """The dataframe or series of each base, or None unless all are found.

    ``shapes`` has the shape of one row, by the name of the base, where that is known. The steps of
    the ``known`` frames, and of frames already found, are tried first.
    """
    if not Name.COMPUTE_DIVISIONS.exists():
        return None
    thread = threading.get_ident()
    found: list[Any] = []

    def compute(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Dask has cached the divisions of the right frame, so only a wrong guess needs them
        # computed. That must not read any data.
        if threading.get_ident() == thread:
            raise LookupError("these divisions are not known")
        return original(*args, **kwargs)

    with patched(None, {Name.COMPUTE_DIVISIONS: compute}), divisions_unlocked():
        alive = _alive()
        for base in bases:
            likely = [node for frame in (*known, *found) for node in frame.expr.walk()]
            nodes = {node._name: node for node in (*likely, *alive)}.values()
            selections = _selections(base, shapes.get(base.name), list(nodes))
            for frame in _with_last_steps(base, itertools.islice(selections, _TRIES)):
                with suppress(Exception):  # Another frame's files may be gone, for instance.
                    if frame.map_partitions(methods.values).name == base.name:
                        found.append(frame)
                        break
            else:
                return None
    return found


def _alive() -> list[Any]:
    """The expressions whose rows may vary, those with the most steps first."""
    classes = [Expr]
    nodes: dict[str, Any] = {}
    for kind in classes:
        classes += kind.__subclasses__()
        nodes.update(getattr(kind, "_instances", {}).copy())
    ranked = []
    for node in nodes.values():
        steps = list(node.walk()) if isinstance(node, Expr) else []
        # Planning a repartition by size reads the data.
        measures = any(_operand(step, "partition_size") for step in steps if _repartitions(step))
        if any(map(may_vary, steps)) and not measures:
            ranked.append((len(steps), node))
    return [node for _, node in sorted(ranked, key=lambda pair: -pair[0])]


def _repartitions(step: Any) -> bool:
    return type(step).__name__.startswith("Repartition")


def _operand(step: Any, name: str) -> Any:
    return step.operand(name) if name in step._parameters else None


def _with_last_steps(base: graphs.Base, frames: Iterator[Any]) -> Iterator[Any]:
    """Yield each frame, and also the frame with the base's last simple steps applied.

    After ``frame[columns].astype(float).values``, the expression that was converted is no longer
    alive, so it has to be rebuilt.
    """

    def is_simple(task: Task) -> bool:
        method = getattr(task.func, "method", None)
        return task.func in (*_OPERATORS, *_COMPARISONS) or method in _METHODS

    steps = list(itertools.takewhile(is_simple, itertools.islice(base.last_steps(), 1, None)))
    for frame in frames:
        yield frame
        if steps:
            with suppress(Exception):
                for step in reversed(steps):
                    frame = step(dict.fromkeys(step.dependencies, frame))
                yield frame


def _selections(
    base: graphs.Base, shape: tuple[int, ...] | None, nodes: Sequence[Any]
) -> Iterator[Any]:
    axes = max(map(len, base.blocks()), default=0) - 1

    def fits(width: int) -> bool:
        return width == 1 if axes == 1 else axes == 2 and shape in (None, (width,))

    guesses = [columns for columns in dict.fromkeys(_columns(base)) if fits(len(columns))]
    for node in nodes:
        with suppress(Exception):
            if not has_rows(node):
                continue
            frame = new_collection(node)
            if frame.ndim == axes and (axes == 1 or fits(len(frame.columns))):
                yield frame
            for columns in guesses if frame.ndim == 2 else ():
                if set(columns) <= set(frame.columns):
                    yield frame[list(columns) if axes == 2 else columns[0]]
    # If a merge is given just the columns that are wanted, no task names them all.
    for node in nodes:
        with suppress(Exception):
            if has_rows(node) and node.ndim == axes == 2 and fits(len(node.columns) - 1):
                for label in reversed(node.columns):
                    yield new_collection(node)[[c for c in node.columns if c != label]]


def _columns(base: graphs.Base) -> Iterator[tuple[Any, ...]]:
    """The selections of columns that the base's tasks mention, those of the last steps first."""
    for task in base.samples():
        for item in graphs.contents(task):
            columns: Any = ()
            if isinstance(item, Task) and item.func is operator.getitem:
                columns = item.args[1].args if isinstance(item.args[1], List) else item.args[1]
                columns = columns if isinstance(columns, list | tuple) else [columns]
            elif is_dataframe_like(item) and not isinstance(item, type):
                columns = item.columns
            elif isinstance(item, ParquetFunctionWrapper):
                columns = item.columns or ()
            if len(columns) and all(isinstance(column, str | int | tuple) for column in columns):
                yield tuple(columns)
