"""A client's end of the channel. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlencode, urljoin

from distributed import Client
from distributed.comm import connect
from distributed.protocol.pickle import dumps

from dask_gang._channel.bootstrap import PLUGIN_NAME, Recipe
from dask_gang._channel.messages import (
    JOB_VARIABLE,
    Addressed,
    Ended,
    Message,
    PagePath,
    Problem,
    Question,
    RunsInJob,
    to_problem,
)
from dask_gang._channel.stream import Stream, greet
from dask_gang._channel.wire import Wire
from dask_gang._dask.client import address_of, is_reconnecting, scheduler_of, stream_of, timeout_of
from dask_gang._dask.comms import close_in_children
from dask_gang._errors import GangError, LeaseLostError, WaitTimeoutError
from dask_gang._runtime import settings
from dask_gang._runtime.clients import Attachment, attachment_of
from dask_gang._runtime.loops import run_logged
from dask_gang._runtime.scope import SECEDING

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: For how many seconds a question waits for a client that has lost its scheduler to reconnect.
_RECONNECTING = 2.0
#: The extra seconds that a scheduler which has answered gets to import and register the plugin.
_REGISTERING = 30.0


class Channel(Stream):
    """The one stream from a client to the scheduler."""

    #: The handler of each kind of question that is for the whole process, and not for a listener.
    answerers: ClassVar[dict[type[Message], Callable[[Any], object]]] = {}

    def __init__(self, client: Client, wire: Wire) -> None:
        super().__init__(wire, self._route)
        self.client = client
        #: The receiver of the `Addressed` messages for each id. A message to an unknown id is
        #: dropped.
        self.listeners: dict[str, Callable[[Addressed], object]] = {}
        self._patches: set[AbstractContextManager[None]] = set()
        self._page_path: str | None = None
        self._teardown = ExitStack()
        self.use(SECEDING)
        if job := os.environ.get(JOB_VARIABLE):
            self.send(RunsInJob(job))

    def use(self, patches: AbstractContextManager[None]) -> None:
        """Keep ``patches`` entered while the channel is open. Repeating it does nothing."""
        if patches not in self._patches and not self.problem:
            self._patches.add(patches)
            self._teardown.enter_context(patches)

    def close(self, problem: Problem) -> None:
        if self.problem:
            return
        super().close(problem)
        while self.listeners:
            id, listener = self.listeners.popitem()
            run_logged(partial(listener, Ended(id, problem)))
        run_logged(self._teardown.close)

    async def watch_scheduler(self, patience: float) -> None:
        """Log once each time the scheduler falls silent, since it cannot explain that wait itself.

        Nothing is ended, because a scheduler that is busy with a huge graph is just as silent.
        """
        while True:
            await asyncio.sleep(patience / 2)
            is_needed = self.listeners or self._questions
            if is_needed and not await self.answers_within(patience):
                _log_silence(self.client, patience)
                while not await self.answers_within(patience):
                    pass

    def page(self, id: str | None = None) -> str | None:
        """The address of the live page, or of one lease on it, as this client's user reaches it."""
        try:
            dashboard = self._page_path and self.client.dashboard_link
        except (AttributeError, KeyError):  # The client has closed, or knows of no dashboard.
            return None
        if not dashboard or not self._page_path:
            return None
        # Dask's own link lacks the prefix, unless the user has configured that link.
        address = urljoin(dashboard, "gang")
        if not address.endswith(self._page_path):
            address = address.removesuffix("/gang") + self._page_path
        return address if id is None else f"{address}?{urlencode({'id': id}, errors='replace')}"

    def _route(self, message: Message) -> object:
        if isinstance(message, PagePath):
            self._page_path = message.path
            return None
        if not isinstance(message, Addressed):
            return self.answerers[type(message)](message)
        listener = self.listeners.get(message.id)
        return None if listener is None else listener(message)


def no_answer(client: Client, seconds: float) -> WaitTimeoutError:
    return WaitTimeoutError(f"timed out: {_silence(client, seconds)}")


def _silence(client: Client, seconds: float) -> str:
    how = "the connection to it was lost" if is_reconnecting(client) else "it may be frozen or busy"
    return f"the scheduler does not answer at {address_of(client)} after {seconds:.3g} s: {how}"


def _log_silence(client: Client, seconds: float) -> None:
    logger.warning("Calls of dask-gang wait, because %s", _silence(client, seconds))


#: The latest attempt of each client to open a channel.
_attempts: dict[Client, asyncio.Task[Channel]] = {}
#: The clients whose attempt has had an answer from the scheduler, and now registers the plugin.
_answered: set[Client] = set()


def open_channel_of(client: Client) -> Channel | None:
    """The client's channel, if it is open now. Any thread may call this."""
    attempt = _attempts.get(client)
    if attempt is None or not attempt.done() or attempt.cancelled() or attempt.exception():
        return None
    return None if attempt.result().problem else attempt.result()


async def channel_of(client: Client, timeout: float | None = None) -> Channel:
    """The client's channel. The first call registers the plugin and connects.

    Raise `WaitTimeoutError` if the scheduler gives no sign of life within ``timeout``.
    """
    if channel := open_channel_of(client):
        return channel
    attachment, attempt = attachment_of(client), _attempts.get(client)
    if attempt is None:
        attachment.teardown.callback(_close, attachment)
    if attempt is None or attempt.done():
        # The channel outlives this caller, so it must not inherit the caller's context variables.
        attempt = contextvars.Context().run(asyncio.create_task, _open(attachment))
        attempt.add_done_callback(lambda task: task.cancelled() or task.exception())
        _attempts[client] = attempt
    await asyncio.wait([attempt], timeout=timeout)
    if timeout is not None and not attempt.done():
        if client in _answered:
            await asyncio.wait([attempt], timeout=_REGISTERING)
        if not attempt.done():
            raise no_answer(client, timeout)
    if attempt.cancelled():
        raise GangError(attachment.background.closed)
    return attempt.result()


async def ask_scheduler(
    client: Client, question: Question[T], connect: Callable[[], Awaitable[Channel]] | None = None
) -> T:
    """Ask a question that needs no wait on the scheduler. Give up after the client's timeout."""

    async def ask() -> T:
        return await (await (connect() if connect else channel_of(client))).ask(question)

    asking, waited = asyncio.ensure_future(ask()), 0.0
    try:
        while not (await asyncio.wait([asking], timeout=_RECONNECTING))[0]:
            waited += _RECONNECTING
            limit = timeout_of(client) + (_REGISTERING if client in _answered else 0)
            if is_reconnecting(client) or waited >= limit:
                raise no_answer(client, waited)
    finally:
        asking.cancel()
    return asking.result()


async def _open(attachment: Attachment) -> Channel:
    client = attachment.client
    await client
    try:
        settings.check(for_workers=False)
        log_after = settings.LOG_AFTER.get()
        patience = math.inf if log_after is None else min(max(log_after, 1), 10)
        wire = await _connect(client, patience)
    except OSError as error:
        raise GangError(f"cannot reach the scheduler at {address_of(client)}: {error}") from error
    except (ImportError, TypeError, ValueError) as error:
        raise GangError(str(error)) from error
    channel = Channel(client, wire)
    lost = f"the connection to the scheduler was lost ({address_of(client)})"
    serving = attachment.background.start(channel.serve(to_problem(LeaseLostError(lost))))
    if log_after is not None:
        watching = attachment.background.start(channel.watch_scheduler(patience))
        serving.add_done_callback(lambda _: watching.cancel())
    return channel


async def _connect(client: Client, patience: float) -> Wire:
    """Register the plugin, and return a wire that the scheduler has taken as the client's."""
    with ExitStack() as always, ExitStack() as on_failure:
        loop = asyncio.get_running_loop()
        always.callback(loop.call_later(patience, _log_silence, client, patience).cancel)
        while is_reconnecting(client):
            await asyncio.sleep(0.1)
        scheduler = scheduler_of(client)
        comm = await connect(scheduler.address, **client.connection_args)
        on_failure.callback(comm.abort)
        _answered.add(client)
        always.callback(_answered.discard, client)
        refusal = None
        try:
            await scheduler.register_scheduler_plugin(
                plugin=dumps(Recipe("scheduler_plugin")), name=PLUGIN_NAME, idempotent=True
            )
        except ValueError as error:
            if "register_scheduler_plugin" not in str(error):
                raise
            # The scheduler blocks that handler, but it may have preloaded the plugin.
            refusal = f"{error} Start the scheduler with --preload dask_gang."
        label = f"{client.id} (pid {os.getpid()} on {socket.gethostname()})"
        wire = await greet(comm, "client", client.id, label, refusal)
        on_failure.pop_all()
        # A fork that kept Dask's own stream open would keep a dead client in the cluster, with all
        # that Dask holds for it.
        close_in_children(stream_of(client))
        return wire


def _close(attachment: Attachment) -> None:
    client = attachment.client
    channel = open_channel_of(client)
    _attempts.pop(client).cancel()
    if channel is not None:
        channel.close(to_problem(LeaseLostError(attachment.background.closed)))
