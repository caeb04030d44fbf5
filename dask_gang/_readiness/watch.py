"""Subscribes to futures of every kind, without a thread or an asyncio task for any of them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from distributed import Future
from distributed.actor import ActorFuture

from dask_gang._channel import bridge
from dask_gang._dask.futures import cancel_if_client_closes, event_of, loop_of_future
from dask_gang._errors import GangError
from dask_gang._readiness import orphans
from dask_gang._readiness.nests import futures_in
from dask_gang._readiness.runners import post

T = TypeVar("T")
Callback = Callable[[], object]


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
    signal: bridge.Future[None] = bridge.Future()

    def wake() -> None:
        with suppress(concurrent.futures.InvalidStateError):
            signal.set_result(None)

    watch = Watch(futures_in(x), wake)
    try:
        if not signal.done():
            await signal
    finally:
        watch.cancel()
    return x


class Watch:
    """Calls ``callback()`` once, when all ``futures`` are done at the same time.

    The futures keep the watch alive, and it them. The callback must be quick and take no lock
    that others hold for long: it runs here or wherever the last future is completed.
    """

    __slots__ = ("_callback", "_futures", "_left", "_stops")

    def __init__(self, futures: list[Any], callback: Callback) -> None:
        self._futures = futures
        self._callback: Callback | None = callback
        self._stops: list[Callback] = []
        try:
            self._await([future for future in futures if not future.done()])
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._callback = None
        self._futures = []
        stops, self._stops = self._stops, []
        for stop in stops:
            stop()

    def _await(self, pending: list[Any]) -> None:
        if not pending:
            callback, self._callback = self._callback, None
            self._futures, self._stops = [], []
            if callback is not None:
                callback()
            return
        self._left = itertools.count(len(pending) - 1, -1)
        for future in pending:
            stop = _subscribe(future, self)
            self._stops.append(stop)
            if self._callback is None:
                stop()
                self._stops = []
                return

    def __call__(self) -> None:
        """One of the futures is done."""
        if next(self._left) == 0:
            # Only Dask's futures go back, when a result is lost or a task is retried.
            self._await([f for f in self._futures if isinstance(f, Future) and not f.done()])


class _Subscription:
    """One callback among the listeners of one future. Calling it unsubscribes."""

    __slots__ = ("callback", "listeners")

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback
        self.listeners: dict[_Subscription, None] | None = None

    def join(self, listeners: dict[_Subscription, None]) -> None:
        self.listeners = listeners
        listeners[self] = None
        if self.callback is None:
            self()

    def __call__(self) -> None:
        self.callback = None
        if self.listeners is not None:
            self.listeners.pop(self, None)


def _tell(listeners: dict[_Subscription, None], *_: object) -> None:
    """Call each listener once, in order, even if several threads do this at the same time."""
    for subscription in listeners.copy():
        if listeners.pop(subscription, True) is None and (callback := subscription.callback):
            subscription.callback = None
            callback()


def _subscribe(future: Any, callback: Callback) -> Callback:
    """Call ``callback()`` once when ``future`` is done. Return a function that unsubscribes."""
    subscription = _Subscription(callback)
    if isinstance(future, Future):
        if cancel_if_client_closes(future):
            callback()
            return subscription
        loop, listen = loop_of_future(future), _listen_to_dask
    elif isinstance(future, ActorFuture):
        loop, listen = loop_of_future(future), _listen_to_dask
        orphans.guard(future)
    elif isinstance(future, asyncio.Future):
        loop, listen = future.get_loop(), _listen_to_standard
    elif isinstance(future, concurrent.futures.Future) and not hasattr(future, "_when_done"):
        _listen_to_standard(future, subscription)
        return subscription
    else:
        stop: Callback = future._when_done(callback)
        return stop
    if not post(loop, partial(listen, future, subscription)):
        if not future.done():
            raise GangError(f"{future!r} will never be done: its event loop has closed")
        callback()
    return subscription


class _Listeners(dict[_Subscription, None]):
    """Unlike a plain dict, it can be referred to weakly."""


#: For standard and asyncio futures. Each value is kept alive by its future's done-callback.
_listeners: weakref.WeakKeyDictionary[Any, weakref.ref[_Listeners]] = weakref.WeakKeyDictionary()


def _listen_to_standard(future: Any, subscription: _Subscription) -> None:
    # One done-callback serves all listeners, because concurrent.futures cannot remove any.
    known = _listeners.get(future)
    if known is not None and (listeners := known()) is not None:
        subscription.join(listeners)
        if future.done():
            _tell(listeners)
    else:
        listeners = _Listeners()
        _listeners[future] = weakref.ref(listeners)
        subscription.join(listeners)
        future.add_done_callback(partial(_tell, listeners))


class _SetAndTell(dict[_Subscription, None]):
    """The listeners of a Dask future, which stand in for the ``set`` of its event until then.

    A task that waited for the event would need further turns of the loop, which a closing client
    does not promise.
    """

    __slots__ = ("event",)
    event: asyncio.Event

    def __call__(self) -> None:
        del self.event.set
        self.event.set()
        _tell(self)


def _listen_to_dask(future: Any, subscription: _Subscription) -> None:
    event: Any = event_of(future)
    if event.is_set():
        listeners: dict[_Subscription, None] = {}
        subscription.join(listeners)
        _tell(listeners)
        return
    if not isinstance(event.set, _SetAndTell):
        event.set = _SetAndTell()
        event.set.event = event
    subscription.join(event.set)
