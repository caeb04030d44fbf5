"""Makes ``distributed.wait`` wait for handles, which it would take for finished values."""

from __future__ import annotations

from collections.abc import Awaitable
from functools import partial
from itertools import islice
from typing import Any

from distributed import Client
from distributed.client import DoneAndNotDoneFutures, futures_of

from dask_gang._dask import syncing
from dask_gang._dask.patches import Name, SharedPatches
from dask_gang._runtime import nests
from dask_gang._runtime.future import Waitable
from dask_gang._tasks.completion import as_completed
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import current_job

_Outcome = tuple[set[Any], set[Any]]


def _wait(call: syncing.SyncCall) -> _Outcome | Awaitable[_Outcome] | syncing.Declined:
    """Do the work of a ``distributed.wait`` that has handles, and decline any other call.

    This runs in the caller and not on the client's loop, because the caller's job has to know which
    children it waits for.
    """
    if call.name != Name.WAIT.attribute or not isinstance(client := call.waiter, Client):
        return syncing.DECLINED
    nest, timeout, return_when = call.args[0], call.kwargs["timeout"], call.kwargs["return_when"]
    ours = nests.find((nest,), (Waitable,), nests.members)
    if not any(isinstance(item, Handle) for item in ours):
        return syncing.DECLINED
    if return_when not in ("ALL_COMPLETED", "FIRST_COMPLETED"):
        raise ValueError("return_when must be 'ALL_COMPLETED' or 'FIRST_COMPLETED'")
    items = {*ours, *futures_of(nest)}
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


WAITING_FOR_HANDLES = SharedPatches(partial(syncing.intercepting, syncing.Stage.HANDLES, _wait))
