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
#: The id under which a client's `Watcher` receives news of jobs.
WATCHER = "jobs"


class Keeping(NamedTuple):
    """How a detached job keeps its checkpoints. In a message it arrives as a plain tuple."""

    #: A pickle of the job's `CheckpointStore`, or None for the scheduler's disk.
    location: bytes | None
    #: The content of that folder's file ``id``, by which workers check that they see the same
    #: folder.
    mark: str
    identity: Mapping[str, str]
    resume: bool
    #: The fields of the job's `Ranking`.
    ranking: tuple[str | None, str, int]


# Between a job's owner and the scheduler. ``id`` is the job's.


class SubmitJob(Reserve):
    """Starts a job. As for a run, the answer is the ranks' results or the error that ended it.

    The scheduler's folder stores these fields for detached jobs, so a new field needs a default.
    """

    _: KW_ONLY
    #: The ranks' function and arguments. `Reserve.inputs` has the futures among them.
    call: Packed
    #: The layout of the job's ``data``, as in `Parts`.
    zipped: bool = False
    tables: Sequence[int] = ()
    retries: int = 0
    #: With ``min_size``, the job grows once more workers have been free for this many seconds.
    grow_after: float | None = None
    #: As in `RunRanks`.
    program: bool = False
    storage: tuple[bytes, str] | None = None
    #: Whether several ranks gave the checkpoint to start from, and how many reports it covers.
    is_sharded: bool = False
    covered: int = 0
    #: The URL of the job's run folder, without credentials.
    path: str | None = None
    is_driver: bool = False
    #: Only detached jobs have these two. ``other_futures`` are inside a driver's collections.
    keeping: Keeping | None = None
    other_futures: Sequence[Key] = ()


class CancelJob(Message):
    id: str
    #: The text of an error on the owner's side. With one, the job counts as failed, not cancelled.
    failure: str | None


class CancelledByOther(Addressed):
    """Another client has cancelled the job, so the `Ended` that follows is no failure."""


class JobWaits(Addressed):
    """The job has asked for workers again, for a new attempt."""


class AttemptBegan(Addressed):
    workers: Sequence[str]
    #: As Unix time.
    time: float


class AttemptEnded(Addressed):
    time: float
    reason: str | None


class Retrying(Addressed):
    #: How many retries the job has used, and why it needs this one.
    count: int
    reason: str


# Between any client and the scheduler. A client that gets a job's record also hears of its changes.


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
    """Asks for one page of jobs, newest first: those older than ``before``, or else the latest.

    With ``explain``, each waiting job comes with its reason, and the client hears of no changes.
    """

    before: str | None
    explain: bool = False


class SignalJob(Question[None]):
    """Sends a signal to the job's programs, and cancels the job when they have ended."""

    job: str
    number: int


class StopJob(Question[Record]):
    """Cancels a job, unless it has ended. The answer comes when its end has been recorded."""

    job: str


class ReadLog(Question[LogPart]):
    job: str
    offset: int
    follow: bool


class ReadReports(Question[tuple[str, int | None, bytes]]):
    """Asks for a chunk of the file of a job's reports. The answer is ``(edition, kept, chunk)``.

    If the file's edition is not the client's, the chunk is the file's first. ``kept`` is the number
    of reports to which the file was last truncated, or None if this scheduler has not truncated it.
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
    """Tells a client that there are new reports, at most once after each of its `ReadReports`."""

    job: str


class Outcome(NamedTuple):
    """The content of the file ``outcome`` of an ended detached job."""

    #: The index, address, reply and note of each rank, or of the one that has failed.
    ranks: Sequence[tuple[int, str, tuple[bytes | str, str], str]]
    #: The layout of each large result, by its ticket. The ticket is also the name of its file.
    references: Mapping[str, Reference]
    problem: Problem | None
    #: The ranks and stacks of a `StalledError`.
    stall: tuple[Sequence[int], Sequence[str]] | None
    #: As in `RankEnded`. Older files lack it.
    exited: bool = False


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
    """Raises `CheckpointError` unless the worker sees the folder that the caller saw."""

    keeping: Keeping


class GetRows(Question[Sequence[bytes]]):
    """Asks for the pickles of the next reports from index ``start``. It gets none at the end."""

    id: str
    start: int


class CloseClerk(Question[None]):
    id: str


class ClerkFailed(Message):
    job: str
    token: str
    problem: Problem
