"""`submit_gang`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dask_gang import _arguments
from dask_gang._display.live import open_display, showing
from dask_gang._errors import add_note
from dask_gang._gangs.client.attempts import Attempts
from dask_gang._gangs.client.gang import reserve
from dask_gang._gangs.client.run import pack_ranks
from dask_gang._gangs.client.training import GangFuture
from dask_gang._reports.progress import Progress
from dask_gang._runtime import clients
from dask_gang._runtime.scope import current_scope

T = TypeVar("T")


def submit_gang(
    fn: Callable[..., T],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    path: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **reserve_options: Any,
) -> GangFuture[T]:
    """Reserve a gang, run ``fn(rank, *args, **kwargs)`` on it and release it, without blocking.

    Parameters
    ----------
    retries
        After a rank's exception, a stall or a lost worker, run all ranks again on a fresh
        reservation, this many times at most. They get the latest checkpoint.
    path
        A folder on this machine that keeps the latest checkpoint. A later call with the same path
        starts from it.
    progress
        Show a live table and curve of the reports, in a terminal or a notebook.
    **reserve_options
        Those of `reserve`.

    Returns
    -------
    concurrent.futures.Future
        Of the list of results. It can also be awaited, and cancelled while the ranks run.
        Its ``reports`` are rank 0's metrics so far, and its ``checkpoint`` is the latest one.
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
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, not {_arguments.shown(progress)}")
    display = open_display(bool(progress))
    record = Progress(gang._callbacks, path)
    future: GangFuture[T] = GangFuture(client, gang.name, record)

    async def work(attempts: Attempts) -> list[T]:
        with showing(display, future._view):
            try:
                results = await attempts.run()
            except BaseException as error:
                future._set_outcome(error)
                raise
            else:
                future._set_outcome(None)
                return results
            finally:
                await record.off_loop(record.close)
                await record.catch_up()

    try:
        attempts = Attempts(gang, call, retries, record, future._set_doing)
        clients.start(client, lambda: work(attempts), future)
    except BaseException:
        record.close()
        raise
    return future
