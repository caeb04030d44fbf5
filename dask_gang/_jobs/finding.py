"""`get_job` and `jobs`."""

from __future__ import annotations

from typing import Any, cast

from distributed import Client

from dask_gang._arguments import shown
from dask_gang._jobs import messages
from dask_gang._jobs.handle import Job
from dask_gang._jobs.remote import RemoteJob, watcher_of
from dask_gang._runtime import clients
from dask_gang._runtime.clients import LaterList


def get_job(job: str, *, client: Client | None = None) -> Any:
    """The `Job` with this id, or else the latest of this name. Any client may ask.

    Raises
    ------
    ValueError
        If the scheduler has no such job.
    """
    if not isinstance(job, str):
        raise TypeError(f"job must be the id or name of a job, not {shown(job)}")
    watcher = watcher_of(client := clients.find_client(client))
    # Ask here: on its event loop, every client seems asynchronous.
    is_async = clients.is_asynchronous(client)

    async def find() -> Job[Any]:
        await watcher.settle()
        found = await watcher.find(messages.FindJob(job))
        if isinstance(found, RemoteJob):
            found.is_wanted = True
            if is_async:
                await found.follow()
        return found

    return clients.call(client, find)


def jobs(*, client: Client | None = None) -> LaterList[Job[Any]]:
    """The jobs that the scheduler has, present and past, in the order of their arrival.

    It fetches no results, so with an asynchronous client await a handle before you ask for its
    ``result()``. The scheduler forgets ended jobs after ``gang.jobs.retention``, and beyond 100,000
    detached or 1,000 other ones.
    """
    watcher = watcher_of(client := clients.find_client(client))
    is_async = clients.is_asynchronous(client)

    async def find() -> list[Job[Any]]:
        await watcher.settle()
        found: list[Job[Any]] = []
        while page := await watcher.page(found[-1].id if found else None):
            found += page
        for job in found:
            if isinstance(job, RemoteJob) and is_async:
                await job.follow()
        return found[::-1]

    return cast("LaterList[Job[Any]]", clients.call(client, find))
