"""LightGBM takes no lock by itself, so inside a gang we take a turn around its training."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from distributed import Client

from dask_gang._dask.patches import Name, patched
from dask_gang._runtime.scope import block_for, current_block

MODULE = Name.LIGHTGBM_TRAIN.holder.rstrip(":")


def takes_port(key: object) -> bool:
    """Whether this task binds the port of a rank. Its socket has to stay in the worker."""
    return str(key).startswith("_acquire_port-")


def holds_port(value: object) -> bool:
    """Whether this input of a rank is that socket, on which the rank calls ``release()``."""
    return type(value).__name__ == "_RemoteSocket"


def own_message(error: BaseException) -> str | None:
    """The message of an error from LightGBM."""
    return str(error) if type(error).__name__ == "LightGBMError" else None


def lacks_turns() -> bool:
    """Whether the user has imported LightGBM, and `taking_turns` is not yet in force."""
    train = getattr(sys.modules.get(MODULE), Name.LIGHTGBM_TRAIN.attribute, None)
    return train is not None and not hasattr(train, "__wrapped__")


def taking_turns(
    turn: Callable[[Client | None], AbstractContextManager[object]],
) -> AbstractContextManager[None]:
    """Within the block, a training in a gang runs inside ``turn(client)``."""

    def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        client = kwargs.get("client")
        block = current_block.get() if client is None else block_for(client)
        if block.gang is None or block.turn is not None:
            return original(*args, **kwargs)
        with turn(client):
            return original(*args, **kwargs)

    # Looking it up by its name would wait for another thread that is still importing LightGBM.
    return patched(None, {Name.LIGHTGBM_TRAIN: train}, on=sys.modules[MODULE])
