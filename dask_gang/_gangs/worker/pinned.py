"""A worker's side of the Dask tasks that belong to gangs."""

from __future__ import annotations

import asyncio

from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import worker as internals
from dask_gang._dask.patches import handling
from dask_gang._gangs.annotations import PINNED
from dask_gang._gangs.client.block import SUBMISSIONS
from dask_gang._gangs.messages import Drained


class PinnedTaskService(WorkerService):
    """Tells the scheduler when the cancelled ranks of a trainer have really stopped."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        agent.teardown.enter_context(SUBMISSIONS)
        agent.teardown.enter_context(
            handling(self.worker.stream_handlers, "gang-drain", self._drain)
        )

    def _drain(self, lease: str) -> None:
        executions = [
            internals.execution(self.worker, key)
            for key in internals.cancelled_tasks(self.worker)
            if internals.annotations_of(self.worker, key).get(PINNED) == lease
        ]
        running = [execution for execution in executions if execution is not None]
        self.agent.stream.send(Drained(lease, bool(running)))
        if running:
            self.agent.background.start(self._report_end(lease, running))

    async def _report_end(self, lease: str, running: list[asyncio.Task[object]]) -> None:
        await asyncio.wait(running)
        self.agent.stream.send(Drained(lease, running=False))
