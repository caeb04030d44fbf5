"""Sends a request whose futures may not have finished."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from distributed import Future

from dask_gang._hosting.call import wait_for_inputs
from dask_gang._leases.client import ClientLease
from dask_gang._leases.messages import Acquire
from dask_gang._locks.multilock import STOCK_LOCK

#: The most unfinished keys that are sent. The scheduler needs them only to show them.
_KEYS_SHOWN = 1000


async def acquire(lease: ClientLease, request: Acquire, futures: Sequence[Future[Any]]) -> None:
    """Wait for the futures and then for the grant. If a future fails, raise its error."""
    # A future that came in a pickle has no client to watch it.
    pending = [f for f in futures if f.client is not None and f.status != "finished"]
    request.pending = [future.key for future in pending[:_KEYS_SHOWN]]
    inputs = partial(wait_for_inputs, lease.client, futures, lease.block.gang)
    await lease.acquire(request, STOCK_LOCK, inputs)
