"""Opens and ends a pool, and keeps its actors up as workers come and go."""

from __future__ import annotations

import asyncio
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from distributed import Client

from dask_gang._channel.client import Channel, channel_of
from dask_gang._channel.messages import Ended, Message, Receiver, handles, to_error
from dask_gang._dask.client import loop_of
from dask_gang._errors import GangError, RankExitError, WaitTimeoutError, WorkerLostError, add_note
from dask_gang._hosting.actor import Actor
from dask_gang._hosting.messages import Manner
from dask_gang._pool import messages
from dask_gang._pool.broadcasts import Broadcast, Broadcasts, Step
from dask_gang._pool.dispatcher import Dispatcher, Item
from dask_gang._pool.options import Options
from dask_gang._runtime import clients
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Batcher, Callback, post, start_task
from dask_gang._runtime.scope import block_for, current_scope

logger = logging.getLogger("dask_gang")

#: When this many workers in a row die while the constructor runs, the constructor is taken to be
#: the cause.
_FATAL_BUILDS = 3
#: A pool that still has other actors then builds no new ones for this many seconds.
_BUILD_PAUSE = 60
#: Seconds between two reports to the scheduler.
_REPORT_INTERVAL = 0.1


class Supervisor(Receiver):
    """The client's side of one pool.

    Any thread may call the public methods. The others run on the client's loop.
    """

    def __init__(self, client: Client, options: Options) -> None:
        clients.require_pickle(client, f"the results of {options.name}")
        self.options = options
        self.loop = loop_of(client)
        broadcasts = self._broadcasts = Broadcasts(self._broadcast_ended)
        self.dispatcher = Dispatcher(
            options.buffer,
            options.retries,
            self._changed,
            options.concurrency,
            lambda: broadcasts.standing,
        )
        #: Why the pool has stopped. None until then.
        self.error: Exception | None = None
        #: The latest reason why the pool is short of actors.
        self.last_failure: Exception | None = None
        self.on_actors_changed: set[Callback] = set()
        self._id = f"pool-{uuid.uuid4().hex}"
        self._client = client
        #: The task, rank or actor that has made the pool, and with which it ends.
        self._scope = current_scope()
        self._channel: Channel | None = None
        self._starting = True
        self._closing = False
        #: The actors with their indexes, and those that are ready for items.
        self._actors: dict[Actor, int] = {}
        self._built: list[Actor] = []
        #: The broadcasts that wait for the first actors.
        self._early: list[Broadcast] = []
        #: The workers that may get an actor, the best first. The values are the exceptions that
        #: the constructor or a replay has raised there, if any.
        self._offered: dict[str, Exception | None] = {}
        #: For each worker on which the replay of a broadcast has raised, the broadcast's method.
        self._failed_replays: dict[str, str] = {}
        #: The members of exclusive gangs, which get neither new actors nor items.
        self._excluded: frozenset[str] = frozenset()
        self._fatal_builds = 0
        self._last_fatal_worker: str | None = None
        self._build_pause: asyncio.TimerHandle | None = None
        self._last_gang = options.gang
        self._change = asyncio.Event()
        self._worker_timeout: asyncio.Task[None] | None = None
        self._reported: Message | None = None
        self._reports = Batcher(self.loop, self._report, _REPORT_INTERVAL)
        #: This future is done once the actors on the present workers are built.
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
        # A closing client stops the pool and then its loop, maybe before `_add` has run.
        if not posted or self.error is not None:
            for item in items:
                item.finish(None, self.error or self.closed())

    def broadcast(self, broadcast: Broadcast) -> None:
        if not post(self.loop, partial(self._broadcast, broadcast)) or self.error is not None:
            broadcast.reply(None, self.error or self.closed())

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
        """End the actors: with ``wait``, after their items. Cancelling the future calls `abort`."""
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
                await channel.ask(self._opening())
            await self._until(lambda: len(self._built) == len(self._actors))
        except Exception as error:
            self._stop(error)
        if self.error is not None:
            raise self.error
        self._starting = False
        while self._early:
            self._broadcast(self._early.pop(0))
        self._update_actors()

    def _opening(self) -> messages.OpenPool:
        options = self.options
        need = "timeout" if options.timeout else "env" if options.env else None
        return messages.OpenPool(
            self._id,
            options.name,
            options.size,
            options.gang,
            options.per_worker,
            options.workers,
            options.resources,
            need if options.isolation is None else None,
        )

    async def _close(self, wait: bool, closed: Future[None]) -> None:
        actors: dict[Actor, int] = {}
        errors: list[Exception | None] = []
        try:
            await self._until(lambda: not (wait and self._has_work()))
            if wait and self.options.close_actors:
                errors = await asyncio.gather(*(actor.close_object() for actor in self._built))
            # The actors are hidden from `_stop`, which would abandon them without waiting until
            # they have released their objects.
            actors, self._actors = self._actors, {}
            self._stop(self.closed())
            await asyncio.gather(*(actor.close() for actor in actors))
        finally:
            for actor in actors:
                actor.abandon()
            closed._settle(error=next(filter(None, errors), None))

    def _has_work(self) -> bool:
        broadcasts = self._early or self._broadcasts.pending
        return bool(broadcasts or self.dispatcher.backlog or self.dispatcher.in_flight)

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
        self._broadcasts.clear(error)
        while self._early:
            self._early.pop().reply(None, error)
        for actor in actors:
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

    def _broadcast(self, broadcast: Broadcast) -> None:
        if self.error is not None:
            broadcast.reply(None, self.error)
        elif self._starting:
            self._early.append(broadcast)
        else:
            self._broadcasts.start(broadcast, self._actors)
            self._changed()

    def _broadcast_ended(self, broadcast: Broadcast, error: Exception | None) -> None:
        method = broadcast.method
        if broadcast.replay and error is not None:
            # The failure is logged, because the caller need not wait for the broadcast's future,
            # and there may be no later item to show it.
            name = self.options.name
            logger.warning("The broadcast of %s() to %s has failed", method, name, exc_info=error)
        elif broadcast.replay:
            for address in [a for a, failed in self._failed_replays.items() if failed == method]:
                del self._failed_replays[address]
                self._offered.pop(address, None)
                self._send(messages.AskForWorkers(self._id))
        if error is not None and self.dispatcher.backlog:
            # The dispatch fails the items that depend on this broadcast.
            post(self.loop, self.dispatcher.dispatch)
        self._changed()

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
        self._reports.poke()

    def _report(self) -> bool:
        """Tell the scheduler what has changed, and return whether anything has."""
        building = len(self._actors) - len(self._built)
        backlog, in_flight = len(self.dispatcher.backlog), self.dispatcher.in_flight
        in_flight += sum(len(broadcast.unanswered) for broadcast in self._broadcasts.pending)
        addresses = [actor.address for actor in self._actors]
        state = messages.PoolState(self._id, addresses, building, backlog, in_flight)
        if state == self._reported or self._channel is None or self.error is not None:
            return False
        self._reported = state
        self._channel.send(state)
        return True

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
        present = Counter(actor.address for actor in self._actors)
        # A new actor takes the index of a lost one, and with that its seed or shard.
        indexes = itertools.filterfalse(set(self._actors.values()).__contains__, itertools.count())
        for level, address in itertools.product(range(options.per_worker), self._offered):
            if self._build_pause or channel.problem or len(self._actors) == options.size:
                break
            if present[address] == level and self._offered[address] is None:
                present[address] += 1
                self._build(channel, address, next(indexes))
        self._broadcasts.end_finished()
        # No item is sent during the start, since a failing constructor still fails the whole pool.
        for actor in self._built:
            suspended = self._starting or actor.address in self._excluded
            self.dispatcher.balancer.suspend(actor, suspended)
        self.dispatcher.dispatch()
        for callback in self.on_actors_changed.copy():
            callback()

    def _build(self, channel: Channel, address: str, index: int) -> None:
        options = self.options
        label = f"an actor of {options.name}"
        manner = Manner(index, options.concurrency, options.timeout, options.close_actors)
        code = None if options.code is None else (options.code, self._id)
        surroundings = options.gang, options.isolation, options.env
        actor = Actor(channel, address, label, *surroundings, manner, code)
        self._actors[actor] = index
        actor.on_lost(partial(self._lost, actor))
        constructed = partial(self._constructed, actor)
        self._broadcasts.catch_up(actor, index, options.constructor, constructed)

    def _constructed(self, actor: Actor, step: Step, error: Exception | None) -> None:
        name, address = self.options.name, actor.address
        if actor not in self._actors:
            return
        if error is None:
            self._fatal_builds = 0
            start_task(self.loop, self._connect(actor))
            return
        add_note(error, f"Raised by {step} of {name} on worker {address}.")
        del self._actors[actor]
        self._broadcasts.remove_actor(actor, error, is_cause=False)
        actor.abandon()
        self.last_failure = error
        if address in self._offered:
            self._offered[address] = error
            if step.method is not None:
                self._failed_replays[address] = step.method
        if self._starting:
            self._stop(error)
        else:
            logger.warning("%s goes without worker %s", name, address, exc_info=error)
        self._update_actors()

    async def _connect(self, actor: Actor) -> None:
        await actor.connect()
        if actor in self._actors:
            self._built.append(actor)
            self.dispatcher.balancer.add(actor)
            self._update_actors()

    def _lost(self, actor: Actor, error: Exception) -> None:
        if actor not in self._actors:
            return
        only_the_process = isinstance(error, RankExitError | WaitTimeoutError)
        if not only_the_process:
            if not isinstance(error, WorkerLostError) or self.options.gang is not None:
                self._stop(error)
                return
            self._offered.pop(actor.address, None)
            self._send(messages.AskForWorkers(self._id))
        del self._actors[actor]
        self.last_failure = error
        # The death of one worker counts once, however many actors were being built there.
        is_news = bool(actor.delivered) and actor.address != self._last_fatal_worker
        step = self._broadcasts.remove_actor(actor, error, only_the_process or is_news)
        if actor in self._built:
            self._built.remove(actor)
            self.dispatcher.remove_actor(actor, error, self._suspects(actor, error))
        elif step is not None:
            self._last_fatal_worker = actor.address
            self._lost_in(step, error)
        self._update_actors()

    def _suspects(self, actor: Actor, error: Exception) -> int:
        """How many items of a lost actor use up a retry."""
        # Items beside a call that timed out are not to blame, and normally use up no retry. But
        # with retries=0 no item may run twice, so all that may have started count.
        may_have_started = isinstance(error, WaitTimeoutError) and self.options.concurrency > 1
        return (
            actor.unanswered if may_have_started and not self.options.retries else actor.delivered
        )

    def _lost_in(self, step: Step, cause: Exception) -> None:
        self._fatal_builds += 1
        error: Exception = WorkerLostError(f"{cause}, while {step} ran")
        if not isinstance(cause, WorkerLostError):
            add_note(error := cause, f"This ended {step} of {self.options.name}.")
        self.last_failure = error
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
