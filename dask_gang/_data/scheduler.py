"""Tells which of the steps that made a collection could have changed the order of its rows.

Only the scheduler knows that of a collection that is persisted, and of what was really run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Peer, Service
from dask_gang._dask import graphs
from dask_gang._data.lineage import PAIRED, Lineage, TraceRows, effects_of


class LineageService(Service):
    @handles(TraceRows)
    def _trace(self, message: TraceRows, peer: Peer) -> list[Lineage]:
        lineages = [self._lineage(keys) for keys in message.collections]
        calls = set.intersection(*(set(map(_call_of, each)) for each in lineages)) - {""}
        return [self._lineage(keys, calls) for keys in message.collections] if calls else lineages

    def _lineage(self, keys: Sequence[Key], calls: Collection[str] = ()) -> Lineage:
        """What came before these ``calls`` of ``distribute`` is left out: they paired the rows."""
        stack = [task for task in map(self.scheduler.tasks.get, keys) if task is not None]
        seen = set(stack)
        groups: dict[str, list[str]] = {}
        fused: set[str] = set()
        examined = set()
        while stack:
            task = stack.pop()
            if (call := _call_of(task.group.name)) in calls:
                fused.add(call)
                continue
            # The tasks of a group do the same, but for aliases. Only partitions have tuples as
            # keys, and the group of any other task has unrelated ones in it.
            sort = task.group.name, type(task.run_spec)
            if isinstance(task.key, tuple) and sort not in examined:
                examined.add(sort)
                groups.setdefault(task.group.name, []).extend(effects_of(task.run_spec))
                fused |= graphs.fused_groups(task.run_spec)
            stack += (new := task.dependencies - seen)
            seen |= new
        # Two runs of a group are two steps. The bare names show which collections are related.
        runs: Counter[str] = Counter()
        for task in _run_again(seen):
            runs[task.group.name] += task.run_id or 0
        lineage = {f"{name} run {runs[name]}": effects for name, effects in groups.items()}
        return {**dict.fromkeys([*groups, *fused], ()), **lineage}


def _call_of(group: str) -> str:
    return group.rpartition("-")[0] if group.startswith(f"{PAIRED}-") else ""


def _run_again(tasks: Iterable[TaskState]) -> set[TaskState]:
    """The inputs of these tasks, near or far, that Dask has run once more since they were used.

    That happens when collections are persisted one by one. The scheduler numbers all runs in order.
    """
    again: set[TaskState] = set()
    ran = (task for task in tasks if task.run_id is not None)
    for user in sorted(ran, key=lambda task: task.run_id or 0):
        stack = [user]
        while stack:
            inputs = stack.pop().dependencies - again
            later = [task for task in inputs if (task.run_id or 0) > (user.run_id or 0)]
            again.update(later)
            stack += later
    return again
