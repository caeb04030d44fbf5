"""The stream between a worker and its child."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from dask_gang._channel.messages import Question
from dask_gang._channel.stream import Stream
from dask_gang._channel.wire import SocketWire
from dask_gang._hosting.processes.parcels import Claimed, Parcel, Parcels

T = TypeVar("T")
U = TypeVar("U")


class Pipe(Stream):
    """A stream on a socket, with a second socket for the `parcels` of large values."""

    def __init__(
        self, messages: socket.socket, parcels: socket.socket, receive: Callable[[Any], object]
    ) -> None:
        super().__init__(SocketWire(messages), receive)
        self.parcels = Parcels(parcels)

    async def pack(self, value: Any, what: str) -> Parcel:
        return await asyncio.to_thread(self.parcels.pack, value, what)

    async def ask_parcel(self, question: Question[tuple[Any, Parcel]]) -> tuple[Any, Claimed]:
        return await self.ask_and_claim(question, lambda to: (to[0], self.parcels.claim(to[1])))

    async def ask_and_claim(self, question: Question[T], claim: Callable[[T], U]) -> U:
        """`ask`, and claim the descriptors of the answer, even if the caller is cancelled."""

        async def ask() -> U:
            return claim(await self.ask(question))

        claiming = asyncio.ensure_future(ask())
        claiming.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(claiming)
