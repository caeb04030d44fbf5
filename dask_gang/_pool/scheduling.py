"""`schedule`: the balancer for work that gives futures."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any, Generic, TypeVar, overload

from distributed import Future, default_client
from distributed.actor import BaseActorFuture

from dask_gang import _arguments, _nests
from dask_gang._channel import bridge
from dask_gang._dask.client import scheduler_of
from dask_gang._dask.futures import actor_result, failure_of
from dask_gang._errors import GangError
from dask_gang._pool.balancer import Balancer
from dask_gang._readiness.callbacks import Startable, start_task
from dask_gang._readiness.nests import FUTURE_KINDS, AnyFuture, futures_in
from dask_gang._readiness.runners import Job, Threads, context_for_callbacks, post, running_loop
from dask_gang._readiness.watch import Watch

T = TypeVar("T")
W = TypeVar("W")
#: The values of Dask futures, as they are fetched from the cluster.
_Fetched = concurrent.futures.Future[dict[object, object]]


@overload
def schedule(
    work: Iterable[Callable[[W], concurrent.futures.Future[T] | Awaitable[T]]],
    workers: Iterable[W],
    buffer: int = 2,
) -> list[bridge.Future[T]]: ...
@overload
def schedule(
    work: Iterable[Callable[[W], object]], workers: Iterable[W], buffer: int = 2
) -> list[bridge.Future[Any]]: ...
def schedule(
    work: Iterable[Callable[[W], object]], workers: Iterable[W], buffer: int = 2
) -> list[bridge.Future[Any]]:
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
    results: list[Startable[object]] = [Startable() for _ in work]
    if work:
        _Schedule(zip(work, results, strict=True), workers, buffer).start()
    return list(results)


class _Schedule(Generic[W]):
    """Runs each of its steps as a job in one queue, which a thread or the caller's loop serves.

    So items are never dispatched from within a done-callback, which would recurse, and would run
    under whatever locks the completer of the future holds.
    """

    def __init__(
        self,
        items: Iterable[tuple[Callable[[W], object], Startable[object]]],
        workers: Sequence[W],
        buffer: int,
    ) -> None:
        self._backlog = deque(items)
        self._dispatched: set[Startable[object]] = set()
        # The balancer gets indexes, because workers need not be hashable or distinct.
        self._workers = workers
        self._balancer: Balancer[int] = Balancer(buffer)
        for index in range(len(workers)):
            self._balancer.add(index)
        self._context = context_for_callbacks()
        self._loop = running_loop()
        self._thread: Threads | None = None

    def start(self) -> None:
        """Choose where the jobs run.

        Work that makes asyncio futures must be called on their loop. But a loop may be running
        only because the caller is a notebook cell, which is about to block it. So on a loop, the
        first item that does not raise is dispatched here, and shows which is the case.
        """
        futures: list[AnyFuture] = []
        jobs: list[Job] = [self._dispatch]
        while self._loop and self._backlog and (worker := self._balancer.take()) is not None:
            function, result = self._backlog.popleft()
            result.start()
            started, futures = self._call(function, result, worker)
            if not isinstance(started, _Failed):
                jobs.insert(0, partial(self._watch, result, worker, started, futures))
                break
            self._balancer.give_back(worker)
            self._settle(result, started)
        needs_loop = any(isinstance(future, asyncio.Future) for future in futures)
        with suppress(ValueError):  # There may be no client.
            needs_loop = needs_loop or bool(self._loop and default_client().asynchronous)
        if not needs_loop:
            self._thread = Threads(1, "dask-gang schedule")
        for job in jobs:
            self._post(job)

    def _post(self, job: Job) -> None:
        if self._thread is not None:
            self._thread.post(job)
        elif self._loop is not None and not post(self._loop, job):
            error = GangError("the event loop that schedule() was called on has closed")
            for result in [*self._dispatched, *(result for _, result in self._backlog)]:
                with suppress(concurrent.futures.InvalidStateError):
                    result.set_exception(error)

    def _dispatch(self) -> None:
        while self._backlog and (worker := self._balancer.take()) is not None:
            function, result = self._backlog.popleft()
            if result.start():
                self._watch(result, worker, *self._call(function, result, worker))
            else:
                self._balancer.give_back(worker)

    def _call(
        self, function: Callable[[W], object], result: Startable[object], worker: int
    ) -> tuple[object, list[AnyFuture]]:
        """Start an item. Return what its function gave, and the futures in that."""
        self._dispatched.add(result)
        try:
            started = self._context.run(function, self._workers[worker])
            if isinstance(started, CoroutineType):
                started = self._context.copy().run(self._start_coroutine, started)
            return started, futures_in(started)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._thread is None:
                raise
            return _Failed(error), []

    def _start_coroutine(self, coroutine: Coroutine[object, None, object]) -> object:
        if self._loop is None:
            coroutine.close()
            raise TypeError("work that returns a coroutine must be scheduled from a coroutine")
        if running_loop() is self._loop:
            return start_task(self._loop, coroutine)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _watch(
        self, result: Startable[object], worker: int, started: object, futures: list[AnyFuture]
    ) -> None:
        try:
            Watch(futures, partial(self._post, partial(self._finished, result, worker, started)))
        except Exception as error:
            self._post(partial(self._finished, result, worker, _Failed(error)))

    def _finished(self, result: Startable[object], worker: int, started: object) -> None:
        self._balancer.give_back(worker)
        try:
            if remote := _nests.find((started,), (Future,)):
                # The callback must not refer to its own future: with that reference cycle, the
                # cluster would keep the data until the next garbage collection.
                settle = partial(self._settle, result, started)
                _start_fetch(remote).add_done_callback(lambda f: self._post(partial(settle, f)))
            else:
                self._settle(result, started)
        finally:  # A done-callback of the result may raise anything.
            self._dispatch()

    def _settle(
        self, result: Startable[object], started: object, fetched: _Fetched | None = None
    ) -> None:
        """Give ``result`` the item's value, with results in place of its futures."""

        def result_of(future: AnyFuture) -> object:
            if isinstance(future, Future):
                assert fetched is not None
                return fetched.result()[future]
            return actor_result(future) if isinstance(future, BaseActorFuture) else future.result()

        self._dispatched.discard(result)
        try:
            value = self._context.run(_nests.replace, started, FUTURE_KINDS, result_of)
        except asyncio.CancelledError:
            result.set_exception(concurrent.futures.CancelledError())
        except BaseException as error:
            result.set_exception(error)
        else:
            result.set_result(value)


class _Failed(concurrent.futures.Future[Any]):
    """Stands for something that could not be started."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.set_exception(error)


def _start_fetch(futures: list[Future[object]]) -> _Fetched:
    async def fetch() -> dict[object, object]:
        fetches = (bridge.call_async(f.client, partial(_value, f)) for f in futures)
        return dict(zip(futures, await asyncio.gather(*fetches), strict=True))

    # Errors are read without the client, which may have closed.
    for future in futures:
        if future.status in ("error", "cancelled"):
            return _Failed(failure_of(future))
    try:
        return bridge.start(futures[0].client, fetch)
    except Exception as error:
        return _Failed(error)


async def _value(future: Future[object]) -> object:
    try:
        return await future
    except Exception:
        if future.status != "finished":
            raise
    # The client merges its callers' fetches, so one value that cannot be unpickled fails them all.
    response = await scheduler_of(future.client).gather(keys=[future.key])
    return response["data"][future.key] if response["status"] == "OK" else await future
