"""The one way to find the client, to get onto its loop from any caller, and to wait.

Features are written as coroutines that run on the client's loop. `call` runs one for a caller of
either kind, `call_async` for a coroutine on any loop, and `start` for nobody in particular.
Interrupting or cancelling the caller cancels the coroutine, and closing the client ends it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from distributed import Client, get_client

from dask_gang._channel.client import Channel, open_channel
from dask_gang._channel.scope import block_on, current_scope
from dask_gang._channel.stream import to_problem
from dask_gang._dask.client import before_close, loop_of
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError, LeaseLostError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

_CLOSED = "the client was closed"


class Future(concurrent.futures.Future[T]):
    """A standard future that can also be awaited, on any loop.

    Inside a task, waiting for it gives up the task's slot.
    """

    def result(self, timeout: float | None = None) -> T:
        self._wait_aside(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait_aside(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        # concurrent.futures.wait sees a cancelled future only once it has been "notified".
        if self.__dict__.setdefault("_notifier", me := object()) is me:
            self.set_running_or_notify_cancel()
        return True

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            step_aside()
        return _awaitable(self).__await__()

    def _wait_aside(self, timeout: float | None) -> None:
        if not self.done() and timeout != 0:
            step_aside()
            wait(self, timeout)


def check_client(client: Client | None) -> Client | None:
    if client is not None and not isinstance(client, Client):
        raise TypeError(f"client must be a distributed.Client or None, not {client!r}")
    return client


def find_client(client: Client | None) -> Client:
    """``client``, or else the current one."""
    if check_client(client) is not None:
        assert client is not None
        return client
    with suppress(ValueError):
        current: Client = Client.current(allow_global=False)
        return current
    scope = current_scope()
    return get_client() if scope is None else client_of(scope.worker)


def is_asynchronous(client: Client) -> bool:
    """Whether the caller expects awaitables."""
    scope = current_scope()
    return bool(client.asynchronous) or (scope is not None and scope.asynchronous)


def step_aside() -> None:
    """Inside a task, give up its slot."""
    if (scope := current_scope()) is not None:
        scope.step_aside()


def wait(future: concurrent.futures.Future[Any], timeout: float | None = None) -> None:
    """Return when ``future`` is done or time is up: parked if the scope can, else blocking."""
    scope = current_scope()
    (block_on if scope is None else scope.wait)(future, timeout)


def call(client: Client, work: Work[T]) -> Any:
    """Like `Client.sync`: return the result, or an awaitable of it to an asynchronous caller."""
    return call_async(client, work) if is_asynchronous(client) else call_sync(client, work)


def call_sync(client: Client, work: Work[T]) -> T:
    if _on_loop_of(client):
        raise TypeError("this client is asynchronous: use 'await' or 'async with'")
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    try:
        _link(client).start(work, future)
        wait(future)
    except BaseException:
        future.cancel()
        raise
    return future.result()


async def call_async(client: Client, work: Work[T]) -> T:
    if _on_loop_of(client):
        return await work()
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    _link(client).start(work, future)
    return await _awaitable(future)


def _awaitable(future: concurrent.futures.Future[T]) -> asyncio.Future[T]:
    if (scope := current_scope()) is not None:
        scope.before_await(future)
    return asyncio.wrap_future(future)


def start(client: Client, work: Work[T]) -> Future[T]:
    """Start ``work``. Its future can be cancelled while it runs."""
    future: Future[T] = Future()
    _link(client).start(work, future)
    return future


def soon(client: Client, callback: Callable[[], object]) -> None:
    """Call ``callback`` on the client's loop, from any thread, unless that loop has closed."""
    if _on_loop_of(client):
        callback()
    else:
        with suppress(AttributeError, RuntimeError):
            loop_of(client).call_soon_threadsafe(callback)


async def channel_of(client: Client) -> Channel:
    """The client's channel, opened if need be. Call it on the client's loop."""
    return open_channel_of(client) or await _link(client).open()


def open_channel_of(client: Client) -> Channel | None:
    """The client's channel, if it is open now."""
    link = _links.get(client)
    channel = link and link.channel
    return channel if channel and not channel.problem else None


def _on_loop_of(client: Client) -> bool:
    try:
        return asyncio.get_running_loop() is loop_of(client)
    except (AttributeError, RuntimeError):
        return False


class _Link:
    """What we keep for one client, from its first use until it closes."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.channel: Channel | None = None
        self._opening: asyncio.Task[Channel] | None = None
        self._futures: set[concurrent.futures.Future[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._teardown = ExitStack()
        self._teardown.enter_context(before_close(client, self._close))

    def start(self, work: Work[T], future: concurrent.futures.Future[T]) -> None:
        self._futures.add(future)
        # In this order, so that either the check fails or _close sees the future.
        _check_open(self.client)
        loop_of(self.client).call_soon_threadsafe(self._begin, work, future)

    def _begin(self, work: Work[T], future: concurrent.futures.Future[T]) -> None:
        if future.done():
            self._futures.discard(future)
            return
        task = asyncio.create_task(self._run(work, future))
        self._tasks.add(task)

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._futures.discard(future)

        def pass_on_cancel(future: concurrent.futures.Future[T]) -> None:
            if future.cancelled():
                soon(self.client, task.cancel)

        task.add_done_callback(forget)
        future.add_done_callback(pass_on_cancel)

    async def _run(self, work: Work[T], future: concurrent.futures.Future[T]) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            try:
                result = await work()
            except asyncio.CancelledError:
                future.set_exception(GangError(_CLOSED))
                raise
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    async def open(self) -> Channel:
        if self._opening is None or self._opening.done():
            self._opening = contextvars.Context().run(asyncio.create_task, self._open())
            self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        opening = self._opening
        await asyncio.wait([opening])
        if opening.cancelled():
            raise GangError(_CLOSED)
        return opening.result()

    async def _open(self) -> Channel:
        self.channel = await open_channel(self.client)
        return self.channel

    async def _close(self) -> None:
        self.client.status = "closing"
        with _links_lock:
            _links.pop(self.client, None)
        self._teardown.close()
        ending: set[asyncio.Task[Any]] = set(self._tasks)
        if self._opening is not None:
            self._opening.cancel()
        if self.channel is not None:
            self.channel.close(to_problem(LeaseLostError(_CLOSED)))
            ending.add(self.channel.serving)
        if ending:
            await asyncio.wait(ending, timeout=0.5)
        for task in ending:
            task.cancel()
        for future in list(self._futures):
            with suppress(concurrent.futures.InvalidStateError):
                future.set_exception(GangError(_CLOSED))


_links: dict[Client, _Link] = {}
_links_lock = threading.Lock()


def _check_open(client: Client) -> None:
    if client.status in ("closing", "closed"):
        raise GangError(_CLOSED)


def _link(client: Client) -> _Link:
    with _links_lock:
        link = _links.get(client)
        if link is None:
            _check_open(client)
            link = _links[client] = _Link(client)
        return link
