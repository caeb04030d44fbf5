"""Finds the futures in a value."""

from __future__ import annotations

import asyncio
import concurrent.futures
from abc import ABC
from collections import deque
from collections.abc import KeysView, ValuesView
from types import CoroutineType, GeneratorType
from typing import Any

from distributed import Future
from distributed.actor import BaseActorFuture

from dask_gang._dask.futures import persisted_futures

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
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
            pass  # It has no client, which is explained below.
    return all(future.done() for future in futures_in(x))


class _Handle(ABC):  # noqa: B024
    """What `spawn` returns, which is defined in a layer above."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "_when_done")


#: All kinds have ``done()``.
FUTURE_KINDS = (Future, concurrent.futures.Future, asyncio.Future, _Handle, BaseActorFuture)


def is_future(x: object) -> bool:
    """Whether ``x`` is one future, of any kind."""
    return isinstance(x, FUTURE_KINDS)


def futures_in(nest: object) -> list[Any]:
    """The futures in a nest, including those of its collections."""
    futures: list[Any] = []
    stack = [nest]
    seen: set[int] = set()
    while stack:
        x = stack.pop()
        if type(x) in _PLAIN:
            continue
        if isinstance(x, Future):
            futures.append(_bound(x))
        elif is_future(x):
            futures.append(x)
        elif id(x) not in seen:
            seen.add(id(x))
            stack.extend(_inside(x))
    return futures


def _inside(x: Any) -> list[Any]:
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, _SEQUENCES):
        return list(x)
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


def _bound(future: Future[Any]) -> Future[Any]:
    if future.client is None:
        raise ValueError(
            f"the future {future.key!r} was unpickled and has no client to tell when it is done. "
            "Call future.bind_client(client) first"
        )
    return future
