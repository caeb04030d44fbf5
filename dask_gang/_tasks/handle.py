"""The handle of a child."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import Any, NoReturn, TypeVar

from dask_gang import _arguments
from dask_gang._errors import WaitTimeoutError
from dask_gang._runtime.future import Waitable
from dask_gang._runtime.loops import Callback
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.loop import join_on_loop
from dask_gang._tasks.waiters import await_all, wait_for_all, wait_for_children
from dask_gang._text import printable

T = TypeVar("T", covariant=True)

#: A job that polls ``done()`` for this many seconds parks briefly, to let others run.
_POLLING = 0.1


class Handle(Waitable[T]):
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
                caller.give_way(watchful=True)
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
        if not self._job.done and not join_on_loop((self._job,)):
            yield from await_all((self._job,), self._job.when_done).__await__()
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

    def _when_done(self, callback: Callback) -> Callback:
        return self._job.when_done(callback)

    def _wait(self, timeout: _arguments.Duration | None) -> None:
        seconds = None if timeout is None else _arguments.duration(timeout, "timeout")
        job = self._job
        if not job.done and seconds != 0:
            # Only a wait without a timeout makes the child run next. With a timeout, the caller may
            # want its slot back before the child would end.
            if seconds is None:
                with job.engine.lock:
                    job.engine.backlog.ask_for(job)
                if not ((caller := current_job()) and caller.join((job,))):
                    wait_for_all((job,), job.when_done)
            else:
                wait_for_children(job.when_done, seconds)
        if not job.done:
            raise WaitTimeoutError(f"timed out after {seconds:g} s waiting for {self!r}")
