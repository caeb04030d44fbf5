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
    return _convert(name, 0, MAX_NAME_SIZE)[0]


def _convert(part: object, depth: int, room: int) -> tuple[Name, int]:
    """Return ``part`` as a plain name, and how much of the size limit ``room`` is left.

    The limit also ends the walk of a tuple that holds the same tuples over and over.
    """
    room -= max(len(part), 1) if isinstance(part, str | bytes) else 1
    if room < 0:
        raise ValueError(f"a lock's name may have {MAX_NAME_SIZE:,} characters, bytes and items")
    if not isinstance(part, tuple):
        return _scalar(part), room
    if depth == MAX_DEPTH:
        raise ValueError(f"a lock's name may be nested {MAX_DEPTH} deep, and this one is deeper")
    items = []
    for inner in part:
        item, room = _convert(inner, depth + 1, room)
        items.append(item)
    return tuple(items), room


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
