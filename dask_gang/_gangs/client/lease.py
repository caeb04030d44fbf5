"""A gang's lease, on its owner's side."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from distributed import Client

from dask_gang._channel.messages import handles
from dask_gang._dask.patches import Feature, require
from dask_gang._data.parts import Parts
from dask_gang._errors import GangError
from dask_gang._gangs import messages
from dask_gang._gangs.client import inputs
from dask_gang._gangs.client.block import SUBMISSIONS
from dask_gang._hosting.processes.messages import AwaitExits, StopExits
from dask_gang._hosting.processes.printing import PrintingLease
from dask_gang._leases.client import GANGS
from dask_gang._leases.messages import Preempting
from dask_gang._runtime import scope
from dask_gang._spec import GangSpec

_NO_DATA = Parts()


class GangLease(PrintingLease):
    def __init__(self, client: Client, spec: GangSpec) -> None:
        require(Feature.GANGS)
        scope.step_aside()
        super().__init__(client, "gang")
        self.spec = spec
        self.preempted = False
        self._homes: Sequence[str] = ()

    async def take(self, parts: Parts = _NO_DATA, again: bool = False) -> Parts:
        """Wait for the workers. Return ``parts`` with the member that gets each."""
        self.state = "starting"
        request = messages.Reserve(self.spec, parts.keys, again=again)
        await inputs.acquire(self, request, parts.futures)
        self.channel.use(SUBMISSIONS)
        GANGS[self.id] = self
        return replace(parts, homes=tuple(self._homes))

    async def release(self, *, aborted: bool = False, cause: BaseException | None = None) -> None:
        """A good end waits for its processes, since the owner may close the cluster next."""
        waits = self.state == "held" and not aborted and self.spec["isolation"] == "process"
        try:
            await super().release(aborted=aborted, cause=cause)
            if waits and self.error is None:
                await self.channel.ask(AwaitExits(self.id))
        except GangError as error:
            self.error = error
        except asyncio.CancelledError:
            self.channel.send(StopExits(self.id))
            raise

    @handles(Preempting)
    def _on_preempting(self, message: Preempting) -> None:
        self.preempted = message.preempted

    @handles(messages.Homes)
    def _on_homes(self, message: messages.Homes) -> None:
        self._homes = message.homes
