"""A job's *dossier*: all that the scheduler keeps of it, also after its end.

That is its `JobRecord`, its `Course` (the curves and traceback for the page) and its log.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from dask_gang._channel.scheduler import Peer
from dask_gang._errors import GangError
from dask_gang._jobs import disk, messages
from dask_gang._jobs.disk import CHUNK, Disk
from dask_gang._jobs.record import Attempt, Course, JobRecord
from dask_gang._logs import book

#: Each line of a log has a mark, such as "rank 0". This one is for dask-gang's own lines.
OURS = "dask-gang"
#: For how many seconds after its end a job's stopping ranks may still add to its log.
_LAST_WORDS = 3
#: A reader that follows the log asks again after this many seconds without a line.
_FOLLOWING = 20
_COURSE = "course"


class Dossier:
    def __init__(self, record: JobRecord, storage: Disk, log_limit: int) -> None:
        self.record = record
        self.disk = storage
        #: None before the first attempt, and after the job's end, when the course is only on disk.
        self.course: Course | None = None
        #: The clients that are told of each change, and those that wait to hear of a new report.
        self.watchers: set[Peer] = set()
        self.report_readers: set[Peer] = set()
        #: A new attempt truncates the file of reports to ``reports_kept`` rows. The edition then
        #: changes, which tells clients to read the file again from its start.
        self.reports_edition = os.urandom(4).hex()
        self.reports_kept: int | None = None
        self.has_files = False
        self._log_limit = log_limit
        #: How many of the job's leases have not been freed. Their ranks may still print.
        self._leases = 0
        #: The printed lines that have no newline yet, by worker and mark.
        self._unfinished: dict[tuple[str, str], Sequence[str]] = {}
        #: How many lines could not be written since the last that could, and why.
        self._lost: tuple[int, str] = (0, "")
        self._news: asyncio.Future[None] | None = None

    def path(self, name: str = "") -> Path:
        """The path of one of the job's files. Call it on a thread, as it may create the folder."""
        return self.disk.folder_of(self.record.id) / name

    def changed(self) -> None:
        for peer in self.watchers:
            peer.send(messages.JobChanged(messages.WATCHER, self.record.pack()))
        if self.record.ended is not None:
            self.watchers, self.report_readers = set(), set()
            self._wake()

    def reported(self) -> None:
        while self.report_readers:
            self.report_readers.pop().send(messages.JobReported(messages.WATCHER, self.record.id))

    # Attempts

    def begin_attempt(self, workers: Sequence[str], covered: int) -> Attempt:
        self.course = self.course or Course()
        self.course.resume(covered)
        self.record.attempts.append(attempt := Attempt(list(workers), time.time()))
        self.record.state = "running"
        self.changed()
        return attempt

    def end_attempt(self, reason: str | None, goes_on: bool) -> Attempt:
        attempts = self.record.attempts
        attempts[-1] = replace(attempts[-1], end=time.time(), reason=reason)
        if reason is not None:
            self.note(f"Attempt {len(attempts) - 1} has ended: {reason}")
        if goes_on:
            self.record.state = "waiting"
            self.save_course()
            self.changed()
        return attempts[-1]

    def note_traceback(self, rank: int, text: str) -> None:
        if self.course is not None:
            self.course.failed_rank, self.course.traceback = rank, text
        self.note(text, "driver" if self.record.kind == "driver" else f"rank {rank}")

    def save_course(self) -> None:
        if self.course is not None and self.course != Course():
            data, self.has_files = disk.pack(asdict(self.course)), True
            self.disk.in_order(lambda: self.disk.write(self.path(_COURSE), 0, data, True))

    def put_course_away(self) -> None:
        self.save_course()
        self.course = None

    async def read_course(self) -> Course:
        if self.course is not None:
            return self.course
        if not self.record.attempts:
            return Course()
        data = await self.disk.in_order(lambda: disk.read(self.path(_COURSE), 0, -1))
        return Course() if data is None else msgspec.convert(disk.unpack(data), Course)

    # The log

    def count_lease(self, change: int) -> None:
        self._leases += change
        if not self._leases:
            # No rank is left to finish these lines: their workers were lost.
            for (_, mark), lines in self._unfinished.items():
                self.note("\n".join(lines), mark)
            self._unfinished = {}
            self._wake()

    def note(self, text: str, mark: str = OURS) -> None:
        self.log(mark, [(time.time(), line) for line in text.splitlines()])

    def log(self, mark: str, lines: Sequence[tuple[float, str]]) -> None:
        def append() -> None:
            try:
                data = self._lost_lines() + book.as_lines(mark, lines)
                book.append(self.path(), data, self._log_limit)
                self._lost = 0, ""
            except OSError as error:
                self._lost = self._lost[0] + len(lines), f"{self.disk}: {error.strerror}"

        if lines:
            self.has_files = True
            self.disk.in_order(append)
            self._wake()

    def set_unfinished(self, worker: str, mark: str, lines: Sequence[str]) -> None:
        if lines and self._leases:
            self._unfinished[worker, mark] = lines
        else:
            self._unfinished.pop((worker, mark), None)

    async def read_log(self, offset: int, follow: bool) -> messages.LogPart:
        def read() -> tuple[bytes, int, int]:
            return *book.read(self.path(), offset, CHUNK), book.end(self.path())

        deadline = time.monotonic() + _FOLLOWING
        while True:
            news = self._news = self._news or asyncio.get_running_loop().create_future()
            ended = self.record.ended
            left = 0 if ended is None or not self._leases else ended + _LAST_WORDS - time.time()
            is_over = left <= 0 and (ended is not None or not follow)
            data, after, end = await self.disk.in_order(read)
            # Stop at the log's present end: a job that keeps printing never gives an empty part.
            if is_over and after >= end:
                return data + self._rest(), after, True
            if data or time.monotonic() > deadline:
                return data, after, False
            await asyncio.wait([news], timeout=left if left > 0 else deadline - time.monotonic())

    async def last_lines(self, count: int) -> list[str]:
        lines: list[str] = []
        if self.record.attempts or self.record.ended is not None:
            with suppress(GangError):
                lines = await self.disk.in_order(lambda: book.last_lines(self.path(), count))
        return lines + self._rest().decode().splitlines()

    def _rest(self) -> bytes:
        """The end of the log that is not on the disk: unfinished lines, and a count of the lost."""
        lines = (_now(mark, lines) for (_, mark), lines in self._unfinished.items())
        return self._lost_lines() + b"".join(lines)

    def _lost_lines(self) -> bytes:
        count, why = self._lost
        return _now(OURS, [f"{count:,} lines could not be written to {why}"]) if count else b""

    def _wake(self) -> None:
        news, self._news = self._news, None
        if news is not None:
            news.set_result(None)


def _now(mark: str, lines: Iterable[str]) -> bytes:
    return book.as_lines(mark, [(time.time(), line) for line in lines])
