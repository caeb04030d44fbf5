"""XGBoost takes ``distributed.MultiLock`` on its workers, which inside a gang is a turn."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dask

from dask_gang._dask.patches import Name, patched
from dask_gang._runtime.scope import current_block

MODULE = "xgboost.dask"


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
