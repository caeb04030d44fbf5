"""Draws configurations from a search, on a thread of its own unless it is a plain list."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Protocol

from dask_gang.trials._ledger import Ledger
from dask_gang.trials._optuna import OptunaSearch, OptunaSource
from dask_gang.trials._trial import Trial

#: A configuration, and what the journal keeps so that the search knows its trial again.
Draw = tuple[Any, dict[str, Any]]
Search = Iterable[Mapping[str, Any]] | OptunaSearch


class Source(Protocol):
    """One runner's use of a search. Its methods are called in order, on one thread."""

    def catch_up(self, experiment: str, trials: Sequence[Trial]) -> None:
        """Learn, before anything else, of the trials that were drawn before a restore."""

    def ask(self) -> Draw | None:
        """The next configuration, or None if there are no more."""

    def tell(self, trial: Trial) -> None:
        """Learn how a trial ended."""


class IterableSource:
    def __init__(self, configs: Iterable[Any]) -> None:
        self._configs: Iterator[Any] = iter(configs)

    def catch_up(self, experiment: str, trials: Sequence[Trial]) -> None:
        self._configs = islice(self._configs, len(trials), None)

    def ask(self) -> Draw | None:
        for config in self._configs:
            return config, {}
        return None

    def tell(self, trial: Trial) -> None:
        pass


def check_search(search: Any) -> None:
    if search is None or isinstance(search, OptunaSearch):
        return
    if not isinstance(search, Iterable) or isinstance(search, Mapping | str | bytes):
        raise TypeError(
            "search must be an iterable of configurations, such as [{'lr': 0.1}, {'lr': 0.01}], "
            f"or an OptunaSearch, not {search!r}"
        )


def _invoke(method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except StopIteration as error:  # An asyncio future would never be done with it.
        raise RuntimeError("the search raised StopIteration") from error


class Feed:
    """Adds trials from a search to a ledger. Once made, it runs on the client's loop."""

    def __init__(self, search: Search | None, ledger: Ledger) -> None:
        #: Called whenever the search has answered.
        self.on_change: Callable[[], None] = lambda: None
        self._source: Source | None = None
        if isinstance(search, OptunaSearch):
            self._source = OptunaSource(search, ledger.settings)
        elif search is not None:
            self._source = IterableSource(search)
        self._ledger = ledger
        self._is_instant = type(search) in (list, tuple)
        drawn = [trial for trial in ledger.trials if trial._origin is not None]
        limits = [ledger.settings.num_trials, len(search) if isinstance(search, Sized) else None]
        self._left = min((n for n in limits if n is not None), default=math.inf) - len(drawn)
        self._to_catch_up_on: list[Trial] | None = drawn
        self._is_forgotten = search is None and bool(drawn) and self._left > 0 and ledger.has_work
        #: One that the search has given and the ledger has yet to take.
        self._draw: Draw | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._asking: asyncio.Future[Draw | None] | None = None
        self._calls: set[asyncio.Future[Any]] = set()
        self._resting = True
        self._error: BaseException | None = None

    @property
    def exhausted(self) -> bool:
        return self._source is None or self._left <= 0

    @property
    def asking(self) -> bool:
        return self._asking is not None

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def telling(self) -> bool:
        return any(call is not self._asking for call in self._calls)

    @property
    def to_come(self) -> int:
        """How many more trials it is known to give."""
        return 0 if self.exhausted or math.isinf(self._left) else int(self._left)

    def collect(self) -> None:
        """Add the configuration that was asked for, if it has come. Raise what the search did."""
        self._resting = False
        self._catch_up()
        if self._is_forgotten:
            self._is_forgotten = False
            self._ledger.notice(
                "search",
                "This experiment had a search, and restore() was given none, so only the trials "
                "drawn so far will run. Pass search= to draw any that remain.",
            )
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if self._asking is not None and self._asking not in self._calls:
            asking, self._asking = self._asking, None
            if asking.exception():
                return  # Raised above.
            self._take(asking.result())
        elif self._draw is not None:
            self._take(self._draw)

    def ask(self, count: int) -> None:
        """Add up to ``count`` trials if that takes no time, or else ask for the next one."""
        for _ in range(count):
            if self._source is None or self.exhausted or self.asking:
                return
            if self._is_instant:
                self._take(self._source.ask())
            else:
                self._asking = self._call(self._source.ask)

    def tell(self, trial: Trial) -> None:
        if isinstance(self._source, OptunaSource) and trial._origin:
            self._catch_up()
            self._call(self._source.tell, trial)

    def rest(self) -> None:
        """Let the thread end once it has done what it was given."""
        self._resting = True
        if self._thread is not None and not self._calls:
            self._thread.shutdown(wait=False)
            self._thread = None

    def _take(self, draw: Draw | None) -> None:
        self._draw = None
        if draw is None:
            self._left = 0
            return
        try:
            self._ledger.add(draw[0], self._ledger.settings.shape, draw[1])
        except OSError:
            self._draw = draw  # The disk is at fault, and the search will not give it again.
            raise
        self._left -= 1

    def _catch_up(self) -> None:
        if self._source is not None and self._to_catch_up_on is not None:
            trials, self._to_catch_up_on = self._to_catch_up_on, None
            if self._is_instant:
                self._source.catch_up(self._ledger.id, trials)
            else:
                self._call(self._source.catch_up, self._ledger.id, trials)

    def _call(self, method: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "dask-gang-search")
        call = asyncio.get_running_loop().run_in_executor(
            self._thread, contextvars.copy_context().run, _invoke, method, *args
        )
        self._calls.add(call)
        call.add_done_callback(self._done)
        return call

    def _done(self, call: asyncio.Future[Any]) -> None:
        self._calls.discard(call)
        self._error = self._error or call.exception()
        if self._resting:
            self.rest()
        self.on_change()
