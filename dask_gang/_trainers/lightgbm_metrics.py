"""How to combine each of LightGBM's metrics over workers, which evaluate only their own rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from dask_gang._reports.scores import Rule, Score

_MEANS_OF_ROWS = frozenset(
    {"l1", "l2", "quantile", "huber", "fair", "poisson", "mape", "gamma", "tweedie"}
    | {"binary_logloss", "binary_error", "multi_logloss", "multi_error"}
    | {"cross_entropy", "kullback_leibler"}
)


class Scorer:
    """Turns one booster's evaluation results into `Score`s, each with its rule and weight."""

    def __init__(self) -> None:
        self._built_in: int | None = None
        self._rules: dict[tuple[str, str | None], tuple[Rule, float]] = {}

    def scores(self, booster: Any, results: Iterable[Sequence[Any]]) -> list[Score]:
        scores, seen = [], Counter[str]()
        for data, metric, value, *_ in results:
            if self._built_in is None:
                self._built_in = len(booster.eval_train())
            # Each set's built-in metrics come first. A custom one may have the name of any of them.
            seen[data] += 1
            kind = metric.partition("@")[0] if seen[data] <= self._built_in else None
            if (data, kind) not in self._rules:
                sets = dict(zip(booster.name_valid_sets, booster.valid_sets, strict=True))
                self._rules[data, kind] = _rule(kind, sets.get(data, booster.train_set))
            rule, weight = self._rules[data, kind]
            scores.append((f"{data}-{metric}", rule, float(value), weight))
        return scores


def _rule(kind: str | None, dataset: Any) -> tuple[Rule, float]:
    import numpy as np

    rows, weights = dataset.num_data(), dataset.get_field("weight")
    weights = np.ones(rows) if weights is None else weights.astype(float)
    if kind in _MEANS_OF_ROWS:
        return "mean", float(weights.sum())
    if kind == "rmse":
        return "root of mean", float(weights.sum())
    if kind == "gamma_deviance":
        return "sum", float(weights.sum())
    if kind == "cross_entropy_lambda":  # This metric's weights are part of each row's loss.
        return "mean", float(rows)
    # These average over queries, each weighted by its rows' mean weight.
    if kind in ("ndcg", "map"):
        bounds = dataset.get_field("group")
        return "mean", float((np.add.reduceat(weights, bounds[:-1]) / np.diff(bounds)).sum())
    return "unknown", float(rows)
