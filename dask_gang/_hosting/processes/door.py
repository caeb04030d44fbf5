"""The socket at which a program asks its worker for a pipe, such as the child had that it replaced.

It has a path, in a folder that only the user can enter, since a wrapper may close descriptors.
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
    """On the worker's loop. It opens once, and ``admit`` gets this side's ends of the pipe."""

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
        with theirs, suppress(OSError):  # A guest that has died shows as a closed pipe.
            socket.send_fds(guest, [b"+"], [theirs.fileno()])
        self._admit(guest, ours)


def knock(path: str) -> tuple[int, int]:
    """In the program. Returns the descriptors for its messages and for its parcels."""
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
