"""`Job`: the future of `submit_gang`, with its attempts, its reports and their live view."""

from __future__ import annotations

import contextvars
import time
from dataclasses import replace
from typing import Any, Literal, TypeVar

from dask_gang._display.live import Display, Notebook, open_display, showing
from dask_gang._display.report import Report
from dask_gang._jobs.lease import Attempt, JobLease
from dask_gang._reports import view
from dask_gang._runtime import clients, payload
from dask_gang._runtime.future import Future, Work
from dask_gang._runtime.waiting import until
from dask_gang._text import clip, plural, printable

T = TypeVar("T")


class Job(Future[list[T]]):
    """What `submit_gang` returns: a standard future of the ranks' results.

    It can also be awaited, and cancelled while the ranks run.

    Attributes
    ----------
    id
        That of its entry in `status`, over all its attempts.
    name
        The name of its gang, or None.
    """

    def __init__(self, lease: JobLease, display: Display | None) -> None:
        super().__init__()
        self.id = lease.id
        self.name = lease.name
        self._lease = lease
        self._progress = lease.progress
        #: What has ended it. The last drawing needs that before the future is done.
        self._outcome_text: str | None = None
        self._ended_at: float | None = None
        self._when_done(self._note_end)
        work = lease.take_work()
        clients.start(lease.client, lambda: self._follow(work, display), self)

    @property
    def state(self) -> Literal["waiting", "running", "done", "failed", "cancelled"]:
        """It is "waiting" before its first attempt, and between two."""
        if self.cancelled():
            return "cancelled"
        if self.done():
            return "done" if self.exception() is None else "failed"
        last = self._lease.attempts[-1:]
        is_running = last and (last[0].end is None or self._lease.state == "ended")
        return "running" if is_running else "waiting"

    @property
    def attempts(self) -> list[Attempt]:
        """Each start of its ranks, with ``workers``, ``start``, ``end`` and ``reason``."""
        attempts = list(self._lease.attempts)
        if attempts and self.done() and attempts[-1].reason is None and self.state != "done":
            # It has ended on this side, and the scheduler's word no longer arrives.
            error = None if self.cancelled() else self.exception()
            reason = "it was cancelled" if error is None else payload.describe_error(error)
            end = attempts[-1].end or max(self._ended_at or time.time(), attempts[-1].start)
            attempts[-1] = replace(attempts[-1], end=end, reason=reason)
        return attempts

    @property
    def reports(self) -> list[dict[str, Any]]:
        """The metrics that rank 0 has reported so far, in order."""
        return list(self._progress.reports)

    @property
    def checkpoint(self) -> Any:
        """A copy of the latest checkpoint, or None. Of several ranks' own, that of the first."""
        return self._progress.load()

    @property
    def best_checkpoint(self) -> Any:
        """The same for the checkpoint whose report has the best ``metric``."""
        return self._progress.load(best=True)

    @property
    def checkpoints(self) -> list[Any]:
        """What each rank gave for the latest checkpoint, as in `Rank.checkpoints`."""
        return list(self._progress.load(every=True))

    @property
    def best_checkpoints(self) -> list[Any]:
        """The same for the best."""
        return list(self._progress.load(best=True, every=True))

    def __repr__(self) -> str:
        name = "" if self.name is None else f" '{printable(self.name)}'"
        return f"<Job {self.id}{name}: {self.state}>"

    def _note_end(self) -> None:
        self._ended_at = time.time()
        # A cancelled job gives its path up at once, so that the next one can start straight away.
        self._progress.close()

    async def _follow(self, work: Work[list[T]], display: Display | None) -> list[T]:
        with showing(display, self._view):
            try:
                results = await work()
            except BaseException as error:
                first_line = payload.describe_error(error).partition("\n")[0]
                failed = f"failed with {clip(first_line, 200)}"
                self._outcome_text = failed if isinstance(error, Exception) else "was stopped"
                raise
            else:
                self._outcome_text = "has finished"
                return results
            finally:
                await self._progress.off_loop(self._progress.close)
                await self._progress.catch_up()

    def _view(self, height: int = 24) -> Report:
        doing, attempts = self._outcome_text or "waits for workers", self._lease.attempts
        if self.cancelled():
            doing = "was cancelled"
        elif self._outcome_text is None and self.state == "running":
            doing = f"runs on {plural(len(attempts[-1].workers), 'worker')}"
            doing += f" in attempt {len(attempts) - 1}" if attempts[1:] else ""
        title = "Gang" if self.name is None else f"Gang '{clip(self.name, 60)}'"
        return view.build(f"{title} {doing}", self._progress, height)

    def _repr_html_(self) -> str:
        return self._view().html()

    def _ipython_display_(self) -> None:
        display = open_display(None)
        if not isinstance(display, Notebook):
            print(self._view().text())
            return
        display.draw(self._view())
        if not self.done():
            # Without this cell's context, updates count as output of whichever cell runs then.
            client = self._lease.client
            contextvars.Context().run(clients.start, client, lambda: self._show(display))

    async def _show(self, display: Display) -> None:
        with showing(display, self._view):
            await until(self._when_done)
