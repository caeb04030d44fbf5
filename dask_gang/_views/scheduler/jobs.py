"""Reads what the views show of jobs. It returns copies, so that another thread can draw them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import replace

from dask_gang._channel.scheduler import Peer
from dask_gang._errors import GangError
from dask_gang._jobs.dossier import Dossier
from dask_gang._jobs.record import Course, JobRecord
from dask_gang._jobs.scheduler import JobService
from dask_gang._leases.lease import Lease
from dask_gang._views.job_page import JobStory
from dask_gang._views.page import Past
from dask_gang._views.scheduler.turns import in_turns

#: How many of the last lines of its log a job's view has.
_LINES = 200


def enclosing_job(lease: Lease) -> str | None:
    """The id of the job in whose gang or process a lease was asked for."""
    if (gang := lease.gang) is not None:
        return enclosing_job(gang) if gang.job is None else gang.job.id
    return lease.peer.job if isinstance(lease.peer, Peer) else None


async def story(dossier: Dossier) -> JobStory:
    record, problem = _copy(dossier.record), None
    try:
        course = await dossier.read_course()
    except (GangError, ValueError) as error:
        course, problem = Course(), f"Its curves, metrics and traceback cannot be read: {error}"
    course = replace(course, curves={key: list(points) for key, points in course.curves.items()})
    return JobStory(record, course, await dossier.last_lines(_LINES), problem)


async def past_jobs(
    jobs: JobService, last: float | None, most: int | None, find: str
) -> Past[JobRecord]:
    """The ended jobs that match. Their records no longer change, so they are not copied."""
    since, find = -math.inf if last is None else time.time() - last, find.casefold()
    found = [
        record
        async for part in in_turns(list(jobs.dossiers.values()))
        for dossier in part
        if (record := dossier.record).ended is not None
        and (not find or find in f"{record.id} {record.name or ''} {record.owner}".casefold())
    ]
    recent = [record for record in found if (record.ended or 0) > since]
    recent.sort(key=lambda record: record.ended or 0, reverse=True)
    return Past(recent[:most], len(recent), len(found) - len(recent))


def restarted(jobs: JobService, ids: Iterable[str]) -> dict[str, JobRecord]:
    """The records of the unfinished jobs among ``ids`` that have had an attempt end."""
    records = (dossier.record for dossier in map(jobs.dossiers.get, ids) if dossier is not None)
    return {
        record.id: _copy(record)
        for record in records
        if record.ended is None and record.attempts and record.attempts[0].end is not None
    }


def _copy(record: JobRecord) -> JobRecord:
    return replace(record, attempts=list(record.attempts))
