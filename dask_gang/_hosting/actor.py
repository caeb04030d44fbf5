"""The handle of an actor. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import math
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from distributed import Client

from dask_gang._channel.client import Channel, channel_of
from dask_gang._channel.messages import Ended, Message, Receiver, handles, to_error
from dask_gang._channel.stream import Stream
from dask_gang._errors import GangError, RankExitError
from dask_gang._hosting import messages
from dask_gang._hosting.call import Call, pack, read_reply, wait_for_inputs
from dask_gang._hosting.links import BROKEN, open_link
from dask_gang._hosting.processes.messages import Finishing, Printed
from dask_gang._hosting.processes.printing import Printer
from dask_gang._hosting.processes.script import WithLogLevels
from dask_gang._runtime.loops import run_logged, start_task
from dask_gang._values import payload, transport
from dask_gang._values.client import Transfers
from dask_gang._values.messages import Collect, Supply

#: A callback that gets a call's result and None, or None and its exception.
OnReply = Callable[[Any, Exception | None], object]

#: For how many seconds closing waits for an idle actor to stop. Its worker may be frozen.
_CLOSE_PATIENCE = 5
#: An actor with a link tells the scheduler that it is idle after about this many seconds.
_LINGER = 0.1
_PLAIN = messages.Manner()


class Actor(Receiver):
    """An object on one worker, whose methods start there in the order of the calls.

    Use `create`, or else construct an `Actor` and `send` it the call of its factory first.
    """

    def __init__(
        self,
        channel: Channel,
        address: str,
        label: str,
        gang: str | None,
        isolation: str | None = None,
        env: Mapping[str, str] | None = None,
        manner: messages.Manner = _PLAIN,
        code: tuple[str, str] | None = None,
    ) -> None:
        """Open the actor's host. Without ``isolation``, the actor has that of its gang."""
        self.id = f"actor-{uuid.uuid4().hex}"
        self.address = address
        self.label = label
        #: Why the actor has ended. None while it lives.
        self.error: Exception | None = None
        #: Once the actor is lost: how many of the unanswered calls may have reached it.
        self.delivered = 0
        self._channel = channel
        self._gang = gang
        self.printer = Printer()
        self.transfers = Transfers(channel.client)
        self._sent = 0
        #: The unanswered calls by their numbers, and the waits for the inputs of some.
        self._waiting: dict[int, tuple[Call, OnReply]] = {}
        self._inputs: dict[int, asyncio.Task[None]] = {}
        self._link: Stream | None = None
        #: Whether `ActorBusy` has been sent. The link carries calls only while the scheduler takes
        #: the actor for busy.
        self._busy = False
        #: The messages that wait until the scheduler has answered `ActorBusy`.
        self._held: list[messages.RunCall | messages.SkipCall] = []
        self._confirmation: asyncio.Future[None] | None = None
        self._sent_before_break = math.inf
        #: Once the actor has ended here: whether its process has begun to exit, and whether its
        #: host has stopped.
        self._is_finishing = False
        self._stopped = asyncio.Event()
        self._on_lost: list[Callable[[Exception], object]] | None = []
        if channel.problem:
            self.error = to_error(channel.problem)
        else:
            channel.listeners[self.id] = self.receive
            place = self.id, address, label, gang
            channel.send(messages.OpenActor(*place, isolation, env, manner, code))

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
        call = pack(WithLogLevels(factory), args, kwargs, f"{label} or one of its arguments")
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

    def send(self, call: Call, reply: OnReply, barrier: bool = False) -> int:
        """Start a call on a live actor, and return its number. ``reply`` is called once."""
        assert self.error is None
        self._transmit(messages.RunCall(self.id, call.packed, list(call.inputs), barrier))
        self._waiting[self._sent] = call, reply
        self._sent += 1
        return self._sent - 1

    def skip(self, number: int) -> None:
        """Keep a call from running, unless it has started. It still gets a reply."""
        if self.error is None and number in self._waiting:
            self._transmit(messages.SkipCall(self.id, number))

    async def connect(self) -> None:
        """Open a link for later calls, if the worker can be reached. The object must be built."""
        link = await open_link(self._channel.client, self.address, self.id, self.receive)
        if link is None:
            return
        start_task(asyncio.get_running_loop(), self._serve_link(link))
        if self.error is None:
            self._link = link
            self._channel.listeners[self.id] = partial(self._receive_relayed, link, self._sent)
        else:
            link.close(BROKEN)

    async def close_object(self) -> Exception | None:
        """Call the ``close()`` of the actor's object, and return its exception, if any."""
        try:
            await self._ask(pack(None, (), None, "close"))
        except Exception as error:
            return None if error is self.error else error
        return None

    def on_lost(self, callback: Callable[[Exception], object]) -> None:
        """Call ``callback(error)`` if the actor ends, or has ended, other than by being closed.

        The callback runs before the unanswered calls fail.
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

        This waits for an idle actor to let go of its object, and for its process, if it has one, to
        end. It does not wait for a running call.
        """
        wait = self.error is None and not self._waiting
        self.abandon()
        if not wait:
            return
        stopped = asyncio.ensure_future(self._stopped.wait())
        try:
            await asyncio.wait([stopped], timeout=_CLOSE_PATIENCE)
            if self._is_finishing:
                # The worker limits how long the exit takes, unless it is frozen.
                await transport.until_done_or_frozen(stopped, self.address, self._channel)
        finally:
            stopped.cancel()

    def _hear_rest(self, message: Message) -> None:
        """The listener of an actor that has ended here, until its code has stopped too."""
        if isinstance(message, Printed):
            self.printer.show(message)
        elif isinstance(message, Finishing):
            self._is_finishing = True
        elif isinstance(message, messages.HostStopped) or self._channel.problem:
            self._channel.listeners.pop(self.id, None)
            self._stopped.set()

    def _receive_relayed(self, link: Stream, first_on_link: int, message: Message) -> object:
        """Receive a message through the scheduler while the actor has a link.

        A reply to a call from the link comes this way only if the link has broken. The reply may be
        an error that the break has caused, so it is dropped.
        """
        if isinstance(message, messages.Replies) and max(message.numbers) >= first_on_link:
            link.close(BROKEN)
            return None
        return self.receive(message)

    def _transmit(self, message: messages.RunCall | messages.SkipCall) -> None:
        if self._link is not None and not self._busy:
            self._become_busy()
        if self._confirmation is not None:
            self._held.append(message)
        else:
            (self._link or self._channel).send(message)

    def _become_busy(self) -> None:
        self._busy = True
        self._confirmation = self._channel.ask(messages.ActorBusy(self.id))
        self._confirmation.add_done_callback(self._confirmed)

    def _confirmed(self, answer: asyncio.Future[None]) -> None:
        if answer.exception() is None and self.error is None:
            self._confirmation, held, self._held = None, self._held, []
            for message in held:
                self._transmit(message)
            self._rest_if_idle(None)

    def _rest_if_idle(self, sent_before: int | None) -> None:
        if self.error is None and (self._waiting or self._sent != sent_before):
            asyncio.get_running_loop().call_later(_LINGER / 2, self._rest_if_idle, self._sent)
        elif self.error is None:
            self._busy = False
            self._channel.send(messages.ActorIdle(self.id))

    async def _serve_link(self, link: Stream) -> None:
        await link.serve(BROKEN)
        if self.error is None:
            self._sent_before_break = self._sent
            self._channel.send(messages.LinkBroke(self.id))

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
        for number, reply in zip(message.numbers, message.replies, strict=True):
            if number in self._waiting:  # A reply's callback may close the actor.
                self._answer(number, *read_reply(reply, transfers=self.transfers))

    @handles(messages.ActorLost)
    def _on_actor_lost(self, message: messages.ActorLost) -> None:
        if message.overdue in self._waiting:
            # The cause is known, so it is this call alone that fails, and no other is to blame.
            self._end(to_error(message.problem), message.overdue)
            return
        self.delivered = message.delivered
        if self._link is not None:
            held = sum(isinstance(one, messages.RunCall) for one in self._held)
            left = min(self._sent - held, self._sent_before_break)
            self.delivered = sum(number < left for number in self._waiting)
        if isinstance(error := to_error(message.problem), RankExitError):
            error.returncode = message.returncode
        self._end(error)

    @handles(Supply)
    def _on_supply(self, message: Supply) -> object:
        return self.transfers.supply(message)

    @handles(Collect)
    def _on_collect(self, message: Collect) -> object:
        return self.transfers.collect(message)

    @handles(Printed)
    def _on_printed(self, message: Printed) -> None:
        self.printer.show(message)

    @handles(Ended)
    def _on_channel_closed(self, message: Ended) -> None:
        self.delivered = len(self._waiting)
        self._end(to_error(message.problem))

    @handles(messages.AwaitInputs)
    def _on_await_inputs(self, message: messages.AwaitInputs) -> Awaitable[bytes | None] | None:
        for number, (call, _) in self._waiting.items():
            if call.inputs.keys() >= set(message.keys):
                return self._await_inputs(number, call)
        return None

    async def _await_inputs(self, number: int, call: Call) -> bytes | None:
        """Wait for the futures of a call. If one has no value, return the reason."""
        if number not in self._waiting:
            return None
        inputs = call.inputs.values()
        waiting = self._inputs[number] = asyncio.create_task(
            wait_for_inputs(self._channel.client, inputs, self._gang)
        )
        await asyncio.wait([waiting])
        error = None if waiting.cancelled() else waiting.exception()
        for future in inputs:
            if future.cancelled():
                error = GangError(f"the argument {future.key!r} was cancelled")
        return None if error is None else payload.dump_error(error)

    def _answer(self, number: int, value: Any, error: Exception | None) -> None:
        if number in self._inputs:
            self._inputs.pop(number).cancel()
        self._waiting.pop(number)[1](value, error)

    def _end(self, error: Exception, overdue: int | None = None) -> None:
        self.error = error
        self._held = []
        self.transfers.close()
        if not self._channel.problem:
            self._channel.listeners[self.id] = self._hear_rest
        if self._link is not None:
            self._link.close(BROKEN)
        if overdue is not None:
            self._answer(overdue, None, type(error)(*error.args))
        while self._on_lost:
            run_logged(partial(self._on_lost.pop(0), error))
        while self._waiting:
            self._answer(next(iter(self._waiting)), None, error)
