"""Prepares each run's *venue*, for torchrun's variables: a port, and the members' devices."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

from dask_gang._channel.scheduler import Hub
from dask_gang._gangs import messages
from dask_gang._gangs.seating import Devices
from dask_gang._leases.lease import Lease
from dask_gang._spec import variables

#: The most ports that one question asks for. A question for each run would slow short runs down.
_BATCH = 16


class Venues:
    """The venues of one gang. Each run has its own port, as torch's last store may still be up."""

    def __init__(self, hub: Hub, gang: Lease) -> None:
        self._hub, self._gang = hub, gang
        self._devices: dict[str, Devices] = {}
        self._spare: list[asyncio.Task[messages.Venue]] = []
        self._runs = 0

    def take(self, members: Sequence[str]) -> asyncio.Task[messages.Venue]:
        """The next run's venue. After the first they are fetched ahead, to save a round trip."""
        self._runs += 1
        taken = (self._spare or self._start(members, 1)).pop(0)
        if not self._spare and self._gang.job is None:
            self._spare = self._start(members, min(self._runs, _BATCH))
        return taken

    def _start(self, members: Sequence[str], count: int) -> list[asyncio.Task[messages.Venue]]:
        # The questions are sent now, so that they cannot arrive after the gang's `ForgetState`.
        gang, workers = self._gang, self._hub.workers
        ports = workers[members[0]].ask(messages.HoldPorts(gang.id, count))
        if not gang.held:  # A run has outlasted the gang, so no `ForgetState` will follow.
            workers[members[0]].send(messages.ForgetState(gang.id))
        env = variables(gang.spec) if gang.spec["isolation"] == "process" else {}
        answers = {
            address: workers[address].ask(messages.GetDevices(gang.share(address), env))
            for address in set(members) - self._devices.keys()
        }

        answered = asyncio.gather(ports, *answers.values())

        async def venue(index: int) -> messages.Venue:
            await answered
            self._devices.update({address: one.result() for address, one in answers.items()})
            return messages.Venue(ports.result()[index], os.urandom(8).hex(), self._devices)

        tasks = [asyncio.create_task(venue(index)) for index in range(count)]
        for task in tasks:
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return tasks
