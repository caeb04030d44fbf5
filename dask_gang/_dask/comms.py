"""Private names of Dask's comms."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from distributed.comm import Comm, CommClosedError
from distributed.comm.tcp import TCP
from tornado.iostream import IOStream

_not_inherited: WeakSet[Comm | socket.socket] = WeakSet()


def is_plain_tcp(comm: Comm) -> bool:
    """Whether `take_socket` works on this comm."""
    return type(comm) is TCP and hasattr(comm.stream, "_read_buffer_size")


def take_socket(comm: Any, on_close: Callable[[], None]) -> tuple[socket.socket, bytes]:
    """Stop the comm from reading. Return a copy of its socket, and what it has read ahead.

    The comm stays open, so that its server can still close the connection, which calls
    ``on_close``.
    """
    stream = comm.stream
    if stream is None or stream.closed():
        raise CommClosedError(f"{comm} has closed")
    count = stream._read_buffer_size
    arrived = stream.read_bytes(count).result() if count else b""
    stream.set_close_callback(on_close)
    stream.io_loop.remove_handler(stream.fileno())
    return stream.socket.dup(), arrived


def close_in_children(comm: Comm | socket.socket | None) -> None:
    """Keep the processes that this one forks from holding the comm's connection open.

    The peer learns of a death when the socket closes, which happens only once every process that
    has it has ended. The orphans of a killed ``ProcessPoolExecutor`` would keep it open for ever.
    """
    if comm is not None:
        _not_inherited.add(comm)


def iostream_of(comm: Any) -> IOStream | None:
    """Tornado's stream under a comm. None for one that has closed, or that has no socket."""
    # A websocket's client has `sock` and its server `handler`. A TCP or TLS comm has the stream.
    holder = getattr(getattr(comm, "sock", None), "protocol", None) or getattr(
        getattr(comm, "handler", None), "ws_connection", comm
    )
    return getattr(holder, "stream", None)


def unsent_bytes(stream: IOStream | None) -> int:
    """How much of what was written the socket has not yet taken."""
    return 0 if stream is None else len(stream._write_buffer or ())


def _descriptor(comm: Comm | socket.socket) -> int:
    """The comm's file descriptor, or -1 if it has closed or has no socket."""
    found = comm if isinstance(comm, socket.socket) else getattr(iostream_of(comm), "socket", None)
    return -1 if found is None else int(found.fileno())


def _close_inherited() -> None:
    descriptors = [number for number in map(_descriptor, _not_inherited) if number >= 0]
    _not_inherited.clear()
    if descriptors:
        # Point the descriptors at /dev/null. Closing them would let other files get their numbers,
        # which the socket objects will close some day.
        with open(os.devnull, "rb") as nothing:
            for number in descriptors:
                os.dup2(nothing.fileno(), number, inheritable=False)


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_close_inherited)
