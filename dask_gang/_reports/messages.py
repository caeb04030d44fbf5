"""Messages from code on a worker to the owner of its lease. ``id`` names the owner's listener."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_gang._channel.messages import Addressed, Latest, Question
from dask_gang._reports.scores import Score
from dask_gang._reports.steps import Whereabouts
from dask_gang._values.pieces import Packed

#: The part of a report that `status` shows.
Summary = Mapping[str, bool | int | float | str | None]
#: A report's number, and those of its metrics that are finite numbers.
Point = tuple[int, Mapping[str, float]]
#: A pickle or, if it is large, the ticket under which the owner has collected it.
Sent = bytes | str


#: The name, size and checksum of a file that a rank writes or reads itself.
Stored = tuple[str, int, int]
#: The size of the gang that made a checkpoint, and by rank each wanted piece or its file.
Offer = tuple[int, Mapping[int, tuple[Packed | None, Stored | None]]]


class Piece(NamedTuple):
    """One rank's checkpoint, which it has either sent or stored. It arrives as a plain tuple."""

    sent: Sent | None
    stored: Stored | None
    #: For a `Folder`, the checksums of its files. None for any other checkpoint.
    files: Mapping[str, int] | None


class AboutRanks(Addressed):
    """A message that the owner's `Inbox` handles."""


class FromRank(AboutRanks):
    """The scheduler relays these only while ``lease`` is held, which shuts out ended attempts."""

    lease: str
    rank: int


class Reports(FromRank, Latest):
    #: The pickle of each new report. Only rank 0 sends these.
    rows: Sequence[Sent]
    #: How many reports the rank has made in this attempt, and the last of them.
    count: int
    latest: Summary
    #: A sample of the new reports, for the curves of a job's page.
    points: Sequence[Point] = ()

    def subject(self) -> tuple[str, int] | None:
        return None if self.rows else (self.lease, self.rank)


# The answer to each question is None if the lease has ended, or if the owner no longer listens.


class Acknowledge(FromRank, Question[bytes | None]):
    """The answer, empty or a pickled error, comes when the owner has all that was sent before."""


class GiveCheckpoint(FromRank, Question[bytes | None]):
    """The answer is empty or a pickled error."""

    #: The `Position` of the report that came with the checkpoint.
    at: tuple[int, int, int]
    piece: Piece


class GetCheckpoint(FromRank, Question[Offer | None]):
    #: True for the latest checkpoint, and false for the one from which the attempt started.
    latest: bool
    #: The present size of the gang, and whether the rank wants the pieces of all ranks.
    size: int
    every: bool


class EndRound(FromRank, Question[bytes | None]):
    """One of a fit's ``size`` workers has finished a round, and asks whether to go on."""

    size: int
    round: int
    scores: Sequence[Score]
    checkpoint: Sent | None


# From the scheduler


class GetPosition(Question[Whereabouts | None]):
    """Asks a rank how far it has come. ``id`` names its host. An ended rank answers None."""

    id: str


class CommitStep(AboutRanks, Question[bytes | None]):
    """These pieces make a whole checkpoint. The answer is empty or a pickled error."""

    #: How many of the attempt's reports the checkpoint covers, and how many ranks there are.
    reports: int
    size: int
    pieces: Mapping[int, Piece]
    presumed: bool
    #: Whether a rank waits for the answer, and so would raise the error.
    is_awaited: bool


class DropPieces(AboutRanks):
    pieces: Sequence[Piece]


class Retract(AboutRanks):
    """Undoes this attempt's commits, which have turned out to lack some ranks' pieces."""
