"""Reads what a child prints, on its worker. A job's log gets all, and the owner a bounded rate."""

from __future__ import annotations

import asyncio
import codecs
import os
import re
from collections import deque
from collections.abc import Callable

from dask_gang._logs.writer import LogWriter
from dask_gang._runtime.loops import start_task
from dask_gang._text import plural, printable

#: A child may print this many lines at once, and so many a second after that.
_BURST, _RATE = 2000, 200
#: A longer line counts, and is shown, as several.
_WIDTH = 2000
_LAST_LINES = 30
_CHUNK = 2**16
#: A progress bar ends each of its states with a carriage return.
_LINE_END = re.compile(r"\r*\n|\r+")


class Output:
    """Reads a child's two pipes on the loop, and calls ``send(lines, is_stderr)``."""

    def __init__(self, stdout: int, stderr: int, send: Callable[[list[str], bool], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self.log: LogWriter | None = None
        self._is_paused = False
        self._send = send
        self._stderr = stderr
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {pipe: decoder("backslashreplace") for pipe in (stdout, stderr)}
        self._unfinished = dict.fromkeys(self._decoders, "")
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._allowance = float(_BURST)
        self._counted_at = self._loop.time()
        self._dropped = 0
        for pipe in self._decoders:
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self._read, pipe)

    def start_over(self) -> None:
        """What follows is the output of another run."""
        self.flush()
        self._last.clear()
        self._allowance = _BURST

    def flush(self) -> None:
        """Send all that has been printed so far, so that it arrives before a reply does."""
        for pipe in self._decoders:
            self._read(pipe)
            if line := self._unfinished[pipe]:
                self._unfinished[pipe] = ""
                self._take([line], pipe)
        self._tell_dropped()
        if self.log is not None:
            self.log.end()

    def last_lines(self) -> str:
        return "\n".join(f"  {as_text(line)}" for line in self._last)

    def close(self) -> None:
        self.flush()
        while self._decoders:
            pipe = self._decoders.popitem()[0]
            self._loop.remove_reader(pipe)
            os.close(pipe)

    def _read(self, pipe: int) -> None:
        try:
            data = os.read(pipe, _CHUNK)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(pipe)
        text = self._decoders[pipe].decode(data)
        if text and self.log is not None:
            self.log.write(text, pipe == self._stderr)
            if self.log.is_ahead and not self._is_paused:
                self._is_paused = True
                start_task(self._loop, self._wait_for(self.log))
        text = self._unfinished[pipe] + text
        *lines, rest = _LINE_END.split(text.lstrip("\r"))
        whole = len(rest) - len(rest) % _WIDTH
        self._unfinished[pipe] = rest[whole:]
        self._take([*lines, rest[:whole]] if whole else lines, pipe)

    async def _wait_for(self, log: LogWriter) -> None:
        """Stop reading until the log catches up. Once the pipes are full, the child waits too."""
        for pipe in self._decoders:
            self._loop.remove_reader(pipe)
        await log.catch_up()
        self._is_paused = False
        for pipe in self._decoders:
            self._loop.add_reader(pipe, self._read, pipe)

    def _take(self, lines: list[str], pipe: int) -> None:
        if max(map(len, lines), default=0) > _WIDTH:
            lines = [one[i : i + _WIDTH] for one in lines for i in range(0, len(one) or 1, _WIDTH)]
        self._last.extend(lines[-_LAST_LINES:])
        now = self._loop.time()
        self._allowance = min(self._allowance + (now - self._counted_at) * _RATE, _BURST)
        self._counted_at = now
        if shown := lines[: int(self._allowance)]:
            self._allowance -= len(shown)
            self._send(shown, pipe == self._stderr)
        if len(lines) > len(shown) and not self._dropped:
            self._loop.call_later(1, self._tell_dropped)
        self._dropped += len(lines) - len(shown)

    def _tell_dropped(self) -> None:
        if self._dropped:
            dropped, self._dropped = plural(self._dropped, "line"), 0
            self._send([f"... dropped {dropped} of output: the limit is {_RATE} a second"], True)


def as_text(line: str) -> str:
    return printable(line.expandtabs())
