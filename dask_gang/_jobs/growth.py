"""Watches for more workers that a running job with ``min_size`` could have."""

from __future__ import annotations

import asyncio
import time

from dask_gang._gangs.scheduler.reservations import ReservationService
from dask_gang._jobs.life import Room
from dask_gang._leases.lease import Lease
from dask_gang._spec import named_workers


class Growth:
    """Watches during one attempt. Workers count after being free for ``patience`` seconds."""

    def __init__(self, reservations: ReservationService, lease: Lease, patience: float) -> None:
        self._reservations, self._lease, self._patience = reservations, lease, patience
        self._room = Room(patience)

    def look(self) -> int:
        """Return by how many workers the job should grow now, or 0."""
        named, reservations = named_workers(self._lease.spec), self._reservations
        among = reservations.worker_names.addresses(named) if named else None
        spare = reservations.room_to_grow(self._lease, among)
        return spare if self._room.look(time.monotonic(), spare) else 0

    async def keep_looking(self) -> None:
        while self._lease.held:
            self.look()
            await asyncio.sleep(min(max(self._patience / 4, 0.05), 1))
