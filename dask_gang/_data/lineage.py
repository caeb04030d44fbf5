"""What tasks can do to the order of rows, and how ``distribute`` asks the scheduler about it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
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
    #: The same, for one whose code names a way to shuffle.
    SHUFFLING = "the shuffling function"
    FILTER = "a filter"
    #: After this, the same rows may be in other partitions.
    RECUT = "new partitions"
    #: After this, the same rows may have another index, which still tells them apart.
    RELABEL = "another index"
    #: After this, the index no longer tells which row is which.
    NEW_INDEX = "a new index"
    FRAME = "a step of a dataframe"


#: Steps that keep all rows, in their order.
HARMLESS = frozenset({Effect.FRAME, Effect.NEW_INDEX, Effect.RECUT, Effect.RELABEL})
REORDERING = (
    Effect.SORT,
    Effect.MERGE,
    Effect.SAMPLE,
    Effect.DEDUPLICATION,
    Effect.LOOKUP,
    Effect.SHUFFLE,
)
#: The groups of the results of ``distribute`` start with this, and then with the same token.
PAIRED = "distribute"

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
    Effect.FILTER: re.compile(r"\b(dropna|query|getitem_variadic)$"),
    Effect.RECUT: re.compile("concat|_load_multiple_files|split_evenly|boundary_slice"),
    Effect.RELABEL: re.compile("(set|assign)_index|SetIndex|rename|to_timestamp|shift"),
}
#: By the names in the code of a user's function.
_SHUFFLES = re.compile(r"\b(sample|shuffle|permutation|permuted|randperm)\b")
_RESETS = re.compile(r"\b(reset|ignore)_index\b")
_DRAWS = re.compile("rand|rng|sample|shuffle|permut|choice")


def effects_of(task: Any) -> set[str]:
    items = list(graphs.contents(task))
    options = [item for item in items if isinstance(item, dict)]
    ways = {how for each in options if isinstance(how := each.get("how"), str)}
    effects: set[str] = set()
    users = []
    for step, function in graphs.functions_in(task):
        module = str(getattr(function, "__module__", None) or type(function).__module__)
        name = getattr(function, "__qualname__", None) or type(function).__qualname__
        if name == "methodcaller":
            name = getattr(function, "method", name)
        if module.partition(".")[0] in _LIBRARIES and not module.startswith("numpy.random"):
            effects.update(_library_effects(module, name, ways))
        elif not module.startswith("dask_gang."):
            users.append((f"{module}.{name}", getattr(function, "__code__", None), step))
    for title, code, step in users:
        effects.update(_user_effects(title, code, None if Effect.FRAME in effects else step))
    if any(each.get("ignore_index") is True for each in options):
        effects.add(Effect.NEW_INDEX)
    if any(map(_filters, items)):
        effects.add(Effect.FILTER)
    if any(map(_slices_rows, items)):
        effects.add(Effect.RECUT)
    return effects


def _filters(item: Any) -> bool:
    # Dask hands a filter on Parquet files to their reader.
    options = getattr(item, "common_kwargs", item) if callable(item) else item
    filters = options.get("filters") if isinstance(options, dict) else None
    return filters is not None or graphs.is_masking(item)


def _slices_rows(item: Any) -> bool:
    first = item[0] if isinstance(item, tuple) and item else None
    return isinstance(first, slice) and first != slice(None)


def _user_effects(title: str, code: CodeType | None, step: str | None) -> Iterator[str]:
    """An array's ``step`` keeps its name in every plan, which that of a dataframe does not.

    With that name in the effect, a function that was applied to X and to y is not taken for one
    step that ran twice. If it draws random numbers, that is just as bad.
    """
    words = " ".join(_names(code)) if code else title
    title += f" (line {code.co_firstlineno})" if code else ""
    if _SHUFFLES.search(words):
        yield f"{Effect.SHUFFLING} {title}"
        if _RESETS.search(words):
            yield from (Effect.SHUFFLE, Effect.NEW_INDEX)
    elif step and code and not _DRAWS.search(words):
        yield f"{Effect.FUNCTION} {title} in {step}"
    else:
        yield f"{Effect.FUNCTION} {title}"


def _names(code: CodeType) -> Iterator[str]:
    """The globals, attributes and keywords that the code uses."""
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple) and "ignore_index" in constant:
            yield "ignore_index"


def _library_effects(module: str, name: str, ways: set[str]) -> Iterator[str]:
    """``ways`` has the arguments ``how`` of the task's merges."""
    if module.startswith(("dask.dataframe", "pandas")):
        yield Effect.FRAME
    effects = {effect for effect, pattern in _EFFECTS.items() if pattern.search(name)}
    if name == "merge_chunk" and ways and not ways & {"right", "outer"}:
        # The others keep the order of the left side. A shuffle before them is a step of its own.
        effects.remove(Effect.MERGE)
        if "left" not in ways or "inner" in ways:
            yield Effect.LOOKUP
    yield from effects
