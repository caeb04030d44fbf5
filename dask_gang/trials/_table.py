"""The progress table, as text and as HTML. Its size does not grow with the number of trials."""

from __future__ import annotations

import reprlib
from collections import Counter
from dataclasses import dataclass
from html import escape
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any

from dask_gang._channel.payload import describe_error
from dask_gang._text import printable
from dask_gang.trials._states import ERROR, PAUSED, PENDING, RUNNING, SCHEDULED, TERMINATED
from dask_gang.trials._trial import Settings, Trial
from dask_gang.trials._views import ranked

_MOST_PARAMETERS = 5
_COLOURS = {
    TERMINATED: "#1c7ed6",
    ERROR: "#e03131",
    PAUSED: "#f59f00",
    RUNNING: "#2f9e44",
    SCHEDULED: "#15aabf",
    PENDING: "#adb5bd",
}
_RULE = "1px solid rgba(128,128,128,.3)"


@dataclass
class Table:
    title: str
    counts: dict[Any, int]
    #: Trials that the search has yet to give.
    to_come: int
    header: list[str]
    rows: list[tuple[Trial, list[str]]]
    best: Trial | None
    footer: str

    def text(self, width: int) -> list[str]:
        cells = [self.header, *(row for _, row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(size) if self._is_text(index) else cell.rjust(size)
                for index, (cell, size) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in cells
        ]
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        lines = [self.title, counts, *(lines if self.rows else []), self.footer]
        return [line if len(line) <= width else line[: width - 3] + "..." for line in lines if line]

    def html(self) -> str:
        bar = "".join(
            f'<div style="flex:{count};background:{_COLOURS[status]}"></div>'
            for status, count in self.counts.items()
        )
        counts = "".join(
            f'<span style="margin-right:14px;white-space:nowrap">{_dot(s)}{count:,} {s}</span> '
            for s, count in self.counts.items()
        )
        rows = "".join(self._html_row(row, trial) for trial, row in self.rows)
        return (
            '<div style="display:inline-block;min-width:26em;font-size:13px;line-height:1.4">'
            f'<div style="font-weight:600;font-size:14px">{escape(self.title)}</div>'
            '<div style="display:flex;height:8px;margin:6px 0;border-radius:4px;overflow:hidden;'
            f'background:rgba(128,128,128,.2)">{bar}<div style="flex:{self.to_come}"></div></div>'
            f"<div>{counts}</div>"
            '<table style="border-collapse:collapse;width:100%;margin:8px 0 4px;'
            'table-layout:auto;font-size:inherit;font-variant-numeric:tabular-nums">'
            f"<thead>{self._html_row(self.header, None)}</thead><tbody>{rows}</tbody></table>"
            f'<div style="opacity:.7">{escape(self.footer)}</div></div>'
        )

    def _html_row(self, row: list[str], trial: Trial | None) -> str:
        tag = "th" if trial is None else "td"
        cells = "".join(
            f'<{tag} style="padding:3px 10px;white-space:nowrap;border-bottom:{_RULE};'
            f'text-align:{"left" if self._is_text(index) else "right"}">'
            f"{_dot(cell) if trial is not None and index == 1 else ''}{escape(cell)}</{tag}>"
            for index, cell in enumerate(row)
        )
        is_best = trial is not None and trial is self.best
        style = ' style="font-weight:600;background:rgba(28,126,214,.12)"' if is_best else ""
        return f"<tr{style}>{cells}</tr>"

    def _is_text(self, column: int) -> bool:
        return column in (1, len(self.header) - 1)


def build(name: str, settings: Settings, trials: list[Trial], to_come: int, most: int) -> Table:
    """Show up to ``most`` trials: the best, those at work, a few that failed, the next best."""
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
    keys = _parameters(shown)
    rows = []
    for trial in shown:
        last = trial.results[-1:]
        score = (settings.flaw(last[0]) or _cell(settings.score(last[0]))) if last else ""
        values = [_cell(trial.config[key]) if key in trial.config else "" for key in keys]
        row = [str(trial.id), str(trial.status), str(len(trial.results)), score, *values]
        rows.append((trial, [*row, "best" if trial is best else _note(trial)]))
    ended = counts[TERMINATED] + counts[ERROR]
    title = f"{printable(name)}: {ended:,} of {len(trials) + to_come:,} trials ended"
    if best is not None:
        extreme = "lowest" if settings.mode == "min" else "highest"
        title += f", {extreme} {_cell(settings.metric)} {_cell(best.score)}"
    hidden = len(trials) - len(shown)
    return Table(
        title,
        {status: counts[status] for status in _COLOURS if counts[status]},
        to_come,
        ["trial", "status", "steps", _cell(settings.metric), *map(_cell, keys), ""],
        rows,
        best,
        f"and {hidden:,} more, which to_dataframe() has" if hidden else "",
    )


def _place(trial: Trial) -> tuple[int, float, int]:
    """Trials at work keep their rows at the top. Then come the others by rank."""
    if trial.status in (RUNNING, SCHEDULED):
        return 0, 0, trial.id
    if ranked([trial], 1):
        return 1, trial._settings.cost(trial.results[-1]), trial.id
    return 2, 0, trial.id


def _parameters(trials: list[Trial]) -> list[Any]:
    """The keys of the configurations to show: those whose values differ go first."""
    keys = dict.fromkeys(key for trial in trials for key in islice(trial.config, 50))
    return sorted(keys, key=lambda key: len({_cell(t.config.get(key)) for t in trials}) == 1)[
        :_MOST_PARAMETERS
    ]


def _note(trial: Trial) -> str:
    if trial.error is not None:
        return _clip(describe_error(trial.error), 48)
    if trial.status is SCHEDULED:
        return _clip(f"waits for {trial._shape}", 48)
    if trial.status is TERMINATED and trial._verdict != "done":
        return "stopped early"
    return f"failures: {trial.failures}" if trial.failures else ""


def _cell(value: Any) -> str:
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.4g}"
    return _clip(str(value) if isinstance(value, str | Integral) else reprlib.repr(value), 20)


def _clip(text: str, size: int) -> str:
    text = printable(text[: size + 1])
    return text if len(text) <= size else text[: size - 3] + "..."


def _dot(status: Any) -> str:
    return (
        '<span style="display:inline-block;width:8px;height:8px;margin-right:6px;'
        f'border-radius:50%;background:{_COLOURS[status]}"></span>'
    )
