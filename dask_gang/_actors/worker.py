"""Runs actors, each on a thread of its own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import itertools
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from dask.typing import Key

from dask_gang._actors.calls import unpack
from dask_gang._channel import payload
from dask_gang._channel.scope import Block, Scope
from dask_gang._channel.stream import Problem, Stream
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.worker import fetch
from dask_gang._errors import GangError
from dask_gang._text import listing

_NOTHING = object()
#: Seconds for which a call tries to read inputs that are said to exist.
_FETCH_PATIENCE = 60
#: The seconds for which, and the bytes below which, a reply may wait for others.
_GATHERING, _SMALL = 0.003, 2**16


class ActorHost(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.actors: dict[str, Hosted] = {}
        handlers: dict[str, Callable[..., Any]] = {
            "actor_open": self._open,
            "actor_call": lambda id, data, keys: self.actors[id].put(data, keys),
            "actor_skip": lambda id, number: self.actors[id].skip(number),
            "actor_close": lambda id: self.actors[id].stop(),
        }
        agent.handlers.update(handlers)

    def _open(self, id: str, label: str, gang: str | None) -> None:
        actor = self.actors[id] = Hosted(self, id, label, gang)
        threading.Thread(target=actor.run, name=f"dask-gang actor: {label}", daemon=True).start()

    def disconnected(self, problem: Problem) -> None:
        for actor in list(self.actors.values()):
            actor.stop()

    def busy(self) -> bool:
        return any(actor.gang for actor in list(self.actors.values()))


class Replies:
    """Sends an actor's replies. Those to a burst of quick calls leave together.

    A write costs far more than a quick call. So for a moment after calls pile up, a reply may wait
    for the next one. A timer on the loop ends that moment, in case the next call is slow.
    """

    def __init__(self, stream: Stream, id: str) -> None:
        self._stream = stream
        self._id = id
        self._lock = threading.Lock()
        self._held: list[tuple[bool, bytes]] = []
        self._gathering = False

    def gather(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._gathering:
            self._gathering = True
            loop.call_later(_GATHERING, self._stop_gathering)

    def add(self, ok: bool, data: bytes, more: bool) -> None:
        with self._lock:
            self._held.append((ok, data))
        if not (more and self._gathering and len(data) < _SMALL):
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._held:
                self._stream.send("actor_replies", id=self._id, replies=self._held)
                self._held = []

    def _stop_gathering(self) -> None:
        self._gathering = False
        self.flush()


class Hosted:
    """One actor. `put`, `skip` and `stop` are for the worker's loop, the rest for its thread."""

    def __init__(self, host: ActorHost, id: str, label: str, gang: str | None) -> None:
        self.host = host
        self.id = id
        self.gang = gang
        self._calls: SimpleQueue[tuple[bytes, Sequence[Key]] | None] = SimpleQueue()
        self._stream = host.agent.stream
        self._replies = Replies(self._stream, id)
        self._scope = Scope(host.worker, label)
        self._object: Any = _NOTHING
        self._number = -1
        self._skipped: set[int] = set()
        self._stopping = False
        self._fetching: concurrent.futures.Future[Any] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def put(self, data: bytes, keys: Sequence[Key]) -> None:
        if not self._calls.empty():
            self._replies.gather(self.host.agent.loop)
        self._calls.put((data, keys))

    def skip(self, number: int) -> None:
        if number >= self._number:
            self._skipped.add(number)
            if number == self._number and (fetching := self._fetching):
                fetching.cancel()

    def stop(self) -> None:
        self._stopping = True
        self._calls.put(None)
        if fetching := self._fetching:
            fetching.cancel()

    def run(self) -> None:
        self._scope.enter(Block(self.gang, self.gang))
        try:
            for self._number in itertools.count():
                call = self._calls.get()
                if call is None or self._stopping:
                    break
                self._answer(*call)
                del call
        finally:
            self._object = _NOTHING
            try:
                self._close_loop()
                self._scope.end()
            finally:
                del self.host.actors[self.id]
                self._stream.send("actor_stopped", id=self.id)

    def _answer(self, data: bytes, keys: Sequence[Key]) -> None:
        try:
            ok, data = True, payload.dump(self._execute(data, keys), "the result")
        except BaseException as error:
            ok, data = False, payload.dump_error(error)
        self._skipped.discard(self._number)
        self._replies.add(ok, data, more=not self._calls.empty())

    def _execute(self, data: bytes, keys: Sequence[Key]) -> Any:
        values = self._read_inputs(keys) if keys else {}
        if self._number in self._skipped:
            raise GangError("the call was cancelled")
        target, args, kwargs = unpack(data, values)
        if self._number == 0:
            self._object = target(*args, **kwargs)
            return None
        if self._object is _NOTHING:
            raise GangError(f"{self._scope.label} could not be constructed")
        result = getattr(self._object, target)(*args, **kwargs)
        return self._await(result) if inspect.iscoroutine(result) else result

    def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run an ``async def`` method on the actor's own loop."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
        self._scope.asynchronous = True
        try:
            return self._loop.run_until_complete(coroutine)
        finally:
            self._scope.asynchronous = False

    def _close_loop(self) -> None:
        if self._loop is not None:
            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            self._loop.close()

    def _read_inputs(self, keys: Sequence[Key]) -> dict[Key, Any]:
        self._replies.flush()  # The client takes the oldest unanswered call for the running one.
        self._fetching = asyncio.run_coroutine_threadsafe(self._fetch(keys), self.host.agent.loop)
        try:
            if self._stopping or self._number in self._skipped:
                self._fetching.cancel()
            failure, values = self._fetching.result()
        finally:
            self._fetching = None
        if failure is not None:
            raise payload.load_error(failure)
        return dict(values)

    async def _fetch(self, keys: Sequence[Key]) -> tuple[bytes | None, dict[Key, Any]]:
        worker = self.host.worker
        values: dict[Key, Any] = {}
        for key in keys:
            with suppress(KeyError):
                values[key] = worker.data[key]
        pause, failing_since = 0.01, time.monotonic()
        while missing := [key for key in keys if key not in values]:
            if pause > 0.01 and time.monotonic() - failing_since > _FETCH_PATIENCE:
                raise GangError(f"worker {worker.address} cannot read {listing(missing)}")
            asked = time.monotonic()
            failure, homes = await self._stream.ask("actor_inputs", id=self.id, keys=missing)
            if failure is not None:
                return failure, {}
            failing_since += time.monotonic() - asked
            values.update(await fetch(worker, homes))
            if len(values) < len(keys):
                # A holder has died, and the client has yet to hear that the value is lost.
                await asyncio.sleep(pause)
                pause = min(2 * pause, 1)
        return None, values
