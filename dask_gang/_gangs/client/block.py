"""Makes what is submitted inside a gang's block the gang's work.

The gang's annotation is added when a graph is submitted. ``dask.annotate`` around the whole block
would also stick to the lazy collections that are built in it and computed later.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import dask
from distributed import Client

from dask_gang._channel.client import ask_scheduler
from dask_gang._dask import syncing
from dask_gang._dask.client import runs_on, scheduler_of
from dask_gang._dask.patches import Feature, Name, SharedPatches, patched
from dask_gang._errors import GangError
from dask_gang._gangs.client import origins
from dask_gang._hosting.awaited import noting_waits
from dask_gang._hosting.processes.script import LOG_LEVELS, log_levels
from dask_gang._leases.client import GANGS
from dask_gang._leases.messages import CheckHeld
from dask_gang._locks.multilock import STOCK_LOCK, TURNS, Turn
from dask_gang._runtime import clients
from dask_gang._runtime.annotations import GANG, TURN
from dask_gang._runtime.imports import after_import
from dask_gang._runtime.loops import running_loop
from dask_gang._runtime.scope import Block, block_for, current_block, step_aside
from dask_gang._trainers import lightgbm, xgboost


def _submit(original: Callable[..., Any], client: Client, *args: Any, **kwargs: Any) -> Any:
    block = block_for(client)
    if block.gang is None:
        return original(client, *args, **kwargs)
    lease = GANGS.get(block.gang)
    if lease is not None and scheduler_of(lease.client) is scheduler_of(client):
        lease.raise_if_lost()
    give_lightgbm_turns()
    marks: dict[str, object] = {GANG: block.gang}
    if block.turn is not None:
        marks.update({TURN: block.turn, LOG_LEVELS: log_levels()})
    with dask.annotate(**marks):
        futures = original(client, *args, **kwargs)
    origins.remember(client, futures.keys(), block.gangs())
    turn, workers = TURNS.get(block.turn or ""), kwargs.get("workers")
    if turn is not None and isinstance(workers, list) and len(workers) == 1:
        turn.ranks.update(dict.fromkeys(futures.values(), workers[0]))
    return futures


def _step_aside(call: syncing.SyncCall) -> syncing.Declined:
    """Have a gang's task give up its slot on the worker when it waits for the cluster.

    The tasks that it waits for may run only on the members, so a few waiting tasks could otherwise
    hold all the slots there. joblib's Dask backend makes such tasks in a search over distributed
    fits.
    """
    if current_block.get().gang is not None and isinstance(call.waiter, Client):
        step_aside()
    return syncing.DECLINED


def check_copy(client: Client, gang: str) -> None:
    """Raise if a pickled copy's gang has ended, because its block would then reserve nothing."""
    if not runs_on(client, running_loop()):
        return clients.call_sync(client, partial(ask_scheduler, client, CheckHeld(gang)))

    async def warn() -> None:
        try:
            await check_copy_async(client, gang)
        except GangError as error:
            warnings.warn(f"work in gang.use() runs unreserved, because {error}", stacklevel=1)

    # A plain ``with`` on the client's own event loop cannot wait for the answer, so it only warns.
    clients.attachment_of(client).background.start(warn())


async def check_copy_async(client: Client, gang: str) -> None:
    await clients.call_async(client, partial(ask_scheduler, client, CheckHeld(gang)))


def give_lightgbm_turns() -> None:
    """Patch LightGBM to take turns, if the user has imported it. We never import it ourselves."""
    if lightgbm.lacks_turns():
        SUBMISSIONS.add(_lightgbm_turns)


def _lightgbm_turns() -> AbstractContextManager[None]:
    if not lightgbm.lacks_turns():
        return nullcontext()
    return lightgbm.taking_turns(partial(Turn, []), origins.joining, _threads_of)


def _threads_of(block: Block) -> int | None:
    lease = TURNS.get(block.turn or "") or GANGS.get(block.gang or "")
    return None if lease is None else lease.threads


@contextmanager
def _xgboost_patches() -> Iterator[None]:
    joining: AbstractContextManager[None] = nullcontext()
    if xgboost.lacks_joining():
        joining = xgboost.joining_gangs(origins.joining, _threads_of)
    with joining, xgboost.ranking_few_groups():
        yield


SUBMISSIONS: SharedPatches = SharedPatches(
    lambda: STOCK_LOCK,
    partial(patched, Feature.GANGS, {Name.SUBMIT_GRAPH: _submit}),
    partial(syncing.intercepting, syncing.Stage.STEP_ASIDE, _step_aside),
    noting_waits,
    partial(after_import, lightgbm.MODULE, give_lightgbm_turns),
    _lightgbm_turns,
    partial(after_import, xgboost.MODULE, lambda: SUBMISSIONS.add(_xgboost_patches)),
    _xgboost_patches,
)
