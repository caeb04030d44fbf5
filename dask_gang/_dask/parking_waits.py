"""Wrappers that make Dask's blocking calls park, where the calling code can."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import distributed.client
from dask.utils import parse_timedelta
from distributed.utils import SyncMethodMixin, wait_for

from dask_gang._dask.client import cancel_safely
from dask_gang._dask.patches import Feature, Name, Wrapper, patched

T = TypeVar("T")
#: Runs a coroutine function on a loop of another thread.
_Runner = Callable[[asyncio.AbstractEventLoop, Callable[[], Coroutine[Any, Any, Any]]], T]
#: The coroutines behind the methods of a future, ``Client.gather``, ``compute`` and ``wait``.
_WAITS_FOR_FUTURES = ("_result", "_exception", "_traceback", "_gather", "_wait")


async def _call(call: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    try:
        return await wait_for(cancel_safely(call()), seconds)  # type: ignore[arg-type]
    except asyncio.TimeoutError as error:
        if seconds is None or error.args:
            raise
        raise asyncio.TimeoutError(f"timed out after {seconds} s.") from None


def _run(runner: _Runner[T], loop: Any, call: Callable[[], Any], timeout: Any = None) -> T:
    """Run one of Dask's coroutine functions on its Tornado loop."""
    if loop.asyncio_loop.is_closed():
        raise RuntimeError("IOLoop is closed")
    return runner(loop.asyncio_loop, partial(_call, call, parse_timedelta(timeout, "s")))


def _next_completed(
    applies: Callable[[], bool], blocking: _Runner[Any], original: Wrapper, self: Any
) -> Any:
    async def arrival() -> None:
        async with self.condition:
            await self.condition.wait_for(lambda: self.has_ready() or not self.futures)

    if applies() and not self.has_ready():
        _run(blocking, self.loop, arrival, self._deadline.remaining)
    return original(self)


def install_for_futures(
    applies: Callable[[], bool], blocking: _Runner[Any]
) -> AbstractContextManager[None]:
    """Like `install`, but only for plain code that waits for the futures of tasks."""

    def sync_method(original: Wrapper, self: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        waits = applies() and getattr(func, "__name__", None) in _WAITS_FOR_FUTURES
        if not waits or kwargs.get("asynchronous") or self.asynchronous:
            return original(self, func, *args, **kwargs)
        kwargs.pop("asynchronous", None)
        timeout = kwargs.pop("callback_timeout", None)
        return _run(blocking, self.loop, partial(func, *args, **kwargs), timeout)

    wrappers: dict[Name, Wrapper] = {
        Name.SYNC_METHOD: sync_method,
        Name.NEXT_COMPLETED: partial(_next_completed, applies, blocking),
    }
    return patched(None, {name: wrapper for name, wrapper in wrappers.items() if name.exists()})


def install(
    can_park: Callable[[], bool], blocking: _Runner[Any], awaiting: _Runner[Awaitable[Any]]
) -> AbstractContextManager[None]:
    """For callers that ``can_park()``, make Dask's waits go through one of the two runners."""
    park_on, await_on = partial(_run, blocking), partial(_run, awaiting)

    def sync_method(original: Wrapper, self: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not can_park():
            return original(self, func, *args, **kwargs)
        run = await_on if kwargs.pop("asynchronous", None) else park_on
        timeout = kwargs.pop("callback_timeout", None)
        return run(self.loop, partial(func, *args, **kwargs), timeout)

    def sync_function(original: Wrapper, loop: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not can_park():
            return original(loop, func, *args, **kwargs)
        timeout = kwargs.pop("callback_timeout", None)
        return park_on(loop, partial(func, *args, **kwargs), timeout)

    def await_future(original: Wrapper, future: Any) -> Any:
        if can_park() and future.client is not None:
            return await_on(future.client.loop, future.result).__await__()
        return original(future)

    def await_actor_future(original: Wrapper, future: Any) -> Any:
        if can_park():
            return await_on(future._io_loop, future._result).__await__()
        return original(future)

    def anext_completed(original: Wrapper, self: Any) -> Any:
        return await_on(self.loop, lambda: original(self)) if can_park() else original(self)

    wrappers: dict[Name, Wrapper] = {
        Name.SYNC_METHOD: sync_method,
        Name.ACTOR_SYNC: sync_function,
        Name.AWAIT_FUTURE: await_future,
        Name.AWAIT_ACTOR_FUTURE: await_actor_future,
        Name.NEXT_COMPLETED: partial(_next_completed, can_park, blocking),
        Name.ANEXT_COMPLETED: anext_completed,
    }
    return patched(Feature.TASKS, wrappers)


def before_wait(wait: Callable[[Any, Any, Any, str], Any]) -> AbstractContextManager[None]:
    """Offer each ``distributed.wait`` to ``wait``, in its caller. With None, that declines."""

    def sync(original: Wrapper, self: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if func is distributed.client._wait:
            outcome = wait(self, args[0], kwargs["timeout"], kwargs["return_when"])
            if outcome is not None:
                return outcome
        # The inherited method is looked up each time, as `install` may wrap it meanwhile.
        return SyncMethodMixin.sync(self, func, *args, **kwargs)

    known = hasattr(distributed.client, "_wait") and Name.SYNC_METHOD.exists()
    return patched(None, {Name.SYNC_METHOD: sync} if known else {}, on=distributed.Client)
