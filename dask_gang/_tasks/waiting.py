"""`gather`: waits for a nest of handles and Dask futures."""

# The last overloads of gather also match the arguments of the earlier ones.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from distributed import Client, Future

from dask_gang import _nests
from dask_gang._channel import bridge
from dask_gang._channel.scope import current_scope
from dask_gang._dask.parking_waits import gently
from dask_gang._tasks.carrier import Callback
from dask_gang._tasks.handle import Handle, block_until, future_event, until
from dask_gang._tasks.job import Job, current_job

FUTURES = (Handle, Future)

#: In a `task` that was called outside any worker: the parent of its children, and whether the
#: function is an ``async def``.
direct_call: ContextVar[tuple[Job, bool] | None] = ContextVar("dask_gang.call", default=None)


if TYPE_CHECKING:
    from typing_extensions import TypeVarTuple, Unpack

    K = TypeVar("K")
    T = TypeVar("T")
    U = TypeVar("U")
    V = TypeVar("V")
    R = TypeVar("R", covariant=True)
    Ts = TypeVarTuple("Ts")

    class _Of(Protocol[R]):
        def result(self) -> R: ...

    # A type checker cannot tell whether the caller awaits `gather`, so these allow both uses.
    class _List(list[T], Awaitable[list[T]]): ...

    class _Dict(dict[K, T], Awaitable[dict[K, T]]): ...

    class _Tuple(tuple[Unpack[Ts]], Awaitable[tuple[Unpack[Ts]]]): ...


@overload
def gather(futures: _Of[T], /) -> T: ...
@overload
def gather(futures: Mapping[K, _Of[T]], /) -> _Dict[K, T]: ...
@overload
def gather(futures: tuple[_Of[T], _Of[U]], /) -> _Tuple[T, U]: ...
@overload
def gather(futures: tuple[_Of[T], _Of[U], _Of[V]], /) -> _Tuple[T, U, V]: ...
@overload
def gather(futures: tuple[_Of[T], ...], /) -> _Tuple[Unpack[tuple[T, ...]]]: ...
@overload
def gather(futures: Iterable[_Of[T]], /) -> _List[T]: ...
@overload
def gather(futures: object, /) -> Any: ...
def gather(futures: Any, /) -> Any:
    """Wait for handles and Dask futures, and return their results in the same shape.

    Inside a `task`, the wait holds no thread. In an ``async def`` task, and with an asynchronous
    client, await the call.

    Parameters
    ----------
    futures
        A handle, a Dask future, or lists, tuples and dicts of them, nested in any way. Other
        values are returned as they are. An iterator, a set or a view of a dict counts as a
        list, unless it is inside another container.

    Raises
    ------
    Exception
        That of the first to fail, without waiting for the others. They go on until their parent
        ends.
    """
    if type(futures) is not list and isinstance(futures, Iterator | Set | ValuesView):
        futures = list(futures)
    gathering = _Gathering(futures)
    return gathering.wait_async() if _caller_awaits(gathering) else gathering.wait()


def resolved(nest: Any) -> Any:
    """`gather` for a caller that does not await."""
    return _Gathering(nest).wait()


def _caller_awaits(gathering: _Gathering) -> bool:
    if asyncio._get_running_loop() is None:
        return False
    if current_job() is not None or current_scope() is not None:
        return True
    if (call := direct_call.get()) is not None:
        return call[1]
    clients = list(gathering.by_client)
    if not clients:
        with suppress(ValueError):
            clients.append(Client.current())
    return any(client.asynchronous for client in clients)


async def _fetch(client: Client, futures: list[Future[Any]]) -> list[Any]:
    values: list[Any] = await gently(client.gather(futures, asynchronous=True))
    return values


class _Gathering:
    def __init__(self, nest: Any) -> None:
        self.by_client: dict[Client, list[Future[Any]]] = {}
        self._nest = nest
        self._jobs: dict[Job, None] = {}
        self._fetches: list[concurrent.futures.Future[list[Any]]] = []
        #: For each that has failed, in order, a function that raises its exception.
        self._failures: list[Callable[[], Any]] = []
        for future in _nests.find((nest,), FUTURES):
            if isinstance(future, Handle):
                self._jobs[future._job] = None
            elif future.client is None:
                raise ValueError(f"{future!r} belongs to no client, so it cannot be gathered")
            else:
                self.by_client.setdefault(future.client, []).append(future)

    def wait(self) -> Any:
        if self._must_wait():
            block_until(self._subscribe)
        return self._results()

    async def wait_async(self) -> Any:
        if self._must_wait():
            await until(self._subscribe)
        return self._results()

    def _must_wait(self) -> bool:
        return bool(self.by_client) or not all(job.done for job in self._jobs)

    def _subscribe(self, callback: Callback) -> Callable[[], None]:
        """Call ``callback`` when all have finished or one has failed."""
        self._fetches = [
            bridge.start(client, functools.partial(_fetch, client, futures))
            for client, futures in self.by_client.items()
        ]
        # Taking from a count is atomic, so no lock is needed.
        left = itertools.count(len(self._jobs) + len(self._fetches) - 1, -1)
        calls = itertools.count()

        def ended(failure: Callable[[], Any] | None) -> None:
            if failure is not None:
                self._failures.append(failure)
            if (next(left) == 0 or failure is not None) and next(calls) == 0:
                callback()

        def job_ended(job: Job) -> None:
            ended(job.outcome if job.cancelled or job.error is not None else None)

        def fetch_ended(fetch: concurrent.futures.Future[Any]) -> None:
            ended(fetch.result if fetch.cancelled() or fetch.exception() is not None else None)

        undo = [job.when_done(functools.partial(job_ended, job)) for job in self._jobs]
        undo += [future_event(f)(functools.partial(fetch_ended, f)) for f in self._fetches]

        def unsubscribe() -> None:
            for step in undo:
                step()
            for fetch in self._fetches:
                fetch.cancel()

        return unsubscribe

    def _results(self) -> Any:
        if self._failures:
            self._failures[0]()
        values: dict[Future[Any], Any] = {}
        for futures, fetch in zip(self.by_client.values(), self._fetches, strict=True):
            values.update(zip(futures, fetch.result(), strict=True))
        return _nests.replace(
            self._nest, FUTURES, lambda x: x._job.outcome() if isinstance(x, Handle) else values[x]
        )
