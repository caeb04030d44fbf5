"""The pieces on a worker: those that its hosts wait for, keep for later calls, or offer."""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet, WeakValueDictionary

from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.stream import Stream
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.buffers import as_frames, own_frames
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError
from dask_gang._runtime.loops import together
from dask_gang._values import chunks, memory, messages, pieces, transport
from dask_gang._values.chunks import Chunk
from dask_gang._values.memory import Block, Place
from dask_gang._values.messages import OWNER, Sources, Supply
from dask_gang._values.pieces import Bulk, Label, Reference

_GONE = "the call was cancelled"


@dataclass
class _Arrival:
    """A piece that has come to this worker, or is wanted here."""

    block: Block | None = None
    is_whole: bool = False
    #: How many calls wait for the piece, and whether more than one may get it.
    takers: int = 0
    is_for_many: bool = False
    #: Whether the piece stays after those calls, and the client whose leaving drops it.
    is_kept: bool = False
    keeper: str | None = None
    is_dropped: bool = False
    #: While the piece is being fetched: an event that is set once it is whole or the attempt fails.
    attempt: asyncio.Event | None = None
    #: The offsets of the spans that chunks have brought so far, and their total bytes.
    starts: set[int] = field(default_factory=set)
    arrived: int = 0

    def add(self, start: int, part: memoryview) -> None:
        """Write one span. It may come twice, since the transfer for a cancelled call goes on."""
        if self.block is not None and not self.is_whole and start not in self.starts:
            self.block.write(start, part)
            self.starts.add(start)
            self.arrived += len(part)
            if self.arrived == self.block.size:
                self.complete(self.block)

    def complete(self, block: Block) -> None:
        if not self.is_whole:
            self.block, self.is_whole = block, True
            self.end_attempt()

    def end_attempt(self) -> None:
        attempt, self.attempt = self.attempt, None
        if attempt is not None:
            attempt.set()


class Pieces(WorkerService):
    """How a host gets large arguments and returns large results, on a worker or in a child."""

    async def receive_pieces(self, host: str, reference: Reference) -> list[Block]:
        """Get the bytes for each label of an argument of this host."""
        raise NotImplementedError

    async def deliver(self, host: str, value: Bulk) -> str:
        """Have the host's owner collect a result. Return the owner's ticket for it."""
        raise NotImplementedError


class PieceService(Pieces):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.entries: dict[str, _Arrival] = {}
        self.address: str = self.worker.contact_address or self.worker.address
        #: A lock for each `Reference.origin`, so that no call asks for pieces that are on their
        #: way.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        #: The clients for which an `AwaitLeaving` is open.
        self._keepers: set[str] = set()
        #: The direct links to owners that can open this worker's shared memory.
        self._borrowers: WeakSet[Stream] = WeakSet()
        agent.teardown.enter_context(handling(self.worker.handlers, messages.HANDLER, self._serve))

    async def receive_pieces(self, host: str, reference: Reference) -> list[Block]:
        def ask(supply: Supply) -> Awaitable[Sources | None]:
            return self.agent.stream_for(host).ask(supply)

        return await self.receive_from(ask, host, reference)

    async def receive_from(
        self, ask: Callable[[Supply], Awaitable[Sources | None]], id: str, reference: Reference
    ) -> list[Block]:
        """Like `receive_pieces`, from the owner that ``ask`` reaches. ``id`` goes into `Supply`."""
        labels = reference.labels()
        for piece, _ in labels:
            entry = self.entries.setdefault(piece, _Arrival())
            entry.takers += 1
            entry.is_for_many |= entry.takers > 1
        try:
            async with self._turns.setdefault(reference.origin, asyncio.Lock()):
                failed: list[str] = []
                while missing := {p: size for p, size in labels if not self.entries[p].is_whole}:
                    supply = Supply(id, self.address, memory.host(), [*missing.items()], failed)
                    if not (failures := await self._attempt(partial(ask, supply), missing)):
                        break
                    failed = [*failed, *failures]
            return [self._block(piece) for piece, _ in labels]
        finally:
            for piece, _ in labels:
                self.entries[piece].takers -= 1
                self._forget_if_unused(piece)

    async def deliver(self, host: str, value: Bulk) -> str:
        stream, ticket = self.agent.stream_for(host), uuid.uuid4().hex
        places = await pieces.share(value.pieces) if stream in self._borrowers else None
        has_borrowed = await stream.ask(
            messages.Collect(host, self.address, memory.host(), value.reference, ticket, places)
        )
        if has_borrowed is None:
            raise GangError(_GONE)
        if has_borrowed and stream is not self.agent.stream:
            self._borrowers.add(stream)
        else:
            self._borrowers.discard(stream)
        return ticket

    def drop(self, id: str) -> None:
        if entry := self.entries.get(id):
            entry.is_kept, entry.is_dropped = False, True
            self._forget_if_unused(id)

    async def _attempt(
        self, ask: Callable[[], Awaitable[Sources | None]], sizes: dict[str, int]
    ) -> list[str]:
        """Ask the owner once and fetch from the sources that it names. Return those that failed."""
        empty = [id for id in sizes if self.entries[id].block is None]
        for id, block in zip(empty, memory.allocate([sizes[id] for id in empty]), strict=True):
            self.entries[id].block = block
        for id in sizes:
            self.entries[id].attempt = self.entries[id].attempt or asyncio.Event()
        try:
            if (answer := await ask()) is None:
                raise GangError(_GONE)
            return await self._fetch(Sources(*answer), sizes)
        finally:
            for id in sizes:
                self.entries[id].end_attempt()

    async def _fetch(self, sources: Sources, sizes: dict[str, int]) -> list[str]:
        failed: list[str] = []
        self._keep(sources.kept, sources.keeper)
        if places := sources.places:
            try:
                self._store(places, memory.borrow([*places.values()], [sizes[id] for id in places]))
            except OSError:
                failed.append(OWNER)

        async def fetch(holder: str, labels: list[Label]) -> None:
            try:
                await transport.unless_frozen(self._pull(holder, labels), holder, self.agent.stream)
            except (OSError, GangError):
                failed.append(holder)

        elsewhere = defaultdict(list)
        for id, holder in sources.holders.items():
            elsewhere[holder].append((id, sizes[id]))
        if elsewhere:
            await together([fetch(*both) for both in elsewhere.items()])
        return failed

    async def _pull(self, holder: str, labels: list[Label]) -> None:
        handler = transport.handler_of(self.worker.rpc(holder))
        if (blocks := await transport.borrow(handler, labels)) is None:
            blocks = memory.allocate([size for _, size in labels])
            await transport.read_chunks(handler, labels, holder, blocks)
        self._store([id for id, _ in labels], blocks)

    def _store(self, ids: Iterable[str], blocks: Iterable[Block]) -> None:
        for id, block in zip(ids, blocks, strict=True):
            if entry := self.entries.get(id):
                entry.complete(block)

    def _keep(self, ids: Sequence[str], keeper: str | None) -> None:
        for entry in (self.entries[id] for id in ids):
            entry.is_kept, entry.is_for_many, entry.keeper = not entry.is_dropped, True, keeper
        # Ask after marking the pieces, so that they are dropped even if the client has already
        # left.
        if ids and keeper is not None and keeper not in self._keepers:
            self._keepers.add(keeper)
            left = self.agent.stream.ask(messages.AwaitLeaving(keeper))
            left.add_done_callback(partial(self._keeper_left, keeper))

    def _keeper_left(self, keeper: str, answer: asyncio.Future[None]) -> None:
        # Drop the pieces also if the stream has closed, since nobody could then say when to.
        answer.exception()
        self._keepers.remove(keeper)
        for id in [id for id, entry in self.entries.items() if entry.keeper == keeper]:
            self.drop(id)

    def _forget_if_unused(self, id: str) -> None:
        entry = self.entries[id]
        if not entry.takers and not (entry.is_kept and entry.is_whole):
            del self.entries[id]

    def _block(self, id: str) -> Block:
        """The block of a piece that has arrived here, or that this process offers."""
        if (entry := self.entries.get(id)) is None:
            if piece := pieces.by_id.get(id):
                return piece.block
        elif entry.is_whole and entry.block is not None:
            entry.block.is_for_many = entry.is_for_many
            return entry.block
        raise GangError(f"worker {self.address} no longer has the data")

    def _serve(
        self,
        knows: str = "",
        share: Sequence[str] = (),
        host: str | None = None,
        read: Sequence[str] = (),
        write: Sequence[str] = (),
        frames: Sequence[memoryview] = (),
        chunk: Chunk | None = None,
    ) -> object:
        """The RPC handler that moves pieces. ``share``, ``read`` and ``write`` list whole ones.

        A ``chunk`` is written if it comes with its frame, and else read. ``knows`` only asks
        whether this is the worker that has or wants a piece.
        """
        if knows:
            return knows in self.entries or knows in pieces.by_id
        if share:
            return self._share(share, host)
        if read:
            return as_frames([self._block(id).view() for id in read])
        if chunk and not frames:
            return as_frames([chunks.join([self._block(id).read(*span) for id, *span in chunk])])
        arrived = own_frames(frames, self.address)
        if not chunk:
            self._store(write, map(Block, arrived))
            return ()
        for id, start, part in chunks.split(chunk, *arrived):
            if entry := self.entries.get(id):
                entry.add(start, part)
        return ()

    async def _share(self, ids: Sequence[str], host: str | None) -> list[Place] | None:
        """Wait until the pieces are here. Return their places if ``host`` is this machine."""
        for entry in filter(None, map(self.entries.get, ids)):
            entry.is_for_many = True
            if entry.attempt is not None:
                await entry.attempt.wait()
        blocks = [self._block(id) for id in ids]
        if host is None or host != memory.host():
            return None
        with suppress(KeyError):
            if not any(id in self.entries for id in ids):
                return await pieces.share([pieces.by_id[id] for id in ids])
        return memory.places_of(blocks)

    @handles(messages.DropPiece)
    def _drop(self, message: messages.DropPiece) -> None:
        self.drop(message.piece)

    def disconnected(self, problem: Problem) -> None:
        for id in list(self.entries):
            self.drop(id)
