"""Private names of Dask's comms."""

from __future__ import annotations

import os
from typing import Any
from weakref import WeakSet

from distributed.comm import Comm

_not_inherited: WeakSet[Comm] = WeakSet()


def close_in_children(comm: Comm | None) -> None:
    """Keep the processes that this one forks from holding the comm's connection open.

    The other side learns of a death when the socket closes, which takes the end of every process
    that has it. The orphans of a killed ``ProcessPoolExecutor`` would keep it for ever.
    """
    if comm is not None:
        _not_inherited.add(comm)


def _descriptor(comm: Any) -> int | None:
    """None for a comm that has closed, or that has no socket."""
    # A websocket's client has `sock` and its server `handler`. A TCP or TLS comm has the stream.
    holder = getattr(getattr(comm, "sock", None), "protocol", None) or getattr(
        getattr(comm, "handler", None), "ws_connection", comm
    )
    socket = getattr(getattr(holder, "stream", None), "socket", None)
    return None if socket is None or socket.fileno() < 0 else int(socket.fileno())


def _close_inherited() -> None:
    descriptors = [number for number in map(_descriptor, _not_inherited) if number is not None]
    _not_inherited.clear()
    if descriptors:
        # The socket objects will close their numbers some day, so no other file may get those.
        with open(os.devnull, "rb") as nothing:
            for number in descriptors:
                os.dup2(nothing.fileno(), number, inheritable=False)


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_close_inherited)
