"""Finds the client, and runs a feature's coroutine on its loop for a caller of any kind.

Interrupting or cancelling the caller cancels the coroutine, and closing the client ends it.
"""

from __future__ import annotations

import asyncio
import atexit
import functools
import threading
import time
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from distributed import Client, get_client

from dask_gang._dask.client import (
    address_of,
    before_close,
    is_inherited,
    is_reconnecting,
    loop_of,
    runs_on,
)
from dask_gang._dask.patches import Feature, handling, require
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._runtime.future import Background, Future, Work
from dask_gang._runtime.loops import Callback, post, run_logged, running_loop
from dask_gang._runtime.scope import current_scope
from dask_gang._runtime.waiting import block

T = TypeVar("T")

CLOSED = "the client was closed"


class Later(Coroutine[Any, Any, T]):
    """For type checkers: what a call returns to an asynchronous caller.

    They cannot know which kind of caller it is. So a call that returns a ``Status`` or an awaitable
    of one is declared to return a class that derives from both ``Status`` and ``Later[Status]``.
    """


class LaterBool(Later[bool], int):
    """For type checkers, which allow no subclass of ``bool``."""


class LaterList(Later[list[T]], list[T]):
    """For type checkers."""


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
    """Run one of Dask's own calls on ``loop``, and wait in our way, which can park or be woken."""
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
    # Checking afterwards means that either this check fails or the closing client sees the future.
    if _is_closed(client) and future.cancel():
        raise GangError(CLOSED)
    return future


def soon(client: Client, callback: Callback) -> None:
    """Call ``callback`` on the client's loop, unless that has closed: at once if this is it."""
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
        #: It is unwound when the client starts to close.
        self.teardown = ExitStack()
        self.unfinished: set[Future[Any]] = set()
        self.teardown.enter_context(before_close(client, self._close))
        self.teardown.enter_context(handling(vars(client), "close", self._close_patiently))

    def before_closing(self, work: Work[T]) -> Future[T]:
        """Start work that the client's ``close`` waits for, and so does the end of the program."""
        _wait_at_exit()
        self.unfinished.add(future := start(self.client, work))
        future.add_done_callback(self.unfinished.discard)
        return future

    def _close_patiently(self, *args: Any, **kwargs: Any) -> Any:
        """By default, Dask gives up closing after a minute."""
        if self.unfinished and not args:
            kwargs.setdefault("timeout", None)
        return type(self.client).close(self.client, *args, **kwargs)

    async def _close(self) -> None:
        while self.unfinished and not is_reconnecting(self.client):
            await asyncio.sleep(0.01)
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
    """Dask's own exit functions, which close clients and clusters at once, run after this one."""

    @atexit.register
    def wait() -> None:
        for attachment in list(_attachments.values()):
            while attachment.unfinished and _works(attachment):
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
