"""Tells which of the steps that made a collection could have changed the order of its rows.

Only the scheduler knows that of a collection that is persisted, and of what was really run.
"""

from __future__ import annotations

from collections.abc import Sequence

from dask.typing import Key

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Peer, Service
from dask_gang._gangs.lineage import Lineage, TraceRows, effects_of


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
                groups.setdefault(task.group.name, []).extend(effects_of(task.run_spec))
            stack += (new := task.dependencies - seen)
            seen |= new
        return groups
