"""The parts from which every view of the page is built, and the view of a gang without a job."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec
from markupsafe import Markup

from dask_gang._display.curves import Curve
from dask_gang._display.markup import render
from dask_gang._display.report import Column, Table
from dask_gang._text import age, clip, clip_name, clock, printable
from dask_gang._views import bars, model
from dask_gang._views.columns import name_column, sentence_column, short_owner, workers_column
from dask_gang._views.entries import LeaseEntry, Span
from dask_gang._views.model import Status, Timeline

T = TypeVar("T")

#: The most rows of a table. With more, each refresh would take the scheduler seconds. The search
#: and the JSON reach the other rows.
_MOST_ROWS = 2000
#: The tables that a search can narrow.
_SEARCHED = ("Holders", "Drivers", "Waiters", "Runs")
#: Of a longer error or traceback, the beginning and the end are shown.
_EXCERPT_LINES = 200


@dataclass(frozen=True)
class Query:
    """The parameters of the page's address, as they were typed."""

    find: str = ""
    last: str = ""
    limit: int | None = None
    id: str = ""

    @property
    def rows(self) -> int:
        return model.ROWS if self.limit is None else min(self.limit, _MOST_ROWS)

    def link(self, route: str = "gang") -> str:
        """The address of ``route`` with this query. It is relative, to work behind any proxy."""
        given = {key: value for key, value in vars(self).items() if value not in ("", None)}
        return f"{route}?{urlencode(given, errors='replace')}" if given else route


@dataclass(frozen=True)
class Past(Generic[T]):
    """The ended leases or jobs that match the search, the latest first."""

    rows: Sequence[T]
    #: How many have ended in the time that was asked for, and how many before it.
    total: int
    older: int


class Excerpt(NamedTuple):
    """An error or a traceback, which keeps its lines."""

    title: str
    text: str

    @property
    def lines(self) -> list[str]:
        lines, half = self.text.strip("\n").split("\n"), _EXCERPT_LINES // 2
        if len(lines) > _EXCERPT_LINES:
            lines[half:-half] = [f"... {len(lines) - 2 * half:,} lines are not shown"]
        return [clip_name(line.expandtabs(), 2000) for line in lines]


@dataclass
class View:
    """What page.html shows, in this order. The timeline comes before the tables."""

    heading: str
    #: The job's state, in the view of a job.
    state: str = ""
    notes: list[str] = field(default_factory=list)
    facts: Table | None = None
    errors: list[Excerpt] = field(default_factory=list)
    curves: Sequence[Curve] = ()
    tables: list[Table] = field(default_factory=list)
    #: The words and the address of each link to stacks.
    stacks: list[tuple[str, str]] = field(default_factory=list)
    output: Sequence[str] = ()


@dataclass
class Scene:
    """The leases that match the query, as the scheduler has reported them, and their tables."""

    status_fields: Mapping[str, Any]
    timeline_fields: Mapping[str, Any]
    #: The names of present and past workers, by address.
    workers: Mapping[str, str]
    query: Query
    zone: tzinfo

    @cached_property
    def status(self) -> Status:
        """The `Status` of the matching leases. Its ``totals`` count all, matching or not."""
        return msgspec.convert(self.status_fields, Status)

    @cached_property
    def timeline(self) -> Timeline:
        return msgspec.convert(self.timeline_fields, Timeline)

    @property
    def entry(self) -> LeaseEntry | None:
        """The holder or waiter whose id the query has, if there is one."""
        entries = (*self.status.holders, *self.status.waiters)
        return next((entry for entry in entries if entry.id == self.query.id), None)

    def present(self, status: Status, but: str | None = None) -> list[Table]:
        """The tables of ``status``, without the rows of the id ``but``."""
        query, counts = self.query, dict(self.status_fields.get("matches", status.totals))
        for entry in (e for e in (*status.holders, *status.waiters) if e.id == but):
            counts["waiters" if entry.state == "waiting" else "holders"] -= 1
            if entry.kind == "driver" and entry.state != "waiting":
                counts["drivers"] -= 1
        status = replace(
            status,
            totals=counts,
            holders=[entry for entry in status.holders if entry.id != but],
            waiters=[entry for entry in status.waiters if entry.id != but],
            runs=[run for run in status.runs if run.id != but],
        )
        spans = (span for span in self.timeline.spans if span.end is None)
        colours = {span.id: bars.span_colour(span) for span in spans}
        tables = model.status_report(status, query.rows, colours, link_to).tables
        return [t for t in tables if t.title in _SEARCHED or not (query.find or query.id)]

    def spans_table(self, title: str, spans: Sequence[Span], total: int) -> Table:
        spans, zone = spans[: self.query.rows], self.zone
        dots = [bars.span_colour(span) if span.workers else "#8884" for span in spans]
        columns = [
            id_column([span.id for span in spans], dots),
            name_column("NAME", [span.name or "" for span in spans]),
            workers_column([span.workers for span in spans], self.workers, 4),
            Column("START", [clock(s.start, zone) if s.workers else "" for s in spans], "number"),
            Column("END", [clock(span.end or 0, zone) for span in spans], "number"),
            Column(
                "FOR", [age((s.end or 0) - s.start) if s.workers else "" for s in spans], "number"
            ),
            Column("WAITED", [age(s.waited) if s.waited >= 0.05 else "" for s in spans], "number"),
            Column("OWNER", [short_owner(span.owner) for span in spans], "minor"),
            sentence_column("OUTCOME", [_outcome(span) for span in spans]),
        ]
        return counted_table(
            title, columns, total, (bars.trouble(s.outcome, s.error) for s in spans)
        )

    def ended_inside(self) -> list[Span]:
        """The spans that have ended inside the query's gang or job, the latest first."""
        spans = (s for s in self.timeline.spans if s.end and s.state != "draining")
        return sorted((s for s in spans if s.id != self.query.id), key=lambda s: -(s.end or 0))

    def add_ended(self, view: View, spans: Sequence[Span]) -> None:
        if spans:
            view.tables.append(self.spans_table("Ended in it", spans, len(spans)))
        if omitted := self.timeline.omitted:
            view.notes.append(f"This leaves out the first {omitted:,} that ended in it.")

    def forgotten_note(self, until: float) -> str:
        return (
            f"The scheduler has forgotten what ended by {clock(until, self.zone)}. "
            "The setting gang.inspection.history says how much it keeps."
        )

    def html(self, view: View, width: int) -> str:
        query, picture = self.query, ""
        if any(span.workers for span in self.timeline.spans) or not (query.find or query.id):
            drawing = model.timeline_chart(self.timeline, self.zone)
            picture = drawing.svg(standalone=False, width=width)
        more = replace(query, limit=max(4 * query.rows, model.ROWS)).link()
        for table in view.tables:
            table.more = more if table.footer and query.rows < _MOST_ROWS else ""
        return render(
            "_views/templates/page.html",
            view=view,
            picture=Markup(picture),
            query=replace(query, find=printable(query.find), last=printable(query.last)),
            json=query.link("gang.json"),
            zone=self.zone,
        )


def one_gang(
    scene: Scene, forgotten: float | None, output: Sequence[str], tracebacks: Mapping[str, str]
) -> View:
    id, entry = scene.query.id, scene.entry
    own = [span for span in scene.timeline.spans if span.id == id and span.state != "draining"]
    if not own and entry is None:
        return View(f"The scheduler knows no gang or job {clip(id, 100)}, or has forgotten it.")
    name = own[-1].name if own else entry and entry.name
    view = View(clip_name(name or id, 1000), tables=scene.present(scene.status), output=output)
    inner = scene.ended_inside()
    runs = (span for span in (*own, *inner) if span.kind == "run" and span.error)
    if (failed := next(runs, None)) is not None:
        error = failed.error or ""
        view.errors.append(_run_error(failed, tracebacks.get(failed.id, "")))
        # The run's error has often ended the gang too. Show it only once.
        own = [replace(s, error=None) if s.error and s.error in error else s for s in own]
        inner = [replace(span, error=None) if span is failed else span for span in inner]
    if own:
        view.facts = _facts(own[-1], scene)
    # Only a job has several spans, and it gets this view once the scheduler has dropped its record.
    if earlier := own[-2::-1]:
        view.tables.append(scene.spans_table("Earlier attempts", earlier, len(earlier)))
    scene.add_ended(view, inner)
    if own and forgotten and forgotten > own[0].start:
        view.notes.append(scene.forgotten_note(forgotten))
    if entry is not None and entry.state != "waiting" and entry.kind in ("gang", "run", "turn"):
        view.stacks.append(("Where are its ranks now?", link_to(id, "gang.txt")))
    return view


def link_to(id: str, route: str = "gang") -> str:
    return Query(id=id).link(route)


def id_column(ids: Sequence[str], dots: Sequence[str] = ()) -> Column:
    return Column("ID", [printable(id) for id in ids], "id", dots, [link_to(id) for id in ids])


def counted_table(
    title: str, columns: Sequence[Column], total: int, troubles: Iterable[str]
) -> Table:
    hidden = total - len(columns[0].cells)
    table = Table(columns, title, total, f"({hidden:,} not shown)" if hidden else "")
    table.troubles = list(troubles)
    return table


def facts_table(facts: Mapping[str, str]) -> Table:
    facts = {name: value for name, value in facts.items() if value}
    return Table([Column("", list(facts), "name"), sentence_column("", list(facts.values()))])


def _facts(span: Span, scene: Scene) -> Table:
    members = (
        f"worker {scene.workers.get(address, address)} ({address})" for address in span.workers
    )
    facts = {
        "Id": span.id,
        "Owner": span.owner or "unknown",
        "Workers": ", ".join(members),
        "Terms": span.terms,
        "Waited": age(span.waited),
        "Start": clock(span.start, scene.zone) if span.workers else "",
        "End": clock(span.end, scene.zone) if span.end else "",
        "Outcome": _outcome(span),
    }
    return facts_table(facts)


def _run_error(run: Span, traceback: str) -> Excerpt:
    """A run's error and its traceback, without the last line if that repeats the error."""
    error = run.error or ""
    frames, _, last = traceback.rstrip().rpartition("\n")
    text = f"{error}\n\n{frames if last in error else traceback}"
    return Excerpt(f"The error of {printable(run.id)}", text)


def _outcome(span: Span) -> str:
    return ": ".join(filter(None, [span.outcome, span.error and first_line(span.error)]))


def first_line(error: str) -> str:
    """The first line of an error. A table has no room for more, such as a stalled rank's stacks."""
    return error.strip().partition("\n")[0]
