"""Finds the dataframe that an array was made from. Importing this module imports pandas.

``to_dask_array`` plans the frame at once and keeps only the tasks, which no longer show what two
arrays have in common. But the array's name is a hash of that plan, and Dask has a table of the
expressions that are still alive. So a selection from one of those whose array gets the same name is
the same computation.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from dask._task_spec import List, Task
from dask.dataframe import methods
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Expr
from dask.dataframe.io.parquet.core import ParquetFunctionWrapper
from dask.dataframe.utils import is_dataframe_like

from dask_gang._dask import graphs
from dask_gang._dask.frames import divisions_unlocked, has_rows, may_vary
from dask_gang._dask.patches import Name, patched

#: How many selections are planned for one array, at some hundredths of a second each.
_TRIES = 100


def frames_of(arrays: Sequence[Any], known: Sequence[Any]) -> list[Any] | None:
    """The dataframe or series of each array, or None unless all are found.

    They are most likely to stem from the ``known`` frames, and from one another's.
    """
    if not Name.COMPUTE_DIVISIONS.exists():
        return None
    thread = threading.get_ident()
    found: list[Any] = []

    def compute(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Dask remembers the divisions of the right frame. A wrong guess must not read any data.
        if threading.get_ident() == thread:
            raise LookupError("these divisions are not known")
        return original(*args, **kwargs)

    with patched(None, {Name.COMPUTE_DIVISIONS: compute}), divisions_unlocked():
        alive = _alive()
        for array in arrays:
            likely = [node for frame in (*known, *found) for node in frame.expr.walk()]
            nodes = {node._name: node for node in (*likely, *alive)}.values()
            for frame in itertools.islice(_selections(array, list(nodes)), _TRIES):
                with suppress(Exception):  # Another frame's files may be gone, for instance.
                    if frame.map_partitions(methods.values).name == array.name:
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


def _selections(array: Any, nodes: Sequence[Any]) -> Iterator[Any]:
    guesses = list(dict.fromkeys(_columns(array)))
    for node in nodes:
        with suppress(Exception):
            if not has_rows(node):
                continue
            frame = new_collection(node)
            if frame._meta.shape[1:] == array.shape[1:]:
                yield frame
            for columns in guesses if frame.ndim == 2 else ():
                if set(columns) <= set(frame.columns):
                    yield frame[list(columns) if array.ndim == 2 else columns[0]]
    # If a merge is given just the columns that are wanted, no task names them all.
    for node in nodes:
        with suppress(Exception):
            if has_rows(node) and node.ndim == 2 and array.shape[1:] == (len(node.columns) - 1,):
                for label in reversed(node.columns):
                    yield new_collection(node)[[c for c in node.columns if c != label]]


def _columns(array: Any) -> Iterator[tuple[Any, ...]]:
    """The selections of the array's width that its tasks mention, the last steps first."""
    for task in graphs.samples(array):
        for item in graphs.contents(task):
            columns: Any = ()
            if isinstance(item, Task) and item.func is operator.getitem:
                columns = item.args[1].args if isinstance(item.args[1], List) else item.args[1]
                columns = columns if isinstance(columns, list | tuple) else [columns]
            elif is_dataframe_like(item) and not isinstance(item, type):
                columns = item.columns
            elif isinstance(item, ParquetFunctionWrapper):
                columns = item.columns or ()
            fits = len(columns) == (*array.shape, 1)[1]
            if fits and all(isinstance(column, str | int | tuple) for column in columns):
                yield tuple(columns)
