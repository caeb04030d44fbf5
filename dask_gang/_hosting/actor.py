"""The handle of an actor. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client

from dask_gang._channel.client import Channel, channel_of
from dask_gang._channel.messages import Ended, Receiver, handles, to_error
from dask_gang._errors import GangError, RankExitError
from dask_gang._hosting import messages
from dask_gang._hosting.call import Call, pack, read_reply, wait_for_inputs
from dask_gang._hosting.processes.messages import Printed
from dask_gang._hosting.processes.printing import Printer
from dask_gang._runtime import payload
from dask_gang._runtime.loops import run_logged

#: It gets a call's result and None, or None and its exception.
OnReply = Callable[[Any, Exception | None], object]

#: For how many seconds closing waits for an idle actor to stop. Its worker may be frozen.
_CLOSE_PATIENCE = 5


class Actor(Receiver):
    """An object on one worker, whose methods run there one at a time, in the order of the calls.

    Use `create`, or else make one and `send` it the call of its factory first.
    """

    def __init__(
        self,
        channel: Channel,
        address: str,
        label: str,
        gang: str | None,
        isolation: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Without ``isolation``, it has that of its gang. Closing it kills its process, if any."""
        self.id = f"actor-{uuid.uuid4().hex}"
        self.address = address
        self.label = label
        #: Why the actor has ended. None while it lives.
        self.error: Exception | None = None
        #: Once it is lost: how many of the unanswered calls may have reached it.
        self.delivered = 0
        self._channel = channel
        self._gang = gang
        self.printer = Printer()
        self._sent = 0
        self._inputs: asyncio.Task[None] | None = None
        self._waiting: deque[tuple[Call, OnReply]] = deque()
        self._on_lost: list[Callable[[Exception], object]] | None = []
        if channel.problem:
            self.error = to_error(channel.problem)
        else:
            channel.listeners[self.id] = self.receive
            channel.send(messages.OpenActor(self.id, address, label, gang, isolation, env))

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
        isolation: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Actor:
        """Host ``factory(*args, **kwargs)`` on a worker. Failing or cancelling leaves nothing."""
        call = pack(factory, args, kwargs, f"{label} or one of its arguments")
        actor = cls(await channel_of(client), address, label, gang, isolation, env)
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

    def send(self, call: Call, reply: OnReply) -> int:
        """Start a call on a live actor, and return its number. ``reply`` is called once."""
        assert self.error is None
        self._channel.send(messages.RunCall(self.id, call.data, list(call.inputs)))
        self._waiting.append((call, reply))
        self._sent += 1
        return self._sent - 1

    def skip(self, number: int) -> None:
        """Keep a call from running, unless it has started. It still gets a reply."""
        if self.error is None and number >= self._sent - len(self._waiting):
            self._channel.send(messages.SkipCall(self.id, number))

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
            self._channel.send(messages.StopHost(self.id))
            self._end(GangError(f"{self.label} was closed"))

    async def close(self) -> None:
        """End the actor. Unanswered calls fail, and those that have not started never will.

        It waits for an idle actor to let go of its object, but not for a running call.
        """
        wait = self.error is None and not self._waiting
        self.abandon()
        if wait:
            stopped = asyncio.Event()
            self._channel.listeners[self.id] = lambda news: (
                self.printer.show(news) if isinstance(news, Printed) else stopped.set()
            )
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

    @handles(messages.Replies)
    def _on_replies(self, message: messages.Replies) -> None:
        for reply in message.replies:
            if self.error is None:  # A reply's callback may close the actor.
                self._answer(*read_reply(reply))

    @handles(messages.ActorLost)
    def _on_actor_lost(self, message: messages.ActorLost) -> None:
        self.delivered = message.delivered
        if isinstance(error := to_error(message.problem), RankExitError):
            error.returncode = message.returncode
        self._end(error)

    @handles(Printed)
    def _on_printed(self, message: Printed) -> None:
        self.printer.show(message)

    @handles(Ended)
    def _on_channel_closed(self, message: Ended) -> None:
        self.delivered = len(self._waiting)
        self._end(to_error(message.problem))

    @handles(messages.AwaitInputs)
    def _on_await_inputs(self, message: messages.AwaitInputs) -> Awaitable[bytes | None] | None:
        return self._await_inputs(self._waiting[0][0]) if self._waiting else None

    async def _await_inputs(self, call: Call) -> bytes | None:
        """Wait for the futures of the running call. If one has no value, return the reason."""
        if not self._waiting or self._waiting[0][0] is not call:
            return None
        inputs = call.inputs.values()
        self._inputs = asyncio.create_task(
            wait_for_inputs(self._channel.client, inputs, self._gang)
        )
        await asyncio.wait([waiting := self._inputs])
        error = None if waiting.cancelled() else waiting.exception()
        for future in inputs:
            if future.cancelled():
                error = GangError(f"the argument {future.key!r} was cancelled")
        return None if error is None else payload.dump_error(error)

    def _answer(self, value: Any, error: Exception | None) -> None:
        if self._inputs is not None:
            self._inputs.cancel()
            self._inputs = None
        self._waiting.popleft()[1](value, error)

    def _end(self, error: Exception) -> None:
        self.error = error
        self._channel.listeners.pop(self.id, None)
        while self._on_lost:
            run_logged(partial(self._on_lost.pop(0), error))
        while self._waiting:
            self._answer(None, error)
