"""The future of `submit_gang`, with its reports, its checkpoint and their live view."""

from __future__ import annotations

import contextvars
from typing import Any, TypeVar

from distributed import Client

from dask_gang._display.live import Display, Notebook, open_display, showing
from dask_gang._display.report import Report
from dask_gang._reports import view
from dask_gang._reports.progress import Progress
from dask_gang._runtime import clients, payload
from dask_gang._runtime.future import Future
from dask_gang._runtime.waiting import until
from dask_gang._text import clip

T = TypeVar("T")


class GangFuture(Future[list[T]]):
    """A standard future of the ranks' results, which also has what they report."""

    def __init__(self, client: Client, name: str | None, progress: Progress) -> None:
        super().__init__()
        self._client = client
        self._title = "Gang" if name is None else f"Gang '{clip(name, 60)}'"
        self._progress = progress
        #: What it is doing, in words.
        self._doing = "waits for workers"
        # A cancelled run gives its path up at once, so that the next one can start straight away.
        self._when_done(progress.close)

    @property
    def reports(self) -> list[dict[str, Any]]:
        """The metrics that rank 0 has reported so far, in order."""
        return list(self._progress.reports)

    @property
    def checkpoint(self) -> Any:
        """A copy of the latest checkpoint, or None."""
        return self._progress.checkpoint

    def _set_doing(self, doing: str) -> None:
        self._doing = doing

    def _set_outcome(self, error: BaseException | None) -> None:
        """The last drawing comes before the future is done, so that nothing is printed later."""
        if error is None:
            self._doing = "has finished"
        else:
            self._doing = _failed(error) if isinstance(error, Exception) else "was stopped"

    def _view(self, height: int = 24) -> Report:
        doing = "was cancelled" if self.cancelled() else self._doing
        return view.build(f"{self._title} {doing}", self._progress, height)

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
            contextvars.Context().run(clients.start, self._client, lambda: self._show(display))

    async def _show(self, display: Display) -> None:
        with showing(display, self._view):
            await until(self._when_done)


def _failed(error: BaseException) -> str:
    return "failed with " + clip(payload.describe_error(error).partition("\n")[0], 200)
