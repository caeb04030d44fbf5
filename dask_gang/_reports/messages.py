"""What code on a worker says to the owner of its lease. ``id`` is that of the owner's listener."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask_gang._channel.messages import Addressed, Question

#: What `status` shows of a report.
Summary = Mapping[str, bool | int | float | str | None]


class FromRank(Addressed):
    """The scheduler passes it on only while ``lease`` is held, which fences earlier attempts."""

    lease: str
    rank: int


class Reports(FromRank):
    #: The pickle of each new report. Only rank 0 sends these.
    rows: Sequence[bytes]
    #: How many reports the rank has made in this attempt, and the last of them.
    count: int
    latest: Summary


class ToOwner(FromRank, Question[bytes | None]):
    """The answer is None if the lease has ended, or if the owner listens no more."""


class Acknowledge(ToOwner):
    """The answer, empty or a pickled error, comes when the owner has all that was sent before."""


class CommitCheckpoint(ToOwner):
    """Keep the checkpoint that the rank has just sent. The answer is empty or a pickled error."""

    #: The checkpoint came with this report of the rank, counted from 1.
    count: int


class EndRound(ToOwner):
    """One of the ``size`` workers of a trainer's fit waits to hear whether it is to go on."""

    size: int
    round: int
    metrics: Mapping[str, float]
    #: Whether it has just sent one.
    has_checkpoint: bool


class PutPiece(ToOwner):
    offset: int
    data: bytes


class GetPiece(ToOwner):
    """The answer is a piece of a checkpoint. One that is shorter than ``size`` is the last."""

    #: Whether it wants the latest checkpoint, and not the one from which the attempt started.
    latest: bool
    offset: int
    size: int
