"""The pieces on a worker: those that its hosts wait for, keep for later calls, or offer."""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from dask_gang._bulk import messages
from dask_gang._bulk.chunks import Chunk, join, split
from dask_gang._bulk.packing import Label, Reference
from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.buffers import as_frames, empty_buffer, own_frames
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError

_GONE = "the call was cancelled"


class Received(NamedTuple):
    """The data of one piece. If it is ``shared``, whoever may change it has to copy it first."""

    view: memoryview
    shared: bool


@dataclass
class _HeldPiece:
    size: int
    data: memoryview | None = None
    complete: bool = False
    #: How many calls wait for it, and whether more than one has ever wanted it.
    takers: int = 0
    shared: bool = False
    #: The client that will say when it is no longer needed.
    keeper: str | None = None
    dropped: bool = False
    #: Where the spans start that chunks have brought, and how many bytes those have.
    starts: set[int] = field(default_factory=set)
    arrived: int = 0

    def add(self, start: int, part: memoryview) -> None:
        """A span may come twice, since the transfer for a cancelled call goes on."""
        if not self.complete and start not in self.starts:
            self.data = self.data or empty_buffer(self.size)
            self.data[start : start + len(part)] = part
            self.starts.add(start)
            self.arrived += len(part)
            self.complete = self.arrived == self.size


class Pieces(WorkerService):
    """What a host needs, on a worker or in a child."""

    async def receive_pieces(self, host: str, reference: Reference) -> list[Received]:
        """Get the data for each label of an argument of this host."""
        raise NotImplementedError

    async def deliver(self, host: str, reference: Reference, views: Sequence[memoryview]) -> str:
        """Have the owner of this host collect a result, and return its ticket for that."""
        raise NotImplementedError


class PieceService(Pieces):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.entries: dict[str, _HeldPiece] = {}
        self._address: str = self.worker.contact_address or self.worker.address
        #: One request at a time goes to each origin, so that none asks for what is on its way.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        agent.teardown.enter_context(handling(self.worker.handlers, messages.HANDLER, self._serve))

    async def receive_pieces(self, host: str, reference: Reference) -> list[Received]:
        labels = reference.labels()
        entries = [self.entries.setdefault(id, _HeldPiece(size)) for id, size in labels]
        for entry in entries:
            entry.takers += 1
            entry.shared |= entry.takers > 1
        try:
            async with self._turns.setdefault(reference.origin, asyncio.Lock()):
                for may_refer in (True, False):
                    if missing := [one for one in dict.fromkeys(labels) if self._lacks(one)]:
                        await self._request(host, missing, may_refer)
            return [Received(self._data(id), self.entries[id].shared) for id, _ in labels]
        finally:
            for (id, _), entry in zip(labels, entries, strict=True):
                entry.takers -= 1
                self._forget_if_unused(id)

    async def deliver(self, host: str, reference: Reference, views: Sequence[memoryview]) -> str:
        offers = {id: view for (id, _), view in zip(reference.labels(), views, strict=True)}
        self.entries.update({id: _HeldPiece(len(v), v, True, takers=1) for id, v in offers.items()})
        try:
            collect = messages.Collect(host, self._address, reference, uuid.uuid4().hex)
            if not await self.agent.stream_for(host).ask(collect):
                raise GangError(_GONE)
            return collect.ticket
        finally:
            for id in offers:
                del self.entries[id]

    def _lacks(self, label: Label) -> bool:
        return not self.entries[label[0]].complete

    async def _request(self, host: str, labels: Sequence[Label], may_refer: bool) -> None:
        supply = messages.Supply(host, self._address, labels, may_refer)
        holders = await self.agent.stream_for(host).ask(supply)
        if holders is None:
            raise GangError(_GONE)
        elsewhere = defaultdict(list)
        for id, holder in holders.items():
            elsewhere[holder].append(id)
        for holder, ids in elsewhere.items():
            with suppress(OSError, GangError):  # The owner is asked again.
                self._store(ids, await self.worker.rpc(holder).gang_bulk(read=ids))

    def _store(self, ids: Sequence[str], frames: Sequence[memoryview]) -> None:
        for id, frame in zip(ids, own_frames(frames, self._address), strict=True):
            if (entry := self.entries.get(id)) and not entry.complete:
                entry.data, entry.complete = frame, True

    def _keep(self, id: str, keeper: str | None) -> None:
        if keeper is not None and (entry := self.entries.get(id)) and not entry.dropped:
            entry.keeper, entry.shared = keeper, True

    def _forget_if_unused(self, id: str) -> None:
        entry = self.entries[id]
        if not entry.takers and entry.keeper is None:
            del self.entries[id]

    def _data(self, id: str) -> memoryview:
        if (entry := self.entries.get(id)) is None or not entry.complete:
            raise GangError(f"worker {self._address} no longer has the data")
        assert entry.data is not None
        return entry.data

    def _serve(
        self,
        knows: str = "",
        read: Sequence[str] = (),
        write: Sequence[str] = (),
        frames: Sequence[memoryview] = (),
        keepers: Mapping[str, str] | None = None,
        chunk: Chunk | None = None,
    ) -> object:
        """Dask's handler. ``read`` and ``write`` name whole pieces.

        A ``chunk`` is written if it comes with its frame, and else read. ``knows`` only asks
        whether this is the worker that has or wants a piece.
        """
        if knows:
            return knows in self.entries
        for id, keeper in (keepers or {}).items():
            self._keep(id, keeper)
        if chunk and not frames:
            return as_frames([join([self._data(id)[start:end] for id, start, end in chunk])])
        if chunk:
            for id, start, part in split(chunk, *own_frames(frames, self._address)):
                if entry := self.entries.get(id):
                    entry.add(start, part)
            return ()
        self._store(write, frames)
        views = [self._data(id) for id in read]
        for id in read:  # They are sent from this memory, after a call here may have begun.
            self.entries[id].shared = True
        return as_frames(views)

    @handles(messages.DropPiece)
    def _drop(self, message: messages.DropPiece) -> None:
        if entry := self.entries.get(message.piece):
            entry.keeper, entry.dropped = None, True
            self._forget_if_unused(message.piece)

    @handles(messages.KeeperLeft)
    def _keeper_left(self, message: messages.KeeperLeft) -> None:
        for id in [id for id, entry in self.entries.items() if entry.keeper == message.keeper]:
            self._drop(messages.DropPiece(self._address, id))

    def disconnected(self, problem: Problem) -> None:
        for id in list(self.entries):
            self._drop(messages.DropPiece(self._address, id))
