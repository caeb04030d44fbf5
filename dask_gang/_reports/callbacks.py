"""Calls users' ``on_report``."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from dask_gang import _arguments
from dask_gang._runtime.future import Background

logger = logging.getLogger("dask_gang")

OnReport = Callable[[dict[str, Any]], object]

#: For how many seconds the end of a training waits for ``on_report`` to catch up.
PATIENCE = 3


class Callbacks:
    """Calls ``on_report`` in order, on its own thread, which blocks neither ranks nor the loop."""

    def __init__(self, on_report: OnReport) -> None:
        _arguments.function(on_report, "on_report")
        #: This future is done when ``on_report`` has seen every report so far.
        self.last: Future[None] | None = None
        self._on_report = on_report
        self._thread: ThreadPoolExecutor | None = None
        self._failed = False

    def put(self, reports: list[dict[str, Any]]) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1, "dask-gang: on_report")
        self.last = self._thread.submit(self._call, reports, asyncio.get_running_loop())

    async def catch_up(self) -> None:
        """Wait up to `PATIENCE` for the pending calls. Any that remain go on in the background."""
        if self.last is not None and not self.last.done():
            await asyncio.wait([asyncio.wrap_future(self.last)], timeout=PATIENCE)
        self.rest()

    def rest(self) -> None:
        """Let the thread end, unless it still has work."""
        if self._thread is not None and self.last is not None and self.last.done():
            self._thread.shutdown(wait=False)
            self._thread = None

    def _call(self, reports: list[dict[str, Any]], loop: asyncio.AbstractEventLoop) -> None:
        for report in reports:
            try:
                if inspect.iscoroutine(result := self._on_report(dict(report))):
                    # The coroutine may use an asynchronous client, which works only on its loop.
                    Background(loop).submit(partial(_await, result)).result()
            except Exception:
                if not self._failed:
                    logger.exception("on_report failed. Its later failures are not logged.")
                self._failed = True


async def _await(result: Awaitable[object]) -> None:
    await result
