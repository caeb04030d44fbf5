"""One request, as its owner's client sees it."""

from __future__ import annotations

import asyncio
import logging
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

from distributed import Client

from dask_gang._channel import bridge
from dask_gang._channel.client import Channel
from dask_gang._channel.scope import current_block, current_scope
from dask_gang._channel.stream import to_error
from dask_gang._errors import GangError, LeaseLostError, WaitTimeoutError

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: How long past its timeout a request waits for the scheduler's verdict.
_SCHEDULER_SLACK = 5.0

#: The leases of this process's own gangs, by id.
GANGS: WeakValueDictionary[str, Lease] = WeakValueDictionary()


class Lease:
    """Make it in the caller's context. Its coroutines run on the client's loop.

    The id exists before anything is sent, so `abandon` can end the request at whatever stage it is.
    """

    def __init__(self, client: Client, kind: str) -> None:
        self.client = client
        self.id = f"{kind}-{os.urandom(6).hex()}"
        self.block = current_block.get()
        self.scope = current_scope()
        self.state: Literal["new", "starting", "waiting", "held", "ended"] = "new"
        self.names: tuple[Any, ...] = ()
        self.token: int | None = None
        #: Why it was taken away.
        self.error: Exception | None = None
        #: Whether the owner has been shown `error`.
        self.reported = False
        #: Gets the messages to this lease that are not about the lease itself.
        self.on_message: Callable[[str, dict[str, Any]], None] | None = None
        #: Called if the scheduler has taken the request without granting it at once.
        self.on_queued: Callable[[], None] | None = None
        #: Whether a long wait is worth a line in the log.
        self.logs_wait = True
        #: Whether its owner has been interrupted or has ended.
        self.abandoned = False
        self._channel: Channel | None = None
        self._granted: asyncio.Future[None] | None = None
        self._wanted: asyncio.Event | None = None
        self._on_lost: list[Callable[[Exception], None]] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def held(self) -> bool:
        return self.state == "held" and not self.abandoned

    @property
    def pending(self) -> bool:
        return self.state in ("starting", "waiting") and not self.abandoned

    @property
    def channel(self) -> Channel:
        assert self._channel is not None
        return self._channel

    # From any thread

    def call(self, work: bridge.Work[T]) -> Any:
        """`bridge.call`, which abandons the lease if the caller gets anything but the result."""
        if bridge.is_asynchronous(self.client):
            return self.call_async(work)
        return self.call_sync(work)

    def call_sync(self, work: bridge.Work[T]) -> T:
        try:
            return bridge.call_sync(self.client, work)
        except BaseException:
            self.abandon()
            raise

    async def call_async(self, work: bridge.Work[T]) -> T:
        try:
            return await bridge.call_async(self.client, work)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Withdraw or release it, and abort its work, without waiting."""
        self.abandoned = True
        bridge.soon(self.client, self._abandon)

    def release_sync(self, error: BaseException | None) -> None:
        """Release it. An ``error`` that is leaving its block aborts its work."""
        if self.error is None:
            self.call_sync(lambda: self.release(aborted=error is not None))

    async def release_async(self, error: BaseException | None) -> None:
        if self.error is None:
            await self.call_async(lambda: self.release(aborted=error is not None))

    def raise_if_unheard(self, passing: BaseException | None, in_block: bool) -> None:
        """`raise_if_lost`, unless the owner has dealt with it.

        The block of a lease that was taken away raises in any case.
        """
        taken = in_block and isinstance(self.error, LeaseLostError)
        if taken or not self.reported:
            self.raise_if_lost(passing)

    def raise_if_lost(self, passing: BaseException | None = None) -> None:
        """Raise why it was taken away, if it was. ``passing`` is the error leaving its block.

        That one is likely to follow from the loss, so the loss replaces it, unless it is the
        same news or an interruption.
        """
        if self.error is None:
            return
        self.mark_reported()
        if passing is None or (isinstance(passing, Exception) and not self._is_same(passing)):
            raise type(self.error)(*self.error.args) from passing

    def mark_reported(self) -> None:
        """The owner has seen `error`, and so has the owner of a gang that fell with it."""
        self.reported = self.error is not None
        gang = GANGS.get(self.block.gang or "")
        if gang is not None and gang.error is not None and self._is_same(gang.error):
            gang.mark_reported()

    def _is_same(self, error: BaseException) -> bool:
        return type(error) is type(self.error) and str(error) == str(self.error)

    # On the client's loop

    async def acquire(
        self,
        op: str,
        *,
        timeout: float | None,
        name: str | None = None,
        priority: float = 0,
        ttl: float | None = None,
        **fields: Any,
    ) -> None:
        """Send the request ``op``, and wait until it is granted."""
        loop = asyncio.get_running_loop()
        self._granted = granted = loop.create_future()
        try:
            channel = bridge.open_channel_of(self.client) or await self._connect(timeout)
            self._channel = channel
            _own_stock_locks(channel)
            if self.scope is not None:
                self.scope.on_end(self.abandon)
            if self.abandoned:
                raise GangError("the task that made this request has ended")
            self.state = "waiting"
            channel.listeners[self.id] = self._receive
            if timeout is not None:
                self._set_timer(timeout + _SCHEDULER_SLACK, self._give_up)
            channel.send(
                op,
                id=self.id,
                name=name,
                priority=priority,
                ttl=ttl,
                timeout=timeout,
                parent=self.block.lease,
                gang=self.block.gang,
                worker=self.scope and self.scope.worker.contact_address,
                task=self.scope and self.scope.label,
                tell_queued=self.on_queued is not None,
                **fields,
            )
            await granted
        except BaseException:
            self.abandon()
            raise
        if ttl is not None and self.held:
            self._renew(ttl / 3)

    async def release(self, *, aborted: bool = False) -> None:
        """Give it back. Afterwards `error` says whether it had been taken away."""
        if self.state != "held":
            return
        self.state = "ended"
        try:
            problem = await self.channel.question("release", id=self.id, aborted=aborted)
            self.error = self.error or (problem and to_error(problem))
        except GangError as error:
            self.error = self.error or error
        finally:
            self.finish()

    def on_lost(self, callback: Callable[[Exception], None]) -> None:
        if self.error is None:
            self._on_lost.append(callback)
        else:
            callback(self.error)

    def forget(self, callback: Callable[[Exception], None]) -> None:
        """Undo `on_lost`."""
        with suppress(ValueError):
            self._on_lost.remove(callback)

    async def wanted(self) -> None:
        """Return once another request waits for one of its names, or it has ended.

        Requests of the same client and name do not count.
        """
        if self.state == "held":
            if self._wanted is None or self._wanted.is_set():
                self._wanted = asyncio.Event()
                self.channel.send("watch", id=self.id)
            await self._wanted.wait()

    async def _connect(self, timeout: float | None) -> Channel:
        limit = None if timeout is None else max(timeout, 30)
        try:
            return await asyncio.wait_for(bridge.channel_of(self.client), limit)
        except asyncio.TimeoutError:
            raise WaitTimeoutError("timed out: the scheduler does not answer") from None

    def _receive(self, op: str, fields: dict[str, Any]) -> None:
        if op == "granted":
            self.names, self.token, self.state = fields["names"], fields["token"], "held"
            self._set_timer(None)
            if self._granted is not None and not self._granted.done():
                self._granted.set_result(None)
        elif op in ("ended", "closed"):
            self._lose(to_error(fields["problem"]))
        elif op == "queued":
            if self.on_queued is not None:
                self.on_queued()
        elif op == "slow":
            if self.logs_wait:
                logger.warning("%s", fields["text"])
        elif op == "wanted":
            if self._wanted is not None:
                self._wanted.set()
        elif op == "warning":
            try:
                warnings.warn(fields["text"], UserWarning, stacklevel=1)
            except UserWarning as error:  # The user has turned warnings into errors.
                self._lose(error)
        elif self.on_message is not None:
            self.on_message(op, fields)

    def _lose(self, error: Exception) -> None:
        if self.error is not None:
            return
        self.error = error
        callbacks = self._on_lost
        self._abandon()
        for callback in callbacks:
            callback(error)

    def _abandon(self) -> None:
        if self.state in ("waiting", "held"):
            self.channel.send("release", id=self.id, aborted=True)
        self.finish()

    def finish(self) -> None:
        """Forget it here. The scheduler has ended it, or has been told to."""
        self.state = "ended"
        self._set_timer(None)
        self._on_lost, self.on_message = [], None
        if self._channel is not None:
            self._channel.listeners.pop(self.id, None)
        if self.scope is not None:
            self.scope.forget(self.abandon)
        if self._wanted is not None:
            self._wanted.set()
        if self._granted is not None and not self._granted.done():
            self._granted.set_exception(self.error or GangError("the request was withdrawn"))
            self._granted.exception()  # Its waiter may have left.

    def _set_timer(self, delay: float | None, callback: Any = None, *args: Any) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if delay is not None:
            self._timer = asyncio.get_running_loop().call_later(delay, callback, *args)

    def _give_up(self) -> None:
        self._lose(WaitTimeoutError("timed out: the scheduler does not answer"))

    def _renew(self, interval: float) -> None:
        self.channel.send("renew", id=self.id)
        self._set_timer(interval, self._renew, interval)


def _own_stock_locks(channel: Channel) -> None:
    from dask_gang._locks.stock_client import STOCK_LOCK  # It is built on this module.

    channel.use(STOCK_LOCK)
