"""Makes a fit of LightGBM that goes on from a checkpoint equal to an undisturbed one.

A booster holds neither the random generators nor what early stopping has seen. A callback that runs
after each round can neither seed the first round nor reach the early stopping, so `install` wraps
three of LightGBM's methods. They act only on fits that have a ``ReportCallback`` or start from its
checkpoint. This module imports LightGBM.
"""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from lightgbm.basic import Booster, _InnerPredictor
from lightgbm.callback import _EarlyStoppingCallback

from dask_gang._reports.scores import WORKER_MEAN
from dask_gang._trainers.seeds import seed_of_round

logger = logging.getLogger(__name__)

#: The name and value of each of LightGBM's results in one round.
Evaluation = list[tuple[str, float]]

#: A checkpoint's attribute with each round's `Evaluation`. Plain values load without this package.
_HISTORY = "dask_gang_history"
_SEEDS = ("feature_fraction_seed", "extra_seed", "bagging_seed", "drop_seed")
_ROWS = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
_COLUMNS = ("feature_fraction", "feature_fraction_bynode")


class ResumableFit:
    """The seeds and evaluation history of one booster's training.

    It must not refer to the booster, which is its key in the weak dictionary `_fits`.
    """

    def __init__(self, booster: Booster, done: int, history: Mapping[int, Evaluation]) -> None:
        self._start = self._done = done
        #: The first round that early stopping compares.
        self._first = done
        #: By LightGBM's number of the round, which starts at 0.
        self._history = {round: one for round, one in history.items() if round < done}
        # Only a model's text has the parameters with their defaults, and without aliases.
        self._params = Booster(model_str=booster.model_to_string(num_iteration=1)).params

    def seed_next_round(self, booster: Booster) -> None:
        """Make the round's samples depend on nothing but the seeds and the number of the round."""
        params, done = self._params, self._done
        self._done += 1
        every = int(booster.params.get("bagging_freq", params["bagging_freq"]))
        has_bags = every > 0 and any(params[name] < 1 for name in _ROWS)
        is_dart = params["boosting"] == "dart"
        if is_dart or params["data_sample_strategy"] == "goss":
            # New parameters in mid-fit would wipe DART's sum of weights, and free GOSS's rows.
            if done != self._start or not self._history:
                return
        elif not (has_bags or params["extra_trees"] or any(params[name] < 1 for name in _COLUMNS)):
            return
        if is_dart:
            logger.warning(
                "LightGBM's DART cannot drop the trees of a checkpoint, so those of the first "
                "%d rounds keep their weights. The fit will differ from an undisturbed one.",
                done,
            )
        seeds = {name: seed_of_round(params[name], done) for name in _SEEDS}
        if has_bags:
            # LightGBM takes a new seed for its bags only together with a new frequency.
            booster.reset_parameter({"bagging_freq": every + 1})
            seeds["bagging_freq"] = every
            if not is_dart:
                seeds["bagging_seed"] = seed_of_round(params["bagging_seed"], done // every)
        booster.reset_parameter(seeds)

    def note(self, round: int, results: Sequence[Any]) -> None:
        self._history[round] = [(f"{data}-{name}", float(v)) for data, name, v, *_ in results]

    def settle(self, metrics: Mapping[str, float]) -> None:
        """Take the latest round's values from its report, so that all workers stop together."""
        _settle(self._history, metrics)

    def checkpoint(self, booster: Booster) -> Booster:
        # A pickle of the live booster would keep the addresses of its peers.
        checkpoint = Booster(model_str=booster.model_to_string(num_iteration=-1))
        vars(checkpoint)[_HISTORY] = dict(self._history)
        return checkpoint

    def rounds_to_judge(self, env: Any) -> list[Any]:
        """The ``env`` of each round for early stopping to see: at first, earlier rounds too."""
        results, history = env.evaluation_result_list, self._history
        if not results or env.iteration not in history:
            return [env]
        if env.iteration == env.begin_iteration:
            # Rounds that were evaluated in another way cannot be compared with these.
            names = list(dict(history[env.iteration]))
            self._first = env.iteration
            while list(dict(history.get(self._first - 1, ()))) == names:
                self._first -= 1
        start = self._first if env.iteration == env.begin_iteration else env.iteration
        return [
            dataclasses.replace(
                env,
                iteration=round,
                begin_iteration=self._first,
                evaluation_result_list=[
                    _with_value(result, value)
                    for result, (_, value) in zip(results, history[round], strict=True)
                ],
            )
            for round in range(start, env.iteration + 1)
        ]


_fits: WeakKeyDictionary[Booster, ResumableFit] = WeakKeyDictionary()


def fit_of(booster: Booster, done: int) -> ResumableFit:
    """The booster's `ResumableFit`. A new one starts after ``done`` rounds, without a history."""
    if booster not in _fits:
        _fits[booster] = ResumableFit(booster, done, {})
    return _fits[booster]


def settle_checkpoint(checkpoint: Booster, metrics: Mapping[str, float]) -> None:
    """Put the metrics over all workers into a checkpoint, which a worker made without them."""
    _settle(getattr(checkpoint, _HISTORY), metrics)


def _settle(history: dict[int, Evaluation], metrics: Mapping[str, float]) -> None:
    round = next(reversed(history))
    count = Counter(name for name, _ in history[round])  # A report has one value of each name.
    history[round] = [
        (name, own if count[name] > 1 else metrics.get(name, metrics.get(name + WORKER_MEAN, own)))
        for name, own in history[round]
    ]


def _with_value(result: Any, value: float) -> Any:
    fields = (*result[:2], value, result[3])
    # Results are a class from 4.7 on.
    return fields if type(result) is tuple else type(result)(*fields)


def install() -> None:
    from_booster, update = _InnerPredictor.from_booster, Booster.update
    judge = _EarlyStoppingCallback.__call__

    def keeping_history(booster: Booster, pred_parameter: dict[str, Any]) -> Any:
        predictor = from_booster(booster, pred_parameter)  # A fit keeps only this of init_model.
        vars(predictor)[_HISTORY] = getattr(booster, _HISTORY, None)
        return predictor

    @wraps(update)
    def seeded_update(self: Booster, *args: Any, **kwargs: Any) -> Any:
        if self not in _fits:
            start = getattr(getattr(self, "train_set", None), "_predictor", None)
            if (history := getattr(start, _HISTORY, None)) is None:
                return update(self, *args, **kwargs)
            _fits[self] = ResumableFit(self, self.current_iteration(), history)
            # With a custom objective, the first update would else set parameters once more, which
            # draws a sample of the columns.
            self._Booster__set_objective_to_none = self.params.get("objective") == "none"
        _fits[self].seed_next_round(self)
        return update(self, *args, **kwargs)

    def judging_all_rounds(self: Any, env: Any) -> None:
        fit = _fits.get(env.model)
        for one in [env] if fit is None else fit.rounds_to_judge(env):
            judge(self, one)

    _InnerPredictor.from_booster = staticmethod(keeping_history)
    Booster.update = seeded_update
    _EarlyStoppingCallback.__call__ = judging_all_rounds
