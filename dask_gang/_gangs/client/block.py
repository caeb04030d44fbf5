"""Makes what is submitted inside a gang's block the gang's work.

The mark is put on when a graph is submitted. ``dask.annotate`` around the whole block would stick
to the lazy collections that are built in it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import dask
from distributed import Client

from dask_gang._channel.scope import current_block
from dask_gang._dask.client import around_submission, scheduler_of
from dask_gang._dask.wrapping import ProcessWrappers, wrapped
from dask_gang._gangs.annotations import GANG, TURN
from dask_gang._locks.culprit import RANKS
from dask_gang._locks.lease import GANGS
from dask_gang._locks.stock_client import STOCK_LOCK, Turn


def _submit(original: Callable[..., Any], client: Client, *args: Any, **kwargs: Any) -> Any:
    block = current_block.get()
    if block.gang is None:
        return original(client, *args, **kwargs)
    lease = GANGS.get(block.gang)
    if lease is not None and scheduler_of(lease.client) is scheduler_of(client):
        lease.raise_if_lost()
    give_lightgbm_turns()
    marks = {GANG: block.gang} if block.turn is None else {GANG: block.gang, TURN: block.turn}
    with dask.annotate(**marks):
        futures = original(client, *args, **kwargs)
    ranks, workers = RANKS.get(block.turn or ""), kwargs.get("workers")
    if ranks is not None and isinstance(workers, list) and len(workers) == 1:
        ranks.update(dict.fromkeys(futures.values(), workers[0]))
    return futures


def _train_in_turn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    block = current_block.get()
    if block.gang is None or block.turn is not None:
        return original(*args, **kwargs)
    with Turn([], kwargs.get("client")):
        return original(*args, **kwargs)


def _wrap_lightgbm(stack: ExitStack) -> None:
    if _lightgbm_is_bare():
        stack.enter_context(wrapped(sys.modules["lightgbm.dask"], "_train", _train_in_turn))


def _lightgbm_is_bare() -> bool:
    train = getattr(sys.modules.get("lightgbm.dask"), "_train", None)
    return train is not None and not hasattr(train, "__wrapped__")


def give_lightgbm_turns() -> None:
    """LightGBM takes no lock by itself. We never import it, so look whether the user has."""
    if _lightgbm_is_bare():
        SUBMISSIONS.add(_wrap_lightgbm)


def _install(stack: ExitStack) -> None:
    stack.enter_context(STOCK_LOCK)
    stack.enter_context(around_submission(_submit))
    _wrap_lightgbm(stack)


SUBMISSIONS = ProcessWrappers(_install)
