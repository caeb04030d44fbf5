"""Answers what any client asks about a job, and takes the logs and files that workers send."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path

from dask_gang._channel.messages import handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._code.messages import ReadArchive
from dask_gang._errors import GangError
from dask_gang._jobs import disk, messages
from dask_gang._jobs.dossier import Dossier
from dask_gang._jobs.keeper import REPORTS
from dask_gang._jobs.scheduler import JobService
from dask_gang._logs.messages import Logged, LogsStored

#: The most records in one answer to `ListJobs`.
_PAGE = 200
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


class JobRequestService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._jobs = hub.service(JobService)
        self._disk = self._jobs.disk

    @handles(messages.FindJob)
    def _find(self, message: messages.FindJob, peer: Peer) -> messages.Record:
        return _watched(self._jobs.find(message.job), peer)

    @handles(messages.ListJobs)
    def _list(self, message: messages.ListJobs, peer: Peer) -> object:
        dossiers = self._jobs.dossiers
        ids = iter(reversed(dossiers))
        if message.before is not None:
            ids = islice(dropwhile(message.before.__ne__, ids), 1, None)
        page = [dossiers[id] for id in islice(ids, _PAGE)]
        if not message.explain:
            return [(_watched(dossier, peer), None) for dossier in page]
        jobs = [self._jobs.jobs.get(dossier.record.id) for dossier in page]
        reasons = [job and job.why_waiting() for job in jobs]
        return list(zip([dossier.record.pack() for dossier in page], reasons, strict=True))

    @handles(messages.StopJob)
    async def _stop(self, message: messages.StopJob, peer: Peer) -> messages.Record:
        dossier = self._jobs.find(message.job)
        await self._jobs.stop(dossier.record.id, f"it was cancelled by {peer.label}")
        return dossier.record.pack()

    @handles(messages.SignalJob)
    def _signal(self, message: messages.SignalJob, peer: Peer) -> None:
        if job := self._jobs.jobs.get(message.job):
            job.stop_by_signal(message.number, f"{peer.label} got signal {message.number}")

    @handles(messages.ReadLog)
    def _read_log(self, message: messages.ReadLog, peer: Peer) -> Awaitable[messages.LogPart]:
        return self._jobs.find(message.job).read_log(message.offset, message.follow)

    @handles(messages.ReadReports)
    async def _read_reports(self, message: messages.ReadReports, peer: Peer) -> object:
        dossier = self._jobs.find(message.job)
        if dossier.record.ended is None:
            dossier.report_readers.add(peer)

        def read() -> tuple[str, int | None, bytes]:
            offset = message.offset if message.edition == dossier.reports_edition else 0
            data = disk.read(dossier.path(REPORTS), offset) or b""
            return dossier.reports_edition, dossier.reports_kept, data

        return await self._disk.in_order(read)

    @handles(messages.GetKeeping)
    async def _keeping(self, message: messages.GetKeeping, peer: Peer) -> object:
        id = self._jobs.find(message.job).record.id
        ((request,),) = await self._disk.sql("SELECT request FROM jobs WHERE id = ?", id)
        return disk.unpack(request)["keeping"]

    # From workers

    @handles(Logged)
    def _logged(self, message: Logged, peer: Peer) -> None:
        if dossier := self._jobs.dossiers.get(message.job):
            dossier.log(message.mark, message.lines)
            dossier.set_unfinished(peer.id, message.mark, message.unfinished)

    @handles(LogsStored)
    def _logs_stored(self, message: LogsStored, peer: Peer) -> Awaitable[None]:
        return self._disk.in_order(lambda: None)

    @handles(ReadArchive)
    def _read_archive(self, message: ReadArchive, peer: Peer) -> Awaitable[bytes]:
        return self._jobs.archives.read(message)

    # The files of a detached job

    @handles(messages.ReadFile)
    def _read(self, message: messages.ReadFile, peer: Peer) -> Awaitable[bytes | None]:
        path = self._path(message.job, message.name)
        return self._disk.apart(lambda: disk.read(path, message.offset))

    @handles(messages.ListFiles)
    def _list_files(self, message: messages.ListFiles, peer: Peer) -> Awaitable[dict[str, int]]:
        path = self._path(message.job, message.folder)
        return self._disk.apart(lambda: _sizes(path))

    @handles(messages.WriteFile)
    def _write(self, message: messages.WriteFile, peer: Peer) -> asyncio.Future[None]:
        path = self._path_to_change(message)
        part = message.offset, message.data, message.is_last
        return self._disk.apart(lambda: self._disk.write(path, *part))

    @handles(messages.DeleteFile)
    def _delete(self, message: messages.DeleteFile, peer: Peer) -> asyncio.Future[None]:
        path = self._path_to_change(message)
        return self._disk.apart(lambda: path.unlink(missing_ok=True))

    def _path(self, job: str, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a file of a job")
        return self._jobs.find(job).path(name)

    def _path_to_change(self, message: messages.WriteFile | messages.DeleteFile) -> Path:
        keeper = self._jobs.keepers.get(message.job)
        if keeper is None or not keeper.token or keeper.token != message.token:
            raise GangError("this attempt has ended, so its checkpoint is refused")
        return self._path(message.job, message.name)


def _watched(dossier: Dossier, peer: Peer) -> messages.Record:
    if dossier.record.ended is None:
        dossier.watchers.add(peer)
        dossier.report_readers.add(peer)
    return dossier.record.pack()


def _sizes(folder: Path) -> dict[str, int]:
    sizes = {}
    for name in os.listdir(folder) if folder.is_dir() else ():
        with suppress(FileNotFoundError):  # The file has just been renamed or deleted.
            sizes[name] = (folder / name).stat().st_size
    return sizes
