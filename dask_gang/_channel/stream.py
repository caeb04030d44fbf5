"""A two-way stream of messages on one wire.

On the wire a message is ``(kind, number, fields)`` in msgpack. With a number it is a question, and
the other side answers with that number.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgpack
from distributed.comm import Comm

from dask_gang._channel import messages
from dask_gang._channel.messages import Message, Problem, Question, to_error, to_problem
from dask_gang._channel.wire import CommWire, TcpWire, Wire
from dask_gang._dask.comms import is_plain_tcp
from dask_gang._errors import GangError
from dask_gang._runtime.future import Background

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: Raise it with any change that makes two versions unable to work together. Every version must
#: keep it here, where the `_bootstrap` of every other version looks for it.
PROTOCOL = 3

#: How a worker that goes on without the plugin closes its stream.
PLUGIN_REMOVED = ("GangError", "the dask-gang plugin was removed from this worker")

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
) -> Wire:
    """Ask the scheduler, or a worker, to take ``comm`` for a stream. It answers with `welcome`."""
    hello = {"role": role, "id": id, "label": label, "plain_tcp": is_plain_tcp(comm)}
    try:
        await comm.write({"op": handler, **hello})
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


class Ping(Question[None]):
    """Any stream answers it, if the loop of its process runs."""


class Stream:
    """One end of a stream. Make it on the loop; only `send` may be called from other threads.

    ``receive(message)`` gets each message in order. For a question, what it returns or raises is
    the answer. If it returns an awaitable, later messages do not wait for that.
    """

    def __init__(self, wire: Wire, receive: Callable[[Any], object]) -> None:
        #: Why the stream closed. It is None while the stream is open.
        self.problem: Problem | None = None
        self._wire = wire
        self._receive = receive
        self._background = Background(asyncio.get_running_loop())
        self._thread = threading.get_ident()
        self._packer = _packer()
        self._numbers = itertools.count(1)
        self._questions: dict[int, asyncio.Future[Any]] = {}

    def send(self, message: Message) -> None:
        """Send a message. On a closed stream it is dropped."""
        self._put(type(message).__name__, 0, vars(message))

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
        self._wire.close()
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(to_error(problem))
        self._questions.clear()

    def _put(self, kind: str, number: int, body: object) -> None:
        if self.problem:
            return
        if threading.get_ident() != self._thread:
            return self._wire.put(_packer().pack((kind, number, body)))
        self._wire.put(packed := self._packer.pack((kind, number, body)))
        if len(packed) > 2**18:
            self._packer = _packer()  # The old one would keep its large buffer for ever.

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
