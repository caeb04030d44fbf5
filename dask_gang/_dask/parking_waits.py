"""Wrappers that make Dask's blocking calls park, where the calling code can."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Generator
from contextlib import ExitStack
from typing import Any, Protocol

import distributed.actor
from dask.utils import parse_timedelta
from distributed import Future, as_completed
from distributed.utils import SyncMethodMixin, wait_for

from dask_gang._dask.wrapping import wrapped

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
            return await (call() if seconds is None else wait_for(call(), seconds)), None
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

    def await_future(original: Any, future: Future[Any]) -> Generator[Any, None, Any]:
        async def result() -> Any:
            if parking.can_await():
                return await _await_on(future.client.loop, future.result)
            return future.result()

        if parking.can_park() and future.client is not None:
            return result().__await__()
        return original(future)  # type: ignore[no-any-return]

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
    stack.enter_context(wrapped(as_completed, "__next__", next_completed))
