"""Brings the values of a call's Dask futures to its worker."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
from dask.typing import Key
from dask.utils import format_bytes
from distributed import Worker

from dask_gang._channel.worker import Agent
from dask_gang._dask import children
from dask_gang._dask.worker import fetch
from dask_gang._errors import GangError
from dask_gang._hosting.messages import FindInputs
from dask_gang._text import listing, plural

#: For how many seconds a call tries to read inputs that are said to exist.
_FETCH_PATIENCE = 60


async def fetch_inputs(
    agent: Agent, id: str, keys: Sequence[Key], values: dict[Key, Any]
) -> bytes | None:
    """Put the value of each key in ``values``, or return the error of one that has none."""
    pause, failing = 0.01, 0.0
    while True:
        for key in keys:
            if key not in values and key in agent.worker.data:
                _make_room(agent.worker, children.spilled_size(agent.worker, key), values)
                values[key] = agent.worker.data[key]
        if not (missing := [key for key in keys if key not in values]):
            return None
        if failing > _FETCH_PATIENCE:
            raise GangError(f"worker {agent.worker.address} cannot read {listing(missing)}")
        failure, who_has, sizes = await agent.stream.ask(FindInputs(id, missing))
        if failure is not None:
            return failure
        started = time.monotonic()
        for batch, size in _batches(missing, sizes, _margin(agent.worker) // 2):
            _make_room(agent.worker, size, values)
            values.update(await fetch(agent.worker, {key: who_has.get(key, ()) for key in batch}))
        if any(key not in values for key in missing):
            # A holder has died, and the scheduler has yet to hear of it.
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)
        failing += time.monotonic() - started


def _margin(worker: Worker) -> int:
    """The most bytes to keep free for the copies that reading and unpickling an input make."""
    return children.memory_limit(worker) // 8


def _batches(keys: list[Key], sizes: Sequence[int], most: int) -> Iterator[tuple[list[Key], int]]:
    """Split ``keys`` into batches of at most ``most`` bytes, and yield each with its bytes.

    A larger key is a batch by itself. If ``most`` is 0, all keys are one batch.
    """
    batch, total = list[Key](), 0
    for key, size in zip(keys, sizes, strict=True):
        if batch and 0 < most < total + size:
            yield batch, total
            batch, total = [], 0
        batch.append(key)
        total += size
    yield batch, total


def _make_room(worker: Worker, size: int, values: dict[Key, Any]) -> None:
    """Spill until ``size`` more bytes fit, or raise: the nanny would kill the worker.

    Dask cannot spill a call's inputs, because the call holds them all at once.
    """
    if not size or not (limit := children.memory_limit(worker)):
        return
    size += min(2 * size, _margin(worker))
    while (used := psutil.Process().memory_info().rss) + size > limit:
        if not children.spill_one(worker):
            count = len(values)
            values.clear()  # The error's traceback would keep them.
            raise GangError(
                f"the data of this call does not fit in the memory of worker {worker.address}: "
                f"with {plural(count, 'input')} loaded it uses {format_bytes(used)}, it needs "
                f"{format_bytes(size)} more, and its memory_limit allows {format_bytes(limit)}. "
                "Use more workers or larger ones, or read the data in batches."
            )
