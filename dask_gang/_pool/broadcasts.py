"""A pool's calls to all of its actors, and what an actor that is built later has to catch up on.

Like the dispatcher, it uses no loop or clock, and only ``send`` and ``error`` of an actor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from dask_gang._hosting.actor import Actor, OnReply
from dask_gang._hosting.call import Call


@dataclass(eq=False)
class Broadcast:
    method: str
    call: Call
    replay: bool
    reply: OnReply
    unanswered: int = 0
    #: The result of each actor, by its index.
    results: dict[int, object] = field(default_factory=dict)
    #: The first exception of the method, and the first loss of an actor.
    error: Exception | None = None
    loss: Exception | None = None


class Broadcasts:
    """Calls ``changed()`` whenever a broadcast has ended."""

    def __init__(self, changed: Callable[[], object]) -> None:
        #: Those that are under way, the oldest first.
        self.pending: list[Broadcast] = []
        #: The last call of each method that has succeeded and is to be replayed, the oldest first.
        self._latest: dict[str, Call] = {}
        self._changed = changed

    def start(self, broadcast: Broadcast, actors: Mapping[Actor, int]) -> None:
        """Send it to these actors, each of which comes with its index."""
        self.pending.append(broadcast)
        for actor, index in actors.items():
            self._send(broadcast, actor, index)
        self._end_finished()

    def catch_up(self, actor: Actor, index: int, constructor: Call, built: OnReply) -> None:
        """Send a new actor its constructor, and all that it has missed.

        ``built`` gets the first failure of the constructor or a replay, or else the last success.
        """
        calls = [constructor, *self._latest.values()]
        left = len(calls)

        def answered(value: object, error: Exception | None) -> None:
            nonlocal left
            if left:
                left = left - 1 if error is None else 0
                if not left:
                    built(None, error)

        for call in calls:
            actor.send(call, answered, barrier=True)
        for broadcast in self.pending:
            if broadcast.replay:
                self._send(broadcast, actor, index)

    def clear(self, error: Exception) -> None:
        pending, self.pending, self._latest = self.pending, [], {}
        for broadcast in pending:
            broadcast.reply(None, error)

    def _send(self, broadcast: Broadcast, actor: Actor, index: int) -> None:
        if actor.error is None:
            broadcast.unanswered += 1
            answered = partial(self._answered, broadcast, actor, index)
            actor.send(broadcast.call, answered, barrier=True)

    def _answered(
        self, broadcast: Broadcast, actor: Actor, index: int, value: object, error: Exception | None
    ) -> None:
        broadcast.unanswered -= 1
        if error is None:
            broadcast.results[index] = value
        elif error is actor.error:
            broadcast.loss = broadcast.loss or error
        else:
            broadcast.error = broadcast.error or error
        self._end_finished()

    def _end_finished(self) -> None:
        # They end in order, so that no replay can overtake an earlier one.
        while self.pending and not self.pending[0].unanswered:
            broadcast = self.pending.pop(0)
            results, error = broadcast.results, broadcast.error
            # The successor of a lost actor gets the replay. If all are lost, this may be the cause.
            if not (broadcast.replay and results):
                error = error or broadcast.loss
            if broadcast.replay and (results or error is None):
                self._latest.pop(broadcast.method, None)
                self._latest[broadcast.method] = broadcast.call
            broadcast.reply([results[index] for index in sorted(results)], error)
            self._changed()
