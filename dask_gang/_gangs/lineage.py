"""What tasks can do to the order of rows, and how ``distribute`` asks the scheduler about it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dask.typing import Key

from dask_gang._channel.messages import Question
from dask_gang._dask import graphs


class Effect:
    """What a task can do to rows, in the words of the error that names it."""

    SORT = "a sort"
    MERGE = "a merge"
    SAMPLE = "a random sample"
    DEDUPLICATION = "drop_duplicates"
    SHUFFLE = "a shuffle"
    #: An inner merge that needs no shuffle.
    LOOKUP = "an inner merge"
    #: The name of a user's function follows. It might be random.
    FUNCTION = "the function"
    #: After this, the index no longer tells which row is which.
    NEW_INDEX = "a new index"
    FRAME = "a step of a dataframe"


#: The effects of each group of tasks that a collection stems from.
Lineage = Mapping[str, Sequence[str]]


class TraceRows(Question[Sequence[Lineage]]):
    #: The keys of each collection's partitions.
    collections: Sequence[Sequence[Key]]


_LIBRARIES = {
    *("dask", "distributed", "fsspec", "numpy", "pandas", "partd", "pyarrow", "scipy"),
    *("cytoolz", "tlz", "toolz", *sys.stdlib_module_names),
} - {"random"}
#: By the names of these libraries' functions.
_EFFECTS = {
    Effect.SORT: re.compile("sort_values|sort_index|SortValues|SortIndex|largest|smallest"),
    Effect.SHUFFLE: re.compile("shuffle", re.IGNORECASE),
    Effect.MERGE: re.compile("merge_(chunk|transfer|unpack|asof)"),
    Effect.SAMPLE: re.compile(r"\bsample$|pd_split"),
    Effect.DEDUPLICATION: re.compile("drop_duplicates|DropDuplicates"),
    Effect.NEW_INDEX: re.compile("reset_index|merge_(chunk|unpack|asof)"),
}


def effects_of(task: Any) -> set[str]:
    options = [item for item in graphs.contents(task) if isinstance(item, dict)]
    ways = {how for each in options if isinstance(how := each.get("how"), str)}
    effects = {e for function in graphs.functions_in(task) for e in _effects(function, ways)}
    if any(each.get("ignore_index") is True for each in options):
        effects.add(Effect.NEW_INDEX)
    return effects


def _effects(function: Any, ways: set[str]) -> Iterator[str]:
    """``ways`` has the arguments ``how`` of the task's merges."""
    module = str(getattr(function, "__module__", None) or type(function).__module__)
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    if name == "methodcaller":
        name = getattr(function, "method", name)
    if module.partition(".")[0] not in _LIBRARIES or module.startswith("numpy.random"):
        if not module.startswith("dask_gang."):
            line = getattr(getattr(function, "__code__", None), "co_firstlineno", None)
            yield f"{Effect.FUNCTION} {module}.{name}" + (f" (line {line})" if line else "")
        return
    if module.startswith(("dask.dataframe", "pandas")):
        yield Effect.FRAME
    effects = {effect for effect, pattern in _EFFECTS.items() if pattern.search(name)}
    if name == "merge_chunk" and ways and not ways & {"right", "outer"}:
        # The others keep the order of the left side. A shuffle before them is a step of its own.
        effects.remove(Effect.MERGE)
        if "left" not in ways or "inner" in ways:
            yield Effect.LOOKUP
    yield from effects
