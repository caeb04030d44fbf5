"""Deals a pool's items out to its actors, and retries those of actors that die."""

from __future__ import annotations

import asyncio
import concurrent.futures
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from distributed import Client

from dask_gang._actors.calls import Call
from dask_gang._actors.client import Actor, Reply
from dask_gang._channel import bridge
from dask_gang._channel.client import Channel
from dask_gang._channel.scope import current_block
from dask_gang._channel.stream import to_error
from dask_gang._dask.client import loop_of
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._pool.crew import Crew, Options
from dask_gang._readiness.callbacks import start_task
from dask_gang._readiness.runners import post
from dask_gang._text import plural

#: Seconds between two reports to the scheduler.
_REPORT_INTERVAL = 0.1


def settle(future: concurrent.futures.Future[Any], value: Any, error: Exception | None) -> None:
    """Complete a future, unless it is complete or cancelled."""
    try:
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
    except concurrent.futures.InvalidStateError:
        pass


class Item:
    """One call of a method. ``reply`` must ignore all but its first call."""

    __slots__ = ("__weakref__", "actor", "call", "losses", "number", "reply", "withdrawn")

    def __init__(self, call: Call, reply: Reply) -> None:
        self.call = call
        self.reply = reply
        self.withdrawn = False
        #: How many actors have died with it in flight.
        self.losses = 0
        self.actor: Actor | None = None
        self.number = 0


class Dispatcher:
    """Any thread may call the public functions. The rest runs on the client's loop."""

    def __init__(self, client: Client, options: Options) -> None:
        self.id = f"pool-{uuid.uuid4().hex}"
        self.loop = loop_of(client)
        self.options = options
        #: Why it has stopped. None until then.
        self.error: Exception | None = None
        self.crew = Crew(options, self._crew_changed, self._stop)
        self.backlog: OrderedDict[Item, None] = OrderedDict()
        self.in_flight: set[Item] = set()
        #: Called, and forgotten, when the number of actors changes.
        self.on_growth: set[Callable[[], object]] = set()
        self.on_stop: Callable[[], object] | None = None
        self._client = client
        self._returned: list[Item] = []
        self._channel: Channel | None = None
        #: The latest gang in whose block items were submitted, and those yet to be announced.
        self._visited = options.gang
        self._visits: list[str] = []
        self._closing = False
        self._changed = asyncio.Event()
        self._vigil: asyncio.Task[None] | None = None
        self._reported: tuple[Any, ...] | None = None
        self._reporting = False

    def closed(self) -> GangError:
        return GangError(f"{self.options.name} was closed")

    def refusal(self) -> Exception | None:
        """Why it takes no more items. None while it does."""
        return self.closed() if self._closing else self.error

    def add(self, items: Sequence[Item]) -> None:
        posted = post(self.loop, partial(self._add, items, current_block.get().gang))
        # A closing client stops the dispatcher and then its loop, maybe before that job has run.
        if not posted or self.error is not None:
            for item in items:
                item.reply(None, self.error or self.closed())

    def withdraw(self, items: Sequence[Item]) -> None:
        """Skip the items that have not started. One that has keeps its slot until it ends."""
        for item in items:
            item.withdrawn = True
        if items:
            post(self.loop, partial(self._withdraw, items))

    def abort(self) -> None:
        """End the actors without waiting. Unfinished items fail."""
        if self.error is None:
            post(self.loop, partial(self._stop, self.closed()))

    def close(self, wait: bool) -> bridge.Future[None]:
        """End the actors, with ``wait`` after the items. Cancelling the future aborts."""
        self._closing = True
        closed: bridge.Future[None] = bridge.Future()
        closed.add_done_callback(lambda _: self.abort())
        if (
            self.error is not None
            or not post(self.loop, lambda: start_task(self.loop, self._close(wait, closed)))
            or self._client.status in ("closing", "closed")
        ):
            settle(closed, None, None)
        return closed

    # Beginning and end

    def start(self) -> bridge.Future[None]:
        """The future is done once the actors on the present workers are built."""
        started = bridge.start(self._client, self._start)
        started.add_done_callback(self._started)
        return started

    def _started(self, started: concurrent.futures.Future[None]) -> None:
        if started.cancelled() or started.exception():
            self.abort()

    async def _start(self) -> None:
        try:
            channel = await bridge.channel_of(self._client)
            if self.error is None:
                self._channel = self.crew.channel = channel
                channel.listeners[self.id] = self._receive
                name, size, gang = self.options.name, self.options.size, self.options.gang
                await channel.ask("pool_open", id=self.id, name=name, size=size, gang=gang)
                self._announce_visits()
            await self._until(lambda: not self.crew.building)
        except Exception as error:
            self._stop(error)
        if self.error is not None:
            raise self.error
        self.crew.starting = False
        self._dispatch()

    async def _close(self, wait: bool, closed: bridge.Future[None]) -> None:
        actors: list[Actor] = []
        try:
            await self._until(lambda: not (wait and (self.backlog or self.in_flight)))
            actors = self.crew.disband()
            self._stop(self.closed())
            await asyncio.gather(*(actor.close() for actor in actors))
        finally:
            for actor in actors:
                actor.abandon()
            settle(closed, None, None)

    def _stop(self, error: Exception) -> None:
        if self.error is not None:
            return
        self.error = error
        if self._channel is not None:
            self._channel.listeners.pop(self.id, None)
            self._channel.send("pool_close", id=self.id)
        for actor in self.crew.disband():
            actor.abandon()
        while self.in_flight:
            self.in_flight.pop().reply(None, error)
        self._fail_backlog(error)
        self._dispatch()
        if self.on_stop is not None:
            self.on_stop()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self.error is None and not condition():
            self._changed.clear()
            await self._changed.wait()

    def _receive(self, op: str, fields: dict[str, Any]) -> None:
        if op != "pool_workers":
            self._stop(to_error(fields["problem"]))
            return
        if fields["unfit"]:
            self.crew.trouble = GangError(fields["unfit"])
        self.crew.offer(fields["addresses"], fields["fenced"])

    def _crew_changed(self) -> None:
        self._dispatch()
        for callback in self.on_growth.copy():
            self.on_growth.discard(callback)
            callback()

    # Items

    def _add(self, items: Sequence[Item], gang: str | None) -> None:
        if gang is not None and gang != self._visited:
            self._visited = gang
            self._visits.append(gang)
            self._announce_visits()
        for item in items:
            if self.error is not None:
                item.reply(None, self.error)
            elif not item.withdrawn:
                self.backlog[item] = None
        self._dispatch()

    def _announce_visits(self) -> None:
        """A gang in whose block items are submitted lets the pool use its members."""
        while self._visits and self._channel is not None:
            self._channel.send("pool_visit", id=self.id, gang=self._visits.pop())

    def _withdraw(self, items: Sequence[Item]) -> None:
        for item in items:
            self.backlog.pop(item, None)
            self.in_flight.discard(item)
            if item.actor is not None:
                item.actor.skip(item.number)
        self._dispatch()

    def _slots(self, item: Item) -> int:
        # An item that was on a dying actor may be what killed it. It runs alone from then on,
        # so that it cannot use up the retries of others.
        return self.options.buffer if item.losses else 1

    def _dispatch(self) -> None:
        """Fill the free slots. Every change of state ends with this."""
        backlog, crew = self.backlog, self.crew
        while backlog and not crew.starting:
            item = next(iter(backlog))
            if not item.withdrawn:
                if (actor := crew.balancer.take(self._slots(item))) is None:
                    break
                item.actor = actor
                item.number = actor.send(item.call, partial(self._answered, item))
                self.in_flight.add(item)
            del backlog[item]
        self._changed.set()
        if self._vigil is not None or not crew.actors:
            self._mind_emptiness()
        if not self._reporting:
            self._report()

    def _answered(self, item: Item, value: Any, error: Exception | None) -> None:
        actor, item.actor = item.actor, None
        assert actor is not None
        if self.error is not None:
            return
        self.in_flight.discard(item)
        if actor.error is not None:
            self._retry(item, actor)
            return
        self.crew.balancer.give_back_paced(actor, self._slots(item), len(self.backlog))
        item.reply(value, error)
        self._dispatch()

    def _retry(self, item: Item, actor: Actor) -> None:
        if actor.delivered:
            actor.delivered -= 1
            item.losses += 1
        if item.losses > self.options.retries:
            error = WorkerLostError(
                f"{actor.error}. This item was in flight on {plural(item.losses, 'lost actor')}, "
                f"and retries={self.options.retries}"
            )
            item.reply(None, error)
        elif not item.withdrawn:
            self._returned.append(item)
        # With the actor's last item, they go to the front of the backlog, in their old order.
        while self._returned and not actor.unanswered:
            item = self._returned.pop()
            self.backlog[item] = None
            self.backlog.move_to_end(item, last=False)

    def _fail_backlog(self, error: Exception) -> None:
        while self.backlog:
            self.backlog.popitem(last=False)[0].reply(None, error)

    # Having nobody

    def _mind_emptiness(self) -> None:
        deserted = not self.crew.actors and not self.crew.starting
        if deserted and (error := self.crew.hopeless()) is not None:
            self._fail_backlog(error)
        if deserted and self.backlog and not self.crew.fenced:
            self._vigil = self._vigil or start_task(self.loop, self._wait_for_a_worker())
        elif self._vigil is not None:
            self._vigil.cancel()
            self._vigil = None

    async def _wait_for_a_worker(self) -> None:
        """Fail the backlog, unless this is cancelled first."""
        setting, waited = "worker-timeout", self.options.worker_timeout
        if waited is None:
            return
        await asyncio.sleep(waited)
        if await self.crew.channel.ask("pool_is_adaptive"):
            if self.options.adaptive_timeout is None:
                return
            await asyncio.sleep(self.options.adaptive_timeout - waited)
            setting, waited = "adaptive-timeout", max(waited, self.options.adaptive_timeout)
        trouble = self.crew.trouble
        error = WorkerLostError(
            f"{self.options.name} has no actors, and no worker that it can use joined within "
            f"{waited:g} s (gang.pool.{setting}){f'. Before that: {trouble}' if trouble else ''}"
        )
        error.__cause__ = trouble
        self._vigil = None
        self._fail_backlog(error)
        self._dispatch()

    def _report(self) -> None:
        """Tell the scheduler what has changed, but not more often than every interval."""
        state = (list(self.crew.actors), self.crew.building, len(self.backlog), len(self.in_flight))
        self._reporting = False
        if state != self._reported and self._channel is not None and self.error is None:
            self._reported, self._reporting = state, True
            self._channel.send("pool_state", id=self.id, state=state)
            self.loop.call_later(_REPORT_INTERVAL, self._report)
