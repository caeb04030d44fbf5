"""Measures each child together with all that it has started."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

import psutil


def of_families(children: Collection[int], limit: int) -> dict[int, int]:
    """The bytes that each child and its descendants use, by pid. This may take a while."""
    below = defaultdict(list)
    parents = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            parents[process.pid] = process.ppid()
            below[parents[process.pid]].append(process)

    def family(pid: int) -> list[psutil.Process]:
        return [one for child in below[pid] for one in (child, *family(child.pid))]

    # Measure from the child's parent, its monitor, which has adopted the child's orphans.
    return {pid: _measure(family(parents[pid]), limit) for pid in children if pid in parents}


def of_one(pid: int) -> int:
    """The resident bytes of one process, for a child that `of_families` has not yet measured."""
    try:
        return _bytes(psutil.Process(pid), is_exact=False)
    except psutil.Error:
        return 0


def _measure(family: list[psutil.Process], limit: int) -> int:
    """The bytes of all these processes. Only the slower measure counts shared pages once."""
    resident = sum(_bytes(process, is_exact=False) for process in family)
    if len(family) == 1 and not 0 < limit < resident:
        return resident
    return sum(_bytes(process, is_exact=True) for process in family)


def _bytes(process: psutil.Process, is_exact: bool) -> int:
    try:
        info = process.memory_full_info() if is_exact else process.memory_info()
    except psutil.AccessDenied:
        return _bytes(process, is_exact=False) if is_exact else 0
    except psutil.Error:
        return 0
    return int(getattr(info, "pss", None) or getattr(info, "uss", info.rss))
