"""Keeps the progress table up to date in a terminal or a notebook."""

from __future__ import annotations

import asyncio
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, TextIO

from dask_gang._channel.scope import current_scope
from dask_gang.trials._table import Table

logger = logging.getLogger("dask_gang")

ROWS = 12
#: Makes the table, with at most that many rows.
Build = Callable[[int], Table]


class Log:
    """Prints a table now and then, for a stream that is no terminal."""

    interval = 30.0

    def __init__(self, build: Build, stream: TextIO) -> None:
        self._build = build
        self._stream = stream

    def draw(self, last: bool) -> None:
        self._write("\n".join(self._build(ROWS).text(160)) + "\n\n")

    def filter(self, record: logging.LogRecord) -> bool:
        """Called before each of our log messages is printed."""
        return True

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # Closed output is no reason to end the trials.
            self._stream.write(text)
            self._stream.flush()


class Terminal(Log):
    """Redraws in place. The cursor rests above the table, so that no other output is erased."""

    interval = 0.25

    def draw(self, last: bool) -> None:
        width, height = shutil.get_terminal_size()
        lines = self._build(max(1, min(ROWS, height - 7))).text(max(width - 1, 20))
        if not last:  # Other output lands in this gap until the next drawing.
            lines = [""] * max(0, min(4, height - len(lines) - 1)) + lines
        table = "".join(f"{line}\n" for line in lines)
        back = "" if last else f"\x1b[{len(lines)}A"
        # With wrapping off, each line is one row.
        self._write(f"\r\x1b[J\x1b[?7l{table}\x1b[?7h{back}")

    def filter(self, record: logging.LogRecord) -> bool:
        self._write("\x1b[J")
        return True


class Notebook(Log):
    """Updates one output of the cell. Make it on the cell's thread."""

    interval = 0.5

    def __init__(self, build: Build) -> None:
        display = import_module("IPython.display").display
        self._build = build
        self._shown = self._bundle()
        self._output: Any = display(self._shown, raw=True, display_id=True)

    def draw(self, last: bool) -> None:
        if (bundle := self._bundle()) != self._shown:
            self._shown = bundle
            self._output.update(bundle, raw=True)

    def _bundle(self) -> dict[str, str]:
        table = self._build(ROWS)
        return {"text/html": table.html(), "text/plain": "\n".join(table.text(120))}


def open_display(progress: bool | None, build: Build) -> Log | None:
    """Where to show the table. By default that is only where a person is watching."""
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, not {progress!r}")
    if progress is False or (progress is None and current_scope() is not None):
        return None
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook(build)
    if sys.stderr is not None and sys.stderr.isatty():
        return Terminal(build, sys.stderr)
    return Log(build, sys.stderr) if progress and sys.stderr is not None else None


@contextmanager
def showing(display: Log | None) -> Iterator[None]:
    """Redraw for the length of the block, which runs on a loop."""
    if display is None:
        yield
        return

    async def refresh() -> None:
        while True:
            start = time.perf_counter()
            display.draw(last=False)
            # However many trials there are, drawing gets a small share of the loop.
            await asyncio.sleep(max(display.interval, 50 * (time.perf_counter() - start)))

    refreshing = asyncio.create_task(refresh())
    logger.addFilter(display)
    try:
        yield
    finally:
        logger.removeFilter(display)
        refreshing.cancel()
        display.draw(last=True)
