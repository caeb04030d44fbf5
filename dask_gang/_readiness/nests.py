"""Finds the futures in a value."""

from __future__ import annotations

import asyncio
import concurrent.futures
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, KeysView, Sequence, ValuesView
from types import CoroutineType, GeneratorType
from typing import Any, Protocol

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
            pass  # It has no client, and `futures_in` raises the error that says so.
    return all(future.done() for future in futures_in(x))


class AnyFuture(Protocol):
    """What the futures of all kinds have in common."""

    def done(self) -> bool | None: ...
    def result(self) -> object: ...


class SpawnHandle(ABC):
    """Matches what `spawn` returns, which is defined in a layer above."""

    @abstractmethod
    def _when_done(self, callback: Callable[[], object]) -> Callable[[], object]: ...

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "_when_done")


FUTURE_KINDS = (Future, concurrent.futures.Future, asyncio.Future, SpawnHandle, BaseActorFuture)


def futures_in(nest: object) -> list[AnyFuture]:
    """The futures in a nest, including those of its collections."""
    futures: list[Any] = []
    stack = [nest]
    seen: set[int] = set()
    while stack:
        x = stack.pop()
        if type(x) in _PLAIN:
            continue
        if isinstance(x, Future) and x.client is None:
            raise ValueError(
                f"the future {x.key!r} was unpickled and has no client to tell when it is done. "
                "Call future.bind_client(client) first"
            )
        if isinstance(x, FUTURE_KINDS):
            futures.append(x)
        elif id(x) not in seen:
            seen.add(id(x))
            stack.extend(_inside(x))
    return futures


def _inside(x: object) -> Sequence[object]:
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
