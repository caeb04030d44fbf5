"""Builds the progress table, whose size does not grow with the number of trials."""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from itertools import chain, islice
from numbers import Integral, Real

from dask_gang._display.report import Column, Report, Share, Table
from dask_gang._text import clip, printable
from dask_gang._values.payload import describe_error
from dask_gang.trials._best import ranked
from dask_gang.trials._states import ERROR, PAUSED, PENDING, RUNNING, SCHEDULED, TERMINATED
from dask_gang.trials._trial import Settings, TrialState

#: The most lines that the report takes, and how many of those are not rows of trials.
FULL_HEIGHT, _OTHER_LINES = 18, 6
_MOST_PARAMETERS = 5
_COLOURS = {
    TERMINATED: "#1c7ed6",
    ERROR: "#e03131",
    PAUSED: "#f59f00",
    RUNNING: "#2f9e44",
    SCHEDULED: "#15aabf",
    PENDING: "#adb5bd",
}


def build(
    name: str, settings: Settings, trials: list[TrialState], to_come: int, height: int
) -> Report:
    """Show the best trial, those at work, a few that failed and the next best, as room allows.

    ``to_come`` counts the trials that the search has yet to give.
    """
    most = max(1, min(height, FULL_HEIGHT) - _OTHER_LINES)
    counts = Counter(trial.status for trial in trials)
    leaders = ranked(trials, most)
    best = leaders[0] if leaders else None
    candidates = chain(
        leaders[:1],
        (trial for trial in trials if trial.status is RUNNING),
        islice((trial for trial in trials if trial.status is SCHEDULED), 3),
        islice((trial for trial in trials if trial.status is ERROR), 3),
        leaders,
        trials[: 2 * most],
    )
    shown = sorted(islice(dict.fromkeys(candidates), most), key=_place)
    columns = [
        Column("trial", [str(trial.id) for trial in shown], "number"),
        Column("status", [str(t.status) for t in shown], dots=[_COLOURS[t.status] for t in shown]),
        Column("steps", [str(len(trial.results)) for trial in shown], "number"),
        Column(_cell(settings.metric), [_score(trial) for trial in shown], "number"),
        *_parameters(shown),
        Column("", ["best" if trial is best else _note(trial) for trial in shown]),
    ]
    hidden = len(trials) - len(shown)
    footer = f"and {hidden:,} more, which to_dataframe() has" if hidden else ""
    table = Table(columns, footer=footer, highlight=shown.index(best) if best else None)
    ended = counts[TERMINATED] + counts[ERROR]
    title = f"{printable(name)}: {ended:,} of {len(trials) + to_come:,} trials ended"
    if best is not None:
        extreme = "lowest" if settings.mode == "min" else "highest"
        title += f", {extreme} {_cell(settings.metric)} {_cell(best.score)}"
    shares = [Share(str(s), counts[s], colour) for s, colour in _COLOURS.items() if counts[s]]
    return Report(title, [table], shares, to_come)


def _place(trial: TrialState) -> tuple[int, float, int]:
    """A row's sort key: trials at work first and by id, then the others from best to worst."""
    if trial.status in (RUNNING, SCHEDULED):
        return 0, 0, trial.id
    if trial.status is not ERROR and not math.isnan(trial.score):
        return 1, trial.settings.cost(trial.results[-1]), trial.id
    return 2, 0, trial.id


def _parameters(trials: list[TrialState]) -> list[Column]:
    """Columns for a few keys of the configurations. Those whose values differ go first."""
    columns = []
    for key in dict.fromkeys(key for trial in trials for key in islice(trial.config, 50)):
        cells = [_cell(trial.config[key]) if key in trial.config else "" for trial in trials]
        columns.append(Column(_cell(key), cells, "number"))
    return sorted(columns, key=lambda column: len(set(column.cells)) == 1)[:_MOST_PARAMETERS]


def _score(trial: TrialState) -> str:
    if not trial.results:
        return ""
    return trial.settings.flaw(trial.results[-1]) or _cell(trial.score)


def _note(trial: TrialState) -> str:
    if trial.error is not None:
        return clip(describe_error(trial.error), 48)
    if trial.status is SCHEDULED:
        return clip(f"waits for {trial.shape}", 48)
    if not trial.is_feasible:
        return "infeasible"
    if trial.is_cut:
        return "out of time"
    if trial.status is TERMINATED and trial.verdict != "done":
        return "stopped early"
    return f"failures: {trial.failures}" if trial.failures else ""


def _cell(value: object) -> str:
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.4g}"
    return clip(str(value) if isinstance(value, str | Integral) else reprlib.repr(value), 20)
