"""One lease, as its owner's client sees it."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

from distributed import Client

from dask_gang._channel.client import Channel, channel_of, no_answer, open_channel_of
from dask_gang._channel.messages import Ended, Message, Receiver, handles, to_error
from dask_gang._dask.client import address_of
from dask_gang._errors import GangError, LeaseLostError, WaitTimeoutError
from dask_gang._leases import messages, own_gangs
from dask_gang._leases.allocator import Name
from dask_gang._runtime import clients
from dask_gang._runtime.future import Work
from dask_gang._runtime.loops import Callback, run_logged
from dask_gang._runtime.scope import block_for, current_scope
from dask_gang._values import payload

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: For how many seconds past its timeout a request waits for the scheduler's answer.
_SCHEDULER_SLACK = 5.0

#: The leases of this process's own gangs, by id.
GANGS: WeakValueDictionary[str, ClientLease] = WeakValueDictionary()


class ClientLease(Receiver):
    """The owner's end of one lease. Its coroutines run on the client's event loop.

    Construct it in the caller's context, from which it takes the enclosing block and scope.

    The id exists before anything is sent, so `abandon` can end the request at any stage. A kind of
    lease that gets messages of its own is a subclass.
    """

    def __init__(self, client: Client, kind: str) -> None:
        self.client = client
        self.id = f"{kind}-{os.urandom(6).hex()}"
        self.block = block_for(client)
        self.scope = current_scope()
        self.state: Literal["new", "starting", "waiting", "held", "ended"] = "new"
        self.names: tuple[Name, ...] = ()
        self.token: int | None = None
        self.threads: int | None = None
        self.time_limit: float | None = None
        #: Whether the scheduler has said that `time_limit` is about to end.
        self.out_of_time = False
        #: When the first of its workers reaches the end of its lifetime, by `time.monotonic`.
        self.workers_end = math.inf
        #: Whether the owner asks again after a preemption, and the place in the queue that it
        #: keeps.
        self.requeues = False
        self.place: int | None = None
        #: Why the lease was taken away, and whether the owner has been shown that error.
        self.error: Exception | None = None
        self.reported = False
        #: Called if the scheduler queues the request instead of granting it at once.
        self.on_queued: Callback | None = None
        #: Whether a long wait is worth a line in the log.
        self.logs_wait = True
        #: Whether the owner has been interrupted or has ended.
        self.abandoned = False
        self._channel: Channel | None = None
        self._granted: asyncio.Future[None] | None = None
        self._wanted: asyncio.Future[None] | None = None
        self._on_lost: dict[Callable[[Exception], object], None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._preparing: asyncio.Task[None] | None = None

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

    def call(self, work: Work[T]) -> Any:
        """Like `clients.call`, but abandon the lease on any error, interruption or cancellation."""
        asynchronous = clients.is_asynchronous(self.client)
        return self.call_async(work) if asynchronous else self.call_sync(work)

    def call_sync(self, work: Work[T]) -> T:
        try:
            return clients.call_sync(self.client, work)
        except BaseException:
            self.abandon()
            raise

    async def call_async(self, work: Work[T]) -> T:
        try:
            return await clients.call_async(self.client, work)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Withdraw the request or release the lease, and abort its work, without waiting."""
        self.abandoned = True
        clients.soon(self.client, self._abandon)

    def give_back_sync(self, passing: BaseException | None, in_block: bool = False) -> None:
        """Release the lease, and then call `raise_if_unheard`.

        ``passing`` is the exception that is leaving the owner's block, if any. With one, the
        lease's work is aborted.
        """
        if self.error is None:
            self.call_sync(partial(self._release_after, passing))
        self.raise_if_unheard(passing, in_block)

    async def give_back_async(self, passing: BaseException | None, in_block: bool = False) -> None:
        if self.error is None:
            await self.call_async(partial(self._release_after, passing))
        self.raise_if_unheard(passing, in_block)

    def raise_if_unheard(self, passing: BaseException | None, in_block: bool) -> None:
        """Call `raise_if_lost`, unless the owner has already been shown the error.

        At the end of a ``with`` block (``in_block``), a `LeaseLostError` is raised even then.
        """
        if not self.reported or (in_block and isinstance(self.error, LeaseLostError)):
            self.raise_if_lost(passing)

    def raise_if_lost(self, passing: BaseException | None = None) -> None:
        """Raise `error` if the lease was taken away.

        ``passing`` is the exception that is leaving the owner's block. The loss has probably caused
        it, so `error` replaces it, unless it is the same error or an interruption.
        """
        if self.error is None:
            return
        self.mark_reported()
        if passing is None or (isinstance(passing, Exception) and not self._is_same(passing)):
            raise type(self.error)(*self.error.args) from passing

    def mark_reported(self) -> None:
        """Note that the owner has seen `error`, also on an outer gang that has the same error."""
        self.reported = self.error is not None
        gang = GANGS.get(self.block.gang or "")
        if gang is not None and gang.error is not None and self._is_same(gang.error):
            gang.mark_reported()

    def _is_same(self, error: BaseException) -> bool:
        return type(error) is type(self.error) and str(error) == str(self.error)

    # On the client's loop

    async def acquire(
        self,
        request: messages.Acquire,
        patches: AbstractContextManager[None] | None = None,
        inputs: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Send a request and wait for the grant. ``patches`` last as long as the channel.

        If the request has ``pending`` futures, ``inputs()`` waits for them or raises their error.
        """
        self._granted = granted = asyncio.get_running_loop().create_future()
        try:
            self._channel = open_channel_of(self.client) or await self._connect(request.timeout)
            if patches is not None:
                self._channel.use(patches)
            if (scope := self.scope) is not None:
                scope.on_end(self.abandon)
                request.worker, request.task = scope.worker.contact_address, scope.label
                request.may_be_foreign = address_of(self.client) != scope.worker.scheduler.address
            if self.abandoned:
                raise GangError("the task that made this request has ended")
            self.state = "waiting"
            self._channel.listeners[self.id] = self.receive
            self._expect_answer(request.timeout)
            request.id, request.parent, request.gang = self.id, self.block.lease, self.block.gang
            request.requeues, request.place = self.requeues, self.place
            request.tell_queued = self.on_queued is not None or bool(own_gangs.OWN_GANGS)
            self._channel.send(request)
            if request.pending and inputs is not None:
                self._preparing = asyncio.create_task(self._prepare(inputs))
            await granted
        except BaseException:
            self.abandon()
            raise
        if request.ttl is not None and self.held:
            self._renew(request.ttl / 3)

    async def release(self, *, aborted: bool = False, cause: BaseException | None = None) -> None:
        """Release the lease, maybe for the error ``cause``. If it was lost first, set `error`."""
        if self.state != "held":
            return
        self.state = "ended"
        try:
            if problem := await self.channel.ask(messages.Release(self.id, aborted, _text(cause))):
                self.error = self.error or to_error(problem)
        except GangError as error:
            self.error = self.error or error
        finally:
            self.finish()

    def on_lost(self, callback: Callable[[Exception], object]) -> None:
        if self.error is None:
            self._on_lost[callback] = None
        else:
            callback(self.error)

    async def while_held(self, work: Coroutine[Any, Any, T]) -> T:
        """Await ``work``. If the lease is taken away first, cancel it and raise the reason."""
        task = asyncio.ensure_future(work)
        self.on_lost(stop := lambda error: task.cancel())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._on_lost.pop(stop, None)
        self.raise_if_lost(None if task.cancelled() else task.exception())
        return task.result()

    def wanted(self) -> asyncio.Future[None]:
        """A future that is done once another request waits for the lease's names, or it ends.

        Requests of the same client and name do not count. A leaving member does, and so does the
        notice of the time limit.
        """
        if self._wanted is None or self._wanted.done():
            self._wanted = asyncio.get_running_loop().create_future()
            if self.state == "held":
                self.channel.send(messages.WatchWanted(self.id))
            else:
                self._stop_watching()
        return self._wanted

    async def restart_limit(self) -> None:
        """Start the time limit anew. By the return, any notice of the old one is withdrawn."""
        if self.time_limit is not None and self.held:
            await self.channel.ask(messages.RestartLimit(self.id))

    def finish(self) -> None:
        """Clean up on the client. The scheduler has ended the lease, or has been told to."""
        self.state = "ended"
        self._set_timer(None)
        self._on_lost = {}
        if self._preparing is not None:
            self._preparing.cancel()
        own_gangs.OWN_GANGS.pop(self.id, None)
        if self._channel is not None:
            self._channel.listeners.pop(self.id, None)
        if self.scope is not None:
            self.scope.forget(self.abandon)
        self._stop_watching()
        if self._granted is not None and not self._granted.done():
            self._granted.set_exception(self.error or GangError("the request was withdrawn"))
            # Mark the exception as retrieved, or asyncio logs it if nobody waits any more.
            self._granted.exception()

    async def _release_after(self, passing: BaseException | None) -> None:
        await self.release(aborted=passing is not None, cause=passing)

    async def _prepare(self, inputs: Callable[[], Awaitable[None]]) -> None:
        try:
            await inputs()
        except Exception as error:
            self._lose(error)
        else:
            self.channel.send(messages.Ready(self.id))

    async def _connect(self, timeout: float | None) -> Channel:
        try:
            return await channel_of(
                self.client, None if timeout is None else timeout + _SCHEDULER_SLACK
            )
        except WaitTimeoutError as error:
            self._log_giving_up(error)
            raise

    def _expect_answer(self, timeout: float | None) -> None:
        """Give up shortly after ``timeout``. The scheduler enforces it, but may have frozen."""
        if timeout is not None:
            self._set_timer(limit := timeout + _SCHEDULER_SLACK, partial(self._give_up, limit))

    def _give_up(self, waited: float) -> None:
        self._log_giving_up(error := no_answer(self.client, waited))
        self._lose(error)

    def _log_giving_up(self, error: WaitTimeoutError) -> None:
        # Without this line a lock would just return False, as if somebody else held it.
        logger.warning("%s %s", self.id, error)

    def _lose(self, error: Exception) -> None:
        if self.error is None:
            self.error, callbacks = error, self._on_lost
            self._abandon()
            for callback in callbacks:
                run_logged(partial(callback, error))

    def _abandon(self) -> None:
        if self.state in ("waiting", "held"):
            self.channel.send(self._withdrawal(_text(self.error)))
        self.finish()

    def _withdrawal(self, failure: str | None) -> Message:
        return messages.Release(self.id, True, failure)

    def _stop_watching(self) -> None:
        if self._wanted is not None and not self._wanted.done():
            self._wanted.set_result(None)

    def _set_timer(self, delay: float | None, callback: Callback | None = None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if delay is not None and callback is not None:
            self._timer = asyncio.get_running_loop().call_later(delay, callback)

    def _renew(self, interval: float) -> None:
        self.channel.send(messages.Renew(self.id))
        self._set_timer(interval, partial(self._renew, interval))

    @handles(messages.LeaseGranted)
    def _on_granted(self, message: messages.LeaseGranted) -> None:
        self.names, self.token, self.state = tuple(message.names), message.token, "held"
        self.threads, self.place = message.threads, message.place
        self.time_limit = message.time_limit
        if message.time_left is not None:
            self.workers_end = time.monotonic() + message.time_left
        self._set_timer(None)
        if self._granted is not None and not self._granted.done():
            self._granted.set_result(None)

    @handles(Ended)
    def _on_ended(self, message: Ended) -> None:
        self._lose(to_error(message.problem))

    @handles(messages.Queued)
    def _on_queued(self, message: messages.Queued) -> None:
        if self.on_queued is not None:
            self.on_queued()
        if own_gangs.suspects(self):
            self.channel.ask(messages.InTheWay(self.id)).add_done_callback(self._on_in_the_way)

    def _on_in_the_way(self, answer: asyncio.Future[Sequence[str]]) -> None:
        if answer.exception() is None:
            own_gangs.warn(self, answer.result())

    @handles(messages.Wanted)
    def _on_wanted(self, message: messages.Wanted) -> None:
        self._stop_watching()

    @handles(messages.OutOfTime)
    def _on_out_of_time(self, message: messages.OutOfTime) -> None:
        self.out_of_time = message.is_out
        if message.is_out:
            self._stop_watching()

    @handles(messages.SlowWait)
    def _on_slow_wait(self, message: messages.SlowWait) -> None:
        if self.logs_wait:
            page = self.channel.page()
            logger.warning("%s%s", message.text, f". See {page}" if page else "")

    @handles(messages.Warn)
    def _on_warn(self, message: messages.Warn) -> None:
        try:
            warnings.warn(message.text, UserWarning, stacklevel=1)
        except UserWarning as error:  # The user has turned warnings into errors.
            self._lose(error)


def _text(error: BaseException | None) -> str | None:
    return None if error is None else payload.describe_error(error)[:1000].removesuffix(": ")
