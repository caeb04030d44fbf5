"""Structured events under the topic ``gang``."""

from __future__ import annotations

import asyncio
from typing import Any

from dask_gang._channel.scheduler import Hub
from dask_gang._locks.record import Record
from dask_gang._text import clip, printable

TOPIC = "gang"
#: Dask keeps past events, so one lists at most this many names, of this many characters.
_NAMES, _LETTERS = 100, 200


class Events:
    """Publishing an event costs about as much as a lock, so only so many go out each second.

    Plain locks, leases on workers and losses each have their own allowance, so that a flood of one
    kind does not hide the others.
    """

    def __init__(self, hub: Hub, per_second: int) -> None:
        self._hub = hub
        self._per_second = per_second
        #: How many events each allowance has had in the present second.
        self._counts: dict[str, int] = {}
        self._timer: asyncio.TimerHandle | None = None

    def lease(self, action: str, record: Record, **fields: Any) -> None:
        group = "lost" if action == "lost" else "workers" if record.on_workers else "locks"
        count = self._counts[group] = self._counts.get(group, 0) + 1
        if count > self._per_second:
            return
        if self._timer is None:
            self._timer = self._hub.loop.call_later(1, self._next_second)
        if record.problem is not None:
            fields.update(error=record.problem[0], reason=printable(record.problem[1]))
        self.publish(
            action,
            id=printable(record.id),
            name=record.name and clip(record.name, _LETTERS),
            kind=record.kind,
            owner=record.owner and printable(record.owner),
            names=[clip(name, _LETTERS) for name in record.names[:_NAMES]],
            count=record.count,
            token=record.token,
            **fields,
        )

    def publish(self, action: str, **fields: Any) -> None:
        if self._per_second:
            self._hub.scheduler.log_event(TOPIC, {"action": action, **fields})

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _next_second(self) -> None:
        counts, self._counts, self._timer = self._counts, {}, None
        if skipped := sum(max(count - self._per_second, 0) for count in counts.values()):
            self.publish("skipped", count=skipped)
