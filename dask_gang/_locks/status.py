"""`status` and `force_release`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from distributed import Client

from dask_gang._channel import bridge


@dataclass(frozen=True)
class Entry:
    """A holder or a waiter."""

    #: What `force_release` takes.
    id: str
    #: The name given to `reserve`, if any.
    name: str | None
    #: "lock", "stock" (a ``distributed.MultiLock``), "gang", "run" or "turn" (a trainer's).
    kind: str
    #: "waiting", "held", "draining" or "quarantined".
    state: str
    #: The client or task. None for a stock lock with no known owner.
    owner: str | None
    #: What it holds or asks for. Empty for a gang that waits for any workers.
    names: tuple[Any, ...]
    #: How many names it asked for.
    count: int
    #: Seconds in this state.
    age: float
    priority: float
    token: int | None
    #: The id of the enclosing gang.
    gang: str | None
    #: Why it waits, or what is special about a holder.
    reason: str | None


@dataclass(frozen=True)
class Status:
    """A snapshot of the cluster's leases. The waiters are in the order in which they are served."""

    holders: list[Entry]
    waiters: list[Entry]


def status(client: Client | None = None) -> Any:
    """Return who holds what, and who waits for what and why."""
    client = bridge.find_client(client)

    async def work() -> Status:
        report = await (await bridge.channel_of(client)).ask("status")
        return Status(
            [Entry(**entry) for entry in report["holders"]],
            [Entry(**entry) for entry in report["waiters"]],
        )

    return bridge.call(client, work)


def force_release(id: str, client: Client | None = None) -> Any:
    """End the lease or request with this id, as `status` lists it.

    Its owner gets `LeaseLostError`. Workers on which its ranks still run are drained first;
    a second call gives up on that too.
    """
    if not isinstance(id, str):
        raise TypeError(f"id must be the id of an entry of status(), not {id!r}")
    client = bridge.find_client(client)

    async def work() -> None:
        await (await bridge.channel_of(client)).ask("force_release", id=id)

    return bridge.call(client, work)
