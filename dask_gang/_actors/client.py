"""The handle of an actor. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from distributed import Client

from dask_gang._actors.calls import Call, pack, read_reply
from dask_gang._channel import bridge, payload
from dask_gang._channel.client import Channel
from dask_gang._channel.stream import to_error
from dask_gang._dask.futures import failure_of
from dask_gang._errors import GangError
from dask_gang._readiness import ready

logger = logging.getLogger("dask_gang")

#: Gets a call's result and None, or None and its exception.
Reply = Callable[[Any, Exception | None], object]

#: Seconds that closing waits for an idle actor, whose worker may be frozen, to let go.
_CLOSE_PATIENCE = 5


class Actor:
    """An object on one worker, whose methods run there one at a time, in the order of the calls.

    Use `create`, or else make one and `send` it the call of its factory first.
    """

    def __init__(self, channel: Channel, address: str, label: str, gang: str | None) -> None:
        self.id = f"actor-{uuid.uuid4().hex}"
        self.address = address
        self.label = label
        #: Why the actor has ended. None while it lives.
        self.error: Exception | None = None
        #: Once it is lost: how many of the unanswered calls may have reached it.
        self.delivered = 0
        self._channel = channel
        self._gang = gang
        self._sent = 0
        self._inputs: asyncio.Task[Any] | None = None
        self._waiting: deque[tuple[Call, Reply]] = deque()
        self._on_lost: list[Callable[[Exception], object]] | None = []
        if channel.problem:
            self.error = to_error(channel.problem)
        else:
            channel.listeners[self.id] = self._receive
            channel.send("actor_open", id=self.id, address=address, label=label, gang=gang)

    def __repr__(self) -> str:
        return f"<Actor {self.label!r} on {self.address}{', ended' if self.error else ''}>"

    @property
    def unanswered(self) -> int:
        return len(self._waiting)

    @classmethod
    async def create(
        cls,
        client: Client,
        address: str,
        factory: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        label: str,
        gang: str | None = None,
    ) -> Actor:
        """Host ``factory(*args, **kwargs)`` on a worker. Failing or cancelling leaves nothing."""
        call = pack(factory, args, kwargs, f"{label} or one of its arguments")
        actor = cls(await bridge.channel_of(client), address, label, gang)
        try:
            await actor._ask(call)
        except BaseException:
            actor.abandon()
            raise
        return actor

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method. Cancelling skips the call unless it has started.

        Raises the method's own exception, or `error` if the actor ends first.
        """
        return await self._ask(pack(method, args, kwargs, f"an argument of {method}()"))

    def send(self, call: Call, reply: Reply) -> int:
        """Start a call on a live actor, and return its number. ``reply`` is called once."""
        assert self.error is None
        self._channel.send("actor_call", id=self.id, data=call.data, keys=list(call.inputs))
        self._waiting.append((call, reply))
        self._sent += 1
        return self._sent - 1

    def skip(self, number: int) -> None:
        """Keep a call from running, unless it has started. It still gets a reply."""
        if self.error is None and number >= self._sent - len(self._waiting):
            self._channel.send("actor_skip", id=self.id, number=number)

    def on_lost(self, callback: Callable[[Exception], object]) -> None:
        """Call ``callback(error)`` if the actor ends, or has ended, other than by being closed.

        That comes before the unanswered calls fail.
        """
        if self._on_lost is None:
            return
        if self.error is None:
            self._on_lost.append(callback)
        else:
            callback(self.error)

    def abandon(self) -> None:
        """`close`, without waiting."""
        if self.error is None:
            self._on_lost = None
            self._channel.send("actor_close", id=self.id)
            self._end(GangError(f"{self.label} was closed"))

    async def close(self) -> None:
        """End the actor. Unanswered calls fail, and those that have not started never will.

        It waits for an idle actor to let go of its object, but not for a running call.
        """
        wait = self.error is None and not self._waiting
        self.abandon()
        if wait:
            stopped = asyncio.Event()
            self._channel.listeners[self.id] = lambda *_: stopped.set()
            try:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(stopped.wait(), _CLOSE_PATIENCE)
            finally:
                self._channel.listeners.pop(self.id, None)

    async def _ask(self, call: Call) -> Any:
        if self.error is not None:
            raise self.error.with_traceback(None)
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def reply(value: Any, error: Exception | None) -> None:
            if not answer.done():
                answer.set_result((value, error))

        number = self.send(call, reply)
        try:
            value, error = await answer
        except asyncio.CancelledError:
            self.skip(number)
            raise
        if error is not None:
            raise error
        return value

    def _receive(self, op: str, fields: dict[str, Any]) -> Any:
        if op == "actor_replies":
            for reply in fields["replies"]:
                if self.error is None:  # A reply's callback may close the actor.
                    self._answer(*read_reply(*reply))
        elif op == "actor_inputs":
            return self._await_inputs(self._waiting[0][0]) if self._waiting else None
        else:
            self.delivered = fields.get("delivered", len(self._waiting))
            self._end(to_error(fields["problem"]))
        return None

    async def _await_inputs(self, call: Call) -> bytes | None:
        """Wait for the futures of the running call. If one has no value, return the reason."""
        if not self._waiting or self._waiting[0][0] is not call:
            return None
        inputs = list(call.inputs.values())
        if self._gang is not None:  # An exclusive gang would keep their tasks off its members.
            self._channel.send("admit", gang=self._gang, keys=list(call.inputs))
        waiting = self._inputs = asyncio.create_task(ready(inputs))
        await asyncio.wait([waiting])
        if waiting.cancelled():
            return None  # The call was skipped, or the actor has ended.
        if error := waiting.exception():
            return payload.dump_error(error)
        for future in inputs:
            if future.cancelled():
                return payload.dump_error(GangError(f"the argument {future.key!r} was cancelled"))
            if future.status == "error":
                return payload.dump_error(failure_of(future))
        return None

    def _answer(self, value: Any, error: Exception | None) -> None:
        if self._inputs is not None:
            self._inputs.cancel()
            self._inputs = None
        self._waiting.popleft()[1](value, error)

    def _end(self, error: Exception) -> None:
        self.error = error
        self._channel.listeners.pop(self.id, None)
        while self._on_lost:
            try:
                self._on_lost.pop(0)(error)
            except Exception:
                logger.exception("A callback of %r failed", self)
        while self._waiting:
            self._answer(None, error)
