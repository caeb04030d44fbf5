"""Turns what each worker of a fit has measured on its own rows into the metrics of all rows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Literal

#: How to combine the workers' values into that of all rows. "unknown" means that it cannot be done.
Rule = Literal["mean", "root of mean", "sum", "unknown"]
#: A metric's name and rule, one worker's value of it, and the weight of that worker's rows.
Score = tuple[str, Rule, float, float]

#: The suffix of a metric that is only a mean of the workers' values.
WORKER_MEAN = "-worker-mean"


def as_scores(metrics: Mapping[str, float]) -> list[Score]:
    """Wrap metrics that already cover all rows. Only one worker may pass these to `combine`."""
    return [(name, "unknown", value, 1) for name, value in metrics.items()]


def combine(workers: Iterable[Iterable[Score]]) -> dict[str, float]:
    """The metrics of all rows. A worker without rows of an evaluation set has no score for it."""
    found: dict[tuple[str, Rule], list[tuple[float, float]]] = defaultdict(list)
    for scores in workers:
        for name, rule, value, weight in scores:
            found[name, rule].append((value, weight))
    metrics = {}
    for (name, rule), parts in found.items():
        # A worker whose rows have zero weight does not count, and its own value is 0 / 0.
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
