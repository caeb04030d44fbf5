"""What `status` and `timeline` return, and what their tables and pictures say."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

from dask.utils import format_bytes

from dask_gang._display.report import Column, Report, Table
from dask_gang._errors import StalledError
from dask_gang._reports.view import cell
from dask_gang._text import age, amounts, clip, clip_name, clock, plural, printable, quoted
from dask_gang._views import chart
from dask_gang._views.columns import name_column, sentence_column, short_owner
from dask_gang._views.entries import (
    AccountEntry,
    DrainingWorker,
    LeaseEntry,
    PoolEntry,
    ProcessEntry,
    RunEntry,
    TreeEntry,
    UnplacedEntry,
)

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


@dataclass(frozen=True)
class Span:
    """A stretch of time that one lease spent on some workers. Times are Unix times."""

    id: str
    name: str | None
    kind: str
    #: "held", or "draining" from the lease's end until its code had stopped.
    state: str
    #: Their addresses.
    workers: tuple[str, ...]
    start: float
    #: None while it lasts.
    end: float | None
    #: Seconds from the request to the grant.
    waited: float
    #: The id of the enclosing gang.
    gang: str | None
    #: Counts the outermost leases in the order of their grants. It picks the colour.
    number: int
    #: Why the lease was taken away, or the error that has ended its work.
    error: str | None
    owner: str | None = None
    #: "released", "ended by an error", "preempted" or "lost". None while it lasts. A job's last
    #: attempt is "done", "failed" or "cancelled", and others "retried", "preempted" or "grown".
    outcome: str | None = None
    #: The member with whose loss it was lost, if that was the cause.
    lost_worker: str | None = None
    #: Its share, priority and account, and whether it is preemptible, in words.
    terms: str = ""
    #: Whether it had only a share of each worker.
    shared: bool = False
    #: The id of the job in whose gang or process it was asked for.
    job: str | None = None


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
    """The first ``most`` rows of each table. An id may have its bar's colour, and a ``link``."""

    def worker(address: str) -> str:
        return clip_name(status.workers.get(address, address), 40)

    def ids(ids: list[str]) -> Column:
        dots = [colours.get(id, "#8884") for id in ids] if colours else ()
        return Column(
            "ID",
            [printable(id) for id in ids],
            "id",
            dots,
            [link(id) for id in ids] if link else (),
        )

    def leases(entries: list[LeaseEntry], verb: str, remark: str) -> list[Column]:
        priorities = [e.priority if e.state == "waiting" or e.preemptible else 0 for e in entries]
        accounts = [clip(e.account or "", 40) if status.accounts else "" for e in entries]
        return [
            Column("#", [str(e.position or "") for e in entries], "number"),
            ids([e.id for e in entries]),
            name_column("NAME", [e.name or "" for e in entries]),
            Column(verb, [_names(e, status.workers) for e in entries], "list"),
            Column("USES", [clip(amounts(e.uses or {}), 60) for e in entries], "list"),
            Column("FOR", [age(e.age) for e in entries], "number"),
            Column(
                "IDLE", [age(e.idle) if e.idle and e.idle >= 1 else "" for e in entries], "number"
            ),
            Column("STARTS IN", [_unless_none(e.expected_start) for e in entries], "number"),
            Column("PRIORITY", [f"{p:g}" if p else "" for p in priorities], "number"),
            Column("ACCOUNT", accounts, "name"),
            Column("OWNER", [short_owner(e.owner) for e in entries], "minor"),
            sentence_column(remark, [_remark(e) for e in entries]),
        ]

    draining, pools = status.draining[:most], status.pools[:most]
    dots = [chart.LOST if d.state == "quarantined" else chart.DRAINING for d in draining]
    draining_columns = [
        Column("WORKER", [worker(d.worker) for d in draining]),
        Column("STATE", [d.state for d in draining], dots=dots),
        Column("FOR", [age(d.age) for d in draining], "number"),
        ids([d.lease for d in draining]),
        sentence_column("REASON", [d.reason for d in draining]),
    ]
    parked = sorted(status.parked.items(), key=lambda item: -item[1])[:most]
    parked_columns = [
        Column("WORKER", [worker(address) for address, _ in parked]),
        Column("PARKED", [f"{count:,}" for _, count in parked], "number"),
    ]
    trees = status.trees[:most]
    tree_columns = [
        name_column("NAME", [t.name for t in trees]),
        Column("WORKER", [worker(t.worker) for t in trees]),
        Column("FOR", [age(t.age) for t in trees], "number"),
        Column("FINISHED", [f"{t.finished:,}" for t in trees], "number"),
        Column("RUNNING", [f"{t.running:,}" for t in trees], "number"),
        Column("WAITING", [f"{t.waiting:,}" for t in trees], "number"),
        Column("NOTE", ["its worker retires after it" * t.retiring for t in trees], "sentence"),
    ]
    actors = [str(len(p.actors)) + ("" if p.size is None else f" of {p.size}") for p in pools]
    pool_columns = [
        name_column("NAME", [p.name for p in pools]),
        Column("ACTORS", actors, "number"),
        Column("IN FLIGHT", [f"{p.in_flight:,}" for p in pools], "number"),
        Column("BACKLOG", [f"{p.backlog:,}" for p in pools], "number"),
        Column("OWNER", [short_owner(p.owner) for p in pools], "minor"),
        sentence_column("REASON", [p.reason or "" for p in pools]),
    ]
    unfit = list(status.unfit.items())[:most]
    unfit_columns = [
        Column("WORKER", [worker(address) for address, _ in unfit]),
        Column("REASON", [clip(problem, 1000) for _, problem in unfit], "sentence"),
    ]
    runs = [run for run in status.runs if run.reports][:most]
    run_columns = [
        ids([r.id for r in runs]),
        name_column("NAME", [r.name or "" for r in runs]),
        Column("ATTEMPT", [str(r.attempt or "") for r in runs], "number"),
        Column("REPORTS", [f"{r.reports:,}" for r in runs], "number"),
        Column("REPORTED", [_ago(r.age) for r in runs], "number"),
        Column("CHECKPOINT", [_ago(r.checkpoint_age) for r in runs], "number"),
        Column("METRICS", [metrics_text(r.metrics) for r in runs], "sentence"),
    ]
    charged = sorted(status.accounts, key=lambda account: account.usage / account.weight)[:most]
    account_columns = [
        name_column("ACCOUNT", [a.name or "(locks)" for a in charged]),
        Column("WEIGHT", [f"{a.weight:g}" for a in charged], "number"),
        Column("USAGE", [age(a.usage) for a in charged], "number"),
        Column("HOLDS", [f"{a.holds:g}" for a in charged], "number"),
        Column("WAITERS", [f"{a.waiters:,}" for a in charged], "number"),
    ]
    processes = status.processes[:most]
    process_columns = [
        Column("WORKER", [worker(p.worker) for p in processes]),
        Column("PID", [str(p.pid) for p in processes], "number"),
        Column("MEMORY", [format_bytes(p.memory) for p in processes], "number"),
        sentence_column("RUNS", [p.label for p in processes]),
    ]
    unplaced = status.unplaced[:most]
    unplaced_columns = [
        name_column("FIRST", [u.name for u in unplaced]),
        Column("TASKS", [f"{u.count:,}" for u in unplaced], "number"),
        Column("FOR", [age(u.age) for u in unplaced], "number"),
        Column("OWNER", [short_owner(u.owner) for u in unplaced], "minor"),
        sentence_column("REASON", [u.reason for u in unplaced]),
    ]
    holders = [e for e in status.holders if e.kind != "driver"][:most]
    drivers = [e for e in status.holders if e.kind == "driver"][:most]
    driving = status.totals.get("drivers", 0)
    tables = []
    for title, total, columns in [
        ("Holders", status.totals["holders"] - driving, leases(holders, "HOLDS", "NOTE")),
        ("Drivers", driving, leases(drivers, "RUNS ON", "NOTE")),
        ("Waiters", status.totals["waiters"], leases(status.waiters[:most], "WANTS", "REASON")),
        ("Tasks without a worker", len(status.unplaced), unplaced_columns),
        ("Runs", sum(bool(r.reports) for r in status.runs), run_columns),
        ("Accounts", len(status.accounts), account_columns),
        ("Draining workers", len(status.draining), draining_columns),
        ("Unfit workers", len(status.unfit), unfit_columns),
        ("Trees", len(status.trees), tree_columns),
        ("Parked tasks", len(status.parked), parked_columns),
        ("Pools", len(status.pools), pool_columns),
        ("Processes", len(status.processes), process_columns),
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


def _names(entry: LeaseEntry, workers: Mapping[str, str]) -> str:
    """What an entry holds or asks for. Workers go by their names, not their addresses."""
    if not entry.names:
        return "room for a driver" if entry.kind == "driver" else plural(entry.count, "worker")
    first, count = entry.names[:4], len(entry.names)
    if count > 1 and all(name in workers for name in first):
        text = "workers " + ", ".join(clip_name(workers[name], 40) for name in first)
    else:
        text = ", ".join(
            f"worker {clip_name(workers[name], 40)}"
            if name in workers
            else clip_name(quoted(name), 40)
            for name in first
        )
    if count > 4:
        text += f" and {count - 4:,} more"
    return f"{entry.count} of {text}" if entry.state == "waiting" and entry.count < count else text


def _remark(entry: LeaseEntry) -> str:
    if entry.state in ("draining", "quarantined"):
        return f"has ended, but is {entry.state}: see the draining workers"
    terms = "preemptible" if entry.preemptible and not entry.preempted else ""
    kind = "a distributed.MultiLock" if entry.kind == "stock" else ""
    return "; ".join(
        filter(None, [entry.reason, kind, terms, entry.gang and f"inside {entry.gang}"])
    )


def _unless_none(seconds: float | None) -> str:
    return "" if seconds is None else age(seconds)


def _ago(seconds: float | None) -> str:
    return "" if seconds is None else f"{age(seconds)} ago"


def metrics_text(metrics: Mapping[str, object]) -> str:
    return ", ".join(f"{clip(key, 40)}={cell(value)}" for key, value in metrics.items())


def trouble(outcome: str | None, error: str | None) -> str:
    """The key in `chart.TROUBLES` for the end of a job or attempt, or "" if it has none."""
    # The scheduler puts the class first for its own errors, and the rank for those of users' code.
    if (error or "").startswith(f"{StalledError.__name__}: "):
        return "stalled"
    return outcome if outcome in ("failed", "cancelled") else ""


def span_colour(span: Span) -> str:
    if wrong := trouble(span.outcome, span.error):
        return chart.TROUBLES[wrong][0]
    return chart.DRIVER if span.kind == "driver" else chart.colour(span.number)


def timeline_chart(timeline: Timeline, zone: tzinfo | None = None) -> chart.Chart:
    """With a ``zone``, the axis goes by the clock."""
    seconds = timeline.end - timeline.start

    def places(start: float, end: float | None) -> tuple[float, float]:
        left, right = start - timeline.start, (end or timeline.end) - timeline.start
        return max(left / seconds, 0), min(right / seconds, 1)

    def bar(span: Span) -> chart.Bar:
        end = timeline.end if span.end is None else span.end
        label = clip_name(span.name or ("MultiLock" if span.kind == "stock" else span.id), 60)
        tooltip = clip(span.id, 60)
        tooltip = f"{clip(span.name, 1000)} ({tooltip})" if span.name else tooltip
        is_driver, wrong = span.kind == "driver", trouble(span.outcome, span.error)
        had = (
            "ran as a driver"
            if is_driver
            else f"{span.state} {plural(len(span.workers), 'worker')}"
        )
        tooltip += f": {had}"
        tooltip += f" for {age(end - span.start)}{' so far' if span.end is None else ''}"
        if span.waited >= 0.05:
            tooltip += f", after a wait of {age(span.waited)}"
        tooltip += f", from {clock(span.start, zone)}"
        if span.error:
            tooltip += f". {(span.outcome or 'lost').capitalize()}: {clip(span.error, 200)}"
        elif wrong:
            tooltip += f". {wrong.capitalize()}"
        # A job that has gone wrong gets a whole bar, even inside a gang.
        is_inner = span.state == "held" and span.gang is not None and not wrong
        kind = "driver" if is_driver else "inner" if is_inner else span.state
        marked = (
            (span.lost_worker,)
            if span.lost_worker
            else span.workers
            if span.error and span.outcome != "grown" and not wrong
            else ()
        )
        colour, key = span_colour(span), clip(span.id, 100)
        label = f"{wrong}: {label}" if wrong else label
        left, right = places(span.start, span.end)
        sharer = span.number if span.shared else None
        return chart.Bar(
            kind, span.workers, left, right, label, tooltip, colour, marked, key, sharer, wrong
        )

    gaps = [chart.Gap(name, *places(left, back)) for name, left, back in timeline.absences]
    origin = None if zone is None else (timeline.start, zone)
    bars = [bar(span) for span in timeline.spans if span.workers]
    return chart.Chart(bars, timeline.workers, seconds, timeline.queue, gaps, origin)


def _terminal_width() -> int:
    return shutil.get_terminal_size((100, 24)).columns
