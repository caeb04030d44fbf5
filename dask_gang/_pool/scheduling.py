"""`schedule`: the balancer for work that gives futures."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CoroutineType
from typing import Any, Generic, TypeVar, overload

import distributed
from dask.typing import Key
from distributed.actor import BaseActorFuture

from dask_gang import _arguments
from dask_gang._dask.client import scheduler_of
from dask_gang._dask.futures import actor_result, client_of_actor, failure_of
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._pool.balancer import Balancer
from dask_gang._pool.losses import is_dead, look_out
from dask_gang._readiness.callbacks import Startable, context_for_callbacks
from dask_gang._readiness.foreign import Foreign, as_future
from dask_gang._readiness.nests import FUTURE_KINDS, AnyFuture, futures_in
from dask_gang._readiness.threads import Threads
from dask_gang._readiness.watch import FuturesWatch
from dask_gang._runtime import clients, nests
from dask_gang._runtime.future import Background, Future
from dask_gang._runtime.loops import Callback, post, run_logged, running_loop, start_task
from dask_gang._values.payload import describe_error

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
        Any objects, such as actors, executors or the addresses of Dask workers. One that dies
        gets no more items, and those that it had fail.
    buffer
        How many items each worker has in flight.

    Returns
    -------
    list of concurrent.futures.Future
        At once, one for each item, in order. Each gets its item's result or exception, and can
        be awaited. Cancelling one succeeds until its item is dispatched, and skips the item.

    Notes
    -----
    An item's result is its future's value, which for a Dask future is fetched to the client. A
    persisted collection, a JAX array, a CUDA event or stream, a collective, a ``Popen`` and any
    object without ``result()`` stand for themselves. Futures in lists, tuples and dicts are
    replaced by their results, and those in other containers stay as they are. If ``work[i]``
    raises, or its future fails or is cancelled, only that item fails. No workers, or a buffer below
    1, is a ``ValueError``, and no work gives an empty list.

    A worker is dead if it is a lost Dask actor, an executor that is broken or shut down, a closed
    client or pool, or stands for a Dask worker that has left. Items whose tasks are restricted to
    that worker fail with `WorkerLostError` within a few seconds, and so do all that remain when no
    worker does. Finding those tasks needs the plugin, which is registered when a task has no
    worker. As in Dask, a task waits for a worker that has never joined.

    The functions are never called from within a done-callback, and the done-callbacks of the
    returned futures should not wait. On a running event loop, this calls ``work[0]`` before it
    returns, or as many functions as it takes until one does not raise. If that gives an asyncio
    future or a coroutine, or the client is asynchronous, the others are called on that loop too.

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


@dataclass(eq=False)
class _Item:
    """An item that has started: what its function returned, and the futures in that."""

    result: _Result
    worker: int
    value: object
    futures: list[AnyFuture]
    #: Whether the item still counts as its worker's load. That ends before its value is fetched.
    is_load: bool = True
    #: Ends the wait for the item's futures, or the fetching of their values.
    give_up: Callback | None = None


class _Schedule(Generic[W]):
    """One call of `schedule`. Its steps are queued, and run on one thread or the caller's loop.

    So items are never dispatched from within a done-callback, which would recurse, and would run
    under the locks of the code that completed the future.
    """

    def __init__(
        self, work: Iterable[Callable[[W], object]], workers: Sequence[W], buffer: int
    ) -> None:
        self._backlog: deque[tuple[Callable[[W], object], _Result]]
        self._backlog = deque((function, Startable()) for function in work)
        self._dispatched: dict[_Result, _Item] = {}
        self._dead: set[int] = set()
        #: The clients on which `look_out` runs, until the schedule is over.
        self._clients: set[distributed.Client] = set()
        self._is_over = False
        # The balancer gets indexes, because workers need not be hashable or distinct.
        self._workers = workers
        self._balancer: Balancer[int] = Balancer(buffer)
        for index in range(len(workers)):
            self._balancer.add(index)
        self._context = context_for_callbacks()
        self._loop = running_loop()
        self._thread: Threads | None = None

    def start(self) -> list[Future[object]]:
        """Choose where the steps run, and return the futures of all items.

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
            self._is_over = True
            error = GangError("the event loop that schedule() was called on has closed")
            for result in [*self._dispatched, *(result for _, result in self._backlog)]:
                result._settle(error=error)

    def _dispatch(self, item: _Item | None = None) -> None:
        while item := item or self._start_next():
            try:
                watch = FuturesWatch(
                    item.futures, partial(self._post, partial(self._finished, item))
                )
                item.give_up = watch.cancel
                self._look_out_for(item)
            except Exception as error:
                self._end(item, error=error)
            item = None

    def _start_next(self) -> _Item | None:
        """Call the next functions of the backlog until one returns, or no worker has room."""
        while self._backlog and (worker := self._balancer.take()) is not None:
            if is_dead(self._workers[worker]):
                self._retire(worker, f"{self._workers[worker]!r} is gone")
                continue
            function, result = self._backlog.popleft()
            if not result.start():
                self._balancer.give_back(worker)
                continue
            item = self._dispatched[result] = _Item(result, worker, None, [])
            try:
                item.value = self._context.run(function, self._workers[worker])
                if isinstance(item.value, CoroutineType):
                    item.value = self._context.copy().run(self._start_coroutine, item.value)
                item.futures = futures_in(item.value)
                return item
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and self._thread is None:
                    raise
                self._end(item, error=error)
        return None

    def _start_coroutine(self, coroutine: Coroutine[object, None, object]) -> object:
        if self._loop is None:
            coroutine.close()
            raise TypeError("work that returns a coroutine must be scheduled from a coroutine")
        if running_loop() is self._loop:
            return start_task(self._loop, coroutine)
        return Background(self._loop, "the work was cancelled").submit(lambda: coroutine)

    def _finished(self, item: _Item) -> None:
        if item.result not in self._dispatched:
            return
        # A failure may show that the worker is dead, so it has to be seen before the next dispatch.
        if remote := nests.find((item.value,), (distributed.Future,)):
            self._unload(item)
            try:
                fetching = _fetch(remote)
                item.give_up = fetching.cancel
                fetching.add_done_callback(lambda f: self._post(partial(self._resolve, item, f)))
            except BaseException as error:
                self._end(item, error=error)
        else:
            self._resolve(item)
        self._dispatch()

    def _resolve(self, item: _Item, fetched: _Fetched | None = None) -> None:
        """Give the item its value, with results in place of its futures."""

        def result_of(future: Any) -> object:
            if fetched is not None and isinstance(future, distributed.Future):
                return fetched.result()[future]
            if isinstance(future, BaseActorFuture):
                return actor_result(future)
            if isinstance(future, FUTURE_KINDS):
                return future.result()
            return future if (foreign := as_future(future)) is None else foreign.result()

        kinds = (*FUTURE_KINDS, *{type(f.source) for f in item.futures if isinstance(f, Foreign)})
        try:
            value = self._context.run(nests.replace, item.value, kinds, result_of)
        except BaseException as error:
            self._end(item, error=error)
        else:
            self._end(item, value)

    def _unload(self, item: _Item) -> None:
        if item.is_load:
            item.is_load = False
            self._balancer.give_back(item.worker)

    def _end(self, item: _Item, value: object = None, error: BaseException | None = None) -> None:
        if self._dispatched.pop(item.result, None) is None:
            return
        self._unload(item)
        # With the reference cycle through `give_up`, the cluster would keep the item's data until
        # the next garbage collection.
        give_up, item.give_up = item.give_up, None
        if give_up is not None:
            give_up()
        if isinstance(error, asyncio.CancelledError):
            error = concurrent.futures.CancelledError()
        # A done-callback of the result may raise anything, and the other items must still go on.
        run_logged(partial(item.result._settle, value, error))
        if error is not None and is_dead(worker := self._workers[item.worker], error):
            self._retire(item.worker, f"{worker!r} failed with {describe_error(error)}")

    # Dead workers

    def _retire(self, worker: int, why: str) -> None:
        """Give a worker no more items. If it was the last one, fail those that wait."""
        self._dead.add(worker)
        self._balancer.suspend(worker, True)
        while self._backlog and len(self._dead) == len(self._workers):
            error = WorkerLostError(f"none of the workers of schedule() is left: {why}")
            run_logged(partial(self._backlog.popleft()[1]._settle, error=error))

    def _look_out_for(self, item: _Item) -> None:
        owners = {f.client for f in item.futures if isinstance(f, distributed.Future)}
        if isinstance(worker := self._workers[item.worker], distributed.Actor):
            owners.add(client_of_actor(worker))
        for client in owners - self._clients - {None}:
            self._clients.add(client)
            with suppress(GangError):  # The client has closed, so its futures are cancelled.
                in_flight = partial(self._keys_in_flight, client)
                clients.start(client, partial(look_out, client, in_flight, self._report_losses))

    def _keys_in_flight(self, client: distributed.Client) -> list[Key] | None:
        if self._is_over:
            return None
        futures = (f for item in self._dispatched.copy().values() for f in item.futures)
        return [f.key for f in futures if isinstance(f, distributed.Future) and f.client is client]

    def _report_losses(self, stranded: Mapping[Key, str]) -> None:
        self._post(partial(self._fail_lost_items, stranded))

    def _fail_lost_items(self, stranded: Mapping[Key, str]) -> None:
        for item in list(self._dispatched.values()):
            worker = self._workers[item.worker]
            keys = (f.key for f in item.futures if isinstance(f, distributed.Future))
            if (address := next(filter(None, map(stranded.get, keys)), None)) is not None:
                why = f"worker {address} left the cluster"
                # A client or an executor stands for a whole cluster, and so lives on.
                if not isinstance(worker, distributed.Client | concurrent.futures.Executor):
                    self._retire(item.worker, why)
                self._end(item, error=WorkerLostError(f"{why}, and this item was restricted to it"))
            elif is_dead(worker) and not all(future.done() for future in item.futures):
                self._end(item, error=WorkerLostError(f"{worker!r} is gone"))
        self._dispatch()
        self._is_over = not (self._backlog or self._dispatched)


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
