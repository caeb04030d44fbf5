"""The client's part: it writes the pieces of arguments and reads those of results."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from distributed import Client

from dask_gang._bulk import chunks, messages, packing
from dask_gang._bulk.chunks import Chunk
from dask_gang._bulk.packing import Label, Piece, Reference
from dask_gang._channel.client import Channel, open_channel_of
from dask_gang._channel.messages import Receiver, handles
from dask_gang._channel.reach import try_directly
from dask_gang._dask.buffers import as_frames, empty_buffer, own_frames
from dask_gang._dask.client import scheduler_of
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._runtime.loops import Callback, post

T = TypeVar("T")

#: A client has at most this many chunks on their way through the scheduler. One transfer has
#: fewer, so that a worker that does not answer leaves room for the others.
_WINDOW, _WINDOW_OF_ONE = 3, 2
_CAUSE_PATIENCE = 5


class _First(NamedTuple):
    """The worker to which a piece was relayed, and from which others get it once that is done."""

    channel: Channel
    address: str
    done: asyncio.Event


_windows: weakref.WeakKeyDictionary[Channel, asyncio.Semaphore] = weakref.WeakKeyDictionary()
#: The channels whose scheduler knows that workers keep pieces for them.
_keepers: weakref.WeakSet[Channel] = weakref.WeakSet()
_firsts: weakref.WeakKeyDictionary[Piece, _First] = weakref.WeakKeyDictionary()


class Transfers(Receiver):
    """Those for one actor or run. Everything here runs on the client's loop."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: set[asyncio.Task[Any]] = set()
        self._collected: dict[str, tuple[Reference, list[memoryview]]] = {}
        #: For each piece that workers keep, what makes each of them drop it.
        self._kept: weakref.WeakKeyDictionary[Piece, dict[str, Callback]]
        self._kept = weakref.WeakKeyDictionary()
        #: The workers to which the last transfer went directly.
        self._reached: set[str] = set()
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

    def put(self, ticket: str, reference: Reference, views: list[memoryview]) -> None:
        """Take the pieces of a result that have come in another way."""
        self._collected[ticket] = reference, views

    def take(self, ticket: str) -> list[memoryview]:
        """The pieces that were collected for this ticket, in place of `load`."""
        return self._collected.pop(ticket)[1]

    def close(self) -> None:
        self._closed = True
        self._collected.clear()
        while self._kept:
            piece, drops = self._kept.popitem()
            if piece in _firsts and _firsts[piece].address in drops:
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
            ids, frames = [p.id for p in wanted], as_frames([p.data for p in wanted])
            answer = await self._directly(address, write=ids, frames=frames, keepers=keepers)
            if answer is not None:
                return {}
        return await self._relay(wanted, address, message.may_refer)

    async def _relay(
        self, wanted: Sequence[Piece], address: str, may_refer: bool
    ) -> Mapping[str, str]:
        """Write pieces in chunks, except those for which it returns a worker that has them."""

        def firsts() -> dict[str, _First]:
            found = ((piece.id, _firsts.get(piece)) for piece in wanted if may_refer)
            return {id: one for id, one in found if one and one.channel is self._channel}

        while coming := [one.done for one in firsts().values() if not one.done.is_set()]:
            await coming[0].wait()
        holders = {id: one.address for id, one in firsts().items() if one.address != address}
        own = {piece.id: piece for piece in wanted if piece.id not in holders}
        kept = [p for p in wanted if p.uses > 1 or (p.is_for_many and p.id in own)]
        keepers = {piece.id: self._keeper(piece, address) for piece in kept}
        mine = _First(self._channel, address, asyncio.Event())
        _firsts.update({piece: mine for piece in kept if piece.id in own})

        async def write(chunk: Chunk) -> None:
            frame = chunks.join([own[id].data[start:end] for id, start, end in chunk])
            await self._relayed(address, chunk=chunk, frames=as_frames([frame]))

        try:
            if keepers:
                await self._relayed(address, keepers=keepers)
            await self._in_chunks([(id, len(piece.data)) for id, piece in own.items()], write)
        except BaseException:
            for piece in kept:
                if _firsts.get(piece) is mine:
                    del _firsts[piece]
            raise
        finally:
            mine.done.set()
        return holders

    async def _collect(self, message: messages.Collect) -> bool:
        address, reference = message.address, Reference(*message.reference)
        ids, frames = [id for id, _ in reference.labels()], None
        if ids and await self._reaches(address, ids[0]):
            frames = await self._directly(address, read=ids)
        views = own_frames(frames, address) if frames else await self._read(address, reference)
        self._collected[message.ticket] = reference, views
        return True

    async def _read(self, address: str, reference: Reference) -> list[memoryview]:
        views = {id: empty_buffer(size) for id, size in reference.labels()}

        async def read(chunk: Chunk) -> None:
            frames = own_frames(await self._relayed(address, chunk=chunk), address)
            for id, start, part in chunks.split(chunk, *frames):
                views[id][start : start + len(part)] = part

        await self._in_chunks(reference.labels(), read)
        return list(views.values())

    async def _directly(self, address: str, **request: object) -> Sequence[memoryview] | None:
        """The worker's answer, or None if the connection has failed."""
        try:
            frames = await self._rpc(address).gang_bulk(**request)
        except OSError:
            self._reached.discard(address)
            return None
        self._reached.add(address)
        return list(frames)

    async def _relayed(self, address: str, **request: object) -> Sequence[memoryview]:
        frames = await scheduler_of(self._client).gang_bulk(address=address, request=request)
        if frames is None:
            # If it has died, that ends the call with a better error, and this transfer with it.
            await asyncio.sleep(_CAUSE_PATIENCE)
            raise WorkerLostError(f"the scheduler cannot reach worker {address}")
        return list(frames)

    async def _in_chunks(
        self, labels: Sequence[Label], move: Callable[[Chunk], Awaitable[None]]
    ) -> None:
        window = _windows.setdefault(self._channel, asyncio.Semaphore(_WINDOW))
        rest = chunks.cut(labels)

        async def work() -> None:
            for chunk in rest:
                async with window:
                    await move(chunk)

        tasks = [asyncio.ensure_future(work()) for _ in range(_WINDOW_OF_ONE)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _reaches(self, address: str, piece: str) -> bool:
        if address in self._reached:
            return True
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
