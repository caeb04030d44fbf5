"""The client's part: it writes the pieces of arguments and reads those of results."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from distributed import Client

from dask_gang._bulk import messages, packing
from dask_gang._bulk.packing import Piece, Reference
from dask_gang._channel.client import Channel, open_channel_of
from dask_gang._channel.messages import Receiver, handles
from dask_gang._channel.reach import try_directly
from dask_gang._dask.buffers import as_frames, empty_buffer, own_frames
from dask_gang._dask.client import scheduler_of
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._runtime.loops import Callback, post

T = TypeVar("T")

#: A client has at most this many chunks of this many bytes on their way through the scheduler.
_WINDOW, _CHUNK = 3, 2**22
_CAUSE_PATIENCE = 5

_windows: weakref.WeakKeyDictionary[Channel, asyncio.Semaphore] = weakref.WeakKeyDictionary()
#: The channels whose scheduler knows that workers keep pieces for them.
_keepers: weakref.WeakSet[Channel] = weakref.WeakSet()
#: For each piece that was relayed and is kept: the first worker to get it, and when it has it.
_firsts: weakref.WeakKeyDictionary[Piece, tuple[Channel, str, asyncio.Event]]
_firsts = weakref.WeakKeyDictionary()


class Transfers(Receiver):
    """Those for one actor or run. Everything here runs on the client's loop."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: set[asyncio.Task[Any]] = set()
        self._collected: dict[str, tuple[Reference, list[memoryview]]] = {}
        #: For each piece that workers keep, what makes each of them drop it.
        self._kept: weakref.WeakKeyDictionary[Piece, dict[str, Callback]]
        self._kept = weakref.WeakKeyDictionary()
        self._closed = False

    @handles(messages.Supply)
    def supply(self, message: messages.Supply) -> Awaitable[Mapping[str, str]]:
        return self._track(self._supply(message))

    @handles(messages.Collect)
    def collect(self, message: messages.Collect) -> Awaitable[bool]:
        return self._track(self._collect(message))

    def load(self, ticket: str) -> Any:
        """The result that was collected for this ticket."""
        return packing.load(*self._collected.pop(ticket))

    def take(self, ticket: str) -> list[memoryview]:
        """The pieces that were collected for this ticket, in place of `load`."""
        return self._collected.pop(ticket)[1]

    def close(self) -> None:
        self._closed = True
        self._collected.clear()
        while self._kept:
            piece, drops = self._kept.popitem()
            if piece in _firsts and _firsts[piece][1] in drops:
                del _firsts[piece]
            for drop in drops.values():
                drop()
        for task in self._tasks:
            task.cancel()

    @property
    def _channel(self) -> Channel:
        if (channel := open_channel_of(self._client)) is None:
            raise GangError("the connection to the scheduler was lost")
        return channel

    def _rpc(self, address: str) -> Any:
        return self._client.rpc(address)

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

    async def _supply(self, message: messages.Supply) -> Mapping[str, str]:
        address = message.address
        wanted = [piece for id, _ in message.labels if (piece := packing.pieces.get(id))]
        if len(wanted) < len(message.labels):
            raise GangError("the call was cancelled")
        if await self._reaches(address, wanted[0].id):
            keepers = {p.id: self._keeper(p, address) for p in wanted if p.uses > 1}
            frames = as_frames([piece.data for piece in wanted])
            with suppress(OSError):
                ids = [piece.id for piece in wanted]
                await self._rpc(address).gang_bulk(write=ids, frames=frames, keepers=keepers)
                return {}
        holders = {}
        for piece in wanted:
            if holder := await self._relay(piece, address, message.may_refer):
                holders[piece.id] = holder
        return holders

    async def _relay(self, piece: Piece, address: str, may_refer: bool) -> str | None:
        """Write a piece in chunks, or return the address of a worker that has it."""
        keeper = self._keeper(piece, address) if piece.uses > 1 else None
        while may_refer and (first := _firsts.get(piece)) and first[0] is self._channel:
            await first[2].wait()
            if _firsts.get(piece) is first:
                if first[1] == address:
                    break
                if keeper is not None:
                    await self._relayed(address, keepers={piece.id: keeper})
                return first[1]
        mine = self._channel, address, asyncio.Event()
        if keeper is not None or piece.is_for_many:
            keeper, _firsts[piece] = keeper or self._keeper(piece, address), mine

        async def write(start: int) -> None:
            chunk, keepers = (start, start + _CHUNK), {piece.id: keeper} if keeper else {}
            frames = as_frames([piece.data[slice(*chunk)]])
            await self._relayed(
                address, write=[piece.id], frames=frames, chunk=chunk, keepers=keepers
            )

        try:
            await self._in_chunks(len(piece.data), write)
        except BaseException:
            if _firsts.get(piece) is mine:
                del _firsts[piece]
            raise
        finally:
            mine[2].set()
        return None

    async def _collect(self, message: messages.Collect) -> bool:
        address, reference = message.address, Reference(*message.reference)
        labels, views = reference.labels(), None
        if not labels or await self._reaches(address, labels[0][0]):
            with suppress(OSError):
                frames = await self._rpc(address).gang_bulk(read=[id for id, _ in labels])
                views = own_frames(frames, address)
        if views is None:
            views = [await self._read(address, *label) for label in labels]
        self._collected[message.ticket] = reference, views
        return True

    async def _read(self, address: str, piece: str, size: int) -> memoryview:
        view = empty_buffer(size)

        async def read(start: int) -> None:
            chunk = start, start + _CHUNK
            (view[slice(*chunk)],) = await self._relayed(address, read=[piece], chunk=chunk)

        await self._in_chunks(size, read)
        return view

    async def _relayed(self, address: str, **request: object) -> Sequence[memoryview]:
        frames = await scheduler_of(self._client).gang_bulk(address=address, request=request)
        if frames is None:
            # If it has died, that ends the call with a better error, and this transfer with it.
            await asyncio.sleep(_CAUSE_PATIENCE)
            raise WorkerLostError(f"the scheduler cannot reach worker {address}")
        return list(frames)

    async def _in_chunks(self, size: int, move: Callable[[int], Awaitable[None]]) -> None:
        window = _windows.setdefault(self._channel, asyncio.Semaphore(_WINDOW))
        offsets = iter(range(0, size, _CHUNK))

        async def work() -> None:
            for offset in offsets:
                async with window:
                    await move(offset)

        tasks = [asyncio.ensure_future(work()) for _ in range(min(_WINDOW, size // _CHUNK + 1))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _reaches(self, address: str, piece: str) -> bool:
        # Behind a gateway, the same address may be that of a worker in another cluster.
        probe = partial(self._rpc(address).gang_bulk, knows=piece)
        return await try_directly(self._client, address, probe) is True

    def _keeper(self, piece: Piece, address: str) -> str:
        """Arrange for the worker to drop the piece when it, this object or the client ends."""
        channel, loop = self._channel, asyncio.get_running_loop()
        if channel not in _keepers:
            _keepers.add(channel)
            channel.send(messages.KeepsPieces())
        drop = partial(channel.send, messages.DropPiece(address, piece.id))
        if address not in (drops := self._kept.setdefault(piece, {})):
            drops[address] = finalizer = weakref.finalize(piece, post, loop, drop)
            finalizer.atexit = False
        return str(channel.client.id)
