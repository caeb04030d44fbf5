"""What workers say to the scheduler about a job's output."""

from __future__ import annotations

from collections.abc import Sequence

from dask_gang._channel.messages import Message, Question


class Logged(Message):
    job: str
    #: Who has printed the lines, such as "rank 2".
    mark: str
    #: Each line with its Unix time.
    lines: Sequence[tuple[float, str]]
    #: The lines that have no end yet, such as the present state of a progress bar.
    unfinished: Sequence[str]


class LogsStored(Question[None]):
    """The answer comes when all that was sent before has been written."""
