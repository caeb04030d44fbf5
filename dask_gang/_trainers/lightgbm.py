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
        if block.gang is None:
            return original(*args, **kwargs)
        with turn(client) if block.turn is None else nullcontext():
            if client is not None:
                threads = threads_of(block_for(client))
                kwargs["client"] = _GangClient(client, threads, _classifies(kwargs))
            return original(*args, **kwargs)

    # Looking it up by its name would wait for another thread that is still importing LightGBM.
    return patched(None, {Name.LIGHTGBM_TRAIN: train}, on=sys.modules[MODULE])


def _classifies(arguments: dict[str, Any]) -> bool:
    classifier = sys.modules["lightgbm.sklearn"].LGBMClassifier
    return issubclass(arguments.get("model_factory", object), classifier)


class _GangClient:
    """The client that LightGBM gets in a gang. ``threads`` is the gang's share, if it has one."""

    def __init__(self, client: Client, threads: int | None, classifies: bool) -> None:
        self._client = client
        self._threads = threads
        self._classifies = classifies

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def ncores(self) -> dict[str, int]:
        return {worker: self._threads or n for worker, n in self._client.nthreads().items()}

    def who_has(self, parts: list[Any]) -> dict[Any, list[str]]:
        """This answer settles which rank gets which rows, and in what order.

        Dask's own is in the order of a set, with which no seed would give the same model twice.
        """
        holders = self._client.who_has(parts)
        if self._classifies:
            self._check_classes(parts, holders)
        return {part.key: holders[part.key] for part in parts}

    def _check_classes(self, parts: list[Any], holders: dict[Any, list[str]]) -> None:
        """Each rank numbers the classes that it sees, so a missing one gives a wrong model."""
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


def _classes_of(part: dict[str, Any]) -> set[Any]:
    import numpy as np

    # A missing label is for LightGBM to report.
    return {label for label in set(np.ravel(part["label"]).tolist()) if (label == label) is True}
