"""Remembers in which gangs each future was made, so that a training on it can join its gang.

A new thread does not inherit a block. Without this, a training that Optuna or joblib starts on a
thread would wait for the very gang whose block waits for it.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

from dask.typing import Key
from distributed import Client

from dask_gang._dask.client import cluster_of
from dask_gang._dask.futures import has_future, keys_behind
from dask_gang._leases.client import GANGS, ClientLease
from dask_gang._runtime import scope


@dataclass
class _Made:
    """The keys of the futures that were made in one gang."""

    cluster: str | None
    keys: set[Key] = field(default_factory=set)
    prune_at: int = 1000
    #: What shows that the gang lasts: its lease or, if another process owns it, the scopes of the
    #: tasks, ranks and trials that run in it here.
    keepers: WeakSet[ClientLease | scope.Scope] = field(default_factory=WeakSet)

    def lasts(self) -> bool:
        return any(k.held if isinstance(k, ClientLease) else not k.ended for k in self.keepers)


#: By the id of the gang, in the order of their first futures.
_made: dict[str, _Made] = {}
_lock = threading.Lock()


def remember(client: Client, keys: Collection[Key], gangs: Iterable[str | None]) -> None:
    """Note that these keys were made in ``gangs``: those around the caller, innermost first."""
    for gang in filter(None, reversed(dict.fromkeys(gangs))):
        keeper = GANGS.get(gang) or scope.current_scope()
        with _lock:
            if (made := _made.get(gang)) is None:
                _forget_ended()
                made = _made[gang] = _Made(cluster_of(client))
            if keeper is not None:
                made.keepers.add(keeper)
            if len(made.keys) > made.prune_at:
                made.keys = {key for key in made.keys if has_future(client, key)}
                made.prune_at = 2 * len(made.keys) + 1000
            made.keys.update(keys)


def _forget_ended() -> None:
    for gang in [gang for gang, made in _made.items() if not made.lasts()]:
        del _made[gang]


def _gang_of(client: Client, data: object) -> str | None:
    """The id of the latest, and so innermost, lasting gang that has made some of ``data``."""
    with _lock:
        _forget_ended()
        here = [(gang, made) for gang, made in _made.items() if made.cluster == cluster_of(client)]
    keys = keys_behind(data) if here else set()
    with _lock:
        return next((gang for gang, made in here[::-1] if not made.keys.isdisjoint(keys)), None)


@contextmanager
def joining(client: Client | None, data: object) -> Iterator[None]:
    """Enter the block of the gang that ``data`` comes from, unless the caller is in a gang."""
    gang = None
    if client is not None and scope.block_for(client).gang is None:
        gang = _gang_of(client, data)
    if gang is None:
        yield
        return
    scope.enter_block(gang, gang=gang, client=client)
    try:
        yield
    finally:
        scope.leave_block([gang])
