"""Subscribes to futures of every kind, without a thread or an asyncio task for any of them."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from functools import partial
from typing import Any, TypeVar

from distributed import Client, Future
from distributed.actor import ActorFuture

from dask_gang._dask import futures as internals
from dask_gang._dask.patches import Feature, require
from dask_gang._errors import GangError
from dask_gang._hosting.awaited import note_wait
from dask_gang._readiness.nests import AnyFuture, futures_in
from dask_gang._runtime.clients import attachment_of
from dask_gang._runtime.future import Waitable
from dask_gang._runtime.loops import Callback, post
from dask_gang._runtime.scope import step_aside
from dask_gang._runtime.waiting import until

T = TypeVar("T")

_UNANSWERED = "the client was closed before the actor answered"
#: The clients that fail the calls of their actors when they close.
_guarded: weakref.WeakSet[Client] = weakref.WeakSet()


async def ready(x: T) -> T:
    """Wait until all futures in ``x`` have finished, failed or been cancelled, and return ``x``.

    It works on any asyncio loop, also with a synchronous client, and moves no data. It does not
    raise the futures' errors, and cancelling it does not cancel them. Inside a task, it gives up
    the task's slot.

    Parameters
    ----------
    x
        Anything that `is_ready` takes.
    """
    futures = futures_in(x)
    if not all(future.done() for future in futures):
        step_aside()
        await until(lambda callback: FuturesWatch(futures, callback).cancel)
    return x


class FuturesWatch:
    """Calls ``callback()`` once, when all ``futures`` are done at the same time.

    The futures and the watch keep each other alive. The callback must be quick and take no lock
    that others hold for long: it runs in the constructor or wherever the last future is completed.
    """

    __slots__ = ("_callback", "_futures", "_left", "_unsubscribes")

    def __init__(self, futures: list[AnyFuture], callback: Callback) -> None:
        self._futures = futures
        self._callback: Callback | None = callback
        self._unsubscribes: list[Callback] = []
        try:
            self._wait_for([future for future in futures if not future.done()])
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._callback, self._futures = None, []
        unsubscribes, self._unsubscribes = self._unsubscribes, []
        for unsubscribe in unsubscribes:
            unsubscribe()

    def __call__(self) -> None:
        """Count one of the futures as done."""
        if next(self._left) == 0:
            # Only Dask's futures become pending again, when a result is lost or a task is retried.
            self._wait_for([f for f in self._futures if isinstance(f, Future) and not f.done()])

    def _wait_for(self, pending: list[AnyFuture]) -> None:
        self._left = itertools.count(len(pending) - 1, -1)
        for future in pending:
            self._subscribe(future)
        if not pending:
            callback, self._callback, self._futures = self._callback, None, []
            self._unsubscribes = []
            if callback is not None:
                callback()

    def _subscribe(self, future: AnyFuture) -> None:
        if isinstance(future, Future):
            require(Feature.FUTURES)
            if internals.cancel_if_client_closes(future):
                self()
            else:
                note_wait(future.client, future.key)
                self._listen_on(internals.loop_of_future(future), future)
        elif isinstance(future, Waitable):
            # The same future may be in `futures` twice, so each occurrence gets a callback of its
            # own.
            self._keep(future._when_done(partial(self)))
        elif isinstance(future, ActorFuture):
            require(Feature.ACTOR_FUTURES)
            loop = internals.loop_of_future(future)
            if not post(loop, partial(_guard_clients, loop)):
                internals.fail_actor_future(future, GangError(_UNANSWERED))
            self._listen_on(loop, future)
        elif isinstance(future, asyncio.Future):
            self._listen_on(future.get_loop(), future)
        else:
            self._listen(future)

    def _listen_on(self, loop: asyncio.AbstractEventLoop, future: AnyFuture) -> None:
        if not post(loop, partial(self._listen, future)):
            if not future.done():
                raise GangError(f"{future!r} will never be done: its event loop has closed")
            self()

    def _listen(self, future: AnyFuture) -> None:
        # The same future may be in a nest twice, and then only one of the two is waited for.
        if future.done() or self in (listeners := _listeners_of(future)):
            self()
            return
        listeners[self] = True
        self._keep(partial(listeners.pop, self, None))
        if future.done():  # Another thread has completed it meanwhile.
            internals.call_listeners(listeners)

    def _keep(self, unsubscribe: Callback) -> None:
        self._unsubscribes.append(unsubscribe)
        if self._callback is None:  # Another thread has ended the watch meanwhile.
            self.cancel()


def _guard_clients(loop: asyncio.AbstractEventLoop) -> None:
    """Make the clients on ``loop`` fail their actors' pending calls when they close.

    Dask cancels a closing client's ordinary futures, but leaves those calls pending.
    """
    for client in internals.clients_on(loop):
        if client not in _guarded:
            _guarded.add(client)
            try:
                attachment_of(client).teardown.callback(_fail_actor_calls, client)
            except GangError:  # The client has closed already.
                _fail_actor_calls(client)


def _fail_actor_calls(client: Client) -> None:
    for future in internals.actor_futures_of(client):
        internals.fail_actor_future(future, GangError(_UNANSWERED))


def _listeners_of(future: Any) -> dict[Callback, bool]:
    """The callbacks that a pending future calls when it is done. Call it on the future's loop."""
    if isinstance(future, (Future, ActorFuture)):
        return internals.listeners_of(future)
    # One done-callback serves all listeners, because concurrent.futures cannot remove any.
    if (listeners := getattr(future, "_dask_gang_listeners", None)) is None:
        listeners = future._dask_gang_listeners = {}
        future.add_done_callback(partial(internals.call_listeners, listeners))
    return listeners
