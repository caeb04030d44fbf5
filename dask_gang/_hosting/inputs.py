"""Brings the values of a call's Dask futures to its worker."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from dask.typing import Key

from dask_gang._channel.worker import Agent
from dask_gang._dask.worker import fetch
from dask_gang._errors import GangError
from dask_gang._hosting.messages import FindInputs
from dask_gang._text import listing

#: For how many seconds a call tries to read inputs that are said to exist.
_FETCH_PATIENCE = 60


async def fetch_inputs(
    agent: Agent, id: str, keys: Sequence[Key], values: dict[Key, Any]
) -> bytes | None:
    """Put the value of each key in ``values``, or return the error of one that has none."""
    pause, failing = 0.01, 0.0
    while True:
        data = agent.worker.data
        values.update({key: data[key] for key in keys if key not in values and key in data})
        if not (missing := [key for key in keys if key not in values]):
            return None
        if failing > _FETCH_PATIENCE:
            raise GangError(f"worker {agent.worker.address} cannot read {listing(missing)}")
        failure, who_has = await agent.stream.ask(FindInputs(id, missing))
        if failure is not None:
            return failure
        started = time.monotonic()
        values.update(await fetch(agent.worker, who_has))
        if any(key not in values for key in missing):
            # A holder has died, and those who are asked have yet to hear of it.
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)
        failing += time.monotonic() - started
