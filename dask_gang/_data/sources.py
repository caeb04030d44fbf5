"""Turns the arguments of ``distribute`` and `Batches` into partitions, all planned together.

A *base* of an array is a layer of its graph that needs no other layer, such as the conversion of a
dataframe. See `graphs.Base`.
"""

from __future__ import annotations

import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import dask
from dask.core import flatten
from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Client, Future

from dask_gang._data import rows
from dask_gang._data._dask import graphs
from dask_gang._data.lineage import HARMLESS, REORDERING, Effect, Lineage, effects_of
from dask_gang._data.measures import Measure
from dask_gang._data.pairing import Evidence
from dask_gang._data.parts import parts_of
from dask_gang._data.rows import is_a
from dask_gang._runtime.annotations import HOME

#: Local data is cut into partitions of at most this size, which is that of Dask's arrays.
_PARTITION_BYTES = 2**27


class Further(NamedTuple):
    array: Any
    #: The array's bases that convert dataframes, each with the partitions that replace it.
    bases: Sequence[tuple[graphs.Base, Sequence[Future[Any]]]]


@dataclass(frozen=True)
class Source:
    #: The collection's partitions, as a `Starter` made them: futures, or `recipes.Planned`.
    futures: Sequence[Any]
    #: A partition without rows.
    meta: Any
    #: For an array, its shape without the rows. None for a dataframe or series.
    shape: tuple[Any, ...] | None
    #: Whether the collection came from the caller's own memory.
    local: bool = False
    #: Tokens of the files or other inputs that the collection is read from, if those are known.
    origins: frozenset[str] | None = None
    #: The names of the steps that were planned together with the other collections.
    planned: frozenset[str] = frozenset()
    #: Set for an array whose ``futures`` are yet to be made by `further.complete`.
    further: Further | None = None

    def evidence(self, title: str, lineage: Lineage, measures: Sequence[Measure]) -> Evidence:
        return Evidence(title, lineage, measures, self.origins, self.planned)


class Starter(Protocol):
    """Turns collections into partitions, each of which has a ``key``, as a future does."""

    #: Whether the partitions are only planned, not computed. Sharing a step then takes no memory.
    is_lazy: bool

    def start(self, collections: Sequence[Any]) -> list[list[Any]]:
        """The partitions of each collection. One graph has all, so a shared source runs once."""

    def map(self, function: Any, partitions: Sequence[Any]) -> list[Any]: ...

    def send(self, data: Any) -> Source:
        """Make a `Source` of data that is in the caller's own memory."""


def check(data: Any, what: str = "distribute", call: str = "gang.distribute") -> Any:
    """Return ``data`` as a local value that can be cut, or a collection split only by rows."""
    if isinstance(data, list | tuple | range):
        return _from_list(data, what, call)
    if is_a(data, "pandas", "Index") or is_a(data, "pandas.api.extensions", "ExtensionArray"):
        return data.to_numpy()
    if is_a(data, "dask.dataframe", "Index"):
        return data.to_series()
    if rows.is_sparse(data):
        return data.tocsr() if data.ndim == 2 else data.toarray()
    if rows.is_tensor(data) and data.ndim:
        if data.layout != sys.modules["torch"].strided:
            raise TypeError(f"{what} takes no sparse tensor: pass a SciPy matrix, or to_dense()")
        # Dask sends a tensor as a NumPy array, which cannot have the type bfloat16.
        return (data.float() if "bfloat" in str(data.dtype) else data).detach().cpu()
    if rows.is_pandas(data) or _is_frame(data):
        return data
    if is_a(data, "numpy", "ndarray") and data.ndim:
        return data
    if is_a(data, "dask.array", "Array") and data.ndim:
        split = {axis: -1 for axis in range(1, data.ndim) if data.numblocks[axis] > 1}
        return data.rechunk(split) if split else data
    raise TypeError(
        f"{what} takes arrays, dataframes and series that have rows, not {type(data).__name__}"
    )


def _from_list(items: Sequence[Any], what: str, call: str) -> Any:
    import numpy as np

    first = items[0] if items else None
    whole = dask.is_dask_collection(first) or isinstance(first, Future) or hasattr(first, "iloc")
    if whole or (isinstance(items, tuple) and getattr(first, "ndim", 0) > 0):
        raise TypeError(
            f"{what} takes no {type(items).__name__} of {type(first).__name__}. "
            f"Pass each collection by itself: {call}(X, y)"
        )
    try:
        array = np.asarray(items)
    except ValueError:
        raise ValueError(
            f"{what} takes a list only if its items are rows of one shape. Pass other rows as "
            f"pandas.Series(rows), and each collection by itself: {call}(X, y)"
        ) from None
    # NumPy would turn the numbers among text into text too.
    return np.array(items, dtype=object) if array.dtype.kind in "SU" else array


def load(client: Client, members: Sequence[str], inputs: Sequence[Any]) -> list[Source]:
    """Start computing checked inputs. Call it in the gang's block, and not on the client's loop.

    Planning a dataframe may compute parts of it.
    """
    return load_with(_OnCluster(client, members), inputs)


def load_with(starter: Starter, inputs: Sequence[Any], with_further: bool = True) -> list[Source]:
    """Plan the checked inputs together, and have ``starter`` make their partitions.

    Without ``with_further``, arrays that would need the module `further` stay as Dask planned them.
    """
    lazy: dict[Any, Any] = {
        index: data for index, data in enumerate(inputs) if dask.is_dask_collection(data)
    }
    bases, converted = _frames_behind(lazy, with_further)
    # The frame of each base, by its name, takes the place of the arrays that stem from it.
    lazy = {**{key: data for key, data in lazy.items() if key not in bases}, **converted}
    origins, steps = {}, {}
    if planned := {key: data for key, data in lazy.items() if _is_frame(data)}:
        from dask_gang._data._dask import frames

        origins = {key: frames.origins(frame) for key, frame in planned.items()}
        plans = frames.plan_together(
            list(planned.values()), lambda f: starter.start([f])[0], starter.is_lazy
        )
        lazy.update(zip(planned, plans, strict=True))
        steps = {key: frames.planned_steps(frame, lazy[key]) for key, frame in planned.items()}
    futures = dict(zip(lazy, starter.start(list(lazy.values())), strict=True))
    for name in converted:
        from dask.dataframe.methods import values

        futures[name] = starter.map(values, futures[name])

    def source(index: int, data: Any) -> Source:
        if not dask.is_dask_collection(data):
            return starter.send(data)
        key = data.name if index in bases else index
        if key in futures:
            known = origins.get(key), steps.get(key, frozenset())
            return Source(futures[key], *_layout(data), False, *known)
        further = Further(data, [(base, futures[base.name]) for base in bases[index]])
        return Source((), *_layout(data), further=further)

    return [source(index, data) for index, data in enumerate(inputs)]


def _frames_behind(
    lazy: dict[Any, Any], with_further: bool
) -> tuple[dict[int, list[graphs.Base]], dict[str, Any]]:
    """Find the dataframes behind arrays whose rows could differ because Dask planned them apart.

    Return the bases of each such array, and the frame of each base.
    """
    arrays = {index: data for index, data in lazy.items() if not _is_frame(data)}
    if len(lazy) < 2 or "dask.dataframe" not in sys.modules:
        return {}, {}
    bases: dict[int, list[graphs.Base]] = {}
    effects: set[str] = set()
    for index, array in arrays.items():
        for base in graphs.bases(array):
            own = {effect for task in base.samples() for effect in effects_of(task)}
            if Effect.FRAME in own and own - HARMLESS:
                bases.setdefault(index, []).append(base)
                effects |= own
    distinct = {base.name: base for each in bases.values() for base in each}
    further = [arrays[index] for index in bases if arrays[index].name not in distinct]
    # If the arrays have the same keys for those steps, Dask runs them once anyway, which costs less
    # than planning the dataframe anew.
    shared = len(arrays) == len(lazy) and (len(distinct) < 2 or effects.isdisjoint(REORDERING))
    if (
        not bases
        or (further and (shared or not with_further))
        or not all(map(graphs.can_rebase, further))
    ):
        return {}, {}
    from dask_gang._data._dask.conversions import frames_of

    shapes = {array.name: array.shape[1:] for array in arrays.values()}
    found = frames_of(list(distinct.values()), shapes, list(filter(_is_frame, lazy.values())))
    return (bases, dict(zip(distinct, found, strict=True))) if found else ({}, {})


def _is_frame(data: Any) -> bool:
    frame = is_a(data, "dask.dataframe", "DataFrame", "Series")
    return frame and not is_a(data, "dask.dataframe", "Index")


def _layout(collection: Any) -> tuple[Any, tuple[Any, ...] | None]:
    if _is_frame(collection):
        from dask.dataframe.utils import make_meta

        return make_meta(collection), None
    from dask.array.utils import meta_from_array

    return meta_from_array(collection), tuple(collection.shape[1:])


def local(partitions: Sequence[Any], data: Any) -> Source:
    shape = None if hasattr(data, "iloc") else tuple(data.shape[1:])
    return Source(partitions, rows.cut(data, 0, 0), shape, local=True)


class _OnCluster:
    """The `Starter` whose partitions are futures."""

    is_lazy = False

    def __init__(self, client: Client, members: Sequence[str]) -> None:
        self._client, self._members = client, members

    def start(self, collections: Sequence[Any]) -> list[list[Future[Any]]]:
        if not collections:
            return []
        each = [collection.__dask_graph__() for collection in collections]
        if not any(map(_is_frame, collections)) and not any(map(graphs.has_fused_tasks, each)):
            return [list(parts_of(a).futures) for a in self._client.persist(list(collections))]
        keys = [list(flatten(collection.__dask_keys__())) for collection in collections]
        return list(self._client.get(graphs.merge(each, keys), keys, sync=False))

    def map(self, function: Any, partitions: Sequence[Any]) -> list[Future[Any]]:
        return list(self._client.map(function, partitions))

    def send(self, data: Any) -> Source:
        """Send the rows in a graph, so that Dask can make them again if a worker is lost."""
        length, name = rows.count(data), f"distribute_input-{uuid.uuid4().hex}"
        each = -(-sizeof(data) // (_PARTITION_BYTES * len(self._members))) or 1
        count = each * len(self._members)
        graph: dict[Key, Any] = {}
        for index in range(count):
            start, stop = length * index // count, length * (index + 1) // count
            graph[name, index] = (rows.join, rows.cut(data, start, stop))
        homes = {key: self._members[index // each] for index, key in enumerate(graph)}
        with dask.annotate(**{HOME: homes.get}):
            return local(self._client.get(graph, list(graph), sync=False), data)
