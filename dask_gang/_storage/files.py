"""Local files: atomic writes that survive a crash, and a lock on a folder."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

PARTIAL = ".partial"


def private(path: str, flags: int) -> int:
    """An ``opener`` that makes a file which only its owner can read."""
    return os.open(path, flags, 0o600)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Not every system can sync a folder.
        sync(path.parent, os.O_RDONLY)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    with writing_atomically(path) as file:
        file.write(data)


def sync(path: Path, flags: int = os.O_WRONLY) -> None:
    """Wait until what was written to ``path`` is on the disk."""
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FolderLock:
    """An exclusive lock on a folder, held from construction until `release` or the process's end.

    The constructor raises ``BlockingIOError`` if the lock is held, in any process. A forked child
    inherits the lock, so it closes its copy. Lock libraries do not do that, and the orphans of a
    killed process would keep the folder for ever.
    """

    def __init__(self, folder: Path) -> None:
        self._file = open(folder / "lock", "ab")  # noqa: SIM115
        _locks.add(self)
        try:
            _lock(self._file.fileno())
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Release the lock. This is idempotent."""
        self._file.close()


_locks: WeakSet[FolderLock] = WeakSet()

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _release_inherited() -> None:
        for lock in _locks:
            lock.release()

    os.register_at_fork(after_in_child=_release_inherited)
