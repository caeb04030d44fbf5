"""Lets a module set a signal handler while it is imported for a call on one of our threads.

Dask unpickles a task on the worker's main thread, where Python allows that. Our calls are unpickled
on their own threads, so that a slow import does not hold the worker up. So during `UNPICKLING`, the
main thread sets the handler on behalf of the importing one.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dask_gang._dask.patches import handling
from dask_gang._runtime.loops import post

#: For how many seconds an import waits for the main thread, which may be waiting for that import.
_PATIENCE = 1

_requests: deque[tuple[concurrent.futures.Future[Any], Callable[[], object]]] = deque()


class _Unpickling(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1
        if _requests and _on_main_thread():
            _serve_requests()

    def __exit__(self, *exc_info: object) -> None:
        self.depth -= 1


#: A context manager to put around the unpickling of users' code and values.
UNPICKLING = _Unpickling()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def forwarding(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """Within the block, the main thread sets the handlers from ``loop``, which it runs.

    ``loop`` is None in a child process, whose main thread runs hosts and no event loop. That thread
    sets the pending handlers before it next unpickles a call.
    """
    # `signal.signal` looks up `_signal.signal` on each call, however the caller has imported it.
    native = sys.modules["_signal"]
    original = native.signal

    def set_handler(number: int, handler: object) -> object:
        if not UNPICKLING.depth or _on_main_thread():
            return original(number, handler)
        previous = native.getsignal(number)
        done: concurrent.futures.Future[object] = concurrent.futures.Future()
        _requests.append((done, lambda: original(number, handler)))
        if loop is not None and post(loop, _serve_requests):
            concurrent.futures.wait([done], _PATIENCE)
        return done.result() if done.done() else previous

    with handling(vars(native), "signal", set_handler):
        yield


def _serve_requests() -> None:
    while _requests:
        done, request = _requests.popleft()
        try:
            done.set_result(request())
        except Exception as error:
            done.set_exception(error)
