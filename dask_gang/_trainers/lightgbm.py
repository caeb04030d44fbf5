"""LightGBM takes no lock by itself, so inside a gang we take a turn around its training."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from distributed import Client

from dask_gang._dask.patches import Name, patched
from dask_gang._runtime.scope import Block, block_for, current_block
from dask_gang._text import listing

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
    joining: Callable[[Client | None, object], AbstractContextManager[object]],
    threads_of: Callable[[Block], int | None],
) -> AbstractContextManager[None]:
    """Within the block, a training in a gang runs inside ``turn(client)``.

    Around that is ``joining(client, data)``, which may put it in a gang.
    """

    def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with joining(kwargs.get("client"), kwargs.get("data")):
            return train_in_turn(original, *args, **kwargs)

    def train_in_turn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        client = kwargs.get("client")
        block = current_block.get() if client is None else block_for(client)
        if block.gang is not None and client is not None and _classifies(kwargs):
            kwargs["client"] = _CheckingClasses(client)
        if block.gang is None:
            return original(*args, **kwargs)
        with turn(client) if block.turn is None else nullcontext():
            if client is not None and (threads := threads_of(block_for(client))):
                kwargs["client"] = _WithThreads(kwargs["client"], threads)
            return original(*args, **kwargs)

    # Looking it up by its name would wait for another thread that is still importing LightGBM.
    return patched(None, {Name.LIGHTGBM_TRAIN: train}, on=sys.modules[MODULE])


def _classifies(arguments: dict[str, Any]) -> bool:
    classifier = sys.modules["lightgbm.sklearn"].LGBMClassifier
    return issubclass(arguments.get("model_factory", object), classifier)


class _WithThreads:
    """A client whose workers have only a gang's share of their threads."""

    def __init__(self, client: Client, threads: int) -> None:
        self._client = client
        self._threads = threads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def ncores(self) -> dict[str, int]:
        return dict.fromkeys(self._client.nthreads(), self._threads)


class _CheckingClasses:
    """A client that refuses a training in which a worker lacks a class.

    Each of LightGBM's ranks numbers the classes that it sees, so ranks that see different ones
    train a wrong model. Which rank gets which rows is settled when LightGBM asks ``who_has``.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def who_has(self, parts: list[Any]) -> Any:
        holders = self._client.who_has(parts)
        found = self._client.gather(self._client.map(_classes_of, parts))
        classes: dict[str, set[Any]] = {}
        for part, own in zip(parts, found, strict=True):
            classes.setdefault(next(iter(holders[part.key])), set()).update(own)
        every = set().union(*classes.values())
        for worker, own in sorted(classes.items()):
            if lacking := sorted(map(repr, every - own)):
                raise ValueError(
                    f"LightGBM needs every class on every worker, but the rows on {worker} have no "
                    f"{listing(lacking)}. Mix them with gang.distribute(X, y, shuffle=True). "
                    "If a class has very few rows, reserve fewer workers."
                )
        return holders


def _classes_of(part: dict[str, Any]) -> set[Any]:
    import numpy as np

    # A missing label is for LightGBM to report.
    return {label for label in set(np.ravel(part["label"]).tolist()) if (label == label) is True}
