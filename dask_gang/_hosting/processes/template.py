"""The two programs that a worker starts: a template that forks children, or else a single child.

A template runs none of the user's code, so each child is clean. It imports the libraries that its
children import, at the same time as they do, so that the next child starts with them. Importing
those starts neither CUDA nor OpenMP's threads, which would not survive a fork.
"""

from __future__ import annotations

import gc
import importlib
import os
import select
import socket
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType

from dask_gang._hosting.processes import monitor
from dask_gang._hosting.processes.monitor import Descriptors


def run_one(worker: int, descriptors: Sequence[int]) -> None:
    """The monitor forks before the libraries are imported, which is safe on every system."""
    monitor.run(worker, Descriptors(*descriptors), _child)


def serve(worker: int, requests: int, modules: Sequence[str], libraries: Sequence[str]) -> None:
    """Fork a child for each set of descriptors that arrives on the socket ``requests``."""
    for name in modules:
        importlib.import_module(name)
    listener = socket.socket(fileno=requests)
    wishes, wish = socket.socketpair(type=socket.SOCK_DGRAM)
    wish.setblocking(False)
    while monitor.is_alive(worker):
        ready = select.select([wishes, listener], [], [], 1)[0]
        if wishes in ready:
            with suppress(Exception):  # The child has met the same error, and reports it.
                importlib.import_module(wishes.recv(4096).decode())
        elif listener in ready:
            asked, descriptors, *_ = socket.recv_fds(listener, 1, len(Descriptors._fields))
            if not asked:
                break
            gc.freeze()  # A child's collector would otherwise write to, and so copy, every page.
            if os.fork() == 0:
                listener.close()
                wishes.close()
                watcher = _ImportWatcher(wish, frozenset(libraries))
                monitor.run(worker, Descriptors(*descriptors), partial(_child, watcher=watcher))
            for descriptor in descriptors:
                os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _child(descriptors: Descriptors, watcher: _ImportWatcher | None = None) -> None:
    from dask_gang._hosting.processes import child

    if watcher is not None:
        sys.meta_path.insert(0, watcher)
    child.main(descriptors)


class _ImportWatcher:
    """A finder that finds nothing, and tells the template what a child is about to import."""

    def __init__(self, template: socket.socket, libraries: Collection[str]) -> None:
        self._template = template
        self._libraries = libraries

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._is_library(name) and self._is_outermost(sys._getframe(1)):
            with suppress(OSError):  # The template has gone, or is far behind.
                self._template.send(name.encode())

    def _is_library(self, name: str) -> bool:
        return name.partition(".")[0] in self._libraries

    def _is_outermost(self, frame: FrameType | None) -> bool:
        """What a library imports while it is being imported needs no message of its own."""
        while frame is not None:
            at_top_level = frame.f_code.co_name == "<module>"
            if at_top_level and self._is_library(frame.f_globals.get("__name__", "")):
                return False
            frame = frame.f_back
        return True
