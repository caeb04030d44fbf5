"""Finds the futures in a value."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Collection, KeysView, ValuesView
from types import CoroutineType, GeneratorType
from typing import Protocol

from distributed import Future
from distributed.actor import BaseActorFuture

from dask_gang._dask.futures import persisted_futures
from dask_gang._runtime import nests
from dask_gang._runtime.future import Waitable

FUTURE_KINDS = (Future, Waitable, concurrent.futures.Future, asyncio.Future, BaseActorFuture)
_SEQUENCES = (list, tuple, set, frozenset, deque, KeysView, ValuesView)


def is_ready(x: object) -> bool:
    """Whether all futures in ``x`` have finished, failed or been cancelled.

    It never blocks and sends nothing. A result that was lost and is being computed again is not
    ready.

    Parameters
    ----------
    x
        A Dask future, an actor future, a `concurrent.futures` or `asyncio` future, a handle from
        `spawn`, a persisted collection, or lists, tuples, sets and dicts of these. Any other
        value is ready.

    Raises
    ------
    ValueError
        If ``x`` holds a collection that is not persisted.
    """
    if type(x) is Future:
        try:
            return x.done()  # type: ignore[no-any-return]
        except AttributeError:
            pass  # It has no client, and `futures_in` raises the error that says so.
    return all(future.done() for future in futures_in(x))


class AnyFuture(Protocol):
    """What the futures of all kinds have in common."""

    def done(self) -> bool | None: ...
    def result(self) -> object: ...


def futures_in(nest: object) -> list[AnyFuture]:
    """The futures in a nest, including those of its collections."""
    futures = nests.find((nest,), FUTURE_KINDS, _inside)
    for future in futures:
        if isinstance(future, Future) and future.client is None:
            raise ValueError(
                f"the future {future.key!r} was unpickled and has no client to tell when it is "
                "done. Call future.bind_client(client) first"
            )
    return futures


def _inside(x: object) -> Collection[object]:
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, _SEQUENCES):
        return x
    if hasattr(type(x), "__dask_graph__"):
        if (futures := persisted_futures(x)) is None:
            raise ValueError(
                f"this {type(x).__name__} is not persisted, so it will never be ready. "
                "Persist it first, and use the result: x = client.persist(x)"
            )
        return futures
    if isinstance(x, CoroutineType):
        raise TypeError(
            f"the coroutine {x.__name__}() has not been started: pass asyncio.create_task() of it"
        )
    if isinstance(x, (GeneratorType, map, filter)):
        raise TypeError("looking for futures in an iterator would use it up: pass a list")
    return []
