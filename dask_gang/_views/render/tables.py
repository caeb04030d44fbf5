"""Decides what the tables of a status say, whichever way they are drawn.

Every cell has been through `printable`. Escaping for HTML is left to `markup`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask_gang._text import age, plural, printable

if TYPE_CHECKING:
    from dask_gang._views.model import Entry, Status

#: How many rows of a table are shown, unless the reader asks for another number.
ROWS = 100

_CLIENT_ID = re.compile(r"(?<=-[0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Table:
    title: str
    #: The last one is a sentence, which may be long or empty.
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    total: int

    @property
    def left_out(self) -> str:
        more = self.total - len(self.rows)
        return f"{more:,} not shown" if more else ""


def clip(text: object, most: int) -> str:
    shown = printable(str(text)[: most + 1])
    return shown if len(shown) <= most else shown[: most - 3] + "..."


def summary(status: Status) -> str:
    parts = [plural(len(status.workers), "worker")]
    parts += [plural(status.totals[f"{noun}s"], noun) for noun in ("holder", "waiter")]
    stuck = {row.worker: row.state == "quarantined" for row in status.draining}
    if draining := len(stuck) - sum(stuck.values()):
        parts.append(f"{draining} draining")
    if quarantined := sum(stuck.values()):
        parts.append(f"{quarantined} quarantined")
    if status.parked:
        parts.append(plural(sum(status.parked.values()), "parked task"))
    if status.pools:
        parts.append(plural(len(status.pools), "pool"))
    return ", ".join(parts)


def of(status: Status, most: int | None) -> list[Table]:
    """The tables that have anything to show, each with its first ``most`` rows."""
    return [table for table in _Cells(status).tables(most) if table.total]


class _Cells:
    def __init__(self, status: Status) -> None:
        self._status = status

    def tables(self, most: int | None) -> Iterator[Table]:
        status = self._status
        yield Table(
            "Holders",
            ("id", "name", "holds", "for", "owner", "note"),
            [
                (*self._lease(e), age(e.age), _owner(e.owner), self._note(e))
                for e in status.holders[:most]
            ],
            status.totals["holders"],
        )
        yield Table(
            "Waiters",
            ("#", "id", "name", "wants", "for", "priority", "owner", "reason"),
            [
                (
                    str(e.position),
                    *self._lease(e),
                    age(e.age),
                    f"{e.priority:g}" if e.priority else "",
                    _owner(e.owner),
                    self._note(e),
                )
                for e in status.waiters[:most]
            ],
            status.totals["waiters"],
        )
        yield Table(
            "Draining workers",
            ("worker", "state", "for", "id", "reason"),
            [
                (self._name(d.worker), d.state, age(d.age), printable(d.lease), _say(d.reason))
                for d in status.draining[:most]
            ],
            len(status.draining),
        )
        parked = sorted(status.parked.items(), key=lambda item: -item[1])
        yield Table(
            "Parked tasks",
            ("worker", "parked", "note"),
            [(self._name(address), f"{count:,}", "") for address, count in parked[:most]],
            len(parked),
        )
        yield Table(
            "Pools",
            ("name", "actors", "in flight", "backlog", "owner", "reason"),
            [
                (
                    clip(p.name, 40),
                    str(len(p.actors)) + ("" if p.size is None else f" of {p.size}"),
                    f"{p.in_flight:,}",
                    f"{p.backlog:,}",
                    _owner(p.owner),
                    _say(p.reason),
                )
                for p in status.pools[:most]
            ],
            len(status.pools),
        )

    def _lease(self, entry: Entry) -> tuple[str, str, str]:
        if not entry.names:
            what = plural(entry.count, "worker")
        elif entry.state == "waiting" and entry.count < len(entry.names):
            what = f"{entry.count} of {self._names(entry.names)}"
        else:
            what = self._names(entry.names)
        return printable(entry.id), clip(entry.name or "", 40), what

    def _note(self, entry: Entry) -> str:
        if entry.state in ("draining", "quarantined"):
            return f"has ended, but is {entry.state}: see the draining workers"
        inside = "" if entry.gang is None else f"inside {entry.gang}"
        return _say("; ".join(filter(None, [entry.reason, inside])))

    def _name(self, name: Any) -> str:
        return clip(self._status.workers.get(name, name), 40)

    def _names(self, names: Sequence[Any]) -> str:
        workers = self._status.workers
        first = names[:4]
        if all(name in workers for name in first):
            text = "worker " if len(names) == 1 else "workers "
            text += ", ".join(self._name(name) for name in first)
        else:
            text = ", ".join(
                f"worker {self._name(name)}" if name in workers else clip(repr(name), 40)
                for name in first
            )
        return text + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def _say(sentence: str | None) -> str:
    return clip(sentence or "", 1000)


def _owner(owner: str | None) -> str:
    return "unknown" if owner is None else clip(_CLIENT_ID.sub("", owner), 80)
