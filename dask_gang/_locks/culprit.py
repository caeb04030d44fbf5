"""Finds the error that ended a training, among those of its ranks.

A rank that fails closes its sockets before Dask hears of it, so the error that reaches the trainer
first may be a peer's broken connection.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from distributed import Future

from dask_gang._dask.futures import failure_of
from dask_gang._errors import GangError, add_note
from dask_gang._locks.lease import Lease

_PATIENCE = 5
_BROKEN = re.compile("collective|socket|connection|tracker", re.IGNORECASE)


class Ranks(dict["Future[Any]", str]):
    """The tasks that a trainer has pinned during its turn, and the worker of each."""


#: By the id of the turn.
RANKS: WeakValueDictionary[str, Ranks] = WeakValueDictionary()


async def find_cause(
    turn: Lease, ranks: Mapping[Future[Any], str], error: BaseException | None
) -> BaseException | None:
    """Return the cause if ``error`` only follows from it. Either way, note its worker on it."""
    if not isinstance(error, Exception) or isinstance(error, GangError):
        return None
    clock = asyncio.get_running_loop().time
    deadline = clock() + _PATIENCE
    while True:
        for future, worker in list(ranks.items()):
            if future.status == "error" and not _follows(cause := failure_of(future)):
                cause = cause if _follows(error) else error
                add_note(cause, f"Raised by the rank on worker {worker}.")
                return None if cause is error else cause
        settled = all(future.done() for future in list(ranks))
        if not _follows(error) or settled or turn.error is not None or clock() > deadline:
            return None
        await asyncio.sleep(0.02)


def _follows(error: BaseException) -> bool:
    from_trainer = type(error).__name__ in ("XGBoostError", "LightGBMError")
    # XGBoost appends a native stack trace, in which these words mean nothing.
    return from_trainer and bool(_BROKEN.search(str(error).partition("Stack trace")[0]))
