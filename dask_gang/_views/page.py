"""What the page has beyond `status`: past gangs, the view of one, and links between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from urllib.parse import urlencode

from dask_gang._display.report import Column, Report, Table
from dask_gang._text import age, clip, clock, listing, printable
from dask_gang._views import chart, model
from dask_gang._views.model import Span, Status


@dataclass(frozen=True)
class Query:
    """The parameters of the page's address, as they were typed."""

    find: str = ""
    last: str = ""
    limit: int | None = None
    id: str = ""

    @property
    def rows(self) -> int:
        return model.ROWS if self.limit is None else self.limit

    def link(self, route: str = "gang") -> str:
        """It is relative, so that it works behind a proxy with any prefix."""
        given = {key: value for key, value in vars(self).items() if value not in ("", None)}
        return f"{route}?{urlencode(given, errors='replace')}" if given else route


@dataclass(frozen=True)
class Past:
    """Ended gangs and locks on workers, the latest first."""

    spans: Sequence[Span]
    #: How many match.
    total: int
    #: The Unix time up to which the scheduler has forgotten, if that is in the time asked for.
    forgotten: float | None


def overview(
    heading: str, status: Status, past: Past, picture: model.Timeline, query: Query, zone: tzinfo
) -> Report:
    """``status`` lists and counts only what matches the query."""
    tables, notes = _tables(status, picture, query), []
    if past.total:
        tables.append(_spans("Past gangs", past.spans, past.total, picture.workers, zone))
    if query.find and not tables:
        notes.append(
            f"No gang, lock or request has “{clip(query.find, 100)}” in its id, name or owner."
        )
    if picture.omitted:
        notes.append(
            f"The picture leaves out {picture.omitted:,} older bars. The search covers them too."
        )
    if past.forgotten:
        notes.append(_forgotten(past.forgotten, zone))
    return Report(heading, _with_more(tables, query), notes=notes)


def one_gang(
    status: Status, past: Past, picture: model.Timeline, query: Query, zone: tzinfo
) -> Report:
    """``status`` and ``picture`` have only that gang and what is inside it."""
    own = [span for span in picture.spans if span.id == query.id and span.state != "draining"]
    entries = [entry for entry in (*status.holders, *status.waiters) if entry.id == query.id]
    if not own and not entries:
        return Report(
            f"The scheduler knows no gang {clip(query.id, 100)}, or has forgotten it.", []
        )
    name = own[-1].name if own else entries[0].name
    tables, notes = _tables(status, picture, query), []
    if own:
        tables.insert(0, _facts(own[-1], picture.workers, zone))
    if earlier := own[-2::-1]:
        rows = earlier[: query.rows]
        tables.append(_spans("Earlier attempts", rows, len(earlier), picture.workers, zone))
    if inner := [span for span in reversed(picture.spans) if span not in own and span.end]:
        tables.append(_spans("Ended in it", inner[: query.rows], len(inner), picture.workers, zone))
    if picture.omitted:
        notes.append(f"This leaves out the first {picture.omitted:,} that ended in it.")
    if own and past.forgotten and past.forgotten > own[0].start:
        notes.append(_forgotten(past.forgotten, zone))
    return Report(printable(name or query.id), _with_more(tables, query), notes=notes)


def _tables(status: Status, picture: model.Timeline, query: Query) -> list[Table]:
    """A search leaves out the tables that it cannot narrow."""
    colours = {span.id: chart.colour(span.number) for span in picture.spans if span.end is None}
    report = model.status_report(status, query.rows, colours, lambda id: Query(id=id).link())
    is_search = query.find or query.id
    return [t for t in report.tables if not is_search or t.title in ("Holders", "Waiters", "Runs")]


def _with_more(tables: list[Table], query: Query) -> list[Table]:
    more = replace(query, limit=max(4 * query.rows, model.ROWS)).link()
    for table in tables:
        table.more = more if table.footer else ""
    return tables


def _forgotten(until: float, zone: tzinfo) -> str:
    return (
        f"The scheduler has forgotten what ended by {clock(until, zone)}. "
        "The setting gang.inspection.history says how much it keeps."
    )


def _facts(span: Span, workers: Mapping[str, str], zone: tzinfo) -> Table:
    facts = {
        "Id": printable(span.id),
        "Owner": printable(span.owner or "unknown"),
        "Workers": ", ".join(f"worker {printable(workers.get(a, a))} ({a})" for a in span.workers),
        "Terms": span.terms,
        "Waited": age(span.waited),
        "Start": clock(span.start, zone) if span.workers else "",
        "End": clock(span.end, zone) if span.end else "",
        "Outcome": _outcome(span),
    }
    facts = {name: value for name, value in facts.items() if value}
    return Table([Column("", list(facts), "name"), Column("", list(facts.values()), "sentence")])


def _spans(
    title: str, spans: Sequence[Span], total: int, workers: Mapping[str, str], zone: tzinfo
) -> Table:
    members = [[clip(workers.get(a, a), 40) for a in span.workers] for span in spans]
    columns = [
        Column(
            "ID",
            [printable(span.id) for span in spans],
            "id",
            [chart.colour(span.number) if span.workers else "#8884" for span in spans],
            [Query(id=span.id).link() for span in spans],
        ),
        model.name_column("NAME", [span.name or "" for span in spans]),
        Column(
            "WORKERS",
            [f"worker{'s' * (len(n) > 1)} {listing(n, 4)}" if n else "" for n in members],
            "list",
        ),
        Column("START", [clock(s.start, zone) if s.workers else "" for s in spans], "number"),
        Column("END", [clock(span.end or 0, zone) for span in spans], "number"),
        Column("FOR", [age((s.end or 0) - s.start) if s.workers else "" for s in spans], "number"),
        Column("WAITED", [age(s.waited) if s.waited >= 0.05 else "" for s in spans], "number"),
        Column("OWNER", [model.short_owner(span.owner) for span in spans], "minor"),
        Column("OUTCOME", [_outcome(span) for span in spans], "sentence"),
    ]
    hidden = total - len(spans)
    return Table(columns, title, total, f"({hidden:,} not shown)" if hidden else "")


def _outcome(span: Span) -> str:
    return ": ".join(filter(None, [span.outcome, span.error and clip(span.error, 1000)]))
