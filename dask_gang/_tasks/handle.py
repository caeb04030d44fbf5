"""The handle of a child, and the ways to wait for an event inside and outside a job."""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

from dask_gang import _arguments
from dask_gang._channel import scope as scopes
from dask_gang._dask.client import loop_of
from dask_gang._errors import WaitTimeoutError
from dask_gang._tasks.carrier import Callback
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.loop import can_await
from dask_gang._tasks.waiters import holding_a_thread, secede
from dask_gang._text import printable

T = TypeVar("T", covariant=True)

#: Takes a callback for the event, and returns a function that withdraws it.
Subscribe = Callable[[Callback], Callable[[], None]]

#: A body that polls ``done()`` for this many seconds lets others run.
_POLLING = 0.1


def block_until(subscribe: Subscribe, timeout: float | None = None) -> None:
    """Return after the event or the timeout: parked in a job, and else with the thread."""
    job = current_job()
    if job is None:
        _block_thread(subscribe, timeout)
        return
    happened = []

    def notify() -> None:
        happened.append(True)
        job.engine.wake(job)

    unsubscribe = subscribe(notify)
    try:
        job.wait(happened.__len__, timeout)
    finally:
        unsubscribe()


def _block_thread(subscribe: Subscribe, timeout: float | None) -> None:
    scope = scopes.current_scope()
    if scope is not None and asyncio._get_running_loop() is loop_of(scope.worker):
        raise TypeError("this would block the worker's event loop: use 'await'")
    event: concurrent.futures.Future[None] = concurrent.futures.Future()
    unsubscribe = subscribe(lambda: event.set_result(None))
    try:
        with holding_a_thread(scope):
            scopes.block_on(event, timeout)
    finally:
        unsubscribe()


async def until(subscribe: Subscribe) -> None:
    """Return after the event, on any loop."""
    if current_job() is None:
        secede(scopes.current_scope())
    elif not can_await():
        # The body runs a loop of its own making, which would block the carrier when idle.
        return block_until(subscribe)
    loop = asyncio.get_running_loop()
    event = loop.create_future()

    def set_event() -> None:
        if not event.done():
            event.set_result(None)

    def notify() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(set_event)

    unsubscribe = subscribe(notify)
    try:
        await event
    finally:
        unsubscribe()


def future_event(future: concurrent.futures.Future[Any]) -> Subscribe:
    """The event that ``future`` is done."""

    def subscribe(callback: Callback) -> Callable[[], None]:
        callbacks = [callback]
        future.add_done_callback(lambda _: [call() for call in callbacks[:]])
        return callbacks.clear

    return subscribe


class Handle(Generic[T]):
    """A child that `spawn` has started inside a task. ``Handle[int]`` is one that returns an int.

    Call `result`, await it, give it to `gather`, or pass it to another `spawn`, whose function
    then gets the result. It is valid in the task that made it and in that task's children. It
    cannot be pickled, so a task returns results and not handles.

    Examples
    --------
    >>> @task
    ... def parent() -> int:
    ...     child: Handle[int] = spawn(len, "abc")
    ...     return child.result()
    >>> parent()
    3
    """

    __slots__ = ("__weakref__", "_job")

    def __init__(self, job: Job) -> None:
        self._job = job

    def result(self, timeout: _arguments.Duration | None = None) -> T:
        """Wait for the child, and return its result or raise its exception.

        Raises
        ------
        TimeoutError
            If ``timeout`` passes first. The child goes on.
        concurrent.futures.CancelledError
            If the child was cancelled.
        """
        self._wait(timeout)
        return self._job.outcome()  # type: ignore[no-any-return]

    def exception(self, timeout: _arguments.Duration | None = None) -> BaseException | None:
        """Like `result`, but return the child's exception, or None if it succeeded."""
        self._wait(timeout)
        if self._job.cancelled:
            self._job.outcome()
        return self._job.error

    def done(self) -> bool:
        """Whether the child has finished, failed or been cancelled."""
        if not self._job.done and (caller := current_job()) is not None:
            # A caller that only polls may have the one slot that the child needs.
            if caller.polling_since is None:
                caller.polling_since = time.monotonic()
            elif time.monotonic() - caller.polling_since > _POLLING:
                caller.give_way()
        return self._job.done

    def cancel(self) -> bool:
        """Cancel the child and its descendants. Return False if it had already finished.

        A body that is running stops at its next wait.
        """
        return self._job.cancel()

    def cancelled(self) -> bool:
        """Whether the child was cancelled."""
        return self._job.cancelled

    def __await__(self) -> Generator[Any, None, T]:
        if not self._job.done:
            yield from until(self._job.when_done).__await__()
        return self._job.outcome()  # type: ignore[no-any-return]

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot leave its worker: pass on its result")

    def __repr__(self) -> str:
        job = self._job
        if job.done:
            state = "cancelled" if job.cancelled else "finished" if job.error is None else "failed"
        else:
            state = job.state.value
        return f"<Handle of {printable(job.name)}: {state}>"

    def _when_done(self, callback: Callback) -> Callable[[], None]:
        """For the readiness functions. The child runs whether or not anybody waits for it."""
        return self._job.when_done(lambda: callback())

    def _wait(self, timeout: _arguments.Duration | None) -> None:
        seconds = None if timeout is None else _arguments.duration(timeout, "timeout")
        job = self._job
        if not job.done and seconds != 0:
            # With a timeout, the caller may want its slot back before the child would end.
            if seconds is None:
                with job.engine.lock:
                    job.engine.backlog.ask_for(job)
            block_until(job.when_done, seconds)
        if not job.done:
            raise WaitTimeoutError(f"timed out after {seconds:g} s waiting for {self!r}")
