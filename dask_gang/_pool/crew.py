"""Keeps a pool's actors up as workers come and go. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from dask_gang._actors.calls import Call
from dask_gang._actors.client import Actor
from dask_gang._channel.client import Channel
from dask_gang._errors import WorkerLostError, add_note
from dask_gang._pool.balancer import Balancer

logger = logging.getLogger("dask_gang")

#: So many workers in a row may die under the constructor before it is taken to be the cause.
_DEADLY_BUILDS = 3
#: Seconds without new actors after that, in a pool that still has others.
_BUILD_PAUSE = 60


@dataclass(frozen=True)
class Options:
    name: str
    constructor: Call
    size: int | None
    buffer: int
    retries: int
    gang: str | None
    worker_timeout: float | None
    adaptive_timeout: float | None


class Crew:
    """Calls ``changed()`` after every change, and ``failed(error)`` if the pool cannot go on."""

    channel: Channel

    def __init__(
        self, options: Options, changed: Callable[[], None], failed: Callable[[Exception], None]
    ) -> None:
        #: By address, including those that are being built.
        self.actors: dict[str, Actor] = {}
        #: Those that are built.
        self.balancer: Balancer[Actor] = Balancer(options.buffer)
        #: The latest reason for being short of actors.
        self.trouble: Exception | None = None
        #: While this holds, a failing constructor fails the pool.
        self.starting = True
        #: The members of exclusive gangs, which get neither new actors nor items.
        self.fenced: frozenset[str] = frozenset()
        self._options = options
        self._changed = changed
        self._failed = failed
        self._candidates: dict[str, None] = {}
        self._refused: dict[str, Exception] = {}
        self._deadly_builds = 0
        self._pause: asyncio.TimerHandle | None = None

    @property
    def building(self) -> int:
        return len(self.actors) - len(self.balancer)

    def hopeless(self) -> Exception | None:
        """The constructor's exception, if it has failed on every worker there is."""
        if self._candidates and self._refused.keys() >= self._candidates.keys():
            return next(reversed(self._refused.values()))
        return None

    def offer(self, addresses: Iterable[str], fenced: Iterable[str]) -> None:
        """Take these as the workers that may get an actor, the best first."""
        self._candidates = dict.fromkeys(addresses)
        self._refused = {a: error for a, error in self._refused.items() if a in self._candidates}
        self.fenced = frozenset(fenced)
        for address, actor in self.actors.items():
            if actor in self.balancer:
                self.balancer.suspend(actor, address in self.fenced)
        self._grow()

    def disband(self) -> list[Actor]:
        """Forget the actors, and return them for closing."""
        if self._pause is not None:
            self._pause.cancel()
        actors = list(self.actors.values())
        self.actors, self._candidates = {}, {}
        self.balancer = Balancer(self._options.buffer)
        return actors

    def _grow(self) -> None:
        options = self._options
        for address in self._candidates:
            if self._pause or self.channel.problem or len(self.actors) == options.size:
                break
            if address not in self.actors and address not in self._refused:
                actor = Actor(self.channel, address, f"an actor of {options.name}", options.gang)
                self.actors[address] = actor
                actor.on_lost(partial(self._lost, actor))
                actor.send(options.constructor, partial(self._built, actor))
        self._changed()

    def _built(self, actor: Actor, value: None, error: Exception | None) -> None:
        if self.actors.get(actor.address) is not actor:
            return
        if error is None:
            self._deadly_builds = 0
            self.balancer.add(actor)
            self.balancer.suspend(actor, actor.address in self.fenced)
            self._changed()
            return
        name = self._options.name
        add_note(error, f"Raised by the constructor of {name} on worker {actor.address}.")
        del self.actors[actor.address]
        actor.abandon()
        self.trouble = self._refused[actor.address] = error
        if self.starting:
            self._failed(error)
        else:
            logger.warning("%s goes without worker %s", name, actor.address, exc_info=error)
            self._grow()

    def _lost(self, actor: Actor, error: Exception) -> None:
        if self.actors.get(actor.address) is not actor:
            return
        if not isinstance(error, WorkerLostError) or self._options.gang is not None:
            self._failed(error)
            return
        del self.actors[actor.address]
        self._candidates.pop(actor.address, None)
        self.trouble = error
        if actor in self.balancer:
            self.balancer.remove(actor)
        elif actor.delivered:
            self._died_building(error)
        # By then its items are back in the backlog.
        asyncio.get_running_loop().call_soon(self._grow)

    def _died_building(self, cause: Exception) -> None:
        self._deadly_builds += 1
        error = self.trouble = WorkerLostError(f"{cause}, while the constructor ran")
        if self._deadly_builds < _DEADLY_BUILDS and (self.actors or not self.starting):
            return
        if not self.balancer:
            self._failed(error)
        elif self._pause is None:
            logger.warning("%s. New actors must wait for %d s", error, _BUILD_PAUSE)
            self._pause = asyncio.get_running_loop().call_later(_BUILD_PAUSE, self._resume)

    def _resume(self) -> None:
        self._pause = None
        self._grow()
