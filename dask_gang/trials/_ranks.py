"""Turns the reports of ranks into the steps of the trial that has started them."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from dask_gang._errors import CheckpointError
from dask_gang._reports.progress import Progress
from dask_gang._runtime.future import Future
from dask_gang._runtime.scope import Scope, current_block, current_scope
from dask_gang._storage.runs import Saved
from dask_gang._storage.store import Blob
from dask_gang._values import pickling

T = TypeVar("T")


class StepRelay(Progress):
    """The `Progress` of a run of `TrialHandle.run`, which passes reports on to the trial.

    The ranks start from ``checkpoint``. After giving one, they wait until the trial has taken it.
    """

    def __init__(self, checkpoint: Any) -> None:
        super().__init__()
        #: What `follow` reads: a dict is a report, an int is a checkpoint and says how many reports
        #: it covers, and None is the end of the run.
        self._news: SimpleQueue[dict[str, Any] | int | None] = SimpleQueue()
        self._taken: Future[None] = Future()
        self._has_left = False
        if checkpoint is not None:
            data = pickling.dumps(checkpoint, "the trial's checkpoint")
            self.begin()
            self.commit(0, Saved(0, 1, {0: Blob("", len(data), 0, data)}, False, False))

    def add(self, reports: list[dict[str, Any]]) -> None:
        super().add(reports)
        for report in reports:
            self._news.put(report)

    async def off_loop(self, method: Callable[..., T], *args: object) -> T:
        result = method(*args)
        if method == self.commit and self.latest is not None:
            self._taken = Future()
            self._news.put(self.latest.covered)
            if not self._has_left:
                await asyncio.wait([asyncio.wrap_future(self._taken)])
        return result

    def follow(self, run: Future[T], step: Callable[[dict[str, Any], Any], None]) -> T:
        """Call ``step`` with each report and its checkpoint, and return the run's result.

        This runs on the trial's thread. If ``step`` raises, the ranks are stopped.
        """
        run._when_done(lambda: self._news.put(None))
        # A checkpoint arrives after its report, so each report is held until the next item comes.
        held: deque[dict[str, Any]] = deque()
        count = 0
        try:
            while (news := self._news.get()) is not None:
                if isinstance(news, int):
                    if held and news == count:
                        step(held.pop(), self._checkpoint())
                    self._taken._settle()
                    continue
                if held:
                    step(held.pop(), None)
                held.append(news)
                count += 1
            result = run.result()
            if held:
                step(held.pop(), None)
            return result
        finally:
            self._has_left = True
            run.cancel()
            self._taken.cancel()

    def _checkpoint(self) -> Any:
        latest, outer = self.latest, current_scope()
        assert latest is not None and outer is not None
        if len(latest.pieces) > 1 and not latest.is_folder:
            raise CheckpointError(
                "a trial has one checkpoint: give it on rank 0 alone, or a Folder on each rank"
            )
        # The files of a `Folder` last as long as the scope that loads it. The actor's scope spans
        # many trials, so load in a scope of its own.
        scope, context = Scope(outer.worker, outer.label), contextvars.copy_context()
        context.run(scope.enter, current_block.get())
        try:
            return context.run(self.load)
        finally:
            scope.end()
