"""The files of one job's log. Only the scheduler's thread for appends (`Disk.in_order`) uses them.

A log is a series of *volumes*, each named for the offset of its first byte in all that was ever
written. The first has the beginning. Of the others, the oldest are deleted to make room.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dask.utils import format_bytes

from dask_gang._storage.files import private
from dask_gang._text import printable

_PREFIX = "log-"
#: A log keeps this many volumes, each with an equal share of ``gang.jobs.max-log-size``.
_VOLUMES = 4


def as_lines(mark: str, lines: Iterable[tuple[float, str]]) -> bytes:
    """Encode lines for the log, each with its time in UTC and the ``mark`` of who printed it."""
    stamps: dict[int, str] = {}
    texts = []
    for moment, line in lines:
        if (stamp := stamps.get(second := int(moment))) is None:
            stamp = stamps[second] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
        text = line if line.isprintable() else printable(line.expandtabs())
        texts.append(f"{stamp} [{mark}] {text}\n")
    return "".join(texts).encode()


def append(folder: Path, data: bytes, limit: int) -> None:
    """Append ``data``, which has whole lines, and delete old volumes beyond ``limit`` bytes."""
    folder.mkdir(mode=0o700, exist_ok=True)
    starts = _starts(folder) or [0]
    size = _size(_volume(folder, starts[-1]))
    while data:
        room = max(limit // _VOLUMES - size, 0)
        cut = len(data) if len(data) <= room else data.rfind(b"\n", 0, room) + 1
        cut = cut or (0 if size else data.index(b"\n") + 1)
        try:
            with open(path := _volume(folder, starts[-1]), "ab", opener=private) as file:
                file.write(data[:cut])
        except OSError:
            with suppress(OSError):
                os.truncate(path, size)  # A full disk leaves half a line.
            raise
        if data := data[cut:]:
            starts.append(starts[-1] + size + cut)
            size = 0
            if len(starts) > _VOLUMES:
                _volume(folder, starts.pop(1)).unlink(missing_ok=True)


def read(folder: Path, offset: int, most: int) -> tuple[bytes, int]:
    """Whole lines from ``offset`` on, about ``most`` bytes of them, and the offset after them."""
    for start in _starts(folder):
        if start > offset:
            gap = f"... {format_bytes(start - offset)} of output were dropped here"
            return f"{gap} (gang.jobs.max-log-size)\n".encode(), start
        with open(_volume(folder, start), "rb") as file:
            file.seek(offset - start)
            if data := file.read(most) + file.readline():
                return data, offset + len(data)
    return b"", offset


def end(folder: Path) -> int:
    """The offset after the last line."""
    start = max(_starts(folder), default=0)
    return start + _size(_volume(folder, start))


def last_lines(folder: Path, count: int, most: int = 2**17) -> list[str]:
    data = b""
    for start in reversed(_starts(folder)[-2:]):
        with open(_volume(folder, start), "rb") as file:
            if (skipped := max(file.seek(0, 2) - (most - len(data)), 0)) > 0:
                file.seek(skipped)
                data = file.read().partition(b"\n")[2] + data
                break
            file.seek(0)
            data = file.read() + data
    return data.decode(errors="replace").split("\n")[:-1][-count:]


def _starts(folder: Path) -> list[int]:
    return sorted(int(path.name.removeprefix(_PREFIX)) for path in folder.glob(f"{_PREFIX}*"))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _volume(folder: Path, start: int) -> Path:
    return folder / f"{_PREFIX}{start}"
