"""`schedule`: the balancer for work that gives futures."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any, Generic, TypeVar

from distributed import default_client

from dask_gang import _arguments
from dask_gang._errors import GangError
from dask_gang._pool.balancer import Balancer
from dask_gang._pool.results import fetch_results, with_results
from dask_gang._readiness.callbacks import Startable, start_task
from dask_gang._readiness.nests import futures_in
from dask_gang._readiness.runners import Job, Threads, context_for_callbacks, post, running_loop
from dask_gang._readiness.watch import Watch

W = TypeVar("W")


def schedule(
    work: Iterable[Callable[[W], Any]], workers: Iterable[W], buffer: int = 2
) -> list[concurrent.futures.Future[Any]]:
    """Deal ``work`` out to ``workers``, each of which gets more as it finishes what it has.

    Parameters
    ----------
    work
        Functions. ``work[i](worker)`` starts item ``i`` on that worker and returns its future:
        anything that `is_ready` takes. They are called in order and one at a time, in the
        background, so they should not wait for the item.
    workers
        Any objects, such as actors, executors or the addresses of Dask workers.
    buffer
        How many items each worker has in flight.

    Returns
    -------
    list of concurrent.futures.Future
        At once, one for each item, in order. Each gets its item's result or exception, and can
        be awaited. Cancelling one succeeds until its item is dispatched, and skips the item.

    Examples
    --------
    >>> work = [lambda actor, n=n: actor.simulate(n) for n in range(100)]
    >>> [future.result() for future in schedule(work, actors)]
    """
    buffer = _arguments.whole_number(buffer, "buffer", minimum=1)
    if isinstance(workers, (str, bytes)) or not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of workers, not {workers!r}")
    if not isinstance(work, Iterable):
        raise TypeError(f"work must be a list of functions that take a worker, not {work!r}")
    if not (workers := list(workers)):
        raise ValueError("workers is empty: there must be at least one")
    work = list(work)
    for index, function in enumerate(work):
        if not callable(function):
            _arguments.function(function, f"work[{index}]")
    results: list[Startable[Any]] = [Startable() for _ in work]
    if work:
        _Schedule(zip(work, results, strict=True), workers, buffer).start()
    return list(results)


class _Schedule(Generic[W]):
    """Every step is a job of its own, in one queue.

    So items are never dispatched from within a done-callback, which would recurse, and would run
    under whatever locks the completer of the future holds.
    """

    def __init__(
        self,
        items: Iterable[tuple[Callable[[W], Any], Startable[Any]]],
        workers: Sequence[W],
        buffer: int,
    ) -> None:
        self._items = deque(items)
        self._workers = workers
        self._balancer: Balancer[int] = Balancer(buffer)
        for index in range(len(workers)):
            self._balancer.add(index)
        self._context = context_for_callbacks()
        self._loop = running_loop()
        self._thread: Threads | None = None
        self._dispatched: set[Startable[Any]] = set()

    def start(self) -> None:
        """Choose where the jobs run.

        Work that makes asyncio futures must be called on their loop. But a loop may be running
        only because the caller is a notebook cell, which is about to block it. So on a loop, the
        first item that does not raise is dispatched here, and shows which it is.
        """
        futures: list[Any] = []
        begin: Job = self._dispatch
        while self._loop is not None and self._items:
            worker = self._balancer.take()
            assert worker is not None
            function, result = self._items.popleft()
            result.start()
            started, futures = self._call(function, result, worker)
            if not isinstance(started, _Failed):
                begin = partial(self._begin, result, worker, started, futures)
                break
            self._balancer.give_back(worker)
            self._settle(result, started, None)
        if not any(isinstance(f, asyncio.Future) for f in futures) and not self._is_async():
            self._thread = Threads(1, "dask-gang schedule")
        self._post(begin)

    def _is_async(self) -> bool:
        with suppress(ValueError):
            return self._loop is not None and bool(default_client().asynchronous)
        return False

    def _begin(self, result: Startable[Any], worker: int, started: Any, futures: list[Any]) -> None:
        self._watch(result, worker, started, futures)
        self._dispatch()

    def _post(self, job: Job) -> None:
        if self._thread is not None:
            self._thread.post(job)
        elif self._loop is not None and not post(self._loop, job):
            error = GangError("the event loop that schedule() was called on has closed")
            for result in [*self._dispatched, *(result for _, result in self._items)]:
                with suppress(concurrent.futures.InvalidStateError):
                    result.set_exception(error)

    def _dispatch(self) -> None:
        while self._items and (worker := self._balancer.take()) is not None:
            function, result = self._items.popleft()
            if result.start():
                self._watch(result, worker, *self._call(function, result, worker))
            else:
                self._balancer.give_back(worker)

    def _call(
        self, function: Callable[[W], Any], result: Startable[Any], worker: int
    ) -> tuple[Any, list[Any]]:
        """Start an item. Return what it gave, and the futures in that."""
        self._dispatched.add(result)
        try:
            started = self._context.run(function, self._workers[worker])
            if isinstance(started, CoroutineType):
                started = self._context.copy().run(self._start_coroutine, started)
            return started, futures_in(started)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._thread is None:
                raise
            return _failed(error)

    def _start_coroutine(self, coroutine: Any) -> Any:
        if self._loop is None:
            coroutine.close()
            raise TypeError("work that returns a coroutine must be scheduled from a coroutine")
        if running_loop() is self._loop:
            return start_task(self._loop, coroutine)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _watch(self, result: Startable[Any], worker: int, started: Any, futures: list[Any]) -> None:
        finished = partial(self._finished, result, worker, started)
        try:
            Watch(futures, partial(self._post, finished))
        except Exception as error:
            self._watch(result, worker, *_failed(error))

    def _finished(self, result: Startable[Any], worker: int, started: Any) -> None:
        self._balancer.give_back(worker)
        fetching = fetch_results(started)
        if fetching is None:
            try:
                self._settle(result, started, None)
            except BaseException:  # From a done-callback of the result.
                self._post(self._dispatch)
                raise
        else:
            # No cycle through `fetching`, or the cluster would keep the data until a collection.
            settle = partial(self._settle, result, started)
            fetching.add_done_callback(lambda fetched: self._post(partial(settle, fetched)))
        self._dispatch()

    def _settle(
        self, result: Startable[Any], started: Any, fetched: concurrent.futures.Future[Any] | None
    ) -> None:
        self._dispatched.discard(result)
        try:
            value = self._context.run(with_results, started, fetched)
        except asyncio.CancelledError:
            result.set_exception(concurrent.futures.CancelledError())
        except BaseException as error:
            result.set_exception(error)
        else:
            result.set_result(value)


class _Failed(concurrent.futures.Future[Any]):
    """Stands for an item that could not be started."""


def _failed(error: BaseException) -> tuple[Any, list[Any]]:
    future = _Failed()
    future.set_exception(error)
    return future, [future]
