"""Finds out whether a client can connect to workers, which it cannot from behind a gateway.

The client's ``direct_to_workers`` decides. If that is not set, the first attempt does.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from distributed import Client
from distributed.comm import get_address_host

from dask_gang._dask.client import timeout_of
from dask_gang._errors import GangError

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: The seconds that a host has to answer for the first time. A firewall may just stay silent.
_FIRST_PATIENCE = 1
#: For how many seconds a host that was never reached is not tried again.
_MEMORY = 600

#: For each host that a client has tried: None if it has answered, or else when it last failed.
_hosts: WeakKeyDictionary[Client, dict[str, float | None]] = WeakKeyDictionary()


def is_direct_forbidden(client: Client) -> bool:
    return client.direct_to_workers is not None and not client.direct_to_workers


async def try_directly(
    client: Client, address: str, attempt: Callable[[], Awaitable[T]]
) -> T | None:
    """The result of a quick exchange with a worker, or None if the scheduler has to relay."""
    hosts, host = _hosts.setdefault(client, {}), get_address_host(address)
    failed = hosts.get(host)
    if is_direct_forbidden(client) or (failed and time.monotonic() - failed < _MEMORY):
        return None
    expected = client.direct_to_workers or (host in hosts and failed is None)
    try:
        patience = min(timeout_of(client), 5) if expected else _FIRST_PATIENCE
        result = await asyncio.wait_for(attempt(), patience)
    except (OSError, asyncio.TimeoutError, GangError) as error:
        # If the host has answered before, only this worker is gone, so the host stays reachable.
        if hosts.get(host, 0) is not None and not isinstance(error, GangError):
            hosts[host] = time.monotonic()
            if client.direct_to_workers:
                logger.warning("Cannot reach worker %s, so the scheduler relays its data", address)
        return None
    hosts[host] = None
    return result
