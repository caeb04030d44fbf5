"""Puts the state of the leases into words and tables."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import dask.config

from dask_gang import _arguments
from dask_gang._channel.scheduler import Hub
from dask_gang._locks.allocator import Allocator, Deadlocked
from dask_gang._locks.record import Record
from dask_gang._locks.recovery import Recovery
from dask_gang._text import age, listing, printable

logger = logging.getLogger("dask_gang")

#: A reason tells of this many names at most, in this many groups.
_NAMES, _STORIES = 8, 3
#: A longer name is cut short, so that its holder is still told.
_LETTERS = 80


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


class Explainer:
    def __init__(
        self, hub: Hub, allocator: Allocator, records: Mapping[str, Record], recovery: Recovery
    ) -> None:
        self._hub = hub
        self._allocator = allocator
        self._records = records
        self._recovery = recovery

    def reason(self, record: Record) -> str:
        """Why a request waits, starting with "needs"."""
        wait = self._allocator.explain(record.id, _NAMES + 1)
        if wait.parked and record.detail is not None:
            return record.detail()
        found = [(name, self._holding(self._records[id], name), id) for name, id in wait.held]
        found += [(name, f"kept for {self._records[id].title}", id) for name, id in wait.kept]
        # Names with the same story are told together.
        stories: dict[object, tuple[str, list[Any]]] = {}
        for name, story, id in found[:_NAMES]:
            key = (id, name) if self._records[id].state == "draining" else id
            stories.setdefault(key, (story, []))[1].append(name)
        obstacles = [f"{self._names(names)}, {story}" for story, names in stories.values()]
        if len(found) > _NAMES or len(obstacles) > _STORIES:
            obstacles[_STORIES:] = ["and more"]
        if record.needs is not None:
            return f"needs {record.needs}: {'; '.join(obstacles)}"
        if record.count == len(record.names):
            return f"needs {'; '.join(obstacles)}"
        pool = self._names(record.names[:4]) if record.names else ""
        if len(record.names) > 4:
            pool = f"{len(record.names)} {'workers' if record.on_workers else 'names'}"
        return f"needs {record.count} of {pool or 'the workers'}: {'; '.join(obstacles)}"

    def cycle(self, deadlock: Deadlocked) -> str:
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

    def entry(self, record: Record, now: float) -> dict[str, Any]:
        names, state, reason = record.names, str(record.state), None
        if record.state == "waiting":
            reason = self.reason(record)
        elif record.state == "draining":
            names = list(record.occupants)
            if not self._recovery.quarantined.keys().isdisjoint(names):
                state = "quarantined"
            reason = listing([f"{self._name(n)}: {self._stuck(record, n)}" for n in names], 3)
        elif record.detail is not None:
            reason = record.detail() or None
        elif record.owner is None:
            reason = "has no known owner: only its release or force_release ends it"
        return {
            "id": record.id,
            "name": record.name,
            "kind": record.kind,
            "state": state,
            "owner": record.owner,
            "names": names,
            "count": record.count,
            "age": now - record.since,
            "priority": record.priority,
            "token": record.token,
            "gang": None if record.gang is None else record.gang.id,
            "reason": reason,
        }

    def draining(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "worker": address,
                "lease": record.id,
                "state": self._recovery.stage(address),
                "age": now - record.since,
                "reason": self._stuck(record, address),
            }
            for record in self._records.values()
            if record.state == "draining"
            for address in record.occupants
        ]

    def _holding(self, holder: Record, name: Any) -> str:
        elapsed = age(time.monotonic() - holder.since)
        if holder.state == "draining":
            return f"{self._stuck(holder, name)} ({holder.title} ended {elapsed} ago)"
        return f"held by {holder.title} for {elapsed}"

    def _stuck(self, record: Record, address: str) -> str:
        what = listing(list(record.occupants.get(address, {}).values()), 2)
        why = self._recovery.quarantined.get(address)
        return f"{self._recovery.stage(address)}, {what} has not stopped" + (
            f" ({why})" if why else ""
        )

    def _name(self, name: Any) -> str:
        if name in self._hub.scheduler.workers:
            return f"worker {self._hub.describe_worker(name)}"
        text = repr(name)
        text = printable(text if len(text) <= _LETTERS else text[: _LETTERS - 3] + "...")
        # "needs 3" would read as a count.
        return f"the name {text}" if isinstance(name, int | float) else text

    def _names(self, names: Sequence[Any]) -> str:
        """Several workers go by their names alone."""
        workers = self._hub.scheduler.workers
        if len(names) > 1 and all(name in workers for name in names):
            return "workers " + _joined([printable(workers[name].name) for name in names])
        return _joined([self._name(name) for name in names])

    def _title(self, id: str) -> str:
        return self._records[id].title if id in self._records else id


class SlowWaits:
    """Tells the owner of each request that waits for long why it does, once."""

    def __init__(self, hub: Hub, explainer: Explainer) -> None:
        self._hub = hub
        self._explainer = explainer
        self._limit = _arguments.duration(dask.config.get("gang.log-after"), "gang.log-after")
        self._waiting: OrderedDict[Record, None] = OrderedDict()
        self._watching: asyncio.Task[None] | None = None

    def add(self, record: Record) -> None:
        if self._limit is not None:
            self._waiting[record] = None
            if self._watching is None or self._watching.done():
                self._watching = self._hub.background.start(self._watch(self._limit))

    def discard(self, record: Record) -> None:
        self._waiting.pop(record, None)

    async def _watch(self, limit: float) -> None:
        while self._waiting:
            record = next(iter(self._waiting))
            waited = time.monotonic() - record.since
            if waited < limit:
                await asyncio.sleep(limit - waited)
                continue
            del self._waiting[record]
            text = (
                f"{record.title} has waited for {age(waited)}: it {self._explainer.reason(record)}"
            )
            if record.peer is None:
                logger.warning("%s", text)
            else:
                record.notify("slow", text=text)
