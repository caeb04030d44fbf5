"""What is known of a job. Records go to any client, the page and the disk, so hold no secrets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from dask_gang._reports.messages import Point, Summary

State = Literal["waiting", "running", "done", "failed", "cancelled"]

#: The exit code that a shell gives for a command that Ctrl-C has ended.
CANCELLED_CODE = 130
#: The most points in one curve, and the most curves of one job.
_POINTS, _CURVES = 256, 12


def failure_code(returncode: int | None) -> int:
    """The exit code of a failed job, as a shell would give it for its rank's process, if any."""
    code = returncode or 1
    return code if code > 0 else 128 - code


@dataclass(frozen=True)
class Attempt:
    """One start of a job's ranks.

    Attributes
    ----------
    workers
        The members' addresses, in rank order.
    start, end
        As Unix times. The end is None while the attempt runs.
    reason
        Why the attempt ended. None while it runs, and after a success.
    """

    workers: list[str]
    start: float
    end: float | None = None
    reason: str | None = None


@dataclass
class JobRecord:
    id: str
    name: str | None
    kind: Literal["gang", "driver"]
    detached: bool
    owner: str
    #: Unix times.
    submitted: float
    ended: float | None = None
    state: State = "waiting"
    attempts: list[Attempt] = field(default_factory=list)
    #: Why the job has failed or was cancelled, and what ``dask gang wait`` exits with.
    error: str | None = None
    exit_code: int | None = None
    retries: int = 0
    retries_used: int = 0
    #: The number of workers to ask for in the next attempt, if the job's options leave that open.
    size: int | None = None
    #: Where the job's checkpoints are, without credentials.
    path: str | None = None
    has_reports: bool = False

    def pack(self) -> dict[str, Any]:
        return {**vars(self), "attempts": [vars(attempt) for attempt in self.attempts]}

    @staticmethod
    def unpack(fields: Mapping[str, Any]) -> JobRecord:
        return msgspec.convert(fields, JobRecord)


@dataclass
class Course:
    """What the page shows of a job besides its record. Its size is bounded."""

    #: For each metric, a sample of (report number from 1, value) that includes the last report.
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    #: The numbers of the reports from which attempts have resumed.
    resumptions: list[int] = field(default_factory=list)
    reports: int = 0
    metrics: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    #: The traceback of the latest error that ended an attempt, and the rank that raised it.
    traceback: str = ""
    failed_rank: int | None = None

    def resume(self, covered: int) -> None:
        """Note that an attempt begins after ``covered`` reports, and drop the later points."""
        self.reports = covered
        kept = {key: [p for p in old if p[0] <= covered] for key, old in self.curves.items()}
        self.curves = {key: points for key, points in kept.items() if points}
        marks = sorted({at for at in (*self.resumptions, covered) if 0 < at <= covered})
        self.resumptions = marks[-20:]

    def add(self, base: int, count: int, points: Sequence[Point], latest: Summary) -> None:
        """Add points of an attempt that began after ``base`` reports and has made ``count``."""
        self.reports, self.metrics = base + count, dict(latest)
        for number, numbers in points:
            for key, value in numbers.items():
                if key in self.curves or len(self.curves) < _CURVES:
                    _extend(self.curves.setdefault(key, []), (base + number, value))


def _extend(curve: list[tuple[int, float]], point: tuple[int, float]) -> None:
    """Append a point. A full curve is thinned to half, with one point per equal interval."""
    curve.append(point)
    if len(curve) > _POINTS:
        first, step = curve[0][0], (point[0] - curve[0][0]) / (_POINTS // 2) or 1
        stretches = {int((x - first) / step): (x, y) for x, y in reversed(curve[:-1])}
        curve[:] = [*reversed(stretches.values()), point]
