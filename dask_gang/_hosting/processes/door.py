"""The *door*: a Unix socket at which a launched program asks its worker for a new `Pipe`.

The program cannot inherit the pipe of the child that it replaced, since a wrapper such as a shell
script may close descriptors. So the door has a path, in a folder that only the user can enter.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress

from dask_gang._errors import GangError

VARIABLE = "_DASK_GANG_DOOR"


class Door:
    """Accepts one connection on the worker's event loop, and passes its sockets to ``admit``."""

    def __init__(self, admit: Callable[[socket.socket, socket.socket], None]) -> None:
        self._admit, self._loop = admit, asyncio.get_running_loop()
        # The path of a socket has about 100 bytes at most.
        is_short = len(tempfile.gettempdir()) < 64
        self._folder = tempfile.mkdtemp(prefix="dask-gang-", dir=None if is_short else "/tmp")
        self.path = os.path.join(self._folder, "door")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.path)
        self._listener.listen()
        self._loop.add_reader(self._listener, self._open)

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _open(self) -> None:
        guest, _ = self._listener.accept()
        self.close()
        ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs, suppress(OSError):
            # If the program has died, the worker finds the pipe closed.
            socket.send_fds(guest, [b"+"], [theirs.fileno()])
        self._admit(guest, ours)


def knock(path: str) -> tuple[int, int]:
    """In the program: connect to the door. Returns the descriptors for messages and parcels."""
    with socket.socket(socket.AF_UNIX) as messages:
        try:
            messages.connect(path)
            _, (parcels,), *_ = socket.recv_fds(messages, 1, 1)
        except (OSError, ValueError) as error:
            raise GangError(
                "current_rank() cannot reach the worker. Only one process of a program can be its "
                "rank, and another may have asked first."
            ) from error
        os.set_inheritable(parcels, False)
        return messages.detach(), parcels
