"""The one way to wait: `block` in plain code and `until` in a coroutine.

Both take an event as a `Subscribe` function. Inside a ``@task`` they may *park*: suspend the task,
and leave its thread to other tasks.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from dask_gang._runtime.loops import Callback, post

#: Takes a callback, to be called once on any thread, and returns a function that unsubscribes it.
Subscribe = Callable[[Callback], Callback]

#: The most seconds that the main thread sleeps at a time. Python runs signal handlers only there,
#: and a signal does not wake it if another thread receives it, or if it comes just as the sleep
#: begins. So one long sleep could put off Ctrl-C until the event.
_SIGNAL_CHECK = 0.2


class Parker(Protocol):
    """Code that can wait without its thread."""

    def parks(self, for_children: bool) -> bool:
        """Whether the code parks for this wait. ``for_children``: it waits for its child tasks."""

    def park_until(self, subscribe: Subscribe, timeout: float | None, for_children: bool) -> None:
        """Return after the event or the timeout."""

    def can_await(self) -> bool:
        """Whether the running event loop is the task's own, which parks the task when idle."""


class _ThreadState(threading.local):
    #: The code that runs on this thread now. Unlike a context variable, no callback inherits it.
    parker: Parker | None = None
    #: On a host's thread, this replaces `block_thread`, and raises if the host is stopped.
    blocker: Callable[[Subscribe, float | None], None] | None = None
    #: On a host's thread, this replaces `until_on_loop` in the same way.
    awaiter: Callable[[Subscribe, float | None], Awaitable[None]] | None = None


this_thread = _ThreadState()


def block(subscribe: Subscribe, timeout: float | None = None, for_children: bool = False) -> None:
    """Return after the event, or when ``timeout`` seconds have passed."""
    if timeout is not None:  # Timers overflow beyond it.
        timeout = min(max(timeout, 0), threading.TIMEOUT_MAX)
    parker = this_thread.parker
    if parker is not None and parker.parks(for_children):
        parker.park_until(subscribe, timeout, for_children)
    else:
        (this_thread.blocker or block_thread)(subscribe, timeout)


def block_thread(subscribe: Subscribe, timeout: float | None = None) -> None:
    """Like `block`, but never park. The event may call its callback more than once."""
    is_main = threading.current_thread() is threading.main_thread()
    longest = _SIGNAL_CHECK if is_main else threading.TIMEOUT_MAX
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    # Ctrl-C could leave the inner lock of an Event held, and a SimpleQueue can miss its timeout.
    happened = threading.Lock()
    happened.acquire()

    def wake() -> None:
        with suppress(RuntimeError):  # It has been released already.
            happened.release()

    withdraw = subscribe(wake)
    try:
        while (left := deadline - time.monotonic()) > 0:
            if happened.acquire(timeout=min(left, longest)):
                return
    finally:
        withdraw()


async def until(
    subscribe: Subscribe, timeout: float | None = None, for_children: bool = False
) -> None:
    """`block` for a coroutine, on any loop."""
    parker = this_thread.parker
    if parker is not None and parker.parks(for_children) and not parker.can_await():
        # The task runs a loop of its own making, which would block the thread when it is idle.
        return parker.park_until(subscribe, timeout, for_children)
    await (this_thread.awaiter or until_on_loop)(subscribe, timeout)


async def until_on_loop(subscribe: Subscribe, timeout: float | None = None) -> None:
    """Like `until`, but never park. The event may call its callback more than once."""
    loop = asyncio.get_running_loop()
    happened = loop.create_future()

    def wake() -> None:
        if not happened.done():
            happened.set_result(None)

    withdraw = subscribe(lambda: post(loop, wake))
    timer = None if timeout is None else loop.call_later(timeout, wake)
    try:
        await happened
    finally:
        if timer is not None:
            timer.cancel()
        withdraw()
