"""Structured events under the topic ``gang``."""

from __future__ import annotations

import asyncio

from dask_gang._channel.scheduler import Hub
from dask_gang._leases.lease import Lease
from dask_gang._text import clip, printable

TOPIC = "gang"
#: Dask keeps past events, so an event lists at most this many names, of this many characters.
_NAMES, _LETTERS = 100, 200


class Events:
    """Publishes a limited number of events a second, since one costs about as much as a lock.

    Plain locks, leases on workers and losses each have their own allowance, so that a flood of one
    kind does not hide the others.
    """

    def __init__(self, hub: Hub, per_second: int) -> None:
        self._hub = hub
        self._per_second = per_second
        #: How many events each allowance has had in the present second.
        self._counts: dict[str, int] = {}

    def lease(self, action: str, lease: Lease, **fields: object) -> None:
        group = "lost" if action == "lost" else "workers" if lease.on_workers else "locks"
        if not self._counts:
            self._hub.background.start(self._end_the_second())
        count = self._counts[group] = self._counts.get(group, 0) + 1
        if count > self._per_second:
            return
        if lease.problem is not None:
            fields.update(error=lease.problem[0], reason=printable(lease.problem[1]))
        elif lease.failure is not None:
            fields.update(reason=printable(lease.failure))
        self.publish(
            action,
            id=printable(lease.shown_id),
            name=lease.name and clip(lease.name, _LETTERS),
            kind=lease.kind,
            owner=lease.owner and printable(lease.owner),
            names=[clip(name, _LETTERS) for name in lease.names[:_NAMES]],
            count=lease.count,
            token=lease.token,
            **fields,
        )

    def publish(self, action: str, **fields: object) -> None:
        if self._per_second:
            self._hub.scheduler.log_event(TOPIC, {"action": action, **fields})

    async def _end_the_second(self) -> None:
        await asyncio.sleep(1)
        counts, self._counts = self._counts, {}
        if skipped := sum(max(count - self._per_second, 0) for count in counts.values()):
            self.publish("skipped", count=skipped)
