"""The columns of each table of a `Status`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dask.utils import format_bytes

from dask_gang._display.report import Column
from dask_gang._reports.view import cell
from dask_gang._text import age, amounts, clip, clip_name, plural, printable, quoted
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


@dataclass(frozen=True)
class StatusColumns:
    """Each public method takes the rows of one table, and returns that table's columns."""

    #: The name of each worker, by address.
    workers: Mapping[str, str]
    shows_accounts: bool
    #: In HTML, the colour of the dot before each id, and what gives the address that it links to.
    colours: Mapping[str, str]
    link: Callable[[str], str] | None

    def leases(self, entries: Sequence[LeaseEntry], verb: str, remark: str) -> list[Column]:
        """``verb`` is the title of the column of names, and ``remark`` that of the last one."""
        priorities = [e.priority if e.state == "waiting" or e.preemptible else 0 for e in entries]
        accounts = [clip(e.account or "", 40) if self.shows_accounts else "" for e in entries]
        return [
            Column("#", [str(e.position or "") for e in entries], "number"),
            self._ids([e.id for e in entries]),
            name_column("NAME", [e.name or "" for e in entries]),
            Column(verb, [_names(e, self.workers) for e in entries], "list"),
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

    def unplaced(self, unplaced: Sequence[UnplacedEntry]) -> list[Column]:
        return [
            name_column("FIRST", [u.name for u in unplaced]),
            Column("TASKS", [f"{u.count:,}" for u in unplaced], "number"),
            Column("FOR", [age(u.age) for u in unplaced], "number"),
            Column("OWNER", [short_owner(u.owner) for u in unplaced], "minor"),
            sentence_column("REASON", [u.reason for u in unplaced]),
        ]

    def runs(self, runs: Sequence[RunEntry]) -> list[Column]:
        return [
            self._ids([r.id for r in runs]),
            name_column("NAME", [r.name or "" for r in runs]),
            Column("ATTEMPT", [str(r.attempt or "") for r in runs], "number"),
            Column("REPORTS", [f"{r.reports:,}" for r in runs], "number"),
            Column("REPORTED", [_ago(r.age) for r in runs], "number"),
            Column("CHECKPOINT", [_ago(r.checkpoint_age) for r in runs], "number"),
            Column("METRICS", [metrics_text(r.metrics) for r in runs], "sentence"),
        ]

    def accounts(self, charged: Sequence[AccountEntry]) -> list[Column]:
        return [
            name_column("ACCOUNT", [a.name or "(locks)" for a in charged]),
            Column("WEIGHT", [f"{a.weight:g}" for a in charged], "number"),
            Column("USAGE", [age(a.usage) for a in charged], "number"),
            Column("HOLDS", [f"{a.holds:g}" for a in charged], "number"),
            Column("WAITERS", [f"{a.waiters:,}" for a in charged], "number"),
        ]

    def draining(self, draining: Sequence[DrainingWorker]) -> list[Column]:
        dots = [chart.LOST if d.state == "quarantined" else chart.DRAINING for d in draining]
        return [
            Column("WORKER", [self._worker(d.worker) for d in draining]),
            Column("STATE", [d.state for d in draining], dots=dots),
            Column("FOR", [age(d.age) for d in draining], "number"),
            self._ids([d.lease for d in draining]),
            sentence_column("REASON", [d.reason for d in draining]),
        ]

    def unfit(self, unfit: Sequence[tuple[str, str]]) -> list[Column]:
        return [
            Column("WORKER", [self._worker(address) for address, _ in unfit]),
            Column("REASON", [clip(problem, 1000) for _, problem in unfit], "sentence"),
        ]

    def trees(self, trees: Sequence[TreeEntry]) -> list[Column]:
        return [
            name_column("NAME", [t.name for t in trees]),
            Column("WORKER", [self._worker(t.worker) for t in trees]),
            Column("FOR", [age(t.age) for t in trees], "number"),
            Column("FINISHED", [f"{t.finished:,}" for t in trees], "number"),
            Column("RUNNING", [f"{t.running:,}" for t in trees], "number"),
            Column("WAITING", [f"{t.waiting:,}" for t in trees], "number"),
            Column("NOTE", ["its worker retires after it" * t.retiring for t in trees], "sentence"),
        ]

    def parked(self, parked: Sequence[tuple[str, int]]) -> list[Column]:
        return [
            Column("WORKER", [self._worker(address) for address, _ in parked]),
            Column("PARKED", [f"{count:,}" for _, count in parked], "number"),
        ]

    def pools(self, pools: Sequence[PoolEntry]) -> list[Column]:
        actors = [str(len(p.actors)) + ("" if p.size is None else f" of {p.size}") for p in pools]
        return [
            name_column("NAME", [p.name for p in pools]),
            Column("ACTORS", actors, "number"),
            Column("IN FLIGHT", [f"{p.in_flight:,}" for p in pools], "number"),
            Column("BACKLOG", [f"{p.backlog:,}" for p in pools], "number"),
            Column("OWNER", [short_owner(p.owner) for p in pools], "minor"),
            sentence_column("REASON", [p.reason or "" for p in pools]),
        ]

    def processes(self, processes: Sequence[ProcessEntry]) -> list[Column]:
        return [
            Column("WORKER", [self._worker(p.worker) for p in processes]),
            Column("PID", [str(p.pid) for p in processes], "number"),
            Column("MEMORY", [format_bytes(p.memory) for p in processes], "number"),
            sentence_column("RUNS", [p.label for p in processes]),
        ]

    def _worker(self, address: str) -> str:
        return clip_name(self.workers.get(address, address), 40)

    def _ids(self, ids: Sequence[str]) -> Column:
        dots = [self.colours.get(id, "#8884") for id in ids] if self.colours else ()
        links = list(map(self.link, ids)) if self.link else ()
        return Column("ID", [printable(id) for id in ids], "id", dots, links)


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
