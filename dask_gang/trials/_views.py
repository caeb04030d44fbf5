"""The data frame and the plot of a runner's results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dask_gang._reports import values
from dask_gang._reports.values import plain
from dask_gang._text import plural, printable
from dask_gang.trials._best import ranked
from dask_gang.trials._extras import require
from dask_gang.trials._states import ERROR, TERMINATED
from dask_gang.trials._trial import Settings, TrialState

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_COLOURS = {"best": "#d9480f", "finished": "#1c7ed6", "unfinished": "#2f9e44"}
_COLOURS |= {"stopped early": "#9aa3ad", "failed": "#862e9c"}


def dataframe(trials: Sequence[TrialState], all_steps: bool) -> DataFrame:
    pandas = require("pandas", "to_dataframe()")
    fixed = ["trial", "status", "step"] if all_steps else ["trial", "status", "steps", "error"]
    rows = []
    metrics: dict[object, None] = {}
    parameters: dict[str, None] = {}
    for trial in trials:
        results = list(enumerate(trial.results, 1))
        for step, result in results if all_steps else results[-1:] or [(0, {})]:
            used, result = _split(trial, result)
            config = {f"config/{key}": plain(value) for key, value in used.items()}
            parameters.update(dict.fromkeys(config))
            row = {
                f"result/{key}" if key in fixed or key in config else key: plain(value)
                for key, value in values.columns(result).items()
            }
            metrics.update(dict.fromkeys(row))
            own = (trial.id, trial.status.value, step, trial.error)
            rows.append({**row, **config, **dict(zip(fixed, own, strict=False))})
    columns = [*fixed[:3], *metrics, *parameters, *fixed[3:]]
    frame = pandas.DataFrame(rows, columns=list(dict.fromkeys(columns)))
    return frame if all_steps else frame.set_index("trial")


def _split(trial: TrialState, result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The configuration that a step ran with, which PBT records in its result, and the metrics."""
    recorded = result.get("config")
    if isinstance(recorded, dict) and recorded.keys() == trial.config.keys():
        return recorded, {key: value for key, value in result.items() if key != "config"}
    return trial.config, result


def plot(trials: Sequence[TrialState], settings: Settings, ax: Axes | None) -> Axes:
    collections = require("matplotlib.collections", "plot()")
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plot()")
        ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")[1]
    best = ranked(trials, 1)
    curves: dict[str, list[list[tuple[int, float]]]] = {kind: [] for kind in _COLOURS}
    for trial in trials:
        scores = enumerate(map(settings.score, list(trial.results)), 1)
        if curve := [(step, score) for step, score in scores if math.isfinite(score)]:
            curves["best" if trial in best else _kind(trial)].append(curve)
    for depth, (kind, group) in enumerate(curves.items()):
        if not group:
            continue
        is_best = kind == "best"
        label = f"{kind} ({len(group):,})"
        if is_best:
            label = f"best: trial {best[0].id}, {best[0].score:.4g}"
        style: dict[str, Any] = {
            "color": _COLOURS[kind],
            "alpha": 1 if is_best else max(0.15, min(0.8, 5 / math.sqrt(len(group)))),
            "zorder": 10 - depth,
        }
        width = 2.4 if is_best else 1.2
        ax.add_collection(collections.LineCollection(group, linewidth=width, label=label, **style))
        steps, ends = zip(*(curve[-1] for curve in group), strict=True)
        marker = "x" if kind == "failed" else "o"
        ax.scatter(steps, ends, s=30 if is_best else 14, marker=marker, **style)
    better = "lower" if settings.mode == "min" else "higher"
    ax.set_xlabel("step")
    ax.set_ylabel(f"{printable(settings.metric)} ({better} is better)", parse_math=False)
    ax.set_title(f"Learning curves of {plural(len(trials), 'trial')}", loc="left")
    ax.locator_params(axis="x", integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.autoscale_view()
    if any(curves.values()):
        legend = ax.legend(loc="upper right" if settings.mode == "min" else "lower right")
        legend.set_zorder(11)
        for handle in legend.get_lines():
            handle.set_alpha(1)
    return ax


def _kind(trial: TrialState) -> str:
    if trial.status is TERMINATED:
        return "finished" if trial.verdict == "done" else "stopped early"
    return "failed" if trial.status is ERROR else "unfinished"
