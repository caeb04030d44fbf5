"""`submit_gang`."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dask_gang import _arguments
from dask_gang._errors import LeaseLostError, WorkerLostError, add_note
from dask_gang._gangs.client.gang import Gang, reserve
from dask_gang._gangs.client.run import pack_ranks
from dask_gang._hosting.call import Call
from dask_gang._runtime import clients, payload
from dask_gang._runtime.future import Future
from dask_gang._runtime.scope import current_scope
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

T = TypeVar("T")


def submit_gang(
    fn: Callable[..., T],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    **reserve_options: Any,
) -> Future[list[T]]:
    """Reserve a gang, run ``fn(rank, *args, **kwargs)`` on it and release it, without blocking.

    Parameters
    ----------
    retries
        After a rank's exception or a lost worker, run all ranks again on a fresh reservation,
        this many times at most.
    **reserve_options
        Those of `reserve`.

    Returns
    -------
    concurrent.futures.Future
        Of the list of results. It can also be awaited, and cancelled while the ranks run.
    """
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {kwargs!r}")
    retries = _arguments.whole_number(retries, "retries", minimum=0)
    try:
        gang = reserve(**reserve_options)
    except TypeError as error:
        if "unexpected keyword" in str(error):
            add_note(error, "Keyword arguments for fn go in kwargs={...}.")
        raise
    call = pack_ranks(fn, args, kwargs or {})
    current_scope()  # Only this thread can tell which task, if any, is the owner.
    client = gang._client = clients.find_client(gang._client)

    return clients.start(client, lambda: _attempts(gang, call, retries))


async def _attempts(gang: Gang, call: Call, retries: int) -> list[Any]:
    attempt = 0
    failure: Exception | None = None
    while True:
        try:
            try:
                await gang._acquire(inputs=call.inputs.values())
            except ValueError as error:
                # A retry names a worker that is gone: the loss is the cause.
                raise (failure or error) from None
            return await _run_once(gang, call, attempt)
        except Exception as error:
            if attempt == retries or error is failure or not _may_retry(gang, error):
                raise
            failure = error
            attempt += 1
            if gang.workers and gang._request.workers is None:
                # "All present workers" may be fewer just now.
                gang._request = dataclasses.replace(gang._request, size=len(gang.workers))
            text = printable(payload.describe_error(error))
            logger.warning("Retry %d of %d of a gang, after %s", attempt, retries, text)


async def _run_once(gang: Gang, call: Call, attempt: int) -> list[Any]:
    try:
        return await gang._run(gang._new_run(), call, attempt)
    finally:
        # Ranks that have not stopped keep their workers, under the run's sub-lease.
        await gang._release()


def _may_retry(gang: Gang, error: Exception) -> bool:
    granted = gang._lease is not None and gang._lease.token is not None
    return isinstance(error, WorkerLostError) or (granted and not isinstance(error, LeaseLostError))
