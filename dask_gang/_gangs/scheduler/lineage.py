"""Tells which of the steps that made a collection could have changed the order of its rows.

Only the scheduler knows that of a collection that is persisted, and of what was really run.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dask.typing import Key

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Peer, Service
from dask_gang._dask.graphs import calls_in
from dask_gang._gangs.lineage import Effect, Lineage, TraceRows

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


class LineageService(Service):
    @handles(TraceRows)
    def _trace(self, message: TraceRows, peer: Peer) -> list[Lineage]:
        return [self._lineage(keys) for keys in message.collections]

    def _lineage(self, keys: Sequence[Key]) -> Lineage:
        stack = [task for task in map(self.scheduler.tasks.get, keys) if task is not None]
        seen = set(stack)
        groups: dict[str, list[str]] = {}
        examined = set()
        while stack:
            task = stack.pop()
            # The tasks of a group do the same, but for aliases. Only partitions have tuples as
            # keys, and the group of any other task has unrelated ones in it.
            sort = task.group.name, type(task.run_spec)
            if isinstance(task.key, tuple) and sort not in examined:
                examined.add(sort)
                effects = {effect for call in calls_in(task.run_spec) for effect in _effects(*call)}
                groups.setdefault(task.group.name, []).extend(effects)
            stack += (new := task.dependencies - seen)
            seen |= new
        return groups


def _effects(function: Any, options: Mapping[str, Any]) -> Iterator[str]:
    if options.get("ignore_index") is True:
        yield Effect.NEW_INDEX
    if function is None:
        return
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
    if name == "merge_chunk" and options.get("how") in ("left", "inner"):
        # These keep the order of the left side. A shuffle before them is a step of its own.
        effects.remove(Effect.MERGE)
        if options["how"] == "inner":
            yield Effect.LOOKUP
    yield from effects
