"""Finds the futures in a *nest*: a value with containers in it, to any depth."""

from __future__ import annotations

import asyncio
import concurrent.futures
import dataclasses
import sys
from collections.abc import Collection
from functools import partial
from types import CoroutineType, GeneratorType
from typing import Protocol

from distributed import Future
from distributed.actor import BaseActorFuture

from dask_gang._dask.futures import persisted_futures
from dask_gang._readiness.foreign import as_future
from dask_gang._runtime import nests
from dask_gang._runtime.future import Waitable

FUTURE_KINDS = (Future, Waitable, concurrent.futures.Future, asyncio.Future, BaseActorFuture)


def is_ready(x: object) -> bool:
    """Whether all futures in ``x`` have finished, failed or been cancelled.

    It never blocks and sends nothing. A result that was lost and is being computed again is not
    ready.

    Parameters
    ----------
    x
        A Dask future, an actor future, a `concurrent.futures` or `asyncio` future, a handle from
        `spawn`, a persisted collection, a JAX array, a future or event of PyTorch, an
        ``AsyncResult``, a ``Popen``, any object with ``done()`` and ``add_done_callback()``, or
        lists, tuples, sets, dicts and dataclasses of these. Any other value is ready.

    Raises
    ------
    ValueError
        If ``x`` holds a collection that is not persisted.

    Notes
    -----
    ``x`` may also be a CUDA stream, an asynchronous collective of ``torch.distributed`` or any
    object with ``done()`` and ``result()``. Those offer no callback, and nor do JAX arrays, CUDA
    events, an ``AsyncResult`` or a ``Popen``. While something waits for one, a single thread looks
    at them all every 10 ms or sooner, unless that would take more than a tenth of a core.

    Nests may have any depth, and include deques, the keys of dicts and JAX's containers. A nest is
    ready when all its futures are ready at the same time.

    A generator, a ``map`` or ``filter`` object, or a coroutine that has not been started is a
    ``TypeError``. A collection that is not persisted is a ``ValueError``, even if it is derived
    from a persisted one. Neither applies inside a dataclass.
    """
    if type(x) is Future:
        try:
            return x.done()  # type: ignore[no-any-return]
        except AttributeError:
            pass  # The future has no client, and `futures_in` raises the error that says so.
    return all(future.done() for future in futures_in(x))


class AnyFuture(Protocol):
    """What the futures of all kinds have in common."""

    def done(self) -> bool | None: ...
    def result(self) -> object: ...


def futures_in(nest: object) -> list[AnyFuture]:
    """The futures in a nest, including those of its collections."""
    if isinstance(nest, Waitable):
        return [nest]
    records: list[object] = []
    futures = nests.find((nest,), FUTURE_KINDS, partial(_inside, records))
    if records:
        futures += nests.find(records, FUTURE_KINDS, _inside_record)
    for future in futures:
        if isinstance(future, Future) and future.client is None:
            raise ValueError(
                f"the future {future.key!r} was unpickled and has no client to tell when it is "
                "done. Call future.bind_client(client) first"
            )
    return futures


def is_one_future(x: object) -> bool:
    """Whether ``x`` is a single thing to wait for, and not a container of such."""
    return isinstance(x, FUTURE_KINDS) or _is_collection(x) or as_future(x) is not None


def _is_collection(x: object) -> bool:
    return hasattr(type(x), "__dask_graph__")


def _inside(records: list[object], x: object) -> Collection[object]:
    """What ``x`` contains. A dataclass or one of JAX's containers goes to ``records`` instead."""
    if (contents := _contents(x)) is not None:
        return contents
    if _is_collection(x):
        raise ValueError(
            f"this {type(x).__name__} is not persisted, so it will never be ready. "
            "Persist it first, and use the result: x = client.persist(x)"
        )
    if isinstance(x, CoroutineType):
        raise TypeError(
            f"the coroutine {x.__name__}() has not been started: pass asyncio.create_task() of it"
        )
    if isinstance(x, (GeneratorType, map, filter)):
        raise TypeError("looking for futures in an iterator would use it up: pass a list")
    if _fields(x):
        records.append(x)
    return []


def _inside_record(x: object) -> Collection[object]:
    """Like `_inside`, within a dataclass or one of JAX's containers.

    Those may hold anything beside their futures, so a lazy collection or an iterator is no error.
    """
    return _fields(x) if (contents := _contents(x)) is None else contents


def _contents(x: object) -> Collection[object] | None:
    if isinstance(x, nests.COLLECTIONS):
        return nests.members(x)
    if _is_collection(x):
        return persisted_futures(x)
    return None if (future := as_future(x)) is None else [future]


def _fields(x: object) -> Collection[object]:
    if dataclasses.is_dataclass(type(x)):
        return [getattr(x, field.name, None) for field in dataclasses.fields(x)]  # type: ignore[arg-type]
    # Libraries such as Flax keep parameters in containers that only JAX knows how to open.
    if leaves_of := getattr(sys.modules.get("jax.tree_util"), "tree_leaves", None):
        return [leaf for leaf in leaves_of(x) if leaf is not x]
    return []
