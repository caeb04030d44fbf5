"""Makes ``distributed.wait`` wait for our futures, which it would take for finished values."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Collection
from contextlib import ExitStack
from numbers import Number
from typing import Any

from distributed import Future, futures_of
from distributed.client import DoneAndNotDoneFutures

from dask_gang._dask.patches import Feature, Name, Wrapper, patched
from dask_gang._runtime import nests
from dask_gang._runtime.loops import post

_ALL, _FIRST = "ALL_COMPLETED", "FIRST_COMPLETED"
#: The patch stays, because a future may outlive every client and must then be listed as done.
_installed = ExitStack()


@functools.cache
def teach(kind: type) -> None:
    """From now on, ``distributed.wait`` takes the instances of ``kind``, which is a `Waitable`."""
    wrapper = functools.partial(_wait, kind)
    _installed.enter_context(patched(Feature.WAITING, {Name.WAIT: wrapper}))


async def _wait(
    kind: type, original: Wrapper, fs: object, timeout: Any = None, return_when: str = _ALL
) -> Any:
    found = nests.find((fs,), (kind, Future), nests.members)
    ours: set[Any] = {future for future in found if isinstance(future, kind)}
    is_valid = return_when in (_ALL, _FIRST) and (timeout is None or isinstance(timeout, Number))
    if not (ours and is_valid):  # Dask raises the errors for bad arguments.
        return await original(fs, timeout=timeout, return_when=return_when)
    theirs = {*found, *futures_of(fs)} - ours
    waits = [asyncio.create_task(_until_done(ours, len(ours) if return_when == _ALL else 1))]
    if theirs:
        waits.append(asyncio.create_task(original(list(theirs), return_when=return_when)))
    try:
        ended, left = await asyncio.wait(waits, timeout=timeout, return_when=return_when)
    finally:
        for wait in waits:
            wait.cancel()
    for wait in ended:
        wait.result()  # Dask raises if one of its own futures was cancelled.
    done = {future for future in (*ours, *theirs) if future.done()}
    pending = (ours | theirs) - done
    if left and (pending if return_when == _ALL else not done):
        raise asyncio.TimeoutError(f"timed out after {timeout} s.")
    return DoneAndNotDoneFutures(done, pending)


async def _until_done(futures: Collection[Any], count: int) -> None:
    loop, enough = asyncio.get_running_loop(), asyncio.Event()
    ended: list[None] = []

    def one_done() -> None:
        ended.append(None)
        if len(ended) >= count:
            post(loop, enough.set)

    withdrawals = [future._when_done(one_done) for future in futures]
    try:
        await enough.wait()
    finally:
        for withdraw in withdrawals:
            withdraw()
