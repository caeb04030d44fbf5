"""Deals a pool's items out to its actors, and retries the items of actors that die.

A `Dispatcher` uses no event loop or clock, and only ``send``, ``skip`` and ``error`` of an actor.
One thread at a time may use it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from dask_gang._errors import RankExitError, WorkerLostError
from dask_gang._hosting.actor import Actor, OnReply
from dask_gang._hosting.call import Call
from dask_gang._pool.balancer import Balancer
from dask_gang._pool.broadcasts import Verdict, failure_among
from dask_gang._text import plural


class Item:
    """One call of a method. Any thread may call `finish` or `drop`; only the first call counts."""

    __slots__ = ("_reply", "call", "losses")

    def __init__(self, call: Call, reply: OnReply) -> None:
        #: None once the item has ended, so that its arguments do not live as long as its result.
        self.call: Call | None = call
        self._reply: OnReply | None = reply
        #: How many actors have died with this item in flight.
        self.losses = 0

    def drop(self) -> None:
        self.call = self._reply = None

    def finish(self, value: object, error: Exception | None) -> None:
        reply, self._reply, self.call = self._reply, None, None
        if reply is not None:
            reply(value, error)


class Dispatcher:
    """A pool's backlog of items, and the items that are on its actors.

    Only `dispatch` sends items, so that the caller can make several changes first. It also runs
    after each answer of an actor, and ends by calling ``changed()``. ``standing()`` gives the
    verdicts of the broadcasts that an item would depend on if it were sent now.
    """

    def __init__(
        self,
        buffer: int,
        retries: int,
        changed: Callable[[], object],
        concurrency: int = 1,
        standing: Callable[[], Sequence[Verdict]] = tuple,
    ) -> None:
        #: Holds the actors that take items.
        self.balancer: Balancer[Actor] = Balancer(concurrency + buffer - 1, concurrency)
        self.backlog: OrderedDict[Item, None] = OrderedDict()
        #: The actor and the call's number for each unanswered item, the oldest first.
        self._sent: dict[Item, tuple[Actor, int]] = {}
        self._retries = retries
        self._changed = changed
        self._standing = standing

    @property
    def in_flight(self) -> int:
        """How many items are on actors and still wanted. Any thread may ask."""
        return sum(item.call is not None for item in self._sent.copy())

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            self.backlog[item] = None

    def withdraw(self, items: Iterable[Item]) -> None:
        """Skip dropped items. One that was sent counts as its actor's load until it is answered."""
        for item in items:
            self.backlog.pop(item, None)
            if item in self._sent:
                actor, number = self._sent[item]
                actor.skip(number)

    def dispatch(self) -> None:
        """Send items from the front of the backlog for as long as an actor has room."""
        verdicts = self._standing()
        if (failure := failure_among(verdicts)) is not None:
            self.fail_backlog(failure)
        while self.backlog:
            item = next(iter(self.backlog))
            if (call := item.call) is not None:
                if (actor := self.balancer.take(self._weight(item))) is None:
                    break
                answered = partial(self._answered, actor, item, verdicts)
                self._sent[item] = actor, actor.send(call, answered)
            del self.backlog[item]
        self._changed()

    def remove_actor(self, actor: Actor, error: Exception, delivered: int) -> None:
        """Put the items of a lost actor at the front of the backlog, in their old order.

        Only the first ``delivered`` of the items can have reached the actor, so only those use up a
        retry.
        """
        self.balancer.remove(actor)
        items = [item for item, (holder, _) in self._sent.items() if holder is actor]
        for item in items[:delivered]:
            item.losses += 1
            if item.losses > self._retries:
                lost = plural(item.losses, "lost actor")
                why = f"This item was in flight on {lost}, and retries={self._retries}"
                item.finish(None, _given_up(error, why))
        for item in reversed(items):
            del self._sent[item]
            if item.call is not None:
                self.backlog[item] = None
                self.backlog.move_to_end(item, last=False)

    def fail_backlog(self, error: Exception) -> None:
        while self.backlog:
            self.backlog.popitem(last=False)[0].finish(None, error)

    def clear(self, error: Exception) -> None:
        """Fail every item, and forget the actors."""
        self.balancer = Balancer(self.balancer.buffer, self.balancer.concurrency)
        sent, self._sent = self._sent, {}
        for item in sent:
            item.finish(None, error)
        self.fail_backlog(error)

    def _weight(self, item: Item) -> int:
        # An item that was on a dying actor may be what killed it. It runs alone from then on,
        # so that it cannot use up the retries of others.
        return self.balancer.buffer if item.losses else 1

    def _answered(
        self,
        actor: Actor,
        item: Item,
        verdicts: Sequence[Verdict],
        value: object,
        error: Exception | None,
    ) -> None:
        # A lost actor still fails its calls, but by then their items may be on another actor.
        if item in self._sent and self._sent[item][0] is actor:
            del self._sent[item]
            self.balancer.give_back_paced(actor, self._weight(item), len(self.backlog))
            # An actor answers a broadcast before the items behind it, so the broadcast's failure is
            # known here.
            if (failure := failure_among(verdicts)) is not None:
                value, error = None, failure
            item.finish(value, error)
            # A call that has timed out is answered just before its actor is reported lost.
            if actor.error is None:
                self.dispatch()


def _given_up(cause: Exception, why: str) -> Exception:
    if not isinstance(cause, RankExitError):
        return WorkerLostError(f"{cause}. {why}")
    error = RankExitError(f"{cause}\n{why}")
    error.returncode = cause.returncode
    return error
