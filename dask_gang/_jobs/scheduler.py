"""The jobs of a scheduler: takes them in, and forgets them some time after their end."""

from __future__ import annotations

import asyncio
import re
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dask_gang._channel.messages import Ended, Problem, RunsInJob, handles, to_problem
from dask_gang._channel.scheduler import Hub, Party, Peer, Service
from dask_gang._errors import CheckpointError, GangError
from dask_gang._jobs import messages
from dask_gang._jobs.archives import Archives
from dask_gang._jobs.disk import Disk
from dask_gang._jobs.dossier import Dossier
from dask_gang._jobs.keeper import Keeper
from dask_gang._jobs.record import JobRecord
from dask_gang._jobs.scheduled import ScheduledJob
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._runtime import settings
from dask_gang._spec import DEFAULTS, code_digest
from dask_gang._text import printable, quoted

#: The most ended jobs that are kept, whatever their age, by whether they were detached.
_KEPT = {False: 1000, True: 100_000}
#: How many jobs are queued again in one turn of the event loop, after a restart.
_AT_ONCE = 50
#: For how many seconds after ``client.restart()`` jobs wait for the old workers to be gone.
_RESTARTING = 30
_LOST_FUTURES = "its inputs were Dask futures, which were lost when the scheduler was restarted"


class JobService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        #: The jobs that have not ended, and the dossiers of all, by id and in order of arrival.
        self.jobs: dict[str, ScheduledJob] = {}
        self.dossiers: dict[str, Dossier] = {}
        self.keepers: dict[str, Keeper] = {}
        self._retention = settings.JOBS_RETENTION.get()
        self._log_limit = settings.JOBS_MAX_LOG_SIZE.get()
        folder = settings.JOBS_FOLDER.get()
        # Check this on the scheduler alone: a client with the same config may lack the variable.
        if unset := re.search(r"\$(\w+|\{[^}]*\})", folder or ""):
            raise ValueError(f"gang.jobs.folder has {unset[0]}, which is not set on the scheduler")
        self.disk = Disk(folder)
        hub.on_close.callback(self.disk.close)
        self.archives = Archives(hub, self.disk)
        self._ended: dict[bool, deque[Dossier]] = {False: deque(), True: deque()}
        self._expiry: asyncio.TimerHandle | None = None
        hub.on_close.callback(lambda: self._expiry.cancel() if self._expiry else None)
        #: The detached jobs that are being fetched, and those whose end is being stored.
        self._arriving: dict[str, asyncio.Task[Any]] = {}
        self._ending: dict[str, asyncio.Task[None]] = {}
        #: For each checkpoint folder, the ids of the jobs that use it and whether each is detached.
        self._paths: dict[str, dict[str, bool]] = {}
        hub.service(LeaseService).observers.append(self)
        self._requeueing = hub.background.start(self._requeue(self._read_folder()))

    def find(self, job: str) -> Dossier:
        """The dossier of the job with this id, or else of the latest job with this name."""
        named = (one for one in reversed(self.dossiers.values()) if one.record.name == job)
        if (dossier := self.dossiers.get(job) or next(named, None)) is None:
            lasts = (
                "" if self.disk.is_durable else ", and without gang.jobs.folder with the scheduler"
            )
            raise ValueError(
                f"there is no job with the id or name {quoted(job)}; see jobs(). "
                f"An ended job is forgotten after gang.jobs.retention{lasts}."
            )
        return dossier

    async def stop(self, id: str, why: str | None) -> None:
        """Cancel a job unless it has ended, and return when its end is recorded."""
        if job := self.jobs.get(id):
            job.stop(why)
        if ending := self._ending.get(id):
            await asyncio.wait([ending])

    # Arrival

    @handles(messages.SubmitJob)
    def _submit(self, request: messages.SubmitJob, peer: Peer) -> None:
        try:
            self._take_path(request, detached=False)
        except CheckpointError as error:
            return peer.send(Ended(request.id, to_problem(error)))
        self._add(request, self._new_dossier(request, peer, detached=False), peer).submit()

    @handles(messages.Detach)
    def _detach(self, message: messages.Detach, peer: Peer) -> asyncio.Task[messages.Record]:
        request = messages.SubmitJob(**message.request)
        task = self._arriving[request.id] = asyncio.create_task(self._take_in(request, peer))
        task.add_done_callback(lambda _: self._arriving.pop(request.id))
        return task

    async def _take_in(self, request: messages.SubmitJob, peer: Peer) -> messages.Record:
        dossier = self._new_dossier(request, peer, detached=True)
        keeper = Keeper(self.hub, dossier, request)
        with self._unless_it_fails(request, dossier, keeper):
            while not self._requeueing.done():  # The earlier jobs come first.
                await asyncio.wait([self._requeueing])
            if digest := code_digest(request.spec):
                await self.archives.fetch(digest, peer.id)
            await keeper.take_in(peer)
        dossier.watchers.add(peer)
        dossier.report_readers.add(peer)
        self._add(request, dossier, keeper).submit()
        if dossier.record.size is not None:
            await asyncio.wait([keeper.save()])
        return dossier.record.pack()

    @contextmanager
    def _unless_it_fails(
        self, request: messages.SubmitJob, dossier: Dossier, keeper: Keeper
    ) -> Iterator[None]:
        """Claim a detached job's path and snapshot, and undo its arrival if the block raises."""
        self._take_path(request, detached=True)
        self.archives.users[code_digest(request.spec) or ""] += 1
        try:
            yield
        except BaseException:
            keeper.release_futures()
            self._give_back(request, dossier)
            self._delete(dossier)
            raise

    def _new_dossier(self, request: messages.SubmitJob, peer: Peer, detached: bool) -> Dossier:
        owner = " on ".join(filter(None, [request.task, request.worker])) or peer.label
        kind: Any = "driver" if request.is_driver else "gang"
        record = JobRecord(request.id, request.name, kind, detached, owner, time.time())
        record.retries, record.path = request.retries, request.path
        return Dossier(record, self.disk, self._log_limit)

    def _take_path(self, request: messages.SubmitJob, detached: bool) -> None:
        """Note that a job uses its path, or raise `CheckpointError` if another job does.

        This replaces the folder's lock for detached jobs, which a frozen worker would never
        release.
        """
        if (path := request.path) is None:
            return
        for other, is_detached in self._paths.get(path, {}).items():
            # In an object store a new attached run takes the folder over, so it is not refused.
            if detached or (is_detached and path.startswith("file://")):
                raise CheckpointError(
                    f"another run, {other}, is using {path}. Wait until it ends, cancel it, or "
                    "choose another path."
                )
        self._paths.setdefault(path, {})[request.id] = detached

    def _add(self, request: messages.SubmitJob, dossier: Dossier, owner: Party) -> ScheduledJob:
        def on_end(record: JobRecord) -> None:
            del self.jobs[record.id]
            if record.state == "failed" and record.error not in [a.reason for a in record.attempts]:
                dossier.note(f"The job has failed: {record.error}")
            if isinstance(owner, Keeper):
                concluding = self._conclude(request, dossier, owner, record)
                self._ending[record.id] = self.hub.background.start(concluding)
            else:
                self._publish_end(request, dossier, record)

        if isinstance(owner, Keeper):
            self.keepers[request.id] = owner
        self.dossiers[request.id] = dossier
        job = self.jobs[request.id] = ScheduledJob(self.hub, request, dossier, owner, on_end)
        return job

    # The end

    async def _conclude(
        self, request: messages.SubmitJob, dossier: Dossier, keeper: Keeper, record: JobRecord
    ) -> None:
        record = await keeper.conclude(record)
        del self.keepers[record.id], self._ending[record.id]
        self._publish_end(request, dossier, record)

    def _publish_end(
        self, request: messages.SubmitJob, dossier: Dossier, record: JobRecord
    ) -> None:
        dossier.record = replace(record, has_reports=dossier.record.has_reports)
        dossier.put_course_away()
        dossier.changed()
        self._give_back(request, dossier)
        self._ended[record.detached].append(dossier)
        self._expire()

    def _give_back(self, request: messages.SubmitJob, dossier: Dossier) -> None:
        if request.path is not None:
            del self._paths[request.path][request.id]
            if not self._paths[request.path]:
                del self._paths[request.path]
        if dossier.record.detached:
            self.archives.users[digest := code_digest(request.spec) or ""] -= 1
            if digest and not self.archives.users[digest]:
                self.archives.sweep()

    def _expire(self) -> None:
        oldest = -1 if self._retention is None else time.time() - self._retention
        for detached, ended in self._ended.items():
            while ended and (len(ended) > _KEPT[detached] or (ended[0].record.ended or 0) < oldest):
                self._delete(self.dossiers.pop(ended.popleft().record.id))
        if self._expiry is None and self._retention is not None and any(self._ended.values()):
            pause = min(max(self._retention / 4, 0.1), 600)
            self._expiry = self.hub.loop.call_later(pause, self._expire_again)

    def _expire_again(self) -> None:
        self._expiry = None
        self._expire()

    def _delete(self, dossier: Dossier) -> None:
        if dossier.record.detached:
            self.disk.sql("DELETE FROM jobs WHERE id = ?", dossier.record.id)
        if dossier.record.detached or dossier.has_files:
            self.disk.in_order(lambda: shutil.rmtree(dossier.path(), ignore_errors=True))

    @handles(messages.CancelJob)
    def _cancel(self, message: messages.CancelJob, peer: Peer) -> None:
        if job := self.jobs.get(message.id):
            job.cancel(message.failure)
        elif arriving := self._arriving.get(message.id):
            arriving.cancel()

    @handles(messages.ClerkFailed)
    def _clerk_failed(self, message: messages.ClerkFailed, peer: Peer) -> None:
        if (job := self.jobs.get(message.job)) and self.keepers[job.id].token == message.token:
            job.refuse(message.problem)

    # After a restart

    def _read_folder(self) -> list[ScheduledJob]:
        """Load the jobs of an earlier scheduler, and return those that had not ended."""
        unfinished, ended = [], []
        for fields, stored in self.disk.stored():
            dossier = Dossier(record := JobRecord.unpack(fields), self.disk, self._log_limit)
            if record.ended is not None:
                self.dossiers[record.id] = dossier
                ended.append(dossier)
                continue
            if record.state == "running":
                dossier.end_attempt("the scheduler was restarted", goes_on=True)
            # The workers have yet to join the new scheduler, so their absence must not fail the
            # job.
            spec = {**DEFAULTS, **stored["spec"], "fail_fast": False}
            spec["timeout"] = spec["timeout"] or None
            request = messages.SubmitJob(**{**stored, "spec": spec})
            self._paths.setdefault(request.path or "", {})[request.id] = True
            self.archives.users[code_digest(request.spec) or ""] += 1
            job = self._add(request, dossier, Keeper(self.hub, dossier, request))
            job.recall()
            unfinished.append(job)
        self._paths.pop("", None)
        self._ended[True].extend(sorted(ended, key=lambda one: one.record.ended or 0))
        self._expire()
        return unfinished

    async def _requeue(self, jobs: list[ScheduledJob]) -> None:
        for count, job in enumerate(jobs):
            if not count % _AT_ONCE:
                await asyncio.sleep(0)
            if job.needs_futures:
                job.refuse(to_problem(GangError(_LOST_FUTURES)))
            else:
                job.submit()

    async def _requeue_after_restart(self, old_workers: set[str]) -> None:
        jobs = list(self.jobs.values())
        deadline = time.monotonic() + _RESTARTING
        while jobs and old_workers & self.scheduler.workers.keys() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await self._requeue(jobs)

    # Hooks

    @handles(RunsInJob)
    def _runs_in_job(self, message: RunsInJob, peer: Peer) -> None:
        if message.job in self.jobs:
            peer.job = message.job
            peer.label = f"{printable(message.job)}, {peer.label}"

    def lease_requested(self, lease: Lease) -> None:
        if isinstance(lease.job, ScheduledJob):
            lease.job.dossier.count_lease(1)

    def lease_freed(self, lease: Lease) -> None:
        if isinstance(lease.job, ScheduledJob):
            lease.job.dossier.count_lease(-1)
            lease.job.lease_freed(lease)

    def describe_lease(self, lease: Lease) -> str:
        return lease.job.describe(lease) if isinstance(lease.job, ScheduledJob) else ""

    def busy(self) -> bool:
        return bool(self.keepers or self._arriving)

    # These two hooks are for jobs between two attempts. The others hear from their leases.

    def client_left(self, peer: Peer) -> None:
        for job in list(self.jobs.values()):
            job.dossier.watchers.discard(peer)
            job.dossier.report_readers.discard(peer)
            if job.peer is peer:
                job.cancel(None)

    def reset(self, problem: Problem) -> None:
        """Detached jobs go on after ``client.restart()``, as they do under the next scheduler."""
        for job in list(self.jobs.values()):
            if job.id in self.keepers:
                job.suspend()
            else:
                job.refuse(problem)
        self._requeueing.cancel()
        again = self._requeue_after_restart(set(self.scheduler.workers))
        self._requeueing = self.hub.background.start(again)
