"""What clients, the scheduler and workers say about jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Latest, Message, Problem, Question
from dask_gang._gangs.messages import Reserve
from dask_gang._values.pieces import Packed, Reference

#: A `JobRecord`, packed.
Record = Mapping[str, Any]
#: Some lines of a log, the offset after them, and whether no more will follow.
LogPart = tuple[bytes, int, bool]
#: The listener of a client that hears of the jobs for which it has handles.
WATCHER = "jobs"


class Keeping(NamedTuple):
    """How a detached job keeps its checkpoints. In a message it arrives as a plain tuple."""

    #: A pickle of its store, or None for the scheduler's disk.
    location: bytes | None
    #: What the caller has found in that folder's file ``id``.
    mark: str
    identity: Mapping[str, str]
    resume: bool
    #: The fields of its `Ranking`.
    ranking: tuple[str | None, str, int]


# Between a job's owner and the scheduler. ``id`` is the job's.


class SubmitJob(Reserve):
    """It is answered like a request for a run: by the ranks' results, or by what has ended it.

    The scheduler's folder stores the fields of a detached one, so a new field needs a default.
    """

    _: KW_ONLY
    #: The ranks' function and arguments. `Reserve.inputs` has the futures among them.
    call: Packed
    #: Of its data, as in `Parts`.
    zipped: bool = False
    tables: Sequence[int] = ()
    retries: int = 0
    #: With ``min_size``, it grows once more workers have been free for this long.
    grow_after: float | None = None
    #: As in `RunRanks`.
    program: bool = False
    storage: tuple[bytes, str] | None = None
    #: Of the checkpoint from which it starts: whether several ranks gave it, and its reports.
    is_sharded: bool = False
    covered: int = 0
    #: Its folder, without credentials.
    path: str | None = None
    is_driver: bool = False
    #: Only a detached job has these. The futures are those inside a driver's collections.
    keeping: Keeping | None = None
    other_futures: Sequence[Key] = ()


class CancelJob(Message):
    id: str
    #: The error that has ended it on the owner's side, as text. With one, the job has failed.
    failure: str | None


class CancelledByOther(Addressed):
    """The `Ended` that follows is no failure."""


class JobWaits(Addressed):
    """It has asked for workers again."""


class AttemptBegan(Addressed):
    workers: Sequence[str]
    #: As Unix time.
    time: float


class AttemptEnded(Addressed):
    time: float
    reason: str | None


class Retrying(Addressed):
    #: How many of its retries it has used, and why it needs this one.
    count: int
    reason: str


# Between any client and the scheduler. One that gets the record of a job hears of its changes.


class Detach(Question[Record]):
    """The answer comes when the scheduler has fetched and stored all that the job needs."""

    #: The fields of a `SubmitJob`.
    request: Mapping[str, Any]


class ReadPiece(Question[bytes]):
    """The scheduler asks the client for a part of a large argument."""

    piece: str
    start: int
    end: int


class FindJob(Question[Record]):
    #: An id or a name.
    job: str


class ListJobs(Question[Sequence[tuple[Record, str | None]]]):
    """The answer has the jobs that came before one, or else the last: the latest first.

    With ``explain`` the client does not watch them, and gets the reason of each that waits.
    """

    before: str | None
    explain: bool = False


class SignalJob(Question[None]):
    """Its programs get this signal, and it is cancelled when they have ended."""

    job: str
    number: int


class StopJob(Question[Record]):
    """Cancel it, unless it has ended. The answer comes when its end has been recorded."""

    job: str


class ReadLog(Question[LogPart]):
    job: str
    offset: int
    follow: bool


class ReadReports(Question[tuple[str, int | None, bytes]]):
    """The answer has the present edition, the reports before the attempt, and more of the file.

    For another edition than the client's, that is from the start. The count is None until this
    scheduler has cut the file short.
    """

    job: str
    edition: str
    offset: int


class GetKeeping(Question[Keeping]):
    job: str


class JobChanged(Addressed, Latest):
    record: Record

    def subject(self) -> str:
        return str(self.record["id"])


class JobReported(Addressed):
    """It is sent once after each `ReadReports`."""

    job: str


class Outcome(NamedTuple):
    """What the file ``outcome`` of an ended detached job has."""

    #: The index, address, reply and note of each rank, or of the one that has failed.
    ranks: Sequence[tuple[int, str, tuple[bytes | str, str], str]]
    #: For each large result by its ticket, which is also the name of its file.
    references: Mapping[str, Reference]
    problem: Problem | None
    #: The ranks and stacks of a `StalledError`.
    stall: tuple[Sequence[int], Sequence[str]] | None


# About the files of a detached job. Only its present attempt has the ``token`` that changes them.


class ReadFile(Question[bytes | None]):
    job: str
    name: str
    offset: int


class ListFiles(Question[Mapping[str, int]]):
    """The answer has the size of each file in the folder."""

    job: str
    folder: str


class WriteFile(Question[None]):
    job: str
    token: str
    name: str
    offset: int
    data: bytes | memoryview
    is_last: bool


class DeleteFile(Question[None]):
    job: str
    token: str
    name: str


# Between the scheduler and the clerk of an attempt. ``id`` is that token.


class OpenClerk(Question[tuple[tuple[bytes, str], bool, int]]):
    """The answer has the ``storage``, ``is_sharded`` and ``covered`` of `SubmitJob`."""

    id: str
    job: str
    keeping: Keeping


class CheckFolder(Question[None]):
    """It raises unless this worker sees the folder that the caller saw."""

    keeping: Keeping


class GetRows(Question[Sequence[bytes]]):
    """The answer has the pickles of some reports from this one on, if there are any."""

    id: str
    start: int


class CloseClerk(Question[None]):
    id: str


class ClerkFailed(Message):
    job: str
    token: str
    problem: Problem
