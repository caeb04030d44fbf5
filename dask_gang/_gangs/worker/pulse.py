"""Tells the scheduler that a rank has begun, that it is alive, and how far it has come."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dask_gang._trainers.torch_activity import count_collectives


@contextmanager
def pulsing(
    stall_timeout: float | None, ours: Callable[[], int], send: Callable[[int], object]
) -> Iterator[None]:
    """Keep calling ``send`` with how many collectives have begun, torch's included."""
    if stall_timeout is None:
        yield
        return
    left, interval = threading.Event(), min(max(stall_timeout / 8, 0.01), 1)

    def watch() -> None:
        while not left.wait(interval):
            send(ours() + count_collectives())

    send(0)
    threading.Thread(target=watch, name="dask-gang: pulse", daemon=True).start()
    try:
        yield
    finally:
        left.set()
