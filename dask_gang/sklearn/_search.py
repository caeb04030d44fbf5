"""`GangSearchCV`, which builds on the protected methods of scikit-learn's ``BaseSearchCV``."""

from __future__ import annotations

import asyncio
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from distributed import Client
from sklearn import config_context, get_config
from sklearn.base import clone, is_classifier
from sklearn.model_selection import ParameterGrid, check_cv
from sklearn.model_selection._search import BaseSearchCV, _search_estimator_has
from sklearn.utils.metaestimators import available_if

from dask_gang._arguments import whole_number
from dask_gang._runtime import clients
from dask_gang._runtime.scope import step_aside
from dask_gang.sklearn import _callbacks, _continuing, _data, _results
from dask_gang.sklearn._fits import (
    METRIC,
    CrossValidation,
    Inputs,
    Refit,
    candidate,
    eager,
    parameters,
)
from dask_gang.sklearn._partitions import Partitions, load
from dask_gang.sklearn._watching import WatchingPolicy
from dask_gang.trials import Trial, TrialRunner
from dask_gang.trials._search import Search, check_search
from dask_gang.trials._storage.checkpoints import journal_at, store_of
from dask_gang.trials._trial import TrialState

#: The search sets these arguments of the runner itself.
_FIXED = {"trainable", "metric", "mode", "max_steps", "workers_per_trial", "keep_best"}
#: These options concern the search as a whole, and are not passed to the refit's runner.
_NOT_FOR_REFIT = {"policy", "num_trials", "time_budget", "best_of", *_continuing.STORAGE}
#: How often a candidate goes on after a lost worker, unless the caller says otherwise.
_MAX_FAILURES = 3


def _delegated(name: str) -> Any:
    """Make a method that calls the best estimator's, on a collection or on data in memory."""

    def method(self: GangSearchCV, X: Any) -> Any:
        search = self if is_dask_collection(X) else self._eager()
        return getattr(super(GangSearchCV, search), name)(self._for_best(X))

    method.__name__, method.__doc__ = name, f"Call ``{name}`` of ``best_estimator_``."
    return available_if(_search_estimator_has(name))(method)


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
        ``max_failures`` counts only lost workers, and is 3 by default.

    Notes
    -----
    Fits and scorers run under the caller's ``sklearn.set_config``, so metadata routing works. At
    most one fit of each candidate runs at a time, and the metric is the mean score so far. A
    candidate that a policy stops has NaN for its other folds and its mean. ``time_budget`` does not
    end the refit, and the best candidate is one that got through all folds.

    **Failures.** A fit or scorer that raises gets ``error_score``, with scikit-learn's warnings,
    and is not repeated. With ``"raise"``, the first error is raised once the other candidates have
    ended. A candidate that loses more than ``max_failures`` workers might have been the best, so
    the search raises that loss at its end, whatever ``error_score`` is. An estimator's own warnings
    appear on its worker, since Python's filters belong to a whole process.

    **Data.** The folds are found once, on the client, and a splitter sees only the number of rows
    of an ``X`` that is a collection. `fit` and `score` refuse collections whose rows may not belong
    together, and a partition that has other rows after the loss of its worker is a ``ValueError``.
    Each candidate is asked whether it is distributed and whether ``X`` is a precomputed kernel, so
    a grid may mix the kinds. If only the candidates of a generator or a study are distributed, pass
    ``X`` as a collection.

    An ordinary estimator gets a copy of its rows for each fit, and its scorer gets data in memory.
    Data in memory of over 128 MiB is scattered for it. If that copy is lost, each later gang gets
    the data from the client, which raises for more than 1 GiB, so pass such data as a collection.

    A distributed estimator gets the rows of a fold in their original order, unless a member would
    then lack a class, in which case each class is dealt out evenly. LightGBM needs a row of each
    class for each member. The scorer gets ``X`` as a collection, ``y`` in memory, and a model whose
    predictions are computed. An ``eval_set``, or LightGBM's ``eval_X`` and ``eval_y``, may be in
    memory with their weights, and each gang spreads them once.

    **Callbacks.** With scikit-learn 1.9, ``set_callbacks`` gives the tasks and hooks of
    ``GridSearchCV``. Both hooks of a fold are called when its result comes, on the client's event
    loop, so they must not block. Their ``X`` is None if the search's is a collection. A callback
    that is propagated into the estimator, or set on it, runs on the workers as a copy.
    scikit-learn's own callbacks reach the caller only within one machine. Across machines, a
    ``ProgressBar`` is refused unless it has ``max_propagation_depth=0``, and a ``ScoringMonitor``
    keeps no log.

    **Continuing.** Each search has a folder of its own below ``path``, which may be a ``file://``
    URL. A search is the same if it has the same estimator, candidates, data, folds, scoring,
    ``workers_per_fit``, settings of scikit-learn and code. The data is compared by a hash of all
    its rows. The code is that of each class and function in the estimator, the candidates, the
    scorer and the parameters of `fit`: the file of its module and those of your own modules that it
    imports, and for a library also its version. For one in a script or notebook, it is its own
    code, the values that it refers to and the modules that it uses. Of an Optuna space that is a
    function, its source and plain values count. After you edit a module, restart the client and the
    workers, since Python keeps running the old one.

    Candidates that ended with a lost worker or a raised error run again, and so do those that a
    different policy stopped. ``num_trials`` and ``time_budget`` are those of the present `fit`, and
    count what was spent before, while options such as ``resources`` and ``max_failures`` stay as
    they first were. A ``ParameterSampler`` without a seed is known by its distributions, and keeps
    the candidates that it drew before. A generator is known by its first 1,000 candidates, which
    are read ahead, so a random one needs a seed to be continued.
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
        own = super().get_params(deep=False)
        options = [name for name in params if name.partition("__")[0] not in own]
        self._options = {**self._options, **{name: params.pop(name) for name in options}}
        super().set_params(**params)
        return self

    def __sklearn_clone__(self) -> GangSearchCV:
        params = self.get_params(deep=False)
        twin = type(self)(
            **{n: v if n == "client" else clone(v, safe=False) for n, v in params.items()}
        )
        if callbacks := _callbacks.callbacks_of(self):
            twin.set_callbacks(*callbacks)
        return twin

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
        clients.require_pickle(client, "the results of a search")
        held = ExitStack()
        runners, progress = self._fit(X, y, params, client, held), self._options.get("progress")
        config = get_config()

        def next_runner() -> TrialRunner | None:
            with config_context(**config):  # scikit-learn keeps its settings for each thread.
                return next(runners, None)

        async def fit_async() -> GangSearchCV:
            with held, _callbacks.managing(self):
                while (runner := await asyncio.to_thread(next_runner)) is not None:
                    await runner.run(progress=progress)
            return self

        if clients.is_asynchronous(client):
            return fit_async()
        step_aside()
        with held, _callbacks.managing(self):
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
        best = getattr(self, "best_estimator_", self.estimator)
        needs_memory = is_dask_collection(X) and not _data.takes_collections(best)
        return X.compute() if needs_memory else X

    def _eager(self) -> GangSearchCV:
        """This search, or a copy whose distributed best estimator predicts into memory."""
        best = getattr(self, "best_estimator_", None)
        if best is None or not _data.takes_collections(best):
            return self
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), best_estimator_=eager(best))
        return twin

    def _check_arguments(self) -> None:
        if fixed := sorted(self._options.keys() & _FIXED):
            raise TypeError(f"GangSearchCV takes no {fixed[0]!r}, which it sets itself")
        if (self.param_grid is None) == (self.search is None):
            raise TypeError("GangSearchCV needs either param_grid or search")
        check_search(self.search)
        whole_number(self.workers_per_fit, "workers_per_fit", minimum=1)
        self._validate_params()
        # A runner checks its options when it is made, so make one before any data is loaded.
        options: dict[str, Any] = {**self._runner_options(), "search": []}
        storage = [options.pop(name, None) for name in _continuing.STORAGE]
        if storage[0] is not None:
            journal_at(storage[0])
        store_of("", *storage)
        TrialRunner(lambda config, trial: None, **options)

    def _runner_options(self) -> dict[str, Any]:
        given = {name: value for name, value in self._options.items() if name != "progress"}
        fixed = {"metric": METRIC, "mode": "max", "workers_per_trial": self.workers_per_fit}
        return {"max_failures": _MAX_FAILURES, **given, **fixed}

    def _fit(
        self, X: Any, y: Any, params: dict[str, Any], client: Client, held: ExitStack
    ) -> Iterator[TrialRunner]:
        """Do the work of `fit`, but yield each runner for the caller to run.

        So the synchronous and the asynchronous `fit` share this code, which may block.
        """
        scorer, main_score = self._get_scorers()
        estimator, candidates = _without_client(self.estimator), self.search
        if candidates is None:
            candidates = list(ParameterGrid(self.param_grid))
        listed = candidates if isinstance(candidates, list | tuple) else []
        # Building each candidate here also raises for a misspelt parameter, before any fit.
        kinds = {_data.takes_collections(candidate(estimator, one)) for one in listed}
        is_spread = any(kinds) if listed else _data.takes_collections(estimator)
        given = _data.as_collection(X, self.workers_per_fit) if is_spread else X
        loaded, y, params = load(given, y, params, client, is_own=given is not X)
        if isinstance(loaded, Partitions):
            # The runners refer to the partitions until they are garbage-collected, so release them
            # when `fit` ends.
            held.callback(loaded.release)
        local = _data.LocalData(loaded, client)
        spread = _data.SpreadData(loaded, estimator) if isinstance(loaded, Partitions) else None
        labels = self._find_labels(X, y, params, local.rows)
        inputs = Inputs(estimator, local, spread, _data.ship(labels, client), get_config())
        self.n_splits_ = len(labels.splits)
        main_name = self.refit if isinstance(self.refit, str) else None
        scoring = (main_name, self.error_score, self.return_train_score)
        options = {**self._runner_options(), "client": client}
        notes_code = options.get("path") is not None and not isinstance(candidates, Sized)
        policy = None
        if options.get("path") is not None:
            policy = _continuing.digest_of_policy(options.get("policy"))
            known, candidates = _continuing.identify(candidates)
            facts = (estimator, known, self.scoring, scoring, self.workers_per_fit)
            rows = loaded if is_dask_collection(X) else X
            options["path"] = _continuing.folder(options["path"], facts, rows, labels, client)
        hooks = _callbacks.Hooks(self, X, y, params.get("sample_weight"))
        if hooks.exist:
            options["policy"] = WatchingPolicy(options.get("policy"), hooks, inputs, X, labels)
        is_cut = options.get("num_trials") is not None
        fits = len(listed) * self.n_splits_ if listed and not is_cut else None
        with hooks.searching(fits) as callbacks:
            objective = CrossValidation(inputs, callbacks, scorer, *scoring, notes_code, policy)
            runner = _continuing.open_runner(objective, candidates, self.n_splits_, options, policy)
            yield runner
            self._keep_results(runner.trials, main_score)
        self.scorer_ = getattr(scorer, "_scorers", scorer)
        if self.refit:
            options = {name: v for name, v in options.items() if name not in _NOT_FOR_REFIT}
            with hooks.refitting(candidate(estimator, self.best_params_)) as callbacks:
                runner = TrialRunner(Refit(inputs, callbacks), max_steps=1, **options)
                trial = runner.add_trial(self.best_params_)
                yield runner
                _results.raise_first_error([trial])
                self.best_estimator_ = trial.checkpoint
                self.refit_time_ = trial.results[0]["fit_time"]
                if hasattr(self.best_estimator_, "feature_names_in_"):
                    self.feature_names_in_ = self.best_estimator_.feature_names_in_
        hooks.end()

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
        # An earlier search at the same path may have had more candidates.
        latest = dict(islice(_results.latest(trials).items(), self._options.get("num_trials")))
        _results.raise_first_error(list(latest.values()))
        # The time budget may have ended a candidate before it began.
        latest = {first: trial for first, trial in latest.items() if trial.results}
        rows = _results.fold_rows(list(latest.values()), self.n_splits_, self.error_score)
        configs = [parameters(trial.config) for trial in latest.values()]
        whole = [n for n, t in enumerate(latest.values()) if len(t.results) == self.n_splits_]
        if not whole:
            raise ValueError(
                "no candidate got through all its folds: the search is empty, "
                "or time_budget or the policy ended every one"
            )
        scores = rows[0][0]["test_scores"]
        self.multimetric_ = isinstance(scores, dict)
        if self.multimetric_:
            self._check_refit_for_multimetric(scores)
            main_score = self.refit
        # `_format_results` warns of scores that are not finite. The NaNs of stopped candidates
        # deserve no warning, so only the complete candidates are formatted with warnings on.
        whole_rows = [row for n in whole for row in rows[n]]
        results = self._format_results([configs[n] for n in whole], self.n_splits_, whole_rows)
        if len(whole) < len(configs):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "One or more of the .* scores are non-finite")
                results = self._format_results(configs, self.n_splits_, [*chain(*rows)])
        self.cv_results_ = results
        if callable(self.refit):
            self.best_index_ = self._select_best_index(self.refit, main_score, results)
        elif self.refit or not self.multimetric_:
            is_feasible = [TrialState.of(trials[first]).is_feasible for first in latest]
            if not (eligible := [n for n in whole if is_feasible[n]]):
                raise ValueError(
                    "no candidate that meets the constraints got through all its folds"
                )
            self.best_index_ = min(eligible, key=lambda n: results[f"rank_test_{main_score}"][n])
            self.best_score_ = results[f"mean_test_{main_score}"][self.best_index_]
        else:
            return
        self.best_params_ = results["params"][self.best_index_]


def _without_client(estimator: Any) -> Any:
    """Clone the estimator without LightGBM's ``client`` parameter, which cannot be copied."""
    params = estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}
    if isinstance(params.get("client"), Client):
        estimator = copy.copy(estimator)
        estimator.client = None
    return clone(estimator)
