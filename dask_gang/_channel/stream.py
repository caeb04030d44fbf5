"""A two-way stream of messages on one wire.

On the wire a message is ``(kind, number, fields)`` in msgpack. With a number it is a question, and
the other side answers with that number.

Sending never waits. While the peer takes nothing in, messages stay in a bounded `Backlog`.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgpack
from dask.utils import format_bytes
from distributed.comm import Comm

from dask_gang._channel import messages
from dask_gang._channel.backlog import Backlog
from dask_gang._channel.messages import Message, Problem, Question, to_error, to_problem
from dask_gang._channel.wire import CommWire, TcpWire, Wire
from dask_gang._dask.comms import is_plain_tcp
from dask_gang._errors import GangError
from dask_gang._runtime.future import Background, Future
from dask_gang._runtime.loops import post, running_loop
from dask_gang._runtime.waiting import block_thread

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: Increase this with any change that keeps two versions from working together. It must stay in this
#: module under this name, where the `_bootstrap` of every other version looks for it.
PROTOCOL = 4

#: The reason with which a worker closes its stream if it goes on running without the plugin.
PLUGIN_REMOVED = ("GangError", "the dask-gang plugin was removed from this worker")

#: A stream closes once its peer has read nothing for this many seconds and this many bytes wait.
_STUCK_SECONDS, _STUCK_BYTES = 60, 2**28
_PING_INTERVAL = 0.5

# A file name that is not UTF-8 has lone surrogates in Python, and may be the name of a lock.
_packer = partial(msgpack.Packer, unicode_errors="surrogatepass")
_unpack = partial(
    msgpack.unpackb, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
)


async def greet(
    comm: Comm,
    role: str,
    id: str,
    label: str,
    if_absent: str | None = None,
    handler: str = "gang_channel",
    **facts: object,
) -> Wire:
    """Ask the scheduler, or a worker, to use ``comm`` as a stream. That end calls `welcome`."""
    hello = {"role": role, "id": id, "label": label, "plain_tcp": is_plain_tcp(comm)}
    try:
        await comm.write({"op": handler, **hello, **facts})
        answer = await comm.read()
        if answer is None:  # This is what Dask answers if it has no such handler.
            raise GangError(if_absent or "the scheduler does not have the dask-gang plugin")
        if isinstance(answer, dict):
            raise GangError(f"the scheduler refuses dask-gang: {answer.get('exception_text')}")
        if answer[0] != PROTOCOL:
            raise GangError("the scheduler has another version of dask-gang than this process")
        return TcpWire(comm) if answer[1] else CommWire(comm)
    except BaseException:
        comm.abort()
        raise


async def welcome(comm: Comm, plain_tcp: bool) -> Wire:
    """Answer `greet`. A proxy can give the two ends different kinds of comm, so they must agree."""
    plain_tcp = plain_tcp and is_plain_tcp(comm)
    await comm.write((PROTOCOL, plain_tcp))
    return TcpWire(comm) if plain_tcp else CommWire(comm)


def wait_beside(loop: asyncio.AbstractEventLoop, future: Future[None]) -> None:
    """Block a thread that produces output until ``future`` is done, or ``loop`` is stuck.

    The thread may hold a lock of `logging` that the loop is waiting for, which would deadlock.
    """
    while not future.done() and running_loop() is not loop:
        post(loop, (has_run := threading.Event()).set)
        block_thread(future._when_done, 1)
        if not has_run.is_set():
            return


class Ping(Question[None]):
    """A question that every stream answers, as long as the event loop of its process runs."""


class Stream:
    """One end of a stream. Make it on the loop; other threads may `send` and `wait_for_room`.

    ``receive(message)`` gets each message in order. For a question, what it returns or raises is
    the answer. If it returns an awaitable, later messages do not wait for that.
    """

    #: What a log line calls the other end.
    label = "a peer"

    def __init__(self, wire: Wire, receive: Callable[[Any], object]) -> None:
        #: Why the stream closed, or None while it is open.
        self.problem: Problem | None = None
        self._wire = wire
        self._receive = receive
        self._background = Background(asyncio.get_running_loop())
        self._thread = threading.get_ident()
        self._packer = _packer()
        self._numbers = itertools.count(1)
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._ping: asyncio.Future[None] | None = None
        #: Since when the wire has been blocked, or None while messages go straight to it.
        self._blocked_at: float | None = None
        #: The lock of `_backlog` and `_room`. It is reentrant because a finalizer may send at any
        #: time.
        self._holding = threading.RLock()
        self._backlog = Backlog(lambda one: _packer().pack((type(one).__name__, 0, vars(one))))
        self._room: Future[None] | None = None
        wire.on_blocked = self._set_blocked

    def send(self, message: Message) -> None:
        """Send a message. On a closed stream it is dropped."""
        self._put(type(message).__name__, 0, vars(message), message)

    def wait_for_room(self) -> None:
        """Block while the wire is blocked. For threads whose endless output must not be dropped."""
        with self._holding:
            if self._blocked_at is None or self.problem:
                return
            room = self._room = self._room or Future()
        wait_beside(self._background.loop, room)

    def ask(self, question: Question[T]) -> asyncio.Future[T]:
        """Send a question at once. Its future raises if the stream closes before the answer."""
        answer = self._background.loop.create_future()
        if self.problem:
            answer.set_exception(to_error(self.problem))
        else:
            number = next(self._numbers)
            self._put(type(question).__name__, number, vars(question))
            self._questions[number] = answer
        return answer

    async def answers_within(self, seconds: float) -> bool:
        """Whether the peer answers a ping, or the stream closes. Only one ping is ever open."""
        if self._ping is None or self._ping.done():
            self._ping = self.ask(Ping())
            self._ping.add_done_callback(asyncio.Future.exception)
        ping = self._ping
        # Wait in two steps, so that one stall of our own event loop is not blamed on the peer.
        for _ in range(2):
            await asyncio.wait([ping], timeout=seconds / 2)
        return ping.done()

    async def while_it_answers(self, work: Awaitable[object], patience: float) -> bool:
        """Await ``work``, unless the peer is silent for ``patience``. Return whether it ended."""

        async def silence() -> None:
            while await self.answers_within(patience):
                await asyncio.sleep(_PING_INTERVAL)

        both = working, _ = asyncio.ensure_future(work), asyncio.ensure_future(silence())
        try:
            return working in (await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED))[0]
        finally:
            for task in both:
                task.cancel()

    async def serve(self, if_broken: Problem) -> None:
        """Carry messages until the stream closes. ``if_broken`` is the reason if none is given."""
        try:
            await self._wire.run(self._take)
        finally:
            self.close(if_broken)
            self._background.close()

    def close(self, problem: Problem) -> None:
        """Fail open questions with ``problem``, tell the other side, and hang up."""
        if self.problem:
            return
        self._put("close", 0, problem)
        self.problem = problem
        self._set_blocked(False)
        self._wire.close()
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(to_error(problem))
        self._questions.clear()

    def _put(self, kind: str, number: int, body: object, message: Message | None = None) -> None:
        if self.problem:
            return
        if threading.get_ident() != self._thread:
            packed = _packer().pack((kind, number, body))
        elif len(packed := self._packer.pack((kind, number, body))) > 2**18:
            self._packer = _packer()  # A packer keeps its largest buffer for ever.
        if self._blocked_at is None:
            return self._wire.put(packed)
        with self._holding:
            if self._blocked_at is None:
                return self._wire.put(packed)
            self._backlog.add(packed, message)
            is_old = time.monotonic() - self._blocked_at > _STUCK_SECONDS
        if is_old and self._backlog.size > _STUCK_BYTES:
            post(self._background.loop, self._give_up)

    def _set_blocked(self, is_blocked: bool) -> None:
        if is_blocked:
            self._blocked_at = self._blocked_at or time.monotonic()
            return
        with self._holding:
            while self._backlog.size:
                self._wire.put_all(self._backlog.drain())
            self._blocked_at, room, self._room = None, self._room, None
        if room is not None:
            room._settle()

    def _give_up(self) -> None:
        if not self.problem:
            text = (
                f"{self.label} has taken in nothing for {_STUCK_SECONDS} s, and "
                f"{format_bytes(self._backlog.size)} were waiting for it, so its stream was closed"
            )
            logger.warning("%s", text)
            self.close(to_problem(GangError(text)))

    def _take(self, batch: bytes | memoryview) -> int:
        items = _unpack(batch)
        for item in items:
            if not self.problem:
                self._dispatch(*item)
        return len(items)

    def _dispatch(self, kind: str, number: int, body: Any) -> None:
        if kind in ("answer", "refusal"):
            answer = self._questions.pop(number, None)
            if answer is not None and not answer.done():
                if kind == "answer":
                    answer.set_result(body)
                else:
                    answer.set_exception(to_error(body))
        elif kind == "close":
            self.close(body)
        elif kind == Ping.__name__:
            self._put("answer", number, None)
        else:
            try:
                value = self._receive(messages.decode(kind, body))
                if value is not None and inspect.isawaitable(value):
                    self._background.start(self._answer_later(kind, number, value))
                elif number:
                    self._put("answer", number, value)
            except Exception as error:
                self._refuse(kind, number, error)

    async def _answer_later(self, kind: str, number: int, pending: Awaitable[object]) -> None:
        try:
            value = await pending
            if number:
                self._put("answer", number, value)
        except asyncio.CancelledError:
            if number:  # If the stream goes on, the other side would wait for ever.
                self._refuse(kind, number, GangError(f"the work for {kind!r} was cancelled"))
            raise
        except Exception as error:
            self._refuse(kind, number, error)

    def _refuse(self, kind: str, number: int, error: Exception) -> None:
        if not number or not messages.is_expected(error):
            logger.error("Failed to handle the message %r", kind, exc_info=error)
        if number:
            self._put("refusal", number, to_problem(error))
