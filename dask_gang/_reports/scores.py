"""Turns what each worker of a fit has measured on its own rows into the metrics of all rows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Literal

#: How the values of the workers give that of all rows. With "unknown" they do not.
Rule = Literal["mean", "root of mean", "sum", "unknown"]
#: A metric's name and rule, one worker's value of it, and the weight of that worker's rows.
Score = tuple[str, Rule, float, float]

#: It ends the name of a metric that is only a mean of the workers' values.
WORKER_MEAN = "-worker-mean"


def as_scores(metrics: Mapping[str, float]) -> list[Score]:
    """For metrics that are final already, which only one worker must give to `combine`."""
    return [(name, "unknown", value, 1) for name, value in metrics.items()]


def combine(workers: Iterable[Iterable[Score]]) -> dict[str, float]:
    """A worker that has no rows of an evaluation set has no score for it."""
    found: dict[tuple[str, Rule], list[tuple[float, float]]] = defaultdict(list)
    for scores in workers:
        for name, rule, value, weight in scores:
            found[name, rule].append((value, weight))
    metrics = {}
    for (name, rule), parts in found.items():
        # Rows that weigh nothing have no part in a metric, and their own is 0 / 0.
        parts = [part for part in parts if part[1] != 0] or parts[:1]
        if len(parts) == 1:
            metrics[name] = parts[0][0]
        elif rule == "unknown":
            metrics[name + WORKER_MEAN] = fmean(value for value, _ in parts)
        elif rule == "sum":
            metrics[name] = sum(value for value, _ in parts)
        elif rule == "mean":
            metrics[name] = _mean(parts)
        else:
            metrics[name] = math.sqrt(_mean([(value * value, weight) for value, weight in parts]))
    return metrics


def _mean(parts: list[tuple[float, float]]) -> float:
    return sum(value * weight for value, weight in parts) / sum(weight for _, weight in parts)
