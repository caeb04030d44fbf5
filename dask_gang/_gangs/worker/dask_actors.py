"""Runs the methods of a Dask actor in the block of the gang that it was made in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dask.typing import Key

from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import worker as internals
from dask_gang._dask.patches import Feature, Name, handling, patched, patched_handler
from dask_gang._gangs.messages import ActorsAtWork
from dask_gang._runtime.annotations import GANG
from dask_gang._runtime.scope import NO_BLOCK, Block, current_block

#: A call counts as running for this many seconds after its end, so that a quick series of calls
#: needs no messages to the scheduler.
_LINGER = 0.1


class DaskActorService(WorkerService):
    """Wraps the worker's handler of actor calls, which do not pass through ``Worker.execute``."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        worker = self.worker
        #: For each gang, how many calls of its actors are running here or have only just ended.
        self._calls: dict[str, int] = {}
        for patch in (
            patched_handler(Feature.DASK_ACTORS, Name.CALL_ACTOR, self._call, worker),
            patched(Feature.DASK_ACTORS, {Name.TO_THREAD: _submit}, on=worker.executors["actor"]),
            handling(worker.stream_handlers, "gang-move-actor", self._move),
        ):
            agent.teardown.enter_context(patch)

    async def _call(self, original: Callable[..., Any], actor: Key, **call: Any) -> Any:
        gang = internals.annotations_of(self.worker, actor).get(GANG)
        # One connection's calls share a context, whichever actors they are for.
        token = current_block.set(Block(gang, gang) if isinstance(gang, str) else NO_BLOCK)
        if isinstance(gang, str):
            self._count(gang, 1)
        try:
            return await original(actor=actor, **call)
        finally:
            current_block.reset(token)
            if isinstance(gang, str):
                self.agent.loop.call_later(_LINGER, self._count, gang, -1)

    def _count(self, gang: str, change: int) -> None:
        before = self._calls.pop(gang, 0)
        if now := before + change:
            self._calls[gang] = now
        if not (before and now):
            self.agent.stream.send(ActorsAtWork(gang, bool(now)))

    def _move(self, key: Key, gang: str | None) -> None:
        """Move an actor whose gang has ended into the enclosing ``gang``, or into none."""
        if (task := self.worker.state.tasks.get(key)) is not None:
            task.annotations = {**(task.annotations or {}), GANG: gang}


def _submit(original: Callable[..., Any], fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Take the caller's block along to the thread that all of a worker's actors share."""
    block = current_block.get()

    def in_block() -> Any:
        token = current_block.set(block)
        try:
            return fn(*args, **kwargs)
        finally:
            current_block.reset(token)

    return original(fn, *args, **kwargs) if block.gang is None else original(in_block)
