"""The kinds of host that keep an actor."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

from dask_gang._channel.messages import Problem
from dask_gang._channel.worker import Agent
from dask_gang._errors import GangError
from dask_gang._hosting.host import LATER, CallHost
from dask_gang._hosting.messages import Manner, OpenActor, Reply, RunCall
from dask_gang._hosting.processes.messages import LimitCall, StopClock
from dask_gang._logs.writer import LogWriter, copying_prints
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import post, run_logged
from dask_gang._runtime.scope import Block
from dask_gang._values import pickling
from dask_gang._values.pickling import Frames

_NOTHING = object()
_index: ContextVar[int | None] = ContextVar("dask_gang.actor_index", default=None)


def actor_index() -> int:
    """Which actor of its `Pool` the caller is, from 0. It works in the constructor too.

    An actor that is built in place of a lost one gets the same index, so it suits seeds and shards.

    Raises
    ------
    GangError
        If the caller is not an actor of a pool, or is a thread that one has started.
    """
    if (index := _index.get()) is None:
        raise GangError("actor_index() works only in the constructor and methods of a pool's actor")
    return index


class ActorHost(CallHost):
    """A host whose first call builds an object. Later calls are methods of that object."""

    _object: Any = _NOTHING

    def __init__(self, agent: Agent, message: OpenActor) -> None:
        super().__init__(agent, message.id, message.label, Block(message.gang, message.gang))
        self._manner = Manner(*message.manner)
        self._must_close = self._manner.closes
        mark = f"{message.label.removeprefix('an actor of ')} on {message.address}"
        self._log = None if message.job is None else LogWriter(agent, message.job, mark)

    def _serve(self) -> None:
        with nullcontext() if self._log is None else copying_prints(self._log, self.scope):
            super()._serve()

    def _execute(self, message: RunCall) -> Any:
        (target, args, kwargs), _ = self._unpack(message, message.keys)
        if self._number == 0:
            _index.set(self._manner.number)
            self._object = CallHost._finish(self, target(*args, **kwargs))
            return None
        if self._object is _NOTHING:
            raise GangError(f"{self.scope.label} could not be constructed")
        if self._manner.timeout is not None:
            self._start_clock(LimitCall(self.id, self._number, target, self._manner.timeout))
        if target is None:
            return self._close_object()
        return self._finish(getattr(self._object, target)(*args, **kwargs))

    def _reply(self, number: int, reply: Reply, more: bool) -> None:
        # On a link, an error that the stop has caused could overtake the news of the actor's loss.
        if self.problem is None:
            super()._reply(number, reply, more)

    def _start_clock(self, limit: LimitCall) -> None:
        # Wait for the worker's answer, so that the earlier replies have left before the call
        # starts: the call may keep the GIL for ever.
        async def ask() -> None:
            await self.stream.ask(limit)

        self._replies.flush()
        self.run_on_loop(ask)

    def _deliver(self, result: Frames, number: int) -> Future[str]:
        if self._manner.timeout is not None:
            # The time that the owner takes to collect the result does not count.
            self.stream.send(StopClock(self.id, number))
        return super()._deliver(result, number)

    def _close_object(self) -> None:
        must_close, self._must_close = self._must_close, False
        if must_close and callable(close := getattr(self._object, "close", None)):
            CallHost._finish(self, close())

    def _wind_down(self) -> None:
        run_logged(self._close_object)
        self._object = _NOTHING
        super()._wind_down()


class ConcurrentActorHost(ActorHost):
    """Runs several calls of ``async def`` methods at once.

    The host's event loop runs whenever the host would otherwise wait. So calls still start in
    order, and a plain method still runs outside the loop.
    """

    def __init__(self, agent: Agent, message: OpenActor) -> None:
        super().__init__(agent, message)
        self._running: dict[int, asyncio.Task[None]] = {}
        #: The number of the latest call whose end all later ones wait for.
        self._barrier = 0
        self._changed = asyncio.Event()

    def put(self, message: RunCall) -> None:
        super().put(message)
        self._wake()

    def stop(self, problem: Problem | None) -> None:
        super().stop(problem)
        self._wake()

    def _next_call(self) -> RunCall | None:
        # Let the event loop run once, or a stream of plain calls would starve the async ones.
        self._changed.set()
        while self._running and self.problem is None:
            self._run_until_changed()
            has_room = len(self._running) < self._manner.concurrency
            if has_room and self._barrier not in self._running and not self.inbox.empty():
                break
        if (message := self.inbox.get()) is not None and message.barrier:
            self._barrier = self._number
        return message

    def _block(self, future: Future[Any]) -> None:
        future._when_done(self._wake)
        while self._running and not future.done():
            self._run_until_changed()
        super()._block(future)

    def _finish(self, result: Any) -> Any:
        if not inspect.iscoroutine(result):
            return result
        self._running[self._number] = self._own_loop().create_task(self._run(self._number, result))
        return LATER

    async def _run(self, number: int, call: Awaitable[object]) -> None:
        try:
            data = pickling.split(await call, self._result_name)
            sent = data if isinstance(data, bytes) else await self._deliver(data, number)
            reply: Reply = sent, ""
        except BaseException as error:
            reply = self._pack_error(error)
        del self._running[number]
        self._reply(number, reply, more=False)
        self._changed.set()

    def _deliver(self, result: Frames, number: int) -> Future[str]:
        result = result.snapshot()  # The other calls go on meanwhile, and may change its arrays.
        return super()._deliver(result, number)

    def _run_until_changed(self) -> None:
        CallHost._finish(self, self._changed.wait())
        self._changed.clear()

    def _wake(self) -> None:
        if (loop := self._loop) is not None:
            post(loop, self._changed.set)

    def _wind_down(self) -> None:
        for task in self._running.values():
            task.cancel()
        super()._wind_down()
