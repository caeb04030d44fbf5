"""Finds the client, and runs a feature's coroutine on its loop for a caller of any kind.

Interrupting or cancelling the caller cancels the coroutine, and closing the client ends it.
"""

from __future__ import annotations

import asyncio
import atexit
import functools
import logging
import threading
import time
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from distributed import Client, get_client

from dask_gang._dask.client import (
    address_of,
    before_close,
    deserializers_of,
    is_inherited,
    is_reconnecting,
    loop_of,
    runs_on,
    scheduler_of,
    timeout_of,
)
from dask_gang._dask.patches import Feature, handling, require
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._runtime.future import Background, Future, Work
from dask_gang._runtime.loops import Callback, post, run_logged, running_loop
from dask_gang._runtime.scope import current_scope
from dask_gang._runtime.waiting import block
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

CLOSED = "the client was closed"
#: After this many seconds, a client that is closing logs what it waits for.
_SLOW_CLOSING = 5


class Later(Coroutine[Any, Any, T]):
    """For type checkers: what a call returns to an asynchronous caller.

    A type checker cannot know whether the caller is asynchronous. So a call that returns a
    ``Status``, or an awaitable of one, is declared to return a subclass of ``Status`` and
    ``Later[Status]``.
    """


class LaterBool(Later[bool], int):
    """For type checkers: a ``bool`` or an awaitable of one. ``bool`` cannot be subclassed."""


class LaterList(Later[list[T]], list[T]):
    """For type checkers: a list or an awaitable of one."""


def check_client(client: Client | None) -> Client | None:
    if client is not None and not isinstance(client, Client):
        raise TypeError(f"client must be a distributed.Client or None, not {client!r}")
    return client


def find_client(client: Client | None) -> Client:
    """``client``, or else the current one."""
    if (found := check_client(client)) is not None:
        return found
    with suppress(ValueError):
        current: Client = Client.current(allow_global=False)
        return current
    scope = current_scope()
    return get_client() if scope is None else client_of(scope.worker)


def require_pickle(client: Client, what: str) -> None:
    """Refuse to bring ``what`` to a client that has told Dask to take no pickles."""
    if (formats := deserializers_of(client)) is not None and "pickle" not in formats:
        raise GangError(
            f"{what} would come as pickles, which this client does not take: it has "
            f"deserializers={list(formats)!r}. Add 'pickle' to Client(deserializers=...), "
            "whose default is the client's serializers."
        )


def is_asynchronous(client: Client) -> bool:
    """Whether the caller expects awaitables."""
    scope = current_scope()
    return bool(client.asynchronous) or (scope is not None and scope.asynchronous)


def call(client: Client, work: Work[T]) -> Any:
    """Like `Client.sync`: return the result, or an awaitable of it to an asynchronous caller."""
    return call_async(client, work) if is_asynchronous(client) else call_sync(client, work)


def call_sync(client: Client, work: Work[T]) -> T:
    if runs_on(client, running_loop()):
        raise TypeError("this client is asynchronous: use 'await' or 'async with'")
    future: Future[T] = Future()
    try:
        block(start(client, work, future)._when_done)
    except BaseException:
        future.cancel()
        raise
    return future.result()


def wait_on(loop: asyncio.AbstractEventLoop, work: Work[T]) -> T:
    """Run one of Dask's own calls on ``loop``, and wait with `block`, which can park or wake."""
    future = Background(loop, CLOSED).submit(work)
    try:
        block(future._when_done)
    finally:
        future.cancel()
    return future.result()


async def call_async(client: Client, work: Work[T]) -> T:
    return await (work() if runs_on(client, running_loop()) else start(client, work)._outcome())


def start(client: Client, work: Work[T], future: Future[T] | None = None) -> Future[T]:
    """Start ``work`` without waiting. Its future can be cancelled while it runs."""
    future = attachment_of(client).background.submit(work, future)
    # Check after submitting, so that either this sees the close or the close sees the future.
    if _is_closed(client) and future.cancel():
        raise GangError(CLOSED)
    return future


def soon(client: Client, callback: Callback) -> None:
    """Call ``callback`` on the client's loop, at once if we are on it, and never if closed."""
    if runs_on(client, running_loop()):
        callback()
    else:
        with suppress(AttributeError, RuntimeError):  # A closed client has no loop.
            post(loop_of(client), callback)


class Attachment:
    """What we keep for one client, from its first use until it closes."""

    def __init__(self, client: Client) -> None:
        require(Feature.CLIENT)
        self.client = client
        self.background = Background(loop_of(client), CLOSED)
        #: Cleanups that run when the client starts to close.
        self.teardown = ExitStack()
        #: The work that closing waits for, each with a description for the log.
        self.unfinished: dict[Future[Any], str] = {}
        self.teardown.enter_context(before_close(client, self._close))
        self.teardown.enter_context(handling(vars(client), "close", self._close_patiently))

    def before_closing(self, work: Work[T], what: str) -> Future[T]:
        """Start work that the client's ``close`` waits for, and so does the end of the program."""
        _wait_at_exit()
        self.unfinished[future := start(self.client, work)] = what
        future.add_done_callback(lambda _: self.unfinished.pop(future))
        return future

    def _close_patiently(self, *args: Any, **kwargs: Any) -> Any:
        """`Client.close`, but without Dask's default timeout while there is `unfinished` work."""
        if self.unfinished and not args:
            kwargs.setdefault("timeout", None)
        return type(self.client).close(self.client, *args, **kwargs)

    async def finish(self) -> None:
        """Wait for `unfinished`, unless the scheduler is silent for the client's ``timeout``."""
        clock, echo = self.background.loop.time, None
        waited = silent = 0.0
        try:
            while self.unfinished and not is_reconnecting(self.client):
                before = clock()
                await asyncio.sleep(0.01)
                step = min(clock() - before, 1)  # A stall of this process itself does not count.
                if waited < _SLOW_CLOSING <= (waited := waited + step) and self.unfinished:
                    logger.warning("Closing the client waits for %s", self._describe())
                if (silent := silent + step) > 0.5 and echo is None:
                    echo = asyncio.ensure_future(scheduler_of(self.client).echo())
                elif echo is not None and echo.done():
                    silent, echo = silent if isinstance(echo.exception(), OSError) else 0, None
                if silent > 0.5 + timeout_of(self.client) and self.unfinished:
                    self._give_up()
                    await asyncio.sleep(0.01)  # Let the cancelled work withdraw its requests.
        finally:
            if echo is not None and not echo.cancel():
                echo.exception()

    def _describe(self) -> str:
        return listing(sorted(set(self.unfinished.copy().values())), 3)

    def _give_up(self) -> None:
        logger.warning(
            "The client closes without %s, because the scheduler does not answer at %s after %g s",
            self._describe(),
            address_of(self.client),
            timeout_of(self.client),
        )
        for future in list(self.unfinished):
            future.cancel()

    async def _close(self) -> None:
        await self.finish()
        if is_reconnecting(self.client):
            lost = f"the scheduler at {address_of(self.client)} was lost"
            self.background.closed = f"{CLOSED}, because {lost}"
        self.client.status = "closing"
        with _lock:
            _attachments.pop(self.client, None)
        run_logged(self.teardown.close)
        if self.background.tasks:
            # Most calls end by themselves now, with an error that says what they have lost.
            await asyncio.wait(self.background.tasks, timeout=0.5)
        self.background.close()


_attachments: dict[Client, Attachment] = {}
_lock = threading.Lock()


@functools.cache
def _wait_at_exit() -> None:
    """Wait at exit for unfinished work, before Dask's exit functions close the clients."""

    @atexit.register
    def wait() -> None:
        for attachment in list(_attachments.values()):
            if attachment.unfinished and _works(attachment):
                finishing = attachment.background.submit(attachment.finish)
                while not finishing.done() and _works(attachment):
                    time.sleep(0.01)


def _works(attachment: Attachment) -> bool:
    client = attachment.client
    runs = attachment.background.loop.is_running()
    return runs and not is_inherited(client) and not is_reconnecting(client)


def attachment_of(client: Client) -> Attachment:
    if is_inherited(client):
        raise GangError(
            "this client belongs to the process from which this one was forked, and does not work "
            f"here. Make a new one, with Client({address_of(client)!r})."
        )
    with _lock:
        if client not in _attachments:
            if _is_closed(client):
                raise GangError(CLOSED)
            _attachments[client] = Attachment(client)
        return _attachments[client]


def _is_closed(client: Client) -> bool:
    return client.status in ("closing", "closed")
