"""`gather`: waits for a nest of handles and futures."""

# The last overloads of gather also match the arguments of the earlier ones.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

import distributed
from distributed import Client

from dask_gang import _arguments
from dask_gang._dask.client import fetch_when_done, settled
from dask_gang._dask.futures import clients_on
from dask_gang._runtime import clients, nests
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Callback
from dask_gang._runtime.scope import current_scope
from dask_gang._runtime.waiting import block_thread
from dask_gang._tasks.arguments import Shared, without_futures
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Job, countdown, current_job
from dask_gang._tasks.loop import join_on_loop
from dask_gang._tasks.waiters import await_all, wait_for_all

#: Among the arguments of `spawn`, these arrive as their results.
RESOLVED = (Handle, distributed.Future)

#: A child keeps its slot for this many seconds while it fetches a Dask future that its siblings
#: need too.
_FETCHING = 1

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
    _No = Literal[False]

    class _Of(Protocol[R]):
        def result(self) -> R: ...

    class _Dict(dict[K, T], clients.Later[dict[K, T]]): ...

    class _Tuple(tuple[Unpack[Ts]], clients.Later[tuple[Unpack[Ts]]]): ...


@overload
def gather(futures: _Of[T], /, return_exceptions: _No = ...) -> T: ...
@overload
def gather(futures: Mapping[K, _Of[T]], /, return_exceptions: _No = ...) -> _Dict[K, T]: ...
@overload
def gather(futures: tuple[_Of[T], _Of[U]], /, return_exceptions: _No = ...) -> _Tuple[T, U]: ...
@overload
def gather(
    futures: tuple[_Of[T], _Of[U], _Of[V]], /, return_exceptions: _No = ...
) -> _Tuple[T, U, V]: ...
@overload
def gather(
    futures: tuple[_Of[T], ...], /, return_exceptions: _No = ...
) -> _Tuple[Unpack[tuple[T, ...]]]: ...
@overload
def gather(futures: Iterable[_Of[T]], /, return_exceptions: _No = ...) -> clients.LaterList[T]: ...
@overload
def gather(futures: object, /, return_exceptions: bool = ...) -> Any: ...
def gather(futures: Any, /, return_exceptions: bool = False) -> Any:
    """Wait for handles and futures, and return their results in the same shape.

    Inside a `task`, the wait holds no thread. In an ``async def`` task, and with an asynchronous
    client, await the call.

    Parameters
    ----------
    futures
        A handle, a Dask future, a future that dask-gang has returned, or lists, tuples and dicts
        of them, nested in any way. Other values are returned as they are. An iterator, a set or
        a view of a dict counts as a list, unless it is inside another container.
    return_exceptions
        Wait for all of them, and put the exception of each that has failed or been cancelled in
        the place of its result.

    Raises
    ------
    Exception
        That of the first to fail, without waiting for the others. They go on until their parent
        ends.

    Notes
    -----
    An exception keeps the innermost 60 frames of its traceback, and of a long chain of causes the
    latest seven and the first. A wait without a timeout that would close a circle of shared handles
    raises `DeadlockError`. A wait for the next of several handles finds only the circles that are
    there when it begins, and `ready` finds none.

    Type checkers know the results of a list, dict or tuple of handles. Deeper nests give ``Any``.
    """
    if type(futures) is list and return_exceptions is False and (caller := current_job()):
        jobs = [x._job for x in futures if type(x) is Handle]
        if len(jobs) == len(futures):
            if asyncio._get_running_loop() is not None:
                return _await_list(futures[:], jobs)
            if caller.join(jobs):
                return [job.value for job in jobs]
    if not isinstance(return_exceptions, bool):
        raise TypeError(
            f"return_exceptions must be True or False, not {_arguments.shown(return_exceptions)}. "
            "To wait for several things, use gather([a, b])."
        )
    if type(futures) is not list and isinstance(futures, Iterator | Set | ValuesView):
        futures = list(futures)
    gathering = Gathering(futures, (*RESOLVED, Future), return_exceptions)
    return gathering.wait_async() if gathering.is_awaited() else gathering.wait()


async def _await_list(handles: list[Handle[object]], jobs: list[Job]) -> Any:
    if join_on_loop(jobs):
        return [job.value for job in jobs]
    return await Gathering(handles, RESOLVED).wait_async()


def caller_awaits(owners: Collection[Client], other_futures: bool) -> bool:
    """Whether the caller of a wait expects an awaitable.

    ``owners`` are the clients of the Dask futures that it waits for, and ``other_futures`` says
    whether there are futures of other kinds.
    """
    if (loop := asyncio._get_running_loop()) is None:
        return False
    if current_job() is not None or current_scope() is not None:
        return True
    if (call := direct_call.get()) is not None:
        return call[1]
    if not owners and other_futures:
        # These futures do not know their client. If it runs on this loop, blocking would hang.
        owners = [client for client in clients_on(loop) if client.status != "closed"]
    if not owners:
        with suppress(ValueError):
            owners = [Client.current()]
    return any(client.asynchronous for client in owners)


async def _fetch(client: Client, futures: list[distributed.Future[Any]]) -> dict[object, Any]:
    values = await fetch_when_done(futures, partial(client.gather, futures, asynchronous=True))
    return dict(zip(futures, values, strict=True))


def _fetch_once(shared: Shared) -> Future[dict[object, Any]]:
    if (fetch := shared.fetch) is None:
        future = shared.value
        fetch = shared.fetch = clients.start(
            future.client, partial(_fetch, future.client, [future])
        )
        weakref.finalize(shared, fetch.cancel)
    return fetch  # type: ignore[no-any-return]


async def _fetch_outcomes(
    client: Client, futures: list[distributed.Future[Any]]
) -> dict[object, Any]:
    """Like `_fetch`, with an exception as the value of each future that has no result."""
    outcomes: dict[object, Any] = {}

    for future in futures:
        with suppress(Exception):
            await settled(future)
    # One request fetches them all, unless a result is lost or cannot be read.
    with suppress(Exception):
        outcomes.update(await _fetch(client, [x for x in futures if x.status == "finished"]))
    for future in futures:
        try:
            if future not in outcomes:
                outcomes.update(await _fetch(client, [future]))
        except Exception as error:
            outcomes[future] = error
    return outcomes


class Gathering:
    """One wait for the futures of these ``kinds`` in a nest."""

    def __init__(
        self,
        nest: object,
        kinds: tuple[type, ...],
        tolerant: bool = False,
        shared: Collection[Shared] = (),
    ) -> None:
        """A Dask future that is ``shared`` with other children is fetched once for them all.

        With ``tolerant``, an exception takes the place of a result instead of being raised.
        """
        self._nest, self._kinds, self._tolerant = nest, kinds, tolerant
        self._ours: list[Handle[object] | Future[Any]] = []
        self._by_client: dict[Client, list[distributed.Future[Any]]] = {}
        self._fetches: list[Future[dict[object, Any]]] = []
        self._failed: list[Handle[object] | Future[Any]] = []
        self._common: list[Future[dict[object, Any]]] = []
        common = {id(x.value): x for x in shared if x.uses > 1}
        self._skip = without_futures(shared, kinds)
        for future in nests.find((nest,), kinds, skip=self._skip):
            if isinstance(future, (Handle, Future)):
                self._ours.append(future)
            elif future.client is None:
                raise ValueError(f"{future!r} belongs to no client, so it cannot be gathered")
            elif id(future) in common:
                self._common.append(_fetch_once(common[id(future)]))
            else:
                self._by_client.setdefault(future.client, []).append(future)

    def is_awaited(self) -> bool:
        return caller_awaits(self._by_client, bool(self._ours))

    def wait(self) -> Any:
        for fetch in self._common:
            # Block the thread for a while. If this child parked at once, all of its siblings would
            # start too, and none of them could move.
            block_thread(fetch._when_done, _FETCHING)
        if self._must_wait():
            wait_for_all(self._jobs(), self._subscribe)
        return self._results()

    async def wait_async(self) -> Any:
        if self._must_wait():
            await await_all(self._jobs(), self._subscribe)
        for future in self._ours:
            if isinstance(future, Future) and future.done() and not future.cancelled():
                with suppress(Exception):  # A detached job fetches its result only when awaited.
                    await future._outcome()
        return self._results()

    def _jobs(self) -> list[Job]:
        return [future._job for future in self._ours if isinstance(future, Handle)]

    def _must_wait(self) -> bool:
        return bool(self._by_client or self._common) or not all(
            future.done() for future in self._ours
        )

    def _subscribe(self, callback: Callback) -> Callback:
        """Call ``callback`` when all have finished or one has failed."""
        self._fetches = [
            clients.start(
                client, partial(_fetch_outcomes if self._tolerant else _fetch, client, futures)
            )
            for client, futures in self._by_client.items()
        ]
        futures = [*self._ours, *self._fetches, *self._common]
        once = countdown(1, callback)
        one_done = countdown(len(futures), once)

        def ended(future: Handle[object] | Future[Any]) -> None:
            if not self._tolerant and (future.cancelled() or future.exception() is not None):
                self._failed.append(future)
                once()
            one_done()

        undoing = [future._when_done(partial(ended, future)) for future in futures]
        undoing += [fetch.cancel for fetch in self._fetches]
        return lambda: [undo() for undo in undoing]

    def _results(self) -> Any:
        if self._failed:
            self._failed[0].result()
        fetches = self._fetches + self._common
        values = {key: value for fetch in fetches for key, value in fetch.result().items()}

        def result_of(future: Any) -> Any:
            if isinstance(future, Handle):
                return future._job.outcome()
            return future.result() if isinstance(future, Future) else values[future]

        def outcome_of(future: Any) -> Any:
            try:
                return result_of(future)
            except BaseException as error:
                # Anything else, such as KeyboardInterrupt, has interrupted the caller itself.
                if isinstance(error, Exception) or error is future.exception():
                    return error
                raise

        substitute = outcome_of if self._tolerant else result_of
        return nests.replace(self._nest, self._kinds, substitute, self._skip)
