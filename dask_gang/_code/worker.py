"""The unpacked snapshots of a host, which its workers share.

The folder has ``DIGEST.tar`` for each snapshot and ``GROUP`` for each unpacked copy. Each worker
that uses a copy holds a shared lock on ``GROUP.users``. So the last user can tell that it is the
last, and any worker can tell that the copy of a killed worker is unused.

One worker at a time has the *turn* to fetch or unpack, which is a lock on ``NAME.turn``. It touches
that file for as long as it makes progress. If that stops, because the worker or the client is
frozen, the waiting workers go on under ``NAME_``, and so still share one copy.
"""

from __future__ import annotations

import asyncio
import math
import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakSet

from dask_gang import _archive
from dask_gang._channel.worker import Agent
from dask_gang._code.messages import Code, ReadArchive

#: How many snapshots a host keeps for later jobs.
_KEPT = 4
_PAUSE = 0.02
#: The holder of a turn touches its file every `_BEAT` seconds, and counts as stuck after
#: `_SILENCE`.
_BEAT, _SILENCE = 0.5, 4.0

_sweepers: WeakSet[Agent] = WeakSet()


class Copy:
    """One child's hold on the unpacked copy of its group."""

    def __init__(self, agent: Agent, code: Code) -> None:
        self._agent, self._code = agent, code
        self._root = Path(agent.worker.local_directory).parent / f"dask-gang-code-{os.getuid()}"
        self.folder = self._root / code.group
        self._hold: IO[bytes] | None = None
        #: When the outstanding request for a chunk was sent, or infinity if there is none.
        self._asked = math.inf

    async def get(self) -> None:
        """Return when `folder` has the files."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        if self._agent not in _sweepers:  # Nobody's code stays on a host after its workers.
            _sweepers.add(self._agent)
            self._agent.teardown.callback(_sweep, self._root, kept=0)
        async with _alone(self.folder, lambda: True) as self.folder:
            self._hold = open(f"{self.folder}.users", "ab")  # noqa: SIM115
            while not _lock(self._hold, shared=True):
                await asyncio.sleep(_PAUSE)
            if not Path(f"{self.folder}.whole").exists():
                async with _alone(self._root / self._code.digest, self._gets_chunks) as name:
                    if not (archive := Path(f"{name}.tar")).exists():
                        await self._fetch(archive)
                    await _to_its_end(asyncio.to_thread(self._unpack, archive))
        await asyncio.to_thread(_sweep, self._root)

    def _gets_chunks(self) -> bool:
        return time.monotonic() - self._asked < _BEAT

    def release(self) -> bool:
        """Give up the hold. Return whether it was the last, and the job has left files behind."""
        if self._hold is None:
            return False
        self._hold.close()
        return _remove_if_unused(self.folder)

    async def _fetch(self, archive: Path) -> None:
        partial = archive.with_suffix(".partial")
        try:
            with open(partial, "wb") as file:
                while chunk := await self._read(file.tell()):
                    file.write(chunk)
            partial.rename(archive)
        finally:
            partial.unlink(missing_ok=True)

    async def _read(self, offset: int) -> bytes:
        self._asked = time.monotonic()
        chunk = await self._agent.stream.ask(
            ReadArchive(self._code.digest, self._code.client, offset)
        )
        self._asked = math.inf
        return chunk

    def _unpack(self, archive: Path) -> None:
        archive.touch()
        # What an earlier user of the same group has written stays, under another name.
        if self.folder.exists() and _archive.remove_unpacked(self.folder):
            shutil.move(self.folder, f"{self.folder}-{os.urandom(4).hex()}")
        _archive.unpack(archive, self.folder)
        Path(f"{self.folder}.whole").touch()


async def _to_its_end(work: Awaitable[None]) -> None:
    """Await a thread's work even if cancelled, so that the caller's locks outlast the thread."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def _lock(file: IO[bytes], shared: bool = False) -> bool:
    import fcntl  # Windows lacks it, and has no children.

    with suppress(BlockingIOError):
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        return True
    return False


def _take_turn(path: Path) -> IO[bytes] | None:
    """Lock the file and return it, or return None if another process has the turn.

    A holder deletes the file when it is done, so a lock on a deleted file does not count.
    """
    file = open(path, "ab")  # noqa: SIM115
    if _lock(file) and os.fstat(file.fileno()).st_nlink:
        return file
    file.close()
    return None


@asynccontextmanager
async def _alone(name: Path, gets_on: Callable[[], bool]) -> AsyncIterator[Path]:
    """Hold the turn for ``name``, or for ``name_`` if its holder is stuck, and yield that name.

    ``gets_on()`` says whether the block is making progress.
    """
    touched, silent = None, 0.0
    while (turn := _take_turn(path := Path(f"{name}.turn"))) is None:
        await asyncio.sleep(_PAUSE)
        with suppress(FileNotFoundError):
            before, touched = touched, path.stat().st_mtime_ns
            if (silent := silent + _PAUSE if touched == before else 0) > _SILENCE:
                name, silent = Path(f"{name}_"), 0

    async def beat() -> None:
        while True:
            await asyncio.sleep(_BEAT)
            if gets_on():
                os.utime(turn.fileno())

    with turn:
        beating = asyncio.ensure_future(beat())
        try:
            yield name
        finally:
            beating.cancel()
            path.unlink(missing_ok=True)


def _remove_if_unused(folder: Path) -> bool:
    if (turn := _take_turn(path := Path(f"{folder}.turn"))) is None:
        return False  # Another user is coming.
    with turn, open(f"{folder}.users", "ab") as users:
        try:
            if not _lock(users):
                return False
            Path(f"{folder}.whole").unlink(missing_ok=True)
            remains = _archive.remove_unpacked(folder)
            os.unlink(users.name)
            return remains
        finally:
            path.unlink(missing_ok=True)


def _sweep(root: Path, kept: int = _KEPT) -> None:
    with suppress(OSError):  # Another worker is doing the same.
        for users in root.glob("*.users"):
            _remove_if_unused(users.with_suffix(""))
        for archive in sorted(root.glob("*.tar"), key=os.path.getmtime, reverse=True)[kept:]:
            if turn := _take_turn(path := archive.with_suffix(".turn")):
                with turn:
                    archive.unlink()
                    path.unlink()
