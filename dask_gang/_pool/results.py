"""Reads the results of futures of any kind that are done, without blocking."""

from __future__ import annotations

import asyncio
import concurrent.futures
from functools import partial
from typing import Any

from distributed import Future
from distributed.actor import BaseActorFuture

from dask_gang import _nests
from dask_gang._channel import bridge
from dask_gang._dask.client import scheduler_of
from dask_gang._dask.futures import actor_result, failure_of
from dask_gang._readiness.nests import FUTURE_KINDS


def fetch_results(started: Any) -> concurrent.futures.Future[dict[Any, Any]] | None:
    """Start to fetch what `with_results` needs from the cluster. None if that is nothing."""
    try:
        remote = _nests.find((started,), (Future,))
        if not remote:
            return None
        for future in remote:
            if future.status in ("error", "cancelled"):
                raise failure_of(future)
        return bridge.start(remote[0].client, partial(_fetch, remote))
    except BaseException as error:
        failed: concurrent.futures.Future[dict[Any, Any]] = concurrent.futures.Future()
        failed.set_exception(error)
        return failed


async def _fetch(futures: list[Future[Any]]) -> dict[Any, Any]:
    values = await asyncio.gather(
        *(bridge.call_async(future.client, partial(_value, future)) for future in futures)
    )
    return dict(zip(futures, values, strict=True))


async def _value(future: Future[Any]) -> Any:
    try:
        return await future
    except Exception:
        if future.status != "finished":
            raise
    # The client merges its callers' fetches, so one value that cannot be unpickled fails them all.
    response = await scheduler_of(future.client).gather(keys=[future.key])
    return response["data"][future.key] if response["status"] == "OK" else await future


def with_results(started: Any, fetched: concurrent.futures.Future[dict[Any, Any]] | None) -> Any:
    """``started``, with results in place of its futures. Raises the first of their errors."""

    def result(future: Any) -> Any:
        if isinstance(future, Future):
            assert fetched is not None
            return fetched.result()[future]
        return actor_result(future) if isinstance(future, BaseActorFuture) else future.result()

    return _nests.replace(started, FUTURE_KINDS, result)
