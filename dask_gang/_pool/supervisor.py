"""Opens and ends a pool, and keeps its actors up as workers come and go."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from distributed import Client

from dask_gang._channel.client import Channel, channel_of
from dask_gang._channel.messages import Ended, Message, Receiver, handles, to_error
from dask_gang._dask.client import loop_of
from dask_gang._errors import GangError, WorkerLostError, add_note
from dask_gang._hosting.actor import Actor
from dask_gang._hosting.call import Call
from dask_gang._pool import messages
from dask_gang._pool.dispatcher import Dispatcher, Item
from dask_gang._runtime import clients, settings
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Callback, post, start_task
from dask_gang._runtime.scope import block_for, current_scope

logger = logging.getLogger("dask_gang")

#: When this many workers in a row die while the constructor runs, it is taken to be the cause.
_FATAL_BUILDS = 3
#: A pool that still has other actors then builds no new ones for this many seconds.
_BUILD_PAUSE = 60
#: Seconds between two reports to the scheduler.
_REPORT_INTERVAL = 0.1


@dataclass(frozen=True)
class Options:
    name: str
    constructor: Call
    size: int | None
    buffer: int
    retries: int
    gang: str | None
    # These are read on the caller's thread, under its settings.
    worker_timeout: float | None = field(default_factory=settings.POOL_WORKER_TIMEOUT.get)
    adaptive_timeout: float | None = field(default_factory=settings.POOL_ADAPTIVE_TIMEOUT.get)


class Supervisor(Receiver):
    """Any thread may call the public methods. The others run on the client's loop."""

    def __init__(self, client: Client, options: Options) -> None:
        self.options = options
        self.loop = loop_of(client)
        self.dispatcher = Dispatcher(options.buffer, options.retries, self._changed)
        #: Why the pool has stopped. None until then.
        self.error: Exception | None = None
        #: The latest reason for being short of actors.
        self.last_failure: Exception | None = None
        self.on_actors_changed: set[Callback] = set()
        self._id = f"pool-{uuid.uuid4().hex}"
        self._client = client
        #: The task, rank or actor that has made the pool, and with which it ends.
        self._scope = current_scope()
        self._channel: Channel | None = None
        self._starting = True
        self._closing = False
        #: The actors by their workers' addresses, and those whose constructors have returned.
        self._actors: dict[str, Actor] = {}
        self._built: list[Actor] = []
        #: The workers that may get an actor, the best first. The values are the exceptions that
        #: the constructor has raised there, if any.
        self._offered: dict[str, Exception | None] = {}
        #: The members of exclusive gangs, which get neither new actors nor items.
        self._excluded: frozenset[str] = frozenset()
        self._fatal_builds = 0
        self._build_pause: asyncio.TimerHandle | None = None
        self._last_gang = options.gang
        self._change = asyncio.Event()
        self._worker_timeout: asyncio.Task[None] | None = None
        self._reported: Message | None = None
        self._report_is_due = True
        #: It is done once the actors on the present workers are built.
        self.started = clients.start(client, self._start)
        self.started.add_done_callback(self._abort_unless_started)
        if self._scope is not None:
            self._scope.on_end(self.abort)

    def closed(self) -> GangError:
        return GangError(f"{self.options.name} was closed")

    def refusal(self) -> Exception | None:
        """Why the pool takes no more items, or None while it does."""
        return self.closed() if self._closing else self.error

    def add(self, items: Sequence[Item]) -> None:
        posted = post(self.loop, partial(self._add, items, block_for(self._client).gang))
        # A closing client stops the pool and then its loop, maybe before that job has run.
        if not posted or self.error is not None:
            for item in items:
                item.finish(None, self.error or self.closed())

    def withdraw(self, items: Sequence[Item]) -> None:
        """Skip the items that have not started, and drop the results of those that have."""
        if items := [item for item in items if item.call is not None]:
            for item in items:
                item.drop()
            post(self.loop, partial(self._withdraw, items))

    def abort(self) -> None:
        """End the actors without waiting. Unfinished items fail."""
        if self.error is None:
            post(self.loop, partial(self._stop, self.closed()))

    def close(self, wait: bool) -> Future[None]:
        """End the actors, with ``wait`` after the items. Cancelling the future aborts."""
        self._closing = True
        closed: Future[None] = Future()
        closed.add_done_callback(lambda _: self.abort())
        if (
            self.error is not None
            or not post(self.loop, lambda: start_task(self.loop, self._close(wait, closed)))
            or self._client.status in ("closing", "closed")
        ):
            closed._settle()
        return closed

    # The beginning and the end

    def _abort_unless_started(self, started: object) -> None:
        if self.started.cancelled() or self.started.exception():
            self.abort()

    async def _start(self) -> None:
        try:
            channel = await channel_of(self._client)
            if self.error is None:
                self._channel = channel
                channel.listeners[self._id] = self.receive
                name, size, gang = self.options.name, self.options.size, self.options.gang
                await channel.ask(messages.OpenPool(self._id, name, size, gang))
            await self._until(lambda: len(self._built) == len(self._actors))
        except Exception as error:
            self._stop(error)
        if self.error is not None:
            raise self.error
        self._starting = False
        self._update_actors()

    async def _close(self, wait: bool, closed: Future[None]) -> None:
        dispatcher = self.dispatcher
        actors: dict[str, Actor] = {}
        try:
            await self._until(lambda: not (wait and (dispatcher.backlog or dispatcher.in_flight)))
            # They are kept from `_stop`, which would not wait for them to let go of their objects.
            actors, self._actors = self._actors, {}
            self._stop(self.closed())
            await asyncio.gather(*(actor.close() for actor in actors.values()))
        finally:
            for actor in actors.values():
                actor.abandon()
            closed._settle()

    def _stop(self, error: Exception) -> None:
        if self.error is not None:
            return
        self.error = error
        if self._channel is not None:
            self._channel.listeners.pop(self._id, None)
            self._channel.send(messages.ClosePool(self._id))
        if self._build_pause is not None:
            self._build_pause.cancel()
        actors, self._actors, self._built, self._offered = self._actors, {}, [], {}
        self.dispatcher.clear(error)
        for actor in actors.values():
            actor.abandon()
        self._changed()
        if self._scope is not None:
            self._scope.forget(self.abort)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self.error is None and not condition():
            self._change.clear()
            await self._change.wait()

    # Items

    def _add(self, items: Sequence[Item], gang: str | None) -> None:
        if gang is not None and gang != self._last_gang:
            self._last_gang = gang
            used = messages.PoolUsedInGang(self._id, gang)
            self.started.add_done_callback(lambda _: self._send(used))
        self.dispatcher.add(items)
        if self.error is not None:
            self.dispatcher.fail_backlog(self.error)
        self.dispatcher.dispatch()

    def _send(self, message: Message) -> None:
        if self._channel is not None and self.error is None:
            self._channel.send(message)

    def _withdraw(self, items: Sequence[Item]) -> None:
        self.dispatcher.withdraw(items)
        self.dispatcher.dispatch()

    def _changed(self) -> None:
        self._change.set()
        if self._worker_timeout is not None or not self._actors:
            self._check_for_actors()
        if self._report_is_due:
            self._report()

    def _report(self) -> None:
        """Tell the scheduler what has changed, at most once in each interval."""
        building = len(self._actors) - len(self._built)
        backlog, in_flight = len(self.dispatcher.backlog), self.dispatcher.in_flight
        state = messages.PoolState(self._id, list(self._actors), building, backlog, in_flight)
        self._report_is_due = True
        if state != self._reported and self._channel is not None and self.error is None:
            self._reported, self._report_is_due = state, False
            self._channel.send(state)
            self.loop.call_later(_REPORT_INTERVAL, self._report)

    # Actors

    @handles(Ended)
    def _ended(self, message: Ended) -> None:
        self._stop(to_error(message.problem))

    @handles(messages.PoolWorkers)
    def _take_offer(self, offer: messages.PoolWorkers) -> None:
        if offer.unfit:
            self.last_failure = GangError(offer.unfit)
        self._offered = {address: self._offered.get(address) for address in offer.addresses}
        self._excluded = frozenset(offer.excluded)
        self._update_actors()

    def _update_actors(self) -> None:
        """Build the actors that are missing, and give items to those that may have some."""
        options, channel = self.options, self._channel
        assert channel is not None
        for address, failure in self._offered.items():
            if self._build_pause or channel.problem or len(self._actors) == options.size:
                break
            if address not in self._actors and failure is None:
                actor = Actor(channel, address, f"an actor of {options.name}", options.gang)
                self._actors[address] = actor
                actor.on_lost(partial(self._lost, actor))
                actor.send(options.constructor, partial(self._constructed, actor))
        # No item is sent during the start, since a failing constructor still fails the whole pool.
        for actor in self._built:
            suspended = self._starting or actor.address in self._excluded
            self.dispatcher.balancer.suspend(actor, suspended)
        self.dispatcher.dispatch()
        for callback in self.on_actors_changed.copy():
            callback()

    def _constructed(self, actor: Actor, value: None, error: Exception | None) -> None:
        name, address = self.options.name, actor.address
        if self._actors.get(address) is not actor:
            return
        if error is None:
            self._fatal_builds = 0
            self._built.append(actor)
            self.dispatcher.balancer.add(actor)
        else:
            add_note(error, f"Raised by the constructor of {name} on worker {address}.")
            self._actors.pop(address).abandon()
            self.last_failure = error
            if address in self._offered:
                self._offered[address] = error
            if self._starting:
                self._stop(error)
            else:
                logger.warning("%s goes without worker %s", name, address, exc_info=error)
        self._update_actors()

    def _lost(self, actor: Actor, error: Exception) -> None:
        if self._actors.get(actor.address) is not actor:
            return
        if not isinstance(error, WorkerLostError) or self.options.gang is not None:
            self._stop(error)
            return
        del self._actors[actor.address]
        self._offered.pop(actor.address, None)
        self.last_failure = error
        if actor in self._built:
            self._built.remove(actor)
            self.dispatcher.remove_actor(actor, error, actor.delivered)
        elif actor.delivered:
            self._lost_in_constructor(error)
        self._update_actors()

    def _lost_in_constructor(self, cause: Exception) -> None:
        self._fatal_builds += 1
        error = self.last_failure = WorkerLostError(f"{cause}, while the constructor ran")
        if self._fatal_builds < _FATAL_BUILDS and (self._actors or not self._starting):
            return
        if not self._built:
            self._stop(error)
        elif self._build_pause is None:
            logger.warning("%s. New actors must wait for %d s", error, _BUILD_PAUSE)
            self._build_pause = self.loop.call_later(_BUILD_PAUSE, self._resume_building)

    def _resume_building(self) -> None:
        self._build_pause = None
        self._update_actors()

    def _check_for_actors(self) -> None:
        """Keep items from waiting for ever in a pool that has no actors."""
        empty = not self._actors and not self._starting
        failures = [error for error in self._offered.values() if error is not None]
        if empty and failures and len(failures) == len(self._offered):
            self.dispatcher.fail_backlog(failures[-1])
        if empty and self.dispatcher.backlog and not self._excluded:
            if self._worker_timeout is None:
                self._worker_timeout = start_task(self.loop, self._time_out_backlog())
        elif self._worker_timeout is not None:
            self._worker_timeout.cancel()
            self._worker_timeout = None

    async def _time_out_backlog(self) -> None:
        setting, waited = "worker-timeout", self.options.worker_timeout
        if waited is None or self._channel is None:
            return
        await asyncio.sleep(waited)
        if await self._channel.ask(messages.IsAdaptive()):
            if self.options.adaptive_timeout is None:
                return
            await asyncio.sleep(self.options.adaptive_timeout - waited)
            setting, waited = "adaptive-timeout", max(waited, self.options.adaptive_timeout)
        cause = self.last_failure
        error = WorkerLostError(
            f"{self.options.name} has no actors, and no worker that it can use joined within "
            f"{waited:g} s (gang.pool.{setting}){f'. Before that: {cause}' if cause else ''}"
        )
        error.__cause__ = cause
        self._worker_timeout = None
        self.dispatcher.fail_backlog(error)
        self._changed()
