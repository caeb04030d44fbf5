"""Keeps ``sys._current_frames()`` from freezing the process on Python 3.11.0 to 3.11.11.

On those versions the call can start a garbage collection while it holds the lock of the
interpreter's list of threads. The collection may give the GIL to a thread that starts or ends a
thread, which then waits for that lock without letting go of the GIL (CPython's gh-106883). Dask's
profiler makes the call all the time.

Later releases switch the collector off during the call, and so does `mend`. That covers every
thread, whoever starts it: executors, asyncio and users' code too.
"""

from __future__ import annotations

import functools
import gc
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

Frames = dict[int, FrameType]


def mend() -> None:
    if (3, 11) <= sys.version_info < (3, 11, 12):
        sys._current_frames = _without_collecting(sys._current_frames)


def _without_collecting(original: Callable[[], Frames]) -> Callable[[], Frames]:
    steps = gc.isenabled, gc.disable, original

    @functools.wraps(original)
    def current_frames() -> Frames:
        results: list[Any] = []
        try:
            # No bytecode runs between the steps, so no other caller can enable the collector there.
            results.extend(map(operator.methodcaller("__call__"), steps))
        finally:
            if results and results[0]:
                gc.enable()
        frames: Frames = results.pop()
        frames[threading.get_ident()] = sys._getframe().f_back or sys._getframe()
        return frames

    return current_frames
