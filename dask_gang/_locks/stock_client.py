"""Sends ``distributed.MultiLock`` through our channel, so that its requests have an owner.

Inside a gang such a lock is a *turn*: a sub-lease whose block is one training. XGBoost takes it
by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import distributed
from distributed import Client

from dask_gang._channel import bridge
from dask_gang._channel.scope import current_block, current_scope
from dask_gang._channel.worker import Agent, WorkerService, agent_of
from dask_gang._dask.wrapping import ProcessWrappers, wrapped
from dask_gang._locks.culprit import RANKS, Ranks, find_cause
from dask_gang._locks.lease import Lease
from dask_gang._locks.multilock import MultiLock


class Turn(MultiLock):
    """With no names, it takes all the members of the gang."""

    _kind = "turn"
    _ranks: Ranks | None = None

    def _check_names(self, names: Any) -> list[Any]:
        return super()._check_names(names) if names else []

    def _enter(self, lease: Lease) -> MultiLock:
        RANKS[lease.id] = self._ranks = Ranks()
        return super()._enter(lease)

    def _release_sync(self, lease: Lease, error: BaseException | None) -> None:
        ranks, self._ranks, cause = self._ranks, None, None
        if ranks and error is not None and lease.error is None:
            cause = lease.call_sync(lambda: find_cause(lease, ranks, error))
        super()._release_sync(lease, error)
        if cause is not None:
            raise cause

    async def _release_async(self, lease: Lease, error: BaseException | None) -> None:
        ranks, self._ranks, cause = self._ranks, None, None
        if ranks and error is not None and lease.error is None:
            cause = await lease.call_async(lambda: find_cause(lease, ranks, error))
        await super()._release_async(lease, error)
        if cause is not None:
            raise cause


class _OwnedLock(MultiLock):
    """A stock lock outside gangs. It keeps its task's slot, and has no children."""

    _kind = "stock"

    def _new_lease(self) -> Lease:
        return Lease(self.client, self._kind)

    def _enter(self, lease: Lease) -> MultiLock:
        return self


def _has_our_side(client: Client) -> bool:
    scope = current_scope()
    in_worker = scope is not None and agent_of(scope.worker) is not None
    return in_worker or bridge.open_channel_of(client) is not None


def _stand_in(stock: distributed.MultiLock) -> MultiLock | None:
    """Our lock that does the work of ``stock`` from now on, or None to leave that to Dask."""
    own = vars(stock)
    ours: MultiLock | None = own.get("_dask_gang")
    if ours is not None and ours.locked():
        return ours
    if stock.names and _has_our_side(stock.client):
        with suppress(TypeError):  # Dask also takes names that msgpack does not.
            new = (_OwnedLock if current_block.get().gang is None else Turn)(
                list(stock.names), stock.client
            )
            ours = own.setdefault("_dask_gang", new)  # Other threads may be waiting with it.
            if type(ours) is not type(new) or ours.names != new.names:
                ours = new
            # On the object, so that they outlast the wrappers if the channel closes.
            own.update(_dask_gang=ours, release=ours.release, locked=ours.locked)
            return ours
    for name in ("_dask_gang", "release", "locked"):
        own.pop(name, None)
    return None


def _acquire(original: Callable[..., Any], stock: Any, *args: Any, **kwargs: Any) -> Any:
    ours = _stand_in(stock)
    return original(stock, *args, **kwargs) if ours is None else ours.acquire(*args, **kwargs)


def _enter(original: Callable[..., Any], stock: Any) -> Any:
    ours = _stand_in(stock)
    if ours is None:
        return original(stock)
    ours.__enter__()
    return stock


async def _aenter(original: Callable[..., Any], stock: Any) -> Any:
    ours = _stand_in(stock)
    if ours is None:
        return await original(stock)
    await ours.__aenter__()
    return stock


def _exit(original: Callable[..., Any], stock: Any, *exc_info: Any) -> Any:
    ours = vars(stock).get("_dask_gang")
    if ours is None:
        return original(stock, *exc_info)
    return getattr(ours, original.__name__)(*exc_info)


def _install(stack: ExitStack) -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "acquire": _acquire,
        "__enter__": _enter,
        "__aenter__": _aenter,
        "__exit__": _exit,
        "__aexit__": _exit,
    }
    for name, wrapper in wrappers.items():
        stack.enter_context(wrapped(distributed.MultiLock, name, wrapper))


STOCK_LOCK = ProcessWrappers(_install)


class StockLockService(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        agent.teardown.enter_context(STOCK_LOCK)
