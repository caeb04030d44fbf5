"""The trainables that the trials of a search run. They are called on workers.

A trial raises only if the cluster is at fault, and the runner then repeats its fold. An error of
the candidate itself is put into the result, so that the fold is not repeated.
"""

from __future__ import annotations

import copy
import math
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from distributed import KilledWorker
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection._validation import _score

from dask_gang._errors import LeaseLostError, RankExitError, StalledError, WorkerLostError
from dask_gang._gangs.client.gang import Gang
from dask_gang._values import payload
from dask_gang.sklearn._callbacks import Propagation
from dask_gang.sklearn._data import (
    Labels,
    LocalData,
    Rows,
    SpreadData,
    as_collection,
    takes_collections,
)
from dask_gang.sklearn._identity import digest
from dask_gang.sklearn._partitions import compute
from dask_gang.trials import TrialHandle

METRIC = "score"
#: The key of a result that holds an exception for the caller, packed by ``payload.dump_error``.
RAISED = "raised"
#: The key of a configuration that holds the id of the trial whose candidate it tries again.
REPEATS = "repeats trial"
#: The key of a first result that holds the `digest` of a candidate which was not known beforehand.
CODE = "code"
#: The key of a result that holds a hash of the policy which judged it.
POLICY = "policy"

_LOSSES = (
    WorkerLostError,
    LeaseLostError,
    RankExitError,
    StalledError,
    KilledWorker,
    CancelledError,
)
_PREDICTIONS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "transform")


@dataclass
class Inputs:
    """What all fits of a search have in common. Each gang gets one copy, which keeps its data."""

    estimator: Any
    local: LocalData
    #: None if ``X`` is in memory and no candidate is known to be a distributed estimator.
    spread: SpreadData | None
    #: What ``_data.ship`` made of the `Labels`.
    shipped: Any
    #: The caller's ``sklearn.get_config()``.
    config: dict[str, Any]


class Fits:
    """A trainable that fits candidates on the folds of a search."""

    def __init__(self, inputs: Inputs, propagation: Propagation) -> None:
        self.__name__ = type(inputs.estimator).__name__
        self._inputs = inputs
        self._propagation = propagation
        self._labels: Labels

    def __call__(self, config: dict[str, Any], trial: TrialHandle) -> None:
        try:
            with config_context(**self._inputs.config):
                if not hasattr(self, "_labels"):
                    (self._labels,) = compute(self._inputs.shipped)
                spread = self._inputs.spread if takes_collections(self._model(config)) else None
                if spread is None:
                    self._inputs.local.place()
                self._run(config, trial, spread)
        except _LOSSES:
            raise
        except Exception as error:
            _check_members(trial.gang)
            trial.report({METRIC: math.nan, RAISED: payload.dump_error(error), "done": True})

    def _run(self, config: dict[str, Any], trial: TrialHandle, spread: SpreadData | None) -> None:
        raise NotImplementedError

    def _model(self, config: dict[str, Any]) -> Any:
        return candidate(self._inputs.estimator, config)

    @property
    def _fit_labels(self) -> Rows:
        return Rows(None, self._labels.y, self._labels.fit_params)


class Refit(Fits):
    """Fits on all rows, and gives the model as its checkpoint."""

    def _run(self, config: dict[str, Any], trial: TrialHandle, spread: SpreadData | None) -> None:
        model, every = self._model(config), np.arange(self._inputs.local.rows)
        if spread is None:
            rows = self._inputs.local.cut(model, self._fit_labels, every, every)
        else:
            rows = spread.for_fit(self._fit_labels, every, trial.gang)
        with self._propagation.to(model, None):
            start = time.perf_counter()
            _fit(model, rows)
            seconds = time.perf_counter() - start
        trial.report({METRIC: 0, "fit_time": seconds}, checkpoint=model)


class CrossValidation(Fits):
    """A candidate is a trial, and each of its folds is a step, whose metric is the mean so far."""

    def __init__(
        self,
        inputs: Inputs,
        propagation: Propagation,
        scorer: Callable[..., Any],
        main_score: object,
        error_score: float | str,
        scores_training: bool,
        notes_code: bool,
        policy: str | None,
    ) -> None:
        super().__init__(inputs, propagation)
        self._scorer = scorer
        self._main_score = main_score
        self._error_score = error_score
        self._scores_training = scores_training
        self._notes_code = notes_code
        self._policy = policy
        self._spread_folds: dict[int, dict[str, Rows]] = {}

    def _run(self, config: dict[str, Any], trial: TrialHandle, spread: SpreadData | None) -> None:
        scores: list[float] = trial.checkpoint or []
        folds = len(self._labels.splits)
        for number in range(len(scores), folds):
            model = self._model(config)
            if spread is None:
                fold = self._local_fold(model, number)
            else:
                fold = self._spread_fold(spread, number, trial.gang)
            with self._propagation.to(model, config.get(REPEATS, trial.id) * folds + number):
                result = self._evaluate(model, fold)
            if result["fit_error"] or result["score_errors"]:
                _check_members(trial.gang)
            score = result["test_scores"]
            if isinstance(score, dict):
                score = score.get(self._main_score, next(iter(score.values()), math.nan))
            if self._notes_code and not scores:
                result[CODE] = digest(parameters(config))
            if self._policy is not None:
                result[POLICY] = self._policy
            scores.append(score)
            trial.report({METRIC: sum(scores) / len(scores), **result}, checkpoint=scores)

    def _scored_rows(self, number: int) -> dict[str, Any]:
        train, test = self._labels.splits[number]
        return {"test_scores": test, **({"train_scores": train} if self._scores_training else {})}

    @property
    def _score_labels(self) -> Rows:
        return Rows(None, self._labels.y, self._labels.score_params)

    def _local_fold(self, model: Any, number: int) -> dict[str, Rows]:
        train, cut = self._labels.splits[number][0], self._inputs.local.cut
        fold = {"fit": cut(model, self._fit_labels, train, train)}
        for key, chosen in self._scored_rows(number).items():
            fold[key] = cut(model, self._score_labels, chosen, train)
        return fold

    def _spread_fold(self, data: SpreadData, number: int, gang: Gang) -> dict[str, Rows]:
        if number not in self._spread_folds:
            fold = {"fit": data.for_fit(self._fit_labels, self._labels.splits[number][0], gang)}
            for key, chosen in self._scored_rows(number).items():
                fold[key] = data.for_scorer(self._score_labels, chosen, gang)
            self._spread_folds[number] = fold
        return self._spread_folds[number]

    def _evaluate(self, model: Any, fold: dict[str, Rows]) -> dict[str, Any]:
        """The result of scikit-learn's ``_fit_and_score``, and the tracebacks of failed scorers.

        That function cannot serve here: it cuts the data itself, takes a lost worker for a failed
        fit, and would warn of a failed scorer on the worker.
        """
        scored = [key for key in fold if key != "fit"]
        result: dict[str, Any] = {"fit_error": None, "score_errors": [], "score_time": 0.0}
        start = time.perf_counter()
        try:
            _fit(model, fold["fit"])
        except Exception as error:
            result["fit_error"] = self._tolerate(error)
        result["fit_time"] = time.perf_counter() - start
        if result["fit_error"]:
            return {**result, **dict.fromkeys(scored, self._error_score)}
        if is_dask_collection(fold["fit"].X):
            model = eager(model)
        scorer = self._noting_errors(result["score_errors"])
        for key in scored:
            start, rows = time.perf_counter(), fold[key]
            result[key] = _score(model, rows.X, rows.y, scorer, rows.params, "raise")
            if key == "test_scores":
                result["score_time"] = time.perf_counter() - start
        return result

    def _noting_errors(self, errors: list[str]) -> Callable[..., Any]:
        """Wrap the scorer, so that a failure gives ``error_score`` and is added to ``errors``."""

        def scorer(*args: Any, **kwargs: Any) -> Any:
            try:
                scores = self._scorer(*args, **kwargs)
            except Exception as error:
                errors.append(self._tolerate(error))
                return self._error_score
            # scikit-learn's scorer of several scores gives a traceback for each one that fails.
            for name in getattr(self._scorer, "_scorers", ()):
                if isinstance(scores[name], str):
                    errors.append(scores[name])
                    scores[name] = self._error_score
            return scores

        return scorer

    def _tolerate(self, error: Exception) -> str:
        """The traceback of an error that ``error_score`` stands in for. Any other is raised."""
        if self._error_score == "raise" or isinstance(error, _LOSSES):
            raise error
        return "".join(traceback.format_exception(error))


def _check_members(gang: Gang) -> None:
    """Raise if a member of the gang is lost, which a library may report as an error of its own."""
    if len(gang.workers) > 1:
        gang.run(lambda rank: None)


def parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The estimator's parameters in a trial's configuration."""
    return {name: value for name, value in config.items() if name != REPEATS}


def candidate(estimator: Any, config: dict[str, Any]) -> Any:
    return clone(estimator).set_params(**clone(parameters(config), safe=False))


def eager(model: Any) -> Any:
    """A copy of a distributed model that predicts into memory, as scorers expect."""

    def computing(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(X: Any, *args: Any, **kwargs: Any) -> Any:
            predicted = method(as_collection(X, 1), *args, **kwargs)
            return np.asarray(predicted.compute()) if is_dask_collection(predicted) else predicted

        return call

    twin = copy.copy(model)
    vars(twin).update({n: computing(getattr(model, n)) for n in _PREDICTIONS if hasattr(model, n)})
    return twin


def _fit(model: Any, rows: Rows) -> None:
    model.fit(rows.X, *(() if rows.y is None else (rows.y,)), **rows.params)
