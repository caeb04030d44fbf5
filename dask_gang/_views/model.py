"""The scheduler's reports as objects."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dask_gang._views.render import markup, picture, tables, terminal

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """A holder or a waiter."""

    #: What `force_release` takes.
    id: str
    #: The name given to `reserve`, if any.
    name: str | None
    #: "lock", "stock" (a ``distributed.MultiLock``), "gang", "run" or "turn" (a trainer's).
    kind: str
    #: "waiting", "held", "draining" or "quarantined".
    state: str
    #: The client or task. None for a stock lock with no known owner.
    owner: str | None
    #: What it holds or asks for. Empty for a gang that waits for any workers.
    names: tuple[Any, ...]
    #: How many names it asked for.
    count: int
    #: Seconds in this state.
    age: float
    priority: float
    token: int | None
    #: The id of the enclosing gang.
    gang: str | None
    #: Why it waits, or what is special about a holder.
    reason: str | None
    #: A waiter's place in the queue, from 1.
    position: int | None = None


@dataclass(frozen=True)
class DrainingWorker:
    """A worker on which code of an ended lease has not stopped."""

    worker: str
    #: The id of that lease.
    lease: str
    #: "draining", "copying its data", "restarting" or "quarantined".
    state: str
    #: Seconds since the lease ended.
    age: float
    reason: str


@dataclass(frozen=True)
class PoolEntry:
    """An open `Pool`, as its owner last reported it."""

    id: str
    name: str
    owner: str
    #: None if it follows the size of the cluster.
    size: int | None
    #: The address of each actor.
    actors: tuple[str, ...]
    #: How many items no actor has taken yet.
    backlog: int
    in_flight: int
    #: What it waits for, if anything.
    reason: str | None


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
        How many ``"holders"`` and ``"waiters"`` there are.
    """

    holders: list[Entry]
    waiters: list[Entry]
    draining: list[DrainingWorker]
    parked: dict[str, int]
    pools: list[PoolEntry]
    workers: dict[str, str]
    totals: dict[str, int]

    def __repr__(self) -> str:
        return terminal.status_text(self, tables.ROWS, _columns())

    def _repr_html_(self) -> str:
        return markup.styled(markup.status_html(self, tables.ROWS))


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
    #: Why the lease was taken away, if it was.
    error: str | None


@dataclass(frozen=True, repr=False)
class Timeline:
    """What `timeline` returns: a picture in Jupyter, and a drawing in characters when printed.

    Attributes
    ----------
    spans
        The bars in order of their start, each with ``id``, ``name``, ``kind``, ``state``,
        ``workers``, ``start``, ``end`` (None while it lasts) and ``waited``.
    workers
        The name of each worker, by address, with those that have left but still have a bar.
    start, end
        The ends of the time axis, as Unix times.
    queue
        How many requests waited for workers, in equal steps from start to end.
    """

    spans: list[Span]
    workers: dict[str, str]
    start: float
    end: float
    queue: tuple[int, ...]

    def to_svg(self) -> str:
        """Return the picture as an SVG document."""
        return picture.svg(self, standalone=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an SVG file."""
        file = Path(path)
        if file.suffix.lower() != ".svg":
            raise ValueError(f"a timeline is saved as SVG, so the path must end in .svg: {path!r}")
        file.write_text(self.to_svg() + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return terminal.timeline_text(self, _columns())

    def _repr_html_(self) -> str:
        return picture.svg(self, standalone=False)

    def _repr_svg_(self) -> str:
        return self.to_svg()


def read_status(report: Mapping[str, Any]) -> Status:
    return Status(
        holders=_read(Entry, report["holders"]),
        waiters=_read(Entry, report["waiters"]),
        draining=_read(DrainingWorker, report["draining"]),
        parked=report.get("parked", {}),
        pools=_read(PoolEntry, report.get("pools", ())),
        workers=report["workers"],
        totals=report["totals"],
    )


def read_timeline(report: Mapping[str, Any]) -> Timeline:
    return Timeline(**{**report, "spans": _read(Span, report["spans"])})


def to_json(report: Mapping[str, Any], indent: int | None = None) -> str:
    """ASCII with no control character or tag. A name that JSON lacks, as bytes, is its repr."""
    try:
        text = json.dumps(report, default=repr, indent=indent, allow_nan=False)
    except ValueError:  # A lock's name is infinite.
        plain = json.loads(
            json.dumps(report, default=repr), parse_constant=lambda word: repr(float(word))
        )
        text = json.dumps(plain, indent=indent)
    return text.replace("<", "\\u003c")


def _read(kind: type[T], rows: Any) -> list[T]:
    """Keys that a newer scheduler has added are left out."""
    known = kind.__annotations__
    return [kind(**{key: row[key] for key in known if key in row}) for row in rows]


def _columns() -> int:
    return shutil.get_terminal_size((100, 24)).columns
