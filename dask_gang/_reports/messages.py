"""What code on a worker says to the owner of its lease. ``id`` is that of the owner's listener."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_gang._channel.messages import Addressed, Latest, Question
from dask_gang._reports.scores import Score
from dask_gang._reports.steps import Whereabouts
from dask_gang._values.pieces import Packed

#: What `status` shows of a report.
Summary = Mapping[str, bool | int | float | str | None]
#: The number of a report, and its finite numbers.
Point = tuple[int, Mapping[str, float]]
#: A pickle or, if it is large, the ticket under which the owner has collected it.
Sent = bytes | str


#: The name, size and checksum of a file that a rank writes or reads itself.
Stored = tuple[str, int, int]
#: How many ranks made a checkpoint, and for some of them where their piece is to be had.
Offer = tuple[int, Mapping[int, tuple[Packed | None, Stored | None]]]


class Piece(NamedTuple):
    """One rank's checkpoint, which it has either sent or stored. It arrives as a plain tuple."""

    sent: Sent | None
    stored: Stored | None
    #: None unless it is a `Folder`, and then the checksums of its files.
    files: Mapping[str, int] | None


class AboutRanks(Addressed):
    """The owner's `Inbox` takes it."""


class FromRank(AboutRanks):
    """The scheduler passes it on only while ``lease`` is held, which fences earlier attempts."""

    lease: str
    rank: int


class Reports(FromRank, Latest):
    #: The pickle of each new report. Only rank 0 sends these.
    rows: Sequence[Sent]
    #: How many reports the rank has made in this attempt, and the last of them.
    count: int
    latest: Summary
    #: Some of the new ones, for the curves of a job's page.
    points: Sequence[Point] = ()

    def subject(self) -> tuple[str, int] | None:
        return None if self.rows else (self.lease, self.rank)


# The answer to each question is None if the lease has ended, or if the owner listens no more.


class Acknowledge(FromRank, Question[bytes | None]):
    """The answer, empty or a pickled error, comes when the owner has all that was sent before."""


class GiveCheckpoint(FromRank, Question[bytes | None]):
    """The answer is empty or a pickled error."""

    #: The `Position` of the report that it came with.
    at: tuple[int, int, int]
    piece: Piece


class GetCheckpoint(FromRank, Question[Offer | None]):
    #: Whether it wants the latest checkpoint, and not the one from which the attempt started.
    latest: bool
    #: How many ranks there are now, and whether it wants the piece of each that there was.
    size: int
    every: bool


class EndRound(FromRank, Question[bytes | None]):
    """One of the ``size`` workers of a trainer's fit waits to hear whether it is to go on."""

    size: int
    round: int
    scores: Sequence[Score]
    checkpoint: Sent | None


# From the scheduler


class GetPosition(Question[Whereabouts | None]):
    """``id`` is that of a rank's host. The answer is None if that has ended."""

    id: str


class CommitStep(AboutRanks, Question[bytes | None]):
    """These pieces make a whole checkpoint. The answer is empty or a pickled error."""

    #: How many of the attempt's reports it covers, and how many ranks there are.
    reports: int
    size: int
    pieces: Mapping[int, Piece]
    presumed: bool
    #: Whether a rank waits for the answer, and so would raise the error.
    is_awaited: bool


class DropPieces(AboutRanks):
    pieces: Sequence[Piece]


class Retract(AboutRanks):
    """What was committed in this attempt has turned out not to be whole."""
