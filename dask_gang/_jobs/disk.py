"""The scheduler's folder of jobs. All I/O runs on threads, so the event loop never waits for it.

Without ``gang.jobs.folder`` the same files are in a temporary folder, and none is fsynced.

A job is recorded before `submit_gang` returns, and its end before anybody hears of that. This is
format version 1:

- ``jobs.sqlite`` has the format's version as its ``user_version``. Its table ``jobs`` has, in order
  of arrival, each detached job's record, its request and, until its end, its call, all as msgpack.
- ``ends/ID.STATE.CODE`` is an empty file for a job whose end the full database could not take.
- ``code/DIGEST.tar`` are the snapshots.
- ``jobs/ID/log-OFFSET`` is the log as text, in up to four parts.
- ``jobs/ID/arguments``, ``results/`` and ``outcome`` are the pickles of large arguments, of large
  results, and of the other results or the error.
- ``jobs/ID/reports`` has each report's pickle as a msgpack string, and ``course`` has what the page
  shows.
- ``jobs/ID/run/`` is the folder of a run, for a job without a ``path``.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import sqlite3
import stat
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from dask_gang._dask.scheduler import scratch_folder
from dask_gang._errors import GangError
from dask_gang._storage.files import PARTIAL, FolderLock, private, sync

T = TypeVar("T")

#: Raise the version with any change that an older release would misread, and keep reading old ones.
VERSION = 1
#: The most bytes of a file in one message, and so in the scheduler's memory for one transfer.
CHUNK = 2**20

_DATABASE = "jobs.sqlite"
_TABLE = """
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT UNIQUE NOT NULL,
    record BLOB NOT NULL,
    request BLOB NOT NULL,
    call BLOB
)
"""


def pack(value: object) -> bytes:
    data: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return data


def unpack(data: bytes | memoryview) -> Any:
    options = {"use_list": False, "strict_map_key": False, "unicode_errors": "surrogatepass"}
    return msgpack.unpackb(data, **options)


class Disk:
    def __init__(self, folder: str | None) -> None:
        self.is_durable = folder is not None
        self._root = None if folder is None else Path(folder)
        self._database: sqlite3.Connection | None = None
        self._making, self._open = threading.Lock(), ExitStack()
        self._is_closed = False
        # One thread each for SQL and for appends keeps their order. Large files use the default
        # executor, so that a long fsync holds up neither.
        self._rows = ThreadPoolExecutor(1, "dask-gang: jobs")
        self._appends = ThreadPoolExecutor(1, "dask-gang: logs")
        if self._root is not None:
            try:
                with self._naming():
                    self._take(self._root)
            except BaseException:
                self._open.close()
                raise

    def __str__(self) -> str:
        if self.is_durable:
            return f"the scheduler's jobs folder {self._root} (gang.jobs.folder)"
        return f"the scheduler's temporary jobs folder {self._root} (see gang.jobs.folder)"

    @property
    def root(self) -> Path:
        with self._making:
            if self._is_closed:
                raise GangError("the scheduler has closed")
            if self._root is None:
                self._root = Path(self._open.enter_context(scratch_folder("dask-gang-jobs-")))
                self._connect(self._root)
            return self._root

    def folder_of(self, job: str) -> Path:
        return self.root / "jobs" / job

    def stored(self) -> list[tuple[Any, Any]]:
        """Return each stored job's record and request, in order, and delete the files of no job."""
        if self._database is None:
            return []
        with self._naming():
            rows = list(
                self._database.execute("SELECT id, record, request FROM jobs ORDER BY number")
            )
            jobs = {id: (unpack(record), unpack(request)) for id, record, request in rows}
            for id in os.listdir(self.root / "jobs") - jobs.keys():
                self._appends.submit(shutil.rmtree, self.folder_of(id), ignore_errors=True)
            for mark in (self.root / "ends").glob("job-*.*.*"):
                id, state, code = mark.name.split(".")
                if id not in jobs:
                    mark.unlink()
                    continue
                error = None if state == "done" else f"the reason could not be written to {self}"
                end = {"state": state, "exit_code": int(code), "ended": mark.stat().st_mtime}
                jobs[id][0].update(end, error=error)
            return list(jobs.values())

    def mark_end(self, job: str, state: str, exit_code: int | None) -> asyncio.Future[None]:
        """Record a job's end in the name of an empty file, for when the database is full.

        A full disk still accepts an empty file, which keeps the job from starting again.
        """
        return self.apart(lambda: (self.root / "ends" / f"{job}.{state}.{exit_code}").touch(0o600))

    def sql(self, statement: str, *values: object) -> asyncio.Future[list[Any]]:
        """Run one statement, and commit it."""

        def execute() -> list[Any]:
            assert self.root and self._database is not None
            return self._database.execute(statement, values).fetchall()

        return self._on(self._rows, execute)

    def in_order(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Run quick file work on a thread, after all earlier work of this method."""
        return self._on(self._appends, work)

    def apart(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Run slow file work on a thread, in no particular order."""
        return self._on(None, work)

    def make_parents(self, path: Path) -> None:
        for parent in reversed(path.relative_to(root := self.root).parents):
            (root / parent).mkdir(mode=0o700, exist_ok=True)

    def write(
        self, path: Path, offset: int, data: bytes | memoryview, is_last: bool, writer: str = ""
    ) -> None:
        """Write one chunk of a file, which appears under its name only with its last chunk.

        Until then the chunks go to a draft. Concurrent writers of one path differ in ``writer``, so
        that each has its own draft.
        """
        partial = _draft_of(path, writer)
        try:
            if not offset:
                self.make_parents(path)
            with open(partial, "r+b" if offset else "wb", opener=private) as file:
                file.seek(offset)
                file.write(data)
            if is_last and self.is_durable:
                sync(partial)
            if is_last:
                partial.replace(path)
            if is_last and self.is_durable:
                sync(path.parent, os.O_RDONLY)
        except OSError:
            partial.unlink(missing_ok=True)  # If the disk is full, others need the room.
            raise

    async def fill(
        self, path: Callable[[], Path], next_chunk: Callable[[int], Awaitable[bytes | memoryview]]
    ) -> None:
        """Write what ``next_chunk(offset)`` gives, until that is empty."""
        offset, chunk, writer = 0, None, f".{os.urandom(4).hex()}"
        while chunk is None or len(chunk):
            try:
                chunk = await next_chunk(offset)
            except GangError:
                with suppress(GangError):
                    await self.apart(lambda: _draft_of(path(), writer).unlink(missing_ok=True))
                raise
            await self.apart(lambda: self.write(path(), offset, chunk, not len(chunk), writer))  # noqa: B023
            offset += len(chunk)

    def close(self) -> None:
        for executor in (self._rows, self._appends):
            executor.shutdown()
        with self._making:
            self._is_closed = True
            self._open.close()

    def _on(self, executor: Executor | None, work: Callable[[], T]) -> asyncio.Future[T]:
        def run() -> T:
            with self._naming():
                return work()

        loop = asyncio.get_running_loop()
        done = loop.run_in_executor(None if self._is_closed else executor, run)
        # Otherwise asyncio logs an unread error.
        done.add_done_callback(lambda _: done.cancelled() or done.exception())
        return done

    @contextmanager
    def _naming(self) -> Iterator[None]:
        """Turn errors of the disk and of SQLite into a `GangError` that names the folder."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            why = getattr(error, "strerror", None) or error
            raise GangError(f"cannot use {self}: {why}") from error

    def _take(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if root.stat().st_mode & stat.S_ISVTX:
            raise GangError(f"{self} is shared by all users. Give it a folder of its own.")
        try:
            self._open.callback(FolderLock(root).release)
        except BlockingIOError:
            raise GangError(f"another scheduler is using {self}") from None
        # `stored` would delete the user's own files in these.
        for name in ("jobs", "code", "ends"):
            if (root / name).exists() and not (root / _DATABASE).exists():
                raise GangError(f"{self} has a folder {name!r} but no {_DATABASE}. Choose another.")
        root.chmod(0o700)
        (root / "lock").chmod(0o600)
        self._connect(root)

    def _connect(self, root: Path) -> None:
        (root / _DATABASE).touch(mode=0o600)
        database = sqlite3.connect(root / _DATABASE, isolation_level=None, check_same_thread=False)
        self._open.callback(database.close)
        # With exclusive locking, the write-ahead log needs no shared memory, which network file
        # systems lack.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise GangError(
                f"{self} has format version {version}, from a newer dask-gang. "
                f"This one reads up to version {VERSION}: upgrade it."
            )
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA synchronous = {'FULL' if self.is_durable else 'OFF'}")
        database.execute(_TABLE)
        database.execute(f"PRAGMA user_version = {VERSION}")
        for name in ("jobs", "ends"):
            (root / name).mkdir(mode=0o700, exist_ok=True)
        self._database = database


def _draft_of(path: Path, writer: str) -> Path:
    return path.with_name(path.name + writer + PARTIAL)


def read(path: Path, offset: int, count: int = CHUNK) -> bytes | None:
    """Read up to ``count`` bytes from ``offset``, or return None if there is no such file."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(count)
    except FileNotFoundError:
        return None
