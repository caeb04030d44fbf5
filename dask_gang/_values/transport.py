"""The requests that move pieces to and from a worker, whether direct or through the scheduler."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from dask_gang._channel.stream import Stream
from dask_gang._dask.buffers import as_frames, own_frames
from dask_gang._runtime.loops import together
from dask_gang._values import chunks, memory, messages
from dask_gang._values.chunks import Chunk
from dask_gang._values.memory import Block
from dask_gang._values.pieces import Label

T = TypeVar("T")

#: A function that makes one request to a worker, with the arguments of `PieceService._serve`.
Handler = Callable[..., Awaitable[Any]]

#: This many chunks of one transfer are on their way at a time.
WINDOW = 2
#: After `_SUSPICION` seconds a wait pings the worker, and takes it for frozen if there is no answer
#: within `_PATIENCE` more.
_SUSPICION, _PATIENCE = 1.0, 2.0


class Frozen(OSError):
    pass


def handler_of(rpc: Any) -> Handler:
    """The `Handler` behind ``rpc``. It sends plain bytes, whatever the client's ``serializers``."""

    def call(**request: object) -> Awaitable[Any]:
        return rpc.gang_bulk(serializers=["dask"], deserializers=["dask"], **request)  # type: ignore[no-any-return]

    return call


async def borrow(handler: Handler, labels: Sequence[Label]) -> list[Block] | None:
    """Wait until the worker has the pieces, and open its memory. None if that is not possible."""
    places = await handler(share=[id for id, _ in labels], host=memory.host())
    if places is not None:
        with suppress(OSError):
            return memory.borrow([tuple(one) for one in places], [size for _, size in labels])
    return None


async def take(
    handler: Handler, labels: Sequence[Label], address: str, may_borrow: bool = True
) -> list[Block]:
    """Get a value that nobody else wants: `borrow` it, or else read it whole in one request."""
    if not labels:
        return []
    if may_borrow and (blocks := await borrow(handler, labels)):
        return blocks
    frames = await handler(read=[id for id, _ in labels])
    return [Block(frame) for frame in own_frames(frames, address)]


async def read_chunks(
    handler: Handler, labels: Sequence[Label], address: str, blocks: Sequence[Block]
) -> None:
    targets = {id: block for (id, _), block in zip(labels, blocks, strict=True)}

    async def read(chunk: Chunk) -> None:
        frames = own_frames(await handler(chunk=chunk), address)
        for id, start, part in chunks.split(chunk, *frames):
            targets[id].write(start, part)

    await _in_chunks(labels, read)


async def write_chunks(
    handler: Handler,
    labels: Sequence[Label],
    read: Callable[[Chunk], Awaitable[memoryview]],
    window: int = WINDOW,
) -> None:
    async def write(chunk: Chunk) -> None:
        await handler(chunk=chunk, frames=as_frames([await read(chunk)]))

    await _in_chunks(labels, write, window)


async def _in_chunks(
    labels: Sequence[Label], move: Callable[[Chunk], Awaitable[None]], window: int = WINDOW
) -> None:
    rest = chunks.cut(labels)

    async def work() -> None:
        for chunk in rest:
            await move(chunk)

    await together([work() for _ in range(window)])


async def until_done_or_frozen(work: asyncio.Future[Any], address: str, scheduler: Stream) -> None:
    """Wait for ``work``, but only while the worker answers. A slow link is no reason to stop."""
    while not (await asyncio.wait([work], timeout=_SUSPICION))[0]:
        ping = scheduler.ask(messages.PingWorker(address, _PATIENCE))
        ping.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([work, ping], return_when=asyncio.FIRST_COMPLETED)
        if work.done() or ping.exception() or not ping.result():
            return


async def unless_frozen(work: Coroutine[Any, Any, T], address: str, scheduler: Stream) -> T:
    """Await ``work``. If the worker stops answering, cancel it and raise `Frozen`."""
    task = asyncio.ensure_future(work)
    try:
        await until_done_or_frozen(task, address, scheduler)
        if not task.done():
            raise Frozen(f"worker {address} does not answer")
        return task.result()
    finally:
        task.cancel()
