"""`Pool`, for callers on any thread. It checks and pickles calls; a `Supervisor` does the rest."""

from __future__ import annotations

import os
import weakref
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, cast

from distributed import Client

from dask_gang import _arguments
from dask_gang._display.live import ProgressLine
from dask_gang._hosting.call import Call, pack
from dask_gang._hosting.processes.script import WithLogLevels
from dask_gang._pool.batches import Feed, Ordered, Progress, Unordered
from dask_gang._pool.broadcasts import Broadcast
from dask_gang._pool.dispatcher import Item
from dask_gang._pool.options import check_options
from dask_gang._pool.repeats import Repeats
from dask_gang._pool.supervisor import Supervisor
from dask_gang._runtime import settings
from dask_gang._runtime.clients import Later, LaterList, find_client, is_asynchronous
from dask_gang._runtime.future import Future
from dask_gang._runtime.scope import block_for, current_block
from dask_gang._text import plural, printable


class Pool:
    """Stateful actors on the workers, each of which gets more items as it finishes what it has.

    A synchronous caller gets the pool once the actors on the present workers are built, or else
    the constructor's exception. An asynchronous caller uses ``async with`` or ``await``. Inside
    `reserve`, the pool uses the gang's members and ends with the gang.

    Parameters
    ----------
    cls
        The class of the actors, or any function that makes one.
    *init_args, init_kwargs
        Its arguments. Dask futures among them, as among those of methods, arrive as their values.
    size
        The most actors to have. By default it fills every worker, including those that join later.
    buffer
        How many items each actor has in flight: one that runs, and the others next in line.
    retries
        How often an item is sent to another actor after its own has died. So an item runs at
        least once, and may run more than once. Items that raise are not retried.
    per_worker
        The most actors on one worker. `actor_index` tells each which one it is.
    workers, resources
        Use only these workers, by address or name, and only those that declare these resources.
    concurrency
        How many calls of ``async def`` methods an actor runs at once.
    timeout
        The longest that one call may run. Its item then fails with `WaitTimeoutError`, and the
        actor is killed and built again. It needs processes.
    isolation, env
        With ``"process"``, each actor has a process of its own, with these variables. By default
        it is as in the enclosing gang, or else as the setting ``gang.isolation`` says.
    working_dir
        A folder of code, in a copy of which the actors run. It implies processes.
    close_actors
        Whether to call each actor's ``close()`` method, if it has one, when the pool ends.
    client
        By default the current client.

    Notes
    -----
    **Calls.** Actors run beside the worker's tasks, and start their calls in order. Methods and the
    function that makes an actor may be ``async def``, and may use ``get_client()``, `spawn` and
    locks. With ``concurrency``, an actor has ``concurrency + buffer - 1`` items in flight. At the
    end of a backlog, one that has proved much slower than the others gets no more than it can run
    at once. An actor reads the values of Dask futures straight from their workers, once for each
    call. A future's ``add_done_callback`` runs on the client's loop and must not block, unlike
    `on_done`. In a coroutine with a synchronous client, `map` blocks.

    **Failures.** A retried item runs alone on its actor, so one that kills workers costs the items
    beside it one retry at most. An actor whose process a signal has interrupted while it was idle
    is replaced too. If the constructor raises on a worker that joins later, the pool logs that and
    goes without the worker, and if no other is left, items fail with that exception. A pool without
    workers stays open.

    ``timeout`` counts the method and the pickling of its result, but not the transfer of an
    argument or a result. It also limits broadcasts and an actor's ``close()``, but not the
    constructor. The error shows where the call was, and the actor's other items are sent again at
    no cost in retries. With ``concurrency``, a call that blocks the actor's loop uses up the time
    of those beside it, and with ``retries=0`` as well they fail with `WorkerLostError`, because
    they may have started.

    **Ending.** The pool ends, and its items fail with an error that says why, when its client
    closes, the cluster restarts, or its gang ends. It also gives its actors back when it is
    dropped, or when the task that made it has ended. A gang's worker goes to the next gang only
    when its running call has ended.

    **Other work.** With too few workers for ``size``, the pool starts small and grows. On an
    adaptive cluster it asks for that many workers and keeps them, and without a ``size`` for twice
    its workers while items wait. No worker is retired while a call runs on it. To ensure that, a
    new call waits up to half a second on a worker that has just been chosen for retiring.

    A pool outside any gang gives no new actors or items to the members of an exclusive gang. If
    that leaves none, its items wait for the gang to end, unless one is submitted in that gang's
    block.

    Examples
    --------
    >>> with Pool(Simulator, seed) as pool:
    ...     episodes = pool.map("rollout", policies)
    """

    def __init__(
        self,
        cls: Callable[..., object],
        /,
        *init_args: object,
        init_kwargs: Mapping[str, object] | None = None,
        size: int | None = None,
        buffer: int = 2,
        retries: int = 2,
        per_worker: int = 1,
        workers: Iterable[str | int] | str | None = None,
        resources: Mapping[str, float] | None = None,
        concurrency: int = 1,
        timeout: _arguments.Duration | None = None,
        isolation: str | None = None,
        env: Mapping[str, str] | None = None,
        working_dir: str | os.PathLike[str] | None = None,
        close_actors: bool = False,
        client: Client | None = None,
    ) -> None:
        _arguments.function(cls, "cls")
        if init_kwargs is not None and not isinstance(init_kwargs, Mapping):
            raise TypeError(f"init_kwargs must be a dict, not {init_kwargs!r}")
        name = printable(getattr(cls, "__name__", type(cls).__name__))
        settings.check()
        what = f"{name} or one of its arguments"
        options = check_options(
            f"Pool({name})",
            pack(WithLogLevels(cls), init_args, init_kwargs, what, many=True),
            block_for(find_client(client)).gang if current_block.get().gang else None,
            size=size,
            buffer=buffer,
            retries=retries,
            per_worker=per_worker,
            workers=workers,
            resources=resources,
            concurrency=concurrency,
            timeout=timeout,
            isolation=isolation,
            env=env,
            working_dir=working_dir,
            close_actors=close_actors,
        )
        self._client = find_client(client)
        supervisor = self._supervisor = Supervisor(self._client, options)
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        # A pool that is dropped finishes its items and then gives its actors back.
        weakref.finalize(self, supervisor.close, True).atexit = False
        if not is_asynchronous(self._client):
            try:
                supervisor.started.result()
            except BaseException:
                supervisor.abort()
                raise

    def __repr__(self) -> str:
        supervisor, dispatcher = self._supervisor, self._supervisor.dispatcher
        actors = plural(len(dispatcher.balancer), "actor")
        state = f"{actors}, {dispatcher.in_flight} in flight, {len(dispatcher.backlog)} waiting"
        return f"<{supervisor.options.name}: {'closed' if supervisor.error else state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool belongs to the client that made it, and cannot be sent elsewhere")

    def submit(self, method: str, /, *args: object, **kwargs: object) -> Future[Any]:
        """Call ``method(*args, **kwargs)`` on whichever actor has room first.

        Returns
        -------
        concurrent.futures.Future
            It can also be awaited. Cancelling it skips the call, unless that has started: then
            its result is dropped.
        """
        self._check(method)
        future: Future[Any] = Future()
        item = Item(self._pack(method, *args, **kwargs), future._settle)
        supervisor = self._supervisor  # The future must not keep a dropped pool alive.
        future.add_done_callback(lambda _: supervisor.withdraw([item]))
        supervisor.add([item])
        return future

    def broadcast(
        self, method: str, /, *args: object, replay: bool = True, **kwargs: object
    ) -> Future[list[Any]]:
        """Call ``method(*args, **kwargs)`` on every actor, before any item that is submitted later.

        Parameters
        ----------
        replay
            Whether the call sets the actors' state. An actor that is built later then gets the
            latest broadcast of this method first. If it fails, items fail with its exception until
            another broadcast of the method succeeds.

        Returns
        -------
        concurrent.futures.Future
            Of one result for each actor, in the order of `actor_index`, or of the first exception.
            It can also be awaited. Cancelling it only drops the results.

        Notes
        -----
        A broadcast overtakes the items that have not yet been sent to an actor, and with
        ``concurrency`` running calls go on beside it. Its future also waits for the actors that are
        being built. If an actor is lost before it has answered, its successor answers, or else its
        result is missing. The broadcast fails instead with ``replay=False``, or if it kills that
        successor.

        A failure is logged. An item that was already on an actor behind the broadcast may still
        run, but fails all the same. With ``replay=False``, the failure concerns only the
        broadcast's own future.

        Replays come in the order of their broadcasts, and not at an index where the broadcast has
        failed. A broadcast that has succeeded on no actor is not replayed at all. If a replay
        raises, the pool logs that and goes without the worker until the next broadcast of that
        method succeeds. The pool keeps the arguments for replays, but scattered data is lost with
        its worker.
        """
        self._check(method)
        replay = _arguments.flag(replay, "replay")
        future: Future[list[Any]] = Future()
        call = pack(method, args, kwargs, f"an argument of {method}()", many=True)
        self._supervisor.broadcast(Broadcast(method, call, replay, future._settle))
        return future

    def map(
        self,
        method: str,
        items: Iterable[object],
        *,
        progress: bool | Progress = False,
        return_exceptions: bool = False,
    ) -> LaterList[Any]:
        """Call ``method(item)`` for each item, and return the list of results, in order.

        An asynchronous caller awaits it.

        Parameters
        ----------
        progress
            True shows a progress bar on standard error. A function is called as
            ``progress(done, total)``, by the caller, a few times a second and at the end.
        return_exceptions
            Whether a failed item has its exception in the list. Otherwise the first exception
            is raised, and the items that have not started are withdrawn.
        """
        self._check(method)
        if not isinstance(progress, bool):
            _arguments.function(progress, "progress")
        calls: list[Call | Exception] = []
        is_async = is_asynchronous(self._client)
        repeats = Repeats(method, items, blocks=not is_async and isinstance(progress, bool))
        for item in _iterator(items):
            try:
                calls.append(repeats.pack(item))
            except (TypeError, ValueError) as error:
                if not return_exceptions:
                    raise
                calls.append(error)
        batch = Ordered(self._supervisor, calls, return_exceptions)
        del calls, repeats  # Each item lets go of its arguments when it ends.
        show = ProgressLine(printable(method)) if progress is True else progress or None
        run = batch.run_async if is_async else batch.run
        return cast("LaterList[Any]", run(show))

    def imap_unordered(
        self,
        method: str,
        items: Iterable[object] | AsyncIterable[object],
        *,
        return_exceptions: bool = False,
    ) -> Unordered:
        """Call ``method(item)`` for each item, and yield the results as they arrive.

        ``items`` may be endless: it is read as the results are consumed, at most ``buffer + 1``
        items ahead for each actor. The iterator works with ``for`` and ``async for``. Closing
        or dropping it withdraws the items that have not started.

        Parameters
        ----------
        return_exceptions
            Whether a failed item's exception is yielded. Otherwise it is raised, and the
            iterator can go on after that.

        Notes
        -----
        ``items`` may be an asynchronous iterable, also one that is fed by the results.
        """
        self._check(method)
        source = aiter(items) if isinstance(items, AsyncIterable) else _iterator(items)
        # Through `_pack`, the iterator keeps the pool from being dropped.
        feed = Feed(self._supervisor, partial(self._pack, method), source, return_exceptions)
        self._feeds.add(feed)
        return Unordered(feed)

    def close(self, *, wait: bool = True) -> Later[None]:
        """End the actors. An asynchronous caller awaits it. Repeating it does nothing.

        Parameters
        ----------
        wait
            Whether submitted items are finished first. Otherwise they fail with `GangError`.
            Leaving a ``with`` block waits, unless it is by an exception.

        Notes
        -----
        `close` waits for the actors' processes to end. Without ``wait``, a call that has started
        runs to its end, unless it is in a process, which is killed, or is one of several concurrent
        calls, which are cancelled.

        An exception of an actor's ``close()`` is raised here. When the pool ends in another way the
        worker logs it, and a process has only ``gang.processes.grace`` for that method.
        """
        closed = self._begin_closing(wait)
        if is_asynchronous(self._client):
            return cast("Later[None]", closed)
        try:
            return cast("Later[None]", closed.result())
        finally:
            closed.cancel()

    def _begin_closing(self, wait: bool) -> Future[None]:
        """Start closing. Cancelling the returned future ends the actors at once."""
        for feed in list(self._feeds):
            feed.close(self._supervisor.closed())
        return self._supervisor.close(wait)

    def __enter__(self) -> Pool:
        if is_asynchronous(self._client):
            self._supervisor.abort()
            raise TypeError("the caller is asynchronous: use 'async with Pool(...)'")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(wait=kind is None)

    async def __aenter__(self) -> Pool:
        await self._supervisor.started  # If this is cancelled or fails, the pool ends.
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._begin_closing(kind is None)

    def __await__(self) -> Generator[object, None, Pool]:
        return self.__aenter__().__await__()

    def _pack(self, method: str, /, *args: object, **kwargs: object) -> Call:
        return pack(method, args, kwargs, f"an argument of {method}()")

    def _is_dead(self, after_failure: bool) -> bool:
        """Whether `schedule` should give up on this pool.

        A closing pool still finishes the items that it has, so it counts as dead only
        ``after_failure`` of an item.
        """
        supervisor = self._supervisor
        return (supervisor.refusal() if after_failure else supervisor.error) is not None

    def _check(self, method: str) -> None:
        if not isinstance(method, str):
            raise TypeError(f"method must be the name of a method, such as 'step', not {method!r}")
        if (error := self._supervisor.refusal()) is not None:
            raise error


def _iterator(items: Iterable[object]) -> Iterator[object]:
    try:
        return iter(items)
    except TypeError:
        raise TypeError(f"items must be iterable, not {items!r}") from None
