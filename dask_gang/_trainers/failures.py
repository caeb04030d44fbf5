"""Finds the error that ended a training, among those of its ranks.

A rank that fails closes its sockets before Dask hears of it, so the error that reaches the trainer
first may be only an echo: a peer's broken connection.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from distributed import Future

from dask_gang._dask.futures import failure_of
from dask_gang._errors import GangError, add_note
from dask_gang._leases.client import ClientLease
from dask_gang._trainers import lightgbm, xgboost

_PATIENCE = 5
_BROKEN = re.compile("collective|socket|connection|tracker", re.IGNORECASE)


async def find_cause(
    turn: ClientLease, ranks: Mapping[Future[Any], str], error: BaseException | None
) -> BaseException | None:
    """Return the real cause if ``error`` is only an echo, else None. The cause gets a note.

    The note names the worker of the rank that raised it.
    """
    if not isinstance(error, Exception) or isinstance(error, GangError):
        return None
    clock = asyncio.get_running_loop().time
    deadline = clock() + _PATIENCE
    while True:
        for future, worker in list(ranks.items()):
            if future.status == "error" and not _is_echo(cause := failure_of(future)):
                cause = cause if _is_echo(error) else error
                add_note(cause, f"Raised by the rank on worker {worker}.")
                return None if cause is error else cause
        settled = all(future.done() for future in list(ranks))
        if not _is_echo(error) or settled or turn.error is not None or clock() > deadline:
            return None
        await asyncio.sleep(0.02)


def _is_echo(error: BaseException) -> bool:
    return bool(_BROKEN.search(xgboost.own_message(error) or lightgbm.own_message(error) or ""))
