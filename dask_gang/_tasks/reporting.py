"""What a worker tells the scheduler of its engine and its trees, and when."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable

from dask_gang._channel.worker import Agent
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.job import Job
from dask_gang._tasks.messages import Counts, EngineReport, TreeOver, TreeReport
from dask_gang._tasks.trees import WorkerTree

#: Reports in which only counts have changed are this many seconds apart.
COUNTS = 0.2


class Reporter:
    def __init__(self, agent: Agent, engine: Engine) -> None:
        self._agent, self._engine = agent, engine
        self._state: object = None
        self._counts = (0, 0)
        self._counts_due = self._trees_due = 0.0

    def report_engine(self, active: bool, load: int, gangs: tuple[str, ...]) -> None:
        """Send an `EngineReport` if enough has changed. Call it under the engine's lock."""
        engine, stream, now = self._engine, self._agent.stream, time.monotonic()
        on_carriers = sum(carrier.fiber is not None for carrier in engine.carriers)
        counts = engine.started - on_carriers, engine.backlog.size
        # The scheduler sends no more idle workers here than there are children to spare, so a
        # backlog that has doubled is reported at once.
        has_grown = counts[1] > 2 * self._counts[1] + 1
        state = stream, active, load, gangs
        if state != self._state or has_grown or (counts != self._counts and now > self._counts_due):
            self._state, self._counts, self._counts_due = state, counts, now + COUNTS
            stream.send(EngineReport(active, load, gangs, *counts))

    def report_trees(self, trees: Iterable[WorkerTree]) -> bool:
        """Send the counts that have changed. Return False, and send nothing, if it is too soon."""
        if (now := time.monotonic()) < self._trees_due:
            return False
        self._trees_due = now + COUNTS
        with self._engine.lock:
            jobs = [c.fiber for c in self._engine.carriers if isinstance(c.fiber, Job)]
            running = Counter((job.tree, job.on_stop is not None) for job in jobs)
            for tree in trees:
                if tree.spawned or tree.reported is not None:
                    self._report(tree, running[tree, False], bool(running[tree, True]))
        return True

    def announce(self, tree: WorkerTree) -> None:
        """Report ``tree`` if it never has been. Any thread may call this and `tree_over`."""
        with self._engine.lock:
            if tree.reported is None:
                self._report(tree, 0, False)

    def tree_over(self, tree: WorkerTree) -> None:
        with self._engine.lock:
            tree.is_over = True
            if tree.reported is not None:
                self._agent.stream.send(TreeOver(tree.origin.id))

    def _report(self, tree: WorkerTree, running: int, root_runs: bool) -> None:
        counts = Counts(tree.ended, tree.spawned - tree.ended, running, root_runs)
        if counts != tree.reported and not tree.is_over:
            tree.reported = counts
            age = None if tree.started is None else time.monotonic() - tree.started
            self._agent.stream.send(TreeReport(tree.origin, age, counts))
