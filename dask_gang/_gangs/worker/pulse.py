"""A rank's heartbeat: tells the scheduler that the rank is alive, and how far it has come."""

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

    ``send`` gets None while the rank is importing a module, in its first `STARTING` seconds, and at
    the end of the block.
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
        send(None)  # The rank's result may take long to send, with no pulse meanwhile.


def _is_importing(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    while frame is not None and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None
