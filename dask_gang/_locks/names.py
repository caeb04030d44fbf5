"""What a lock's name may be."""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Integral

from dask_gang._arguments import MAX_NAME_SIZE, shown
from dask_gang._leases.allocator import Name

#: The scheduler hashes, prints and packs names, and each of those recurses.
MAX_DEPTH = 100


def plain(name: object) -> Name:
    """Check a name, and return it as it will come back from the scheduler."""
    room = MAX_NAME_SIZE

    def convert(part: object, depth: int) -> Name:
        nonlocal room
        # Counting on the way also ends the walk of a small tuple that repeats itself a lot.
        room -= max(len(part), 1) if isinstance(part, str | bytes) else 1
        if room < 0:
            raise ValueError(
                f"a lock's name may have {MAX_NAME_SIZE:,} characters, bytes and items, "
                f"and this one has more: {shown(name)}"
            )
        if not isinstance(part, tuple):
            return _scalar(part)
        if depth == MAX_DEPTH:
            raise ValueError(
                f"a lock's name may be nested {MAX_DEPTH} deep, and this one is deeper"
            )
        return tuple([convert(inner, depth + 1) for inner in part])

    return convert(name, 0)


def _scalar(name: object) -> Name:
    if isinstance(name, str):
        return str.__str__(name)
    if name is None or isinstance(name, bool):
        return name
    if isinstance(name, bytes):
        return bytes(name)
    if isinstance(name, Integral) and -(2**63) <= int(name) < 2**64:
        return int(name)
    if isinstance(name, float) and name == name:
        return float(name)
    why = "" if isinstance(name, Hashable) else "the unhashable "
    raise TypeError(
        "a lock's name must be a string, bytes, a number of 64 bits or a tuple of these, "
        f"not {why}{shown(name)}"
    )
