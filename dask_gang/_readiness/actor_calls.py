"""Fails the actor futures that a closing client would leave pending for ever.

Dask cancels a closing client's ordinary futures, but not those of its actors' calls.
"""

from __future__ import annotations

import asyncio
import threading
from contextlib import ExitStack
from functools import partial

from distributed import Client
from distributed.actor import ActorFuture

from dask_gang._dask import futures as internals
from dask_gang._dask.client import before_close
from dask_gang._errors import GangError

_GUARD = "_dask_gang_actor_calls"
_CLOSED = "the client was closed before the actor answered"
_lock = threading.Lock()


def fail_when_client_closes(future: ActorFuture[object]) -> None:
    """See to it that ``future`` fails if its client closes, or has closed."""
    loop = internals.loop_of_future(future)
    if loop.is_closed():
        internals.fail_actor_future(future, GangError(_CLOSED))
        return
    for client in internals.clients_on(loop):
        with _lock:
            if _GUARD in vars(client):
                continue
            teardown = vars(client)[_GUARD] = ExitStack()
            teardown.enter_context(before_close(client, partial(_fail_calls, client)))
        if client.status in ("closing", "closed"):
            asyncio.run_coroutine_threadsafe(_fail_calls(client), loop)


async def _fail_calls(client: Client) -> None:
    vars(client)[_GUARD].close()
    for future in internals.actor_futures_of(client):
        internals.fail_actor_future(future, GangError(_CLOSED))
