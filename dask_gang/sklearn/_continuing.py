"""Continues a search that has a ``path``: finds its folder, and opens its runner there.

Each search has a folder of its own below ``path``, named by a hash of all that its scores depend
on. So a changed search starts afresh, and never reuses the scores of another.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sized
from itertools import chain, islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from dask.base import tokenize
from dask.delayed import Delayed
from distributed import Client
from sklearn import get_config
from sklearn._config import _global_config
from sklearn.model_selection import ParameterSampler

from dask_gang._jobs.identity import describe
from dask_gang.sklearn import _data, _results
from dask_gang.sklearn._fits import REPEATS, CrossValidation
from dask_gang.sklearn._identity import digest, token_of_data
from dask_gang.sklearn._partitions import Partitions, compute, load
from dask_gang.trials import OptunaSearch, TrialRunner
from dask_gang.trials._search import Search
from dask_gang.trials._snapshots import snapshot
from dask_gang.trials._storage.checkpoints import PathLike, below
from dask_gang.trials._storage.journal import ExperimentExistsError

#: The options of the runner that say where the search is stored.
STORAGE = ("path", "checkpoint_path", "storage_options")
#: A generator may be endless, so it is identified by this many of its first candidates.
_READ_AHEAD = 1000


def folder(path: PathLike, facts: object, X: Any, labels: _data.Labels, client: Client) -> PathLike:
    """The folder below ``path`` for this search. Collections count by their rows, not by name."""

    def of_collection(lazy: Any) -> object:
        if not isinstance(lazy, Delayed) and getattr(lazy, "ndim", 0) > 0:
            return load(lazy, None, {}, client)[0].token
        return tokenize(compute(lazy, client=client))

    rows = X.token if isinstance(X, Partitions) else token_of_data(X)
    data = rows, token_of_data(labels.y), tokenize(labels.splits)
    params = (labels.fit_params, labels.score_params)
    name = digest((facts, data, params, _changed_settings()), of_collection)
    is_url = isinstance(path, str) and "://" in path
    return below(str(path), name) if is_url else Path(os.fspath(path)) / name


def _changed_settings() -> list[tuple[str, Any]]:
    """The settings of scikit-learn that differ from its defaults, and may change a score."""
    return [
        (name, value)
        for name, value in sorted(get_config().items())
        if value != _global_config[name] and name not in ("display", "print_changed_only")
    ]


def identify(search: Search) -> tuple[object, Search]:
    """Return what tells these candidates from others, and a search that still gives them all."""
    if isinstance(search, OptunaSearch):
        # A function stays on the client, so it need not pickle, and it may refer to its study.
        space = search.space
        return space if isinstance(space, Mapping) else describe(space, (), {}), search
    if isinstance(search, ParameterSampler) and not isinstance(search.random_state, Integral):
        return (ParameterSampler, search.param_distributions), search
    if isinstance(search, Sized):
        return list(search), search
    rest = iter(search)
    # A generator may change an object for its next candidate.
    first = [snapshot(config, objects=True) for config in islice(rest, _READ_AHEAD)]
    return first, chain(first, rest)


def digest_of_policy(policy: object) -> str | None:
    """Hash a policy's class name and plain settings. Its other attributes need not pickle."""
    if policy is None:
        return None
    attributes = getattr(policy, "__dict__", {}).items()
    settings = {name: value for name, value in attributes if isinstance(value, Real | str)}
    return tokenize(type(policy).__qualname__, settings)


def open_runner(
    objective: CrossValidation,
    search: Search,
    folds: int,
    options: dict[str, Any],
    policy: str | None,
) -> TrialRunner:
    """Start the search, or continue it if its ``path`` has it already."""
    try:
        return TrialRunner(objective, search=search, max_steps=folds, keep_best=0, **options)
    except ExperimentExistsError:
        again: dict[str, Any] = {name: options.get(name) for name in ("policy", "client", *STORAGE)}
        for limit in ("num_trials", "time_budget"):  # To `restore`, None means the earlier limit.
            again[limit] = math.inf if options.get(limit) is None else options[limit]
        runner = TrialRunner.restore(trainable=objective, search=search, retry_errors=True, **again)
    # The runner counts these candidates as finished, so add each again as a new trial: its scores
    # are stale, or it raised an error whose cause may be gone by now.
    for first, trial in _results.latest(runner.trials).items():
        is_stale = _results.has_other_code(trial) or _results.was_stopped_by_other(trial, policy)
        if is_stale or _results.has_raised(trial):
            runner.add_trial({**trial.config, REPEATS: first})
    return runner
