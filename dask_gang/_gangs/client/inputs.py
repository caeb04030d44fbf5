"""Waiting for the futures that a gang or a run needs, before it asks for workers."""

from __future__ import annotations

import asyncio
import logging
from asyncio import FIRST_COMPLETED
from collections.abc import Sequence
from typing import Any

from dask.typing import Key
from distributed import Future

from dask_gang._errors import WaitTimeoutError
from dask_gang._gangs.messages import Prepare
from dask_gang._hosting.call import wait_for_inputs
from dask_gang._leases.client import ClientLease
from dask_gang._runtime import settings
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")

_KEYS_SHOWN = 1000


async def wait_at_most(
    lease: ClientLease, futures: Sequence[Future[Any]], shown_as: Prepare, timeout: float | None
) -> float | None:
    """`wait_for_inputs`, before a lease is requested. Return what is left of the timeout."""
    if all(future.status == "finished" for future in futures):
        return timeout
    loop = asyncio.get_running_loop()
    start = loop.time()

    def left() -> list[Key]:
        return [future.key for future in futures if future.status != "finished"]

    def reason() -> str:
        return f"the gang's data is still being computed ({listing(left(), 3)})"

    slow = settings.LOG_AFTER.get()
    log = loop.call_later(slow or 0, lambda: logger.warning("%s waits: %s", lease.id, reason()))
    if slow is None:
        log.cancel()
    stand_in = ClientLease(lease.client, shown_as.kind)
    stand_in.block, stand_in.scope, stand_in.logs_wait = lease.block, lease.scope, False
    shown_as.keys = left()[:_KEYS_SHOWN]
    # It ends by itself only with an error, as when it is forced out or the scheduler is lost.
    shown = asyncio.ensure_future(stand_in.acquire(shown_as))
    waiting = asyncio.ensure_future(wait_for_inputs(lease.client, futures, lease.block.gang))
    try:
        done, _ = await asyncio.wait([waiting, shown], timeout=timeout, return_when=FIRST_COMPLETED)
        if not done:
            raise WaitTimeoutError(f"timed out after {timeout:g} s: {reason()}")
    finally:
        log.cancel()
        waiting.cancel()
        shown.cancel()
        await asyncio.gather(shown, return_exceptions=True)
    (waiting if waiting in done else shown).result()
    return None if timeout is None else max(timeout - (loop.time() - start), 0)
