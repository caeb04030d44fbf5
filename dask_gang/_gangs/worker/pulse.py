"""Tells the scheduler that a rank has begun, that it is alive, and how far it has come."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dask_gang._gangs.scheduler.pace import STARTING


@contextmanager
def pulsing(
    stall_timeout: float | None, count: Callable[[], int], send: Callable[[int | None], object]
) -> Iterator[None]:
    """Keep calling ``send`` with how many collectives have begun, torch's included.

    It gets None while the rank is still starting, as it is if its function begins with imports.
    """
    if stall_timeout is None:
        yield
        return
    left, interval = threading.Event(), min(max(stall_timeout / 8, 0.01), 1)
    thread, started_by = threading.get_ident(), time.monotonic() + STARTING

    def watch() -> None:
        while not left.wait(interval):
            is_starting = time.monotonic() < started_by and _is_importing(thread)
            send(None if is_starting else count())

    send(0)
    threading.Thread(target=watch, name="dask-gang: pulse", daemon=True).start()
    try:
        yield
    finally:
        left.set()
        send(None)  # Its result may take long to leave, and nothing pulses meanwhile.


def _is_importing(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    while frame is not None and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None
