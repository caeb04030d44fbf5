"""Fails the actor futures that a closing client would leave pending for ever.

Dask cancels a closing client's ordinary futures, but not those of its actors' calls.
"""

from __future__ import annotations

import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

from distributed import Client
from distributed.actor import ActorFuture

from dask_gang._dask import futures as internals
from dask_gang._dask.client import before_close
from dask_gang._errors import GangError
from dask_gang._readiness.runners import post

_GUARD = "_dask_gang_orphans"
_lock = threading.Lock()


def guard(future: ActorFuture[Any]) -> None:
    """See to it that ``future`` fails if its client closes, or has closed."""
    loop = internals.loop_of_future(future)
    if loop.is_closed():
        _fail(future)
        return
    for client in internals.clients_on(loop):
        with _lock:
            if _GUARD in vars(client):
                continue
            teardown = vars(client)[_GUARD] = ExitStack()
            teardown.enter_context(before_close(client, partial(_closing, client)))
        if client.status in ("closing", "closed"):
            post(loop, partial(_sweep, client))


async def _closing(client: Client) -> None:
    _sweep(client)


def _sweep(client: Client) -> None:
    vars(client)[_GUARD].close()
    for future in internals.actor_futures_of(client):
        _fail(future)


def _fail(future: ActorFuture[Any]) -> None:
    internals.fail_actor_future(
        future, GangError("the client was closed before the actor answered")
    )
