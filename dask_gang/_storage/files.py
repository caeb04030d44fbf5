"""Writes that a crash leaves either done or not done."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Not every system can sync a folder.
        sync(path.parent, os.O_RDONLY)


def sync(path: Path, flags: int = os.O_WRONLY) -> None:
    """Wait until what was written to ``path`` is on the disk."""
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
