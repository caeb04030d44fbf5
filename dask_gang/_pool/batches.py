"""Collects the results of many items, for `Pool.map` and `Pool.imap_unordered`."""

from __future__ import annotations

import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dask_gang._actors.calls import Call
from dask_gang._channel import bridge
from dask_gang._errors import GangError
from dask_gang._pool.dispatcher import Dispatcher, Item, settle
from dask_gang._readiness.callbacks import start_task
from dask_gang._readiness.runners import post, running_loop
from dask_gang._text import age

Progress = Callable[[int, int], object]

#: Seconds for which an iterator goes on reading a slow source while it has a result to give.
_READING = 0.05


class Ordered:
    """The items of one ``map``, which share one future."""

    def __init__(
        self, dispatcher: Dispatcher, calls: Sequence[Call | Exception], return_exceptions: bool
    ) -> None:
        self._dispatcher = dispatcher
        self.future: bridge.Future[list[Any]] = bridge.Future()
        self.total = len(calls)
        self.done = 0
        self._items: dict[int, Item] = {}
        self._results: list[Any] = [None] * len(calls)
        self._return_exceptions = return_exceptions
        for index, call in enumerate(calls):
            if isinstance(call, Exception):
                self._results[index] = call
                self.done += 1
            else:
                self._items[index] = Item(call, partial(self._reply, index))
        if not self._items:
            self.future.set_result(self._results)

    def start(self) -> None:
        self._dispatcher.add(list(self._items.values()))

    def withdraw(self) -> None:
        items, self._items = self._items, {}
        self._dispatcher.withdraw(list(items.copy().values()))

    def _reply(self, index: int, value: Any, error: Exception | None) -> None:
        if self._items.pop(index, None) is None:
            return
        if error is not None and not self._return_exceptions:
            self.withdraw()
            settle(self.future, None, error)
            return
        self._results[index] = value if error is None else error
        self.done += 1
        if self.done == self.total:
            settle(self.future, self._results, None)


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

    def end(self) -> None:
        print(file=sys.stderr)


class Unordered:
    """What `Pool.imap_unordered` returns: an iterator, for ``for`` and ``async for``.

    It is not a generator, so that it can go on after raising an item's exception. The source is
    read by the consumer, and only as far as the pool can use it.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        pack: Callable[[Any], Call],
        source: Iterable[Any] | AsyncIterable[Any],
        return_exceptions: bool,
    ) -> None:
        self._dispatcher = dispatcher
        self._pack = pack
        self._return_exceptions = return_exceptions
        self._inbox = _Inbox()
        #: Items that were read from the source and are not yet consumed.
        self._owed = 0
        #: Raised after the last item.
        self._ending: Exception | None = None
        self._source: Any = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        #: Reads the next item of an asynchronous source, which may be waiting for a result.
        self._reading: asyncio.Task[Any] | None = None

    def __repr__(self) -> str:
        return f"<imap_unordered of {self._dispatcher.options.name}>"

    def __iter__(self) -> Unordered:
        return self

    def __aiter__(self) -> Unordered:
        return self

    def __next__(self) -> Any:
        if running_loop() is self._dispatcher.loop:
            raise TypeError("this client is asynchronous: use 'async for'")
        if self._source is not None and not hasattr(self._source, "__next__"):
            raise TypeError("the items are an asynchronous iterable: use 'async for'")
        while True:
            self._read()
            if (signal := self._signal()) is None:
                return self._take(StopIteration)
            signal.result()

    async def __anext__(self) -> Any:
        while True:
            if hasattr(self._source, "__next__"):
                self._read()
            else:
                self._read_aside()
            if (reading := self._reading) is not None and self._owed <= 0:
                await asyncio.wait([reading])
            elif (signal := self._signal()) is None:
                return self._take(StopAsyncIteration)
            else:
                await signal

    def _read(self) -> None:
        deadline = time.monotonic() + _READING
        while self._wants_more():
            try:
                self._start(next(self._source))
            except Exception as error:
                self._exhausted(error)
            if self._inbox.outcomes and time.monotonic() > deadline:
                break

    def _read_aside(self) -> None:
        """Take what the reading task has got, and start another if there is room."""
        if (reading := self._reading) is not None:
            if not reading.done():
                return
            self._reading = None
            if reading.cancelled():
                self._exhausted(GangError("reading the items was cancelled"))
            elif isinstance(outcome := reading.result(), Exception):
                self._exhausted(outcome)
            else:
                self._start(outcome[0])
        if self._wants_more():
            inbox = self._inbox
            self._reading = start_task(asyncio.get_running_loop(), _next_of(self._source))
            self._reading.add_done_callback(lambda _: inbox.wake())

    def close(self) -> None:
        """Stop reading the source, and withdraw the items that have not started."""
        self._abort(None)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self.close()

    def _abort(self, error: GangError | None) -> None:
        if self._source is not None or self._owed:
            self._source, self._owed, self._ending = None, 0, error
            reading, self._reading = self._reading, None
            if reading is not None:
                post(reading.get_loop(), reading.cancel)
            self._dispatcher.withdraw(list(self._inbox.items.copy().values()))
            self._dispatcher.on_growth.discard(self._inbox.wake)
            self._inbox.items.clear()
            self._inbox.wake()

    def _wants_more(self) -> bool:
        if self._source is None:
            return False
        if (error := self._dispatcher.refusal()) is not None:
            # Otherwise an endless source would give endless errors.
            self._source, self._ending = None, error
            return False
        # One more than the slots for each actor: it is ready to go, and it counts as demand.
        actors = max(1, len(self._dispatcher.crew.balancer))
        return self._owed < actors * (self._dispatcher.options.buffer + 1)

    def _exhausted(self, error: Exception) -> None:
        self._source = None
        if not isinstance(error, (StopIteration, StopAsyncIteration)):
            self._ending = error

    def _start(self, value: Any) -> None:
        inbox, key = self._inbox, object()
        try:
            item = inbox.items[key] = Item(self._pack(value), partial(inbox.reply, key))
        except (TypeError, ValueError) as error:
            inbox.outcomes.append((None, error))
        else:
            self._dispatcher.add([item])
        self._owed += 1

    def _signal(self) -> bridge.Future[None] | None:
        """What to wait for, or None if there is no need."""
        inbox = self._inbox
        if inbox.outcomes or self._owed <= 0:
            return None
        signal: bridge.Future[None] = bridge.Future()
        inbox.signals.append(signal)
        self._dispatcher.on_growth.add(inbox.wake)
        if inbox.outcomes or self._owed <= 0 or (self._reading is None and self._wants_more()):
            inbox.wake()
        return signal

    def _take(self, stop: type[Exception]) -> Any:
        if self._owed <= 0:
            self._dispatcher.on_growth.discard(self._inbox.wake)
            ending, self._ending = self._ending, None
            raise stop if ending is None else ending
        self._owed -= 1
        value, error = self._inbox.outcomes.popleft()
        if error is None:
            return value
        if self._return_exceptions:
            return error
        raise error


async def _next_of(source: AsyncIterator[Any]) -> tuple[Any] | Exception:
    try:
        return (await anext(source),)
    except Exception as error:
        return error


class _Inbox:
    """Where an iterator's items reply. It does not keep the iterator alive."""

    def __init__(self) -> None:
        self.items: dict[object, Item] = {}
        self.outcomes: deque[tuple[Any, Exception | None]] = deque()
        #: One for each consumer that waits.
        self.signals: deque[bridge.Future[None]] = deque()

    def reply(self, key: object, value: Any, error: Exception | None) -> None:
        if self.items.pop(key, None) is not None:
            self.outcomes.append((value, error))
            self.wake()

    def wake(self) -> None:
        with suppress(IndexError):  # Another thread may be doing the same.
            while self.signals:
                settle(self.signals.popleft(), None, None)
