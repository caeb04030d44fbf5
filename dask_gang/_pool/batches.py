"""Collects the results of many items, for `Pool.map` and `Pool.imap_unordered`."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dask_gang._dask.futures import call_listeners
from dask_gang._display.live import ProgressLine
from dask_gang._errors import GangError
from dask_gang._hosting.call import Call
from dask_gang._pool.dispatcher import Item
from dask_gang._pool.supervisor import Supervisor
from dask_gang._readiness.watch import ready
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Callback, post, running_loop, start_task
from dask_gang._runtime.scope import step_aside
from dask_gang._runtime.waiting import block, until

Progress = Callable[[int, int], object]

#: Seconds between two calls of a map's ``progress``.
_PROGRESS_INTERVAL = 0.2
#: Seconds for which an iterator goes on reading a slow source while it has a result to give.
_READING = 0.05


class Ordered:
    """The items of one ``map``. They share one future, since a future costs as much as an item."""

    def __init__(
        self, supervisor: Supervisor, calls: list[Call | Exception], return_exceptions: bool
    ) -> None:
        self._supervisor = supervisor
        self._return_exceptions = return_exceptions
        self._future: Future[list[object]] = Future()
        self._results: list[object] = [c if isinstance(c, Exception) else None for c in calls]
        self._items = [
            Item(call, partial(self._reply, index))
            for index, call in enumerate(calls)
            if not isinstance(call, Exception)
        ]
        self._unfinished = len(self._items)
        if not self._items:
            self._future.set_result(self._results)

    def run(self, progress: Progress | None) -> list[object]:
        with self._submitted(progress):
            while progress is not None and not self._future.done():
                self._show(progress)
                step_aside()
                block(self._future._when_done, _PROGRESS_INTERVAL)
            return self._future.result()

    async def run_async(self, progress: Progress | None) -> list[object]:
        with self._submitted(progress):
            while progress is not None and not self._future.done():
                self._show(progress)
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(ready(self._future), _PROGRESS_INTERVAL)
            return await self._future

    def _show(self, progress: Progress) -> None:
        progress(len(self._results) - self._unfinished, len(self._results))

    @contextmanager
    def _submitted(self, progress: Progress | None) -> Iterator[None]:
        """Submit the items, and withdraw those that are left when the block ends."""
        try:
            self._supervisor.add(self._items)
            yield
        finally:
            self._supervisor.withdraw(self._items)
            if progress is not None:
                self._show(progress)
            if isinstance(progress, ProgressLine):
                progress.close()

    def _reply(self, index: int, value: object, error: Exception | None) -> None:
        if error is not None and not self._return_exceptions:
            self._supervisor.withdraw(self._items)
            self._future._settle(error=error)
            return
        self._results[index] = value if error is None else error
        self._unfinished -= 1
        if not self._unfinished:
            self._future._settle(self._results)


class Unordered:
    """What `Pool.imap_unordered` returns: an iterator, for ``for`` and ``async for``.

    It is not a generator, so that it can go on after raising an item's exception. Its state is in a
    `Feed`, since the items' callbacks refer to that state and must not keep a dropped iterator
    alive.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __repr__(self) -> str:
        return f"<imap_unordered of {self._feed.supervisor.options.name}>"

    def __iter__(self) -> Unordered:
        return self

    def __aiter__(self) -> Unordered:
        return self

    def __next__(self) -> Any:
        feed = self._feed
        if running_loop() is feed.supervisor.loop:
            raise TypeError("this client is asynchronous: use 'async for'")
        if feed.is_async and feed.source is not None:
            raise TypeError("the items are an asynchronous iterable: use 'async for'")
        while not feed.advance():
            step_aside()
            block(feed.when_changed)
        return feed.take(StopIteration)

    async def __anext__(self) -> Any:
        feed = self._feed
        while not feed.advance():
            if feed.reading is not None and not feed.items:
                # In a task that runs an event loop of its own, `until` blocks that loop. With no
                # item under way, only `feed.reading`, which needs that loop, could end the wait.
                await asyncio.wait([feed.reading])
            else:
                step_aside()
                await until(feed.when_changed)
        return feed.take(StopAsyncIteration)

    def close(self) -> None:
        """Stop reading the source, and withdraw the items that have not started."""
        self._feed.close(None)

    __del__ = close


class Feed:
    """The state of an `Unordered`: its source of items, and the results not yet consumed.

    The source is read on the consumers' threads, and only as far ahead as the pool can use it.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        pack: Callable[[object], Call],
        source: Iterator[object] | AsyncIterator[object],
        return_exceptions: bool,
    ) -> None:
        self.supervisor = supervisor
        #: None once there is no more to read.
        self.source: Any = source
        self.is_async = not hasattr(source, "__next__")
        #: The task that reads the next value of an asynchronous source. That source may be waiting
        #: for a result.
        self.reading: asyncio.Task[None] | None = None
        #: The items that were read, until their results are consumed. None stands for a value that
        #: cannot be packed.
        self.items: dict[object, Item | None] = {}
        self.outcomes: deque[tuple[object, object, Exception | None]] = deque()
        self._pack = pack
        self._return_exceptions = return_exceptions
        self._final_error: Exception | None = None
        self._waiters: dict[Callback, bool] = {}
        supervisor.on_actors_changed.add(self._wake)

    def advance(self) -> bool:
        """Read as many items as the pool has room for, and return whether `take` can be called."""
        if self.reading is not None and self.reading.done():
            self.reading = None
        if not self.is_async:
            self._read()
        elif self._wants_more():
            self.reading = start_task(asyncio.get_running_loop(), self._read_async())
            self.reading.add_done_callback(lambda _: self._wake())
        return self._can_take()

    def when_changed(self, callback: Callback) -> Callback:
        """Call ``callback`` when `advance` is worth calling again. A `Subscribe` function."""
        self._waiters[callback] = True
        # The client's loop may have made a change just before the callback was registered.
        if self._wants_more() or self._can_take():
            self._wake()
        return partial(self._waiters.pop, callback, None)

    def take(self, stop: type[Exception]) -> object:
        if not self.items:
            self.close(None)
            final_error, self._final_error = self._final_error, None
            raise stop if final_error is None else final_error
        key, value, error = self.outcomes.popleft()
        self.items.pop(key, None)
        if error is not None and not self._return_exceptions:
            raise error
        return value if error is None else error

    def close(self, error: GangError | None) -> None:
        """End at once. If that cuts the results short, the consumer gets ``error``."""
        self.supervisor.on_actors_changed.discard(self._wake)
        if self.source is not None or self.items:
            items, reading = self.items.copy(), self.reading
            self.source, self._final_error, self.reading, self.items = None, error, None, {}
            if reading is not None:
                post(reading.get_loop(), reading.cancel)
            self.supervisor.withdraw([item for item in items.values() if item is not None])
            self._wake()

    def _can_take(self) -> bool:
        return bool(self.outcomes) if self.items else self.source is None

    def _wants_more(self) -> bool:
        if self.source is None or self.reading is not None:
            return False
        if (error := self.supervisor.refusal()) is not None:
            self._end_source(error)  # Otherwise an endless source would give endless errors.
            return False
        # Read one item more than each actor's buffer holds. That item is ready to be sent, and as
        # backlog it asks an adaptive cluster for more workers.
        balancer = self.supervisor.dispatcher.balancer
        return len(self.items) < max(1, len(balancer)) * (balancer.buffer + 1)

    def _read(self) -> None:
        deadline = time.monotonic() + _READING
        while self._wants_more():
            try:
                self._submit(next(self.source))
            except Exception as error:
                self._end_source(error)
            if self.outcomes and time.monotonic() > deadline:
                break

    async def _read_async(self) -> None:
        try:
            self._submit(await anext(self.source))
        except Exception as error:
            self._end_source(error)
        except asyncio.CancelledError:
            self._end_source(GangError("reading the items was cancelled"))

    def _end_source(self, error: Exception) -> None:
        if self.source is not None and not isinstance(error, (StopIteration, StopAsyncIteration)):
            self._final_error = error
        self.source = None

    def _submit(self, value: object) -> None:
        if self.source is None:
            return  # The iterator was closed during the reading.
        key = object()
        try:
            item = self.items[key] = Item(self._pack(value), partial(self._reply, key))
        except (TypeError, ValueError) as error:
            self.items[key] = None
            self._reply(key, None, error)
        else:
            self.supervisor.add([item])

    def _reply(self, key: object, value: object, error: Exception | None) -> None:
        self.outcomes.append((key, value, error))
        self._wake()

    def _wake(self) -> None:
        call_listeners(self._waiters)
