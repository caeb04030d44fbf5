"""Tells the callbacks of a search about each fold as its result comes in."""

from __future__ import annotations

from functools import cache
from typing import Any

from dask.base import is_dask_collection
from sklearn import config_context
from sklearn.utils import indexable
from sklearn.utils.metaestimators import _safe_split

from dask_gang.sklearn._callbacks import Hooks, metadata
from dask_gang.sklearn._data import Labels, Rows, cut_labels
from dask_gang.sklearn._fits import RAISED, REPEATS, Inputs, candidate
from dask_gang.trials import Decision, Trial


class WatchingPolicy:
    """Calls the hooks with each result, and leaves the decision to the user's policy."""

    def __init__(self, policy: Any, hooks: Hooks, inputs: Inputs, X: Any, labels: Labels) -> None:
        self._policy = policy
        self._hooks = hooks
        self._inputs = inputs
        self._X = None if is_dask_collection(X) else indexable(X)[0]
        self._labels = labels
        if hasattr(policy, "choose"):
            self.choose = policy.choose

    def on_result(self, trial: Trial, result: dict[str, Any]) -> Decision:
        if RAISED not in result:
            with config_context(**self._inputs.config):
                self._announce(trial, len(trial.results) - 1)
        if self._policy is None:
            return Decision.CONTINUE
        decision: Decision = self._policy.on_result(trial, result)
        return decision

    def _announce(self, trial: Trial, number: int) -> None:
        model, labels = candidate(self._inputs.estimator, trial.config), self._labels
        train = labels.splits[number][0]
        weights = {"sample_weight": labels.fit_params.get("sample_weight")}

        @cache
        def cut() -> Rows:
            return cut_labels(Rows(None, labels.y, weights), train, self._inputs.local.rows)

        # scikit-learn calls these only for a hook that asks for their values.
        self._hooks.evaluated(
            trial.config.get(REPEATS, trial.id) * len(labels.splits) + number,
            model,
            X=lambda: None if self._X is None else _safe_split(model, self._X, None, train)[0],
            y=lambda: cut().y,
            metadata=lambda: metadata(cut().params["sample_weight"]),
        )
