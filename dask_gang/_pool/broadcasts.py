"""A pool's calls to all of its actors, and what an actor that is built later has to catch up on.

Such an actor gets a *replay* of the latest broadcast of each method. Like the dispatcher, this
module uses no event loop or clock, and only ``send`` and ``error`` of an actor.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dask_gang._errors import add_note
from dask_gang._hosting.actor import Actor, OnReply
from dask_gang._hosting.call import Call


@dataclass(eq=False)
class Verdict:
    """Whether a broadcast has failed. Items keep this without keeping its arguments and results."""

    method: str
    failure: Exception | None = None


def failure_among(verdicts: Iterable[Verdict]) -> Exception | None:
    for verdict in verdicts:
        if verdict.failure is not None:
            return verdict.failure
    return None


@dataclass(eq=False)
class Broadcast:
    method: str
    call: Call
    replay: bool
    reply: OnReply
    unanswered: set[Actor] = field(default_factory=set)
    #: The result or the exception of each actor, by its index.
    results: dict[int, object] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)
    #: The error of the first actor that was lost before it had answered.
    loss: Exception | None = None
    #: None unless the items that follow depend on this broadcast's success.
    verdict: Verdict | None = None

    def fail_at(self, index: int, error: Exception) -> None:
        self.errors.setdefault(index, error)
        if self.verdict is not None and self.verdict.failure is None:
            self.verdict.failure = error
            add_note(
                error,
                f"Raised by the broadcast of {self.method}(). The pool's items fail with it "
                f"until another broadcast of {self.method}() succeeds.",
            )


class Step(NamedTuple):
    """A call that must succeed before a new actor gets items: its constructor or a replay."""

    #: The method of a replay, or None for the constructor.
    method: str | None
    call: Call

    def __str__(self) -> str:
        return "the constructor" if self.method is None else f"the replay of {self.method}()"


@dataclass
class _Newcomer:
    """An actor that catches up. It gets one call at a time, so that a death has a known cause."""

    index: int
    #: The calls that the actor has yet to answer. The first is under way.
    steps: deque[Step | Broadcast]
    built: OnReply


class Broadcasts:
    """A pool's broadcasts and their replays. ``ended(broadcast, error)`` is called as each ends."""

    def __init__(self, ended: Callable[[Broadcast, Exception | None], object]) -> None:
        #: The broadcasts that are under way, the oldest first.
        self.pending: list[Broadcast] = []
        #: The calls to replay, by actor index and then by method, the oldest first. An index at
        #: which a broadcast has failed has a table of its own. All other indexes share the table
        #: under None.
        self._latest: dict[int | None, dict[str, Call]] = {None: {}}
        self._newcomers: dict[Actor, _Newcomer] = {}
        #: The verdict of the latest broadcast of each method that sets the actors' state. An item
        #: keeps the tuple from the time when it was sent, so the tuple is replaced and never
        #: changed.
        self.standing: tuple[Verdict, ...] = ()
        self._ended = ended

    def start(self, broadcast: Broadcast, actors: Mapping[Actor, int]) -> None:
        """Send ``broadcast`` to ``actors``, which maps each actor to its index."""
        self.pending.append(broadcast)
        same = [other for other in self.standing if other.method == broadcast.method]
        if broadcast.replay or failure_among(same) is not None:
            broadcast.verdict = Verdict(broadcast.method)
            self.standing = (*(v for v in self.standing if v not in same), broadcast.verdict)
        broadcast.unanswered.update(actors)
        for actor, index in actors.items():
            if actor not in self._newcomers:
                self._send(broadcast, actor, index)
        self.end_finished()

    def catch_up(self, actor: Actor, index: int, constructor: Call, built: OnReply) -> None:
        """Send a new actor its constructor, and all that it has missed.

        In the end this calls ``built(None, None)``, or ``built(step, error)`` if a `Step` has
        failed.
        """
        replays = self._latest.get(index, self._latest[None])
        steps: deque[Step | Broadcast] = deque([Step(None, constructor)])
        steps.extend(Step(*replay) for replay in replays.items())
        for broadcast in self.pending:
            if broadcast.replay and index not in broadcast.errors:
                broadcast.unanswered.add(actor)
                steps.append(broadcast)
        self._newcomers[actor] = _Newcomer(index, steps, built)
        actor.send(constructor, partial(self._stepped, actor), barrier=True)

    def remove_actor(self, actor: Actor, error: Exception, is_cause: bool) -> Step | None:
        """Forget a lost actor. ``is_cause`` says that its current call is to blame for the loss.

        That matters only for an actor that was catching up. If the call is a pending broadcast, the
        broadcast fails. If it is a `Step`, that is returned. The caller builds the actor's
        successor before it calls `end_finished`, so that the successor can still answer.
        """
        for broadcast in self.pending:
            if actor in broadcast.unanswered:
                broadcast.unanswered.remove(actor)
                broadcast.loss = broadcast.loss or error
        if (newcomer := self._newcomers.pop(actor, None)) is None or not is_cause:
            return None
        if isinstance(step := newcomer.steps[0], Step):
            return step
        step.fail_at(newcomer.index, error)
        return None

    def end_finished(self) -> None:
        # Broadcasts end in order, so that no replay can overtake an earlier one.
        while self.pending and not self.pending[0].unanswered:
            broadcast = self.pending.pop(0)
            results, error = broadcast.results, next(iter(broadcast.errors.values()), None)
            if not broadcast.replay:
                error = error or broadcast.loss
            elif results or error is None:
                self._keep(broadcast)
            self._ended(broadcast, error)
            broadcast.reply([results[index] for index in sorted(results)], error)

    def clear(self, error: Exception) -> None:
        pending, self.pending, self._latest, self._newcomers = self.pending, [], {None: {}}, {}
        for broadcast in pending:
            broadcast.unanswered.clear()
            broadcast.reply(None, error)

    def _keep(self, broadcast: Broadcast) -> None:
        for failed in broadcast.errors:
            self._latest.setdefault(failed, self._latest[None].copy())
        for index, replays in self._latest.items():
            if index not in broadcast.errors:
                replays.pop(broadcast.method, None)
                replays[broadcast.method] = broadcast.call

    def _stepped(self, actor: Actor, value: object, error: Exception | None) -> None:
        if (newcomer := self._newcomers.get(actor)) is None:
            return
        if isinstance(step := newcomer.steps[0], Broadcast):
            self._answered(step, actor, newcomer.index, value, error)
        elif error is not None:
            newcomer.built(step, error)
        if actor.error is not None:
            return
        newcomer.steps.popleft()
        if newcomer.steps:
            actor.send(newcomer.steps[0].call, partial(self._stepped, actor), barrier=True)
            return
        del self._newcomers[actor]
        for broadcast in self.pending:
            if actor in broadcast.unanswered:
                self._send(broadcast, actor, newcomer.index)
        newcomer.built(None, None)

    def _send(self, broadcast: Broadcast, actor: Actor, index: int) -> None:
        if actor.error is None:
            answered = partial(self._answered, broadcast, actor, index)
            actor.send(broadcast.call, answered, barrier=True)

    def _answered(
        self, broadcast: Broadcast, actor: Actor, index: int, value: object, error: Exception | None
    ) -> None:
        if actor in broadcast.unanswered:
            broadcast.unanswered.remove(actor)
            if error is None:
                broadcast.results[index] = value
            else:
                broadcast.fail_at(index, error)
            self.end_finished()
