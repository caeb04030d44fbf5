"""XGBoost takes ``distributed.MultiLock`` on its workers, which inside a gang is a turn."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import dask
from distributed import Client

from dask_gang._dask.patches import Name, patched
from dask_gang._runtime.scope import Block, current_block

MODULE = "xgboost.dask"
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


def lacks_joining() -> bool:
    """Whether the user has imported XGBoost's Dask module, and `joining_gangs` is not in force."""
    module = sys.modules.get(MODULE)
    train = getattr(module, Name.XGBOOST_TRAIN.attribute, None)
    has_matrix = hasattr(getattr(module, "DaskDMatrix", None), Name.XGBOOST_MATRIX.attribute)
    return has_matrix and train is not None and not hasattr(train, "__wrapped__")


@contextmanager
def joining_gangs(
    joining: Callable[[Client | None, object], AbstractContextManager[object]],
    threads_of: Callable[[Block], int | None],
) -> Iterator[None]:
    """Within the block, matrices are built and trained on inside ``joining(client, data)``.

    A training that would take all of a worker's threads takes its gang's share of them.
    """

    async def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with joining(kwargs.get("client"), kwargs.get("data")):
            return await original(*args, **kwargs)

    async def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parts = getattr(kwargs.get("dtrain"), "worker_map", {})
        with joining(kwargs.get("client"), list(parts.values())):
            params, threads = dict(kwargs.get("params") or {}), threads_of(current_block.get())
            if threads and all(params.get(name) in (None, 0, -1) for name in _THREADS):
                kwargs["params"] = params | dict.fromkeys(_THREADS, threads)
            return await original(*args, **kwargs)

    module = sys.modules[MODULE]
    with (
        patched(None, {Name.XGBOOST_MATRIX: build}, on=module.DaskDMatrix),
        patched(None, {Name.XGBOOST_TRAIN: train}, on=module),
    ):
        yield
