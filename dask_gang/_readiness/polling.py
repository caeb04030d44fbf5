"""One thread that polls the futures that offer no callback. It runs only while there are any."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import cache, partial

from dask_gang._readiness.threads import Threads
from dask_gang._runtime.loops import Callback, run_logged

#: The pause between two rounds of polling, in seconds. It doubles from `_SHORTEST` up to `_LONGEST`
#: while nothing changes.
_SHORTEST, _LONGEST = 0.0002, 0.01
#: A pause is also at least this many times as long as a round, so that polling many futures does
#: not take a whole core.
_REST = 10


def poll(is_done: Callable[[], bool], callback: Callback) -> Callback:
    """Call ``callback`` once ``is_done()`` holds, and return a function that withdraws it."""
    return _poller().add(is_done, callback)


class _Poller:
    def __init__(self) -> None:
        self._watched: dict[object, tuple[Callable[[], bool], Callback]] = {}
        self._thread = Threads(1, "dask-gang polling")
        #: Only the thread sets this, so Ctrl-C in `add` cannot leave it true with no thread.
        self._is_running = False
        self._pause = _SHORTEST

    def add(self, is_done: Callable[[], bool], callback: Callback) -> Callback:
        self._watched[key := object()] = is_done, callback
        self._pause = _SHORTEST
        self._start_if_needed()
        return partial(self._watched.pop, key, None)

    def _start_if_needed(self) -> None:
        if self._watched and not self._is_running:
            self._thread.post(self._run)

    def _run(self) -> None:
        self._is_running = True
        while self._watched:
            start = time.thread_time()
            self._look()
            pause, self._pause = self._pause, min(2 * self._pause, _LONGEST)
            time.sleep(max(pause, _REST * (time.thread_time() - start)))
        self._is_running = False
        self._start_if_needed()

    def _look(self) -> None:
        for key, (is_done, callback) in self._watched.copy().items():
            if is_done() and self._watched.pop(key, None) is not None:
                self._pause = _SHORTEST
                run_logged(callback)


_poller = cache(_Poller)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_poller.cache_clear)
