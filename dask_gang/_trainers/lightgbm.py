"""LightGBM takes no lock by itself, so inside a gang we take a turn around its training."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from distributed import Client

from dask_gang._dask.patches import Name
from dask_gang._runtime.scope import block_for, current_block
from dask_gang._text import listing
from dask_gang._trainers import stopping
from dask_gang._trainers.calls import fit_call
from dask_gang._trainers.lightgbm_rows import mix_if_needed
from dask_gang._trainers.patches import Joining, ThreadsOf, Trainer

MODULE = "lightgbm.dask"
_TRAINER = Trainer(
    "LightGBM",
    MODULE,
    needs=[Name.LIGHTGBM_TRAIN, Name.LIGHTGBM_RANK, Name.LIGHTGBM_TAKE_PORT, Name.LIGHTGBM_PORT],
    entries=[Name.LIGHTGBM_CLASSIFY, Name.LIGHTGBM_REGRESS, Name.LIGHTGBM_RANK_QUERIES],
)
lacks_turns = _TRAINER.lacks_patches


def takes_port(key: object) -> bool:
    """Whether the task binds a LightGBM rank's port. Its socket has to stay in the worker."""
    return str(key).startswith(f"{Name.LIGHTGBM_TAKE_PORT.attribute}-")


def holds_port(value: object) -> bool:
    """Whether ``value`` is the socket from a `takes_port` task, which the rank releases."""
    return type(value).__name__ == Name.LIGHTGBM_PORT.attribute


def own_message(error: BaseException) -> str | None:
    """The message of an error from LightGBM."""
    return str(error) if type(error).__name__ == "LightGBMError" else None


def taking_turns(
    turn: Callable[[Client | None], AbstractContextManager[object]],
    joining: Joining,
    threads_of: ThreadsOf,
) -> AbstractContextManager[None]:
    """Within the block, a training in a gang runs inside ``turn(client)``.

    ``joining(client, data)`` is entered first, and puts the training into its data's gang.
    """

    def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with joining(kwargs.get("client"), kwargs.get("data")):
            return train_in_turn(original, *args, **kwargs)

    def train_in_turn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        client = kwargs.get("client")
        block = current_block.get() if client is None else block_for(client)
        if block.gang is None:
            return original(*args, **kwargs)
        with fit_call() as call, turn(client) if block.turn is None else nullcontext():
            if client is not None:
                threads = threads_of(block_for(client))
                kwargs["client"] = _GangClient(client, threads, _classifies(kwargs))
            estimator = original(*args, **kwargs)
            call.booster = estimator.booster_
            return estimator

    return _TRAINER.patching({Name.LIGHTGBM_TRAIN: train}, joining)


def _classifies(arguments: dict[str, Any]) -> bool:
    classifier = sys.modules["lightgbm.sklearn"].LGBMClassifier
    return issubclass(arguments.get("model_factory", object), classifier)


class _GangClient:
    """The client that LightGBM gets in a gang. ``threads`` is the gang's share, if it has one."""

    def __init__(self, client: Client, threads: int | None, classifies: bool) -> None:
        self._client = client
        self._threads = threads
        self._classifies = classifies
        self._fit: stopping.StoppableFit | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, turn = Name.LIGHTGBM_RANK.attribute, block_for(self._client).turn
        if function is getattr(sys.modules[MODULE], name) and turn is not None:
            self._fit = self._fit or stopping.StoppableFit.in_turn(turn, kwargs["num_machines"])
            function = partial(self._fit.run_rank, _train_rank, function)
            kwargs["key"] = f"{name}-{uuid.uuid4()}"
        return self._client.submit(function, *args, **kwargs)

    def ncores(self) -> dict[str, int]:
        return {worker: self._threads or n for worker, n in self._client.nthreads().items()}

    def compute(self, parts: list[Any]) -> list[Any]:
        return mix_if_needed(self._client, self._client.compute(parts))

    def who_has(self, parts: list[Any]) -> dict[Any, list[str]]:
        """Like ``Client.who_has``, but in the order of ``parts``. That fixes each rank's rows.

        Dask answers in the order of a set, with which no seed would give the same model twice.
        """
        holders = self._client.who_has(parts)
        if self._classifies:
            self._check_classes(parts, holders)
        return {part.key: holders[part.key] for part in parts}

    def _check_classes(self, parts: list[Any], holders: dict[Any, list[str]]) -> None:
        """Raise if a worker lacks a class: ranks number the classes they see, so they disagree."""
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


def _train_rank(train_part: Callable[..., Any], /, **kwargs: Any) -> Any:
    # A worker numbers only the unnamed evaluation sets of which it has rows, and so mixes them up.
    sets = max(len(part.get("eval_set", ())) for part in kwargs["list_of_parts"])
    kwargs["eval_names"] = kwargs.get("eval_names") or [f"valid_{index}" for index in range(sets)]
    kwargs["callbacks"] = [*(kwargs.get("callbacks") or ()), _StopWithGang()]
    return train_part(**kwargs)


class _StopWithGang:
    before_iteration = True

    def __call__(self, env: Any) -> None:
        # After an error LightGBM leaves its sockets to the booster's finaliser. The sockets are
        # thread-local, so a late finaliser could close those of the thread's next fit.
        stopping.begin_round(before_leaving=env.model.free_network)


def _classes_of(part: dict[str, Any]) -> set[Any]:
    import numpy as np

    # A missing label is for LightGBM to report.
    return {label for label in set(np.ravel(part["label"]).tolist()) if (label == label) is True}
