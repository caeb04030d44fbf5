"""What a job's owner and the scheduler say about it. ``id`` is the job's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY

from dask_gang._bulk.packing import Packed
from dask_gang._channel.messages import Addressed, Message
from dask_gang._gangs.messages import Reserve


class SubmitJob(Reserve):
    """It is answered like a request for a run: by the ranks' results, or by what has ended it."""

    _: KW_ONLY
    #: The ranks' function and arguments. `Reserve.inputs` has the futures among them.
    call: Packed
    #: Of its data, as in `Parts`.
    zipped: bool
    tables: Sequence[int]
    retries: int
    #: With ``min_size``, it grows once more workers have been free for this long.
    grow_after: float | None
    #: As in `RunRanks`, and whether several ranks gave the checkpoint from which it starts.
    storage: tuple[bytes, str] | None
    is_sharded: bool
    has_path: bool

    @property
    def may_repeat(self) -> bool:
        return bool(self.retries or self.spec["preemptible"] or self.spec["min_size"])


class CancelJob(Message):
    id: str
    #: The error that has ended it on the owner's side, as text. With one, the job has failed.
    failure: str | None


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
