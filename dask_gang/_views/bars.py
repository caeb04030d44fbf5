"""Turns a `Span` into a bar of the `chart`: its colour, label and tooltip."""

from __future__ import annotations

from datetime import tzinfo

from dask_gang._errors import StalledError
from dask_gang._text import age, clip, clip_name, clock, plural
from dask_gang._views import chart
from dask_gang._views.entries import Span


def trouble(outcome: str | None, error: str | None) -> str:
    """The key in `chart.TROUBLES` for the end of a job or attempt, or "" if it has none."""
    # The text of an error from the scheduler starts with its class, and that of a rank's own error
    # with the rank.
    if (error or "").startswith(f"{StalledError.__name__}: "):
        return "stalled"
    return outcome if outcome in ("failed", "cancelled") else ""


def span_colour(span: Span) -> str:
    if wrong := trouble(span.outcome, span.error):
        return chart.TROUBLES[wrong][0]
    return chart.DRIVER if span.kind == "driver" else chart.colour(span.number)


def bar_of(span: Span, left: float, right: float, now: float, zone: tzinfo | None) -> chart.Bar:
    """The bar of a span, between two places on the axis. An open span counts up to ``now``."""
    end = now if span.end is None else span.end
    label = clip_name(span.name or ("MultiLock" if span.kind == "stock" else span.id), 60)
    tooltip = clip(span.id, 60)
    tooltip = f"{clip(span.name, 1000)} ({tooltip})" if span.name else tooltip
    is_driver, wrong = span.kind == "driver", trouble(span.outcome, span.error)
    had = "ran as a driver" if is_driver else f"{span.state} {plural(len(span.workers), 'worker')}"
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
    sharer = span.number if span.shared else None
    return chart.Bar(
        kind, span.workers, left, right, label, tooltip, colour, marked, key, sharer, wrong
    )
