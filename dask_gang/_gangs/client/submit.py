"""`submit_gang`."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from dask_gang import _arguments
from dask_gang._channel import bridge, payload
from dask_gang._channel.scope import current_scope
from dask_gang._errors import LeaseLostError, WorkerLostError, add_note
from dask_gang._gangs.client.gang import Gang, reserve
from dask_gang._gangs.client.run import Job
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")


def submit_gang(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    **reserve_options: Any,
) -> bridge.Future[list[Any]]:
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
    job = Job(fn, args, dict(kwargs or {}))
    current_scope()  # Only this thread can tell which task, if any, is the owner.
    client = gang._client = bridge.find_client(gang._client)

    return bridge.start(client, lambda: _attempts(gang, job, retries))


async def _attempts(gang: Gang, job: Job, retries: int) -> list[Any]:
    attempt = 0
    failure: Exception | None = None
    while True:
        try:
            try:
                await gang._acquire(inputs=job.futures.values())
            except ValueError as error:
                # A retry names a worker that is gone: the loss is the cause.
                raise (failure or error) from None
            return await _run_once(gang, job, attempt)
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


async def _run_once(gang: Gang, job: Job, attempt: int) -> list[Any]:
    try:
        return await gang._run(gang._new_run(), job, attempt)
    finally:
        # Ranks that have not stopped keep their workers, under the run's sub-lease.
        await gang._release()


def _may_retry(gang: Gang, error: Exception) -> bool:
    granted = gang._lease is not None and gang._lease.token is not None
    return isinstance(error, WorkerLostError) or (granted and not isinstance(error, LeaseLostError))
