"""A worker's side of the Dask tasks that belong to gangs."""

from __future__ import annotations

import asyncio

from dask_gang._channel.messages import handles
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import worker as internals
from dask_gang._dask.patches import handling
from dask_gang._gangs.client.block import SUBMISSIONS
from dask_gang._gangs.messages import Drained, GetPinnedStack
from dask_gang._gangs.worker.trainer import TrainerService
from dask_gang._hosting import stacks
from dask_gang._runtime.annotations import PINNED


class PinnedTaskService(WorkerService):
    """Stops a trainer's cancelled ranks if it can, and tells the scheduler when they have ended."""

    # Tasks that a child process submits need the gang's annotation too, which `SUBMISSIONS` adds.
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._trainers = agent.service(TrainerService)
        agent.teardown.enter_context(SUBMISSIONS)
        if not agent.in_child:
            handlers = self.worker.stream_handlers
            agent.teardown.enter_context(handling(handlers, "gang-drain", self._drain))

    @handles(GetPinnedStack)
    async def _stack(self, message: GetPinnedStack) -> str:
        for turn in message.turns:
            for rank in self._trainers.ranks_of(turn):
                return await rank.host.stack()
        for thread, key in list(self.worker.active_threads.items()):
            if internals.annotations_of(self.worker, key).get(PINNED) in message.turns:
                return stacks.of_thread(thread)
        return ""

    def _drain(self, lease: str) -> None:
        for rank in self._trainers.ranks_of(lease):
            rank.host.stop(None)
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
