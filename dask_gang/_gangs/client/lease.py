"""A gang's lease, on its owner's side."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from distributed import Client

from dask_gang._channel.messages import handles
from dask_gang._dask.client import timeout_of
from dask_gang._dask.patches import Feature, require
from dask_gang._data.parts import Parts
from dask_gang._errors import GangError
from dask_gang._gangs import messages
from dask_gang._gangs.client import inputs
from dask_gang._gangs.client.block import SUBMISSIONS
from dask_gang._hosting.processes.messages import AwaitExits
from dask_gang._hosting.processes.printing import PrintingLease
from dask_gang._leases.client import GANGS
from dask_gang._leases.messages import Preempting
from dask_gang._runtime import clients, scope
from dask_gang._spec import GangSpec

logger = logging.getLogger("dask_gang")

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
        """Release the gang, and have the client's ``close`` wait until its processes have ended.

        The cluster may be closed next, which would kill processes that are still saving.
        """
        ends_well = self.state == "held" and not aborted
        await super().release(aborted=aborted, cause=cause)
        if ends_well and self.error is None and self.spec["isolation"] == "process":
            with suppress(GangError):  # The client has closed.
                what = f"the exit of the processes of {self.id}"
                clients.attachment_of(self.client).before_closing(self._await_exits, what)

    async def _await_exits(self) -> None:
        with suppress(GangError):  # The processes have gone with their worker or the cluster.
            patience = timeout_of(self.client)
            for address in await self.channel.ask(AwaitExits(self.id, patience)):
                text = "The processes of %s may not have ended: worker %s is silent after %g s"
                logger.warning(text, self.id, address, patience)

    @handles(Preempting)
    def _on_preempting(self, message: Preempting) -> None:
        self.preempted = message.preempted

    @handles(messages.Homes)
    def _on_homes(self, message: messages.Homes) -> None:
        self._homes = message.homes
