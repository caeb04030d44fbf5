"""Tells the scheduler which Dask futures a gang's block waits for.

Otherwise an exclusive gang would keep their tasks off its members, and so might wait for itself.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Client

from dask_gang._channel.client import channel_of, open_channel_of
from dask_gang._channel.messages import Message
from dask_gang._channel.worker import agent_of
from dask_gang._dask.client import loop_of
from dask_gang._dask.futures import clients_on
from dask_gang._dask.patches import Feature, Name, patched
from dask_gang._dask.worker import current_worker
from dask_gang._errors import GangError
from dask_gang._runtime import clients
from dask_gang._runtime.loops import post
from dask_gang._runtime.scope import block_for, current_block


class Awaited(Message):
    """A gang's block waits for these tasks, so they may run on its members if nowhere else."""

    gang: str
    keys: Sequence[Key]


#: The keys that each client will send for each gang in the next turn of its loop.
_batches: dict[tuple[Client, str], list[Key]] = {}


def noting_waits() -> AbstractContextManager[None]:
    """Note Dask's own waits. They all end up in one method, in a copy of the caller's context."""

    def wait(original: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
        if current_block.get().gang is not None and not state.done():
            key = state.key
            for client in clients_on(asyncio.get_running_loop()):
                if client.futures.get(key) is state:
                    note_wait(client, key)
        return original(state, *args, **kwargs)

    return patched(Feature.EXCLUSIVE, {Name.WAIT_FOR_FUTURE: wait})


def note_wait(client: Client, key: Key) -> None:
    """The caller, on any thread, is about to wait for this future of ``client``."""
    block = block_for(client)
    if block.gang is None:
        return
    worker = current_worker()
    # A task's client may belong to another cluster, which must not get the plugin for this.
    agent = agent_of(worker) if worker is not None and open_channel_of(client) is None else None
    for gang in set(filter(None, block.gangs())):
        if agent is None:
            clients.soon(client, partial(_add, client, gang, key))
        else:
            agent.stream.send(Awaited(gang, [key]))


def _add(client: Client, gang: str, key: Key) -> None:
    if (client, gang) not in _batches:
        post(loop_of(client), partial(_flush, client, gang))
    _batches.setdefault((client, gang), []).append(key)


def _flush(client: Client, gang: str) -> None:
    message = Awaited(gang, _batches.pop((client, gang)))

    async def send() -> None:
        (await channel_of(client)).send(message)

    with suppress(GangError):  # The client has closed, which ends the wait too.
        clients.start(client, send)
