"""Watches a run while it goes on: for stalls, and for a late rank."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from dask_gang._channel.messages import to_problem
from dask_gang._channel.scheduler import Hub
from dask_gang._errors import StalledError
from dask_gang._gangs import messages
from dask_gang._gangs.scheduler import pace
from dask_gang._hosting.scheduler import Hosted, HostingService
from dask_gang._leases.lease import Lease
from dask_gang._leases.scheduler import LeaseService
from dask_gang._reports.scheduler import ReportService

#: How many stacks the message of a `StalledError` shows. Its ``stacks`` has all of them.
_STACKS_SHOWN = 3


class WatchedRanks(Protocol):
    """The part of `ranks.Ranks` that `StallWatch` uses."""

    hub: Hub
    lease: Lease

    @property
    def running(self) -> Mapping[int, Hosted]: ...
    @property
    def meeting(self) -> Collection[int]: ...
    def waits_for_inputs(self) -> bool: ...
    def named(self, indexes: Iterable[int]) -> str: ...
    def describe(self) -> str: ...


class StallWatch:
    """Ends a run that passes its ``stall_timeout``. Create it once the ranks have been started."""

    def __init__(self, run: WatchedRanks, attempt: int, stall_timeout: float | None) -> None:
        self.activity = run.hub.service(ReportService).activity(run.lease)
        self.activity.attempt = attempt
        self._run = run
        self._leases = run.hub.service(LeaseService)
        self._size = len(run.running)
        #: The last time at which the ranks had a good reason to be silent.
        self._excused = time.monotonic()
        self._transfers = pace.TransferTimes()
        #: For each rank that has begun, how many collectives it has entered, torch's included.
        self._entered: dict[int, int] = {}
        #: The time of each rank's last pulse, and the ranks that were then storing or reading a
        #: checkpoint.
        self._pulsed: dict[int, float] = {}
        self._storing: set[int] = set()
        self._task: asyncio.Task[None] | None = None
        self._timeout = stall_timeout

    def begin(self) -> None:
        """Start watching, if there is a timeout. Further calls do nothing."""
        if self._timeout is not None and self._task is None:
            self._excused = time.monotonic()
            self._task = self._run.hub.background.start(self._end_stall(self._timeout))

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def is_storing(self, index: int) -> bool:
        return index in self._storing

    def pulse(self, index: int, collectives: int | None, is_moving: bool) -> None:
        """Note a rank's heartbeat. A rank that pulses while it waits for peers is not silent."""
        self.begin()
        self._pulsed[index] = time.monotonic()
        (self._storing.add if is_moving else self._storing.discard)(index)
        if collectives is None:
            self._entered.pop(index, None)
            return
        if index not in self._entered:
            self._excused = time.monotonic()  # Its peers may have been waiting for it to start.
        if collectives != self._entered.get(index) or index in self._run.meeting:
            self.heard(index)
        self._entered[index] = collectives

    def heard(self, index: int) -> None:
        self.activity.heard[index] = time.monotonic()

    def note_late(self, late: pace.Late | None) -> None:
        activity = self.activity
        activity.late_rank = activity.note = None
        if late is not None:
            activity.late_rank = late.rank
            activity.note = (
                f"{self._run.named([late.rank])} is slow: it was the last to reach "
                f"{late.times} of the latest {late.out_of} collectives, "
                f"by {late.mean_seconds:.2g} s on average"
            )

    async def _end_stall(self, timeout: float) -> None:
        run, step, stalled = self._run, min(max(timeout / 8, 0.01), 1), list[int]()
        while not stalled:
            before = time.monotonic()
            await asyncio.sleep(step)
            now = time.monotonic()
            for index, host in run.running.items():
                is_frozen = index in self._entered and now - self._pulsed[index] > timeout / 2
                is_moving = host.moving or index in self.activity.asking or index in self._storing
                if is_moving and not is_frozen:
                    self._transfers.add(index, self.activity.heard.get(index, 0), before, now)
            if run.waits_for_inputs():
                self._excused = now
            # After a pause of the event loop, signs of life may lie unread.
            elif now - before <= 2 * step + 0.1:
                stalled = pace.stalled_ranks(self._signs(now), timeout)
        text = f"{run.named(stalled)} made no report and no collective for {timeout:g} s"
        text += " (stall_timeout)" + (f": {run.describe()}" if run.meeting else "")
        hosting, hosts = run.hub.service(HostingService), dict(run.running)
        found = await asyncio.gather(*map(hosting.stack_of, hosts.values()))
        stacks = dict(zip(hosts, found, strict=True))
        for index in stalled[:_STACKS_SHOWN]:
            text += f"\nRank {index} is at:\n{stacks[index].rstrip()}"
        every = [stacks.get(index, "  It has returned.\n") for index in range(self._size)]
        run.lease.tell(messages.Stalled(run.lease.id, stalled, every))
        self._leases.revoke(run.lease, to_problem(StalledError(text)))

    def _signs(self, now: float) -> dict[int, pace.Sign]:
        heard, counts = self.activity.heard, self.activity.counts
        # A rank that has begun may be waiting for one that has not.
        grace = pace.STARTING if any(i not in self._entered for i in self._run.running) else 0
        since = {index: max(heard.get(index, 0), self._excused) for index in self._run.running}
        self._transfers.forget(min(since.values(), default=now))
        return {
            index: pace.Sign(
                now - start - self._transfers.longest(start) - grace,
                self._entered.get(index, -1),
                counts.get(index, 0),
            )
            for index, start in since.items()
        }
