"""Collects the stack trace of each rank of a gang."""

from __future__ import annotations

import asyncio

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._gangs.messages import GetPinnedStack, GetStacks, host_id
from dask_gang._hosting.scheduler import HostedActor, HostingService
from dask_gang._hosting.stacks import NOT_RUNNING
from dask_gang._leases.lease import Lease
from dask_gang._leases.scheduler import LeaseService
from dask_gang._text import listing, printable


class StackService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._hosting = hub.service(HostingService)

    @handles(GetStacks)
    async def stacks(self, message: GetStacks, peer: Peer | None = None) -> list[str]:
        gang = self._find(message.gang)
        each = (gang.own_gang or gang).spec["ranks_per_worker"]
        members = [str(address) for address in gang.names for _ in range(each)]
        work = [gang, *(one for one in self._leases.leases.values() if one.gang is gang)]
        work = [lease for lease in work if not lease.waiting]
        stacks = await asyncio.gather(
            *(self._stack(gang, work, index, address) for index, address in enumerate(members))
        )
        return [
            f"Rank {index} on worker {address}:\n{stack}"
            for index, (address, stack) in enumerate(zip(members, stacks, strict=True))
        ]

    def _find(self, wanted: str) -> Lease:
        """The gang, run or turn with this id, or else the one gang with this name."""
        granted = [
            one for one in self._leases.leases.values() if one.on_workers and not one.waiting
        ]
        found = [one for one in granted if one.shown_id == wanted]
        found = found or [one for one in granted if one.kind == "gang" and one.name == wanted]
        if len(found) > 1:
            ids = listing([one.shown_id for one in found])
            raise ValueError(f"several gangs are named '{printable(wanted)}'. Give one of {ids}.")
        if not found:
            raise ValueError(f"no gang '{printable(wanted)}' holds workers; see status()")
        return found[0]

    async def _stack(self, gang: Lease, work: list[Lease], index: int, address: str) -> str:
        """The stack of this rank of a run or trainer, or else of an actor such as a trial."""
        for lease in work:
            if host := self._hosting.hosts.get(host_id(lease.id, index)):
                return await self._hosting.stack_of(host)
        if (worker := self.hub.workers.get(address)) is None:
            return "  Its worker has gone.\n"
        turns = [lease.id for lease in work if lease.kind == "turn"]
        if turns and (stack := await self._hosting.ask_for_stack(worker, GetPinnedStack(turns))):
            return stack
        for host in self._hosting.hosts.values():
            if isinstance(host, HostedActor) and host.lease is gang and host.worker is worker:
                return await self._hosting.stack_of(host)
        return NOT_RUNNING
