"""The client's part: it supplies the pieces of arguments, and collects those of results."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from distributed import Client

from dask_gang._channel.client import Channel, open_channel_of
from dask_gang._channel.messages import Receiver, handles
from dask_gang._channel.reach import is_direct_forbidden, try_directly
from dask_gang._dask.buffers import as_frames, empty_buffer
from dask_gang._dask.client import scheduler_of
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._runtime.loops import Callback, post
from dask_gang._values import chunks, memory, messages, pieces, transport
from dask_gang._values.chunks import Chunk
from dask_gang._values.holders import Holders
from dask_gang._values.memory import Block, SharedBlock
from dask_gang._values.messages import OWNER, Sources
from dask_gang._values.pickling import Frames
from dask_gang._values.pieces import Label, Piece, Reference

T = TypeVar("T")

#: A client has at most this many chunks on their way through the scheduler to responsive workers.
#: That is more than one worker may have, so a single frozen worker delays no other.
_WINDOW = transport.WINDOW + 1
#: For how many seconds a transfer to an unreachable worker waits for the news of its death.
_CAUSE_PATIENCE = 5


class _Relay:
    """What the transfers of one channel have in common."""

    def __init__(self) -> None:
        self.window = asyncio.Semaphore(_WINDOW)
        self.windows: weakref.WeakValueDictionary[str, asyncio.Semaphore]
        self.windows = weakref.WeakValueDictionary()
        self.holders: weakref.WeakKeyDictionary[Piece, Holders] = weakref.WeakKeyDictionary()


_relays: weakref.WeakKeyDictionary[Channel, _Relay] = weakref.WeakKeyDictionary()


class Transfers(Receiver):
    """The transfers of one actor or run. Everything here runs on the client's loop."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: set[asyncio.Task[Any]] = set()
        self._collected: dict[str, tuple[Reference, Sequence[Block]]] = {}
        #: For each piece that workers keep, by worker: the function that makes the worker drop it.
        self._kept: weakref.WeakKeyDictionary[Piece, dict[str, Callback]]
        self._kept = weakref.WeakKeyDictionary()
        #: The workers to which the last transfer went directly.
        self._reached: set[str] = set()
        self._closed = False

    @handles(messages.Supply)
    def supply(self, message: messages.Supply) -> Awaitable[Sources]:
        return self._track(self._supply(message))

    @handles(messages.Collect)
    def collect(self, message: messages.Collect) -> Awaitable[bool]:
        return self._track(self._collect(message))

    def take(self, ticket: str) -> Frames:
        """The result that was collected for this ticket."""
        reference, blocks = self._collected.pop(ticket)
        return reference.frames(blocks)

    def put(self, ticket: str, reference: Reference, blocks: Sequence[Block]) -> None:
        """Store, for `take`, the pieces of a result that have arrived without `Collect`."""
        self._collected[ticket] = reference, blocks

    def close(self) -> None:
        self._closed = True
        self._collected.clear()
        while self._kept:
            for drop in self._kept.popitem()[1].values():
                drop()
        for task in self._tasks:
            task.cancel()

    @property
    def _channel(self) -> Channel:
        if (channel := open_channel_of(self._client)) is None:
            raise GangError("the connection to the scheduler was lost")
        return channel

    @property
    def _relay(self) -> _Relay:
        if (channel := self._channel) not in _relays:
            _relays[channel] = _Relay()
        return _relays[channel]

    async def _track(self, transfer: Coroutine[Any, Any, T]) -> T:
        self._tasks.add(task := asyncio.ensure_future(transfer))
        try:
            if not self._closed:
                await asyncio.wait([task])
            if not task.done() or task.cancelled():
                raise GangError("the call was cancelled")
            return task.result()
        finally:
            task.cancel()
            self._tasks.remove(task)

    def _is_near(self, host: str | None) -> bool:
        return host is not None and host == memory.host() and not is_direct_forbidden(self._client)

    async def _supply(self, message: messages.Supply) -> Sources:
        wanted = [piece for id, _ in message.labels if (piece := pieces.by_id.get(id))]
        if len(wanted) < len(message.labels):
            raise GangError("the call was cancelled")
        address, keeper = message.address, str(self._client.id)
        kept = [piece for piece in wanted if piece.uses > 1 or piece.is_for_many]
        for piece in kept:
            self._arrange_drop(piece, address)
        ids = [piece.id for piece in kept]
        is_near = self._is_near(message.host) and OWNER not in message.failed
        if is_near and (places := await pieces.share(wanted)):
            return Sources(
                {p.id: at for p, at in zip(wanted, places, strict=True)}, {}, ids, keeper
            )
        is_direct = await self._reaches(address, wanted[0].id)
        holders = {}
        for piece in kept:
            known = self._relay.holders[piece]
            if holder := known.source_for(address, message.host, message.failed, not is_direct):
                holders[piece.id] = holder
        if own := [piece for piece in wanted if piece.id not in holders]:
            # The worker writes chunks into shared memory, but leaves a whole piece where it
            # arrives. So pieces that it keeps for others go in chunks.
            await self._write(address, own, whole=not kept or message.host is None)
        return Sources({}, holders, ids, keeper)

    async def _write(self, address: str, own: Sequence[Piece], whole: bool) -> None:
        blocks = {piece.id: piece.block for piece in own}
        if whole and address in self._reached:
            frames = as_frames([block.view() for block in blocks.values()])
            with self._falling_back(address):
                return await self._direct(address)(write=list(blocks), frames=frames)  # type: ignore[no-any-return]

        async def read(chunk: Chunk) -> memoryview:
            return chunks.join([blocks[id].read(start, end) for id, start, end in chunk])

        labels = [piece.label for piece in own]
        await transport.write_chunks(partial(self._request, address), labels, read)

    async def _collect(self, message: messages.Collect) -> bool:
        reference = Reference(*message.reference)
        labels, blocks = reference.labels(), None
        if message.places and self._is_near(message.host):
            with suppress(OSError):
                blocks = memory.borrow(message.places, [size for _, size in labels])
        blocks = blocks or await self._read(message.address, message.host, labels)
        self._collected[message.ticket] = reference, blocks
        return any(isinstance(block, SharedBlock) for block in blocks)

    async def _read(self, address: str, host: str | None, labels: list[Label]) -> list[Block]:
        if labels and await self._reaches(address, labels[0][0]):
            with self._falling_back(address):
                direct = self._direct(address)
                return await transport.take(direct, labels, address, self._is_near(host))
        blocks = [Block(empty_buffer(size)) for _, size in labels]
        await transport.read_chunks(partial(self._request, address), labels, address, blocks)
        return blocks

    def _direct(self, address: str) -> transport.Handler:
        return transport.handler_of(self._client.rpc(address))

    @contextmanager
    def _falling_back(self, address: str) -> Iterator[None]:
        """Swallow a failure of the direct connection, so that the caller goes on to the relay."""
        try:
            yield
        except OSError:
            self._reached.discard(address)

    async def _request(self, address: str, **request: object) -> Any:
        if address in self._reached:
            with self._falling_back(address):
                return await self._direct(address)(**request)
        return await self._relayed(address, **request)

    async def _relayed(self, address: str, **request: object) -> Any:
        relay, channel = self._relay, self._channel
        handler = transport.handler_of(scheduler_of(self._client))
        async with relay.windows.setdefault(address, asyncio.Semaphore(transport.WINDOW)):
            sending = None
            try:
                async with relay.window:
                    sending = asyncio.ensure_future(handler(address=address, request=request))
                    await transport.until_done_or_frozen(sending, address, channel)
                answer = await sending
            finally:
                if sending is not None:
                    sending.cancel()
        if answer is None:
            # If the worker has died, that news ends the call with a better error, and cancels this.
            await asyncio.sleep(_CAUSE_PATIENCE)
            raise WorkerLostError(f"the scheduler cannot reach worker {address}")
        return answer

    async def _reaches(self, address: str, piece: str) -> bool:
        if address not in self._reached:
            # Behind a gateway, the same address may be that of a worker in another cluster.
            probe = partial(self._direct(address), knows=piece)
            if await try_directly(self._client, address, probe) is True:
                self._reached.add(address)
        return address in self._reached

    def _arrange_drop(self, piece: Piece, address: str) -> None:
        """Have the worker drop the piece once it is garbage collected here, or on `close`.

        If the client leaves, the worker drops the piece by itself.
        """
        channel, loop = self._channel, asyncio.get_running_loop()
        holders = self._relay.holders.setdefault(piece, Holders())

        def drop(id: str) -> None:
            holders.forget(address)
            channel.send(messages.DropPiece(address, id))

        if address not in (drops := self._kept.setdefault(piece, {})):
            finalizer = weakref.finalize(piece, post, loop, partial(drop, piece.id))
            drops[address], finalizer.atexit = finalizer, False
