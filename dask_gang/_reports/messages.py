"""What code on a worker says to the owner of its lease. ``id`` is that of the owner's listener."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask_gang._bulk.packing import Packed
from dask_gang._channel.messages import Addressed, Question

#: What `status` shows of a report.
Summary = Mapping[str, bool | int | float | str | None]
#: A pickle or, if it is large, the ticket under which the owner has collected it.
Sent = bytes | str


class FromRank(Addressed):
    """The scheduler passes it on only while ``lease`` is held, which fences earlier attempts."""

    lease: str
    rank: int


class Reports(FromRank):
    #: The pickle of each new report. Only rank 0 sends these.
    rows: Sequence[Sent]
    #: How many reports the rank has made in this attempt, and the last of them.
    count: int
    latest: Summary


# The answer to each question is None if the lease has ended, or if the owner listens no more.


class Acknowledge(FromRank, Question[bytes | None]):
    """The answer, empty or a pickled error, comes when the owner has all that was sent before."""


class CommitCheckpoint(FromRank, Question[bytes | None]):
    """The answer is empty or a pickled error."""

    checkpoint: Sent
    #: It came with this report of the rank, counted from 1.
    count: int


class GetCheckpoint(FromRank, Question[Packed | None]):
    """The answer is empty if there is none."""

    #: Whether it wants the latest checkpoint, and not the one from which the attempt started.
    latest: bool


class EndRound(FromRank, Question[bytes | None]):
    """One of the ``size`` workers of a trainer's fit waits to hear whether it is to go on."""

    size: int
    round: int
    metrics: Mapping[str, float]
    checkpoint: Sent | None
