"""Shows a report again and again: in a log, a terminal or a notebook."""

from __future__ import annotations

import asyncio
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TextIO

from dask_gang._display.report import Report
from dask_gang._runtime.scope import current_scope
from dask_gang._text import age, clip

logger = logging.getLogger("dask_gang")


def write(stream: TextIO, text: str) -> None:
    """Write at once. Characters that the stream's encoding lacks are escaped."""
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


class Display:
    """Prints each report below the last. Every row stays on one line, so that grep finds it."""

    #: Seconds between two drawings.
    interval = 30.0

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def height(self) -> int:
        """How many lines there is room for."""
        return sys.maxsize

    def draw(self, report: Report, last: bool = False) -> None:
        write(self._stream, report.text() + "\n\n")

    def filter(self, record: logging.LogRecord) -> bool:
        """Make room for a log message that is about to be printed. This is a logging filter."""
        return True


class Terminal(Display):
    """Redraws in place. The cursor rests above the report, so that no other output is erased."""

    interval = 0.25

    # Python 3.10 reports a size of zero if nobody has set the terminal's size.
    def height(self) -> int:
        return max((shutil.get_terminal_size().lines or 24) - 1, 2)

    def draw(self, report: Report, last: bool = False) -> None:
        lines = self._fit(report)
        if not last:  # Other output lands in this gap until the next drawing.
            lines = ["\n"] * min(4, self.height() - len(lines)) + lines
        back = "" if last else f"\x1b[{len(lines)}A"
        # Wrapping is turned off, so that each line takes one row even if it has wide characters.
        write(self._stream, f"\r\x1b[J\x1b[?7l{''.join(lines)}\x1b[?7h{back}")

    def filter(self, record: logging.LogRecord) -> bool:
        with suppress(OSError, ValueError):
            write(self._stream, "\x1b[J")
        return True

    def _fit(self, report: Report) -> list[str]:
        width = max((shutil.get_terminal_size().columns or 80) - 1, 20)
        lines = report.text(width).split("\n")
        if len(lines) > self.height():
            lines[self.height() - 1 :] = ["..."]
        return [clip(line, width) + "\n" for line in lines]


class Screen(Terminal):
    """Takes the whole terminal, as the ``watch`` command does."""

    def draw(self, report: Report, last: bool = False) -> None:
        write(self._stream, "\x1b[H\x1b[J" + "".join(self._fit(report)))


class Notebook(Display):
    """Updates one output of a cell. Create it on the cell's thread, so Jupyter knows the cell."""

    interval = 0.5

    def __init__(self) -> None:
        self._shown = {"text/plain": ""}
        display = import_module("IPython.display").display
        self._output = display(self._shown, raw=True, display_id=True)

    def draw(self, report: Report, last: bool = False) -> None:
        bundle = {"text/html": report.html(), "text/plain": report.text()}
        if bundle != self._shown:
            self._shown = bundle
            self._output.update(bundle, raw=True)


class ProgressLine:
    """Shows progress on one line of standard error, in a terminal or a notebook."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._start = time.monotonic()
        self._width = 0

    def __call__(self, done: int, total: int) -> None:
        elapsed = time.monotonic() - self._start
        filled = 20 * done // total if total else 20
        line = f"{self._title} [{'#' * filled:<20}] {done:,}/{total:,} in {age(elapsed)}"
        if 0 < done < total:
            line += f", {age(elapsed / done * (total - done))} left"
        self._width = max(self._width, len(line))
        print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        print(file=sys.stderr)


def open_display(progress: bool | None) -> Display | None:
    """Choose where to show progress. By default that is only where a person is watching."""
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, not {progress!r}")
    if progress is False or (progress is None and current_scope() is not None):
        return None
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook()
    if sys.stderr is not None and sys.stderr.isatty():
        return Terminal(sys.stderr)
    return Display(sys.stderr) if progress and sys.stderr is not None else None


@contextmanager
def showing(display: Display | None, build: Callable[[int], Report]) -> Iterator[None]:
    """Keep drawing ``build(height)`` until the block ends. The block must run on an event loop."""
    if display is None:
        yield
        return

    def draw(last: bool) -> None:
        report = build(display.height())
        with suppress(OSError, ValueError):  # Closed output is no reason to end the work.
            display.draw(report, last)

    async def refresh() -> None:
        while True:
            start = time.perf_counter()
            draw(last=False)
            # However long a report takes to build, it gets only a small share of the loop's time.
            await asyncio.sleep(max(display.interval, 50 * (time.perf_counter() - start)))

    refreshing = asyncio.create_task(refresh())
    logger.addFilter(display)
    try:
        yield
    finally:
        logger.removeFilter(display)
        refreshing.cancel()
        draw(last=True)
