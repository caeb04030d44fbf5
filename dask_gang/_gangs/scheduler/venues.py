"""Finds out what ranks need for torchrun's variables: a port, and their workers' devices."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

from dask_gang._channel.scheduler import Hub
from dask_gang._gangs import messages
from dask_gang._gangs.seating import Devices
from dask_gang._leases.lease import Lease
from dask_gang._spec import variables


class Venues:
    """Those of one gang. Each run has a port of its own, since an earlier store may still be up."""

    def __init__(self, hub: Hub, gang: Lease) -> None:
        self._hub, self._gang = hub, gang
        self._devices: dict[str, Devices] = {}
        self._spare: asyncio.Task[messages.Venue] | None = None

    def take(self, members: Sequence[str]) -> asyncio.Task[messages.Venue]:
        """From a gang's second run on it is ready, so that those wait for no round trip."""
        taken = self._spare or self._start(members)
        self._spare = self._start(members) if self._gang.job is None else None
        return taken

    def _start(self, members: Sequence[str]) -> asyncio.Task[messages.Venue]:
        # The questions leave now, so that they cannot come after the news of the gang's end.
        gang, workers = self._gang, self._hub.workers
        port = workers[members[0]].ask(messages.HoldPort(gang.id))
        if not gang.held:  # A run has outlasted it, and no news of its end will follow.
            workers[members[0]].send(messages.ForgetState(gang.id))
        env = variables(gang.spec) if gang.spec["isolation"] == "process" else {}
        answers = {
            address: workers[address].ask(messages.GetDevices(gang.share(address), env))
            for address in set(members) - self._devices.keys()
        }

        async def gather() -> messages.Venue:
            await asyncio.gather(port, *answers.values())
            self._devices.update({address: one.result() for address, one in answers.items()})
            return messages.Venue(port.result(), os.urandom(8).hex(), self._devices)

        task = asyncio.create_task(gather())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task
