"""The functions that the trials of a search run. They are called on workers."""

from __future__ import annotations

import copy
import math
import time
import traceback
from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from sklearn.base import clone

from dask_gang._errors import GangError
from dask_gang._gangs.client.gang import Gang
from dask_gang.sklearn._data import Labels, LocalData, Rows, SpreadData, as_collection
from dask_gang.sklearn._partitions import compute
from dask_gang.trials import TrialHandle

METRIC = "score"
_PREDICTIONS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "transform")


class Fits:
    """Each gang gets one copy for all its trials, and so the copy keeps the gang's data."""

    def __init__(self, estimator: Any, data: LocalData | SpreadData, labels: Any) -> None:
        self.__name__ = type(estimator).__name__
        self._estimator = estimator
        self._data = data
        self._shipped = labels
        self._placed: Labels | None = None

    @property
    def _labels(self) -> Labels:
        if self._placed is None:
            self._data.place()
            (self._placed,) = compute(self._shipped)
        return self._placed

    def _model(self, config: dict[str, Any]) -> Any:
        return clone(self._estimator).set_params(**clone(config, safe=False))

    def _training_rows(self, train: Any, gang: Gang) -> Rows:
        rows = Rows(None, self._labels.y, self._labels.fit_params)
        return self._data.cut(rows, train, train, gang, for_fit=True)


class Refit(Fits):
    """Fits on all rows, and gives the model as its checkpoint."""

    def __call__(self, config: dict[str, Any], trial: TrialHandle) -> None:
        model, rows = (
            self._model(config),
            self._training_rows(np.arange(self._data.rows), trial.gang),
        )
        seconds = _fit(model, rows)
        trial.report({METRIC: 0, "fit_time": seconds}, checkpoint=model)


class CrossValidation(Fits):
    """A candidate is a trial, and each of its folds is a step, whose metric is the mean so far."""

    def __init__(
        self,
        estimator: Any,
        data: LocalData | SpreadData,
        labels: Any,
        scorer: Callable[..., Any],
        main_score: object,
        error_score: float | str,
        scores_training: bool,
    ) -> None:
        super().__init__(estimator, data, labels)
        self._scorer = scorer
        self._main_score = main_score
        self._error_score = error_score
        self._scores_training = scores_training
        self._folds: dict[int, dict[str, Rows]] = {}

    def __call__(self, config: dict[str, Any], trial: TrialHandle) -> None:
        scores: list[float] = trial.checkpoint or []
        for number in range(len(scores), len(self._labels.splits)):
            result = self._evaluate(self._model(config), self._fold(number, trial.gang))
            score = result.get("test_scores", self._error_score)
            if isinstance(score, dict):
                score = score.get(self._main_score, next(iter(score.values())))
            scores.append(score)
            trial.report({METRIC: sum(scores) / len(scores), **result}, checkpoint=scores)

    def _fold(self, number: int, gang: Gang) -> dict[str, Rows]:
        if number in self._folds:
            return self._folds[number]
        train, test = self._labels.splits[number]
        scored = Rows(None, self._labels.y, self._labels.score_params)
        fold = {
            "fit": self._training_rows(train, gang),
            "test_scores": self._data.cut(scored, test, train, gang, for_fit=False),
        }
        if self._scores_training:
            fold["train_scores"] = self._data.cut(scored, train, train, gang, for_fit=False)
        if isinstance(self._data, SpreadData):
            self._folds[number] = fold
        return fold

    def _evaluate(self, model: Any, fold: dict[str, Rows]) -> dict[str, Any]:
        """What fails is left out of the result, and ``problem`` says why."""
        result: dict[str, Any] = {"fit_time": math.nan, "score_time": math.nan}
        try:
            result["fit_time"] = _fit(model, fold["fit"])
            if isinstance(self._data, SpreadData):
                model = eager(model)
            start = time.perf_counter()
            result["test_scores"] = self._score(model, fold["test_scores"], result)
            result["score_time"] = time.perf_counter() - start
            if self._scores_training:
                result["train_scores"] = self._score(model, fold["train_scores"], result)
        except Exception as error:
            # A lost worker is the runner's affair, since it can try again.
            if self._error_score == "raise" or isinstance(error, GangError):
                raise
            result["problem"] = "".join(traceback.format_exception(error))
        return result

    def _score(self, model: Any, rows: Rows, result: dict[str, Any]) -> float | dict[str, float]:
        labels = () if rows.y is None else (rows.y,)
        scores = self._scorer(model, rows.X, *labels, **rows.params)
        if not isinstance(scores, dict):
            return _number(scores)
        for name, score in scores.items():
            if isinstance(score, str):  # One of several scorers gives its traceback if it fails.
                result["problem"], scores[name] = score, self._error_score
        return {name: _number(score) for name, score in scores.items()}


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


def _fit(model: Any, rows: Rows) -> float:
    """Return the seconds that it took."""
    start = time.perf_counter()
    model.fit(rows.X, *(() if rows.y is None else (rows.y,)), **rows.params)
    return time.perf_counter() - start


def _number(score: Any) -> float:
    if not isinstance(number := score.item() if hasattr(score, "item") else score, Real):
        raise ValueError(f"scoring must return a number, not {score!r}")
    return float(number)
