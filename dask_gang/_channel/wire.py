"""Carries a stream's packed messages in batches: on a bare socket, or else on one of Dask's comms.

A batch is a msgpack array of what was put on the wire in one turn of the loop.
"""

from __future__ import annotations

import asyncio
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import cast

from distributed.comm import Comm

from dask_gang._dask.comms import close_in_children, iostream_of, take_socket, unsent_bytes
from dask_gang._runtime.loops import post

#: A function that handles a batch, and returns how many messages it had.
Take = Callable[[bytes | memoryview], int]

_BATCH_BYTES = 2**24
_MESSAGES_A_TURN = 16
_INBOX_BYTES = 2**15
#: A burst leaves in batches of this many messages, so that both sides work on it at the same time.
_BURST = 32
#: A closing wire drops its unsent bytes if the peer reads none for this many seconds.
_LINGER = 1.5
_LENGTH = struct.Struct("!Q")
#: The start of a msgpack array: this marker, and the number of its items.
_ARRAY, _ARRAY_MARKER = struct.Struct("!BI"), 0xDD


class Wire:
    """The base of the wires. Construct it on the event loop; only `put` is thread-safe."""

    def __init__(self) -> None:
        #: The stream's callback: it gets True when the connection is full, and False once it has
        #: room.
        self.on_blocked: Callable[[bool], object] = bool
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._outbox: deque[bytes] = deque()
        #: Whether a flush is already due, so that `put` need not schedule one.
        self._flush_follows = False
        self._closing = False
        self._ended = asyncio.Event()
        self._lingering: asyncio.TimerHandle | None = None

    def put(self, packed: bytes) -> None:
        self._outbox.append(packed)
        if threading.get_ident() != self._thread:
            post(self._loop, self._wake_from_afar)
        elif not self._flush_follows:
            self._wake()
        elif len(self._outbox) >= _BURST:
            self._write_now()

    def put_all(self, packed: Iterable[bytes]) -> None:
        """Queue several messages. Unlike `put` it never writes, so `on_blocked` is not called."""
        self._outbox.extend(packed)
        if self._outbox:
            self._wake()

    def close(self) -> None:
        """Close the connection once the outbox is sent, or without that if the peer is frozen."""
        self._closing = True
        self._wake()
        if not self._ended.is_set():
            self._linger(None)

    async def run(self, take: Take) -> None:
        """Carry batches until either side hangs up or the connection breaks."""
        raise NotImplementedError

    def _linger(self, unsent_before: int | None) -> None:
        if (unsent := self._unsent()) == unsent_before:
            self._end()
        else:
            self._lingering = self._loop.call_later(_LINGER, self._linger, unsent)

    def _end(self) -> None:
        self._ended.set()
        if self._lingering is not None:
            self._lingering.cancel()

    def _unsent(self) -> int:
        """How many of the bytes that have left the outbox the socket has yet to take."""
        raise NotImplementedError

    def _wake(self) -> None:
        raise NotImplementedError

    def _wake_from_afar(self) -> None:
        self._wake()

    def _write_now(self) -> None:
        """Write the outbox, if this kind of wire can do that without a coroutine."""

    def _next_batch(self) -> list[bytes]:
        parts, size = [b""], 0
        while self._outbox and size < _BATCH_BYTES:
            parts.append(self._outbox.popleft())
            size += len(parts[-1])
        parts[0] = _ARRAY.pack(_ARRAY_MARKER, len(parts) - 1)
        return parts


class CommWire(Wire):
    """A wire on any kind of Dask comm, such as TLS, websockets or in-process queues."""

    def __init__(self, comm: Comm) -> None:
        super().__init__()
        close_in_children(comm)
        self._comm = comm
        self._iostream = iostream_of(comm)
        # The batches are bytes already, so serializing them in a thread would gain nothing.
        comm.allow_offload = False
        self._woken = asyncio.Event()
        self._flushing = asyncio.Lock()

    async def run(self, take: Take) -> None:
        tasks = [asyncio.ensure_future(work) for work in (self._read(take), self._write())]
        try:
            await self._ended.wait()
            for task in filter(asyncio.Task.done, tasks):
                task.result()
        finally:
            self._end()
            # The reading stops first: Dask logs an error if a websocket ends within a message.
            for task in tasks:
                task.cancel()
            self._comm.abort()
            if self._iostream is not None:  # A websocket would wait for its peer to close too.
                self._iostream.close()

    async def _read(self, take: Take) -> None:
        taken = 0
        try:
            with suppress(OSError):
                while True:
                    try:
                        batch = await self._comm.read()
                    except TypeError:
                        # Dask's websocket raises this if a connection ends within a message.
                        return
                    taken += self._take(take, batch)
                    if self._outbox:
                        await self._flush()
                    # Reading buffered data does not yield to the event loop, so a flood would
                    # starve it.
                    if taken >= _MESSAGES_A_TURN:
                        taken = 0
                        await asyncio.sleep(0)
        finally:
            self._end()

    def _take(self, take: Take, batch: bytes) -> int:
        self._flush_follows = True
        try:
            return take(batch)
        finally:
            self._flush_follows = False

    def _wake(self) -> None:
        self._woken.set()

    async def _write(self) -> None:
        try:
            while not self._closing:
                await self._woken.wait()
                self._woken.clear()
                await self._flush()
            await self._flush()
            if self._iostream is not None and self._unsent():
                await self._iostream.write(b"")
        except OSError:
            self._comm.abort()  # This ends `_read`, after the data that has already arrived.
        else:
            self._end()

    async def _flush(self) -> None:
        """Write the outbox. The wire counts as blocked until the socket has taken all of it.

        A websocket's write waits for the socket, but that of TCP or TLS only fills Tornado's
        buffer.
        """
        async with self._flushing:
            self.on_blocked(True)
            while self._outbox:
                await self._comm.write(b"".join(self._next_batch()))
        self._unblock_once_sent()

    def _unblock_once_sent(self, written: object = None) -> None:
        if self._flushing.locked():
            return
        if self._iostream is not None and self._unsent():
            self._iostream.write(b"").add_done_callback(self._unblock_once_sent)
        else:
            self.on_blocked(False)

    def _unsent(self) -> int:
        return unsent_bytes(self._iostream)


class SocketWire(Wire, asyncio.BufferedProtocol):
    """A wire on a bare socket, on which each batch is preceded by its length.

    ``arrived`` has the bytes that were already read from the socket. A request is read, handled and
    answered in one turn of the loop. A comm takes several turns, and its framing of a small message
    costs more than all that we do with it.
    """

    _take: Take

    def __init__(self, connection: socket.socket, arrived: bytes = b"") -> None:
        super().__init__()
        close_in_children(connection)
        self._socket = connection
        self._transport: asyncio.Transport | None = None
        #: The first `_filled` bytes of the inbox have arrived and are not yet handled.
        self._inbox = bytearray(arrived) + bytes(_INBOX_BYTES)
        self._filled = len(arrived)

    async def run(self, take: Take) -> None:
        self._take = take
        try:
            with suppress(OSError):
                await self._loop.create_connection(lambda: self, sock=self._socket)
                await self._ended.wait()
        finally:
            self._end()
            (self._socket.close if self._transport is None else self._transport.abort)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self.buffer_updated(0)

    def connection_lost(self, error: Exception | None) -> None:
        self._end()

    def pause_writing(self) -> None:
        self.on_blocked(True)

    def resume_writing(self) -> None:
        self.on_blocked(False)

    def get_buffer(self, size_hint: int) -> memoryview:
        return memoryview(self._inbox)[self._filled :]

    def buffer_updated(self, count: int) -> None:
        inbox, start, filled = memoryview(self._inbox), 0, self._filled + count
        size = _LENGTH.size
        self._flush_follows = True
        while filled - start >= _LENGTH.size:
            size = _LENGTH.size + _LENGTH.unpack_from(inbox, start)[0]
            if filled - start < size:
                break
            self._take(inbox[start + _LENGTH.size : start + size])
            start, size = start + size, _LENGTH.size
        # The inbox grows for one large batch, and shrinks again after it.
        if (room := max(size, _INBOX_BYTES)) != len(inbox) and room > filled - start:
            self._inbox = bytearray(room)
            self._inbox[: filled - start] = inbox[start:filled]
        elif 0 < start < filled:
            inbox[: filled - start] = inbox[start:filled]
        self._filled = filled - start
        if self._outbox or not start:
            self._flush()
        else:
            # The messages may have woken tasks. Flushing just after those run saves their sends a
            # turn.
            self._loop.call_soon(self._flush)

    def _wake(self) -> None:
        if not self._flush_follows:
            self._flush_follows = True
            self._loop.call_soon(self._flush)

    def _wake_from_afar(self) -> None:
        self._flush()

    def _unsent(self) -> int:
        return 0 if self._transport is None else self._transport.get_write_buffer_size()

    def _flush(self) -> None:
        self._flush_follows = False
        self._write_now()

    def _write_now(self) -> None:
        if (transport := self._transport) is None:
            return
        while self._outbox and not transport.is_closing():
            parts = self._next_batch()
            size = sum(map(len, parts))
            parts.insert(0, _LENGTH.pack(size))
            # Joining saves system calls for small messages, and would cost a copy of a large one.
            for part in parts if size > len(parts) * _INBOX_BYTES else [b"".join(parts)]:
                if not transport.is_closing():
                    transport.write(memoryview(part))
        if self._closing:
            transport.close()


class TcpWire(SocketWire):
    """A wire on the socket of a plain TCP comm. Closing the wire or the comm closes both."""

    def __init__(self, comm: Comm) -> None:
        super().__init__(*take_socket(comm, self._end))
        close_in_children(comm)
        self._comm = comm

    async def run(self, take: Take) -> None:
        try:
            await super().run(take)
        finally:
            self._comm.abort()
