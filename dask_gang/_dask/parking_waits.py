"""Wrappers that make Dask's blocking calls park, where the calling code can.

To *park* is to suspend a ``@task`` without holding its thread.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from dask.utils import parse_timedelta
from distributed import Future
from distributed.utils import wait_for
from distributed.utils_comm import unpack_remotedata

from dask_gang._dask.client import fetch_when_done
from dask_gang._dask.patches import Feature, Name, Wrapper, patched
from dask_gang._dask.syncing import DECLINED, Stage, SyncCall, intercepting

T = TypeVar("T")
#: Runs a coroutine function on a loop of another thread.
_Runner = Callable[[asyncio.AbstractEventLoop, Callable[[], Coroutine[Any, Any, Any]]], T]
#: The coroutines behind the methods of a future, ``Client.gather``, ``compute`` and ``wait``.
_WAITS_FOR_FUTURES = ("_result", "_exception", "_traceback", "_gather", "_wait")


async def _call(call: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    try:
        return await wait_for(call(), seconds)  # type: ignore[arg-type]
    except asyncio.TimeoutError as error:
        if seconds is None or error.args:
            raise
        raise asyncio.TimeoutError(f"timed out after {seconds} s.") from None


def _run(runner: _Runner[T], loop: Any, call: Callable[[], Any], timeout: Any = None) -> T:
    """Run one of Dask's coroutine functions on its Tornado loop."""
    if loop.asyncio_loop.is_closed():
        raise RuntimeError("IOLoop is closed")
    return runner(loop.asyncio_loop, partial(_call, call, parse_timedelta(timeout, "s")))


def _run_call(runner: _Runner[T], call: SyncCall) -> T:
    work = partial(call.func, *call.args, **call.kwargs)
    if call.name == "_gather":
        futures = unpack_remotedata(call.args[0])[1]
        if all(future.client is call.waiter for future in futures):  # Else Dask raises at once.
            work = partial(fetch_when_done, futures, work, call.kwargs.get("errors") != "skip")
    elif call.name == "_result" and isinstance(future := getattr(call.func, "__self__", 0), Future):
        work = partial(fetch_when_done, [future], work)
    return _run(runner, call.waiter.loop, work, call.timeout)


def _next_completed(
    applies: Callable[[], bool], blocking: _Runner[Any], original: Wrapper, self: Any
) -> Any:
    async def arrival() -> None:
        async with self.condition:
            await self.condition.wait_for(lambda: self.has_ready() or not self.futures)

    if applies() and not self.has_ready():
        _run(blocking, self.loop, arrival, self._deadline.remaining)
    return original(self)


@contextmanager
def install_for_futures(applies: Callable[[], bool], blocking: _Runner[Any]) -> Iterator[None]:
    """Like `install`, but only for synchronous code that waits for the futures of tasks."""

    def wake(call: SyncCall) -> Any:
        waits = applies() and call.name in _WAITS_FOR_FUTURES
        if not waits or call.asynchronous or call.waiter.asynchronous:
            return DECLINED
        return _run_call(blocking, call)

    name, wrapper = Name.NEXT_COMPLETED, partial(_next_completed, applies, blocking)
    with intercepting(Stage.WAKE, wake), patched(None, {name: wrapper} if name.exists() else {}):
        yield


@contextmanager
def install(
    can_park: Callable[[], bool], blocking: _Runner[Any], awaiting: _Runner[Awaitable[Any]]
) -> Iterator[None]:
    """For callers that ``can_park()``, make Dask's waits go through one of the two runners."""
    park_on, await_on = partial(_run, blocking), partial(_run, awaiting)

    def park(call: SyncCall) -> Any:
        if not can_park():
            return DECLINED
        return _run_call(awaiting if call.asynchronous else blocking, call)

    def sync_function(original: Wrapper, loop: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not can_park():
            return original(loop, func, *args, **kwargs)
        timeout = kwargs.pop("callback_timeout", None)
        return park_on(loop, partial(func, *args, **kwargs), timeout)

    def await_future(original: Wrapper, future: Any) -> Any:
        if can_park() and future.client is not None:
            fetch = partial(fetch_when_done, [future], future.result)
            return await_on(future.client.loop, fetch).__await__()
        return original(future)

    def await_actor_future(original: Wrapper, future: Any) -> Any:
        if can_park():
            return await_on(future._io_loop, future._result).__await__()
        return original(future)

    def anext_completed(original: Wrapper, self: Any) -> Any:
        return await_on(self.loop, lambda: original(self)) if can_park() else original(self)

    wrappers: dict[Name, Wrapper] = {
        Name.ACTOR_SYNC: sync_function,
        Name.AWAIT_FUTURE: await_future,
        Name.AWAIT_ACTOR_FUTURE: await_actor_future,
        Name.NEXT_COMPLETED: partial(_next_completed, can_park, blocking),
        Name.ANEXT_COMPLETED: anext_completed,
    }
    with intercepting(Stage.PARK, park), patched(Feature.TASKS, wrappers):
        yield
