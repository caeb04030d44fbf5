"""A multiplexed, two-way stream of msgpack messages on one Dask comm.

A message is ``(op, number, fields)``. With a number it is a question, and the other side answers
with that number. Everything sent in one turn of the loop leaves in one write.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgpack
from distributed.comm import Comm

from dask_gang import _errors
from dask_gang._errors import GangError

logger = logging.getLogger("dask_gang")

#: Raise it with any change that makes two versions unable to work together.
PROTOCOL = 1

_WRITE_BYTES = 2**24
_MESSAGES_A_TURN = 16
_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        GangError,
        _errors.DeadlockError,
        _errors.InfeasibleError,
        _errors.LeaseLostError,
        _errors.WaitTimeoutError,
        _errors.WorkerLostError,
        TypeError,
        ValueError,
    )
}

#: One of our own errors on the wire: its class name and message. Users' go through `payload`.
Problem = tuple[str, str]


def to_problem(error: BaseException) -> Problem:
    name = type(error).__name__
    return (name, str(error)) if name in _ERRORS else ("GangError", f"{name}: {error}")


def to_error(problem: Problem) -> Exception:
    return _ERRORS[problem[0]](problem[1])


def _packer() -> Any:
    return msgpack.Packer(unicode_errors="surrogatepass")


def _unpack(batch: bytes) -> Any:
    return msgpack.unpackb(
        batch, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
    )


class Background:
    """Keeps asyncio tasks alive, logs their failures and cancels them on close."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("A background task failed", exc_info=task.exception())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()


class Stream:
    """One end of a stream. Make it on the loop; only `send` may be called from other threads.

    ``receive(op, fields)`` gets each message in order. For a question, what it returns or raises
    is the answer; if it returns an awaitable, later messages do not wait for that.
    Lists arrive as tuples.
    """

    def __init__(self, comm: Comm, receive: Callable[[str, dict[str, Any]], Any]) -> None:
        #: Why the stream closed. None while it is open.
        self.problem: Problem | None = None
        self._comm = comm
        comm.allow_offload = False  # It carries bytes, which a thread would not pack any faster.
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._outbox: deque[bytes] = deque()
        self._packer = _packer()
        self._wake = asyncio.Event()
        self._waking = False
        #: While a batch is taken in, what is sent needs no wake-up: a flush follows.
        self._taking = False
        self._flushing = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._background = Background()

    def send(self, op: str, /, **fields: Any) -> None:
        """Send a message. On a closed stream it is dropped."""
        self._put(op, 0, fields)

    async def ask(self, op: str, /, **fields: Any) -> Any:
        """Send a question and return the answer. Raises if the stream closes first."""
        return await self.question(op, **fields)

    def question(self, op: str, /, **fields: Any) -> asyncio.Future[Any]:
        """`ask`, sent at once."""
        answer = self._loop.create_future()
        if self.problem:
            answer.set_exception(to_error(self.problem))
        else:
            number = next(self._numbers)
            self._put(op, number, fields)
            self._questions[number] = answer
        return answer

    async def serve(self, if_broken: Problem) -> None:
        """Carry messages until the stream closes. ``if_broken`` is the reason if none is given."""
        self._background.start(self._write())
        try:
            unshared = 0
            while not self.problem:
                unshared += self._take(await self._comm.read())
                if self._outbox:
                    await self._flush()
                if unshared >= _MESSAGES_A_TURN:  # A read need not yield to the loop.
                    unshared = 0
                    await asyncio.sleep(0)
        except OSError:
            pass
        finally:
            self.close(if_broken)
            self._background.close()
            self._comm.abort()

    def close(self, problem: Problem) -> None:
        """Fail open questions with ``problem``, tell the other side, and hang up."""
        if self.problem:
            return
        self._put("close", 0, {"problem": problem})
        self.problem = problem
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(to_error(problem))
        self._questions.clear()

    def _put(self, op: str, number: int, fields: dict[str, Any]) -> None:
        if self.problem:
            return
        on_loop = threading.get_ident() == self._thread
        packed = (self._packer if on_loop else _packer()).pack((op, number, fields))
        self._outbox.append(packed)
        if on_loop:
            if len(packed) > 2**18:
                self._packer = _packer()  # It would keep its large buffer.
            if not self._taking:
                self._wake.set()
        elif not self._waking:
            try:
                self._waking = True
                self._loop.call_soon_threadsafe(self._woken)
            except RuntimeError:
                pass  # The loop has closed, and the stream with it.
            except BaseException:
                self._waking = False  # Ctrl-C must not silence the stream.
                raise

    def _woken(self) -> None:
        self._waking = False
        self._wake.set()

    async def _write(self) -> None:
        try:
            while not self.problem:
                await self._wake.wait()
                self._wake.clear()
                await self._flush()
            await self._comm.close()
        except OSError:
            self._comm.abort()

    async def _flush(self) -> None:
        async with self._flushing:
            while self._outbox:
                await self._comm.write(self._next_batch())

    def _take(self, batch: bytes) -> int:
        messages = _unpack(batch)
        self._taking = True
        try:
            for message in messages:
                if not self.problem:
                    self._dispatch(*message)
        finally:
            self._taking = False
        return len(messages)

    def _next_batch(self) -> bytes:
        batch, size = [], 0
        while self._outbox and size < _WRITE_BYTES:
            batch.append(self._outbox.popleft())
            size += len(batch[-1])
        return b"".join([self._packer.pack_array_header(len(batch)), *batch])

    def _dispatch(self, op: str, number: int, fields: dict[str, Any]) -> None:
        if op == "answer":
            answer = self._questions.pop(number, None)
            if answer is None or answer.done():
                return
            if "problem" in fields:
                answer.set_exception(to_error(fields["problem"]))
            else:
                answer.set_result(fields["value"])
        elif op == "close":
            self.close(fields["problem"])
        else:
            try:
                value = self._receive(op, fields)
                if value is not None and inspect.isawaitable(value):
                    self._background.start(self._answer_later(op, number, value))
                elif number:
                    self._put("answer", number, {"value": value})
            except Exception as error:
                self._refuse(op, number, error)

    async def _answer_later(self, op: str, number: int, pending: Awaitable[Any]) -> None:
        try:
            value = await pending
            if number:
                self._put("answer", number, {"value": value})
        except Exception as error:
            self._refuse(op, number, error)

    def _refuse(self, op: str, number: int, error: Exception) -> None:
        if not number or type(error).__name__ not in _ERRORS:
            logger.error("Failed to handle the message %r", op, exc_info=error)
        if number:
            self._put("answer", number, {"problem": to_problem(error)})
