"""Draws configurations from a search, on a thread of its own unless it is a plain list."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import repeat
from typing import Any

from dask_gang.trials._experiment import Experiment
from dask_gang.trials._optuna import OptunaSearch, OptunaSource
from dask_gang.trials._remaining import remaining
from dask_gang.trials._storage.journal import JournalError
from dask_gang.trials._trial import Origin, Shape, TrialState

Search = Iterable[Mapping[str, Any]] | OptunaSearch
Draw = tuple[object, Origin]


def check_search(search: object) -> None:
    if not isinstance(search, Iterable | OptunaSearch | None) or isinstance(
        search, Mapping | str | bytes
    ):
        raise TypeError(
            "search must be an iterable of configurations, such as [{'lr': 0.1}, {'lr': 0.01}], "
            f"or an OptunaSearch, not {search!r}"
        )


class SearchReader:
    """Adds trials from a search to an experiment. Its methods run on the client's event loop.

    A search may be slow, so it is called on a thread, unless it is a list or a tuple. ``answered``
    is called after each such call, from any thread.
    """

    def __init__(
        self, search: Search | None, experiment: Experiment, answered: Callable[[], None]
    ) -> None:
        self._experiment = experiment
        self._answered = answered
        earlier = [trial for trial in experiment.trials if trial.origin is not None]
        most = experiment.settings.num_trials
        self._left = math.inf if most is None else most - len(earlier)
        self._is_missing = (
            search is None and bool(earlier) and self._left > 0 and experiment.has_work
        )
        self._is_instant = type(search) in (list, tuple)
        self._optuna: OptunaSource | None = None
        self._next: Callable[[], Draw | None]
        if isinstance(search, OptunaSearch):
            self._optuna = OptunaSource(search, experiment.id, earlier)
            self._next = self._optuna.ask
            experiment.on_end = self._tell
        elif search is None:
            self._left = 0
        else:
            configs = [trial.first_config for trial in earlier]
            rest, count = remaining(search, configs, partial(experiment.notice, "changed search"))
            self._left = self._left if count is None else min(self._left, count)
            self._next = partial(next, zip(rest, repeat(Origin())), None)
        self._has_begun = False
        #: The search's last answer stays here until the experiment has taken it.
        self._drawn: list[Draw | None] = []
        self._thread: ThreadPoolExecutor | None = None
        #: The calls on the thread whose results `collect` has yet to check.
        self._calls: list[Future[None]] = []
        self._asking: Future[None] | None = None

    @property
    def exhausted(self) -> bool:
        return self._left <= 0 or self._experiment.is_out_of_time

    @property
    def asking(self) -> bool:
        return self._asking in self._calls

    @property
    def busy(self) -> bool:
        return not all(call.done() for call in self._calls)

    @property
    def owes_study(self) -> bool:
        """Whether a call of Optuna is under way, which the runner must wait for before it ends.

        A slow iterable need not be waited for.
        """
        return self._optuna is not None and self.busy

    @property
    def telling(self) -> bool:
        return not all(call.done() or call is self._asking for call in self._calls)

    @property
    def to_come(self) -> int:
        """How many more trials the search is known to give."""
        return 0 if self.exhausted or math.isinf(self._left) else int(self._left)

    def may_give(self, shape: Shape) -> bool:
        return not self.exhausted and shape == self._experiment.settings.shape

    def collect(self) -> None:
        """Add the configuration that was asked for, if it has come. Raise the search's errors."""
        self._begin()
        done = [call for call in self._calls if call.done()]
        self._calls = [call for call in self._calls if call not in done]
        for call in done:
            call.result()
        while self._optuna is not None and self._optuna.judged:
            self._experiment.add_judgement(*self._optuna.judged[0])
            self._optuna.judged.popleft()
        if not self.asking and self._drawn:
            self._add(self._drawn.pop())

    def ask(self, count: int) -> None:
        """Add up to ``count`` trials from a list, or ask any other search for its next one."""
        for _ in range(count):
            if self.exhausted or self.asking:
                return
            if self._is_instant:
                self._add(self._next())
            else:
                self._asking = self._call(lambda: self._drawn.append(self._next()))

    def end_thread(self) -> None:
        """Let the thread end, unless it still has work. A later call starts a new one."""
        if self._thread is not None and not self.busy:
            self._thread.shutdown(wait=False)
            self._thread = None

    def _begin(self) -> None:
        """Deal with the trials from before a restore, once the runner is first used."""
        if not self._has_begun and self._optuna is not None:
            self._call(self._optuna.catch_up)
        self._has_begun = True
        if self._is_missing:
            self._experiment.notice(
                "search",
                "This experiment had a search, and restore() was given none, so only the trials "
                "drawn so far will run. Pass search= to draw any that remain.",
            )

    def _tell(self, trial: TrialState) -> None:
        if self._optuna is not None and trial.origin:
            self._begin()
            self._call(partial(self._optuna.tell, trial))

    def _add(self, draw: Draw | None) -> None:
        if draw is None:
            self._left = 0
            return
        try:
            self._experiment.add(draw[0], self._experiment.settings.shape, draw[1])
        except (OSError, JournalError):
            # Keep the draw for the next try: the search gives it only once.
            self._drawn.append(draw)
            raise
        self._left -= 1

    def _call(self, work: Callable[[], None]) -> Future[None]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "dask-gang-search")
        call = self._thread.submit(contextvars.copy_context().run, work)
        self._calls.append(call)
        call.add_done_callback(lambda _: self._answered())
        return call
