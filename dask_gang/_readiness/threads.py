"""The threads on which users' callbacks run."""

from __future__ import annotations

import _thread
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from dask_gang._runtime.loops import Callback, run_logged

#: Seconds after which a thread with nothing to do ends.
_LINGER = 2


class Threads:
    """At most ``limit`` daemon threads, which exist only while there are jobs.

    While jobs wait and the limit allows, one thread is free to take them, so that no job waits for
    a slow one. `ThreadPoolExecutor` does not promise that: before Python 3.12 it takes busy threads
    for idle. Its threads also never end, and keep the program from exiting.
    """

    def __init__(self, limit: int, name: str) -> None:
        self._limit = limit
        self._name = name
        self._jobs: SimpleQueue[Callback] = SimpleQueue()
        # The lock is reentrant, because a finalizer may complete a future, and so call `post`, at
        # any time.
        self._lock = threading.RLock()
        self._count = 0
        self._busy: set[int] = set()

    def post(self, job: Callback) -> None:
        self._jobs.put(job)
        self._add_thread_if_needed()

    def _add_thread_if_needed(self) -> None:
        # This method is called after each change that can make the condition true, so the condition
        # needs no lock.
        if len(self._busy) == self._count and not self._jobs.empty():
            with self._lock:
                if self._count < self._limit:
                    self._count += 1
                    # Ctrl-C in the middle of `Thread.start` would leave a thread that is counted
                    # and never works. So one call into C moves that off the caller's thread.
                    try:
                        _thread.start_new_thread(self._start, ())
                    except RuntimeError:  # The interpreter is exiting, or is out of threads.
                        self._count -= 1

    def _start(self) -> None:
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:
            with self._lock:
                self._count -= 1

    def _work(self) -> None:
        me = threading.get_ident()
        with suppress(Empty):
            while True:
                job = self._jobs.get(timeout=_LINGER)
                self._busy.add(me)
                self._add_thread_if_needed()
                run_logged(job)
                del job
                self._busy.remove(me)
        with self._lock:
            self._count -= 1
        self._add_thread_if_needed()
