"""Tells a memo, through which tasks share handles, from a container that a loop changes.

At the `spawn` in ``memo[k] = spawn(f, k)`` the memo may have no handle yet. So it is copied like
any other dict, and `is_memo` is asked only when the child starts or moves.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from dask_gang._runtime import nests
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.snapshots.kinds import ATOMS, parts_of
from dask_gang._values import payload


def is_memo(original: object, copy: object, skip: Collection[int]) -> bool:
    """Whether ``original`` has handles, and still has every value that its earlier ``copy`` has.

    A value may have been replaced by a handle. The objects whose ids are in ``skip`` are not
    searched.
    """
    if original is copy or not _has_handles(original, skip):
        return False
    pairs, seen = [(copy, original)], set()
    for then, now in pairs:
        if then is now or id(then) in seen or Handle in (type(then), type(now)):
            continue
        if type(then) is not type(now):
            return False
        if type(then) in ATOMS:
            if then != now:
                return False
        elif (inner := _pairs(then, now)) is None:
            return False
        elif _has_grown(then, now) and not _has_handles(now, skip):
            # This part has grown without handles, so it is data that a loop fills, and no memo.
            return False
        else:
            seen.add(id(then))
            pairs += inner
    return True


def _has_handles(value: object, skip: Collection[int]) -> bool:
    return bool(nests.find((value,), (Handle,), _data_in, skip))


def _has_grown(then: Any, now: Any) -> bool:
    return isinstance(now, nests.COLLECTIONS) and len(now) > len(then)


def _data_in(value: object) -> Collection[Any]:
    return () if callable(value) else parts_of(value)


def _pairs(then: Any, now: Any) -> list[tuple[object, object]] | None:
    """Each part of ``then`` with what is in its place now, or None if something has gone."""
    if isinstance(then, dict):
        now = dict(now)  # Other threads may be adding to it.
        return [(then[key], now[key]) for key in then] if then.keys() <= now.keys() else None
    before, after = parts_of(then), parts_of(now)
    if before or isinstance(then, nests.COLLECTIONS):
        return list(zip(before, after, strict=False)) if len(before) <= len(after) else None
    try:
        return [] if payload.dump(then, "a value") == payload.dump(now, "a value") else None
    except (TypeError, ValueError):
        return None
