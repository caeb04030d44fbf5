"""Tells the scheduler which Dask futures a gang's block waits for.

An exclusive gang keeps other tasks off its members. If the code in its ``with`` block waited for
such a task, the gang might wait for itself, so the scheduler lets that task in. An owner that waits
outside the block for a task which its gang keeps out is warned instead.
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
from dask_gang._channel.messages import Message, Question
from dask_gang._channel.worker import nearest_agent
from dask_gang._dask.client import loop_of
from dask_gang._dask.futures import clients_on
from dask_gang._dask.patches import Feature, Name, patched
from dask_gang._dask.worker import current_worker
from dask_gang._errors import GangError
from dask_gang._leases.own_gangs import OWN_GANGS, OwnGang
from dask_gang._runtime import clients
from dask_gang._runtime.loops import post
from dask_gang._runtime.scope import block_for, current_block, current_scope


class Awaited(Message):
    """A gang's block waits for these tasks, so they may run on its members if nowhere else."""

    gang: str
    keys: Sequence[Key]


class KeptOut(Question[bool]):
    """Whether one of these tasks, or one that it waits for, cannot start because of this gang."""

    gang: str
    keys: Sequence[Key]


#: The keys that the owner of each exclusive gang waits for outside its block.
_outside: dict[str, set[Key]] = {}
#: The keys that each client will send for each gang in the next turn of its loop.
_batches: dict[tuple[Client, str], list[Key]] = {}


def noting_waits() -> AbstractContextManager[None]:
    """Patch Dask so that each wait for a future calls `note_wait`.

    All such waits end up in the one patched method, in a copy of the caller's context.
    """

    def wait(original: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
        if (OWN_GANGS or current_block.get().gang is not None) and not state.done():
            key = state.key
            for client in clients_on(asyncio.get_running_loop()):
                if client.futures.get(key) is state:
                    note_wait(client, key)
        return original(state, *args, **kwargs)

    return patched(Feature.EXCLUSIVE, {Name.WAIT_FOR_FUTURE: wait})


def note_wait(client: Client, key: Key) -> None:
    """Note that the caller, on any thread, is about to wait for the future with this key."""
    block = block_for(client)
    for own in list(OWN_GANGS.values()) if OWN_GANGS else ():
        is_owner = own.lease.client is client and current_scope() in (None, own.lease.scope)
        if own.keeps_tasks_out and is_owner and own.lease.id not in block.gangs():
            clients.soon(client, partial(_add_outside, own, key))
    if block.gang is None:
        return
    worker = current_worker()
    # A task's client may belong to another cluster, which must not get the plugin for this.
    agent = (
        nearest_agent(worker) if worker is not None and open_channel_of(client) is None else None
    )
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


def _add_outside(own: OwnGang, key: Key) -> None:
    if own.lease.id not in _outside:
        try:
            clients.start(own.lease.client, partial(_warn_if_kept_out, own))
        except GangError:  # The client has closed.
            return
    _outside.setdefault(own.lease.id, set()).add(key)


async def _warn_if_kept_out(own: OwnGang) -> None:
    """Warn the owner if its gang keeps out a task that the owner waits for.

    The scheduler is asked repeatedly, because a graph may get stuck long after the wait began.
    """
    client, gang, pause = own.lease.client, own.lease.id, 0.1
    try:
        while gang in OWN_GANGS:
            await asyncio.sleep(pause := min(2 * pause, 2))
            states = filter(None, map(client.futures.get, _outside[gang]))
            keys = _outside[gang] = {state.key for state in states if not state.done()}
            if not keys:
                return
            if await (await channel_of(client)).ask(KeptOut(gang, list(keys))):
                own.keeps_tasks_out = False
                return own.warn("A task that this client needs")
    finally:
        _outside.pop(gang, None)
