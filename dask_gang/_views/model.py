"""What `status` and `timeline` return. `status_columns` and `bars` word their rows and bars."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

from dask_gang._display.report import Report, Table
from dask_gang._text import plural
from dask_gang._views import chart
from dask_gang._views.bars import bar_of
from dask_gang._views.entries import (
    AccountEntry,
    DrainingWorker,
    LeaseEntry,
    PoolEntry,
    ProcessEntry,
    RunEntry,
    Span,
    TreeEntry,
    UnplacedEntry,
)
from dask_gang._views.status_columns import StatusColumns

#: How many rows of a table are shown, unless the reader asks for another number.
ROWS = 100


@dataclass(frozen=True, repr=False)
class Status:
    """What `status` returns. It prints as tables, and shows as HTML in Jupyter.

    Attributes
    ----------
    holders, waiters
        Each entry has ``id``, ``name``, ``kind``, ``state``, ``owner``, ``names``, ``age`` and
        ``reason``. The waiters are in the order in which they are served.
    draining
        The workers that still run code of an ended lease, quarantined ones included.
    parked
        How many tasks are parked on each worker that has any.
    pools
        The open pools.
    workers
        The name of each worker, by address.
    totals
        How many ``"holders"`` and ``"waiters"`` there are, and how many of the holders are
        ``"drivers"``, if any are.
    unfit
        What is wrong with each worker that could not set the plugin up, by address.
    accounts
        With fair order, each account's ``name``, ``weight``, ``usage``, ``holds`` and ``waiters``.
    trees
        The tasks that have children, each with ``name``, ``worker``, ``age`` and how many of its
        descendants are ``finished``, ``running`` and ``waiting``.
    runs
        The runs that have reported, each with ``id``, ``name``, ``attempt``, its latest
        ``metrics``, their ``age``, ``checkpoint_age`` and ``late_rank``.
    processes
        The workers' child processes, each with ``worker``, ``label``, ``pid`` and ``memory``.
    unplaced
        The Dask tasks for which there is no worker, such as items of `schedule` and children
        with ``workers``. Each entry has the ``count`` of those with one ``reason``, and the
        ``name``, ``owner`` and ``age`` of the oldest.
    page
        The address of the live page, if the scheduler serves one.

    Notes
    -----
    The printed tables stop at 100 rows and shorten long names, but the attributes are complete.

    A holder or waiter also has its ``token`` and the enclosing ``gang``, and a waiter its
    ``position``. A gang has ``uses``, ``account``, ``preemptible`` and ``preempted``, and in
    seconds ``idle``, ``time_limit`` and ``expected_start``. A job is one gang under the job's id,
    and an earlier attempt whose ranks have not stopped is listed apart, with its number after that
    id. An entry of the kind ``driver`` names the worker of its process, but does not hold it.

    A draining entry has ``worker``, ``lease``, ``age``, ``reason``, and a ``state`` of
    ``draining``, ``copying its data``, ``restarting`` or ``quarantined``. A pool has its
    ``actors``, the items ``in_flight``, its ``backlog`` and a ``reason``. A run also has its number
    of ``reports`` and a ``reason``. The counts of a tree are up to 0.2 s old.

    ``expected_start`` assumes that the waiters go in order and that everybody uses up their limit,
    so most gangs start sooner. It is None for all but the first 100 waiters, or fewer on more than
    100 workers. No later request moves it for a first waiter whose workers are kept. A higher
    priority, a change of fair order, a lost or draining worker, the notice of a gang that has
    borrowed the workers, and Dask's tasks that a share waits for still can.
    """

    holders: list[LeaseEntry]
    waiters: list[LeaseEntry]
    draining: list[DrainingWorker]
    parked: dict[str, int]
    pools: list[PoolEntry]
    workers: dict[str, str]
    totals: dict[str, int]
    unfit: dict[str, str] = field(default_factory=dict)
    runs: list[RunEntry] = field(default_factory=list)
    trees: list[TreeEntry] = field(default_factory=list)
    accounts: list[AccountEntry] = field(default_factory=list)
    processes: list[ProcessEntry] = field(default_factory=list)
    page: str | None = None
    unplaced: list[UnplacedEntry] = field(default_factory=list)

    def __repr__(self) -> str:
        return status_report(self, ROWS).text(_terminal_width())

    def _repr_html_(self) -> str:
        return status_report(self, ROWS).html()


@dataclass(frozen=True, repr=False)
class Timeline:
    """What `timeline` returns: a picture in Jupyter, and a drawing in characters when printed.

    Attributes
    ----------
    spans
        The bars in order of their start, each with ``id``, ``name``, ``kind``, ``state``,
        ``workers``, ``start``, ``end`` (None while it lasts), ``waited``, ``owner`` and
        ``outcome``.
    workers
        The name of each worker, by address, with those that have left but still have a bar.
    start, end
        The ends of the time axis, as Unix times.
    queue
        How many requests waited for workers, in equal steps from start to end.
    absences
        For each time that a worker was gone: its name, when it left, and when it was back or None.
    omitted
        How many older spans the scheduler has, but has left out.

    Notes
    -----
    A bar is a gang, or a lock on workers' addresses such as XGBoost takes, and a dark strip is a
    sub-lease. Gangs that share a worker lie side by side, and a thin line on top of a row is a
    driver. A job's bar is dark red if it has failed or stalled, and grey if it was cancelled. A red
    end marks a lost lease or failed work, only on the worker whose death was the cause if there is
    one. Pale red is a worker that was gone, and amber one that was draining.

    A span's ``job`` is the id of the job in whose gang or process it was asked for, and its
    ``error`` is the text of what ended it. The ``outcome`` of a job's last attempt is ``done``,
    ``failed`` or ``cancelled``, and that of an earlier one ``retried``, ``preempted`` or ``grown``.
    Any other lease is ``released``, ``ended by an error``, ``preempted`` or ``lost``.

    The history starts when the plugin is registered, and has no locks on other names. A plain
    XGBoost fit outside any gang gets the name "XGBoost training", and its owner, once it has
    started.
    """

    spans: list[Span]
    workers: dict[str, str]
    start: float
    end: float
    queue: tuple[int, ...]
    absences: tuple[tuple[str, float, float | None], ...] = ()
    omitted: int = 0

    def to_svg(self) -> str:
        """Return the picture as an SVG document."""
        return timeline_chart(self).svg(standalone=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an SVG file."""
        file = Path(path)
        if file.suffix.lower() != ".svg":
            raise ValueError(f"a timeline is saved as SVG, so the path must end in .svg: {path!r}")
        file.write_text(self.to_svg() + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return timeline_chart(self).text(_terminal_width())

    def _repr_html_(self) -> str:
        return timeline_chart(self).svg(standalone=False)

    def _repr_svg_(self) -> str:
        return self.to_svg()


def status_report(
    status: Status,
    most: int | None,
    colours: Mapping[str, str] = {},
    link: Callable[[str], str] | None = None,
) -> Report:
    """Build the tables, with at most ``most`` rows each.

    In HTML, an id gets a dot of its colour in ``colours``, and links to ``link(id)``.
    """
    of = StatusColumns(status.workers, bool(status.accounts), colours, link)
    holders = [entry for entry in status.holders if entry.kind != "driver"]
    drivers = [entry for entry in status.holders if entry.kind == "driver"]
    driving = status.totals.get("drivers", 0)
    runs = [run for run in status.runs if run.reports]
    accounts = sorted(status.accounts, key=lambda account: account.usage / account.weight)
    parked = sorted(status.parked.items(), key=lambda item: -item[1])
    tables = []
    for title, total, columns in [
        ("Holders", status.totals["holders"] - driving, of.leases(holders[:most], "HOLDS", "NOTE")),
        ("Drivers", driving, of.leases(drivers[:most], "RUNS ON", "NOTE")),
        ("Waiters", status.totals["waiters"], of.leases(status.waiters[:most], "WANTS", "REASON")),
        ("Tasks without a worker", len(status.unplaced), of.unplaced(status.unplaced[:most])),
        ("Runs", len(runs), of.runs(runs[:most])),
        ("Accounts", len(accounts), of.accounts(accounts[:most])),
        ("Draining workers", len(status.draining), of.draining(status.draining[:most])),
        ("Unfit workers", len(status.unfit), of.unfit(list(status.unfit.items())[:most])),
        ("Trees", len(status.trees), of.trees(status.trees[:most])),
        ("Parked tasks", len(parked), of.parked(parked[:most])),
        ("Pools", len(status.pools), of.pools(status.pools[:most])),
        ("Processes", len(status.processes), of.processes(status.processes[:most])),
    ]:
        if total:
            hidden = total - len(columns[0].cells)
            tables.append(Table(columns, title, total, f"({hidden:,} not shown)" if hidden else ""))
    return Report(summary(status), tables, page=status.page)


def summary(status: Status) -> str:
    drivers = status.totals.get("drivers", 0)
    parts = [
        plural(len(status.workers), "worker"),
        plural(status.totals["holders"] - drivers, "holder"),
        plural(status.totals["waiters"], "waiter"),
    ]
    if drivers:
        parts.append(plural(drivers, "driver"))
    is_quarantined = {row.worker: row.state == "quarantined" for row in status.draining}
    if draining := len(is_quarantined) - sum(is_quarantined.values()):
        parts.append(f"{draining} draining")
    if quarantined := sum(is_quarantined.values()):
        parts.append(f"{quarantined} quarantined")
    if status.unfit:
        parts.append(f"{len(status.unfit)} unfit")
    if status.unplaced:
        parts.append(f"{plural(sum(u.count for u in status.unplaced), 'task')} without a worker")
    if status.parked:
        parts.append(plural(sum(status.parked.values()), "parked task"))
    if status.pools:
        parts.append(plural(len(status.pools), "pool"))
    return ", ".join(parts)


def timeline_chart(timeline: Timeline, zone: tzinfo | None = None) -> chart.Chart:
    """Build the chart of a timeline. With a ``zone``, its axis shows the time of day."""
    seconds = timeline.end - timeline.start

    def places(start: float, end: float | None) -> tuple[float, float]:
        left, right = start - timeline.start, (end or timeline.end) - timeline.start
        return max(left / seconds, 0), min(right / seconds, 1)

    gaps = [chart.Gap(name, *places(left, back)) for name, left, back in timeline.absences]
    origin = None if zone is None else (timeline.start, zone)
    spans = (span for span in timeline.spans if span.workers)
    bars = [bar_of(span, *places(span.start, span.end), timeline.end, zone) for span in spans]
    return chart.Chart(bars, timeline.workers, seconds, timeline.queue, gaps, origin)


def _terminal_width() -> int:
    return shutil.get_terminal_size((100, 24)).columns
