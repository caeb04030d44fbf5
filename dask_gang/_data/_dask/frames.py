"""Private names of Dask's dataframe expressions. Importing this module imports pandas.

Dask plans each dataframe by itself, and reads only the columns that it needs. So two selections
from one sorted frame are two sorts, which order their ties differently.
"""

# Dask's expressions have no annotations, and a subclass inherits that.
# mypy: allow-untyped-calls

from __future__ import annotations

import inspect
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from dask._task_spec import Alias
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import (
    Drop,
    Elemwise,
    Expr,
    Filter,
    Fused,
    Projection,
    optimize_blockwise_fusion,
)
from dask.dataframe.dask_expr._shuffle import BaseSetIndexSortValues
from dask.dataframe.dask_expr._util import _tokenize_partial
from dask.dataframe.dask_expr.io.io import IO, FromGraph, FromPandas
from dask.dataframe.dask_expr.io.parquet import ReadParquet
from dask.dataframe.utils import is_dataframe_like, is_series_like
from dask.typing import Key
from distributed import Future

from dask_gang._data._dask.recipes import Planned


class HeldPartitions(IO):
    """A persisted frame. Dask takes those with the same ``alignment`` to have the same rows.

    Dask's test for that compares all operands except one with the name ``_series``. So the meta,
    the divisions and the partitions are kept in that operand.
    """

    _parameters = ["alignment", "_series"]  # noqa: RUF012

    @property
    def _meta(self) -> Any:
        return self.operand("_series")[0]

    def _divisions(self) -> Any:
        return self.operand("_series")[1]

    def _layer(self) -> dict[Key, Any]:
        layer: dict[Key, Any] = {}
        partitions = self.operand("_series")[2]
        for key, partition in zip(self.__dask_keys__(), partitions, strict=True):
            layer[key] = Alias(key, partition.key)
        if isinstance(partitions[0], Planned):
            return {**partitions[0].graph, **layer}
        return {**{future.key: future for future in partitions}, **layer}


def from_futures(
    futures: Sequence[Future[Any]], meta: Any, alignment: str, divisions: Any = None
) -> Any:
    divisions = divisions or (None,) * (len(futures) + 1)
    return new_collection(HeldPartitions(alignment, (meta, divisions, tuple(futures))))


def origins(frame: Any) -> frozenset[str] | None:
    """Tokens of a frame's inputs, whichever columns it takes. None if a graph hides the inputs."""
    leaves = [node for node in frame.expr.walk() if isinstance(node, IO)]
    if any(isinstance(leaf, FromGraph | HeldPartitions) for leaf in leaves):
        return None
    # The reader of CSV files keeps its columns in several operands, and its files in the last.
    ignored = ["columns", "_series", "_dataset_info_cache", "filters", "user_meta", "func"]
    return frozenset(_tokenize_partial(leaf, ignored) for leaf in leaves)


def plan_together(
    frames: Sequence[Any], start: Callable[[Any], list[Any]], read_once: bool = False
) -> list[Any]:
    """Plan frames so that what they share is computed once, unless it is the same every time.

    ``start`` takes a planned frame, and returns its partitions as futures or as `Planned`. With
    ``read_once``, selections from Parquet files also share their reading.
    """
    roots = [_with_true_counts(frame.expr) for frame in frames]
    with divisions_unlocked():
        while shared := next(_shared(roots, read_once), None):
            node, needed = shared
            plan = _plan(needed)
            held = from_futures(start(plan), needed._meta, uuid.uuid4().hex, plan.divisions)
            roots = [root.substitute(node, held.expr) for root in roots]
        return [_plan(root) for root in roots]


def planned_steps(frame: Any, plan: Any) -> frozenset[str]:
    """The groups of tasks in a result of `plan_together` that repeat no step of another frame."""
    if any(isinstance(node, Fused) for node in frame.expr.walk()):
        return frozenset()  # The user has optimized it, which hides the steps that it shares.
    nodes = list(plan.expr.walk())
    for node in nodes:  # The steps within a fused one may become tasks again.
        nodes += node.exprs if isinstance(node, Fused) else ()
    return frozenset(n._name for n in nodes if not isinstance(n, FromGraph | HeldPartitions))


@contextmanager
def divisions_unlocked() -> Iterator[None]:
    """Within the block, Dask's cached property ``divisions`` takes no lock.

    Before Python 3.12, a cached property has one lock for all the objects of its class. Planning a
    sort holds that lock while it computes the divisions. A scheduler in the same process may need
    the lock for that very computation, and both would wait for ever.
    """
    state = vars(inspect.getattr_static(Expr, "divisions"))
    lock, state["lock"] = state.get("lock"), nullcontext()
    try:
        yield
    finally:
        state["lock"] = lock


def _plan(node: Any) -> Any:
    # Dask's full optimization joins files into one partition if few columns are read. Other frames
    # would then no longer match this one's partitions, so it is avoided. Only a sort gets it,
    # because a sort chooses its method by looking at the joined partitions.
    if any(isinstance(step, BaseSetIndexSortValues) for step in node.walk()):
        return new_collection(node.optimize())
    return new_collection(optimize_blockwise_fusion(node.simplify().lower_completely().simplify()))


def _with_true_counts(root: Any) -> Any:
    """Correct the number of partitions of the persisted frames within ``root``.

    ``client.persist`` gives a frame the number of partitions that it had before planning.
    """
    for node in list(root.walk()):
        if isinstance(node, FromGraph) and len(keys := node.operand("keys")) != node.npartitions:
            unknown = {"divisions": (None,) * (len(keys) + 1)}
            root = root.substitute(node, node.substitute_parameters(unknown))
    return root


def _shared(roots: Sequence[Any], read_once: bool) -> Iterator[tuple[Any, Any]]:
    """Yield the shared steps that must run only once, inputs first, each with what is needed of it.

    Those are the steps after which frames go separate ways, if their rows may vary or, with
    ``read_once``, come from Parquet files.
    """
    users: dict[str, set[int]] = defaultdict(set)
    parents: dict[str, list[Any]] = defaultdict(list)
    steps: dict[str, Any] = {}
    for index, root in enumerate(roots):
        parents[root._name].append(None)
        for node in _inputs_first(root):
            steps[node._name] = node
            users[node._name].add(index)
            for child in node.dependencies():
                parents[child._name].append(node)
    varies: dict[str, bool] = {}
    for name, node in steps.items():
        varies[name] = may_vary(node) or any(varies[c._name] for c in node.dependencies())
        fork = any(parent is None or users[parent._name] != users[name] for parent in parents[name])
        if len(users[name]) < 2 or not fork or not has_rows(node):
            continue
        if varies[name] or (read_once and _selects(parents[name]) and _reads_parquet(node)):
            yield node, _needed(node, parents[name])


def _inputs_first(root: Any) -> Iterator[Any]:
    seen, stack = set(), [(root, False)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node._name not in seen:
            seen.add(node._name)
            stack += [(node, True), *((child, False) for child in node.dependencies())]


def may_vary(node: Any) -> bool:
    """Whether running this step twice might give other rows, or another order."""
    if isinstance(node, FromPandas | ReadParquet | FromGraph | HeldPartitions | Filter):
        return False
    functions = (o for o in node.operands if callable(o) and not isinstance(o, type | Expr))
    return not isinstance(node, Elemwise) or any(functions)


def has_rows(node: Any) -> bool:
    try:
        return bool(is_dataframe_like(node._meta) or is_series_like(node._meta))
    except NotImplementedError:  # The expression wraps delayed values.
        return False


def _selects(parents: Sequence[Any]) -> bool:
    return all(isinstance(parent, Projection | Drop) for parent in parents)


def _reads_parquet(node: Any) -> bool:
    return any(isinstance(step, ReadParquet) for step in node.walk())


def _needed(node: Any, parents: Sequence[Any]) -> Any:
    if node.ndim < 2 or not _selects(parents):
        return node
    wanted = {column for parent in parents for column in parent.columns}
    columns = [column for column in node.columns if column in wanted]
    return node[columns] if 0 < len(columns) < len(node.columns) else node
