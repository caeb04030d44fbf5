"""XGBoost takes ``distributed.MultiLock`` on its workers, which inside a gang is a turn."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import dask
from distributed import Client

from dask_gang._dask.patches import Name, patched
from dask_gang._runtime.scope import block_for, current_block
from dask_gang._trainers.calls import current_fit_call, fit_call
from dask_gang._trainers.patches import Joining, ThreadsOf, Trainer
from dask_gang._trainers.stopping import StoppableFit

MODULE = "xgboost.dask"
_TRAINER = Trainer(
    "XGBoost",
    MODULE,
    needs=[Name.XGBOOST_TRAIN, Name.XGBOOST_MATRIX, Name.XGBOOST_RANKS],
    entries=[Name.XGBOOST_NEW_MATRIX, Name.XGBOOST_PUBLIC_TRAIN],
)
lacks_joining = _TRAINER.lacks_patches
_THREADS = ("nthread", "n_jobs")


def own_message(error: BaseException) -> str | None:
    """The message of an error from XGBoost, without the native stack trace that follows it."""
    return (
        str(error).partition("Stack trace")[0] if type(error).__name__ == "XGBoostError" else None
    )


def ranking_few_groups() -> AbstractContextManager[None]:
    """Within the block, ``DaskXGBRanker`` also works in a gang if there are few groups.

    It lists the groups with ``as_known()`` under the shuffle method "p2p". That method fills each
    partition that gets no group with Dask's placeholder for unknown categories, and the fit fails.
    """

    def as_known(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if current_block.get().gang is None:
            return original(*args, **kwargs)
        with dask.config.set({"dataframe.shuffle.method": "tasks"}):
            return original(*args, **kwargs)

    if MODULE not in sys.modules or not Name.KNOWN_CATEGORIES.exists():
        return nullcontext()
    return patched(None, {Name.KNOWN_CATEGORIES: as_known})


@contextmanager
def joining_gangs(joining: Joining, threads_of: ThreadsOf) -> Iterator[None]:
    """Within the block, matrices are built and trained on inside ``joining(client, data)``.

    A training in a gang stops with its turn and on Ctrl-C. If it would take all of a worker's
    threads, it takes its gang's share of them.
    """

    async def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with joining(kwargs.get("client"), kwargs.get("data")):
            return await original(*args, **kwargs)

    async def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from dask_gang._trainers.xgboost_rounds import StopWithGang

        parts = getattr(kwargs.get("dtrain"), "worker_map", {})
        with joining(kwargs["client"], list(parts.values())):
            if (block := block_for(kwargs["client"])).gang is None:
                return await original(*args, **kwargs)
            params, threads = dict(kwargs.get("params") or {}), threads_of(block)
            if threads and all(params.get(name) in (None, 0, -1) for name in _THREADS):
                kwargs["params"] = params | dict.fromkeys(_THREADS, threads)
            kwargs["callbacks"] = [*(kwargs.get("callbacks") or ()), StopWithGang()]
            training, call = original(*args, **kwargs), current_fit_call.get()
            if call is None:
                return await training
            result = await call.until_interrupted(training)
            call.booster = result and result["booster"]  # It is None if there were no rows.
            return result

    wrappers = {Name.XGBOOST_MATRIX: build, Name.XGBOOST_TRAIN: train, Name.XGBOOST_RANKS: _ranks}
    with (
        _TRAINER.patching(dict(wrappers), joining),
        patched(None, {Name.SYNC_METHOD: _sync} if Name.SYNC_METHOD.exists() else {}),
    ):
        yield


def _ranks(
    original: Callable[..., Any], client: Client, rank: Callable[..., Any], *args: Any, workers: Any
) -> Any:
    if client is not None and (turn := block_for(client).turn) is not None:
        rank = partial(StoppableFit.in_turn(turn, len(workers)).run_rank, rank)
    return original(client, rank, *args, workers=workers)


def _sync(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wrap ``Client.sync``, in which every fit of a synchronous client waits, in a `fit_call`."""
    with fit_call():
        return original(*args, **kwargs)
