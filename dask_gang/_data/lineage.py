"""Tells which of the steps that made a collection could have changed the order of its rows.

Only the scheduler knows the steps of a persisted collection, and which tasks really ran. Dask's own
steps are recognised by their names. A user's function is never looked into: it might do anything.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_gang._data._dask import graphs


class Effect:
    """What a task can do to rows, in the words of the error that names it."""

    SORT = "a sort"
    MERGE = "a merge"
    SAMPLE = "a random sample"
    DEDUPLICATION = "drop_duplicates"
    SHUFFLE = "a shuffle"
    #: An inner merge that needs no shuffle.
    LOOKUP = "an inner merge"
    #: In an effect, this text is followed by the name of a user's function.
    FUNCTION = "the function"
    #: After such a step, the index no longer tells which row is which.
    NEW_INDEX = "a new index"
    FRAME = "a step of a dataframe"


#: Steps that give the same rows in the same order whenever they run.
HARMLESS = frozenset({Effect.FRAME, Effect.NEW_INDEX})
REORDERING = (
    Effect.SORT,
    Effect.MERGE,
    Effect.SAMPLE,
    Effect.DEDUPLICATION,
    Effect.LOOKUP,
    Effect.SHUFFLE,
)
#: The task groups of the results of one ``distribute`` are named by this prefix and one token.
PAIRED = "distribute"

#: The effects of each step that a collection stems from. A step is the name of a task group and a
#: number that tells its runs apart. An entry with the number -1 has no effects, and only shows
#: which collections are related.
Lineage = Mapping[tuple[str, int], Sequence[str]]

_LIBRARIES = {
    *("dask", "distributed", "fsspec", "numpy", "pandas", "partd", "pyarrow", "scipy"),
    *("cytoolz", "tlz", "toolz", *sys.stdlib_module_names),
} - {"random"}
#: Each effect, with a pattern for the names of the functions in `_LIBRARIES` that have it.
_EFFECTS = {
    Effect.SORT: re.compile("sort_values|sort_index|SortValues|SortIndex|largest|smallest"),
    Effect.SHUFFLE: re.compile("shuffle", re.IGNORECASE),
    Effect.MERGE: re.compile("merge_(chunk|transfer|unpack|asof)"),
    Effect.SAMPLE: re.compile(r"\bsample$|pd_split"),
    Effect.DEDUPLICATION: re.compile("drop_duplicates|DropDuplicates"),
    Effect.NEW_INDEX: re.compile("reset_index|merge_(chunk|unpack|asof)"),
}


def trace(tasks: Mapping[Key, TaskState], collections: Sequence[Sequence[Key]]) -> list[Lineage]:
    """The lineage of each collection, from the keys of its partitions and the scheduler's tasks."""
    ends = [[tasks[key] for key in keys if key in tasks] for keys in collections]
    pasts = [_past(each) for each in ends]
    # If all collections stem from one call of distribute, that call has paired their rows, so the
    # steps before it are left out.
    calls = set.intersection(*({_call_of(task) for task in past} for past in pasts)) - {""}
    if calls:
        pasts = [_past(each, calls) for each in ends]
    stale = [_run_again(past) for past in pasts]
    repeated = {task for each in stale for task in each}
    return [_lineage(past, own, repeated, calls) for past, own in zip(pasts, stale, strict=True)]


def _past(ends: Sequence[TaskState], calls: Collection[str] = ()) -> set[TaskState]:
    stack, seen = list(ends), set(ends)
    while stack:
        if _call_of(task := stack.pop()) not in calls:
            stack += (new := task.dependencies - seen)
            seen |= new
    return seen


def _call_of(task: TaskState) -> str:
    name = task.group.name
    return name.rpartition("-")[0] if name.startswith(f"{PAIRED}-") else ""


def _run_again(tasks: Iterable[TaskState]) -> dict[TaskState, int]:
    """The inputs of these tasks, near or far, that Dask has run once more since they were used.

    That happens when collections are persisted one by one. Each input comes with a number, which
    two collections share only if they have used the same earlier run.
    """
    again: dict[TaskState, int] = {}
    for user in sorted((task for task in tasks if task.run_id is not None), key=_run):
        for direct in user.dependencies:
            if _run(direct) <= _run(user) or direct in again:
                continue
            # The scheduler numbers all runs in order. So if the users of a task have consecutive
            # numbers, that task has not run between them.
            siblings, number = set(map(_run, direct.dependents)), _run(user)
            while number - 1 in siblings:
                number -= 1
            stack = [direct]
            while stack:
                if _run(task := stack.pop()) > _run(user) and task not in again:
                    again[task] = number + 1
                    stack += task.dependencies
    return again


def _run(task: TaskState) -> int:
    return -2 if task.run_id is None else task.run_id


def _lineage(
    past: set[TaskState],
    stale: Mapping[TaskState, int],
    repeated: set[TaskState],
    calls: Collection[str],
) -> Lineage:
    """The lineage of a collection that stems from the tasks in ``past``.

    The tasks in ``stale`` have run again since this collection used them, and those in ``repeated``
    since any of the collections did. ``calls`` are those of ``distribute`` that all stem from.
    """
    related: set[str] = set()
    effects: dict[str, set[str]] = {}
    runs: Counter[str] = Counter()
    examined = set()
    for task in past:
        if (call := _call_of(task)) in calls:
            related.add(call)
            continue
        # Only partitions have tuples as keys. The group of any other task, such as a delayed call,
        # has unrelated ones in it, so that task is a step by itself.
        is_partition = isinstance(task.key, tuple)
        name = task.group.name if is_partition else str(task.key)
        runs[name] += stale.get(task, 0)
        # All tasks of a group do the same, except aliases, so one of each type is examined.
        if (is_partition or task in repeated) and (name, type(task.run_spec)) not in examined:
            examined.add((name, type(task.run_spec)))
            effects.setdefault(name, set()).update(effects_of(task.run_spec))
            related |= {name, *graphs.fused_groups(task.run_spec)}
    steps = {(name, runs[name]): sorted(each) for name, each in effects.items()}
    return {**{(name, -1): () for name in related}, **steps}


def effects_of(task: Any) -> set[str]:
    options = [item for item in graphs.contents(task) if isinstance(item, dict)]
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
            code = getattr(function, "__code__", None)
            line = f" (line {code.co_firstlineno})" if code else ""
            users.append((f"{Effect.FUNCTION} {module}.{name}{line}", step))
    # An array's step keeps its name in every plan, which that of a dataframe does not. With that
    # name, a function that was applied to X and to y is not taken for one step that ran twice.
    effects.update([title if Effect.FRAME in effects else f"{title} in {s}" for title, s in users])
    if any(each.get("ignore_index") is True for each in options):
        effects.add(Effect.NEW_INDEX)
    return effects


def _library_effects(module: str, name: str, ways: set[str]) -> Iterator[str]:
    """The effects of a library's function. ``ways`` has the ``how`` of each merge in its task."""
    if module.startswith(("dask.dataframe", "pandas")):
        yield Effect.FRAME
    effects = {effect for effect, pattern in _EFFECTS.items() if pattern.search(name)}
    if name == "merge_chunk" and ways and not ways & {"right", "outer"}:
        # Merges other than right and outer ones keep the order of the left side. A shuffle before
        # the merge is a step of its own.
        effects.remove(Effect.MERGE)
        if "left" not in ways or "inner" in ways:
            yield Effect.LOOKUP
    yield from effects
