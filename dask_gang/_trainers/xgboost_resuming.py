"""Makes a fit of XGBoost that goes on from a checkpoint equal to an undisturbed one.

A booster holds neither the random generators nor what early stopping has seen. This module imports
XGBoost, and its callbacks join only the fits that have a ``ReportCallback``.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from xgboost.callback import EarlyStopping, TrainingCallback

from dask_gang._trainers.seeds import seed_of_round

#: The prefix of the booster's attributes that hold the state of each `EarlyStopping`.
_ATTRIBUTE = "dask_gang_early_stopping_"
_FRACTIONS = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")


def resumable(callbacks: Sequence[Any], reporters: Sequence[Any]) -> list[Any]:
    """The callbacks that a fit runs in place of ``callbacks``, in the same order."""
    stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]
    wrapped = {one: ResumedStopping(one, index) for index, one in enumerate(stoppers)}
    arranged = [wrapped.get(callback, callback) for callback in callbacks]
    if reporters:
        arranged.insert(arranged.index(reporters[0]), _JudgeAhead(list(wrapped.values())))
    return [RoundSeeding(), *arranged, _HandOver(reporters)]


class _HandOver(TrainingCallback):  # type: ignore[misc]
    """Shows reporters the model that a fit returns. An earlier callback may have cut it short."""

    def __init__(self, reporters: Sequence[Any]) -> None:
        self._reporters = reporters

    def after_training(self, model: Any) -> Any:
        for reporter in self._reporters:
            reporter._end_fit(model)
        return model


class _JudgeAhead(TrainingCallback):  # type: ignore[misc]
    """Runs early stopping before a round's checkpoint is made, so that it has the new state.

    The fit still stops only when the stopper's own turn among the callbacks comes.
    """

    def __init__(self, stoppers: Sequence[ResumedStopping]) -> None:
        self._stoppers = stoppers

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        for stopper in self._stoppers:
            stopper.after_iteration(model, epoch, evals_log)
        return False


class RoundSeeding(TrainingCallback):  # type: ignore[misc]
    """Makes each round's samples depend on nothing but the seed and the number of the round."""

    def __init__(self) -> None:
        #: The user's own settings. They are put back after each round, for the checkpoint.
        self._own: dict[str, str] = {}

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        config = model.save_config()
        learner = json.loads(config)["learner"]
        booster = learner["gradient_booster"]
        trees = booster.get("gbtree", booster).get("tree_train_param", {})
        if booster["name"] == "gbtree" and all(float(trees[name]) == 1 for name in _FRACTIONS):
            return False
        if epoch:
            # A tree updater draws the seed of its column sampler once. This makes a new updater, as
            # the first round after a checkpoint has.
            model.load_config(config)
        self._own = {
            name: learner["generic_param"][name] for name in ("seed", "seed_per_iteration")
        }
        seed = int(self._own["seed"])
        # XGBoost seeds the thread's generator only when the seed changes, so it must differ from
        # the user's even in the first round. Its own seed_per_iteration starts anew in each fit.
        model.set_param(
            {"seed": seed_of_round(seed, model.num_boosted_rounds() + 1), "seed_per_iteration": 0}
        )
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self.after_training(model)
        return False

    def after_training(self, model: Any) -> Any:
        model.set_param(self._own)
        self._own = {}
        return model


class ResumedStopping(TrainingCallback):  # type: ignore[misc]
    """Runs an `EarlyStopping`, and keeps its best score and its count of rounds in the booster."""

    def __init__(self, stopper: EarlyStopping, index: int) -> None:
        self._stopper = stopper
        self._attribute = f"{_ATTRIBUTE}{index}"
        self._saved: dict[str, Any] | None = None
        self._judged = -1
        self._has_to_stop = False

    def before_training(self, model: Any) -> Any:
        self._saved = json.loads(model.attr(self._attribute) or "null")
        self._stopper.stopping_history = {}  # The same stopper may have been used in a failed fit.
        return self._stopper.before_training(model)

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if epoch == 0 and self._saved and self._saved["rounds_since"] >= self._stopper.rounds:
            return True  # The checkpoint is that of the last round.
        return bool(self._stopper.before_iteration(model, epoch, evals_log))

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        """Only the first call for a round counts, since `_JudgeAhead` may make one too."""
        if epoch != self._judged:
            if epoch == 0 and evals_log:
                self._restore(evals_log)
            self._judged = epoch
            self._has_to_stop = bool(self._stopper.after_iteration(model, epoch, evals_log))
            self._save(model, evals_log)
        return self._has_to_stop

    def after_training(self, model: Any) -> Any:
        model.set_attr(**{self._attribute: None})  # A finished model is no checkpoint.
        return self._stopper.after_training(model)

    def _watched(self, evals_log: Any) -> list[str]:
        data = self._stopper.data or list(evals_log)[-1]
        return [data, self._stopper.metric_name or list(evals_log.get(data, [""]))[-1]]

    def _restore(self, evals_log: Any) -> None:
        if self._saved and self._saved["watched"] == self._watched(evals_log):
            (data, metric), best = self._saved["watched"], self._saved["best"]
            self._stopper.stopping_history = {data: {metric: [best]}}
            self._stopper.best_scores = {data: {metric: [best]}}
            self._stopper.current_rounds = self._saved["rounds_since"]

    def _save(self, model: Any, evals_log: Any) -> None:
        data, metric = watched = self._watched(evals_log)
        # A subclass may have let the round pass unseen, as during a warm-up.
        if self._stopper.stopping_history:
            best = float(self._stopper.best_scores[data][metric][-1])
            state = {"watched": watched, "best": best, "rounds_since": self._stopper.current_rounds}
            model.set_attr(**{self._attribute: json.dumps(state)})
