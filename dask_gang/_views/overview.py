"""The page's first view: all that is present or past, or what a search finds of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dask_gang._display.report import Column, Table
from dask_gang._jobs.record import Attempt, JobRecord
from dask_gang._text import age, clip, clock
from dask_gang._views import bars, model
from dask_gang._views.columns import name_column, sentence_column, short_owner
from dask_gang._views.entries import LeaseEntry, Span
from dask_gang._views.job_page import shown_state
from dask_gang._views.page import Past, Scene, View, counted_table, first_line, id_column


def overview(
    scene: Scene,
    restarted: Mapping[str, JobRecord],
    jobs: Past[JobRecord],
    gangs: Past[Span],
    forgotten: float | None,
) -> View:
    """Build the view. ``restarted`` has the records of present jobs with an earlier attempt."""
    query = scene.query
    view = View(model.summary(scene.status), tables=_present(scene, restarted))
    if jobs.total:
        view.tables.append(_past_jobs(scene, jobs))
    if gangs.total:
        view.tables.append(scene.spans_table("Past gangs", gangs.rows, gangs.total))
    words, older = f"“{clip(query.find, 100)}”", jobs.older + gangs.older
    if query.find and older:
        view.notes.append(
            f"The time filter (last {clip(query.last, 100)}) hides {older:,} older "
            f"{'match' if older == 1 else 'matches'} for {words}. Choose “All history”."
        )
    elif query.find and not view.tables:
        view.notes.append(f"No gang, lock or request has {words} in its id, name or owner.")
    if omitted := scene.timeline.omitted:
        view.notes.append(
            f"The picture leaves out {omitted:,} older bars. The search covers them too."
        )
    if forgotten:
        view.notes.append(scene.forgotten_note(forgotten))
    return view


def _present(scene: Scene, restarted: Mapping[str, JobRecord]) -> list[Table]:
    def noted(entry: LeaseEntry) -> LeaseEntry:
        if entry.id not in restarted:
            return entry
        number, attempt = _last_ended(restarted[entry.id])
        note = f"attempt {number} has ended: {first_line(attempt.reason or '')}"
        return replace(entry, reason="; ".join(filter(None, [entry.reason, note])))

    def trouble(id: str) -> str:
        if id not in restarted or not restarted[id].retries_used:
            return ""
        return bars.trouble(None, _last_ended(restarted[id])[1].reason) or "retried"

    status = scene.status
    holders, waiters = list(map(noted, status.holders)), list(map(noted, status.waiters))
    tables = scene.present(replace(status, holders=holders, waiters=waiters))
    for table in tables:
        if table.title in ("Holders", "Drivers", "Waiters"):
            ids = (id for column in table.columns if column.style == "id" for id in column.cells)
            table.troubles = list(map(trouble, ids))
    return tables


def _last_ended(record: JobRecord) -> tuple[int, Attempt]:
    number = len(record.attempts) - (1 if record.attempts[-1].end is not None else 2)
    return number, record.attempts[number]


def _past_jobs(scene: Scene, past: Past[JobRecord]) -> Table:
    jobs = past.rows
    ran = [sum((a.end or a.start) - a.start for a in job.attempts) for job in jobs]
    columns = [
        id_column([job.id for job in jobs]),
        name_column("NAME", [job.name or "" for job in jobs]),
        Column("STATE", [shown_state(job) for job in jobs], "state"),
        Column("ATTEMPTS", [str(len(job.attempts)) for job in jobs], "number"),
        Column("END", [clock(job.ended or 0, scene.zone) for job in jobs], "number"),
        Column("RAN FOR", [age(seconds) if seconds else "" for seconds in ran], "number"),
        Column("OWNER", [short_owner(job.owner) for job in jobs], "minor"),
        sentence_column("REASON", [first_line(job.error or "") for job in jobs]),
    ]
    troubles = (bars.trouble(job.state, job.error) for job in jobs)
    return counted_table("Past jobs", columns, past.total, troubles)
