"""`schedule`: the balancer for work that gives futures."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any, Generic, NamedTuple, TypeVar, overload

import distributed
from distributed.actor import BaseActorFuture

from dask_gang import _arguments
from dask_gang._dask.client import scheduler_of
from dask_gang._dask.futures import actor_result, failure_of
from dask_gang._errors import GangError
from dask_gang._pool.balancer import Balancer
from dask_gang._readiness.callbacks import Startable, context_for_callbacks
from dask_gang._readiness.nests import FUTURE_KINDS, AnyFuture, futures_in
from dask_gang._readiness.threads import Threads
from dask_gang._readiness.watch import Watch
from dask_gang._runtime import clients, nests
from dask_gang._runtime.future import Background, Future
from dask_gang._runtime.loops import Callback, post, run_logged, running_loop, start_task

T = TypeVar("T")
W = TypeVar("W")
_Result = Startable[object]
#: The values of Dask futures, as they are fetched from the cluster.
_Fetched = concurrent.futures.Future[dict[object, object]]


@overload
def schedule(
    work: Iterable[Callable[[W], concurrent.futures.Future[T] | Awaitable[T]]],
    workers: Iterable[W],
    buffer: int = 2,
) -> list[Future[T]]: ...
@overload
def schedule(
    work: Iterable[Callable[[W], object]], workers: Iterable[W], buffer: int = 2
) -> list[Future[Any]]: ...
def schedule(
    work: Iterable[Callable[[W], object]], workers: Iterable[W], buffer: int = 2
) -> list[Future[Any]]:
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
        _arguments.function(function, f"work[{index}]")
    return _Schedule(work, workers, buffer).start() if work else []


class _Item(NamedTuple):
    """An item that has started: what its function returned, and the futures in that."""

    result: _Result
    worker: int
    value: object
    futures: list[AnyFuture]


class _Schedule(Generic[W]):
    """Runs each of its steps as a job in one queue, which a thread or the caller's loop serves.

    So items are never dispatched from within a done-callback, which would recurse, and would run
    under whatever locks the completer of the future holds.
    """

    def __init__(
        self, work: Iterable[Callable[[W], object]], workers: Sequence[W], buffer: int
    ) -> None:
        self._backlog: deque[tuple[Callable[[W], object], _Result]]
        self._backlog = deque((function, Startable()) for function in work)
        self._dispatched: set[_Result] = set()
        # The balancer gets indexes, because workers need not be hashable or distinct.
        self._workers = workers
        self._balancer: Balancer[int] = Balancer(buffer)
        for index in range(len(workers)):
            self._balancer.add(index)
        self._context = context_for_callbacks()
        self._loop = running_loop()
        self._thread: Threads | None = None

    def start(self) -> list[Future[object]]:
        """Choose where the jobs run, and return the futures of all items.

        Work that makes asyncio futures must be called on their loop. But a loop may be running
        only because the caller is a notebook cell, which is about to block it. So on a loop, the
        first item that does not raise is started here, and shows which is the case.
        """
        results: list[Future[object]] = [result for _, result in self._backlog]
        first = self._start_next() if self._loop else None
        needs_loop = first is not None and any(asyncio.isfuture(f) for f in first.futures)
        with suppress(ValueError):  # There may be no client.
            needs_loop |= bool(self._loop and distributed.default_client().asynchronous)
        if not needs_loop:
            self._thread = Threads(1, "dask-gang schedule")
        self._post(partial(self._dispatch, first))
        return results

    def _post(self, job: Callback) -> None:
        if self._thread is not None:
            self._thread.post(job)
        elif self._loop is not None and not post(self._loop, job):
            error = GangError("the event loop that schedule() was called on has closed")
            for result in [*self._dispatched, *(result for _, result in self._backlog)]:
                result._settle(error=error)

    def _dispatch(self, item: _Item | None = None) -> None:
        while item := item or self._start_next():
            try:
                Watch(item.futures, partial(self._post, partial(self._finished, item)))
            except Exception as error:
                self._balancer.give_back(item.worker)
                self._fail(item.result, error)
            item = None

    def _start_next(self) -> _Item | None:
        """Call the next functions of the backlog until one returns, or no worker has room."""
        while self._backlog and (worker := self._balancer.take()) is not None:
            function, result = self._backlog.popleft()
            if result.start():
                self._dispatched.add(result)
                try:
                    value = self._context.run(function, self._workers[worker])
                    if isinstance(value, CoroutineType):
                        value = self._context.copy().run(self._start_coroutine, value)
                    return _Item(result, worker, value, futures_in(value))
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) and self._thread is None:
                        raise
                    self._fail(result, error)
            self._balancer.give_back(worker)
        return None

    def _start_coroutine(self, coroutine: Coroutine[object, None, object]) -> object:
        if self._loop is None:
            coroutine.close()
            raise TypeError("work that returns a coroutine must be scheduled from a coroutine")
        if running_loop() is self._loop:
            return start_task(self._loop, coroutine)
        return Background(self._loop, "the work was cancelled").submit(lambda: coroutine)

    def _finished(self, item: _Item) -> None:
        self._balancer.give_back(item.worker)
        if remote := nests.find((item.value,), (distributed.Future,)):
            try:
                # The callback must not refer to its own future: with that reference cycle, the
                # cluster would keep the data until the next garbage collection.
                _fetch(remote).add_done_callback(lambda f: self._post(partial(self._end, item, f)))
            except BaseException as error:
                self._fail(item.result, error)
        else:
            run_logged(partial(self._end, item))
        self._dispatch()

    def _end(self, item: _Item, fetched: _Fetched | None = None) -> None:
        """Give the item its value, with results in place of its futures."""

        def result_of(future: AnyFuture) -> object:
            if fetched is not None and isinstance(future, distributed.Future):
                return fetched.result()[future]
            return actor_result(future) if isinstance(future, BaseActorFuture) else future.result()

        try:
            value = self._context.run(nests.replace, item.value, FUTURE_KINDS, result_of)
        except BaseException as error:
            self._fail(item.result, error)
        else:
            self._dispatched.discard(item.result)
            item.result.set_result(value)

    def _fail(self, result: _Result, error: BaseException) -> None:
        self._dispatched.discard(result)
        if isinstance(error, asyncio.CancelledError):
            error = concurrent.futures.CancelledError()
        # A done-callback of the result may raise anything, and the other items must still go on.
        run_logged(partial(result.set_exception, error))


def _fetch(futures: list[distributed.Future[object]]) -> _Fetched:
    async def fetch() -> dict[object, object]:
        fetches = (clients.call_async(f.client, partial(_value, f)) for f in futures)
        return dict(zip(futures, await asyncio.gather(*fetches), strict=True))

    # Errors are read without the client, which may have closed.
    for future in futures:
        if future.status in ("error", "cancelled"):
            raise failure_of(future)
    return clients.start(futures[0].client, fetch)


async def _value(future: distributed.Future[object]) -> object:
    try:
        return await future
    except Exception:
        if future.status != "finished":
            raise
    # The client merges its callers' fetches, so one value that cannot be unpickled fails them all.
    response = await scheduler_of(future.client).gather(keys=[future.key])
    return response["data"][future.key] if response["status"] == "OK" else await future
