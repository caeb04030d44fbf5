"""Wrappers that make Dask's blocking calls park, where the calling code can."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from dask.utils import parse_timedelta
from distributed.utils import wait_for

from dask_gang._dask.client import cancel_safely
from dask_gang._dask.patches import Feature, Name, Wrapper, patched

#: The result and the exception of a call. Chaining futures would change some exceptions' types.
_Outcome = tuple[Any, BaseException | None]


class Parking(Protocol):
    def can_park(self) -> bool:
        """Whether the caller is the body of a job. If not, the wrappers do nothing."""

    def can_await(self) -> bool:
        """Whether it also runs on that job's own event loop."""

    def wait(self, future: concurrent.futures.Future[Any]) -> None: ...


def _start(
    loop: Any, call: Callable[[], Awaitable[Any]], timeout: Any
) -> concurrent.futures.Future[_Outcome]:
    seconds = parse_timedelta(timeout, "s")

    async def run() -> _Outcome:
        try:
            return await wait_for(cancel_safely(call()), seconds), None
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


def install(parking: Parking) -> AbstractContextManager[None]:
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

    wrappers: dict[Name, Wrapper] = {
        Name.SYNC_METHOD: sync_method,
        Name.ACTOR_SYNC: sync_function,
        Name.AWAIT_FUTURE: await_future,
        Name.AWAIT_ACTOR_FUTURE: await_actor_future,
        Name.NEXT_COMPLETED: next_completed,
        Name.ANEXT_COMPLETED: anext_completed,
    }
    return patched(Feature.TASKS, wrappers)
