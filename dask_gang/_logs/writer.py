"""Sends what a job's code prints to the scheduler, from a child's pipes or from a thread."""

from __future__ import annotations

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dask_gang._channel.stream import wait_beside
from dask_gang._channel.worker import Agent
from dask_gang._errors import GangError
from dask_gang._logs import messages
from dask_gang._logs.lines import Lines
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Batcher, running_loop
from dask_gang._runtime.scope import Scope, entered_scope

#: For how many seconds lines are batched into one message.
_GATHERING = 0.05
#: After this many characters the printing code waits for the scheduler's disk, to bound memory.
_WINDOW = 2**18


class LogWriter:
    """Sends the output of one rank or driver to the job's log. Any thread may use it."""

    def __init__(self, agent: Agent, job: str, mark: str) -> None:
        self._agent, self._job, self._mark = agent, job, mark
        self._lock = threading.RLock()  # A finalizer may print in the middle of a write.
        self._streams = Lines(), Lines()
        self._lines: list[tuple[float, str]] = []
        self._has_news = False
        self._unconfirmed = 0
        self._catching_up: Future[None] | None = None
        self._batcher = Batcher(agent.loop, self._send, _GATHERING)

    @property
    def is_ahead(self) -> bool:
        """Whether so much is unconfirmed that the printing code should wait for `catch_up`."""
        return self._unconfirmed > _WINDOW

    def write(self, text: str, is_stderr: bool) -> None:
        with self._lock:
            self._add(self._streams[is_stderr].feed(text))
        self._batcher.poke()

    def end(self) -> None:
        """Send all remaining output now, so that it arrives before the news of the code's end."""
        with self._lock:
            for stream in self._streams:
                if rest := stream.end():
                    self._add(rest)
            self._send()

    async def catch_up(self) -> None:
        self._send()
        with suppress(GangError):  # The worker has lost the scheduler, and so the job.
            await self._agent.stream.ask(messages.LogsStored())
        self._unconfirmed = 0

    def wait_if_ahead(self) -> None:
        if not self.is_ahead or running_loop() is self._agent.loop:
            return
        if self._catching_up is None or self._catching_up.done():
            submit = self._agent.background.submit
            self._catching_up = contextvars.Context().run(submit, self.catch_up)
        wait_beside(self._agent.loop, self._catching_up)

    def _add(self, lines: list[str]) -> None:
        now, self._has_news = time.time(), True
        self._lines += [(now, line) for line in lines]
        # 40 is for a line's time and mark.
        self._unconfirmed += sum(map(len, lines)) + 40 * len(lines)

    def _send(self) -> bool:
        with self._lock:
            lines, had_news = self._lines, self._has_news
            self._lines, self._has_news = [], False
            if had_news:
                unfinished = [text[:500] for one in self._streams if (text := one.unfinished)]
                self._agent.stream.send(messages.Logged(self._job, self._mark, lines, unfinished))
            return had_news


_writers: dict[Scope | None, LogWriter] = {}
_installing = threading.Lock()


class _Tee:
    """Replaces ``sys.stdout`` or ``sys.stderr`` on a worker, and copies jobs' output to logs."""

    def __init__(self, stream: Any, is_stderr: bool) -> None:
        self.stream, self._is_stderr = stream, is_stderr

    def write(self, text: str) -> Any:
        written = self.stream.write(text)
        if (writer := _writers.get(entered_scope())) is not None:
            writer.write(text, self._is_stderr)
            writer.wait_if_ahead()
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def copying_prints(writer: LogWriter, scope: Scope) -> Iterator[None]:
    """Give ``writer`` what the code of ``scope`` prints."""
    with _installing:
        _writers[scope] = writer
        if sys.stdout is not None and not isinstance(sys.stdout, _Tee):
            sys.stdout = _Tee(sys.stdout, False)
        if sys.stderr is not None and not isinstance(sys.stderr, _Tee):
            sys.stderr = _Tee(sys.stderr, True)
        tees = {id(one.stream): one for one in (sys.stdout, sys.stderr) if isinstance(one, _Tee)}
        for handler in _stream_handlers():
            if id(handler.stream) in tees:
                handler.stream = tees[id(handler.stream)]
    try:
        yield
    finally:
        writer.end()
        with _installing:
            del _writers[scope]
            if not _writers and isinstance(sys.stdout, _Tee):
                sys.stdout = sys.stdout.stream
            if not _writers and isinstance(sys.stderr, _Tee):
                sys.stderr = sys.stderr.stream
            for handler in () if _writers else _stream_handlers():
                if isinstance(handler.stream, _Tee):
                    handler.stream = handler.stream.stream


def _stream_handlers() -> Iterator[logging.StreamHandler[Any]]:
    """The logging handlers that hold on to a stream, and so would bypass a new ``sys.stderr``."""
    for logger in [logging.root, *list(logging.root.manager.loggerDict.values())]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and "stream" in vars(handler):
                yield handler
