"""Puts the state of the leases into words and tables."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from dask_gang._channel.scheduler import Hub
from dask_gang._leases.allocator import Allocator, Deadlocked, Name
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.life import State
from dask_gang._leases.messages import SlowWait
from dask_gang._leases.recovery import Recovery
from dask_gang._runtime import settings
from dask_gang._text import age, amounts, clip_name, listing, printable, quoted

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: The reason for a wait lists this many names at most, in at most this many clauses.
_NAMES, _STORIES = 8, 3
#: A longer name is cut short, to leave room for saying who holds it.
_LETTERS = 80


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _time_left(deadline: float) -> str:
    return age(max(deadline - time.monotonic(), 0))


def _or_else(otherwise: str, describe: Callable[[T], str], thing: T) -> str:
    """``describe(thing)``, or ``otherwise`` if that raises.

    A bug in a description must not keep a request from ending, or hide the other leases.
    """
    try:
        return describe(thing)
    except Exception:
        logger.exception("Failed to describe a lease")
        return otherwise


class Explainer:
    def __init__(
        self,
        hub: Hub,
        allocator: Allocator,
        leases: Mapping[str, Lease],
        recovery: Recovery,
        observers: Sequence[LeaseObserver],
    ) -> None:
        self._hub = hub
        self._allocator = allocator
        self._leases = leases
        self._recovery = recovery
        self._observers = observers
        grace = settings.PREEMPTION_GRACE.get()
        self._grace = math.inf if grace is None else grace

    def reason(self, lease: Lease) -> str:
        """Why a request waits, starting with "needs"."""
        return _or_else("needs what cannot be shown", self._reason, lease)

    def cycle(self, deadlock: Deadlocked) -> str:
        return _or_else("deadlock: a cycle that cannot be shown", self._cycle, deadlock)

    def preemptor(self, gang: Lease) -> str:
        id = self._allocator.claimant_of(gang.id)
        if id is None or (lease := self._leases.get(id)) is None:
            return "a request of a higher priority"
        if lease.priority <= gang.priority:
            return f"{lease.title}, whose workers it had borrowed"
        return f"{lease.title}, whose priority is {lease.priority:g}"

    def _reason(self, lease: Lease) -> str:
        if not lease.queued:
            return self._described(lease)
        wait = self._allocator.explain(lease.id, _NAMES + 1)
        if wait.infeasible:
            return self._described(lease)
        found = [(name, self._holding(self._leases[id], name), id) for name, id in wait.held]
        found += [(name, f"kept for {self._leases[id].title}", id) for name, id in wait.kept]
        # Names that are held by, or kept for, the same lease share one clause.
        stories: dict[object, tuple[str, list[Name]]] = {}
        for name, story, id in found[:_NAMES]:
            key = (id, name) if self._leases[id].draining else id
            stories.setdefault(key, (story, []))[1].append(name)
        obstacles = [f"{self._names(names)}, {story}" for story, names in stories.values()]
        if len(found) > _NAMES or len(obstacles) > _STORIES:
            obstacles[_STORIES:] = ["and more"]
        if lease.needs is not None:
            return f"needs {lease.needs}: {'; '.join(obstacles)}"
        if lease.count == len(lease.names):
            return f"needs {'; '.join(obstacles)}"
        pool = self._names(lease.names[:4]) if lease.names else ""
        if len(lease.names) > 4:
            pool = f"{len(lease.names)} {'workers' if lease.on_workers else 'names'}"
        return f"needs {lease.count} of {pool or 'the workers'}: {'; '.join(obstacles)}"

    def _cycle(self, deadlock: Deadlocked) -> str:
        steps = []
        for waiter, name, holder in deadlock.cycle:
            steps.append(
                f"{self._title(waiter)} needs {self._name(name)}, which {self._title(holder)} holds"
            )
        text = "deadlock: " + ", and inside its block ".join(steps)
        text += f", and {self._title(deadlock.id)} was requested inside that block. "
        if any(name in self._hub.scheduler.workers for _, name, _ in deadlock.cycle):
            return text + "To train on workers that you hold, hold them with reserve(workers=...)."
        return text + "Ask for all the names in one MultiLock."

    def expected_starts(self) -> Mapping[str, float]:
        """When each waiter should start, by its lease's id and on the `time.monotonic` clock."""
        self._allocator.set_time(time.monotonic())
        return self._allocator.expected_starts(self._grace)

    def entry(
        self, lease: Lease, now: float, starts: Mapping[str, float] = {}
    ) -> dict[str, object]:
        """A lease's row of the status report. ``starts`` are the `expected_starts`."""
        names, state, reason = lease.names, lease.phase, None
        expected_start = None
        if lease.waiting:
            reason = self.reason(lease)
            if (start := starts.get(lease.id)) is not None:
                expected_start = max(start - now, 0.0)
                reason += f"; expected to start in {age(expected_start)}"
        elif lease.draining:
            names = list(lease.life.occupants)
            if not self._recovery.quarantined.keys().isdisjoint(names):
                state = "quarantined"
            stuck = listing([f"{self._name(n)}: {self._stuck(lease, n)}" for n in names], 3)
            reason = "; ".join(filter(None, [stuck, self._described(lease)]))
        elif lease.owner is None:
            ownerless = "has no known owner: only its release or force_release ends it"
            reason = "; ".join(filter(None, [self._described(lease), ownerless]))
        else:
            reason = "; ".join(filter(None, [self._notice(lease), self._described(lease)])) or None
        return {
            "id": lease.shown_id,
            "name": lease.name,
            "kind": lease.kind,
            "state": state,
            "owner": lease.owner or lease.submitter,
            "names": names,
            "count": lease.count,
            "age": now - lease.since,
            "priority": lease.priority,
            "token": lease.token,
            "gang": None if lease.gang is None else lease.gang.shown_id,
            "reason": reason,
            "uses": lease.uses and dict(lease.uses),
            "account": lease.spec["account"],
            "preemptible": lease.spec["preemptible"],
            "preempted": lease.life.state is State.YIELDING,
            "idle": lease.idle_for(now),
            "time_limit": lease.time_limit,
            "expected_start": expected_start,
        }

    def draining(self, now: float) -> list[dict[str, object]]:
        return [
            {
                "worker": address,
                "lease": lease.shown_id,
                "state": self._recovery.stage(address),
                "age": now - lease.since,
                "reason": self._stuck(lease, address),
            }
            for lease in self._leases.values()
            if lease.draining
            for address in lease.life.occupants
        ]

    def _described(self, lease: Lease) -> str:
        texts = (_or_else("", observer.describe_lease, lease) for observer in self._observers)
        return "; ".join(filter(None, texts))

    def _holding(self, holder: Lease, name: Name) -> str:
        elapsed = age(time.monotonic() - holder.since)
        if holder.draining:
            return f"{self._stuck(holder, name)} ({holder.title} ended {elapsed} ago)"
        text = f"held by {holder.title} for {elapsed}"
        if holder.uses is not None:
            text += f" with {printable(amounts(holder.uses))}"
        if holder.deadline is not None:
            text += f", with {_time_left(holder.deadline)} left"
        if holder.life.state is State.YIELDING:
            return f"{text}, which is giving way"
        # Every gang is idle for a moment between two calls.
        idle = holder.idle_for(time.monotonic())
        if idle and idle >= min(1, (holder.idle_limit or 4) / 4):
            text += f", idle for {age(idle)}"
        return text

    def _notice(self, lease: Lease) -> str:
        if lease.out_of_time or lease.life.state is not State.YIELDING:
            terms = ["has borrowed its workers"] * self._allocator.has_borrowed(lease.id)
            if lease.deadline is not None:
                terms.append(f"reaches its time limit in {_time_left(lease.deadline)}")
            return " and ".join(terms)
        text = "is moving" if lease.departure else f"is preempted by {self.preemptor(lease)}"
        if lease.notice is None:
            return text
        return f"{text}, and ends within {age(max(lease.notice.when() - self._hub.loop.time(), 0))}"

    def _stuck(self, lease: Lease, address: str) -> str:
        what = listing(list(lease.life.occupants.get(address, {}).values()), 2)
        why = self._recovery.quarantined.get(address)
        return f"{self._recovery.stage(address)}, {what} has not stopped" + (
            f" ({why})" if why else ""
        )

    def _name(self, name: Name) -> str:
        if name in self._hub.scheduler.workers:
            return f"worker {self._hub.describe_worker(name)}"
        text = clip_name(quoted(name), _LETTERS)
        # "needs 3" would read as a count.
        return f"the name {text}" if isinstance(name, int | float) else text

    def _names(self, names: Sequence[Name]) -> str:
        """List names in words. Several workers are listed without their addresses."""
        workers = self._hub.scheduler.workers
        if len(names) > 1 and all(name in workers for name in names):
            return "workers " + _joined([printable(workers[name].name) for name in names])
        return _joined([self._name(name) for name in names])

    def _title(self, id: str) -> str:
        return self._leases[id].title if id in self._leases else id


class SlowWaits:
    """Tells the owner of a request why it waits, once, after ``gang.log-after``."""

    def __init__(self, hub: Hub, explainer: Explainer) -> None:
        self._hub = hub
        self._explainer = explainer
        self._limit = settings.LOG_AFTER.get()
        self._waiting: OrderedDict[Lease, None] = OrderedDict()
        self._watching: asyncio.Task[None] | None = None

    def add(self, lease: Lease) -> None:
        if self._limit is not None:
            self._waiting[lease] = None
            if self._watching is None or self._watching.done():
                self._watching = self._hub.background.start(self._watch(self._limit))

    def discard(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)

    async def _watch(self, limit: float) -> None:
        while self._waiting:
            lease = next(iter(self._waiting))
            waited = time.monotonic() - lease.since
            if waited < limit:
                await asyncio.sleep(limit - waited)
                continue
            del self._waiting[lease]
            text = f"{lease.title} has waited for {age(waited)}: it {self._explainer.reason(lease)}"
            if lease.peer is None:
                logger.warning("%s", text)
            else:
                lease.tell(SlowWait(lease.id, text))
