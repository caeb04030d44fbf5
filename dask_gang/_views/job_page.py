"""The view of one job, over all its attempts."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo

from dask_gang._display.report import Column, Table
from dask_gang._jobs.record import Attempt, Course, JobRecord
from dask_gang._reports.view import thinned_curves
from dask_gang._text import age, clip, clip_name, clock
from dask_gang._views import bars
from dask_gang._views.columns import sentence_column, workers_column
from dask_gang._views.page import (
    Excerpt,
    Scene,
    View,
    counted_table,
    facts_table,
    first_line,
    link_to,
)
from dask_gang._views.status_columns import metrics_text


@dataclass(frozen=True)
class JobStory:
    record: JobRecord
    course: Course
    #: The last lines of its log.
    output: Sequence[str]
    #: Why `course`, which has the job's curves, metrics and traceback, could not be read.
    problem: str | None = None


def one_job(scene: Scene, story: JobStory) -> View:
    record, course = story.record, story.course
    view = View(
        clip_name(record.name or record.id, 1000),
        shown_state(record),
        notes=[clip(story.problem, 1000)] if story.problem else [],
        facts=_facts(scene, record, course),
        curves=thinned_curves(course.curves, course.resumptions, course.metrics),
        tables=[_attempts(scene, record)] if record.attempts else [],
        stacks=_stacks(scene, record),
        output=[_by_the_clock(line, scene.zone) for line in story.output],
    )
    if record.state == "failed":
        view.errors.append(Excerpt("Its error", record.error or ""))
    if course.traceback:
        who = "the driver" if record.kind == "driver" else f"rank {course.failed_rank}"
        when = "" if record.state == "failed" else " in an earlier attempt"
        view.errors.append(Excerpt(f"The latest traceback, from {who}{when}", course.traceback))
    view.tables += scene.present(scene.status, but=record.id)
    scene.add_ended(view, scene.ended_inside())
    return view


def shown_state(record: JobRecord) -> str:
    return bars.trouble(record.state, record.error) or record.state


def _facts(scene: Scene, record: JobRecord, course: Course) -> Table:
    entry = scene.entry
    now = entry.reason or "" if entry else ""
    if entry is not None and entry.position is not None:
        now = f"is number {entry.position:,} in the queue, and {now}"
    reports = [f"{course.reports:,}"] if course.reports else []
    for run in (run for run in scene.status.runs if run.id == record.id and reports):
        ages = {"the latest": run.age, "a checkpoint": run.checkpoint_age}
        reports += [f"{what} {age(ago)} ago" for what, ago in ages.items() if ago is not None]
    terms = ["detached" if record.detached else "ends with its owner"]
    terms += [span.terms for span in scene.timeline.spans if span.id == record.id][-1:]
    times = [f"submitted {clock(record.submitted, scene.zone)}"]
    times += [f"ended {clock(record.ended, scene.zone)}"] if record.ended else []
    facts = {
        "Id": record.id,
        "Owner": record.owner,
        "Terms": ", ".join(filter(None, ["a driver" * (record.kind == "driver"), *terms])),
        "Time": ", ".join(times),
        "Now": now,
        "Reason": record.error or "" if record.state == "cancelled" else "",
        "Exit code": str(record.exit_code) if record.state == "failed" else "",
        "Retries": f"{record.retries_used} of {record.retries} used" if record.retries else "",
        "Checkpoints": record.path or "",
        "Reports": ", ".join(reports),
        "Metrics": metrics_text(course.metrics),
    }
    return facts_table(facts)


def _attempts(scene: Scene, record: JobRecord) -> Table:
    """The table of attempts, the latest first. They count from 0, as ``rank.attempt`` does."""
    numbers = range(len(record.attempts))[::-1][: scene.query.rows]
    attempts, zone, now = [record.attempts[number] for number in numbers], scene.zone, time.time()
    ends = [_end(record, attempt) for attempt in attempts]
    columns = [
        Column("ATTEMPT", [str(number) for number in numbers], "number"),
        Column("STATE", ends, "state"),
        workers_column([attempt.workers for attempt in attempts], scene.workers, 16),
        Column("START", [clock(attempt.start, zone) for attempt in attempts], "number"),
        Column("END", [clock(a.end, zone) if a.end else "" for a in attempts], "number"),
        Column("FOR", [age(max((a.end or now) - a.start, 0)) for a in attempts], "number"),
        sentence_column("REASON", [first_line(attempt.reason or "") for attempt in attempts]),
    ]
    troubles = ({"running": "", "done": "", "ended": "retried"}.get(end, end) for end in ends)
    return counted_table("Attempts", columns, len(record.attempts), troubles)


def _end(record: JobRecord, attempt: Attempt) -> str:
    if attempt.end is None:
        return "running"
    # A job may also fail or be cancelled while it waits, after an attempt with another reason.
    is_final = attempt is record.attempts[-1] and attempt.reason in (None, record.error)
    if record.ended is not None and is_final:
        return shown_state(record)
    return bars.trouble(None, attempt.reason) or "ended"


def _stacks(scene: Scene, record: JobRecord) -> list[tuple[str, str]]:
    """Links to the stacks of the job, and of its gangs, which have no view of their own."""
    links = []
    for entry in scene.status.holders:
        if entry.id == record.id:
            words = "Where is it now?" if record.kind == "driver" else "Where are its ranks now?"
            links.append((words, link_to(entry.id, "gang.txt")))
        elif entry.kind == "gang" and entry.gang is None:
            words = f"Where are the ranks of {clip_name(entry.name or entry.id, 50)} now?"
            links.append((words, link_to(entry.id, "gang.txt")))
    return links


def _by_the_clock(line: str, zone: tzinfo) -> str:
    """Show the UTC time at the start of a log line in ``zone``. A torn line may have none."""
    stamp, _, text = line.partition("Z ")
    with suppress(ValueError):
        moment = datetime.fromisoformat(f"{stamp}+00:00").timestamp()
        line = f"{clock(moment, zone)} {text}"
    return clip_name(line, 2000)
