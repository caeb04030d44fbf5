"""Makes ``distributed.wait`` wait for handles, which it would take for finished values."""

from __future__ import annotations

from collections.abc import Awaitable, Collection
from functools import partial
from itertools import islice
from typing import Any

from distributed import Client
from distributed.client import DoneAndNotDoneFutures, futures_of

from dask_gang import _arguments
from dask_gang._dask import parking_waits
from dask_gang._dask.patches import SharedPatches
from dask_gang._runtime import nests
from dask_gang._tasks.completion import as_completed
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import current_job

_Outcome = tuple[set[Any], set[Any]]


def _inside(value: object) -> Collection[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    is_container = isinstance(value, (list, tuple, set, frozenset, type({}.values())))
    return value if is_container else ()  # type: ignore[return-value]


def _wait(
    client: Client, nest: object, timeout: _arguments.Duration | None, return_when: str
) -> _Outcome | Awaitable[_Outcome] | None:
    """Return None if there is no handle, so that Dask's own function does the work."""
    if not (handles := nests.find((nest,), (Handle,), _inside)):
        return None
    if return_when not in ("ALL_COMPLETED", "FIRST_COMPLETED"):
        raise ValueError("return_when must be 'ALL_COMPLETED' or 'FIRST_COMPLETED'")
    items = {*handles, *futures_of(nest)}
    needed = len(items) if return_when == "ALL_COMPLETED" else 1
    arrivals = as_completed(items, timeout=timeout)

    def outcome() -> _Outcome:
        done = {item for item in items if item.done()}
        return DoneAndNotDoneFutures(done, items - done)

    async def later() -> _Outcome:
        for _ in range(needed):
            await anext(arrivals)
        return outcome()

    if current_job() is None and client.asynchronous:
        return later()
    for _ in islice(arrivals, needed):
        pass
    return outcome()


WAITING_FOR_HANDLES = SharedPatches(partial(parking_waits.before_wait, _wait))
