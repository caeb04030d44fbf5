"""Counts the undecorated tasks that wait for children, each with a thread."""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from distributed import Worker

from dask_gang._channel.scope import Scope, TaskScope

logger = logging.getLogger("dask_gang")

#: This many on one worker are worth a warning.
PILE = 10


@dataclass
class Waiters:
    waiting: int = 0
    warned: bool = False
    #: Called after one of them has asked the worker to free its slot.
    on_secede: Callable[[], None] | None = None


_waiters: WeakKeyDictionary[Worker, Waiters] = WeakKeyDictionary()
_lock = threading.Lock()


def waiters_on(worker: Worker) -> Waiters:
    with _lock:
        return _waiters.setdefault(worker, Waiters())


def secede(scope: Scope | None) -> None:
    """Make an ordinary task give up its slot, so that its children can have it."""
    if isinstance(scope, TaskScope):
        scope.step_aside()
        if callback := waiters_on(scope.worker).on_secede:
            callback()


@contextmanager
def holding_a_thread(scope: Scope | None) -> Iterator[None]:
    """Around a blocking wait. An ordinary task secedes, so that others can run meanwhile."""
    if not isinstance(scope, TaskScope):
        yield
        return
    secede(scope)
    count = waiters_on(scope.worker)
    with _lock:
        count.waiting += 1
        warn = count.waiting >= PILE and not count.warned
        count.warned |= warn
    try:
        if warn:
            _warn(scope)
        yield
    finally:
        with _lock:
            count.waiting -= 1


def _warn(scope: Scope) -> None:
    text = (
        f"{PILE} tasks on worker {scope.worker.address} each hold a thread while they wait for "
        f"others, among them {scope.label}. Decorate the function that you submit with "
        "@dask_gang.task, and it waits without one."
    )
    logger.warning("%s", text)
    # Clients raise this event as a Python warning.
    scope.worker.log_event(
        "warn", {"message": pickle.dumps(text), "category": pickle.dumps(UserWarning)}
    )
