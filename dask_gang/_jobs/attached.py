"""The handle of a job that ends with this client, which also has its reports and checkpoints."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from typing import Any

from dask_gang._display.live import Display, showing
from dask_gang._display.report import Report
from dask_gang._jobs.handle import Job, failed_with
from dask_gang._jobs.lease import JobLease
from dask_gang._jobs.record import Attempt, State
from dask_gang._reports import view
from dask_gang._runtime import clients
from dask_gang._runtime.future import Work
from dask_gang._values import payload


class AttachedJob(Job[list[Any]]):
    def __init__(self, lease: JobLease, display: Display | None) -> None:
        super().__init__(lease.client, lease.id, lease.name, detached=False)
        self._lease = lease
        self._progress = lease.progress
        #: How the job has ended, in words. The display's last update needs it before `done`.
        self._outcome_text: str | None = None
        self._ended_at: float | None = None
        self._when_done(self._note_end)
        work = lease.take_work()
        clients.start(lease.client, lambda: self._follow(work, display), self)

    @property
    def state(self) -> State:
        if self.cancelled():
            return "cancelled"
        if self.done():
            return "done" if self.exception() is None else "failed"
        last = self._lease.attempts[-1:]
        is_running = last and (last[0].end is None or self._lease.state == "ended")
        return "running" if is_running else "waiting"

    @property
    def attempts(self) -> list[Attempt]:
        attempts = list(self._lease.attempts)
        if attempts and self.done() and attempts[-1].reason is None and self.state != "done":
            # The job has ended on the client, so the scheduler's `AttemptEnded` will not arrive.
            error = None if self.cancelled() else self.exception()
            reason = "it was cancelled" if error is None else payload.describe_error(error)
            end = attempts[-1].end or max(self._ended_at or time.time(), attempts[-1].start)
            attempts[-1] = replace(attempts[-1], end=end, reason=reason)
        return attempts

    @property
    def reports(self) -> list[dict[str, Any]]:
        return list(self._progress.reports)

    def _load(self, best: bool, every: bool) -> Any:
        return self._progress.load(best=best, every=every)

    async def _arrival(self) -> None:
        """Wait until the request has been sent. Later messages cannot overtake it."""
        while self._lease.state in ("new", "starting") and not self.done():
            await asyncio.sleep(0.005)

    def _note_end(self) -> None:
        self._ended_at = time.time()
        # A cancelled job gives its path up at once, so that the next one can start straight away.
        self._progress.close()

    async def _follow(self, work: Work[list[Any]], display: Display | None) -> list[Any]:
        with showing(display, self._view):
            try:
                results = await work()
            except BaseException as error:
                failed = failed_with(payload.describe_error(error))
                self._outcome_text = failed if isinstance(error, Exception) else "was stopped"
                if self._lease.was_cancelled:
                    self.cancel()
                raise
            else:
                self._outcome_text = "has finished"
                return results
            finally:
                await self._progress.off_loop(self._progress.close)
                await self._progress.catch_up()

    def _view(self, height: int = 24) -> Report:
        return view.build(self._title(self._outcome_text), self._progress, height, self._page())
