"""The scheduler's counts of the running trees, which also hold up the retiring of workers."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._dask import parking
from dask_gang._runtime import settings
from dask_gang._tasks.messages import (
    Counts,
    Origin,
    TreeOver,
    TreeReport,
)
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

#: A tree with no running job and no new report for this many seconds counts as only waiting.
_QUIET = 1.0
#: A worker's report can arrive after its tree has ended. So a tree is dropped if the root's worker
#: has not reported it within this many seconds.
_UNCONFIRMED = 5.0


@dataclass(eq=False)
class _Tree:
    origin: Origin
    started: float
    changed: float = 0
    #: The latest counts, by the worker's address and whether they are from the part with the root.
    counts: dict[tuple[str, bool], Counts] = field(default_factory=dict)

    def has_root(self) -> bool:
        return (self.origin.home, True) in self.counts

    def is_at_work(self, now: float) -> bool:
        runs = any(part.running or part.root_runs for part in self.counts.values())
        return runs or now - self.changed < _QUIET

    def holders(self) -> list[str]:
        return [address for address, is_root in self.counts if not is_root]


class CensusService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._trees: dict[str, _Tree] = {}
        #: The workers whose retirement is waiting, once for each such retirement.
        self.retiring: list[str] = []
        self._retire_timeout = settings.TASKS_RETIRE_TIMEOUT.get()
        hub.teardown.enter_context(parking.before_retiring(self.scheduler, self._let_finish))

    @handles(TreeReport)
    def _update(self, report: TreeReport, peer: Peer) -> None:
        origin, now = Origin(*report.origin), time.monotonic()
        if (tree := self._trees.get(origin.id)) is None:
            tree = self._trees[origin.id] = _Tree(origin, now)
            if report.age is None:
                self.hub.loop.call_later(_UNCONFIRMED, self._end_if_rootless, tree)
        place = peer.id, report.age is not None
        tree.counts[place], tree.changed = Counts(*report.counts), now
        if report.age is not None:
            tree.started = now - report.age

    @handles(TreeOver)
    def _over(self, message: TreeOver, peer: Peer) -> None:
        self._end(message.tree)

    def _end(self, id: str) -> None:
        if (tree := self._trees.pop(id, None)) is not None:
            for address in self.hub.workers.keys() & tree.holders():
                self.hub.workers[address].send(TreeOver(id))

    def _end_if_rootless(self, tree: _Tree) -> None:
        if self._trees.get(tree.origin.id) is tree and not tree.has_root():
            self._end(tree.origin.id)

    def worker_lost(self, address: str, how: str) -> None:
        if address in self.hub.workers:
            return
        for tree in list(self._trees.values()):
            if (part := tree.counts.get((address, False))) is not None:
                tree.counts[address, False] = Counts(part.finished, 0, 0, False)
            if tree.origin.home == address:
                self._end(tree.origin.id)

    def reset(self, problem: Problem) -> None:
        self._trees.clear()

    async def _let_finish(self, addresses: Collection[str]) -> None:
        """Wait for the trees that would lose work with these workers, while they are at work."""

        def holds_up(tree: _Tree) -> bool:
            if not tree.is_at_work(time.monotonic()):
                return False
            if tree.origin.id not in self._trees:
                # The tree has ended and the root's result is on its way. The scheduler must know of
                # that result before it copies the worker's data.
                key = tree.origin.key
                return tree.origin.home in addresses and parking.is_unfinished(self.scheduler, key)
            return any(
                address in addresses and (is_root or part.unfinished or part.running)
                for (address, is_root), part in tree.counts.items()
            )

        if not (trees := list(filter(holds_up, self._trees.values()))):
            return
        labels = ", ".join(printable(tree.origin.label) for tree in trees[:3])
        logger.info("Retiring %s waits for the children of %s", ", ".join(addresses), labels)
        start, limit = time.monotonic(), self._retire_timeout
        self.retiring += addresses
        try:
            while any(map(holds_up, trees)) and (limit is None or time.monotonic() < start + limit):
                await asyncio.sleep(0.05)
        finally:
            for address in addresses:
                self.retiring.remove(address)

    def report(self) -> dict[str, object]:
        now, trees = time.monotonic(), []
        for tree in self._trees.values():
            finished, unfinished, running, _ = map(sum, zip(*tree.counts.values(), strict=True))
            # An actor's tree lasts as long as the actor, so a tree without a Dask task is shown
            # only while it has unfinished children.
            if tree.has_root() and (unfinished or tree.origin.key is not None):
                trees.append(
                    {
                        "name": tree.origin.label,
                        "worker": tree.origin.home,
                        "age": now - tree.started,
                        "finished": finished,
                        "running": running,
                        "waiting": max(unfinished - running, 0),
                        "retiring": tree.origin.home in self.retiring,
                    }
                )
        return {"trees": trees}
