"""Wrappers that make Dask's blocking calls park, where the calling code can."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

import distributed.actor
from dask.utils import parse_timedelta
from distributed import Client, Future, as_completed
from distributed.utils import All, SyncMethodMixin, wait_for

from dask_gang._dask.wrapping import wrapped

T = TypeVar("T")

_SHARED_FETCH = inspect.unwrap(Client._gather_remote).__code__

#: The result and the exception of a call. Chaining futures would change some exceptions' types.
_Outcome = tuple[Any, BaseException | None]


class Parking(Protocol):
    def can_park(self) -> bool:
        """Whether the caller is the body of a job. If not, the wrappers do nothing."""

    def can_await(self) -> bool:
        """Whether it also runs on that job's own event loop."""

    def wait(self, future: concurrent.futures.Future[Any]) -> None: ...


async def gently(awaitable: Awaitable[T]) -> T:
    """Await a call of a client, on its loop, so that being cancelled harms no other caller."""
    task = asyncio.ensure_future(awaitable)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        _cancel(task)
        raise


def _cancel(task: Any) -> None:
    if task.done():
        return _drop(task)
    inner = task
    while isinstance(inner._fut_waiter, asyncio.Task):
        inner = inner._fut_waiter
        if getattr(inner.get_coro(), "cr_code", None) is _SHARED_FETCH:
            # The client merges its callers' fetches, and cancelling would reach all of them.
            inner.add_done_callback(lambda _: _cancel(task))
            return
    # `All` leaves its tasks running when it is cancelled, and their failures would be logged.
    coroutine = inner.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if frame.f_code is All.__code__ and "tasks" in frame.f_locals:
            for waiter in frame.f_locals["tasks"]._unfinished:
                waiter.cancel()
                waiter.add_done_callback(_drop)
        coroutine = coroutine.cr_await
    task.cancel()
    task.add_done_callback(_drop)


def _drop(task: asyncio.Future[Any]) -> None:
    """Mark the exception of a finished task, if any, as seen."""
    if not task.cancelled():
        task.exception()


def _start(
    loop: Any, call: Callable[[], Awaitable[Any]], timeout: Any
) -> concurrent.futures.Future[_Outcome]:
    seconds = parse_timedelta(timeout, "s")

    async def run() -> _Outcome:
        try:
            return await wait_for(gently(call()), seconds), None
        except Exception as error:
            if seconds is not None and isinstance(error, asyncio.TimeoutError) and not error.args:
                return None, asyncio.TimeoutError(f"timed out after {seconds} s.")
            return None, error

    if loop.asyncio_loop.is_closed():
        raise RuntimeError("IOLoop is closed")
    return asyncio.run_coroutine_threadsafe(run(), loop.asyncio_loop)


def _unpack(outcome: _Outcome) -> Any:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


async def _await_on(loop: Any, call: Callable[[], Awaitable[Any]], timeout: Any = None) -> Any:
    return _unpack(await asyncio.wrap_future(_start(loop, call, timeout)))


def install(parking: Parking, stack: ExitStack) -> None:
    def park_on(loop: Any, call: Callable[[], Awaitable[Any]], timeout: Any = None) -> Any:
        future = _start(loop, call, timeout)
        try:
            parking.wait(future)
        except BaseException:
            future.cancel()
            raise
        return _unpack(future.result())

    def sync_method(original: Any, self: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not parking.can_park():
            return original(self, func, *args, **kwargs)
        run = _await_on if kwargs.pop("asynchronous", None) else park_on
        timeout = kwargs.pop("callback_timeout", None)
        return run(self.loop, lambda: func(*args, **kwargs), timeout)

    def sync_function(original: Any, loop: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not parking.can_park():
            return original(loop, func, *args, **kwargs)
        timeout = kwargs.pop("callback_timeout", None)
        return park_on(loop, lambda: func(*args, **kwargs), timeout)

    async def await_on(loop: Any, call: Callable[[], Awaitable[Any]]) -> Any:
        # A loop of the body's own making would block the carrier when it is idle.
        return await _await_on(loop, call) if parking.can_await() else park_on(loop, call)

    def await_future(original: Any, future: Any) -> Any:
        if parking.can_park() and future.client is not None:
            return await_on(future.client.loop, future.result).__await__()
        return original(future)

    def await_actor_future(original: Any, future: Any) -> Any:
        if parking.can_park():
            return await_on(future._io_loop, future._result).__await__()
        return original(future)

    def anext_completed(original: Any, self: Any) -> Any:
        return await_on(self.loop, lambda: original(self)) if parking.can_park() else original(self)

    def next_completed(original: Any, self: Any) -> Any:
        async def arrival() -> None:
            async with self.condition:
                await self.condition.wait_for(lambda: self.has_ready() or not self.futures)

        if parking.can_park() and not self.has_ready():
            park_on(self.loop, arrival, self._deadline.remaining)
        return original(self)

    stack.enter_context(wrapped(SyncMethodMixin, "sync", sync_method))
    stack.enter_context(wrapped(distributed.actor, "sync", sync_function))
    stack.enter_context(wrapped(Future, "__await__", await_future))
    stack.enter_context(wrapped(distributed.actor.ActorFuture, "__await__", await_actor_future))
    stack.enter_context(wrapped(as_completed, "__next__", next_completed))
    stack.enter_context(wrapped(as_completed, "__anext__", anext_completed))
