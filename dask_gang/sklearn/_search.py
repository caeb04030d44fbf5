"""`GangSearchCV`. It uses the protected methods of scikit-learn's ``BaseSearchCV``."""

from __future__ import annotations

import asyncio
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import is_dask_collection, tokenize
from distributed import Client
from sklearn.base import clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import ParameterGrid, ParameterSampler, check_cv
from sklearn.model_selection._search import BaseSearchCV
from sklearn.utils.metaestimators import available_if

from dask_gang._arguments import whole_number
from dask_gang._runtime import clients, payload
from dask_gang._runtime.scope import step_aside
from dask_gang._text import plural
from dask_gang.sklearn import _data
from dask_gang.sklearn._fits import METRIC, CrossValidation, Refit, eager
from dask_gang.sklearn._partitions import Partitions, load
from dask_gang.trials import OptunaSearch, Trial, TrialRunner
from dask_gang.trials._search import Search, check_search
from dask_gang.trials._storage.journal import ExperimentExistsError

#: The search sets these arguments of the runner itself.
_FIXED = {"trainable", "metric", "mode", "max_steps", "search", "workers_per_trial", "keep_best"}
_OPTIONS = {*inspect.signature(TrialRunner).parameters, "progress"} - _FIXED
#: These concern the search as a whole, and so not the last fit.
_NOT_FOR_REFIT = {"policy", "num_trials", "time_budget", "path", "best_of"}


def _delegated(name: str) -> Any:
    """A method of the best estimator. It takes collections and data in memory, as `fit` does."""

    def method(self: GangSearchCV, X: Any) -> Any:
        search = self if is_dask_collection(X) else self._eager()
        return getattr(super(GangSearchCV, search), name)(self._for_best(X))

    method.__name__, method.__doc__ = name, f"Call ``{name}`` of ``best_estimator_``."
    return available_if(lambda self: hasattr(super(GangSearchCV, self), name))(method)


class GangSearchCV(BaseSearchCV):  # type: ignore[misc]
    """Like ``GridSearchCV``, but the candidates run side by side, each in a gang of its own.

    After `fit` it has the attributes and methods of ``GridSearchCV``, such as ``best_params_``,
    ``best_estimator_``, ``cv_results_`` and ``predict``.

    Parameters
    ----------
    estimator
        An ordinary estimator, or a distributed one such as ``DaskXGBRegressor``.
    param_grid : dict or list of dict, optional
    search : iterable of dict, or OptunaSearch, optional
        Gives the candidates in place of ``param_grid``. A study must maximize.
    cv, scoring, refit, error_score, return_train_score
        As in ``GridSearchCV``.
    workers_per_fit : int
        The size of each gang. An ordinary estimator runs on its first worker.
    **runner_options
        For the `TrialRunner`, such as ``num_trials``, ``time_budget``, ``policy``, ``resources``
        and ``client``, and ``progress`` for its ``run``. A candidate is a trial, and a fold a step.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        search: Search | None = None,
        cv: Any = 5,
        scoring: Any = None,
        workers_per_fit: int = 1,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        error_score: float | str = math.nan,
        return_train_score: bool = False,
        **runner_options: Any,
    ) -> None:
        super().__init__(
            estimator,
            cv=cv,
            scoring=scoring,
            refit=refit,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.param_grid = param_grid
        self.search = search
        self.workers_per_fit = workers_per_fit
        self._options = runner_options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), **self._options}

    def set_params(self, **params: Any) -> GangSearchCV:
        self._options = {**self._options, **{n: params.pop(n) for n in _OPTIONS & params.keys()}}
        super().set_params(**params)
        return self

    def __sklearn_clone__(self) -> GangSearchCV:
        params = self.get_params(deep=False)
        return type(self)(
            **{n: v if n == "client" else clone(v, safe=False) for n, v in params.items()}
        )

    def __getstate__(self) -> dict[str, Any]:
        options = {name: value for name, value in self._options.items() if name != "client"}
        return {**super().__getstate__(), "_options": options}

    def fit(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Run the search, and return this object. With an asynchronous client, await it.

        Parameters
        ----------
        X, y
            Arrays, sparse matrices, dataframes or lists, or Dask's arrays and dataframes.
        **params
            ``groups`` goes to the splitter, and the rest, such as ``sample_weight``, to the
            estimator's ``fit``. Those that have one entry for each row are cut like ``X``.
        """
        self._check_arguments()
        client = clients.find_client(self._options.get("client"))
        runners, progress = self._fit(X, y, params, client), self._options.get("progress")

        async def fit_async() -> GangSearchCV:
            while (runner := await asyncio.to_thread(next, runners, None)) is not None:
                await runner.run(progress=progress)
            return self

        if clients.is_asynchronous(client):
            return fit_async()
        step_aside()
        for runner in runners:
            runner.run(progress=progress)
        return self

    predict = _delegated("predict")
    predict_proba = _delegated("predict_proba")
    predict_log_proba = _delegated("predict_log_proba")
    decision_function = _delegated("decision_function")
    transform = _delegated("transform")

    def score(self, X: Any, y: Any = None, **params: Any) -> Any:
        """The score of ``best_estimator_``, by ``scoring``."""
        if any(map(is_dask_collection, (y, *params.values()))):
            client = clients.find_client(self._options.get("client"))
            X, y, params = load(X, y, params, client)
            if isinstance(X, Partitions):
                X, _ = X.take([np.arange(sum(X.lengths))])
        return BaseSearchCV.score(self._eager(), self._for_best(X), y, **params)

    def _for_best(self, X: Any) -> Any:
        needs_memory = is_dask_collection(X) and not _data.takes_collections(self.estimator)
        return X.compute() if needs_memory else X

    def _eager(self) -> GangSearchCV:
        best = getattr(self, "best_estimator_", None)
        if best is None or not _data.takes_collections(best):
            return self
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), best_estimator_=eager(best))
        return twin

    def _check_arguments(self) -> None:
        if unknown := sorted(self._options.keys() - _OPTIONS):
            raise TypeError(
                f"GangSearchCV takes no {unknown[0]!r}. Its runner options are "
                f"{', '.join(sorted(_OPTIONS))}."
            )
        if (self.param_grid is None) == (self.search is None):
            raise TypeError("GangSearchCV needs either param_grid or search")
        check_search(self.search)
        whole_number(self.workers_per_fit, "workers_per_fit", minimum=1)
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise ValueError(f"error_score must be 'raise' or a number, not {self.error_score!r}")

    def _fit(self, X: Any, y: Any, params: dict[str, Any], client: Client) -> Iterator[TrialRunner]:
        """Do all that blocks, and yield each runner for the caller to run."""
        estimator = _without_client(self.estimator)
        candidates = self.search
        if candidates is None:
            candidates = list(ParameterGrid(self.param_grid))
            for candidate in candidates:  # A misspelt name is the caller's error, and no fit's.
                clone(estimator).set_params(**clone(candidate, safe=False))
        scorer, main_score = self._get_scorers()
        is_spread = _data.takes_collections(estimator)
        inputs = _data.as_collection(X, self.workers_per_fit) if is_spread else X
        loaded, y, params = load(inputs, y, params, client, is_own=inputs is not X)
        data: _data.SpreadData | _data.LocalData
        if is_spread:
            data = _data.SpreadData(loaded, estimator)
        else:
            data = _data.LocalData(loaded, estimator, client)
        labels = self._find_labels(X, y, params, data.rows)
        shipped = _data.ship(labels, client)
        scoring = (
            self.refit if isinstance(self.refit, str) else None,
            self.error_score,
            self.return_train_score,
        )
        objective = CrossValidation(estimator, data, shipped, scorer, *scoring)
        options = {name: value for name, value in self._options.items() if name != "progress"}
        options.update(
            metric=METRIC, mode="max", workers_per_trial=self.workers_per_fit, client=client
        )
        if options.get("path") is not None:
            facts = (estimator, _identity(candidates), self.scoring, scoring, self.workers_per_fit)
            options["path"] = Path(os.fspath(options["path"])) / tokenize(*facts, X, vars(labels))
        runner = _open_runner(objective, candidates, len(labels.splits), options)
        yield runner
        self.n_splits_ = len(labels.splits)
        self.scorer_ = getattr(scorer, "_scorers", scorer)
        self._keep_results(runner.trials, main_score)
        if self.refit:
            options = {name: v for name, v in options.items() if name not in _NOT_FOR_REFIT}
            runner = TrialRunner(Refit(estimator, data, shipped), max_steps=1, **options)
            trial = runner.add_trial(self.best_params_)
            yield runner
            if trial.error is not None:
                raise trial.error
            self.best_estimator_, self.refit_time_ = trial.checkpoint, trial.results[0]["fit_time"]
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_

    def _find_labels(self, X: Any, y: Any, params: dict[str, Any], rows: int) -> _data.Labels:
        _data.check_rows(rows, y, params)
        routed = self._get_routed_params_for_fit(params)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        # scikit-learn's splitters only count the rows of X, so a collection need not be fetched.
        visible = np.empty((rows, 0)) if is_dask_collection(X) else X
        numbers = np.arange(rows, dtype=np.int32 if rows < 2**31 else np.int64)
        splits = splitter.split(visible, y, **routed.splitter.split)
        folds = [(numbers[train], numbers[test]) for train, test in splits]
        if not folds:
            raise ValueError("cv gave no folds. Is it an iterator that has been used up?")
        return _data.Labels(y, dict(routed.estimator.fit), dict(routed.scorer.score), folds)

    def _keep_results(self, trials: list[Trial], main_score: str) -> None:
        # The time budget may have ended a candidate before it began.
        trials = [trial for trial in trials if trial.results or trial.error is not None]
        scores = self._check_outcome(trials)
        self.multimetric_ = isinstance(scores, dict)
        if self.multimetric_:
            self._check_refit_for_multimetric(scores)
            main_score = self.refit

        def filled(result: Mapping[str, Any], missing: Any) -> dict[str, Any]:
            blank = dict.fromkeys(scores, missing) if self.multimetric_ else missing
            times = {"fit_time": math.nan, "score_time": math.nan}
            row = {**times, "test_scores": blank, "train_scores": blank}
            return {key: result.get(key, default) for key, default in row.items()}

        rows = []
        for trial in trials:
            rows += [filled(result, self.error_score) for result in trial.results]
            missing = math.nan if trial.error is None else self.error_score
            rows += [filled({}, missing)] * (self.n_splits_ - len(trial.results))
        with warnings.catch_warnings():
            # It would list the scores of all candidates if a policy has stopped one.
            warnings.filterwarnings("ignore", "One or more of the .* scores are non-finite")
            results = self._format_results([t.config for t in trials], self.n_splits_, rows)
        self.cv_results_ = results
        if callable(self.refit):
            self.best_index_ = self._select_best_index(self.refit, main_score, results)
        elif self.refit or not self.multimetric_:
            means = results[f"mean_test_{main_score}"]
            eligible = [n for n, t in enumerate(trials) if t._is_feasible and self._is_whole(t)]
            if not eligible:
                raise ValueError(
                    "no candidate that meets the constraints got through all its folds"
                )
            ranks = results[f"rank_test_{main_score}"]
            self.best_index_ = min(eligible, key=lambda n: ranks[n])
            self.best_score_ = means[self.best_index_]
        else:
            return
        self.best_params_ = results["params"][self.best_index_]

    def _is_whole(self, trial: Trial) -> bool:
        return len(trial.results) == self.n_splits_

    def _check_outcome(self, trials: list[Trial]) -> Any:
        """Raise or warn about the fits that failed, and return the scores of one that did not."""
        errors = [trial.error for trial in trials if trial.error is not None]
        if errors and self.error_score == "raise":
            raise errors[0]
        results = [result for trial in trials for result in trial.results]
        problems = [result["problem"] for result in results if "problem" in result]
        problems += map(payload.describe_error, errors)
        scores = [result["test_scores"] for result in results if "test_scores" in result]
        if problems and not scores:
            cause = errors[0] if errors else None
            raise ValueError(f"All the fits failed. The first with:\n{problems[0]}") from cause
        if not any(map(self._is_whole, trials)):
            raise ValueError(
                "no candidate got through all its folds: the search is empty, "
                "or time_budget, the policy or an error ended every one"
            )
        if problems:
            warnings.warn(
                f"{plural(len(problems), 'fit')} failed, whose score is {self.error_score}. "
                f"The first with:\n{problems[0]}",
                FitFailedWarning,
                stacklevel=5,
            )
        return scores[0]


def _without_client(estimator: Any) -> Any:
    """A clone. LightGBM's estimators have their client as a parameter, which cannot be copied."""
    params = estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}
    if isinstance(params.get("client"), Client):
        estimator = type(estimator)(**{**params, "client": None})
    return clone(estimator)


def _identity(search: Search) -> object:
    """What tells one search from another, as far as that is known without using it up."""
    if isinstance(search, OptunaSearch):
        return search.space if isinstance(search.space, Mapping) else None
    if isinstance(search, ParameterSampler) and not isinstance(search.random_state, Integral):
        return None
    return list(search) if isinstance(search, Sized) else None


def _open_runner(
    objective: CrossValidation, search: Search, folds: int, options: dict[str, Any]
) -> TrialRunner:
    """Start the search, or continue it if its ``path`` has it already."""
    try:
        return TrialRunner(objective, search=search, max_steps=folds, keep_best=0, **options)
    except ExperimentExistsError:
        again: dict[str, Any] = {
            name: options.get(name) for name in ("policy", "num_trials", "time_budget", "client")
        }
        return TrialRunner.restore(
            options["path"], objective, search=search, retry_errors=True, **again
        )
