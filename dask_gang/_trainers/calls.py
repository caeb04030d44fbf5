"""Connects a user's call of ``fit`` with the work that goes on for it on other threads.

XGBoost trains in a coroutine on the client's loop, which Dask lets go on after Ctrl-C. And rounds
are reported on a thread of their own, from which the end of a trial cannot reach the caller.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from dask_gang._errors import GangError
from dask_gang._runtime.loops import post

T = TypeVar("T")


class FitCall:
    def __init__(self) -> None:
        #: An exception for ``fit`` to raise, instead of returning a model that was cut short.
        self.cut_short_by: BaseException | None = None
        #: The result of the training, and the functions that get it just before ``fit`` returns.
        self.booster: Any = None
        self.on_booster: list[Callable[[Any], None]] = []
        self._is_interrupted = False
        self._tasks: list[asyncio.Task[Any]] = []

    def interrupt(self) -> None:
        self._is_interrupted = True
        for task in list(self._tasks):
            post(task.get_loop(), task.cancel)

    async def until_interrupted(self, training: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(training)
        self._tasks.append(task)
        if self._is_interrupted:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            if self._is_interrupted:  # Dask's ``sync`` expects no CancelledError.
                raise GangError("the training was interrupted") from None
            raise
        finally:
            self._tasks.remove(task)


current_fit_call: ContextVar[FitCall | None] = ContextVar("dask_gang.fit_call", default=None)


@contextmanager
def fit_call() -> Iterator[FitCall]:
    """Wrap a block that waits for a fit. Coroutines that it starts inherit `current_fit_call`."""
    call = FitCall()
    token = current_fit_call.set(call)
    try:
        yield call
    except KeyboardInterrupt:
        call.interrupt()
        raise
    finally:
        current_fit_call.reset(token)
    if call.cut_short_by is not None:
        raise call.cut_short_by
    if call.booster is not None:
        for take in call.on_booster:
            take(call.booster)
