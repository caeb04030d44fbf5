"""Tells the scheduler that a rank has begun, and that it still makes collectives."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dask_gang._trainers.torch_activity import count_collectives


@contextmanager
def pulsing(
    stall_timeout: float | None, ours: Callable[[], int], send: Callable[[int], object]
) -> Iterator[None]:
    """Call ``send`` with how many collectives have begun, torch's included, whenever it changes."""
    if stall_timeout is None:
        yield
        return
    left, interval = threading.Event(), min(max(stall_timeout / 8, 0.01), 1)

    def watch() -> None:
        last = 0
        while not left.wait(interval):
            if (count := ours() + count_collectives()) != last:
                send(last := count)

    send(0)
    threading.Thread(target=watch, name="dask-gang: pulse", daemon=True).start()
    try:
        yield
    finally:
        left.set()
